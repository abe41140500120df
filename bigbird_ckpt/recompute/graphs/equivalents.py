"""Tracing some of Keras' and TensorFlow's functions in equal forms that tiles can run cheaply."""

import contextlib
import functools
import string
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs import convolution_forms, frames
from bigbird_ckpt.recompute.graphs.simplifying import MATRIX_PRODUCTS
from bigbird_ckpt.recompute.graphs.surrogates import with_surrogate
from bigbird_ckpt.recompute.runtime import hooks, internals

_BY_POSITION = [keras.activations.get(x) for x in ("linear", "softmax", "log_softmax", "sigmoid")]


@contextlib.contextmanager
def equivalent_forms(graph: tf.Graph) -> Iterator[None]:
    """Makes the exchanges in this thread while it traces a graph."""

    def for_tiles(hook: hooks.Hook) -> hooks.Hook:
        """Only a tile can run the ops that such a hook makes, and not the body of a loop."""

        def if_here(proceed: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
            is_here = tf.compat.v1.get_default_graph() is graph
            return hook(proceed, *args, **kwargs) if is_here else proceed(*args, **kwargs)

        return if_here

    exchanges: list[tuple[Any, str, hooks.Hook]] = [
        (tf.nn, "silu", _plain_silu),
        (tf.nn, "swish", _plain_silu),
        *((module, "tanh", _plain_tanh) for module in (tf, tf.math, tf.nn)),
        (tf.nn, "convolution", for_tiles(convolution_forms.dilated)),
        (tf.nn, "depthwise_conv2d", for_tiles(convolution_forms.dilated_depthwise)),
        (tf.nn, "separable_conv2d", for_tiles(convolution_forms.dilated_separable)),
        (*internals.KERAS_CONVOLUTIONS[0], for_tiles(convolution_forms.grouped)),
        (*internals.KERAS_CONVOLUTIONS[1], convolution_forms.transposed_at_open_sizes),
        *((*x, convolution_forms.with_channels_last) for x in internals.KERAS_CONVOLUTIONS),
        (keras.layers.TimeDistributed, "call", frames.all_at_once),
        (*internals.KERAS_MATMUL, _matmul),
        (*internals.KERAS_EINSUM, _einsum),
        (*internals.GRAPH_CUSTOM_GRADIENT, with_surrogate),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, hook in exchanges:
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


def _plain_tanh(proceed: hooks.Hook, x: Any, name: str | None = None) -> Any:
    """In float64, TensorFlow's has a custom gradient that differs only by rounding."""
    is_double = isinstance(x, tf.Tensor) and x.dtype == tf.float64
    return tf.raw_ops.Tanh(x=x, name=name) if is_double else proceed(x, name=name)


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
