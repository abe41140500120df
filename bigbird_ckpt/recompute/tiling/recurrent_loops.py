"""Both passes of a loop over time, whose tiles hand the states of recurrent layers on.

The forward pass keeps the states with which each tile starts. The backward pass goes through the
tiles from the last to the first, and hands the gradients of those states back.

To hold still less, the tiles may form groups. Only the state before each group is then kept, and
the backward pass runs a group forward once more when it comes to it.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Value
from bigbird_ckpt.recompute.graphs.cuts import Loop, Piece
from bigbird_ckpt.recompute.graphs.margins import margins_of
from bigbird_ckpt.recompute.graphs.stages import Stages, TileRule
from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.tiling.grids import Division, Grid, Place
from bigbird_ckpt.recompute.tiling.looping import repeat
from bigbird_ckpt.recompute.tiling.loops import (
    Forward,
    Gradients,
    GradientSums,
    LoopPasses,
    SizeReader,
    Whole,
    late_zeros,
)
from bigbird_ckpt.recompute.tiling.spatial_loops import scaled_spans
from bigbird_ckpt.recompute.tiling.tile_ops import Window, size_reader, with_slice
from bigbird_ckpt.recompute.tiling.tile_sizes import larger, root, smaller, steps_in_a_tile
from bigbird_ckpt.recompute.tiling.tiles import is_untiled


def _largest_divisor(length: Index, most: Index) -> Index:
    if isinstance(length, int) and isinstance(most, int):
        return next(n for n in range(most, 0, -1) if length % n == 0)
    sizes = tf.range(1, most + 1)
    return tf.reduce_max(tf.where(tf.equal(length % sizes, 0), sizes, 1))


def _with_states(
    buffers: Sequence[tf.Tensor], slot: Index, states: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    pairs = zip(buffers, states, strict=True)
    return [with_slice(x, [slot, *[0] * y.shape.rank], y[None]) for x, y in pairs]


def _at(buffers: Sequence[tf.Tensor], slot: Index) -> list[tf.Tensor]:
    return [tf.gather(x, slot) for x in buffers]


class RecurrentPasses(LoopPasses):
    """The statistics are the states at the start of each tile, or of each group of tiles."""

    keeps_statistics = True

    def __init__(self, stages: Stages, loop: Loop, *options: Any, rule: TileRule) -> None:
        super().__init__(stages, loop, *options)
        (self._time,), self._margins = loop.dimensions, margins_of(loop)
        self._nests = rule.nests
        nodes = (step.node for step in loop.steps if step.node.type == "Recurrence")
        self._handed = {node: node.inputs[node.attrs["kernel"].handed_on] for node in nodes}
        given = (x for values in self._handed.values() for x in values)
        self._states = [Piece(Value(x.node, x.dtype, x.shape)) for x in given]

    def _obstacle_to_compiling(self, may_compile: bool) -> str | None:
        return "each tile calls Keras' own loop, which may use cuDNN"

    def _grid(self, size_of: SizeReader) -> Grid:
        """Tiles cannot overlap, so the last may be shorter. XLA needs them all of one size."""
        if is_untiled():
            return {}
        length = size_of(self._time.size)
        size = self._tile_size or steps_in_a_tile(length, self._nests)
        even = _largest_divisor(length, size)
        if self._like_xla or (isinstance(even, int) and 2 * even > size):
            size = even
        return {self._time: Division(length, size, (length + size - 1) // size)}

    def _group_size(self, size_of: SizeReader) -> Index:
        return larger(root(self._grid(size_of)[self._time].tiles, 2), 1) if self._nests else 1

    def _tile_at(self, grid: Grid, index: tf.Tensor, size_of: SizeReader) -> tuple[Window, Place]:
        return Window(size_of, {}, self._like_xla), Place({self._time: index})

    def _tile(
        self, whole: Whole, size_of: SizeReader, number: Index, states: list[tf.Tensor]
    ) -> tuple[Window, dict[Piece, tf.Tensor], list[tf.Tensor], list[tf.Tensor]]:
        """Returns a tile, what it reads, its results, and the states after it."""
        length, size, _ = self._grid(size_of)[self._time]
        is_even = self._like_xla or (isinstance(length, int) and length % size == 0)
        spans = {
            self._time: (number * size, size if is_even else smaller(size, length - number * size))
        }
        window = Window(
            size_of, spans | scaled_spans(spans, self._margins, size_of), self._like_xla
        )
        each, window.is_first = iter(states), tf.equal(number, 0)
        window.handed = {node: [next(each) for _ in xs] for node, xs in self._handed.items()}
        reads = window.read(self.loop, whole)
        results = window.compute(self.loop, reads)
        after = (window.carried[node][-len(xs) :] for node, xs in self._handed.items())
        return window, reads, results, [x for states in after for x in states]

    def _forward(self, tensors: Sequence[tf.Tensor], ready: tf.Tensor) -> Forward:
        whole, count = dict(zip(self.needs, tensors, strict=True)), len(self._states)
        size_of, zeros = size_reader(self._computation, whole), late_zeros(whole, ready)
        tiles, group = self._grid(size_of)[self._time].tiles, self._group_size(size_of)
        slots = (tiles + 2 * group - 2) // group
        shapes = [(list(map(size_of, x.value.shape)), x.value.dtype) for x in self._states]
        start = [zeros(shape, dtype) for shape, dtype in shapes]
        start += [zeros([slots, *shape], dtype) for shape, dtype in shapes]

        def body(outer: Window, place: Place, carried: list[tf.Tensor]) -> list[tf.Tensor]:
            number, states = place.numbers[self._time], carried[:count]
            window, _, results, after = self._tile(whole, outer.size_of, number, states)
            size = self._group_size(outer.size_of)  # A group's first tile writes to its slot last.
            saved = _with_states(carried[count : 2 * count], (number + size - 1) // size, states)
            buffers = zip(self.loop.results, carried[2 * count :], results, strict=True)
            return after + saved + [window.put(p, x, y) if p.cuts else y for p, x, y in buffers]

        final, _ = self._each_tile(
            whole, self._grid, body, start + self._empty_results(whole, ready)
        )
        return Forward(final[2 * count :], [], final[count : 2 * count])

    def _is_shared(self, x: Value) -> bool:
        return any(piece.value is x and not piece.cuts for piece in self.loop.reads)

    def _states_in_group(
        self, whole: Whole, number: tf.Tensor, kept: list[tf.Tensor], buffers: list[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Returns the buffers, filled anew if this tile is the last of its group."""
        size_of = size_reader(self._computation, whole)
        size, last = self._group_size(size_of), self._grid(size_of)[self._time].tiles - 1
        group, place = number // size, number % size

        def advance(index: tf.Tensor, buffers: list[tf.Tensor]) -> list[tf.Tensor]:
            inner, states = size_reader(self._computation, whole), _at(buffers, index)
            *_, after = self._tile(whole, inner, number - place + index, states)
            return _with_states(buffers, index + 1, after)

        turns = tf.where(tf.equal(place, size - 1) | tf.equal(number, last), place, 0)
        return repeat(advance, _with_states(buffers, 0, _at(kept, group)), turns)

    def _add_gradients(
        self,
        whole: Whole,
        kept: list[tf.Tensor],
        grads: Gradients,
        running: GradientSums,
        start: list[tf.Tensor],
    ) -> list[tf.Tensor]:
        floats = [n for n, x in enumerate(self._states) if x.value.dtype.is_floating]
        used = [number for number, grad in enumerate(grads) if grad is not None]
        with_states = GradientSums([*running.sources, *(self._states[n].value for n in floats)])

        def body(outer: Window, place: Place, carried: list[tf.Tensor]) -> list[tf.Tensor]:
            index = place.numbers[self._time]
            number = self._grid(outer.size_of)[self._time].tiles - 1 - index
            in_group, carried = carried[: len(buffers)], carried[len(buffers) :]
            if self._nests:
                in_group = self._states_in_group(whole, number, kept, in_group)
                states = _at(in_group, number % self._group_size(outer.size_of))
            else:
                states = _at(kept, number)
            window, reads, results, after = self._tile(whole, outer.size_of, number, states)
            incoming = [
                window.take(y, grads[n])
                if (y := self.loop.results[n]).cuts
                else tf.where(tf.equal(index, 0), grads[n], tf.zeros([], y.value.dtype))
                for n in used
            ]
            by_piece = dict(
                with_states.of_tile(
                    reads | dict(zip(self._states, states, strict=True)),
                    [results[n] for n in used] + [after[n] for n in floats],
                    incoming + carried[: len(floats)],
                )
            )
            earlier = [by_piece.pop(self._states[n], tf.zeros_like(states[n])) for n in floats]
            sums = running.added(window, carried[len(floats) :], by_piece.items())
            return in_group + earlier + sums

        size_of = size_reader(self._computation, whole)
        shapes = [(list(map(size_of, x.value.shape)), x.value.dtype) for x in self._states]
        size = self._group_size(size_of)
        buffers = [tf.zeros([size, *shape], dtype) for shape, dtype in shapes if self._nests]
        own = buffers + [tf.zeros(*shapes[n]) for n in floats]
        return self._each_tile(whole, self._grid, body, own + start)[0][len(own) :]
