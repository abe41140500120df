"""How large a tile is by default. One rule serves every device, with that device's figures.

A tile grows until its widest tensor fills the device: first along the positions, and then across
heads and examples. Every entry counts as at least four bytes, since sums are taken in float32.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator

_MIB = 2**20
_FEWEST_QUERIES = 512  # XLA leaves a smaller product to a single thread of the CPU
_FEWEST_KEYS, _FEWEST_STEPS = 16, 4
_ALIGNMENT = 16  # keys; matrix kernels are fastest on multiples of it


@dataclasses.dataclass(frozen=True)
class Device:
    """What a kind of device wants of a tile.

    Attributes:
        filling_bytes: A tensor of this size keeps the device busy. On a CPU it fits the caches.
        most_bytes: The size that a tile's widest tensor should not exceed.
        rows: A matrix product with this many rows no longer waits for its weights.
        fewest_rows: A tile has this many rows, however wide they are.
        score_bytes: The size of a tile of attention's scores, of which several exist at once.
        heads: A tile of scores has all heads and examples, up to this number, before it grows.
    """

    filling_bytes: int
    most_bytes: int
    rows: int
    fewest_rows: int
    score_bytes: int
    heads: int


CPU = Device(_MIB, 16 * _MIB, rows=256, fewest_rows=64, score_bytes=_MIB // 2, heads=1)
ACCELERATOR = Device(  # measured on an H100
    32 * _MIB, 64 * _MIB, rows=2048, fewest_rows=256, score_bytes=32 * _MIB, heads=16
)


def device() -> Device:
    """Returns the figures of the device that TensorFlow trains on."""
    return ACCELERATOR if has_accelerator() else CPU


def larger(a: Index, b: Index) -> Index:
    """Returns the maximum, as a number if both are."""
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tf.maximum(a, b)


def smaller(a: Index, b: Index) -> Index:
    """Returns the minimum, as a number if both are."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tf.minimum(a, b)


def aligned(keys: Index) -> Index:
    """Rounds a number of keys up to one that suits matrix kernels."""
    return keys + -keys % _ALIGNMENT


def entry_bytes(dtype: tf.DType) -> int:
    """Returns what one entry of a tile counts for."""
    return max(int(dtype.size), 4)


def tile_rows(row_bytes: Index, kernel_bytes: int | None = None) -> Index:
    """Returns the rows of a tile, over all examples and heads, given the bytes of its widest.

    A head's tile that is as large as the head's kernel no longer waits for that kernel.
    """
    wants = device()
    most = min(wants.most_bytes, max(kernel_bytes or wants.most_bytes, wants.filling_bytes))
    filling = wants.rows * larger(wants.filling_bytes // wants.rows // row_bytes, 1)
    return smaller(filling, larger(most // row_bytes, wants.fewest_rows))


def spatial_tile_bytes() -> tuple[int, int]:
    """Returns the usual and the least size of the widest tensor in a tile of space."""
    return 2 * device().filling_bytes, device().filling_bytes // 2


def owned_by_a_tile(
    fitting: Index, lengths: Sequence[Index], margins: Sequence[int], spread: int
) -> list[Index]:
    """Returns the most positions that a tile of space owns along each of one or two axes.

    It has `fitting` places in all, unless its margins need more. Two axes share the work that
    margins may add, so a tile is then twice as many margins wide.
    """
    least = [max(len(lengths) * spread * margin, 1) for margin in margins]
    if len(lengths) < 2:
        return [larger(fitting, n) for n in least]
    first = larger(fitting // larger(lengths[1], 1), least[0])
    return [first, larger(fitting // least[0], least[1])]


def root(number: Index, degree: int) -> Index:
    """Returns a root, rounded down."""
    if isinstance(number, int):
        return int((number + 0.5) ** (1 / degree))
    return tf.cast((tf.cast(number, tf.float32) + 0.5) ** (1 / degree), tf.int32)


def steps_in_a_tile(length: Index, nests: bool) -> Index:
    """Returns a tile's time steps. What they save then about equals the states between tiles."""
    return larger(root(length // 16, 3) if nests else root(length // 8, 2), _FEWEST_STEPS)


class ScoreTile(NamedTuple):
    """The most queries, keys, and heads or examples in a tile of attention's scores."""

    queries: int
    keys: int
    heads: int


def _power_of_two(most: float) -> int:
    return 1 << max(int(most).bit_length() - 1, 0)


def score_tile(
    dtype: tf.DType, heads: int, tile_size: int | None, seen: int | None, slides: bool
) -> ScoreTile:
    """Sizes a tile of scores. Under a window, it computes at most four scores for each one seen.

    Args:
        heads: The number of heads and examples, as far as it is known.
        tile_size: The user's choice of queries and keys, if any.
        seen: How many keys a query sees, if the mask is a window.
        slides: Whether a tile can start at any key, and so just cover the windows of its queries.
    """
    wants = device()
    scores = wants.score_bytes // entry_bytes(dtype)
    heads = min(heads, wants.heads)
    keys = _power_of_two(1.25 * math.sqrt(scores / heads))
    queries = max(keys, _FEWEST_QUERIES)
    if tile_size:
        return ScoreTile(tile_size, tile_size, min(max(scores // tile_size**2, 1), wants.heads))
    if seen and slides:
        queries = min(queries, max(3 * seen // _ALIGNMENT, 1) * _ALIGNMENT)
        span = queries + seen - 1
        keys = aligned(math.ceil(span / math.ceil(span / keys)))
    elif seen:
        keys = min(keys, max(_power_of_two(0.75 * seen), _FEWEST_KEYS))
        queries = min(queries, 2 * keys)
    return ScoreTile(queries, keys, max(scores // (queries * keys), heads))
