"""Both passes of a loop over examples and positions, whose tiles overlap by their margins.

A tile is the same computation on a shorter input. Each position of the result is *owned* by one
tile in which it is right, and only that tile writes it and takes its gradient.
"""

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Size
from bigbird_ckpt.recompute.graphs.cuts import Dimension, Loop, Piece, Step
from bigbird_ckpt.recompute.graphs.margins import (
    Margins,
    margin_of_inputs,
    margins_of,
    position_cut,
    scale_of,
)
from bigbird_ckpt.recompute.graphs.stages import Stages
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.tiling.grids import Division, Grid, Place, filled
from bigbird_ckpt.recompute.tiling.loops import LoopPasses, SizeReader
from bigbird_ckpt.recompute.tiling.tile_ops import Window, multiply
from bigbird_ckpt.recompute.tiling.tile_sizes import entry_bytes, larger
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
    spans: Mapping[Dimension, tuple[Index, Index]], margins: Margins, size_of: SizeReader
) -> dict[Dimension, tuple[Index, Index]]:
    """Returns where a tile lies in the tensors that have other lengths than the loop's results."""
    found: dict[Dimension, tuple[Index, Index]] = {}
    for dimension in (x for x in margins.dimensions if x.root in spans):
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

    margins: Margins

    def _run(self, step: Step, x: list[tf.Tensor]) -> list[tf.Tensor]:
        node, margin = step.node, margin_of_inputs(step, self.margins.of_pieces)
        is_finite = node.type in _ALWAYS_FINITE or bool(node.reaches)
        is_finite |= node.type == "RealDiv" and step.inputs[1] not in self.margins.of_pieces
        if any(margin) and not is_finite:
            x = [self._without_margins(*pair, margin) for pair in zip(step.inputs, x, strict=True)]
        return super()._run(step, x)

    def _without_margins(self, piece: Piece, x: tf.Tensor, margin: tuple[int, int]) -> tf.Tensor:
        if (cut := position_cut(piece)) is None or cut.dimension not in self._spans:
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
    """A tile has whole examples if they are small enough, and else a stretch of one example."""

    def __init__(self, stages: Stages, loop: Loop, *options: Any) -> None:
        super().__init__(stages, loop, *options)
        self._margins = margins_of(loop)
        self._positions = next((d for d in loop.dimensions if d.is_position), None)
        made = (Piece(y, step.cuts) for step in loop.steps for y in step.node.outputs)
        pieces = (x for x in (*made, *loop.reads) if len(x.cuts) == len(loop.dimensions))
        rows = ((x.row_size * Size(entry_bytes(x.value.dtype)), scale_of(x)) for x in pieces)
        self._rows = list(dict.fromkeys(rows))

    def _obstacle_to_compiling(self, may_compile: bool) -> str | None:
        return "TensorFlow's own kernels are faster on convolutions and recurrent steps"

    def _rows_in_a_tile(self, size_of: SizeReader) -> Index:
        rule = self._stages.tile_rule
        sizes = (size_of(x) * scale.numerator // scale.denominator for x, scale in self._rows)
        fitting = larger(rule.widest // functools.reduce(larger, sizes, 1), 1)
        return self._tile_size or larger(fitting, rule.spread * sum(self._margins.of_results))

    def _grid(self, size_of: SizeReader) -> Grid:
        if is_untiled():
            return {}
        grid = filled(self.loop.dimensions, size_of, rows := self._rows_in_a_tile(size_of))
        if self._positions:
            grid[self._positions], _ = _overlapping(
                grid[self._positions].length, rows, self._margins
            )
        return {d: x for d, x in grid.items() if not (isinstance(x.tiles, int) and x.tiles == 1)}

    def _tile_at(self, grid: Grid, index: tf.Tensor, size_of: SizeReader) -> tuple[Window, Place]:
        place = Place.at(grid, index)
        if (positions := self._positions) and positions in grid:
            rows, margin = self._rows_in_a_tile(size_of), self._margins.of_results[0]
            (length, size, tiles), advance = _overlapping(
                grid[positions].length, rows, self._margins
            )
            number = place.numbers[positions]
            start = tf.minimum(multiply([number, advance]), length - size)
            owners = tf.clip_by_value((start + tf.range(size) - margin) // advance, 0, tiles - 1)
            place.spans[positions] = start, size
            place.first_visit[positions] = tf.equal(owners, number)
        spans = place.spans | scaled_spans(place.spans, self._margins, size_of)
        tile = _Tile(size_of, spans, self._like_xla)
        tile.margins = self._margins
        return tile, place

    def _write(
        self, window: Window, place: Place, piece: Piece, x: tf.Tensor, tile: tf.Tensor
    ) -> tf.Tensor:
        """XLA needs a tile of one size, so there it writes back what it does not own."""
        if (positions := self._positions) is None or positions not in place.first_visit:
            return window.put(piece, x, tile)
        if internals.in_xla_context():
            return window.put(
                piece, x, window.only(piece, tile, place.first_visit, window.take(piece, x))
            )
        is_owned, (start, size) = place.first_visit[positions], place.spans[positions]
        first = tf.argmax(tf.cast(is_owned, tf.float32), output_type=tf.int32)
        count = tf.reduce_sum(tf.cast(is_owned, tf.int32))
        before, _, after = window.grouped(piece, [positions])
        owned = tf.reshape(tile, [before, size, after])[:, first : first + count]
        spans = place.spans | {positions: (start + first, count)}
        return Window(window.size_of, spans, self._like_xla).put(piece, x, owned)
