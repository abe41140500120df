"""Putting state back after code has run only for trial."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.replay import effects
from bigbird_ckpt.recompute.replay.journal import Result, read_variable
from bigbird_ckpt.recompute.replay.python_state import stream_state
from bigbird_ckpt.recompute.runtime import internals

# These change a resource, but nothing that a second run of the step could notice.
_UNNOTICED = ("FlushSummaryWriter", "InitializeTable", "LookupTableImport", "Write")


class Irreversible(Exception):
    """An op may change state that cannot be put back, such as an iterator's place."""


@contextlib.contextmanager
def python_randomness_kept(model: keras.Layer) -> Iterator[None]:
    """Puts back the global random streams, and any stream in an attribute of a model's layers."""
    attributes = (x for layer in (model, *internals.sublayers(model)) for x in vars(layer).values())
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for state, set_state in filter(None, map(stream_state, attributes)):
            stack.callback(set_state, state)
        yield


def _takes_resource(op_type: str) -> bool:
    arguments = internals.op_definition(op_type).input_arg
    return any(argument.type == tf.resource.as_datatype_enum for argument in arguments)


class Undo:
    """Remembers the values of variables, and assigns them again when its block ends.

    As the handler of a watcher, it finds each variable that the watched code uses, whoever owns it.
    It then raises `Irreversible` before an op that may change another resource.

    Attributes:
        handles: Those of the variables so far.
        obstacle: The type of the op for which it raised, if it did.
    """

    def __init__(self) -> None:
        self.handles: list[tf.Tensor] = []
        self.obstacle: str | None = None
        self._values: dict[int, tf.Tensor] = {}
        self._first_new = internals.next_tensor_id()

    def note(self, handles: Iterable[tf.Tensor]) -> None:
        """Remembers the variables among these resources, unless they are known or newly made."""
        for handle in handles:
            key = internals.tensor_id(handle)
            is_old = key < self._first_new and key not in self._values
            if is_old and internals.variable_dtype(handle) is not None:
                with internals.stop_recording():
                    self._values[key] = read_variable(handle)
                self.handles.append(handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for handle, value in zip(self.handles, self._values.values(), strict=True):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    def handle(self, op: effects.Op, run: Callable[[], Result]) -> Result:
        inner = [op_type for function in op.functions for op_type in effects.impure_ops(function)]
        for op_type in inner if op.effect is effects.Effect.CALL else [op.type]:
            is_safe = effects.leaves_no_trace(op_type) or op_type.startswith(_UNNOTICED)
            if _takes_resource(op_type) and not is_safe:
                self.obstacle = op_type
                raise Irreversible(op_type)
        self.note(op.handles)
        return run()

    def reuse(self, recipe: tuple[object, ...], run: Callable[[], Result]) -> Result:
        return run()
