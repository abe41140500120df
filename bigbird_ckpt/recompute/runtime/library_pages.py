"""Letting go of the pages of TensorFlow's libraries. Without Linux, this does nothing.

Importing TensorFlow and compiling read some 500 MiB of code and tables, most of which no step reads
again. Those pages are copies of files, so the system maps any that is needed once more. It drops
them by itself at a cgroup's limit, but a limit on the resident memory counts them.
"""

import ctypes
import functools
import importlib.util
import mmap
import os
import sys
from typing import Any

import psutil


@functools.cache
def _read_only_ranges() -> list[tuple[int, int]]:
    """Lists the starts and ends of unchanged mappings. These libraries are never unloaded."""
    if sys.platform != "linux":
        return []
    package: Any = importlib.util.find_spec("tensorflow")
    folder = os.path.realpath(os.path.dirname(package.origin)) + os.sep
    ranges = (
        mapping.addr.split("-")
        for mapping in psutil.Process().memory_maps(grouped=False)
        if mapping.path.startswith(folder) and mapping.perms in ("r--p", "r-xp")
        if not (mapping.anonymous or mapping.swap)  # which are pages that the loader has written
    )
    return [(int(start, 16), int(end, 16)) for start, end in ranges]


def release() -> None:
    """Takes those pages out of the process's resident memory."""
    for start, end in _read_only_ranges():
        size = ctypes.c_size_t(end - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)
