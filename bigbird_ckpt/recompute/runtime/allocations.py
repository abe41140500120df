"""The bytes that tensors ask TensorFlow's CPU allocator for, as its profiler records them.

A pooling allocator's own count depends on what ran before, because it takes a free block whole if
that is under twice the request.
"""

import contextlib
import dataclasses
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.runtime import internals

_TAKEN, _RETURNED = "MemoryAllocation", "MemoryDeallocation"


@dataclasses.dataclass
class Usage:
    """The most bytes that were held beyond those at the start."""

    peak: int = 0


@contextlib.contextmanager
def recording() -> Iterator[Usage | None]:
    """Gives a `Usage` that is filled in when the block ends, or None if the profiler is taken."""
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            tf.profiler.experimental.start(folder)
        except (OSError, tf.errors.OpError):
            folder = None
        if folder is None:
            yield None
            return
        usage = Usage()
        try:
            yield usage
        finally:
            tf.profiler.experimental.stop()
        for file in pathlib.Path(folder).rglob("*.xplane.pb"):
            _add_up(internals.Profile.FromString(file.read_bytes()), usage)


def _events(profile: Any) -> Iterator[tuple[int, str, int, int]]:
    """Lists (picosecond, action, address, bytes)."""
    for plane in profile.planes:
        actions = {key: entry.name for key, entry in plane.event_metadata.items()}
        actions = {key: name for key, name in actions.items() if name in (_TAKEN, _RETURNED)}
        names = {key: entry.name for key, entry in plane.stat_metadata.items()}
        for line in plane.lines:
            for event in (event for event in line.events if event.metadata_id in actions):
                facts = {names[s.metadata_id]: s.uint64_value or s.int64_value for s in event.stats}
                when, action = (
                    1000 * line.timestamp_ns + event.offset_ps,
                    actions[event.metadata_id],
                )
                yield when, action, facts.get("addr", 0), facts.get("requested_bytes", 0)


def _add_up(profile: Any, usage: Usage) -> None:
    held, sizes = 0, {}
    for _, action, address, size in sorted(_events(profile)):
        if action == _TAKEN:
            sizes[address] = size
            held += size
            usage.peak = max(usage.peak, held)
        else:
            held -= sizes.pop(address, size)
