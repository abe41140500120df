"""Cross-entropy over a large vocabulary that never holds more than a tile of the logits."""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.replay.context import may_recompute
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.gradients import attach_gradient, delayed_until
from bigbird_ckpt.recompute.runtime.placement import for_device
from bigbird_ckpt.recompute.runtime.tensor_types import Gradient, TensorLike
from bigbird_ckpt.recompute.runtime.xla_tuning import compiled_once
from bigbird_ckpt.recompute.tiling.buckets import bucket_length, cropped_like, may_vary, padded_to
from bigbird_ckpt.recompute.tiling.compiled import first_order_only
from bigbird_ckpt.recompute.tiling.tile_sizes import device
from bigbird_ckpt.recompute.tiling.tiles import at_least_float32, check_tile_size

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
        tile_size: At most this many positions and this many ids are scored at a time.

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
    inputs = [tf.reshape(hidden, [-1, table.shape[1]]), table, bias]
    ids = tf.reshape(tf.cast(labels, tf.int32), [-1])
    settings = (float(label_smoothing), tile_size or math.isqrt(device().most_bytes // 16))
    if may_recompute() and ids.shape[0] != 0:
        losses = (_in_bucket if may_vary(ids, 0) else _tiled)(inputs, ids, settings)
    else:
        logits = _logits(*inputs)
        wanted = _targets(
            ids, tf.range(table.shape[0]), table.shape[0], label_smoothing, logits.dtype
        )
        losses = tf.reduce_logsumexp(logits, 1) - tf.reduce_sum(wanted * logits, 1)
    losses = tf.where((ids >= 0) & (ids < table.shape[0]), losses, float("nan"))
    return tf.reshape(losses, keras.ops.shape(labels))


def _in_bucket(inputs: list[tf.Tensor], ids: tf.Tensor, settings: tuple[float, int]) -> tf.Tensor:
    rows = bucket_length(keras.ops.shape(ids)[0], _FEWEST_ROWS, _BUCKETS_PER_DOUBLING)
    padded = [padded_to(inputs[0], rows, 0), *inputs[1:]]
    return cropped_like(_tiled(padded, padded_to(ids, rows, 0), settings), ids, 0)


def _tiled(inputs: list[tf.Tensor], ids: tf.Tensor, settings: tuple[float, int]) -> tf.Tensor:
    with internals.stop_recording():
        losses, log_total = _forward(*inputs, ids, *settings)

    def backward(grads: list[Gradient]) -> list[Gradient]:
        grad = tf.convert_to_tensor(grads[0])
        hidden = delayed_until([grad], inputs[:1])[0] if internals.in_xla_context() else inputs[0]
        with internals.stop_recording():
            results = _backward(hidden, *inputs[1:], ids, log_total, grad, *settings)
        return first_order_only(results, [grad, *inputs])

    return attach_gradient([losses], inputs, backward)[0]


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


def _each_tile(
    hidden: tf.Tensor, table: tf.Tensor, tile_size: int, step: Callable[..., Any], state: Any
) -> Any:
    """Runs `step(rows, ids, exists, state)`. Indices past an end are clipped, and do not exist."""
    totals = keras.ops.shape(hidden)[0], table.shape[0]
    sizes = [min(total, tile_size) if isinstance(total, int) else tile_size for total in totals]
    down, across = ((total + size - 1) // size for total, size in zip(totals, sizes, strict=True))

    def body(index: tf.Tensor, carried: Any) -> Any:
        rows = index // across * sizes[0] + tf.range(sizes[0])
        ids = index % across * sizes[1] + tf.range(sizes[1])
        exists = (rows < totals[0])[:, None] & (ids < totals[1])
        return index + 1, step(
            tf.minimum(rows, totals[0] - 1), tf.minimum(ids, totals[1] - 1), exists, carried
        )

    count = down * across
    return tf.while_loop(lambda i, _: i < count, body, (0, state), parallel_iterations=1)[1]


@compiled_once
def _forward(
    hidden: tf.Tensor,
    table: tf.Tensor,
    bias: tf.Tensor,
    labels: tf.Tensor,
    smoothing: float,
    tile_size: int,
) -> tuple[tf.Tensor, tf.Tensor]:
    dtype = at_least_float32(hidden.dtype)

    def step(rows: tf.Tensor, ids: tf.Tensor, exists: tf.Tensor, state: Any) -> Any:
        logits = _logits(tf.gather(hidden, rows), tf.gather(table, ids), tf.gather(bias, ids))
        wanted = _targets(tf.gather(labels, rows), ids, table.shape[0], smoothing, dtype)
        expected = tf.reduce_sum(tf.where(exists & (wanted > 0), wanted * logits, 0), 1)
        so_far = tf.concat(
            [tf.gather(state[0], rows)[:, None], tf.where(exists, logits, dtype.min)], 1
        )
        return (
            tf.tensor_scatter_nd_max(state[0], rows[:, None], tf.reduce_logsumexp(so_far, 1)),
            tf.tensor_scatter_nd_add(state[1], rows[:, None], expected),
        )

    zeros = tf.zeros_like(labels, dtype)
    log_total, expected = _each_tile(hidden, table, tile_size, step, (zeros + dtype.min, zeros))
    return log_total - expected, log_total


@compiled_once
def _backward(
    hidden: tf.Tensor,
    table: tf.Tensor,
    bias: tf.Tensor,
    labels: tf.Tensor,
    log_total: tf.Tensor,
    grad: tf.Tensor,
    smoothing: float,
    tile_size: int,
) -> list[tf.Tensor]:
    def step(rows: tf.Tensor, ids: tf.Tensor, exists: tf.Tensor, totals: Any) -> Any:
        states, words = tf.gather(hidden, rows), tf.cast(tf.gather(table, ids), hidden.dtype)
        logits = _logits(states, words, tf.gather(bias, ids))
        wanted = _targets(tf.gather(labels, rows), ids, table.shape[0], smoothing, logits.dtype)
        errors = tf.exp(logits - tf.gather(log_total, rows)[:, None]) - wanted
        errors = tf.where(exists, errors * tf.gather(grad, rows)[:, None], 0)
        narrow = tf.cast(errors, hidden.dtype)
        parts = (
            tf.matmul(narrow, words),
            tf.matmul(narrow, states, transpose_a=True),
            tf.reduce_sum(errors, 0),
        )
        return [
            tf.tensor_scatter_nd_add(total, places[:, None], tf.cast(part, total.dtype))
            for total, places, part in zip(totals, (rows, ids, ids), parts, strict=True)
        ]

    inputs = (hidden, table, bias)
    totals = _each_tile(
        hidden,
        table,
        tile_size,
        step,
        [tf.zeros_like(x, at_least_float32(x.dtype)) for x in inputs],
    )
    return [tf.cast(total, x.dtype) for total, x in zip(totals, inputs, strict=True)]
