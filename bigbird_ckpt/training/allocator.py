"""Settings of the allocators that last as long as the process, so only a command may change them.

In a user's program they would slow down the models that come later. This module does not import
TensorFlow, because the command line calls it first.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from bigbird_ckpt.recompute.runtime import heap

ONEDNN_SETTING = "TF_ONEDNN_USE_SYSTEM_ALLOCATOR"

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_ADAPTED_THRESHOLD = 32 * 2**20  # bytes, at which glibc's own adaptation ends

_is_command = False


def declare_command() -> None:
    """Declares that this process runs one command and nothing else."""
    global _is_command
    _is_command = True


def bypass_onednn_pool() -> None:
    """Has a command's tensors come from the C library, unless the user has chosen otherwise.

    On recent processors TensorFlow takes them from oneDNN's pool, which never shrinks. It chooses
    with the first tensor, after which this has no effect. The kernels and the results are the same.
    """
    if _is_command:
        os.environ.setdefault(ONEDNN_SETTING, "1")


@contextlib.contextmanager
def unpooled(from_bytes: int = 65536) -> Iterator[None]:
    """Makes freed tensors leave the process at once. That is slow, so it ends with the block.

    glibc cannot be told to adapt its thresholds again once they have been set. So they are set
    only in a process that runs one of our commands, and a user's program is trimmed instead.
    """
    if not (_is_command and heap.can_trim()) or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        yield
        heap.trim()
        return
    _map_blocks_from(from_bytes)
    try:
        yield
    finally:
        _map_blocks_from(_ADAPTED_THRESHOLD)


def _map_blocks_from(size: int) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, size)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)
