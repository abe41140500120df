"""Rounding lengths up to a few buckets, since XLA compiles a function again for each shape."""

import bisect
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.tensor_types import Index

_DOUBLINGS = 30


def may_vary(x: tf.Tensor, axis: int) -> bool:
    """Tells whether later runs of the calling code may have other sizes along this axis.

    Inside a step that XLA compiles whole, padding would save no compilation.
    """
    return tf.executing_eagerly() or (x.shape[axis] is None and not internals.in_xla_context())


def bucket_length(
    length: Index, shortest: int, per_doubling: int = 1, longest: int | None = None
) -> Index:
    """Returns the least bucket that holds `length`.

    The buckets double from `shortest`, in `per_doubling` equal steps, and `longest` is one too.
    """
    sizes = {
        (shortest << doubling) * (per_doubling + step) // per_doubling
        for doubling in range(_DOUBLINGS)
        for step in range(per_doubling)
    }
    buckets = sorted(size for size in {*sizes, longest or shortest} if size <= tf.int32.max)
    if isinstance(length, int):
        return buckets[bisect.bisect_left(buckets, length)]
    return tf.reduce_min(tf.where(buckets >= length, buckets, tf.int32.max))


def padded_to(x: tf.Tensor, length: Index, axis: int, value: Any = 0) -> tf.Tensor:
    """Lengthens one axis. The others keep what is known of their sizes."""
    extra = length - keras.ops.shape(x)[axis]
    if isinstance(extra, int) and extra == 0:
        return x
    paddings = [[0, extra if i == axis else 0] for i in range(x.shape.rank)]
    padded = tf.pad(x, paddings, constant_values=tf.cast(value, x.dtype))
    padded.set_shape([None if i == axis else size for i, size in enumerate(x.shape)])
    return padded


def cropped_like(y: tf.Tensor, x: tf.Tensor, axis: int) -> tf.Tensor:
    """Cuts `y` back to the size that `x` has along this axis."""
    cropped = y[(slice(None),) * axis + (slice(keras.ops.shape(x)[axis]),)]
    cropped.set_shape(x.shape[: axis + 1].concatenate(y.shape[axis + 1 :]))
    return cropped
