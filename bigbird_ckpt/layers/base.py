"""Layers that make their weights in the constructor, under Google's names."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.migration import migrated
from bigbird_ckpt.config.model import ModelConfig
from bigbird_ckpt.functional import primitives
from bigbird_ckpt.layers.frozen import FROZEN_KEY, frozen_config, restore_frozen
from bigbird_ckpt.recompute.runtime import shards
from bigbird_ckpt.recompute.runtime.backends import require_tensorflow
from bigbird_ckpt.recompute.runtime.internals import (
    current_path,
    in_xla_context,
    rename_variable,
    unconverted,
)


def create_initializer(initializer_range: float = 0.02) -> keras.initializers.Initializer:
    """Returns a normal initializer that is cut off at two standard deviations.

    Like every Keras initializer, one instance gives the same numbers each time it is called.
    """
    return keras.initializers.TruncatedNormal(stddev=initializer_range)


class _GoogleName(str):
    """A weight's name in Google's form, as in `bert/pooler/dense/kernel:0`.

    Keras' Adafactor gives its state the names of the weights, and Keras refuses a new variable
    whose name has a slash. For a name that is false, Keras makes one up instead.
    """

    def __bool__(self) -> bool:
        return False


def root_mean_square(weight: keras.Variable) -> float:
    """Returns the typical size of a weight's values."""
    return float(np.sqrt(np.mean(np.square(weight.numpy()))))


def short_name(weight: keras.Variable) -> str:
    """Returns the last part of a weight's path, such as `kernel`."""
    return weight.path.rpartition("/")[2]


class ScopedLayer(keras.layers.Layer):
    """A layer whose name may hold slashes, as in `bert/classifier`.

    Weights and sublayers made inside `with self.own_scope():` get that name in their paths.
    Keras allows no slash in a layer's own name, so there it becomes an underscore.

    As in Google's BigBird, a weight's `name` is its path with `:0`, and `training` may go by
    position.
    """

    name: str

    def __init__(self, name: str | None = None, **kwargs: Any) -> None:
        require_tensorflow(type(self).__name__)
        super().__init__(name=name and name.replace("/", "_"), **kwargs)
        self.scope_name = name or self.name
        self.built = True

    @contextlib.contextmanager
    def own_scope(self, name: str | None = None) -> Iterator[None]:
        """Opens the layer's name scope, or one of another name."""
        parts = (name or self.scope_name).split("/")
        with contextlib.ExitStack() as stack:
            for part in parts[:-1]:
                stack.enter_context(keras.name_scope(part))
            stack.enter_context(keras.name_scope(parts[-1], caller=self))
            # `add_weight` opens a scope of the layer's name, unless that is the innermost one.
            stack.callback(setattr, self, "name", self.name)
            self.name = parts[-1]
            yield

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        weight = super().add_weight(*args, **kwargs)
        rename_variable(weight, _GoogleName(f"{weight.path}:0"))
        return weight

    @unconverted
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Keras takes only tensors by position, so a switch and what follows it go by name.
        place = next((i for i, x in enumerate(args) if isinstance(x, bool)), None)
        if place:
            args, kwargs = named_from(place, self.call, args, kwargs)
        return super().__call__(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        config = {
            "name": self.scope_name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
        }
        frozen = frozen_config(self)
        return config | frozen if frozen[FROZEN_KEY] else config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        arguments = {k: x for k, x in config.items() if k not in (FROZEN_KEY, "pattern_length")}
        if "params" in arguments:
            arguments["params"] = migrated(arguments["params"])
        layer = super().from_config(arguments)
        restore_frozen(layer, config)
        return layer


def saved_params(params: Params) -> dict[str, Any]:
    """Returns `params` in a form that Keras can write to a file."""
    saved = {"architecture": ModelConfig.architecture, **params}
    if callable(saved.get("hidden_act")):
        saved["hidden_act"] = primitives.activation_config(saved["hidden_act"])
    return saved


def named_from(
    place: int, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments of a call, with those from `place` on given by name."""
    names = list(inspect.signature(function).parameters)
    if len(args) > len(names):
        raise TypeError(f"The call has {len(args)} arguments, but takes only {', '.join(names)}.")
    return args[:place], dict(**dict(zip(names[place:], args[place:], strict=False)), **kwargs)


class FusibleLayer(ScopedLayer):
    """A small layer whose weights a larger one can also take as tensors."""

    def tensors(self, prefix: str) -> dict[str, tf.Tensor]:
        """Returns the weights as `<prefix>/<weight name>`, cast as the running layer casts them."""
        return {f"{prefix}/{short_name(w)}": tf.convert_to_tensor(w.value) for w in self.weights}


class Dense(FusibleLayer):
    """A dense layer over the last axis. Ranks split its kernel along `split_axis`, if given.

    Attributes:
        lora_scale: The factor of its LoRA adapter, or None if it applies none.
    """

    lora_scale: float | None = None

    def __init__(
        self,
        inputs: int,
        units: int,
        initializer_range: float,
        use_bias: bool = True,
        activation: Callable[[tf.Tensor], tf.Tensor] = primitives.linear,
        split_axis: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.activation = activation
        with self.own_scope():
            initializer = create_initializer(initializer_range)
            self.kernel = shards.add_weight(
                self, "kernel", (inputs, units), initializer, split_axis
            )
            if use_bias:
                axis = 0 if split_axis == 1 else None
                self.bias = shards.add_weight(self, "bias", (units,), "zeros", axis)

    def add_adapter(self, rank: int, scale: float) -> None:
        """Adds `lora_a`, and `lora_b`, whose zeros leave the layer's results as they are."""
        with self.own_scope(
            self.kernel.path.rpartition("/")[0].removeprefix(current_path()).lstrip("/")
        ):
            self.lora_a, self.lora_b = adapter_weights(self, rank)
        self.lora_scale = scale

    def tensors(self, prefix: str) -> dict[str, tf.Tensor]:
        """The adapter's scale is part of the `lora_b` that this returns."""
        tensors = super().tensors(prefix)
        if self.lora_scale is None:
            return {name: x for name, x in tensors.items() if "/lora_" not in name}
        return tensors | {f"{prefix}/lora_b": tensors[f"{prefix}/lora_b"] * self.lora_scale}

    @unconverted
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.activation(primitives.dense(self.tensors("dense"), "dense", inputs))


def adapter_weights(layer: keras.layers.Layer, rank: int) -> tuple[keras.Variable, keras.Variable]:
    """Adds the two matrices of a LoRA adapter to a dense layer, and returns them."""
    inputs, units = layer.kernel.shape
    spread = keras.initializers.RandomUniform(-(inputs**-0.5), inputs**-0.5)
    return (
        layer.add_weight(name="lora_a", shape=(inputs, rank), initializer=spread),
        layer.add_weight(name="lora_b", shape=(rank, units), initializer="zeros"),
    )


class LayerNorm(FusibleLayer):
    """Layer normalization over the last axis, computed in float32 under mixed precision."""

    def __init__(self, size: int, epsilon: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon
        with self.own_scope():
            self.gamma, self.beta = (
                self.add_weight(shape=(size,), initializer=start, name=name, autocast=False)
                for name, start in (("gamma", "ones"), ("beta", "zeros"))
            )

    @unconverted
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return primitives.layer_norm(self.tensors("norm"), "norm", inputs, self.epsilon)


def constructor_arguments(variables: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    """Picks a constructor's own arguments out of its `locals()`, for `get_config`."""
    others = ("self", "name", "twin", "kwargs", "__class__")
    return tuple((name, value) for name, value in variables.items() if name not in others)


def without_keras_mask(x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Returns `x` free of the Keras `mask` that the caller applies, so that no sublayer sees it."""
    return x if mask is None else tf.identity(x)


def within_length(x: tf.Tensor, limit: int, setting: str = "max_encoder_length") -> tf.Tensor:
    """Returns `x`, having checked that axis 1 has from 1 to `limit` entries."""
    remedy = f"this model takes from 1 to {limit}. Cut the input, or raise {setting}."
    if x.shape[1] is not None:
        if not 1 <= x.shape[1] <= limit:
            raise ValueError(f"The input has {x.shape[1]} tokens, but {remedy}")
        return x
    length = tf.shape(x)[1]
    if in_xla_context():  # XLA ignores assertions, but it refuses to compile this
        with tf.name_scope(f"input_is_longer_than_{setting}"):
            return tf.reshape(x[:, :limit], tf.shape(x))
    check = tf.debugging.Assert(length <= limit, ["The input has", length, f"tokens, but {remedy}"])
    with tf.control_dependencies([check]):
        return tf.identity(x)
