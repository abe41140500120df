"""Computing in all of float32's bits on a device that would round to fewer."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """During the block, no thread rounds the operands of float32 products to TF32's 10 bits.

    XLA reads that setting only when it compiles a function. So the block has traces of its own:
    it runs no program that was compiled to round, and leaves no slower one for later calls.
    """
    if not (has_accelerator() and tf.config.experimental.tensor_float_32_execution_enabled()):
        yield
        return
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        with internals.separate_traces("without TF32"):
            yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(True)
