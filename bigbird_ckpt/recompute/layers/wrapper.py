"""Wrapper layers that leave no trace in weight paths or weight files."""

import dataclasses
import functools
import inspect
import types
import warnings
import weakref
from typing import Any

import keras

from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.running import run_block
from bigbird_ckpt.recompute.policies.formats import FORMAT_VERSION, check_version
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.replay.context import is_training
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.backends import require_tensorflow
from bigbird_ckpt.recompute.tiling.tiles import check_tile_size

_MADE: weakref.WeakValueDictionary[tuple[object, ...], Any] = weakref.WeakValueDictionary()


@functools.cache
def _named(wrapper: type, name: str) -> type:
    """Keras files a layer's weights under its class's name, so a wrapper borrows that name."""
    body = {"_wrapper_class": wrapper, **internals.stand_in_methods(wrapper)}
    made = types.new_class(name, (wrapper,), None, lambda ns: ns.update(body))
    made.__module__ = wrapper.__module__
    package, _, registered = keras.saving.get_registered_name(wrapper).rpartition(">")
    for layer_class in (made, wrapper) if package else ():  # saved as, and loaded by, `wrapper`
        keras.saving.register_keras_serializable(package, registered)(layer_class)
    return made


def _keeps_dropout_masks(layer: Any) -> bool:
    rates = (getattr(layer, name, 0) for name in ("dropout", "recurrent_dropout"))
    return hasattr(layer, "reset_dropout_mask") and any(rates)


class TransparentWrapper(internals.UnscopedLayer):
    """Passes everything on to the layer that it wraps, attributes included.

    Attributes:
        wrapped: That layer.
    """

    def __new__(cls, layer: Any = None, *args: Any, **kwargs: Any) -> Any:
        wrapper = vars(cls).get("_wrapper_class", cls)
        named = cls if layer is None else _named(wrapper, type(layer).__name__)
        made = super().__new__(named, layer, *args, **kwargs)
        if (
            layer is None
            or args
            or kwargs.keys() - {"granularity", "tile_size", "micro_batch_size"}
        ):
            return made
        key = (wrapper, id(layer), *sorted(kwargs.items()))
        return _MADE.setdefault(key, made)  # a shared layer must stay one layer

    def __init__(self, layer: keras.layers.Layer, **kwargs: Any) -> None:
        if "wrapped" in vars(self):
            return
        wrapper_name = type(self).__mro__[1].__name__
        require_tensorflow(wrapper_name, layer)
        if not isinstance(layer, keras.layers.Layer):
            raise TypeError(f"{wrapper_name} needs a Keras layer, not {layer!r}.")
        if any(_keeps_dropout_masks(cell) for cell in (layer, *getattr(layer, "cells", ()))):
            raise ValueError(
                f"{wrapper_name} cannot wrap the RNN cell {layer.name!r}, whose dropout masks "
                "its RNN must reset. Wrap the RNN layer instead."
            )
        kwargs.setdefault("name", internals.auto_name(f"{wrapper_name.lower()}_{layer.name}"))
        trainable = kwargs.pop("trainable", layer.trainable)
        regularizer = keras.regularizers.get(kwargs.pop("activity_regularizer", None))
        super().__init__(autocast=False, dtype=layer.dtype_policy, **kwargs)
        self.wrapped = layer
        if trainable != layer.trainable:
            layer.trainable = trainable
        if regularizer is not None:
            layer.activity_regularizer = regularizer

    def __getattr__(self, name: str) -> Any:
        wrapped = vars(self).get("wrapped")
        if wrapped is None or name.startswith(("__", "_self_")):
            raise AttributeError(name)
        return getattr(wrapped, name, wrapped) if name == "layer" else getattr(wrapped, name)

    def _belongs_to_wrapped(self, name: str) -> bool:
        """A write goes where it would be read, unless the wrapper or Keras makes it for itself."""
        if "wrapped" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            return False
        writer: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
        first = next(iter(writer.f_code.co_varnames), None)
        is_method = first == "self" or hasattr(type(self), writer.f_code.co_name)
        is_own = is_method and writer.f_locals.get(first) is self
        return not (is_own or internals.is_bookkeeping(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if self._belongs_to_wrapped(name):
            setattr(self.wrapped, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._belongs_to_wrapped(name):
            delattr(self.wrapped, name)
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return dir(self.wrapped)  # Keras saves what it finds here

    def build(self, input_shape: Any) -> None:
        if not self.wrapped.built:
            self.wrapped.build(input_shape)

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        self.wrapped.quantize(*args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # the wrapped layer has set the masks

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped.compute_output_shape(*args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return internals.unrecorded_symbolic_call(self.wrapped, args, self._passed_on(kwargs))

    def _passed_on(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Drops `mask=None`, which a functional model passes to layers that do not take it."""
        return {
            name: value for name, value in kwargs.items() if name != "mask" or value is not None
        }

    def _warn_if_counted_twice(self) -> None:
        layer = self.wrapped
        if any(
            x is layer or vars(x).get("wrapped") is layer
            for x in internals.connected_operations(self)
        ):
            warnings.warn(
                f"Layer {layer.name!r} is used both through {self.name!r} and apart from it, so "
                "this model's weight files do not fit the plain model. Use one wrapper for all of "
                "its calls, or enable_recomputation(model).",
                stacklevel=2,
            )

    def save_own_variables(self, store: Any) -> None:
        self._warn_if_counted_twice()
        self.wrapped.save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        self._warn_if_counted_twice()
        self.wrapped.load_own_variables(store)

    def save_assets(self, folder: str) -> None:
        getattr(self.wrapped, "save_assets", lambda _: None)(folder)

    def load_assets(self, folder: str) -> None:
        getattr(self.wrapped, "load_assets", lambda _: None)(folder)

    def get_build_config(self) -> None:
        return None  # the wrapped layer's is saved with it

    def get_config(self) -> dict[str, Any]:
        layer = keras.saving.serialize_keras_object(self.wrapped)
        return {"name": self.name, "layer": layer, "version": FORMAT_VERSION}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        check_version(config.pop("version", None))
        return cls(keras.saving.deserialize_keras_object(config.pop("layer")), **config)


@keras.saving.register_keras_serializable("bigbird_ckpt")
class Recompute(TransparentWrapper):
    """Wraps a layer or model so that its call is recomputed in the backward pass.

    The wrapped layer is left as it is. Its weights keep their paths, and weight files load into
    the model with or without the wrapper.

    Args:
        layer: Any Keras layer or model. The wrapper takes the arguments that it takes.
        granularity: "full" recomputes the call whole. "tiled" also runs it a few positions at a
            time, and "selective" recomputes only the attention inside it.
        tile_size: The queries or tokens in a tile. The default suits the device, and results do not
            depend on it.
        micro_batch_size: Run both passes on this many examples at a time, so that the layer's
            memory does not grow with the batch. Results, gradients and dropout masks stay the same.
        **kwargs: The wrapper's `name`, and `trainable`.

    Raises:
        TypeError: `layer` is not a Keras 3 layer.
        ValueError: `layer` is an RNN cell with dropout, the other arguments are invalid or do not
            go together, or Keras does not run on TensorFlow.
        RecomputeError: With `micro_batch_size`, when the layer is called: it mixes the examples of
            a batch other than by a sum or a mean, or its ops cannot be followed along
            the batch. In the backward pass: the layer cannot be replayed.

    Example:
        >>> inputs = keras.Input([4])
        >>> model = keras.Model(inputs, Recompute(keras.layers.Dense(2, name="dense"))(inputs))
        >>> model.weights[0].path
        'dense/kernel'
    """

    def __init__(
        self,
        layer: keras.layers.Layer,
        granularity: str = "full",
        tile_size: int | None = None,
        micro_batch_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        check_tile_size("micro_batch_size", micro_batch_size)
        if micro_batch_size and granularity != "full":
            raise ValueError(f"micro_batch_size does not combine with granularity={granularity!r}.")
        super().__init__(layer, **kwargs)
        self._micro_batch_size = micro_batch_size and int(micro_batch_size)
        self._policy = RecomputePolicy.for_each_layer(granularity, tile_size)

    @internals.unconverted
    def call(self, *args: Any, **kwargs: Any) -> Any:
        block, plan = Block.of(self.wrapped), self._policy.layer_plan
        assert plan is not None
        plan = dataclasses.replace(plan, micro_batch_size=self._micro_batch_size)
        return run_block(block, plan, args, self._passed_on(kwargs), is_training(kwargs))

    def get_config(self) -> dict[str, Any]:
        arguments = {"granularity": self._policy.granularity, "tile_size": self._policy.tile_size}
        if self._micro_batch_size:
            arguments["micro_batch_size"] = self._micro_batch_size
        return super().get_config() | arguments


@keras.saving.register_keras_serializable("bigbird_ckpt")
class Tiled(Recompute):
    """Wraps a layer so that it runs a few positions at a time, in both passes.

    It is short for `Recompute(layer, granularity="tiled")`. A layer that cannot be tiled is
    recomputed whole with a warning, and `recomputation_report` says why.

    Args:
        layer: Typically a feed-forward block or a transformer layer.
        tile_size: Positions at a time. The default suits the device. Results do not depend on it.
        **kwargs: The wrapper's `name`, and `trainable`.

    Raises:
        TypeError: `layer` is not a Keras 3 layer.
        ValueError: `tile_size` is not a whole number from 1, or `Recompute` would refuse the layer.

    Example:
        >>> block = keras.Sequential([keras.layers.Dense(64, "gelu"), keras.layers.Dense(8)])
        >>> tuple(Tiled(block, tile_size=16)(keras.ops.ones([2, 100, 8])).shape)
        (2, 100, 8)
    """

    def __init__(
        self, layer: keras.layers.Layer, tile_size: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(layer, "tiled", tile_size, **kwargs)

    @property
    def tile_size(self) -> int | None:
        """The positions in a tile, or None for the device's default."""
        return self._policy.tile_size

    @tile_size.setter
    def tile_size(self, tile_size: int | None) -> None:
        self._policy = RecomputePolicy.for_each_layer("tiled", tile_size)

    def get_config(self) -> dict[str, Any]:
        return {key: x for key, x in super().get_config().items() if key != "granularity"}
