"""The bytes that tensors ask TensorFlow's CPU allocator for, as its profiler records them.

The other measures depend on what ran before. A pooling allocator's count takes a free block whole
if that is under twice the request, and resident memory includes the gaps in the heap.
"""

import contextlib
import dataclasses
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.runtime import internals

_TAKEN, _RETURNED, _MARK = "MemoryAllocation", "MemoryDeallocation", "bigbird_ckpt_mark"


@dataclasses.dataclass
class Usage:
    """Bytes held beyond those at the start: at most, and at each `mark`."""

    peak: int = 0
    marks: list[int] = dataclasses.field(default_factory=list)


def mark() -> None:
    """Notes the present moment in the running record. Any thread may call it."""
    with tf.profiler.experimental.Trace(_MARK):
        pass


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
    """Lists (picosecond, kind, address, bytes)."""
    for plane in profile.planes:
        kinds = {key: entry.name for key, entry in plane.event_metadata.items()}
        kinds = {key: name for key, name in kinds.items() if name in (_TAKEN, _RETURNED, _MARK)}
        names = {key: entry.name for key, entry in plane.stat_metadata.items()}
        for line in plane.lines:
            for event in (event for event in line.events if event.metadata_id in kinds):
                facts = {names[s.metadata_id]: s.uint64_value or s.int64_value for s in event.stats}
                when, kind = 1000 * line.timestamp_ns + event.offset_ps, kinds[event.metadata_id]
                yield when, kind, facts.get("addr", 0), facts.get("requested_bytes", 0)


def _add_up(profile: Any, usage: Usage) -> None:
    held, sizes = 0, {}
    for _, kind, address, size in sorted(_events(profile)):
        if kind == _MARK:
            usage.marks.append(held)
        elif kind == _TAKEN:
            sizes[address] = size
            held += size
            usage.peak = max(usage.peak, held)
        else:
            held -= sizes.pop(address, size)
