"""Telling whether the ops that are being made will run on a GPU's own kernels."""

from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator


def uses_gpu_kernels() -> bool:
    """Tells whether each op needs a GPU kernel. Most of those keep int32 in host memory."""
    return has_accelerator() and not internals.in_xla_context()
