"""Making the C library's allocator give memory back to the system. Without glibc, all is idle.

glibc maps a large block on its own, and unmaps it when it is freed. But after the first such block
it takes all up to 32 MiB from its heaps, where the gaps between long-lived blocks stay resident.
"""

import contextlib
import ctypes
import functools
import gc
import sys
import threading
from collections.abc import Iterator

import psutil

from bigbird_ckpt.recompute.runtime import library_pages

_MIB = 2**20
_INTERVAL, _SLACK = 0.1, 32 * _MIB  # seconds, bytes


class _Statistics(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [("counts", ctypes.c_size_t * 10)]


_MAPPED, _IN_HEAPS = 4, 7  # the places of its `hblkhd` and `uordblks`
_most_needed = 0  # bytes, in any block of `trimmed_as_it_grows` so far


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    return library if hasattr(library, "malloc_trim") else None


def can_trim() -> bool:
    """Tells whether this module has any effect here."""
    return _glibc() is not None


def bytes_in_use() -> int:
    """Returns the bytes that glibc has handed out, or elsewhere the process's resident memory."""
    if (read := getattr(_glibc(), "mallinfo2", None)) is None:
        return int(psutil.Process().memory_info().rss)
    read.restype = _Statistics
    counts = read().counts
    return int(counts[_MAPPED] + counts[_IN_HEAPS])


def trim() -> None:
    """Returns the heaps' free pages to the system."""
    if libc := _glibc():
        libc.malloc_trim(0)


@contextlib.contextmanager
def trimmed_as_it_grows() -> Iterator[None]:
    """Trims the heaps during the block whenever the process is about to reach a new peak.

    Each of TensorFlow's threads has a heap of its own, and so has the code that traces and compiles
    a step. What one has freed is of no use to the others until it is trimmed. Above all
    earlier peaks the libraries' pages go too, since compiling has then read further ones.
    """
    process, has_ended = psutil.Process(), threading.Event()

    def watch() -> None:
        global _most_needed
        needed = 0
        while not has_ended.wait(_INTERVAL):
            if process.memory_info().rss > needed + _SLACK:
                trim()
                if process.memory_info().rss > _most_needed + _SLACK:
                    library_pages.release()
                needed = max(needed, process.memory_info().rss)
                _most_needed = max(_most_needed, needed)

    watcher = threading.Thread(target=watch, name="bigbird_ckpt trimming", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def release() -> None:
    """Gives back what tracing and compiling have left: garbage, free pages and the libraries'."""
    gc.collect()
    trim()
    library_pages.release()
