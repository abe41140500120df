"""Both passes of masked attention, on only those tiles of scores that the mask lets through.

A tile is skipped only if bounds prove that, in each of its rows, all scores lie far below the row's
best. Their weights are then exactly zero. A row that the mask hides entirely has no better scores,
so it visits every key, as the plain softmax does, unless a second mask zeroes its weights anyway.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.axes import can_fail
from bigbird_ckpt.recompute.graphs.computation import Value
from bigbird_ckpt.recompute.graphs.cuts import Dimension, Loop, Piece
from bigbird_ckpt.recompute.graphs.stages import Stages
from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.recompute.tiling.grids import Division, Grid, Place, index_in, repeat, tile_count
from bigbird_ckpt.recompute.tiling.loops import (
    Forward,
    Gradients,
    GradientSums,
    LoopPasses,
    SizeReader,
    Whole,
)
from bigbird_ckpt.recompute.tiling.mask_bounds import ROUNDING, Cells, product_bounds
from bigbird_ckpt.recompute.tiling.tile_ops import Window, size_reader
from bigbird_ckpt.recompute.tiling.tiles import at_least_float32, default_tile_size

_UNDERFLOW = 800.0  # exp(-750) is zero in every dtype
_MASKED = 5000.0  # Masks lower a score by 10,000 or more. This guides work, and changes no result.
_FEWEST_QUERIES = 512  # XLA leaves a smaller product to a single thread of the CPU
_FEWEST_KEYS = 64
_KeyStep = Callable[[Window, Place, list[tf.Tensor]], list[tf.Tensor]]


class MaskedAttentionPasses(LoopPasses):
    """A tile has some queries and some keys of one head. With few keys it has all of them.

    The statistics are the table of visited tiles, and each row's largest score and sum of weights.
    """

    needs_results = True

    def __init__(
        self, stages: Stages, loop: Loop, tile_size: int | None, like_xla: bool, may_compile: bool
    ) -> None:
        super().__init__(stages, loop, tile_size, like_xla, may_compile)
        self._tiles = stages.key_tiles[loop.results[0].value]
        self._key_count = tile_size or default_tile_size()
        self._query_count = tile_size or max(default_tile_size(), _FEWEST_QUERIES)
        if self._tiles.is_narrow and not (tile_size or has_accelerator()):
            self._key_count = max(self._tiles.window or 0, _FEWEST_KEYS)
            self._query_count = 2 * self._key_count
        self._dtype = at_least_float32(self._tiles.softmax.outputs[0].dtype)

    def _grid_of(self, dimensions: Sequence[Dimension], size_of: SizeReader) -> Grid:
        queries = self._tiles.queries
        ordered = [queries, *(d for d in reversed(dimensions) if d is not queries)]
        return {
            d: Division.evenly(size_of(d.size), self._query_count if d is queries else 1)
            for d in ordered
        }

    def _query_grid(self, size_of: SizeReader) -> Grid:
        return self._grid_of(self.loop.dimensions, size_of)

    def _mask_grid(self, size_of: SizeReader) -> Grid:
        return self._grid_of(self._tiles.mask_dimensions, size_of)

    def _key_division(self, size_of: SizeReader) -> Division:
        return Division.evenly(size_of(self._tiles.keys.size), self._key_count)

    def _either(self, whole: Whole, by_keys: Callable[[], Any], all_keys: Callable[[], Any]) -> Any:
        """Chooses by the number of keys. Of a `switch_case`, XLA compiles only that branch."""
        tiles = self._key_division(size_reader(self._computation, whole)).tiles
        if isinstance(tiles, int):
            return by_keys() if tiles > 1 else all_keys()
        return tf.switch_case(tf.cast(tiles > 1, tf.int32), [all_keys, by_keys])

    def _empty_statistics(self, whole: Whole) -> list[tf.Tensor]:
        size_of = size_reader(self._computation, whole)
        grid = self._query_grid(size_of)
        table = [tile_count(self._mask_grid(size_of)), self._key_division(size_of).tiles]
        rows = [tile_count(grid), grid[self._tiles.queries].size]
        return [tf.zeros(table, tf.int32), *(tf.zeros(rows, self._dtype) for _ in range(2))]

    def _visited_tiles(self, whole: Whole, table: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Fills the table, with a row for each tile of queries and a 1 for each needed tile."""
        tiles, dtype = self._tiles, self._dtype
        weights = tiles.softmax.outputs[0].dtype
        given = {node: product_bounds(node, whole) for node in tiles.products}
        given[tiles.softmax] = tf.zeros([], weights), tf.ones([], weights)
        # Zero times infinity is not zero, so even a hidden value counts unless it is finite.
        values = whole[tiles.values]
        needs_all = ~tf.math.is_finite(tf.reduce_sum(tf.cast(values, dtype)))
        may_fail = any(can_fail(step.node) for step in tiles.exact.steps)

        def limits(cells: Cells, known: dict[Piece, tf.Tensor]) -> list[tf.Tensor]:
            """Returns a floor and a ceiling of the scores, and any ceiling of the weights."""
            (low, high), *gates = cells.bounds(tiles.mask, known, given)
            ends = [(low, -math.inf), *((x, math.inf) for x in (high, *(g for _, g in gates)))]
            return [
                tf.cast(tf.where(tf.math.is_nan(x), tf.constant(end, x.dtype), x), dtype)
                for x, end in ends
            ]

        def add_keys(window: Window, place: Place, state: list[tf.Tensor]) -> list[tf.Tensor]:
            """The state has the `limits` of each row's best in each tile; then the witnesses."""
            window.faults = dict(
                zip(self.checked, state[len(tiles.mask.results) + 1 :], strict=True)
            )
            made = window.compute(tiles.exact, window.read(tiles.exact, whole))
            known = dict(zip(tiles.exact.results, made, strict=True))
            shape = [place.spans[d][1] for d in (tiles.queries, tiles.keys)]
            peaks = [
                tf.reduce_max(self._score_rows(tf.broadcast_to(x, shape), place), 1)[None]
                for x in limits(Cells(window, tiles.queries, tiles.keys), known)
            ]
            index = [[place.numbers[tiles.keys]]]
            written = [
                tf.tensor_scatter_nd_update(x, index, y) for x, y in zip(state, peaks, strict=False)
            ]
            return written + self._witnesses(window)

        def add_queries(outer: Window, place: Place, carried: list[tf.Tensor]) -> list[tf.Tensor]:
            spans = dict.fromkeys(self.loop.dimensions, (0, 1)) | place.spans
            keys, size, count = self._key_division(outer.size_of)
            spans[tiles.keys] = 0, keys
            key_places = tf.minimum(tf.range(count) * size, keys - size)[:, None] + tf.range(size)
            window = Window(outer.size_of, spans, self._like_xla)
            literal = [step for step in tiles.mask.steps if step.node.is_constant and not step.cuts]
            constants = [Piece(y) for step in literal for y in step.node.outputs]
            made = window.compute(Loop([], constants, literal, []), {})
            known = window.read(tiles.mask, whole) | dict(zip(constants, made, strict=True))
            cells = Cells(window, tiles.queries, tiles.keys, key_places)
            rough = [tf.broadcast_to(x, [count]) for x in limits(cells, known)]
            # Bounds by pair are worth their time where a tile may be both hidden and visible.
            low, high = rough[:2]
            is_mixed = (high > tf.reduce_max(high) - _MASKED) & (low < high - _MASKED)
            is_mixed |= high == math.inf
            rows = place.spans[tiles.queries][1]
            start = [tf.broadcast_to(x[:, None], [count, rows]) for x in rough]
            start += self._witnesses(outer)
            final = self._each_key_tile(whole, is_mixed | may_fail, place, add_keys, start)
            outer.faults = dict(zip(self.checked, final[len(rough) :], strict=True))
            floors, ceilings, *gates = final[: len(rough)]
            best = tf.minimum(tf.reduce_max(floors, 0), dtype.max)
            is_needed = ceilings >= best - tf.abs(best) * ROUNDING - _UNDERFLOW
            for gate in gates:
                is_needed &= tf.reduce_max(gate, 0) > 0
            row = tf.cast(tf.reduce_any(is_needed, 1) | needs_all, tf.int32)[None]
            index = index_in(self._mask_grid(outer.size_of), place.numbers)
            return [tf.tensor_scatter_nd_update(carried[0], [[index]], row)]

        (table,), witnesses = self._each_tile(whole, self._mask_grid, add_queries, [table])
        return table, witnesses

    def _table_row(self, window: Window, table: tf.Tensor, place: Place) -> tf.Tensor:
        return tf.gather(table, index_in(self._mask_grid(window.size_of), place.numbers)) > 0

    def _each_key_tile(
        self,
        whole: Whole,
        is_visited: tf.Tensor,
        place: Place,
        step: _KeyStep,
        state: list[tf.Tensor],
    ) -> list[tf.Tensor]:
        """Runs `state = step(window, place, state)` on the visited tiles of these queries."""
        count = keras.ops.shape(is_visited)[0]

        def following(number: Index) -> tf.Tensor:
            numbers = tf.range(count)
            return tf.reduce_min(tf.where(is_visited & (numbers > number), numbers, count))

        def body(number: tf.Tensor, carried: list[tf.Tensor]) -> list[tf.Tensor]:
            size_of, inner = size_reader(self._computation, whole), Place()
            for dimension, division in self._query_grid(size_of).items():
                inner.add(dimension, division, place.numbers.get(dimension, 0))
            inner.add(self._tiles.keys, self._key_division(size_of), number)
            return step(Window(size_of, inner.spans, self._like_xla), inner, carried)

        return repeat(body, state, count, following)

    def _score_rows(self, scores: tf.Tensor, place: Place) -> tf.Tensor:
        """Returns a tile as (queries, keys), without the keys that the tile before had."""
        shape = [place.spans[d][1] for d in (self._tiles.queries, self._tiles.keys)]
        rows = tf.reshape(tf.cast(scores, self._dtype), shape)
        is_new = place.first_visit.get(self._tiles.keys)
        return rows if is_new is None else tf.where(is_new, rows, -float("inf"))

    @property
    def _query_axis(self) -> int:
        (cut,) = (cut for cut in self.loop.results[0].cuts if cut.dimension is self._tiles.queries)
        return cut.axis

    def _by_query(self, values: tf.Tensor) -> tf.Tensor:
        """Shapes a value for each query to broadcast against a tile of the result."""
        after = len(self.loop.results[0].value.shape) - self._query_axis - 1
        return values[(slice(None), *[None] * after)]

    def _forward(self, tensors: Sequence[tf.Tensor], ready: tf.Tensor) -> Forward:
        whole = dict(zip(self.needs, tensors, strict=True))

        def all_keys() -> Forward:
            forward = LoopPasses._forward(self, tensors, ready)
            return forward._replace(statistics=self._empty_statistics(whole))

        return self._either(whole, lambda: self._forward_by_keys(whole, ready), all_keys)

    def _forward_by_keys(self, whole: Whole, ready: tf.Tensor) -> Forward:
        tiles, (y,), dtype = self._tiles, self.loop.results, self._dtype
        table, *empty = self._empty_statistics(whole)
        table, witnesses = self._visited_tiles(whole, table)

        def add_keys(window: Window, place: Place, state: list[tf.Tensor]) -> list[tf.Tensor]:
            peak, total, weighted = state
            new: dict[str, tf.Tensor] = {}

            def unnormalized(scores: tf.Tensor) -> tf.Tensor:
                rows = self._score_rows(scores, place)
                new["peak"] = tf.maximum(peak, tf.reduce_max(rows, 1))
                weights = tf.exp(rows - new["peak"][:, None])
                new["total"] = tf.reduce_sum(weights, 1)
                return weights

            reads = window.read(tiles.loop, whole)
            (share,) = window.compute(tiles.loop, reads, replaced={tiles.softmax: unnormalized})
            decay = tf.exp(peak - new["peak"])
            weighted = weighted * self._by_query(decay) + tf.cast(share, dtype)
            return [new["peak"], total * decay + new["total"], weighted]

        def add_queries(window: Window, place: Place, state: list[tf.Tensor]) -> list[tf.Tensor]:
            zeros = tf.zeros([place.spans[tiles.queries][1]], dtype)
            start = [zeros + dtype.min, zeros, tf.zeros(window.shape(y), dtype)]
            is_visited = self._table_row(window, table, place)
            peak, total, weighted = self._each_key_tile(whole, is_visited, place, add_keys, start)
            if len(tiles.mask.results) > 1:  # rows whose weights are zeroed may have visited none
                total = tf.where(total == 0, tf.ones([], dtype), total)
            result = tf.cast(weighted / self._by_query(total), y.value.dtype)
            index = index_in(self._query_grid(window.size_of), place.numbers)
            rows = zip(state[1:], (peak, total), strict=True)
            written = [tf.tensor_scatter_nd_update(x, [[index]], row[None]) for x, row in rows]
            return [window.put(y, state[0], result), *written]

        start = self._empty_results(whole, ready) + empty
        (result, *rows), _ = self._each_tile(whole, self._query_grid, add_queries, start)
        return Forward([result], witnesses, [table, *rows])

    def _is_shared(self, x: Value) -> bool:
        return True

    def _add_gradients(
        self,
        whole: Whole,
        kept: list[tf.Tensor],
        grads: Gradients,
        running: GradientSums,
        start: list[tf.Tensor],
    ) -> list[tf.Tensor]:
        tiles, (y,), dtype = self._tiles, self.loop.results, self._dtype
        result, table, peaks, totals = kept

        def add_queries(window: Window, place: Place, sums: list[tf.Tensor]) -> list[tf.Tensor]:
            index = index_in(self._query_grid(window.size_of), place.numbers)
            peak, scale = tf.gather(peaks, index)[:, None], 1 / tf.gather(totals, index)[:, None]
            incoming = window.take(y, grads[0], place.first_visit)
            products = tf.cast(incoming, dtype) * tf.cast(window.take(y, result), dtype)
            others = [axis for axis in range(products.shape.rank) if axis != self._query_axis]
            expected = tf.reduce_sum(products, others)[:, None]  # of the weights' gradients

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

            is_visited = self._table_row(window, table, place)
            return self._each_key_tile(whole, is_visited, place, add_keys, sums)

        return self._either(
            whole,
            lambda: self._each_tile(whole, self._query_grid, add_queries, start)[0],
            lambda: LoopPasses._add_gradients(self, whole, kept, grads, running, start),
        )
