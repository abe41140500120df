"""The scratch memory of TensorFlow's own convolutions on a CPU, which run where oneDNN does not.

Their gradients *unfold* the input: they copy it once for each position of the kernel. They do that
for one example at a time, or for as many small ones as fit in a buffer.
"""

import math
from collections.abc import Sequence

import tensorflow as tf

from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator

_BUFFER = 30 * 2**20  # bytes


def unfolds(dtype: tf.DType) -> bool:
    """Tells whether convolutions in this dtype run on those kernels."""
    has_onednn = internals.uses_onednn() and dtype in (tf.float32, tf.bfloat16)
    return not (has_onednn or has_accelerator())


def unfolded_bytes(result: Sequence[int], kernel: Sequence[int], dtype: tf.DType) -> int:
    """Returns the scratch of one gradient, from the shapes of the result and the kernel."""
    if not unfolds(dtype) or math.prod(kernel[:-2]) == 1:
        return 0
    example = math.prod([*result[1:-1], *kernel[:-1], dtype.size])
    return min(result[0] * example, max(example, _BUFFER))
