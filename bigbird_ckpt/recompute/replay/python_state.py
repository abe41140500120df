"""Keeping the user's Python objects as they were, while their code is traced only for trial."""

import contextlib
import dataclasses
import functools
import pickle
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import hooks, internals

_LIBRARIES = {"keras", "keras_hub", "tensorflow", "numpy", "bigbird_ckpt", "builtins", "abc"}
_TRACKED = (keras.Layer, keras.Metric, keras.Variable, keras.random.SeedGenerator, tf.Variable)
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


def stream_state(x: object) -> tuple[Any, Callable[[Any], None]] | None:
    """Returns a random stream's state and what sets it, or None for any other object."""
    if isinstance(x, np.random.Generator):
        return x.bit_generator.state, functools.partial(setattr, x.bit_generator, "state")
    if isinstance(x, np.random.RandomState):
        return x.get_state(), x.set_state
    if isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
        return x.getstate(), x.setstate
    return None


def _is_users(x: Any) -> bool:
    module = getattr(x if isinstance(x, type | types.FunctionType) else type(x), "__module__", "")
    return (module or "").partition(".")[0] not in _LIBRARIES


def _entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list):
        return dict(enumerate(holder))
    return {name: x for name, x in vars(holder).items() if not internals.is_bookkeeping(name)}


def _named_in(function: types.FunctionType) -> Iterator[Any]:
    """Yields the global and enclosing variables that a function may use."""
    codes = [function.__code__]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        yield from (function.__globals__.get(name) for name in code.co_names)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            yield cell.cell_contents


def _reached_from(layer: keras.Layer) -> Iterator[tuple[Any, bool]]:
    """Yields the layer and the objects that its code may change, each with whether it owns it."""
    classes = filter(_is_users, type(layer).__mro__)
    methods = (x for c in classes for x in vars(c).values() if isinstance(x, types.FunctionType))
    pending, seen = [(layer, True, 0), *((x, False, 0) for x in methods)], set()
    for x, is_owned, depth in pending:
        if id(x) in seen or depth > _DEEPEST or (depth and isinstance(x, (*_TRACKED, type))):
            continue
        seen.add(id(x))
        if isinstance(x, types.FunctionType):
            pending += [(y, False, depth + 1) for y in _named_in(x)] if _is_users(x) else []
        elif stream_state(x):
            yield x, is_owned
        elif x is layer or _is_holder(x):
            yield x, is_owned
            pending += [(y, is_owned, depth + 1) for y in _entries(x).values()]


def _is_holder(x: Any) -> bool:
    if isinstance(x, list | dict):
        return len(x) <= _MOST_ENTRIES
    is_plain = isinstance(x, types.SimpleNamespace) or dataclasses.is_dataclass(x)
    return (is_plain or (_is_users(x) and type(x).__mro__[1:] == (object,))) and hasattr(
        x, "__dict__"
    )


def _is_same(old: Any, new: Any) -> bool:
    is_simple = type(old) is type(new) and isinstance(old, bool | int | float | str)
    return old is new or (is_simple and old == new)


def _put_back(holder: Any, before: dict[Any, Any], changed: Iterable[Any]) -> None:
    if isinstance(holder, list):
        holder[:] = before.values()
        return
    entries = holder if isinstance(holder, dict) else vars(holder)
    for key in changed:
        if key in before:
            entries[key] = before[key]
        else:
            del entries[key]


def _restored(holder: Any, before: Any, is_owned: bool) -> list[Any] | None:
    """Puts an object back. Returns the values that were new in it, or None if it is as it was.

    Another thread may use what no layer owns, so that is put back only if it got traced tensors.
    A new layer, variable or metric stays, because Keras has counted it already.
    """
    if state := stream_state(holder):
        if not is_owned or pickle.dumps(state[0]) == pickle.dumps(before):
            return None
        state[1](before)
        return []
    now = _entries(holder)
    changed = [k for k in before | now if not _is_same(before.get(k, _ABSENT), now.get(k, _ABSENT))]
    new = {key: tf.nest.flatten(now.get(key)) for key in changed}
    values = [x for inside in new.values() for x in inside]
    if not (changed and (is_owned or any(map(tf.is_symbolic_tensor, values)))):
        return None
    lasting = [key for key in changed if any(isinstance(x, _TRACKED) for x in new[key])]
    if not (lasting and isinstance(holder, list)):
        _put_back(holder, before, (key for key in changed if key not in lasting))
    return values


@contextlib.contextmanager
def python_state_kept(layers: Iterable[keras.Layer], with_seeds: bool = True) -> Iterator[Changes]:
    """Undoes what the block does to random streams, and to the objects that built layers reach.

    Those are their attributes, and the lists, dictionaries and plain objects that these or the
    layers' methods refer to. The `Changes` are complete once the block has ended.
    """
    reached = [(layer, *x) for layer in layers if layer.built for x in _reached_from(layer)]
    saved = {id(x): (stream_state(x) or [_entries(x)])[0] for _, x, _ in reached}
    with private_streams(with_seeds) as changes:
        try:
            yield changes
        finally:
            owned = {id(holder) for _, holder, is_owned in reached if is_owned}
            holders = {id(holder): holder for _, holder, _ in reached}
            new = {key: _restored(x, saved[key], key in owned) for key, x in holders.items()}
            for layer, holder, _ in reached:
                if (values := new[id(holder)]) is not None:
                    changes.layers.add(id(layer))
                    if holder is not layer and any(map(tf.is_symbolic_tensor, values)):
                        changes.leaking.add(id(layer))
