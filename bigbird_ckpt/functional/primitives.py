"""Dense layers, normalization and activations, as pure functions of named weights."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.tiling.tiles import at_least_float32

Activation = Callable[[tf.Tensor], tf.Tensor]
Weights = Mapping[str, tf.Tensor]

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def widened(x: tf.Tensor) -> tf.Tensor:
    """Casts a 16-bit tensor to float32 and leaves wider ones alone."""
    return tf.cast(x, at_least_float32(x.dtype))


def dense(weights: Weights, name: str, x: tf.Tensor) -> tf.Tensor:
    """Applies `<name>/kernel`, and `<name>/bias` if there is one, to the last axis.

    A LoRA adapter is applied on its own, so that no gradient has the size of the kernel.
    """
    kernel = weights[f"{name}/kernel"]
    rows = tf.reshape(x, [-1, kernel.shape[0]])
    y = tf.matmul(rows, kernel)
    if f"{name}/lora_a" in weights:
        y += tf.matmul(tf.matmul(rows, weights[f"{name}/lora_a"]), weights[f"{name}/lora_b"])
    if f"{name}/bias" in weights:
        y = tf.nn.bias_add(y, weights[f"{name}/bias"])
    return tf.reshape(y, [*keras.ops.shape(x)[:-1], kernel.shape[1]])


def split_heads(x: tf.Tensor, heads: int) -> tf.Tensor:
    """Turns (batch, length, width) into (batch, length, heads, head size)."""
    return tf.reshape(x, [*keras.ops.shape(x)[:2], heads, x.shape[-1] // heads])


def layer_norm(weights: Weights, name: str, x: tf.Tensor, epsilon: float) -> tf.Tensor:
    """Normalizes the last axis and applies `<name>/gamma` and `<name>/beta`."""
    wide = widened(x)
    centred = wide - tf.reduce_mean(wide, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    gamma, beta = (tf.cast(weights[f"{name}/{part}"], wide.dtype) for part in ("gamma", "beta"))
    return tf.cast(centred * tf.math.rsqrt(variance + epsilon) * gamma + beta, x.dtype)


def gelu(x: tf.Tensor) -> tf.Tensor:
    """The tanh form of GELU, written with the sigmoid, which takes fewer steps."""
    wide = widened(x)
    gate = tf.sigmoid(wide * (_GELU_SLOPE + _GELU_SLOPE * 0.044715 * tf.square(wide)))
    return tf.cast(wide * gate, x.dtype)


def gelu_erf(x: tf.Tensor) -> tf.Tensor:
    """The exact GELU, which BERT and RoBERTa use."""
    wide = widened(x)
    return tf.cast(0.5 * wide * (1 + tf.math.erf(wide * math.sqrt(0.5))), x.dtype)


def silu(x: tf.Tensor) -> tf.Tensor:
    """The input times its sigmoid."""
    return x * tf.sigmoid(x)


def linear(x: tf.Tensor) -> tf.Tensor:
    """No activation."""
    return x


_ACTIVATIONS: dict[str, Activation] = {
    "gelu": gelu,
    "gelu_erf": gelu_erf,
    "relu": tf.nn.relu,
    "silu": silu,
    "sigmoid": tf.sigmoid,
    "tanh": tf.tanh,
    "linear": linear,
}


def get_activation(activation: Any) -> Activation:
    """Returns the function for a name, in any letter case. Empty or None means linear."""
    if callable(activation):
        return activation
    if isinstance(activation, Mapping):  # what `activation_config` makes of a function
        return keras.saving.deserialize_keras_object(dict(activation))
    name = str(activation or "linear").lower()
    if name not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise ValueError(f"Unknown activation {activation!r}. Give a function or one of: {known}.")
    return _ACTIVATIONS[name]


def activation_config(activation: Any) -> Any:
    """Returns what stands for an activation in a saved config."""
    function = get_activation(activation)
    names = [name for name, known in _ACTIVATIONS.items() if known is function]
    return names[0] if names else keras.saving.serialize_keras_object(function)
