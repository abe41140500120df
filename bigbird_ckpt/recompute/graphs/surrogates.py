"""Describing the custom gradients of Keras' quantized layers with ordinary ops.

Such a gradient is a linear map of the incoming one. Its transpose, applied to the input, is a
*surrogate*: a tensor whose ordinary gradient is the custom one. The traced graph then holds the
layer's result together with its surrogate, and both can be followed a tile at a time.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import NotTileable
from bigbird_ckpt.recompute.graphs.simplifying import MATRIX_PRODUCTS

_GRADIENT = "BigbirdCkptSurrogate"

tf.RegisterGradient(_GRADIENT)(lambda _, grad, __: [None, grad])


def redirected(y: tf.Tensor, surrogate: tf.Tensor) -> tf.Tensor:
    """Returns `y`, whose gradient under `tf.gradients` goes to `surrogate` instead."""
    with y.graph.gradient_override_map({"IdentityN": _GRADIENT}):
        return tf.identity_n([y, surrogate])[0]


def is_redirection(op: tf.Operation) -> bool:
    """Tells whether `redirected` made an op."""
    attrs = op.node_def.attr if op.type == "IdentityN" else {}
    return "_gradient_op_type" in attrs and attrs["_gradient_op_type"].s.decode() == _GRADIENT


def with_surrogate(proceed: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
    """Takes the place of `tf.custom_gradient` in a trace.

    A user's gradient function may read Python values later than this would, so it is left alone.
    """
    if not getattr(function, "__module__", "").startswith("keras.") or kwargs:
        return proceed(function, args, kwargs)
    inputs = [keras.ops.convert_to_tensor(x) for x in args]
    y, gradient = function(*inputs)
    incoming = tf.zeros_like(y)
    grad, *others = tf.nest.flatten(gradient(incoming))
    if grad is None or any(other is not None for other in others):
        raise NotTileable("it has a custom gradient for several inputs")
    surrogate = tf.cast(inputs[0], grad.dtype)
    while grad is not incoming:
        surrogate, grad = _transposed(grad.op, surrogate), grad.op.inputs[0]
    return redirected(y, surrogate)


def _transposed(op: tf.Operation, x: tf.Tensor) -> tf.Tensor:
    """Applies the transpose of an op that is linear in its first input."""
    match op.type, list(op.inputs):
        case "Cast" | "Identity", [source]:
            return tf.cast(x, source.dtype)
        case "Reshape" | "ExpandDims" | "Squeeze", [source, *_]:
            return tf.reshape(x, keras.ops.shape(source))
        case "Transpose", [_, order] if (axes := tf.get_static_value(order)) is not None:
            return tf.transpose(x, (axes % len(axes)).argsort())
        case "Einsum", [_, kernel]:
            first, second, result = op.get_attr("equation").decode().replace("->", ",").split(",")
            return tf.einsum(f"{result},{second}->{first}", x, kernel)
        case name, [_, kernel] if name in MATRIX_PRODUCTS and kernel.shape.rank == 2:
            flips_source, flips_kernel = map(op.get_attr, MATRIX_PRODUCTS[name])
            if not flips_source:
                return tf.matmul(x, kernel, transpose_b=not flips_kernel)
    raise NotTileable(f"its op {op.name!r} is part of a custom gradient")
