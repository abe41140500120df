"""Measuring how much memory a step takes, on a GPU or in this process."""

import contextlib
import gc
import pathlib
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

import psutil
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import allocations, heap, internals
from bigbird_ckpt.recompute.runtime.allocations import Usage
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator

_STATUS = pathlib.Path("/proc/self/status")
_CLEAR_REFS = pathlib.Path("/proc/self/clear_refs")


def peak_memory() -> int:
    """Returns the most bytes held so far: by the first GPU if there is one, else by the process."""
    if tf.config.get_visible_devices("GPU"):
        return int(tf.config.experimental.get_memory_info("GPU:0")["peak"])
    if _STATUS.exists():
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", _STATUS.read_text())[0])
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def tensor_bytes(structure: Any) -> int:
    """Returns the size of all the tensors in a nested structure."""
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return sum(x.shape.num_elements() * x.dtype.size for x in leaves if isinstance(x, tf.Tensor))


def step_memory(step: Callable[[], Any], warm_up: bool = True) -> int:
    """Returns the peak bytes of a warm `step()`, less what was held before and what it returns.

    `step` runs twice, or once with `warm_up=False`. It should return its gradients. The bytes are
    those of tensors. Where TensorFlow cannot report them, they are the process's resident memory.
    """
    return Meter().measure(step, warm_up).peak


class Meter:
    """Measures as `step_memory` does, and also at the moments when the step calls `mark`."""

    def __init__(self) -> None:
        self._device = "GPU:0" if tf.config.get_visible_devices("GPU") else "CPU:0"
        has_count = _reset_count(self._device)
        self._is_hidden = has_count and not has_accelerator() and not self._sees_tensors()
        self.is_counted = has_count and not self._is_hidden
        self._marks: list[int] = []

    def mark(self) -> None:
        """Notes what is held now. Any thread may call it."""
        allocations.mark()
        self._marks.append(self._count("current") if self.is_counted else _resident())

    def measure(self, step: Callable[[], Any], warm_up: bool = True) -> Usage:
        """Runs `step`. The peak leaves out what it returns."""
        if warm_up:
            step()
        gc.collect()
        self._marks = []
        if self.is_counted:
            usage, result = self._counted(step)
        elif self._is_hidden:
            usage, result = self._by_resident_memory(step)
        else:
            usage, result = self._uncounted(step)
        return Usage(max(usage.peak - tensor_bytes(result), 0), usage.marks)

    def _count(self, which: str) -> int:
        return int(tf.config.experimental.get_memory_info(self._device)[which])

    def _sees_tensors(self) -> bool:
        """With its pool bypassed, oneDNN's allocator counts 0 and tells the profiler nothing."""
        with tf.init_scope():
            probe = tf.ones([2**17])
        return self._count("current") >= tensor_bytes(probe)

    def _since(self, before: int, peak: int) -> Usage:
        return Usage(peak - before, [held - before for held in self._marks])

    def _counted(self, step: Callable[[], Any]) -> tuple[Usage, Any]:
        _reset_count(self._device)
        before = self._count("current")
        with contextlib.nullcontext() if has_accelerator() else allocations.recording() as exact:
            result = step()
            tf.test.experimental.sync_devices()
        return exact if exact and exact.peak else self._since(before, self._count("peak")), result

    def _uncounted(self, step: Callable[[], Any]) -> tuple[Usage, Any]:
        with (
            internals.cpu_allocations_reported() as is_reported,
            allocations.recording() if is_reported else contextlib.nullcontext() as exact,
        ):
            if exact:  # which is filled in as the block ends, so the peak is read after that
                return exact, step()
        return self._by_resident_memory(step)

    def _by_resident_memory(self, step: Callable[[], Any]) -> tuple[Usage, Any]:
        with heap.unpooled():
            heap.trim()
            before = _resident()
            peak, result = _resident_peak(step)
        return self._since(before, peak), result


def _reset_count(device: str) -> bool:
    try:
        tf.config.experimental.reset_memory_stats(device)
    except ValueError:
        return False
    return True


def _resident() -> int:
    return int(psutil.Process().memory_info().rss)


def _resident_peak(step: Callable[[], Any]) -> tuple[int, Any]:
    try:
        _CLEAR_REFS.write_text("5")  # resets the kernel's high-water mark
    except OSError:
        return _sampled_peak(step)
    result = step()
    return peak_memory(), result


def _sampled_peak(step: Callable[[], Any]) -> tuple[int, Any]:
    peak, done = _resident(), threading.Event()

    def sample() -> None:
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, _resident())

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        result = step()
    finally:
        done.set()
        sampler.join()
    return peak, result
