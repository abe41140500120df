"""Cross-entropy over a large vocabulary that never holds more than a tile of the logits."""

import math

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.replay.context import may_recompute
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.placement import for_device
from bigbird_ckpt.recompute.runtime.tensor_types import TensorLike
from bigbird_ckpt.recompute.tiling.buckets import bucket_length, cropped_like, may_vary, padded_to
from bigbird_ckpt.recompute.tiling.compiled import compiled_region
from bigbird_ckpt.recompute.tiling.tile_sizes import device
from bigbird_ckpt.recompute.tiling.tiles import (
    Tensors,
    Tile,
    TileShape,
    at_least_float32,
    check_tile_size,
    map_tiles,
)

_FEWEST_ROWS, _BUCKETS_PER_DOUBLING = 32, 4


@internals.unconverted
def vocabulary_loss(
    hidden: TensorLike,
    table: TensorLike,
    labels: TensorLike,
    bias: TensorLike | None = None,
    label_smoothing: float = 0.0,
    tile_size: int | None = None,
) -> tf.Tensor:
    """Returns the cross-entropy of `hidden @ transpose(table) + bias` at each position.

    The logits are computed a tile at a time in both passes, and never all held at once.

    The result has the shape of `labels` and is at least float32. A label outside the vocabulary
    gives NaN, so give padding a valid label and weigh it by zero.

    Args:
        hidden: The vectors to score, of shape (..., width).
        table: A vector for each id, of shape (vocabulary, width), such as the word embeddings.
        labels: The right id at each position, as integers of shape (...).
        bias: What is added to each id's score, of shape (vocabulary,), if anything.
        label_smoothing: The weight taken from the right id and spread evenly over the others.
        tile_size: At most this many positions and this many ids are scored at a time. Each
            position keeps two numbers for each tile of ids, so a very small size saves no memory.

    Raises:
        ValueError: The shapes do not fit each other, the labels are not integers, `label_smoothing`
            is not at least 0 and below 1, or `tile_size` is not a whole number from 1.

    Example:
        >>> labels = tf.ones([2, 5], tf.int32)
        >>> losses = vocabulary_loss(tf.zeros([2, 5, 8]), tf.ones([100, 8]), labels)
        >>> tuple(losses.shape), round(float(losses[0, 0]), 3)
        ((2, 5), 4.605)
    """
    hidden, table, labels = map(tf.convert_to_tensor, (hidden, table, labels))
    fits = table.shape.rank == 2 and hidden.shape.is_compatible_with(labels.shape + table.shape[1:])
    if not (fits and labels.dtype.is_integer):
        raise ValueError(
            "vocabulary_loss needs hidden (..., width), table (vocabulary, width) and integer "
            f"labels (...), not {hidden.shape}, {table.shape} and {labels.dtype.name} "
            f"{labels.shape}."
        )
    bias = tf.zeros(table.shape[:1]) if bias is None else tf.convert_to_tensor(bias)
    if bias.shape != table.shape[:1]:
        raise ValueError(f"bias must have shape {table.shape[:1]}, not {bias.shape}.")
    if not 0 <= label_smoothing < 1:
        raise ValueError(
            f"label_smoothing must be at least 0 and below 1, not {label_smoothing!r}."
        )
    check_tile_size("tile_size", tile_size)
    hidden = tf.reshape(hidden, [-1, table.shape[1]])
    ids = tf.reshape(tf.cast(labels, tf.int32), [-1])
    settings = (float(label_smoothing), int(tile_size or math.isqrt(device().most_bytes // 16)))
    if may_recompute() and ids.shape[0] != 0:
        losses = _tiled_losses(settings, hidden, {"table": table, "bias": bias}, ids)
    else:
        logits = _logits(hidden, table, bias)
        wanted = _targets(
            ids, tf.range(table.shape[0]), table.shape[0], label_smoothing, logits.dtype
        )
        losses = tf.reduce_logsumexp(logits, 1) - tf.reduce_sum(wanted * logits, 1)
    losses = tf.where((ids >= 0) & (ids < table.shape[0]), losses, float("nan"))
    return tf.reshape(losses, keras.ops.shape(labels))


def _tiled_losses(
    settings: tuple[float, int], hidden: tf.Tensor, weights: Tensors, labels: tf.Tensor
) -> tf.Tensor:
    """The terms are joined outside the region, which would otherwise compute them once more."""
    rows = keras.ops.shape(labels)[0]
    if may_vary(labels, 0):
        rows = bucket_length(rows, _FEWEST_ROWS, _BUCKETS_PER_DOUBLING)
    terms = compiled_region(_terms_by_tile, settings)(
        {"hidden": padded_to(hidden, rows, 0)}, weights, {"labels": padded_to(labels, rows, 0)}
    )
    log_totals, expected = tf.unstack(terms, 2, axis=2)
    losses = tf.reduce_logsumexp(log_totals, 1) - tf.reduce_sum(expected, 1)
    return cropped_like(tf.reshape(losses, [-1]), labels, 0)


def _logits(hidden: tf.Tensor, table: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    products = tf.matmul(hidden, tf.cast(table, hidden.dtype), transpose_b=True)
    return tf.cast(products, at_least_float32(hidden.dtype)) + tf.cast(
        bias, at_least_float32(hidden.dtype)
    )


def _targets(
    labels: tf.Tensor, ids: tf.Tensor, size: int, smoothing: float, dtype: tf.DType
) -> tf.Tensor:
    right, other = (tf.constant(w, dtype) for w in (1 - smoothing, smoothing / max(size - 1, 1)))
    return tf.where(for_device(labels)[:, None] == for_device(ids), right, other)


def _terms_by_tile(
    settings: tuple[float, int], inputs: Tensors, weights: Tensors, constants: Tensors
) -> tf.Tensor:
    """Returns the logsumexp of each tile's logits, and their sum as the targets weigh them.

    The shape is (tiles of positions, tiles of ids, 2, positions in a tile). To `map_tiles`, a tile
    of positions is an example, and a tile of ids is one place in it. Each tile gathers its rows, so
    the table is never padded or copied.
    """
    smoothing, tile_size = settings
    count, size = keras.ops.shape(inputs["hidden"])[0], weights["table"].shape[0]
    height = min(count, tile_size) if isinstance(count, int) else tile_size
    width = min(size, tile_size)

    def terms(tile: Tile, rows: Tensors, shared: Tensors) -> Tensors:
        down, across = keras.ops.shape(rows["tiles"])
        last = keras.ops.shape(shared["labels"])[0] - 1  # It fills the last tile of positions up.
        positions = tf.minimum(tile.example * height + tf.range(down * height), last)
        ids = tile.start * width + tf.range(across * width)
        table, bias = (tf.gather(shared[n], tf.minimum(ids, size - 1)) for n in ("table", "bias"))
        logits = _logits(tf.gather(shared["hidden"], positions), table, bias)
        labels = tf.gather(shared["labels"], positions)
        wanted = _targets(labels, ids, size, smoothing, logits.dtype)
        exists, shape = for_device(ids) < size, [down, height, across, width]
        # A bias may rule ids out. A tile of nothing but minus infinity would have no gradient.
        scores = tf.where(exists & (logits != -math.inf), logits, logits.dtype.min)
        weighted = tf.where(exists & (wanted > 0), wanted * logits, 0)
        both = [
            tf.reduce_logsumexp(tf.reshape(scores, shape), 3),
            tf.reduce_sum(tf.reshape(weighted, shape), 3),
        ]
        return {"terms": tf.transpose(tf.stack(both), [1, 3, 0, 2])}

    tiles = tf.zeros([-(-count // height), -(-size // width)], tf.int32)
    return map_tiles(terms, {"tiles": tiles}, inputs | weights | constants, TileShape(1))["terms"]
