"""Measuring how much memory a step takes, on a GPU or in this process."""

import contextlib
import math
import pathlib
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import psutil
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import allocations, heap
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator

_STATUS = pathlib.Path("/proc/self/status")
_INTERVAL, _ENOUGH_SAMPLES = 0.001, 100  # seconds between samples, and their number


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
    """Returns the size of all the tensors in a nested structure. Unknown sizes count as 0."""
    leaves = tf.nest.flatten(structure, expand_composites=True)
    tensors = (x for x in leaves if isinstance(x, tf.Tensor))
    return sum((x.shape.num_elements() or 0) * x.dtype.size for x in tensors)


def weight_bytes(weights: Iterable[Any]) -> int:
    """Returns the size of the variables."""
    return sum(math.prod(w.shape) * tf.as_dtype(w.dtype).size for w in weights)


def step_memory(
    step: Callable[[], Any], warm_up: bool = True, most_runs: int = 20, may_profile: bool = True
) -> int:
    """Returns the peak bytes of a warm `step()`, less what was held before and what it returns.

    The bytes are those that the allocator behind the tensors has handed out: TensorFlow's own on a
    GPU or with a memory pool, and otherwise the C library's. No setting of either is changed.

    Args:
        step: It should return its gradients.
        warm_up: Whether to run it once beforehand, so that tracing and compiling do not count.
        most_runs: The C library's count has no peak, so it is sampled as the step runs. A short
            step is run up to this many times, until there are enough samples.
        may_profile: Whether the profiler may record each allocation, which is exact under a pool.
            For the many small ops of a recurrent layer, its records would take gigabytes.
    """
    if warm_up:
        step()
    if _is_counted(device := _device()):
        if may_profile or has_accelerator() or not heap.can_trim() or _counts_small_tensors():
            return max(_counted_peak(step, device, may_profile and not has_accelerator()), 0)
        with _sampling() as small:  # oneDNN's pool leaves small tensors to the C library.
            counted = _counted_peak(step, device, False)
        held = max(small[0], small[-1])  # What stays is the pool itself, which may have grown.
        return max(counted + max(small) - held, 0)
    most, samples = 0, 0
    for _ in range(most_runs):
        peak, count = _sampled_peak(step)
        most, samples = max(most, peak), samples + count
        if samples >= _ENOUGH_SAMPLES:
            break
    return most


def can_measure() -> bool:
    """Tells whether `step_memory` has an allocator's count to read.

    Without one it sees only resident memory, and misses all that an earlier step left for reuse.
    """
    return heap.can_trim() or _is_counted(_device())


def _device() -> str:
    return "GPU:0" if tf.config.get_visible_devices("GPU") else "CPU:0"


def _is_counted(device: str) -> bool:
    """With its pool bypassed, oneDNN's allocator has a count, but that stays 0."""
    try:
        return _rises_to_hold(2**17, device)
    except ValueError:
        return False


def _counts_small_tensors() -> bool:
    return _rises_to_hold(2**13, "CPU:0", above=_count("CPU:0"))


def _rises_to_hold(entries: int, device: str, above: int = 0) -> bool:
    """Tells whether the allocator's count has room, above some bytes, for a tensor that we make."""
    with tf.init_scope():
        probe = tf.ones([entries])
    return _count(device) >= above + tensor_bytes(probe)


def _count(device: str) -> int:
    return int(tf.config.experimental.get_memory_info(device)["current"])


def _counted_peak(step: Callable[[], Any], device: str, profiles: bool) -> int:
    tf.config.experimental.reset_memory_stats(device)
    before = _count(device)
    with allocations.recording() if profiles else contextlib.nullcontext() as requested:
        result = step()
        tf.test.experimental.sync_devices()
    counted = tf.config.experimental.get_memory_info(device)["peak"] - before
    return (requested.peak if requested and requested.peak else counted) - tensor_bytes(result)


@contextlib.contextmanager
def polling(look: Callable[[], object], seconds: float) -> Iterator[None]:
    """Calls `look` in another thread, at intervals of `seconds`, until the block ends."""
    done = threading.Event()

    def poll() -> None:
        while not done.wait(seconds):
            look()

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def _sampling() -> Iterator[list[int]]:
    """Lists the bytes that the C library has handed out, from the block's start to its end."""
    samples = [heap.bytes_in_use()]
    with polling(lambda: samples.append(heap.bytes_in_use()), _INTERVAL):
        yield samples
    samples.append(heap.bytes_in_use())


def _sampled_peak(step: Callable[[], Any]) -> tuple[int, int]:
    """Returns the step memory of one run, and the number of samples behind it."""
    with _sampling() as samples:
        result = step()
    return max(samples) - samples[0] - tensor_bytes(result), len(samples)
