"""Hints that make XLA's code for a tile faster, or quicker to compile. None changes a value."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import hooks, internals

_TRANSPOSED_LEFT = {"MatMul": "transpose_a", "BatchMatMulV2": "adj_x"}
_STRIP, _ALIASED = 16, 256  # values: a cache line, and a step in row length that is slow


def has_accelerator() -> bool:
    """Tells whether TensorFlow sees a GPU or TPU."""
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def unclustered() -> contextlib.AbstractContextManager[None]:
    """Keeps auto-clustering away from the ops that are traced in the block.

    It would take a compiled function into the cluster around each call, and compile each again.
    """
    if tf.executing_eagerly() or internals.in_xla_context():
        return contextlib.nullcontext()
    return tf.xla.experimental.jit_scope(compile_ops=False)


def compiled_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function with XLA, once for each shape, under auto-clustering too."""
    compiled = tf.function(function, jit_compile=True, autograph=False)

    def call(*arguments: Any) -> Any:
        with unclustered():
            return compiled(*arguments)

    return call


def materialized(x: tf.Tensor) -> tf.Tensor:
    """Under XLA, has `x` computed once and stored, rather than again in each op that reads it.

    No gradient passes through.
    """
    return internals.optimization_barrier(x) if internals.in_xla_context() else x


def _stored_by_rows(x: tf.Tensor) -> tf.Tensor:
    """Around a transposition, keeps XLA from undoing it or fusing strided arithmetic into it."""
    return tf.reshape(materialized(tf.reshape(x, [-1])), keras.ops.shape(x))


def _transposed(x: tf.Tensor) -> tf.Tensor:
    """Long rows are first cut into strips: a column of them would all fall in one cache set."""
    x = _stored_by_rows(x)
    if not x.shape.is_fully_defined() or x.shape[-1] % _ALIASED:
        return _stored_by_rows(tf.linalg.matrix_transpose(x))
    *batch, rows, columns = x.shape
    strips = tf.reshape(x, [math.prod(batch), rows, columns // _STRIP, _STRIP])
    strips = _stored_by_rows(tf.transpose(strips, [0, 2, 1, 3]))
    return tf.reshape(_stored_by_rows(tf.linalg.matrix_transpose(strips)), [*batch, columns, rows])


def _is_small(right: tf.Tensor, left: tf.Tensor) -> bool:
    """Tells whether transposing `right` and the product moves fewer values than `left` has."""
    if not (left.shape.is_fully_defined() and right.shape.is_fully_defined()):
        return False
    (inner, rows), columns = left.shape, right.shape[1]
    return bool((inner + rows) * columns < inner * rows)


@contextlib.contextmanager
def untransposed_products() -> Iterator[None]:
    """Gives the matrix products traced in the block a left operand that is already transposed.

    Every weight gradient has a transposed left operand, and for those XLA leaves its fast CPU
    kernels for ones that take up to three times as long.
    """

    def create(proceed: Any, op_type: str, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        flag = (
            kwargs.get("attrs", {}).get(_TRANSPOSED_LEFT[op_type])
            if op_type in _TRANSPOSED_LEFT
            else None
        )
        if flag is None or not flag.b or not inputs[0].dtype.is_floating:
            return proceed(op_type, inputs, *args, **kwargs)
        left, right = inputs
        if op_type == "MatMul" and not kwargs["attrs"]["transpose_b"].b and _is_small(right, left):
            return tf.identity(_transposed(tf.matmul(_transposed(right), left))).op
        flag.b = False
        return proceed(op_type, [_transposed(left), right], *args, **kwargs)

    if has_accelerator() or not internals.in_xla_context():
        yield
    else:
        with hooks.hooked(tf.compat.v1.get_default_graph(), internals.CREATE_OP, create):
            yield
