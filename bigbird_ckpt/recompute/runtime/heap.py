"""Making the C library's allocator give memory back to the system. Without glibc, all is idle.

glibc maps a large block on its own, and unmaps it when it is freed. But after the first such block
it takes all up to 32 MiB from its heaps, where the gaps between long-lived blocks stay resident.
"""

import contextlib
import ctypes
import functools
import gc
import os
import sys
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 2**20


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    return library if hasattr(library, "malloc_trim") else None


def can_trim() -> bool:
    """Tells whether this module has any effect here."""
    return _glibc() is not None


def trim() -> None:
    """Returns the heaps' free pages to the system."""
    if libc := _glibc():
        libc.malloc_trim(0)


def release() -> None:
    """Collects Python's garbage, and then trims."""
    gc.collect()
    trim()


@contextlib.contextmanager
def unpooled(from_bytes: int = 65536) -> Iterator[None]:
    """Makes freed tensors leave the process at once. That is slow, so it ends with the block."""
    libc = _glibc()
    if libc is None or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        yield
        return
    libc.mallopt(_M_MMAP_THRESHOLD, from_bytes)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * from_bytes)
    try:
        yield
    finally:  # the values at which glibc's own adaptation ends
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
