"""Calling a function again with its closure and global variables bound as they were.

The variables themselves are never assigned, since other threads may be reading them. The replay
runs a copy of each function that would see a changed one, with private variables of its own.
"""

import dataclasses
import functools
import numbers
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

_UNSET = object()
_DEPTH = 4


@dataclasses.dataclass(frozen=True, eq=False)
class _Binding:
    """A closure cell, or a name in a module's globals, and the value that it had."""

    place: Any
    name: str | None
    value: Any

    @property
    def has_changed(self) -> bool:
        return _read(self.place, self.name) is not self.value


def _read(place: Any, name: str | None) -> Any:
    if name is not None:
        return place.get(name, _UNSET)
    try:
        return place.cell_contents
    except ValueError:
        return _UNSET


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(value) for value in code.co_consts if isinstance(value, types.CodeType))
    return set(code.co_names).union(*inner)


def _function_in(value: Any) -> types.FunctionType | None:
    """Returns the Python function behind a value, unless it is TensorFlow's or Keras'."""
    value = value.func if isinstance(value, functools.partial) else value
    value = value.__func__ if isinstance(value, types.MethodType) else value
    if not isinstance(value, types.FunctionType):
        return None
    return None if (value.__module__ or "").startswith(("tensorflow.", "keras.")) else value


def closure_values(value: Any, depth: int = _DEPTH) -> list[Any]:
    """Lists the numbers, arrays and tensors that a function has closed over or has as defaults."""
    if isinstance(value, numbers.Number | np.ndarray | np.generic | tf.Tensor):
        return [value]
    held: Iterable[Any] = value if isinstance(value, tuple) else ()
    if isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.FunctionType) and _function_in(value):
        cells = (_read(cell, None) for cell in value.__closure__ or ())
        held = [*cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    return [x for item in held if depth for x in closure_values(item, depth - 1)]


class Bindings:
    """A snapshot of the outer variables of a function, and of the functions that those hold."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._bindings: dict[types.FunctionType, list[_Binding]] = {}
        self._add(function, _DEPTH)

    def _add(self, value: Any, depth: int) -> None:
        function = _function_in(value)
        if function is None or function in self._bindings or not depth:
            return
        scope = function.__globals__
        places: list[tuple[Any, str | None]] = [(cell, None) for cell in function.__closure__ or ()]
        places += [(scope, name) for name in _names(function.__code__) if name in scope]
        self._bindings[function] = [_Binding(*place, _read(*place)) for place in places]
        for binding in self._bindings[function]:
            self._add(binding.value, depth - 1)

    def forget_changed(self) -> None:
        """Drops the variables that were assigned since the snapshot, or had no value in it."""
        for bindings in self._bindings.values():
            bindings[:] = [b for b in bindings if b.value is not _UNSET and not b.has_changed]

    def rebound(self) -> Callable[..., Any]:
        """Returns the function, or if a variable has changed a copy that sees the old value."""
        stale: set[types.FunctionType] = set()

        def is_private(binding: _Binding) -> bool:
            return binding.has_changed or _function_in(binding.value) in stale

        while more := {
            function
            for function, bindings in self._bindings.items()
            if function not in stale and any(map(is_private, bindings))
        }:
            stale |= more
        private = [b for function in stale for b in self._bindings[function] if is_private(b)]
        twins = {id(b.place): dict(b.place) if b.name else types.CellType() for b in private}
        copies = {function: _copy(function, twins) for function in stale}
        for binding in private:
            twin, value = twins[id(binding.place)], _with_copies(binding.value, copies)
            if isinstance(twin, dict):
                twin[binding.name] = value
            else:
                twin.cell_contents = value
        return _with_copies(self._function, copies)


def _copy(function: types.FunctionType, twins: dict[int, Any]) -> types.FunctionType:
    copy = types.FunctionType(
        function.__code__,
        twins.get(id(function.__globals__), function.__globals__),
        function.__name__,
        function.__defaults__,
        tuple(twins.get(id(cell), cell) for cell in function.__closure__ or ()),
    )
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    vars(copy).update(vars(function))
    return copy


def _with_copies(value: Any, copies: dict[types.FunctionType, types.FunctionType]) -> Any:
    if _function_in(value) not in copies:
        return value
    if isinstance(value, functools.partial):
        return functools.partial(_with_copies(value.func, copies), *value.args, **value.keywords)
    if isinstance(value, types.MethodType):
        return types.MethodType(_with_copies(value.__func__, copies), value.__self__)
    return copies[value]
