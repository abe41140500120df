"""Makes state act once: the forward pass writes a journal, and the replay reads from it.

Variable reads, random draws and all other stateful ops run only in the forward pass. The replay
gets their kept results, so it sees the same numbers, advances no stream and updates nothing.
A few small results of pure ops are kept too, because computing them again would take much memory.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from bigbird_ckpt.recompute.replay.effects import Effect, Op
from bigbird_ckpt.recompute.runtime import internals

_Key = tuple[object, ...]


@dataclasses.dataclass
class Result:
    """What an op gave.

    Attributes:
        op: In a graph, the operation that first gave it.
        entry: Its place in the journal, if it has one.
        replayed: Whether it comes from the journal, with the op not run.
    """

    outputs: Sequence[tf.Tensor]
    op: tf.Operation | None = None
    entry: tuple[_Key, int] | None = None
    replayed: bool = False


class Handler(Protocol):
    """Decides whether an op runs."""

    def handle(self, op: Op, run: Callable[[], Result]) -> Result:
        """Gives the result of an op with state."""

    def reuse(self, recipe: _Key, run: Callable[[], Result]) -> Result:
        """Gives the result of a pure op that is worth keeping. `recipe` says how it is computed."""


def _variables(op: Op) -> list[tf.Tensor]:
    unique = {internals.tensor_id(handle): handle for handle in op.handles}
    return [handle for handle in unique.values() if internals.variable_dtype(handle) is not None]


def read_variable(handle: tf.Tensor) -> tf.Tensor:
    """Reads the variable behind a resource handle."""
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=internals.variable_dtype(handle))


class Journal:
    """Runs every op, and keeps what a replay needs."""

    def __init__(self) -> None:
        self.entries: dict[_Key, list[Result]] = collections.defaultdict(list)
        self.obstacle: str | None = None

    def handle(self, op: Op, run: Callable[[], Result]) -> Result:
        self.obstacle = self.obstacle or op.obstacle()
        if op.effect is Effect.KEPT:
            key, result = op.key(), run()
            entry = (key, len(self.entries[key]))
            self.entries[key].append(Result(list(result.outputs), result.op, entry, replayed=True))
            return dataclasses.replace(result, entry=entry)
        for handle in _variables(op):
            self.entries["before", internals.tensor_id(handle)].append(
                Result([read_variable(handle)])
            )
        return run()

    def reuse(self, recipe: _Key, run: Callable[[], Result]) -> Result:
        result = run()
        self.entries[recipe].append(Result(list(result.outputs), result.op, replayed=True))
        return result

    def tensors(self) -> list[tf.Tensor]:
        """Lists all that was kept."""
        return [x for results in self.entries.values() for r in results for x in r.outputs]


class Replay:
    """Answers each op from a journal. One that the forward pass did not have runs as usual.

    Attributes:
        last_writes: In a graph, ops that must run before the replay counts as finished.
    """

    def __init__(self, journal: Journal) -> None:
        self._entries = journal.entries
        self._unread = {key: iter(results) for key, results in journal.entries.items()}
        self.last_writes: list[Any] = []

    def _next(self, key: _Key) -> Result | None:
        return next(self._unread.get(key, iter(())), None)

    def handle(self, op: Op, run: Callable[[], Result]) -> Result:
        if op.effect is Effect.KEPT:
            return self._next(op.key()) or run()
        earlier = [(h, self._next(("before", internals.tensor_id(h)))) for h in _variables(op)]
        values = [(handle, kept.outputs[0]) for handle, kept in earlier if kept is not None]
        if not values:
            return run()
        # Ops inside control flow are out of reach, so they get their variables as they were.
        with internals.stop_recording(), tf.control_dependencies(self.last_writes):
            current = [(handle, read_variable(handle)) for handle, _ in values]
        wound_back = _assign(values, [value for _, value in current])
        finished: list[Any] = []
        try:
            with tf.control_dependencies(wound_back):
                result = run()
            finished = [result.op]
        finally:
            self.last_writes = _assign(current, finished)
        return result

    def reuse(self, recipe: _Key, run: Callable[[], Result]) -> Result:
        # Recipes do not tell all called functions apart, so one that came twice may be two things.
        kept = self._entries.get(recipe, ())
        return kept[0] if len(kept) == 1 else run()


def _assign(values: list[tuple[tf.Tensor, tf.Tensor]], first: list[Any]) -> list[Any]:
    with internals.stop_recording(), tf.control_dependencies(first):
        writes = [tf.raw_ops.AssignVariableOp(resource=h, value=value) for h, value in values]
    return [write for write in writes if write is not None]


class NoWrites:
    """For the replay of a strategy's `merge_call`: reductions run again, updates do not."""

    def handle(self, op: Op, run: Callable[[], Result]) -> Result:
        is_write = op.effect is Effect.KEPT and not internals.op_definition(op.type).output_arg
        return Result([], replayed=True) if is_write and op.handles else run()

    def reuse(self, recipe: _Key, run: Callable[[], Result]) -> Result:
        return run()
