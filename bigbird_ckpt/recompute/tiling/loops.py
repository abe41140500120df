"""Both passes of one loop of a traced computation.

The backward pass recomputes each tile and adds up its gradients, so TensorFlow never
differentiates the loop. The places that a tile shares with the one before get no second gradient.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.axes import can_fail
from bigbird_ckpt.recompute.graphs.computation import Size, Value, product
from bigbird_ckpt.recompute.graphs.cuts import Loop, Piece
from bigbird_ckpt.recompute.graphs.loop_signatures import loop_signature
from bigbird_ckpt.recompute.graphs.stages import Stages
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.placement import uses_gpu_kernels
from bigbird_ckpt.recompute.runtime.tensor_types import Gradient, Index
from bigbird_ckpt.recompute.runtime.xla_tuning import (
    compiled_once,
    has_accelerator,
    untransposed_products,
)
from bigbird_ckpt.recompute.tiling.faults import valid_witness
from bigbird_ckpt.recompute.tiling.grids import Grid, Place, filled, tile_count
from bigbird_ckpt.recompute.tiling.looping import (
    Zeros,
    add_gradient,
    repeat,
    unless_empty,
    zeros_after,
)
from bigbird_ckpt.recompute.tiling.tile_ops import Window, size_reader
from bigbird_ckpt.recompute.tiling.tile_sizes import entry_bytes, larger, tile_rows
from bigbird_ckpt.recompute.tiling.tiles import at_least_float32, is_untiled

Gradients = list[Gradient]
Whole = dict[Value, tf.Tensor]
SizeReader = Callable[[Size], Index]
_Body = Callable[[Window, Place, list[tf.Tensor]], list[tf.Tensor]]


def late_zeros(whole: Whole, ready: tf.Tensor) -> Zeros:
    """Returns a `tf.zeros` for a loop's buffers, which waits until the loop can start."""
    return zeros_after([x for x in whole.values() if x.dtype.is_floating][:1], ready)


def dense(grad: Gradient) -> tf.Tensor:
    """Adds up the rows of a look-up's gradient in float32, since one id may have very many."""
    if not isinstance(grad, tf.IndexedSlices):
        return grad
    return tf.cast(tf.convert_to_tensor(tf.cast(grad, at_least_float32(grad.dtype))), grad.dtype)


def gradient_sum(first: Gradient, second: Gradient) -> Gradient:
    """Adds two gradients as TensorFlow does: if both are sparse, their rows are only joined."""
    if first is None or second is None:
        return second if first is None else first
    if not isinstance(first, tf.IndexedSlices):
        return add_gradient(first, second if first.dtype.size >= 4 else dense(second))
    if not isinstance(second, tf.IndexedSlices):
        return gradient_sum(second, first)
    indices = tf.concat([tf.cast(x.indices, tf.int64) for x in (first, second)], 0)
    return tf.IndexedSlices(tf.concat([first.values, second.values], 0), indices, first.dense_shape)


class Forward(NamedTuple):
    """What the forward pass of a loop gives.

    Attributes:
        witnesses: For each of `LoopPasses.checked`, a sample of what it met.
        statistics: Small tensors that its backward pass needs besides its inputs.
    """

    results: list[tf.Tensor]
    witnesses: list[tf.Tensor]
    statistics: list[tf.Tensor]


class GradientSums:
    """The running gradients of some tensors that a loop reads, as its tiles add to them.

    Attributes:
        reached: The tensors for which some tile has had a gradient.
    """

    def __init__(self, sources: Sequence[Value]) -> None:
        self.sources = list(sources)
        self.reached: set[Value] = set()

    def of_tile(
        self, reads: dict[Piece, tf.Tensor], results: list[tf.Tensor], grads: list[tf.Tensor]
    ) -> list[tuple[Piece, Gradient]]:
        """Differentiates one tile's results with respect to what it read."""
        pieces = [piece for piece in reads if piece.value in self.sources]
        # The faster products have no gradient of their own.
        with contextlib.nullcontext() if is_untiled() else untransposed_products():
            by_piece = tf.gradients(results, [reads[piece] for piece in pieces], grads)
        return [(x, grad) for x, grad in zip(pieces, by_piece, strict=True) if grad is not None]

    def added(
        self, window: Window, sums: list[tf.Tensor], grads: Iterable[tuple[Piece, Gradient]]
    ) -> list[tf.Tensor]:
        """Returns the sums, in the order of `sources`, with one tile's gradients added."""
        totals = dict(zip(self.sources, sums, strict=True))
        for piece, grad in grads:
            self.reached.add(x := piece.value)
            if window.cuts(piece):
                summed = tf.cast(dense(grad), totals[x].dtype)
                totals[x] = window.put(piece, totals[x], summed, add=True)
            else:
                totals[x] = add_gradient(totals[x], grad)
        return list(totals.values())


class LoopPasses:
    """Runs a loop forward and backward inside a graph.

    Args:
        tile_size: The rows of a tile, counted over all dimensions. None suits the device.
        like_xla: Whether the graph around the loop is compiled as a whole.
        may_compile: Whether XLA may compile the loop by itself. It does so only if the length is
            known, since it would compile again for each new one.

    Attributes:
        needs: The tensors that both passes take, in order.
        checked: The ops whose invalid inputs XLA would let pass.
        needs_results: Whether the backward pass takes the results too, before the statistics.
        keeps_statistics: Whether the statistics are kept even if the results are not.
        keeps_sparse: Whether it is one op that runs whole, and takes or gives a sparse gradient.
        why_uncompiled: A clause that says why XLA does not compile the loop by itself, or None.
    """

    needs_results = keeps_statistics = False

    def __init__(
        self, stages: Stages, loop: Loop, tile_size: int | None, like_xla: bool, may_compile: bool
    ) -> None:
        self.loop, self.needs = loop, stages.needs(loop)
        self._computation, self._tile_size, self._like_xla = stages.computation, tile_size, like_xla
        self.keeps_sparse = not loop.dimensions and any(s.node.keeps_sparse for s in loop.steps)
        made = [Piece(y, step.cuts) for step in loop.steps for y in step.node.outputs]
        rows = (x.row_size * Size(entry_bytes(x.value.dtype)) for x in made if x.has_positions)
        self._row_bytes = list(dict.fromkeys(rows))
        products = (s.node for s in loop.steps if s.node.type == "Contraction")
        kernels = (x for node in products if node.outputs[0].is_wide for x in node.inputs)
        sizes = (4 * (product(x.shape).known or 0) for x in kernels if not x.is_activation)
        self._kernel_bytes = max(sizes, default=None)
        self._stages, self.why_uncompiled = stages, self._obstacle_to_compiling(may_compile)
        is_compiled = self.why_uncompiled is None
        nodes = dict.fromkeys(step.node for step in loop.steps if is_compiled)
        self.checked = [] if has_accelerator() else list(filter(can_fail, nodes))
        self.forward = compiled_once(self._forward) if is_compiled else self._forward
        self.backward = compiled_once(self._backward) if is_compiled else self._backward

    def _obstacle_to_compiling(self, may_compile: bool) -> str | None:
        lengths = [d.size for d in self.loop.dimensions if d.is_position]
        if self._like_xla:
            return "XLA compiles the whole step around it"
        if not lengths:
            return "it does not run over positions"
        if any(size.symbols for size in (lengths[-1], *self._row_bytes)):
            return "its length or the size of its rows is unknown while tracing"
        for node in (step.node for step in self.loop.steps if step.node.is_threshold):
            return f"XLA's rounding could move the result of its {node} by a whole step"
        return None if may_compile else "its block has been compiled for enough other shapes"

    @functools.cached_property
    def signature(self) -> tuple[object, ...] | None:
        """What compiled loops have in common if they can share their passes, or None."""
        described = None if self.why_uncompiled else loop_signature(self._stages, self.loop)
        if described is None:
            return None
        return described, type(self), self._tile_size, has_accelerator(), self._layout()

    def _layout(self) -> Hashable:
        """Returns what a subclass has chosen about its tiles, beyond the user's tile size."""
        return None

    def _grid(self, size_of: SizeReader) -> Grid:
        if is_untiled():
            return {}
        widest = functools.reduce(larger, map(size_of, self._row_bytes), 1)
        rows = self._tile_size or tile_rows(widest, self._kernel_bytes)
        grid = filled(self.loop.dimensions, size_of, rows)
        return {d: x for d, x in grid.items() if not (isinstance(x.tiles, int) and x.tiles == 1)}

    def _tile_at(self, grid: Grid, index: tf.Tensor, size_of: SizeReader) -> tuple[Window, Place]:
        place = Place.at(grid, index)
        return Window(size_of, place.spans, self._like_xla), place

    def _write(
        self, window: Window, place: Place, piece: Piece, x: tf.Tensor, tile: tf.Tensor
    ) -> tf.Tensor:
        """Returns a whole result with one more tile in it."""
        return window.put(piece, x, tile)

    def _each_tile(
        self,
        whole: Whole,
        grid_of: Callable[[SizeReader], Grid],
        body: _Body,
        state: list[tf.Tensor],
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Runs `state = body(window, place, state)` for each tile, and adds the witnesses."""
        count = len(state)

        def step(index: tf.Tensor, carried: list[tf.Tensor]) -> list[tf.Tensor]:
            # XLA must see the sizes of a tile follow from shapes in this very graph.
            size_of = size_reader(self._computation, whole)
            window, place = self._tile_at(grid_of(size_of), index, size_of)
            window.faults = dict(zip(self.checked, carried[count:], strict=True))
            return body(window, place, carried[:count]) + self._witnesses(window)

        total = tile_count(grid_of(size_reader(self._computation, whole)))
        # Outside XLA a GPU scatters no 16-bit floats, so each tile would cast the whole tensor.
        is_cast = [uses_gpu_kernels() and x.dtype.is_floating and x.dtype.size < 4 for x in state]
        start = [tf.cast(x, tf.float32) if c else x for x, c in zip(state, is_cast, strict=True)]
        start += [valid_witness() for _ in self.checked]

        def run() -> list[tf.Tensor]:
            return repeat(step, start, tile_count(grid_of(size_reader(self._computation, whole))))

        if isinstance(total, int) or not internals.in_xla_context():
            final = run()
        else:
            final = unless_empty(total, run, start)
        return [tf.cast(y, x.dtype) for x, y in zip(state, final, strict=False)], final[count:]

    def _witnesses(self, window: Window) -> list[tf.Tensor]:
        return [window.faults[node] for node in self.checked]

    def _empty_results(self, whole: Whole, ready: tf.Tensor) -> list[tf.Tensor]:
        everything = Window(size_reader(self._computation, whole), {}, self._like_xla)
        zeros = late_zeros(whole, ready)
        return [zeros(everything.shape(y), y.value.dtype) for y in self.loop.results]

    def _forward(self, tensors: Sequence[tf.Tensor], ready: tf.Tensor) -> Forward:
        """It cannot start before `ready`, which is True, exists."""
        whole, loop = dict(zip(self.needs, tensors, strict=True)), self.loop

        def tiles(window: Window) -> list[tf.Tensor]:
            return window.compute(loop, window.read(loop, whole))

        def body(window: Window, place: Place, results: list[tf.Tensor]) -> list[tf.Tensor]:
            write = functools.partial(self._write, window, place)
            return list(map(write, loop.results, results, tiles(window)))

        size_of = size_reader(self._computation, whole)
        if not self._grid(size_of):
            everything = Window(size_of, {}, self._like_xla)
            return Forward(tiles(everything), self._witnesses(everything), [])
        return Forward(
            *self._each_tile(whole, self._grid, body, self._empty_results(whole, ready)), []
        )

    def _backward(
        self,
        tensors: Sequence[tf.Tensor],
        kept: list[tf.Tensor],
        grads: Gradients,
        wanted: Sequence[bool],
        sums: Gradients,
    ) -> Gradients:
        """Adds the gradients of the wanted tensors to `sums`, given those of the results."""
        whole = dict(zip(self.needs, tensors, strict=True))
        before = dict(zip(self.needs, sums, strict=True))
        running = GradientSums([x for x, is_it in zip(self.needs, wanted, strict=True) if is_it])
        size_of = size_reader(self._computation, whole)
        if not (self._grid(size_of) or kept):
            everything = Window(size_of, {}, self._like_xla)
            for (x, _), grad in self._tile_gradients(everything, Place(), whole, grads, running):
                before[x] = gradient_sum(before[x], grad if self.keeps_sparse else dense(grad))
            return list(before.values())
        zeros, start = zeros_after(grads), []
        for x in running.sources:
            dtype = at_least_float32(x.dtype) if self._is_shared(x) else x.dtype
            shape = keras.ops.shape(whole[x])
            start.append(zeros(shape, dtype) if before[x] is None else tf.cast(before[x], dtype))
        final = self._add_gradients(whole, kept, grads, running, start)
        totals = dict(zip(running.sources, final, strict=True))
        return [tf.cast(totals[x], x.dtype) if x in running.reached else before[x] for x in whole]

    def _is_shared(self, x: Value) -> bool:
        """Tells whether many tiles read the same entries, which then get many small terms."""
        loop = self.loop
        return any(p.value is x and len(p.cuts) < len(loop.dimensions) for p in loop.reads)

    def _tile_gradients(
        self, window: Window, place: Place, whole: Whole, grads: Gradients, running: GradientSums
    ) -> list[tuple[Piece, Gradient]]:
        reads = window.read(self.loop, whole)
        results = window.compute(self.loop, reads)
        used = [number for number, grad in enumerate(grads) if grad is not None]
        incoming = [
            grads[n]
            if self.keeps_sparse
            else window.take(self.loop.results[n], grads[n], place.first_visit)
            for n in used
        ]
        return running.of_tile(reads, [results[n] for n in used], incoming)

    def _add_gradients(
        self,
        whole: Whole,
        kept: list[tf.Tensor],
        grads: Gradients,
        running: GradientSums,
        start: list[tf.Tensor],
    ) -> list[tf.Tensor]:
        def body(window: Window, place: Place, sums: list[tf.Tensor]) -> list[tf.Tensor]:
            tile_grads = self._tile_gradients(window, place, whole, grads, running)
            return running.added(window, sums, tile_grads)

        return self._each_tile(whole, self._grid, body, start)[0]
