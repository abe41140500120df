"""The Python-side state that a function saw, put back for its replay."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.runtime import internals

_UNSET = object()
_DEPTH = 4


class _Binding:
    """A variable of an enclosing function, or a global one, and the value that it had."""

    def __init__(self, place: Any, name: str | None = None) -> None:
        self._place, self._name = place, name
        self.value = self.get()

    def get(self) -> Any:
        if self._name is not None:
            return self._place.get(self._name, _UNSET)
        try:
            return self._place.cell_contents
        except ValueError:
            return _UNSET

    def set(self, value: Any) -> None:
        if self._name is None and value is _UNSET:
            del self._place.cell_contents
        elif self._name is None:
            self._place.cell_contents = value
        elif value is _UNSET:
            del self._place[self._name]
        else:
            self._place[self._name] = value


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(value) for value in code.co_consts if isinstance(value, types.CodeType))
    return set(code.co_names).union(*inner)


def _bindings(function: Any, seen: set[int], depth: int = _DEPTH) -> list[_Binding]:
    """Lists the outer variables of a function, and of the functions that those hold."""
    if isinstance(function, functools.partial):
        function = function.func
    function = function.__func__ if isinstance(function, types.MethodType) else function
    if not isinstance(function, types.FunctionType) or id(function) in seen or not depth:
        return []
    if (function.__module__ or "").startswith(("tensorflow.", "keras.")):
        return []
    seen.add(id(function))
    found = [_Binding(cell) for cell in function.__closure__ or ()]
    scope = function.__globals__
    found += [_Binding(scope, name) for name in _names(function.__code__) if name in scope]
    return found + [inner for b in found for inner in _bindings(b.value, seen, depth - 1)]


class Surroundings:
    """A snapshot of outer Python variables, Keras' scopes, the device and the replica.

    By the backward pass a loop variable has moved on and all those scopes have closed.

    Attributes:
        masks: Captured tensors, each with the Keras mask that it had. Attention layers remove them.
    """

    def __init__(self, function: Any) -> None:
        self._bindings = _bindings(function, set())
        self.masks: list[tuple[tf.Tensor, Any]] = []
        self._scopes = internals.copy_keras_scopes()
        self._device = internals.current_device()
        self._replica = (
            tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
        )

    def forget_own_changes(self) -> None:
        """Leaves to the function the variables that it has just assigned itself."""
        self._bindings = [b for b in self._bindings if b.value is not _UNSET and b.get() is b.value]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Runs the block in the surroundings of the snapshot."""
        with contextlib.ExitStack() as stack:
            for binding in self._bindings:
                if (now := binding.get()) is not binding.value:
                    stack.callback(binding.set, now)
                    binding.set(binding.value)
            for tensor, mask in self.masks:
                stack.callback(internals.set_keras_mask, tensor, internals.get_keras_mask(tensor))
                internals.set_keras_mask(tensor, mask)
            stack.enter_context(internals.keras_scopes(self._scopes))
            if (
                self._replica is not None
                and self._replica is not tf.distribute.get_replica_context()
            ):
                stack.enter_context(self._replica)
            if self._device:
                stack.enter_context(tf.device(self._device))
            yield
