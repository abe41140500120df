"""Letting the equal blocks of a stack share one trace, so that tracing does not grow with depth.

Two calls are twins if they are made in one call of a model, their layers have the same classes and
attributes, and their arguments have the same shapes. That proves that they trace the same only
for code that reads nothing else, so only the layers of Keras, KerasHub and this package take part.
"""

import contextlib
import dataclasses
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.tracing import Trace, trace
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.internals import get_keras_mask, tensor_id

_LIBRARIES = ("keras.", "keras_hub.", "tensorflow.", "bigbird_ckpt.")
_FOLDED = 128  # entries; a graph holds an eager tensor up to this size as a constant
_PLAIN = (type(None), bool, int, float, str, bytes, np.number, np.dtype, tf.DType)


class _Unknown(Exception):
    """A call involves something whose behaviour its description would not settle."""


class _Call:
    """A description of a call in which twins agree.

    Attributes:
        members: The layers, variables and tensors that it involves, in an order that twins share.
    """

    def __init__(self, layer: keras.layers.Layer, arguments: Any) -> None:
        self.members: list[Any] = []
        self._numbers: dict[int, int] = {}
        self.key = self._describe([layer, arguments, internals.inherited_arguments()])

    def _describe(self, x: Any) -> object:
        if isinstance(x, _PLAIN):
            return type(x), x
        if isinstance(x, Mapping):
            return tuple((self._describe(key), self._describe(x[key])) for key in x)
        if isinstance(x, list | tuple | set | frozenset):
            return isinstance(x, tuple), tuple(map(self._describe, x))
        if isinstance(x, np.ndarray | tf.TensorShape):
            return repr(x) if isinstance(x, tf.TensorShape) else (x.dtype, x.shape, x.tobytes())
        if id(x) in self._numbers:
            return self._numbers[id(x)]
        self._numbers[id(x)] = len(self.members)
        self.members.append(x)
        if isinstance(x, tf.Tensor):
            is_known = not tf.is_symbolic_tensor(x) and x.shape.num_elements() <= _FOLDED
            entries = np.array(x.numpy()).tobytes() if is_known else None
            return x.dtype, repr(x.shape), entries, self._describe(get_keras_mask(x))
        if isinstance(x, keras.Variable):
            return x.dtype, tuple(x.shape), x.trainable
        return self._describe_object(x)

    def _describe_object(self, x: Any) -> object:
        is_code = isinstance(x, types.FunctionType | type)
        classes = [x] if is_code else type(x).__mro__[:-1]
        if not all(c.__module__.startswith((*_LIBRARIES, "abc")) for c in classes):
            raise _Unknown
        if is_code:
            return id(x)
        if isinstance(x, keras.initializers.Initializer):  # which a built layer no longer uses
            return None
        if isinstance(x, keras.random.SeedGenerator):
            return self._describe(x.state)
        if isinstance(x, keras.Model | tf.Variable) or not hasattr(x, "__dict__"):
            raise _Unknown
        if not isinstance(x, keras.layers.Layer):
            return type(x), self._describe(vars(x))
        if not x.built:
            raise _Unknown
        return type(x), self._describe(internals.layer_attributes(x))


@dataclasses.dataclass
class _Template:
    """The first of some twins. `unmasked` numbers the members whose Keras mask it removed."""

    call: _Call
    traced: Trace
    unmasked: list[int]

    @property
    def _captured(self) -> list[tf.Tensor]:
        """The trace's inputs that are not the values of variables."""
        return self.traced.values[: len(self.traced.values) - len(self.traced.variables)]

    def for_twin(self, call: _Call) -> Trace:
        traced = self.traced
        twins = dict(zip(map(id, self.call.members), call.members, strict=True))
        variables = [twins[id(variable)] for variable in traced.variables]
        for number in self.unmasked:
            internals.set_keras_mask(call.members[number], None)
        return dataclasses.replace(
            traced,
            values=[twins.get(id(x), x) for x in self._captured]
            + list(map(internals.stored_value, variables)),
            variables=variables,
            updates=[(twins[id(variable)], x) for variable, x in traced.updates],
            losses=[(twins[id(layer)], x) for layer, x in traced.losses],
            passed_through={
                tensor_id(x): twins[id(x)] for x in self.call.members if isinstance(x, tf.Tensor)
            },
        )

    @property
    def is_complete(self) -> bool:
        """Whether the description names all the state that the trace uses."""
        traced = self.traced
        used = [*traced.variables, *(x for x, _ in (*traced.updates, *traced.losses))]
        used += filter(tf.is_symbolic_tensor, self._captured)
        return set(map(id, used)) <= set(map(id, self.call.members))


_TEMPLATES: weakref.WeakKeyDictionary[Any, dict[object, _Template]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def shared_trace(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], layer: keras.Layer
) -> Iterator[Trace]:
    """Like `trace` for a function that calls one layer, but takes the trace of a twin if it can."""
    scope = internals.model_call()
    templates = {} if scope is None else _TEMPLATES.setdefault(scope, {})
    try:
        call = _Call(layer, (args, kwargs))
    except _Unknown:
        call = None
    key = call and (call.key, tf.executing_eagerly() or id(tf.compat.v1.get_default_graph()))
    if call and key in templates:
        yield templates[key].for_twin(call)
        return
    masked = [n for n, x in enumerate(call.members if call else ()) if _has_mask(x)]
    with trace(function, args, kwargs, [layer], over_time=True) as traced:
        yield traced
    if call:
        unmasked = [number for number in masked if not _has_mask(call.members[number])]
        if (template := _Template(call, dataclasses.replace(traced), unmasked)).is_complete:
            templates[key] = template


def _has_mask(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and get_keras_mask(x) is not None
