"""Both passes of masked attention, on only those tiles of scores that the mask lets through.

A tile is skipped only if bounds prove that, in each of its rows, all scores lie far below the row's
best. Their weights are then exactly zero. A row that the mask hides entirely has no better scores,
so it visits every key, as the plain softmax does, unless a second mask zeroes its weights anyway.
"""

import math
from collections.abc import Collection

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.axes import can_fail
from bigbird_ckpt.recompute.graphs.cuts import Dimension
from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.tiling.grids import Grid, Place, index_in, tile_count
from bigbird_ckpt.recompute.tiling.looping import repeat
from bigbird_ckpt.recompute.tiling.loops import Forward, Gradients, GradientSums, SizeReader, Whole
from bigbird_ckpt.recompute.tiling.mask_bounds import (
    MASKED,
    Cells,
    has_finite_values,
    limits,
    may_count,
    products_of,
)
from bigbird_ckpt.recompute.tiling.online_softmax import KeyStep, OnlineSoftmaxPasses, Running
from bigbird_ckpt.recompute.tiling.tile_ops import Window, size_reader


class MaskedAttentionPasses(OnlineSoftmaxPasses):
    """The first of the statistics is the table of the tiles that this batch visits."""

    def _apart(self) -> Collection[Dimension]:
        return self._tiles.mask_dimensions

    def _mask_grid(self, size_of: SizeReader) -> Grid:
        grid = self._query_grid(size_of)
        return {d: division for d, division in grid.items() if d in self._tiles.mask_dimensions}

    def _no_visits(self, size_of: SizeReader) -> tf.Tensor:
        shape = [tile_count(self._mask_grid(size_of)), self._key_division(size_of).tiles]
        return tf.zeros(shape, tf.int32)

    def _visited_tiles(self, whole: Whole, table: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Fills the table, with a row for each tile of queries and a 1 for each needed tile."""
        tiles = self._tiles
        given, needs_all = products_of(tiles, whole), ~has_finite_values(tiles, whole)
        may_fail = any(can_fail(step.node) for step in tiles.exact.steps)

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
                for x in limits(tiles, Cells(window, tiles.queries, tiles.keys), known, given)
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
            cells = Cells(window, tiles.queries, tiles.keys, key_places)
            known = window.read(tiles.mask, whole)
            rough = [tf.broadcast_to(x, [count]) for x in limits(tiles, cells, known, given)]
            # Bounds by pair are worth their time where a tile may be both hidden and visible.
            low, high = rough[:2]
            is_mixed = (high > tf.reduce_max(high) - MASKED) & (low < high - MASKED)
            is_mixed |= high == math.inf
            rows = place.spans[tiles.queries][1]
            start = [tf.broadcast_to(x[:, None], [count, rows]) for x in rough]
            start += self._witnesses(outer)
            final = self._each_key_tile(whole, is_mixed | may_fail, place, add_keys, start)
            outer.faults = dict(zip(self.checked, final[len(rough) :], strict=True))
            floors, ceilings, *gates = final[: len(rough)]
            is_needed = may_count(ceilings, tf.reduce_max(floors, 0))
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
        step: KeyStep,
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

    def _forward_by_keys(self, whole: Whole, ready: tf.Tensor) -> Forward:
        empty = self._no_visits(size_reader(self._computation, whole))
        table, witnesses = self._visited_tiles(whole, empty)

        def add_keys(window: Window, place: Place, state: list[tf.Tensor]) -> list[tf.Tensor]:
            return list(self._with_keys(whole, window, place, Running(*state))[0])

        def add_queries(window: Window, place: Place, buffers: list[tf.Tensor]) -> list[tf.Tensor]:
            is_visited, start = self._table_row(window, table, place), list(self._no_keys(window))
            running = Running(*self._each_key_tile(whole, is_visited, place, add_keys, start))
            return self._finished(window, place, running, buffers)

        start = self._empty_results(whole, ready) + [self._by_row(whole, ready) for _ in range(2)]
        (result, *rows), _ = self._each_tile(whole, self._query_grid, add_queries, start)
        return Forward([result], witnesses, [table, *rows])

    def _backward_by_keys(
        self,
        whole: Whole,
        kept: list[tf.Tensor],
        grads: Gradients,
        running: GradientSums,
        start: list[tf.Tensor],
    ) -> list[tf.Tensor]:
        def add_queries(window: Window, place: Place, sums: list[tf.Tensor]) -> list[tf.Tensor]:
            add_keys = self._gradient_step(whole, kept, grads, running, window, place)
            is_visited = self._table_row(window, kept[1], place)
            return self._each_key_tile(whole, is_visited, place, add_keys, sums)

        return self._each_tile(whole, self._query_grid, add_queries, start)[0]
