"""Telling whether the ops that are being made will run on a GPU's own kernels."""

import tensorflow as tf

from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator


def uses_gpu_kernels() -> bool:
    """Tells whether each op needs a GPU kernel. Most of those keep int32 in host memory."""
    return has_accelerator() and not internals.in_xla_context()


def for_device(integers: tf.Tensor) -> tf.Tensor:
    """Returns positions or ids in a dtype whose arithmetic runs on the device."""
    return tf.cast(integers, tf.int64) if uses_gpu_kernels() else integers
