"""Dividing a loop's dimensions into tiles, and visiting each tile.

The last tile along a dimension is moved back to end where the dimension does, so nothing is padded.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Size
from bigbird_ckpt.recompute.graphs.cuts import Dimension
from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.tiling.tile_ops import multiply
from bigbird_ckpt.recompute.tiling.tile_sizes import larger


class Division(NamedTuple):
    """A dimension's length, the size of its tiles, and their number."""

    length: Index
    size: Index
    tiles: Index

    @classmethod
    def evenly(cls, length: Index, most: Index) -> "Division":
        """Divides a length into the fewest equal tiles of at most this size."""
        if isinstance(most, int) and most == 1:
            return cls(length, 1, length)
        tiles = (length + (most - 1)) // most
        return cls(length, larger(length - 1, 0) // larger(tiles, 1) + 1, tiles)


# The dimensions that need several tiles, from the innermost outwards.
Grid = dict[Dimension, Division]


def filled(dimensions: Sequence[Dimension], size_of: Callable[[Size], Index], rows: Index) -> Grid:
    """Fills a tile with at most this many rows, from the last dimension to the first."""
    grid: Grid = {}
    for dimension in reversed(dimensions):
        grid[dimension] = division = Division.evenly(size_of(dimension.size), rows)
        if not (isinstance(rows, int) and rows == 1):
            rows = larger(rows // larger(division.length, 1), 1)
    return grid


def tile_count(grid: Grid) -> Index:
    """Returns the number of tiles in a grid."""
    return multiply(division.tiles for division in grid.values())


@dataclasses.dataclass
class Place:
    """Where one tile lies.

    Attributes:
        numbers: Along each dimension, which tile it is.
        spans: Along each dimension, its first place and its size.
        first_visit: Where it may overlap the tile before, whether each of its places is new.
    """

    numbers: dict[Dimension, tf.Tensor] = dataclasses.field(default_factory=dict)
    spans: dict[Dimension, tuple[Index, Index]] = dataclasses.field(default_factory=dict)
    first_visit: dict[Dimension, tf.Tensor] = dataclasses.field(default_factory=dict)

    @classmethod
    def at(cls, grid: Grid, index: tf.Tensor) -> "Place":
        """Locates the tile of this index."""
        place = cls()
        for dimension, division in grid.items():
            place.add(dimension, division, index % division.tiles)
            index //= division.tiles
        return place

    def add(self, dimension: Dimension, division: Division, number: tf.Tensor) -> None:
        """Narrows the tile to the one of this number along one more dimension."""
        length, size, _ = division
        start = multiply([number, size])
        self.numbers[dimension], self.spans[dimension] = number, (start, size)
        is_even = isinstance(size, int) and (
            size == 1 or (isinstance(length, int) and length % size == 0)
        )
        if not is_even:
            self.spans[dimension] = tf.minimum(start, length - size), size
            self.first_visit[dimension] = self.spans[dimension][0] + tf.range(size) >= start


def index_in(grid: Grid, numbers: Mapping[Dimension, tf.Tensor]) -> tf.Tensor:
    """Returns the index that `Place.at` turns into these numbers."""
    index = tf.constant(0)
    for dimension, division in reversed(grid.items()):
        index = index * division.tiles + numbers[dimension]
    return index
