"""Putting state back after code has run only for trial."""

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.replay import effects
from bigbird_ckpt.recompute.replay.journal import Result, read_variable
from bigbird_ckpt.recompute.runtime import internals

# These change a resource, but nothing that a second run of the step could notice.
_UNNOTICED = ("FlushSummaryWriter", "InitializeTable", "LookupTableImport", "Write")
_ABSENT, _SIMPLE = object(), (bool, int, float, str)
_TRACKED = (keras.Layer, keras.Metric, keras.Variable, keras.random.SeedGenerator, tf.Variable)


class Irreversible(Exception):
    """An op may change state that cannot be put back, such as an iterator's place."""


def _streams(model: keras.Layer | None) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """Yields the state of each stream that `own_streams_kept` names, and what sets that state."""
    layers = [] if model is None else [model, *internals.sublayers(model)]
    for x in (np.random, *(x for layer in layers for x in vars(layer).values())):
        if isinstance(x, np.random.Generator):
            yield x.bit_generator.state, functools.partial(setattr, x.bit_generator, "state")
        elif isinstance(x, np.random.RandomState) or x is np.random:
            yield x.get_state(), x.set_state
        elif isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
            yield x.getstate(), x.setstate


def stream_states(model: keras.Layer | None) -> bytes:
    """Returns what changes when a stream that `python_randomness_kept` puts back is drawn from."""
    return pickle.dumps([random.getstate(), *(state for state, _ in _streams(model))])


@contextlib.contextmanager
def own_streams_kept(model: keras.Layer | None) -> Iterator[None]:
    """Puts back NumPy's global random stream, and any stream in an attribute of a model's layer."""
    with contextlib.ExitStack() as stack:
        for state, set_state in _streams(model):
            stack.callback(set_state, state)
        yield


@contextlib.contextmanager
def python_randomness_kept(model: keras.Layer | None = None) -> Iterator[None]:
    """Also puts back Python's global stream, from which Keras draws the seeds of new weights."""
    with own_streams_kept(model), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        yield


def _entries(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [x for item in value.items() for x in item]
    return list(value) if isinstance(value, list) else []


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, _SIMPLE) and old == new)


def _put_back(layer: keras.Layer, name: str, value: Any, entries: list[Any]) -> bool:
    """Restores one attribute, and tells whether it had changed."""
    now = vars(layer).get(name, _ABSENT)
    held = _entries(now)
    if _is_same(value, now) and len(held) == len(entries) and all(map(_is_same, entries, held)):
        return False
    if any(isinstance(x, _TRACKED) for x in (now, *held)):
        return True
    vars(layer)[name] = value
    if value is _ABSENT:
        del vars(layer)[name]
    elif isinstance(value, list):
        value[:] = entries
    elif isinstance(value, dict):
        value.clear()
        value.update(zip(entries[::2], entries[1::2], strict=True))
    return True


@contextlib.contextmanager
def attributes_kept(layers: Iterable[keras.Layer]) -> Iterator[set[int]]:
    """Puts back the attributes of the built ones among these layers, and their lists and dicts.

    It gives a set, which afterwards holds the ids of the layers that had changed. A new layer,
    variable or metric stays, because Keras has counted it already.
    """
    before = [
        (layer, {name: (value, _entries(value)) for name, value in vars(layer).items()})
        for layer in layers
        if layer.built
    ]
    changed: set[int] = set()
    try:
        yield changed
    finally:
        for layer, saved in before:
            for name in saved.keys() | vars(layer).keys():
                is_own = not internals.is_bookkeeping(name)
                if is_own and _put_back(layer, name, *saved.get(name, (_ABSENT, []))):
                    changed.add(id(layer))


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
