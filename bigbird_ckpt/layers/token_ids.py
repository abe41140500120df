"""Checking a model's token ids, and looking them up in a table."""

import math

import tensorflow as tf

from bigbird_ckpt.functional.arguments import TensorLike
from bigbird_ckpt.recompute.graphs.tracing import is_tracing_block
from bigbird_ckpt.recompute.runtime.internals import in_xla_context


def checked_ids(name: str, ids: TensorLike) -> tf.Tensor:
    """Returns (batch, length) ids as int32."""
    ids = tf.convert_to_tensor(ids)
    if ids.shape.rank != 2:
        raise ValueError(f"{name} must have shape (batch, length), not {ids.shape}.")
    if ids.dtype.is_floating and ids.dtype.size < 4:
        raise ValueError(
            f"{name} arrived as {ids.dtype.name}, which rounds ids. Give integers, "
            "for example with keras.Input(..., dtype='int32')."
        )
    return tf.cast(ids, tf.int32)


def look_up(table: tf.Tensor, ids: tf.Tensor, size_name: str) -> tf.Tensor:
    """Gathers rows. An id outside the table raises, or under XLA, which cannot, gives NaN."""
    size = table.shape[0]
    known = (ids >= 0) & (ids < size)
    if in_xla_context():
        return tf.where(known[..., None], tf.gather(table, ids), math.nan)
    if is_tracing_block():
        return tf.gather(table, ids)
    message = f"Ids must be from 0 to {size - 1}, as {size_name} is {size}, but they span"
    check = tf.debugging.Assert(
        tf.reduce_all(known), [message, tf.reduce_min(ids), tf.reduce_max(ids)]
    )
    with tf.control_dependencies([check]):
        return tf.gather(table, ids)
