"""What an attention mask hides by positions alone, whatever padding a batch has.

It is found by taking all data in the mask to lie between 0 and 1. That is only an expectation: it
guides the size and the order of tiles, and changes no result.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Computation, Size, Value
from bigbird_ckpt.recompute.graphs.cuts import Dimension, Piece, follow, inputs_of
from bigbird_ckpt.recompute.graphs.key_tiles import KeyTiles
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.tiling.mask_bounds import (
    MASKED,
    Range,
    RangeCells,
    has_bounds,
    limits,
    zero_to_one,
)
from bigbird_ckpt.recompute.tiling.tile_ops import Window

_SAMPLED_LENGTH = 2**15  # which stands for a length that is unknown while tracing
_SAMPLED_QUERIES = np.linspace(3 / 8, 5 / 8, 14)  # as shares of the length


def computed_now(function: Callable[[], Any]) -> Any:
    """Returns the results of a function of no tensors as arrays, even while a graph is traced."""
    with tf.init_scope(), internals.stop_recording(), tf.device("CPU:0"):
        results = tf.function(function, autograph=False).get_concrete_function()()
        return tf.nest.map_structure(np.asarray, results)


class Sample(NamedTuple):
    """What a few queries from the middle of the sequence see.

    Attributes:
        hides_keys: Whether any key is hidden from them. None says that this cannot be told.
        seen: The mean number of keys that they see, if those are a small window.
        before: How many keys that window starts before its query, if it is the same for all.
    """

    hides_keys: bool | None = None
    seen: int | None = None
    before: int | None = None


class MaskPattern:
    """The pattern of one attention's mask. `needs` are the tensors that its loop takes.

    Attributes:
        has_known_sizes: Whether `visible` needs no size that is unknown while tracing.
    """

    def __init__(self, computation: Computation, tiles: KeyTiles, needs: Collection[Value]) -> None:
        self._tiles = tiles
        lengths = (tiles.queries.size, tiles.keys.size)

        def is_position(x: Value) -> bool:
            behind = computation.ancestors([x])
            return set(computation.size_sources(behind)) <= set(needs) and all(
                y.node.type != "Input" and sum(size in lengths for size in y.shape) < 2
                for y in behind
            )

        reads = [piece.value for piece in tiles.mask.reads]
        positions = [Piece(x) for x in dict.fromkeys(reads) if is_position(x)]
        self._positions = follow([], positions, lambda piece, _: inputs_of(piece))
        made = [
            y for step in (*self._positions.steps, *tiles.mask.steps) for y in step.node.outputs
        ]
        literal = [y for y in made if y.node.is_constant]
        sized = [*computation.ancestors(x.value for x in positions), *literal]
        self.has_known_sizes = not (
            computation.size_sources(sized) or any(x.symbols for x in lengths)
        )

    @functools.cached_property
    def is_known(self) -> bool:
        """Whether positions are known to show all the tiles that are worth skipping.

        They do not if the batch says which pairs are hidden, as the ids of packed documents do,
        or if an op of the mask has no bounds.
        """
        made, tiles = {piece.value for piece in self._positions.results}, self._tiles
        return (
            all(has_bounds(node) for node, cuts, _ in tiles.exact.steps if cuts)
            and not tiles.pairs([x for x in tiles.mask.reads if x.value not in made])
            and self.sample.hides_keys is not None
        )

    def visible(
        self, size_of: Callable[[Size], Index], ranges: Mapping[Dimension, Range]
    ) -> tf.Tensor:
        """Marks the ranges of keys, in a row for each range of queries, that may be seen."""
        tiles, window = self._tiles, Window(size_of, {}, like_xla=False)
        names = (piece.value for piece in self._positions.results)
        made = dict(zip(names, window.compute(self._positions, {}), strict=True))
        known = {x: made[x.value] for x in tiles.mask.reads if x.value in made}
        given = {x: zero_to_one(x) for x in tiles.mask.reads if x not in known}
        for node in tiles.products:
            given[Piece(node.outputs[0])] = (tf.zeros([], node.outputs[0].dtype),) * 2
        _, ceiling, *_ = limits(tiles, RangeCells(size_of, ranges), known, given)
        ceiling += tf.zeros_like(ranges[tiles.keys].first, ceiling.dtype)
        highest = tf.reduce_max(tf.where(ceiling < math.inf, ceiling, 0))
        return ceiling > highest - MASKED

    @functools.cached_property
    def sample(self) -> Sample:
        """What the queries in the middle see, at the known length or else at a long one."""
        tiles = self._tiles
        lengths = sorted((tiles.queries.size.symbols, tiles.keys.size.symbols), key=len)
        sampled = {s: round(_SAMPLED_LENGTH ** (1 / len(x))) for x in lengths for s in x}

        def size_of(size: Size) -> int:
            return size.factor * math.prod(sampled.get(s, 1) for s in size.symbols)

        queries = (_SAMPLED_QUERIES * size_of(tiles.queries.size)).astype(np.int32)
        keys = np.tile(np.arange(size_of(tiles.keys.size), dtype=np.int32), [len(queries), 1])

        def visible() -> tf.Tensor:
            places = {tiles.queries: tf.constant(queries[:, None]), tiles.keys: tf.constant(keys)}
            return self.visible(size_of, {d: Range(x, x) for d, x in places.items()})

        try:
            rows = computed_now(visible)
        except (ValueError, tf.errors.InvalidArgumentError):  # The positions need other sizes.
            return Sample()
        seen, first = rows.sum(1), rows.argmax(1)
        is_window = 4 * seen.mean() < rows.shape[1] or not rows[:, [0, -1]].any()
        if not (is_window and seen.any()):
            return Sample(hides_keys=not rows.all())
        starts = (queries - queries[0] + first[0])[:, None]
        is_band = np.array_equal(rows, (keys >= starts) & (keys < starts + seen[0]))
        before = int(queries[0] - first[0]) if is_band else None
        return Sample(True, math.ceil(seen.mean()), before)
