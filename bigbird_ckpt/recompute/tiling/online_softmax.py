"""Attention on one tile of scores at a time, in both passes. Subclasses choose the tiles to visit.

Each row keeps its largest score so far, its *peak*, and the sum of its weights relative to that
peak, as in FlashAttention (Dao et al., 2022). A row is one query of one head of one example.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Value
from bigbird_ckpt.recompute.graphs.cuts import Dimension, Loop, Piece
from bigbird_ckpt.recompute.graphs.stages import Stages
from bigbird_ckpt.recompute.runtime.xla_tuning import materialized
from bigbird_ckpt.recompute.tiling.grids import Division, Grid, Place, filled, index_in, tile_count
from bigbird_ckpt.recompute.tiling.looping import Zeros
from bigbird_ckpt.recompute.tiling.loops import (
    Forward,
    Gradients,
    GradientSums,
    LoopPasses,
    SizeReader,
    Whole,
    late_zeros,
)
from bigbird_ckpt.recompute.tiling.mask_patterns import MaskPattern
from bigbird_ckpt.recompute.tiling.tile_ops import Window, multiply, size_reader
from bigbird_ckpt.recompute.tiling.tile_sizes import score_tile
from bigbird_ckpt.recompute.tiling.tiles import at_least_float32

KeyStep = Callable[[Window, Place, list[tf.Tensor]], list[tf.Tensor]]


class Running(NamedTuple):
    """What the keys so far give to a tile's rows: their peaks, and sums relative to those."""

    peak: tf.Tensor
    total: tf.Tensor
    weighted: tf.Tensor


class OnlineSoftmaxPasses(LoopPasses, abc.ABC):
    """A tile has some queries and some keys. With few keys, the loop is an ordinary one.

    The statistics are what says which tiles were visited, and each row's peak and total.

    Attributes:
        slides: Whether a tile may start at any key.
    """

    needs_results, slides = True, False

    def __init__(self, stages: Stages, loop: Loop, *options: Any, pattern: MaskPattern) -> None:
        super().__init__(stages, loop, *options)
        self._tiles = tiles = stages.key_tiles[loop.results[0].value]
        self._pattern, self._dtype = pattern, at_least_float32(tiles.softmax.outputs[0].dtype)
        (step,) = (step for step in tiles.loop.steps if step.node is tiles.softmax)
        self._scores = Piece(tiles.softmax.outputs[0], step.cuts)
        heads = math.prod(d.size.factor for d in loop.dimensions if d is not tiles.queries)
        _, seen, before = pattern.sample
        if seen is None and tiles.is_narrow:  # The positions may be data.
            seen = 2 * (tiles.window or 0) + 1
        slides = self.slides and before is not None
        self.tile = score_tile(self._dtype, heads, self._tile_size, seen, slides)

    def _layout(self) -> Hashable:
        return self.tile

    @abc.abstractmethod
    def _forward_by_keys(self, whole: Whole, ready: tf.Tensor) -> Forward:
        """Runs the forward pass, if there are several tiles of keys."""

    @abc.abstractmethod
    def _backward_by_keys(
        self,
        whole: Whole,
        kept: list[tf.Tensor],
        grads: Gradients,
        running: GradientSums,
        start: list[tf.Tensor],
    ) -> list[tf.Tensor]:
        """Runs the backward pass, if there are several tiles of keys."""

    @abc.abstractmethod
    def _no_visits(self, size_of: SizeReader) -> tf.Tensor:
        """Returns the first of the statistics, before any tile is visited."""

    def _apart(self) -> Collection[Dimension]:
        """Lists the heads or examples that must not share a tile."""
        return ()

    def _query_grid(self, size_of: SizeReader) -> Grid:
        queries, apart = self._tiles.queries, self._apart()
        others = [d for d in self.loop.dimensions if d is not queries]
        spanned = filled([d for d in others if d not in apart], size_of, self.tile.heads)
        return {
            queries: Division.evenly(size_of(queries.size), self.tile.queries),
            **{d: spanned.get(d) or Division.evenly(size_of(d.size), 1) for d in reversed(others)},
        }

    def _key_division(self, size_of: SizeReader) -> Division:
        return Division.evenly(size_of(self._tiles.keys.size), self.tile.keys)

    def _either(self, whole: Whole, by_keys: Callable[[], Any], all_keys: Callable[[], Any]) -> Any:
        """Chooses by the number of keys. Of a `switch_case`, XLA compiles only that branch."""
        tiles = self._key_division(size_reader(self._computation, whole)).tiles
        if isinstance(tiles, int):
            return by_keys() if tiles > 1 else all_keys()
        return tf.switch_case(tf.cast(tiles > 1, tf.int32), [all_keys, by_keys])

    def _by_row(self, whole: Whole, ready: tf.Tensor) -> tf.Tensor:
        """Returns a zero for each row of each tile of queries."""
        grid = self._query_grid(size_reader(self._computation, whole))
        shape = [tile_count(grid), multiply(division.size for division in grid.values())]
        return late_zeros(whole, ready)(shape, self._dtype)

    def _written(
        self, window: Window, place: Place, buffers: Sequence[tf.Tensor], *rows: tf.Tensor
    ) -> list[tf.Tensor]:
        """Writes a tile's rows into what `_by_row` gave."""
        index = index_in(self._query_grid(window.size_of), place.numbers)
        pairs = zip(buffers, rows, strict=True)
        return [tf.tensor_scatter_nd_update(x, [[index]], row[None]) for x, row in pairs]

    def _score_rows(self, scores: tf.Tensor, place: Place) -> tf.Tensor:
        """Returns a tile as (rows, keys), without the keys that belong to another tile."""
        rows = tf.reshape(tf.cast(scores, self._dtype), [-1, place.spans[self._tiles.keys][1]])
        is_own = place.first_visit.get(self._tiles.keys)
        return rows if is_own is None else tf.where(is_own, rows, -math.inf)

    def _reordered(self, window: Window, rows: tf.Tensor, have: Piece, wanted: Piece) -> tf.Tensor:
        """Takes a value for each row from the order of one tensor's axes to that of another's."""
        old, new = (
            [cut.dimension for cut in window.cuts(x) if cut.dimension is not self._tiles.keys]
            for x in (have, wanted)
        )
        sizes = {d: window.span(d) for d in old}
        old, new = (
            [d for d in x if not (isinstance(sizes[d], int) and sizes[d] == 1)] for x in (old, new)
        )
        if old == new:
            return rows
        # Fused with the sum that makes them, the transposition would slow that down on a GPU.
        rows = tf.reshape(materialized(rows), [sizes[d] for d in old])
        return tf.transpose(rows, [old.index(d) for d in new])

    def _like_result(self, window: Window, rows: tf.Tensor) -> tf.Tensor:
        """Shapes a value for each row to broadcast against a tile of the result."""
        (y,) = self.loop.results
        cut = {cut.axis for cut in y.cuts}
        shape = [size if axis in cut else 1 for axis, size in enumerate(window.shape(y))]
        return tf.reshape(self._reordered(window, rows, self._scores, y), shape)

    def _no_keys(self, window: Window, zeros: Zeros = tf.zeros) -> Running:
        total = zeros([multiply(map(window.span, self.loop.dimensions))], self._dtype)
        weighted = zeros(window.shape(self.loop.results[0]), self._dtype)
        return Running(total + self._dtype.min, total, weighted)

    def _with_keys(
        self, whole: Whole, window: Window, place: Place, so_far: Running, *also: Piece
    ) -> tuple[Running, list[tf.Tensor]]:
        """Adds a tile's keys to its rows. It also returns the tile of some tensors on the way."""
        tiles, new = self._tiles, {}

        def unnormalized(scores: tf.Tensor) -> tf.Tensor:
            rows = self._score_rows(scores, place)
            new["peak"] = tf.maximum(so_far.peak, tf.reduce_max(rows, 1))
            weights = tf.exp(rows - new["peak"][:, None])
            new["total"] = tf.reduce_sum(weights, 1)
            return weights

        loop = dataclasses.replace(tiles.loop, results=[*tiles.loop.results, *also])
        reads = window.read(loop, whole)
        share, *others = window.compute(loop, reads, replaced={tiles.softmax: unnormalized})
        decay = tf.exp(so_far.peak - new["peak"])
        weighted = so_far.weighted * self._like_result(window, decay) + tf.cast(share, self._dtype)
        return Running(new["peak"], so_far.total * decay + new["total"], weighted), others

    def _finished(
        self, window: Window, place: Place, running: Running, buffers: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Writes a tile's rows into the result, the peaks and the totals."""
        (y,), (peak, total, weighted) = self.loop.results, running
        if self._tiles.gate:  # rows whose weights are zeroed may have visited no key
            total = tf.where(total == 0, tf.ones([], total.dtype), total)
        result = tf.cast(weighted / self._like_result(window, total), y.value.dtype)
        rows = self._written(window, place, buffers[1:], peak, total)
        return [window.put(y, buffers[0], result), *rows]

    def _gradient_step(
        self,
        whole: Whole,
        kept: list[tf.Tensor],
        grads: Gradients,
        running: GradientSums,
        window: Window,
        place: Place,
    ) -> KeyStep:
        """Returns the function that adds the gradients of these queries and some keys to sums."""
        tiles, (y,), (result, _, peaks, totals) = self._tiles, self.loop.results, kept
        index = index_in(self._query_grid(window.size_of), place.numbers)
        peak, scale = tf.gather(peaks, index)[:, None], 1 / tf.gather(totals, index)[:, None]
        incoming = window.take(y, grads[0], place.first_visit)
        products = tf.cast(incoming, self._dtype) * tf.cast(window.take(y, result), self._dtype)
        others = sorted(set(range(len(y.value.shape))) - {cut.axis for cut in y.cuts})
        by_row = self._reordered(window, tf.reduce_sum(products, others), y, self._scores)
        expected = tf.reshape(by_row, [-1, 1])  # of the weights' gradients

        def add_keys(window: Window, place: Place, sums: list[tf.Tensor]) -> list[tf.Tensor]:
            weights: list[tf.Tensor] = []

            def normalized(scores: tf.Tensor) -> tf.Tensor:
                weights.append(tf.exp(self._score_rows(scores, place) - peak) * scale)
                return weights[0]

            reads = window.read(tiles.loop, whole)
            shares = window.compute(tiles.loop, reads, replaced={tiles.softmax: normalized})
            through_total = tf.broadcast_to(-expected, keras.ops.shape(weights[0]))
            tile_grads = running.of_tile(reads, shares + weights, [incoming, through_total])
            return running.added(window, sums, tile_grads)

        return add_keys

    def _forward(self, tensors: Sequence[tf.Tensor], ready: tf.Tensor) -> Forward:
        whole = dict(zip(self.needs, tensors, strict=True))

        def all_keys() -> Forward:
            visits = self._no_visits(size_reader(self._computation, whole))
            statistics = [visits, *(self._by_row(whole, ready) for _ in range(2))]
            return LoopPasses._forward(self, tensors, ready)._replace(statistics=statistics)

        return self._either(whole, lambda: self._forward_by_keys(whole, ready), all_keys)

    def _is_shared(self, x: Value) -> bool:
        return True

    def _add_gradients(self, whole: Whole, *arguments: Any) -> list[tf.Tensor]:
        return self._either(
            whole,
            lambda: self._backward_by_keys(whole, *arguments),
            lambda: LoopPasses._add_gradients(self, whole, *arguments),
        )
