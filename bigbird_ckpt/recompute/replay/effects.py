"""Which ops have state, and what a replay must do about each."""

import dataclasses
import enum
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.runtime import hooks, internals

CONTROL_FLOW = frozenset(
    [prefix + name for prefix in ("", "Stateless") for name in ("If", "While", "Case")]
    + ["PartitionedCall", "StatefulPartitionedCall"]
)
WITHOUT_GRADIENT = frozenset(["StopGradient", "ZerosLike", "OnesLike"])
_TENSORFLOW = os.path.dirname(tf.__file__) + os.sep
_PYTHON = ("EagerPyFunc", "PyFunc")
# Marked as stateful, but a second run gives the same result and changes nothing.
_REPEATABLE = ("CheckNumerics", "DebugIdentity", "DestroyResourceOp", "CudnnRNN")
# Inside control flow: these repeat exactly once the variables are wound back.
_REWINDABLE = (
    *_REPEATABLE,
    *("ReadVariableOp", "Assign", "Resource", "Var", "RngReadAndSkip", "RngSkip", "Stateful"),
    *("Assert", "Print", "LookupTableFind", "LookupTableSize", "Collective", "Nccl"),
    *("DisableCopyOnRead", "CrossReplicaSum"),
)
# Each of these draws from a stream that no other op has.
_OWN_STREAM = ("Multinomial", "ParameterizedTruncatedNormal", "Random", "TruncatedNormal")


class Effect(enum.Enum):
    """How an op is replayed."""

    PURE = "run again"
    KEPT = "run once, with its results kept for the replay"
    CALL = "run again, with its variables wound back"
    REFUSED = "not at all"


@dataclasses.dataclass
class Op:
    """An op that is about to run, eagerly or in a graph.

    Attributes:
        functions: The names of the functions that it calls.
        handles: Its resource inputs, as the caller knows them: before any capture.
    """

    type: str
    handles: Sequence[tf.Tensor]
    functions: Sequence[str] = ()

    @property
    def effect(self) -> Effect:
        return Effect.CALL if self.functions else effect_of(self.type)

    def key(self) -> tuple[object, ...]:
        """Names the stream that the op draws on: its resources, or else the line that made it."""
        if self.handles:
            return (self.type, *map(internals.tensor_id, self.handles))
        frame = hooks.calling_frame()
        while frame.f_back and frame.f_code.co_filename.startswith(_TENSORFLOW):
            frame = frame.f_back
        return (self.type, frame.f_code.co_filename, frame.f_lineno)

    def obstacle(self) -> str | None:
        """Says why the op cannot be replayed and what to do, or returns None if it can."""
        if self.effect is Effect.REFUSED:
            return _explain(self.type)
        stateful = [name for function in self.functions for name in stateful_ops(function)]
        return _explain(stateful[0]) if stateful else None


@functools.lru_cache(maxsize=4096)
def effect_of(op_type: str) -> Effect:
    """Classifies an op type. One that is not registered is the name of a function."""
    definition = internals.op_definition(op_type)
    if definition is None or op_type in CONTROL_FLOW:
        return Effect.CALL
    if op_type in _PYTHON:
        return Effect.REFUSED
    if not definition.is_stateful or op_type.startswith(_REPEATABLE):
        return Effect.PURE
    return Effect.KEPT


def _explain(op_type: str) -> str:
    if op_type in _PYTHON:
        return (
            f"it runs {op_type} (tf.py_function or tf.numpy_function), whose Python code may have "
            "state. Call it outside the region and pass its result in, or, if it is pure, use "
            "tf.numpy_function(..., stateful=False)."
        )
    return (
        f"it runs the stateful op {op_type} inside tf.cond, tf.while_loop or an inner tf.function, "
        "where its results cannot be kept. Put the region inside that branch, loop or function. "
        "For random numbers you can also use a Keras layer, keras.random or tf.random.Generator."
    )


def called_functions(op_type: str, attrs: Mapping[str, Any]) -> list[str]:
    """Lists the functions that an op calls, given its mapping of `AttrValue`s."""
    if op_type not in CONTROL_FLOW:
        return [op_type] if effect_of(op_type) is Effect.CALL else []
    values = (attrs[name] for name in sorted(attrs))  # A protobuf map has no fixed order.
    functions = [f for value in values for f in (value.func, *value.list.func)]
    return [function.name for function in functions if function.name]


@functools.lru_cache(maxsize=256)
def impure_ops(function: str) -> tuple[str, ...]:
    """Lists the kinds of ops with state in a function, and in those that it calls."""
    op_types: list[str] = []
    for node in internals.function_definition(function).node_def:
        effect = effect_of(node.op)
        if effect is Effect.CALL:
            op_types += [op for f in called_functions(node.op, node.attr) for op in impure_ops(f)]
        elif effect is not Effect.PURE:
            op_types.append(node.op)
    return tuple(dict.fromkeys(op_types))


def stateful_ops(function: str) -> list[str]:
    """Lists the ops in a function that would not repeat even with its variables wound back."""
    return [op_type for op_type in impure_ops(function) if not op_type.startswith(_REWINDABLE)]


def leaves_no_trace(op_type: str) -> bool:
    """Tells whether an op with state is known to change nothing but variables."""
    return op_type.startswith((*_REWINDABLE, *_OWN_STREAM)) and not op_type.startswith("Print")
