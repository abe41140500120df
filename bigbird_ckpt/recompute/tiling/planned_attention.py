"""Masked attention on the tiles that positions leave visible, in loops whose length is known.

An accelerator would wait for the host in each turn of any other loop. After the forward loop,
bounds prove that the other tiles have weights of exactly zero. The tiles of queries for which they
cannot then visit all keys. That happens if scores are huge, or if a row sees no key at all.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.tiling.grids import Division, Grid, Place, index_in, tile_count
from bigbird_ckpt.recompute.tiling.looping import Zeros, repeat
from bigbird_ckpt.recompute.tiling.loops import (
    Forward,
    Gradients,
    GradientSums,
    SizeReader,
    Whole,
    late_zeros,
)
from bigbird_ckpt.recompute.tiling.mask_bounds import (
    Range,
    RangeCells,
    has_finite_values,
    limits,
    may_count,
    products_of,
)
from bigbird_ckpt.recompute.tiling.mask_patterns import computed_now
from bigbird_ckpt.recompute.tiling.online_softmax import OnlineSoftmaxPasses, Running
from bigbird_ckpt.recompute.tiling.tile_ops import Window, size_reader
from bigbird_ckpt.recompute.tiling.tile_sizes import aligned, smaller

# visit(window, place, whether the tile is the first of its queries, state) gives the next state.
_Visit = Callable[[Window, Place, tf.Tensor, list[tf.Tensor]], list[tf.Tensor]]
_Scratch = Callable[[Window], list[tf.Tensor]]


class _Plan(NamedTuple):
    """Which tiles to visit. It follows from shapes alone.

    Attributes:
        turns: For each visited tile: the number of its tile of queries, 1 if it is the first for
            those, and its first and last key.
        queries, keys: Those of all tiles, with a row for each tile of queries.
        is_skipped: Marks the tiles that are not visited.
    """

    turns: tf.Tensor
    queries: Range
    keys: Range
    is_skipped: tf.Tensor


class PlannedAttentionPasses(OnlineSoftmaxPasses):
    """The first of the statistics marks the tiles of queries whose plan was proved enough."""

    slides = True

    def _layout(self) -> Hashable:
        return self.tile, self._constant_plan.turns.tobytes() if self._constant_plan else None

    def _no_visits(self, size_of: SizeReader) -> tf.Tensor:
        return tf.zeros([tile_count(self._query_grid(size_of))], tf.bool)

    def _key_division(self, size_of: SizeReader) -> Division:
        length, size, tiles = super()._key_division(size_of)
        is_sliding = self._pattern.sample.before is not None
        most = smaller(self.tile.keys, length)
        return Division(length, most if is_sliding else smaller(aligned(size), most), tiles)

    def _planned(self, size_of: SizeReader) -> _Plan:
        """Under a window, a tile of each row starts where the window of its first query does.

        The tiles at the ends of a row are then shorter, or even empty.
        """
        length, size, count = Division.evenly(size_of(self._tiles.queries.size), self.tile.queries)
        rows = tf.minimum(tf.range(count) * size, length - size)[:, None]
        queries = Range(rows, rows + size - 1)
        (length, size, count), before = self._key_division(size_of), self._pattern.sample.before
        starts = (0 * rows if before is None else (rows - before) % size) + tf.range(
            -1, count
        ) * size
        keys = Range(tf.maximum(starts, 0), tf.minimum(starts + size, length) - 1)
        ranges = {self._tiles.queries: queries, self._tiles.keys: keys}
        exists, is_visible = keys.first <= keys.last, self._pattern.visible(size_of, ranges)
        is_left_out = tf.cast(~tf.reshape(exists & is_visible, [-1]), tf.int32)
        # XLA works out the size of a slice as it compiles, and so knows the loop's length.
        order = tf.argsort(is_left_out, stable=True)[: tf.reduce_sum(1 - is_left_out)]
        numbers = order // (count + 1)
        is_first = tf.cast(numbers != tf.concat([[-1], numbers], 0)[:-1], tf.int32)
        ends = (tf.gather(tf.reshape(x, [-1]), order) for x in keys)
        return _Plan(tf.stack([numbers, is_first, *ends], 1), queries, keys, exists & ~is_visible)

    @functools.cached_property
    def _constant_plan(self) -> _Plan | None:
        """The plan as arrays, if the lengths are known. That spares the compiler much work."""
        if not self._pattern.has_known_sizes:
            return None
        return computed_now(lambda: self._planned(size_reader(self._computation, {})))

    def _plan(self, whole: Whole) -> _Plan:
        if self._constant_plan is None:
            return self._planned(size_reader(self._computation, whole))
        return tf.nest.map_structure(tf.constant, self._constant_plan)

    def _other_grid(self, size_of: SizeReader) -> Grid:
        return {d: x for d, x in self._query_grid(size_of).items() if d is not self._tiles.queries}

    def _each_turn(
        self,
        whole: Whole,
        outer: Place,
        turns: tf.Tensor,
        visit: _Visit,
        state: list[tf.Tensor],
        scratch: _Scratch,
    ) -> list[tf.Tensor]:
        """Visits some tiles of the heads at `outer`. `scratch` adds state that is not returned."""
        queries, keys = self._tiles.queries, self._tiles.keys

        def located(row: tf.Tensor, first: tf.Tensor) -> tuple[Window, Place]:
            size_of, place = size_reader(self._computation, whole), Place()
            for dimension, division in self._query_grid(size_of).items():
                place.add(dimension, division, (outer.numbers | {queries: row})[dimension])
            length, size, _ = self._key_division(size_of)
            place.spans[keys] = tf.minimum(first, length - size), size
            return Window(size_of, place.spans, self._like_xla), place

        def turn(index: tf.Tensor, carried: list[tf.Tensor]) -> list[tf.Tensor]:
            row, is_first, first, last = tf.unstack(tf.gather(turns, index), 4)
            window, place = located(row, first)
            start, size = place.spans[keys]
            places = start + tf.range(size)
            place.first_visit[keys] = (places >= first) & (places <= last)
            return visit(window, place, is_first > 0, carried)

        start = state + scratch(located(tf.constant(0), tf.constant(0))[0])
        return repeat(turn, start, keras.ops.shape(turns)[0])[: len(state)]

    def _each_planned(
        self, whole: Whole, plan: _Plan, visit: _Visit, state: list[tf.Tensor], scratch: _Scratch
    ) -> list[tf.Tensor]:
        """Visits the planned tiles of all heads."""

        def heads(_: Window, outer: Place, carried: list[tf.Tensor]) -> list[tf.Tensor]:
            return self._each_turn(whole, outer, plan.turns, visit, carried, scratch)

        return self._each_tile(whole, self._other_grid, heads, state)[0]

    def _each_unproved(
        self,
        whole: Whole,
        is_proved: tf.Tensor,
        keys: Range,
        visit: _Visit,
        state: list[tf.Tensor],
        scratch: _Scratch,
    ) -> list[tf.Tensor]:
        """Visits its row of `keys` for each tile of queries whose plan may not have been enough."""

        def queries(window: Window, place: Place, carried: list[tf.Tensor]) -> list[tf.Tensor]:
            row = place.numbers[self._tiles.queries]
            first, last = (tf.gather(x, row) for x in keys)
            is_first = tf.cast(tf.range(keras.ops.shape(first)[0]) == 0, tf.int32)
            turns = tf.stack([row + 0 * first, is_first, first, last], 1)
            further = tf.cond(
                tf.gather(is_proved, index_in(self._query_grid(window.size_of), place.numbers)),
                lambda: carried,
                lambda: self._each_turn(whole, place, turns, visit, carried, scratch),
            )
            return tf.nest.flatten(further)

        final = tf.cond(
            tf.reduce_all(is_proved),
            lambda: state,
            lambda: self._each_tile(whole, self._query_grid, queries, state)[0],
        )
        return tf.nest.flatten(final)

    def _is_enough(
        self, whole: Whole, plan: _Plan, peaks: tf.Tensor, is_weighted: tf.Tensor
    ) -> tf.Tensor:
        """Tells, for each tile of queries, whether the skipped tiles would change nothing.

        Args:
            is_weighted: For each row, whether a visited key has kept a weight above zero.
        """
        tiles, size_of = self._tiles, size_reader(self._computation, whole)
        known = {piece: whole[piece.value] for piece in tiles.mask.reads}
        cells = RangeCells(size_of, {tiles.queries: plan.queries, tiles.keys: plan.keys})
        ceiling, *gate = (
            tf.reduce_max(tf.where(plan.is_skipped, x, -math.inf))
            for x in limits(tiles, cells, known, products_of(tiles, whole))[1:]
        )
        counts = may_count(ceiling, peaks) | tf.math.is_nan(peaks)
        if gate:
            counts &= is_weighted | (gate[0] > 0) | ~(ceiling < math.inf)
        return ~tf.reduce_any(counts, 1) & has_finite_values(tiles, whole)

    def _forward_by_keys(self, whole: Whole, ready: tf.Tensor) -> Forward:
        plan, gates = self._plan(whole), [self._tiles.gate] if self._tiles.gate else []

        def nothing(window: Window, zeros: Zeros = tf.zeros) -> list[tf.Tensor]:
            running = self._no_keys(window, zeros)
            return [*running, running.total]

        def visit(
            window: Window, place: Place, is_first: tf.Tensor, state: list[tf.Tensor]
        ) -> list[tf.Tensor]:
            """The state has four buffers, then the rows' `Running` and their largest weight."""
            pairs = zip(nothing(window), state[4:], strict=True)
            *so_far, largest = (tf.where(is_first, fresh, x) for fresh, x in pairs)
            running, gated = self._with_keys(whole, window, place, Running(*so_far), *gates)
            for weights in gated:
                largest = tf.maximum(largest, tf.reduce_max(self._score_rows(weights, place), 1))
            buffers = self._finished(window, place, running, state[:3])
            return [*buffers, *self._written(window, place, state[3:4], largest), *running, largest]

        start = self._empty_results(whole, ready)
        start += [self._by_row(whole, ready) + value for value in (self._dtype.min, 1, 0)]
        scratch = functools.partial(nothing, zeros=late_zeros(whole, ready))
        _, peaks, _, largest = planned = self._each_planned(whole, plan, visit, start, scratch)
        is_proved = self._is_enough(whole, plan, peaks, largest != 0)
        result, *rows, _ = self._each_unproved(whole, is_proved, plan.keys, visit, planned, scratch)
        return Forward([result], [], [is_proved, *rows])

    def _backward_by_keys(
        self,
        whole: Whole,
        kept: list[tf.Tensor],
        grads: Gradients,
        running: GradientSums,
        start: list[tf.Tensor],
    ) -> list[tf.Tensor]:
        def visit(
            window: Window, place: Place, _: tf.Tensor, sums: list[tf.Tensor]
        ) -> list[tf.Tensor]:
            add_keys = self._gradient_step(whole, kept, grads, running, window, place)
            return add_keys(window, place, sums)

        plan = self._plan(whole)
        sums = self._each_planned(whole, plan, visit, start, lambda _: [])
        skipped = plan.keys._replace(last=tf.where(plan.is_skipped, plan.keys.last, -1))
        return self._each_unproved(whole, kept[1], skipped, visit, sums, lambda _: [])
