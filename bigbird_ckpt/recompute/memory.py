"""Measuring how much memory a step takes, on a GPU or in this process."""

import contextlib
import ctypes
import gc
import os
import pathlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import tensorflow as tf

_STATUS = pathlib.Path("/proc/self/status")
_CLEAR_REFS = pathlib.Path("/proc/self/clear_refs")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 2**20


def peak_memory() -> int:
    """Returns the most bytes held so far: by the first GPU if there is one, else by the process."""
    if tf.config.get_visible_devices("GPU"):
        return int(tf.config.experimental.get_memory_info("GPU:0")["peak"])
    if _STATUS.exists():
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", _STATUS.read_text())[0])
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts in bytes


def tensor_bytes(structure: Any) -> int:
    """Returns the size of all the tensors in a nested structure."""
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return sum(x.shape.num_elements() * x.dtype.size for x in leaves if isinstance(x, tf.Tensor))


def step_memory(step: Callable[[], Any], warm_up: bool = True) -> int:
    """Returns the peak bytes of a warm `step()`, less what was held before and what it returns.

    `step` runs twice, or once with `warm_up=False`. It should return its gradients. The bytes are
    TensorFlow's own count where its allocator keeps one: on a GPU, and on a CPU with oneDNN. Such
    an allocator never gives memory back. Elsewhere they are the process's resident memory.
    """
    device = "GPU:0" if tf.config.get_visible_devices("GPU") else "CPU:0"
    is_counted = _reset_count(device)
    with contextlib.nullcontext() if is_counted else _prompt_release():
        if warm_up:
            step()
        gc.collect()
        peak, result = _counted_peak(step, device) if is_counted else _resident_peak(step)
    return max(peak - tensor_bytes(result), 0)


def _reset_count(device: str) -> bool:
    try:
        tf.config.experimental.reset_memory_stats(device)
    except ValueError:
        return False
    return True


def _counted_peak(step: Callable[[], Any], device: str) -> tuple[int, Any]:
    _reset_count(device)
    before = tf.config.experimental.get_memory_info(device)["current"]
    result = step()
    tf.test.experimental.sync_devices()
    return tf.config.experimental.get_memory_info(device)["peak"] - before, result


def _glibc() -> ctypes.CDLL | None:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    return library if hasattr(library, "malloc_trim") else None


@contextlib.contextmanager
def _prompt_release() -> Iterator[None]:
    """Makes freed tensors leave the process at once. That is slow, so it ends with the block."""
    libc = _glibc()
    if libc is None or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        yield
        return
    libc.mallopt(_M_MMAP_THRESHOLD, 65536)
    libc.mallopt(_M_TRIM_THRESHOLD, 131072)
    try:
        yield
    finally:  # the values at which glibc's own adaptation ends
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)


def _resident_peak(step: Callable[[], Any]) -> tuple[int, Any]:
    if libc := _glibc():
        libc.malloc_trim(0)
    before = psutil.Process().memory_info().rss
    try:
        _CLEAR_REFS.write_text("5")  # resets the kernel's high-water mark
    except OSError:
        peak, result = _sampled_peak(step)
        return peak - before, result
    result = step()
    return peak_memory() - before, result


def _sampled_peak(step: Callable[[], Any]) -> tuple[int, Any]:
    process, done = psutil.Process(), threading.Event()
    peak = process.memory_info().rss

    def sample() -> None:
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, process.memory_info().rss)

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        result = step()
    finally:
        done.set()
        sampler.join()
    return peak, result
