"""Tracing some of Keras' and TensorFlow's functions in equal forms that tiles can run cheaply."""

import contextlib
import functools
import string
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.simplifying import MATRIX_PRODUCTS
from bigbird_ckpt.recompute.graphs.surrogates import with_surrogate
from bigbird_ckpt.recompute.runtime import hooks, internals

_BY_POSITION = [keras.activations.get(x) for x in ("linear", "softmax", "log_softmax", "sigmoid")]


@contextlib.contextmanager
def equivalent_forms() -> Iterator[None]:
    """Makes the exchanges in this thread during the block."""
    with contextlib.ExitStack() as stack:
        for owner, name, hook in (
            (tf.nn, "silu", _plain_silu),
            (tf.nn, "swish", _plain_silu),
            (tf.nn, "convolution", _convolution),
            (tf.nn, "depthwise_conv2d", _depthwise),
            (tf.nn, "separable_conv2d", _separable),
            (*internals.KERAS_MATMUL, _matmul),
            (*internals.KERAS_EINSUM, _einsum),
            (*internals.GRAPH_CUSTOM_GRADIENT, with_surrogate),
        ):
            stack.enter_context(hooks.hooked(owner, name, hook))
        yield


def dense_layers_at_once() -> contextlib.AbstractContextManager[None]:
    """Has `TimeDistributed` call a dense layer once, and not once for each step, in this thread."""

    def call(proceed: hooks.Hook, self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if type(self.layer) is keras.layers.Dense and self.layer.activation in _BY_POSITION:
            result = self.layer.call(inputs)
            # Keras' own version ends in a transposition, which hides the logits from a loss.
            return tf.transpose(result, range(result.shape.rank))
        return proceed(self, inputs, *args, **kwargs)

    return hooks.lasting(keras.layers.TimeDistributed, "call", call)


def _plain_silu(_: hooks.Hook, features: tf.Tensor, beta: float = 1.0) -> tf.Tensor:
    """TensorFlow's has a custom gradient, which equals the ordinary one and only saves memory."""
    x = tf.convert_to_tensor(features)
    return x * tf.sigmoid(
        x if isinstance(beta, float) and beta == 1 else tf.cast(beta, x.dtype) * x
    )


def _gaps(dilations: Any, strides: Any, data_format: str | None) -> list[int] | None:
    """Returns the dilations of a convolution that TensorFlow would write as three ops."""
    gaps, steps = (np.ravel(1 if x is None else x).tolist() for x in (dilations, strides))
    is_last = data_format is None or data_format.endswith("C")
    return gaps if is_last and max(gaps) > 1 and max(steps) == 1 else None


def _convolution(proceed: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
    """Writes a dilated convolution as one op, whose reach is then plain."""
    names = ("input", "filters", "strides", "padding", "data_format", "dilations")
    given = dict(zip(names, args, strict=False)) | kwargs
    gaps = _gaps(given.get("dilations"), given.get("strides"), given.get("data_format"))
    x, padding = given["input"], given.get("padding", "VALID")
    if gaps is None or not isinstance(padding, str) or x.shape.rank != len(given["filters"].shape):
        return proceed(*args, **kwargs)
    convolve = {3: tf.nn.conv1d, 4: tf.nn.conv2d, 5: tf.nn.conv3d}[x.shape.rank]
    gaps = gaps * (x.shape.rank - 2) if len(gaps) == 1 else gaps
    gaps = gaps if len(gaps) == x.shape.rank else [1, *gaps, 1]
    return convolve(x, given["filters"], [1] * x.shape.rank, padding, dilations=gaps)


def _depthwise(proceed: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
    names = ("input", "filter", "strides", "padding", "data_format", "dilations")
    given = dict(zip(names, args, strict=False)) | kwargs
    gaps = _gaps(given.get("dilations"), given["strides"], given.get("data_format"))
    if gaps is None or len(gaps) != 2 or not isinstance(given["padding"], str):
        return proceed(*args, **kwargs)
    return tf.raw_ops.DepthwiseConv2dNative(
        **{name: given[name] for name in names[:4]}, dilations=[1, *gaps, 1]
    )


def _separable(proceed: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
    names = ("input", "depthwise_filter", "strides", "padding")
    order = (*names[:2], "pointwise_filter", *names[2:], "data_format", "dilations")
    given = dict(zip(order, args, strict=False)) | kwargs
    if _gaps(given.get("dilations"), given["strides"], given.get("data_format")) is None:
        return proceed(*args, **kwargs)
    x = tf.nn.depthwise_conv2d(*map(given.get, names), dilations=given["dilations"])
    return tf.nn.conv2d(x, given["pointwise_filter"], 1, "VALID")


def _source(x: tf.Tensor) -> tf.Tensor:
    """Looks behind the ops that keep the entries and their order."""
    while x.op.type in ("Cast", "Identity", "Reshape") and x.op.inputs[0].dtype.is_floating:
        x = x.op.inputs[0]
    return x


def _lora_factors(kernel: Any) -> list[tf.Tensor] | None:
    """Returns W, A and s B, in the kernel's dtype, if it was made as W + s (A @ B) from weights."""
    if not tf.is_symbolic_tensor(kernel) or (merged := _source(kernel).op).type != "AddV2":
        return None
    if (scaled := _source(merged.inputs[1]).op).type != "Mul" or scaled.inputs[0].shape.rank != 0:
        return None
    scale, product = scaled.inputs[0], _source(scaled.inputs[1]).op
    if product.type not in MATRIX_PRODUCTS or any(a.b for a in product.node_def.attr.values()):
        return None
    base, a, b = map(_source, [merged.inputs[0], *product.inputs])
    if any(x.op.type != "Placeholder" for x in (base, a, b)) or b.shape != product.inputs[1].shape:
        return None
    if b.shape.rank != 2 or not base.shape == kernel.shape == a.shape[:-1] + b.shape[1:]:
        return None
    return [tf.cast(x, kernel.dtype) for x in (base, a, tf.cast(scale, b.dtype) * b)]


def _matmul(proceed: hooks.Hook, x1: Any, x2: Any) -> Any:
    """Applies LoRA's factors one after the other, which needs no gradient of the kernel's size."""
    if (factors := _lora_factors(x2)) is None or x2.shape.rank != 2:
        return proceed(x1, x2)
    return proceed(x1, factors[0]) + functools.reduce(proceed, factors[1:], x1)


def _einsum(proceed: hooks.Hook, subscripts: str, *operands: Any, **options: Any) -> Any:
    """Does the same where the kernel's last axis, along which B runs, is an axis of the result."""
    terms = subscripts.replace(" ", "").replace("->", ",").split(",")
    factors = _lora_factors(operands[1]) if len(operands) == 2 and len(terms) == 3 else None
    if factors is None or (last := terms[1][-1]) in terms[0] or last not in terms[2]:
        return proceed(subscripts, *operands, **options)
    (base, a, b), x = factors, keras.ops.convert_to_tensor(operands[0])
    rank = next(letter for letter in string.ascii_letters if letter not in subscripts)
    reduced = proceed(subscripts, x, a, **options)
    delta = proceed(f"{terms[2].replace(last, rank)},{rank}{last}->{terms[2]}", reduced, b)
    return proceed(subscripts, x, base, **options) + delta
