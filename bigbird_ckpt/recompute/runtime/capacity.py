"""How much memory this process holds, and how much more it may take."""

import contextlib
import contextvars
import functools
import math
import pathlib
from collections.abc import Iterator

import psutil
import tensorflow as tf

from bigbird_ckpt.recompute.runtime.context_variables import holding

MIB = 2**20
_CAP = contextvars.ContextVar("cap", default=math.inf)
_OWN_CGROUPS = pathlib.Path("/proc/self/cgroup")
_CGROUP_ROOT = pathlib.Path("/sys/fs/cgroup")


@functools.cache
def _gpu_limit() -> int:
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        return next(d.memory_limit_bytes for d in session.list_devices() if d.device_type == "GPU")


def held_memory() -> int:
    """Returns the bytes that this process holds on the first GPU, or else on the host."""
    if tf.config.get_visible_devices("GPU"):
        return int(tf.config.experimental.get_memory_info("GPU:0")["current"])
    return int(psutil.Process().memory_info().rss)


@contextlib.contextmanager
def capped(limit: int) -> Iterator[None]:
    """During the block, `free_memory` offers no more than would take this process to `limit`."""
    with holding(_CAP, limit):
        yield


def _cgroup_headrooms() -> Iterator[int]:
    """Yields what the limit of this process's cgroup leaves, and that of each group above it."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:  # version 2
            root, limit_file, field = _CGROUP_ROOT, "memory.max", "anon"
        elif "memory" in controllers.split(","):
            root, limit_file, field = _CGROUP_ROOT / "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        group = pathlib.PurePosixPath(path.lstrip("/"))
        for folder in (root / above for above in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # not mounted, or no limit
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit_file).read_text()) - int(used[field])


def free_memory() -> int:
    """Returns the bytes that the first GPU has free, or else the host or this process's cgroup."""
    if tf.config.get_visible_devices("GPU"):
        return _gpu_limit() - held_memory()
    host = psutil.virtual_memory().available
    return int(min(host, _CAP.get() - held_memory(), *_cgroup_headrooms()))
