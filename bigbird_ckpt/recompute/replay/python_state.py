"""Keeping the user's Python objects as they were, while their code is traced only for trial."""

import collections
import contextlib
import dataclasses
import dis
import functools
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import hooks, internals

_LIBRARIES = {"keras", "keras_hub", "tensorflow", "numpy", "bigbird_ckpt", "builtins", "abc"}
_TRACKED = (keras.Layer, keras.Metric, keras.Variable, keras.random.SeedGenerator, tf.Variable)
_CALLED_BY_KERAS = (keras.Loss, keras.Regularizer)
_SEQUENCES = (list, set, collections.deque)
_STEP_METHODS = (
    "__call__",
    "call",
    "compute_mask",
    "train_step",
    "compute_loss",
    "compute_metrics",
)
_DEEPEST = 4  # references from a layer
_MOST_ENTRIES = 4096  # A longer list or dictionary is taken for data, such as a vocabulary.
_ABSENT = object()


@dataclasses.dataclass
class Changes:
    """What some code did to Python's state.

    Attributes:
        draws: How often it has drawn from a global random stream so far.
        layers: The ids of the layers whose attributes, or whose other objects, it changed.
        leaking: The ids of those among them that put a tensor elsewhere than in their attributes.
    """

    draws: int = 0
    layers: set[int] = dataclasses.field(default_factory=set)
    leaking: set[int] = dataclasses.field(default_factory=set)


@contextlib.contextmanager
def private_streams(with_seeds: bool = True) -> Iterator[Changes]:
    """Gives this thread copies of NumPy's and Python's global random streams during the block.

    Putting the streams back afterwards would undo what a data loader's thread has drawn meanwhile.
    Keras draws the seeds of new layers from Python's stream, which without `with_seeds` stays real.
    """
    changes, copies = Changes(), {np.random: np.random.RandomState(), random: random.Random()}

    def draw(method: Callable[..., Any], _: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
        changes.draws += method.__name__ not in ("get_state", "getstate")
        return method(*args, **kwargs)

    copies[np.random].set_state(np.random.get_state())  # type: ignore[attr-defined]
    copies[random].setstate(random.getstate())  # type: ignore[attr-defined]
    with contextlib.ExitStack() as stack:
        for module in copies if with_seeds else [np.random]:
            for name in module.__all__:
                if callable(method := getattr(copies[module], name, None)):
                    stack.enter_context(
                        hooks.lasting(module, name, functools.partial(draw, method))
                    )
        yield changes


def private_traces() -> contextlib.AbstractContextManager[None]:
    """Has this thread call copies of the user's `tf.function`s during the block.

    A trace that is made for trial assigns nothing, and the real step would go on to use it.
    """
    copies: dict[Any, Any] = {}

    def call(proceed: hooks.Hook, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        code = function.python_function
        package = (getattr(code, "__module__", None) or "").partition(".")[0]
        is_layers = isinstance(getattr(code, "__self__", code), keras.Layer)
        if is_layers or package not in ("tensorflow", "bigbird_ckpt"):
            function = copies[function] = copies.get(function) or internals.untraced_copy(function)
        return proceed(function, *args, **kwargs)

    return hooks.lasting(*internals.CALL_TF_FUNCTION, call)


def stream_state(x: object) -> tuple[Any, Callable[[Any], None]] | None:
    """Returns a random stream's state and what sets it, or None for any other object."""
    if isinstance(x, np.random.Generator):
        return x.bit_generator.state, functools.partial(setattr, x.bit_generator, "state")
    if isinstance(x, np.random.RandomState):
        return x.get_state(), x.set_state
    if isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
        return x.getstate(), x.setstate
    return None


def _package_of(x: Any) -> str:
    module = getattr(x if isinstance(x, type | types.FunctionType) else type(x), "__module__", "")
    return (module or "").partition(".")[0]


@functools.cache
def _is_installed(package: str) -> bool:
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in sys.stdlib_module_names or "-packages" in path


def _is_users(x: Any, layer: keras.Layer) -> bool:
    """An installed library's caches and queues are its own affair, unless it defines the layer."""
    package = _package_of(x)
    is_own = package in map(_package_of, type(layer).__mro__)
    return package not in _LIBRARIES and (is_own or not _is_installed(package))


@functools.lru_cache(1024)
def _assigned_in(code: types.CodeType) -> frozenset[str]:
    """Returns the global and enclosing variables that some code assigns."""
    stores = (x for x in dis.get_instructions(code) if x.opname in ("STORE_GLOBAL", "STORE_DEREF"))
    inner = (_assigned_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return frozenset(x.argval for x in stores).union(*inner).difference(code.co_cellvars)


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yields the attributes and the global and enclosing variables that some code may use."""
    yield from (*code.co_names, *code.co_freevars)
    for inner in (x for x in code.co_consts if isinstance(x, types.CodeType)):
        yield from _names_in(inner)


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _variables(function: types.FunctionType, names: Iterable[str]) -> dict[str, Any]:
    """Returns the values of those of a function's global and enclosing variables that have one."""
    cells, values = _cells(function), {}
    for name in names:
        with contextlib.suppress(KeyError, ValueError):
            values[name] = (
                cells[name].cell_contents if name in cells else function.__globals__[name]
            )
    return values


def _entries(holder: Any) -> dict[Any, Any]:
    """Returns what can be changed in an object. In a function, that is the variables it assigns."""
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, _SEQUENCES):
        return dict(enumerate(holder))
    if isinstance(holder, types.FunctionType):
        return _variables(holder, _assigned_in(holder.__code__))
    if isinstance(holder, type):
        return {name: x for name, x in vars(holder).items() if not name.startswith("__")}
    return {name: x for name, x in vars(holder).items() if not internals.is_bookkeeping(name)}


def _reached_from(layer: keras.Layer) -> Iterator[Any]:
    """Yields the layer, and the objects that its code may change in a step.

    Only methods that a step can come to are followed. Another one may be a data loader's, which
    goes on in its own thread meanwhile.
    """
    pending: list[tuple[Any, int]] = [(layer, 0)]
    seen, named = set(), set(_STEP_METHODS)
    unnamed: dict[str, list[tuple[Any, int]]] = collections.defaultdict(list)
    for x, depth in pending:
        if id(x) in seen or depth > _DEEPEST or (depth and isinstance(x, _TRACKED)):
            continue
        seen.add(id(x))
        if stream_state(x):
            yield x
        elif isinstance(x, types.MethodType | staticmethod | classmethod):
            pending.append((x.__func__, depth))
        elif isinstance(x, types.FunctionType) and _is_users(x, layer):
            yield x
            named.update(names := set(_names_in(x.__code__)))
            pending += [method for name in names for method in unnamed.pop(name, ())]
            pending += [(y, depth + 1) for y in _variables(x, names).values()]
        elif isinstance(x, type) and _is_users(x, layer):
            yield x
            for name, y in vars(x).items():
                (pending if name in named else unnamed[name]).append((y, depth))
        elif x is type(layer) and any(_is_users(base, layer) for base in x.__mro__):
            yield x  # It is our variant of the user's class, and what `type(self)` gives.
        elif x is layer or _is_holder(x, layer):
            yield x
            pending += [(y, depth + 1) for y in _entries(x).values() if not isinstance(y, type)]
            pending += [(y, depth) for y in type(x).__mro__]


def _is_holder(x: Any, layer: keras.Layer) -> bool:
    if isinstance(x, (dict, *_SEQUENCES)):
        return len(x) <= _MOST_ENTRIES
    if isinstance(x, type) or not hasattr(x, "__dict__"):
        return False
    is_simple = type(x).__mro__[1:] == (object,) or isinstance(x, _CALLED_BY_KERAS)
    is_plain = isinstance(x, types.SimpleNamespace) or dataclasses.is_dataclass(x)
    return is_plain or (is_simple and _is_users(x, layer))


def switches_of(layers: Iterable[keras.Layer]) -> dict[tuple[int, Any], object]:
    """Returns the whole numbers, truth values and texts that the user's code in a step can read.

    Those may decide which layers it calls, as a `depth` that grows during training does.
    """
    own = (x for x in layers if any(_is_users(base, x) for base in type(x).__mro__))
    reached = [x for layer in own for x in _reached_from(layer) if not stream_state(x)]
    functions = [x for x in reached if isinstance(x, types.FunctionType)]
    names = {name for function in functions for name in _names_in(function.__code__)}
    switches: dict[tuple[int, Any], object] = {}
    for holder in (x for x in reached if not isinstance(x, _SEQUENCES)):
        is_function = isinstance(holder, types.FunctionType)
        entries = (
            _variables(holder, _names_in(holder.__code__)) if is_function else _entries(holder)
        )
        for key, value in entries.items():
            if isinstance(value, int | str) and (key in names or isinstance(holder, dict)):
                switches[id(holder), key] = value
    return switches


def _is_same(old: Any, new: Any) -> bool:
    is_simple = type(old) is type(new) and isinstance(old, bool | int | float | str)
    return old is new or (is_simple and old == new)


def _assign(holder: Any, key: Any, value: Any) -> None:
    """Sets one of an object's entries, or removes it if the value is `_ABSENT`."""
    if isinstance(holder, types.FunctionType):
        cell = _cells(holder).get(key)
        holder, key = (holder.__globals__, key) if cell is None else (cell, "cell_contents")
    if not isinstance(holder, type | types.CellType):
        entries = holder if isinstance(holder, dict) else vars(holder)
        entries.pop(key, None) if value is _ABSENT else entries.update({key: value})
    elif value is _ABSENT:
        delattr(holder, key)
    else:
        setattr(holder, key, value)


def _refill(holder: Any, values: Iterable[Any]) -> None:
    if isinstance(holder, list):
        holder[:] = values
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(values)


def _state_of(holder: Any) -> Any:
    return (stream_state(holder) or [_entries(holder)])[0]


def _restore(holder: Any, before: Any, now: Any) -> list[Any] | None:
    """Puts an object back. Returns the values that were new in it, or None if it is as it was.

    A new layer, variable or metric stays, because Keras has counted it already.
    """
    if stream := stream_state(holder):
        if pickle.dumps(now) == pickle.dumps(before):
            return None
        stream[1](before)
        return []
    changed = [k for k in before | now if not _is_same(before.get(k, _ABSENT), now.get(k, _ABSENT))]
    new = {key: tf.nest.flatten(now.get(key)) for key in changed}
    passing = [key for key in changed if not any(isinstance(x, _TRACKED) for x in new[key])]
    if not isinstance(holder, _SEQUENCES):
        for key in passing:
            _assign(holder, key, before.get(key, _ABSENT))
    elif changed and passing == changed:
        _refill(holder, before.values())
    return [x for inside in new.values() for x in inside] if changed else None


@contextlib.contextmanager
def python_state_kept(layers: Iterable[keras.Layer], with_seeds: bool = True) -> Iterator[Changes]:
    """Undoes what the block does to random streams, and to the objects that built layers reach.

    Those are their attributes, and the variables, classes, containers, generators and plain objects
    that these or the code of a step refer to. The `Changes` are complete once the block has ended.
    """
    reached = [(layer, x) for layer in layers if layer.built for x in _reached_from(layer)]
    holders = {id(holder): holder for _, holder in reached}
    before = {key: _state_of(holder) for key, holder in holders.items()}
    with private_streams(with_seeds) as changes, private_traces():
        try:
            yield changes
        finally:
            now = {key: _state_of(holder) for key, holder in holders.items()}
            new = {key: _restore(x, before[key], now[key]) for key, x in holders.items()}
            for layer, holder in reached:
                if (values := new[id(holder)]) is not None:
                    changes.layers.add(id(layer))
                    if holder is not layer and any(map(tf.is_symbolic_tensor, values)):
                        changes.leaking.add(id(layer))
