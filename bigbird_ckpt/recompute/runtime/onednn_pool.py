"""Bypassing oneDNN's memory pool, which TensorFlow uses on recent processors and never shrinks.

TensorFlow chooses its allocator once, with the first tensor. So only a process that runs a single
command may choose: in a user's program, the choice would slow down the models that come later.
"""

import os

SETTING = "TF_ONEDNN_USE_SYSTEM_ALLOCATOR"

_may_bypass = False


def allow_bypass() -> None:
    """Declares that this process runs one command and nothing else."""
    global _may_bypass
    _may_bypass = True


def is_command() -> bool:
    """Tells whether `allow_bypass` has declared that."""
    return _may_bypass


def bypass() -> None:
    """Has tensors come from the C library, if that is allowed and the user has not chosen.

    oneDNN's kernels stay in use, so no result changes. After the first tensor it has no effect.
    """
    if _may_bypass:
        os.environ.setdefault(SETTING, "1")
