"""Both passes of a loop over examples and positions, whose tiles overlap by their margins.

A tile is the same computation on a shorter input. Each position of the result is *owned* by one
tile in which it is right, and only that tile writes it and takes its gradient.
"""

import functools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Size
from bigbird_ckpt.recompute.graphs.cuts import Dimension, Loop, Piece, Step
from bigbird_ckpt.recompute.graphs.margins import (
    Margins,
    cut_of,
    margin_of_inputs,
    margins_of,
    scale_of,
)
from bigbird_ckpt.recompute.graphs.stages import Stages, TileRule
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.tiling.grids import Division, Grid, Place
from bigbird_ckpt.recompute.tiling.loops import LoopPasses, SizeReader
from bigbird_ckpt.recompute.tiling.tile_ops import Window, multiply
from bigbird_ckpt.recompute.tiling.tile_sizes import entry_bytes, larger, owned_by_a_tile
from bigbird_ckpt.recompute.tiling.tiles import is_untiled

# On finite numbers of the usual size, these ops and their gradients are finite too.
_ALWAYS_FINITE = """
    Abs AddN AddV2 BiasAdd Broadcast Cast ClipByValue ConcatV2 Contraction Cos Elu Equal Erf Erfc
    Greater GreaterEqual LeakyRelu Less LessEqual LogicalAnd LogicalNot LogicalOr LogSoftmax Max
    Maximum Mean Min Minimum Mul Neg NotEqual Pack Relu Relu6 Reshaped SelectV2 Selu Sigmoid Sin
    Softmax Softplus Softsign Split SplitV Square SquaredDifference StopGradient StridedSlice Sub
    SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits Sum Tanh Transpose Unpack
""".split()  # noqa: SIM905


def _overlapping(length: Index, most: Index, margins: Margins) -> tuple[Division, Index]:
    """Divides positions into tiles that own about `most` each, and gives their distance."""
    unit, inner = margins.unit, larger(length - sum(margins.of_results), 1)
    tiles = (inner + most - 1) // most
    advance = ((inner + tiles - 1) // tiles + unit - 1) // unit * unit
    left_out = larger(inner - advance, 0) // unit * unit
    return Division(length, length - left_out, (left_out + advance - 1) // advance + 1), advance


def scaled_spans(
    spans: Mapping[Dimension, tuple[Index, Index]],
    margins: Mapping[Dimension, Margins],
    size_of: SizeReader,
) -> dict[Dimension, tuple[Index, Index]]:
    """Returns where a tile lies in the tensors that have other lengths than the loop's results."""
    found: dict[Dimension, tuple[Index, Index]] = {}
    for dimension in (x for along in margins if along in spans for x in margins[along].dimensions):
        (start, size), ratio = spans[dimension.root], abs(dimension.scale)
        left_out = size_of(dimension.root.size) - size
        start = start if dimension.scale > 0 else left_out - start
        start, left_out = (x * ratio.numerator // ratio.denominator for x in (start, left_out))
        found[dimension] = start, size_of(dimension.size) - left_out
    return found


class _Tile(Window):
    """The margins hold wrong numbers, whose gradients are zero. But zero times infinity is not.

    So an op that may leave the finite numbers gets the nearest right ones in their place.
    """

    margins: dict[Dimension, Margins]

    def _run(self, step: Step, x: list[tf.Tensor]) -> list[tf.Tensor]:
        for along, margins in self.margins.items():
            node, margin = step.node, margin_of_inputs(step, margins.of_pieces)
            is_finite = node.type in _ALWAYS_FINITE or bool(node.reaches)
            is_finite |= node.type == "RealDiv" and step.inputs[1] not in margins.of_pieces
            if any(margin) and not is_finite:
                pairs = zip(step.inputs, x, strict=True)
                x = [self._without_margins(*pair, along, margin) for pair in pairs]
        return super()._run(step, x)

    def _without_margins(
        self, piece: Piece, x: tf.Tensor, along: Dimension, margin: tuple[int, int]
    ) -> tf.Tensor:
        if (cut := cut_of(piece, along)) is None or cut.dimension not in self._spans:
            return x
        start, size = self._spans[cut.dimension]
        is_last = tf.equal(start + size, self.size_of(cut.dimension.size))
        first = tf.where(tf.equal(start, 0), 0, margin[0])
        nearest = tf.clip_by_value(
            tf.range(size), first, size - 1 - tf.where(is_last, 0, margin[1])
        )
        before, _, after = self.grouped(piece, [cut.dimension])
        rows = tf.gather(tf.reshape(x, [before, size, after]), nearest, axis=1)
        return tf.reshape(rows, self.shape(piece))


class SpatialPasses(LoopPasses):
    """A tile has whole examples if they are small enough, and else a part of one example."""

    def __init__(self, stages: Stages, loop: Loop, *options: Any, rule: TileRule) -> None:
        super().__init__(stages, loop, *options)
        self._margins, self._rule = margins_of(loop), rule
        made = (Piece(y, step.cuts) for step in loop.steps for y in step.node.outputs)
        pieces = (x for x in (*made, *loop.reads) if len(x.cuts) == len(loop.dimensions))
        rows = (
            (
                x.row_size * Size(entry_bytes(x.value.dtype)),
                math.prod((abs(scale_of(x, d)) for d in self._margins), start=Fraction(1)),
            )
            for x in pieces
        )
        self._rows = list(dict.fromkeys(rows))

    def _obstacle_to_compiling(self, may_compile: bool) -> str | None:
        return "TensorFlow's own kernels are faster on convolutions and recurrent steps"

    def _divisions(self, size_of: SizeReader) -> dict[Dimension, tuple[Division, Index]]:
        """Returns how each dimension is divided, with the distance between its tiles."""
        sizes = (size_of(x) * scale.numerator // scale.denominator for x, scale in self._rows)
        fitting = larger(self._rule.widest // functools.reduce(larger, sizes, 1), 1)
        lengths = [size_of(d.size) for d in self._margins]
        widths = [sum(x.of_results) for x in self._margins.values()]
        owned = owned_by_a_tile(fitting, lengths, widths, self._rule.spread)
        owned = [self._tile_size or n for n in owned]
        divisions = map(_overlapping, lengths, owned, self._margins.values())
        found = dict(zip(self._margins, divisions, strict=True))
        examples = owned[0] // larger(lengths[0], 1) if owned else self._tile_size or fitting
        for d in (d for d in self.loop.dimensions if d not in self._margins):
            division = Division.evenly(size_of(d.size), larger(examples, 1))
            found[d] = division, division.size
        return found

    def _grid(self, size_of: SizeReader) -> Grid:
        if is_untiled():
            return {}
        divisions = self._divisions(size_of)
        grid = {d: divisions[d][0] for d in reversed(self.loop.dimensions)}
        return {d: x for d, x in grid.items() if not (isinstance(x.tiles, int) and x.tiles == 1)}

    def _tile_at(self, grid: Grid, index: tf.Tensor, size_of: SizeReader) -> tuple[Window, Place]:
        place, divisions = Place.at(grid, index), self._divisions(size_of)
        for along in (d for d in self._margins if d in grid):
            (length, size, tiles), advance = divisions[along]
            number, margin = place.numbers[along], self._margins[along].of_results[0]
            start = tf.minimum(multiply([number, advance]), length - size)
            owners = tf.clip_by_value((start + tf.range(size) - margin) // advance, 0, tiles - 1)
            place.spans[along] = start, size
            place.first_visit[along] = tf.equal(owners, number)
        spans = place.spans | scaled_spans(place.spans, self._margins, size_of)
        tile = _Tile(size_of, spans, self._like_xla)
        tile.margins = self._margins
        return tile, place

    def _write(
        self, window: Window, place: Place, piece: Piece, x: tf.Tensor, tile: tf.Tensor
    ) -> tf.Tensor:
        """XLA needs a tile of one size, so there it writes back what it does not own."""
        overlapping = [d for d in self._margins if d in place.first_visit]
        if overlapping and internals.in_xla_context():
            tile = window.only(piece, tile, place.first_visit, window.take(piece, x))
            return window.put(piece, x, tile)
        spans = dict(place.spans)
        for along in overlapping:
            is_owned, (start, size) = place.first_visit[along], spans[along]
            first = tf.argmax(tf.cast(is_owned, tf.float32), output_type=tf.int32)
            count = tf.reduce_sum(tf.cast(is_owned, tf.int32))
            before, _, after = window.grouped(piece, [along])
            tile = tf.reshape(tile, [before, size, after])[:, first : first + count]
            spans = spans | {along: (start + first, count)}
            window = Window(window.size_of, spans, self._like_xla)
        return window.put(piece, x, tile)
