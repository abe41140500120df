"""Replaying a batch normalization in three tensors of its input's size, in place of six.

It mixes the examples of a batch, so it cannot run in pieces, and it sets the least memory that a
convolutional network can take. Three changes make it smaller, and none changes the arithmetic:

- The replay takes the batch's means from the forward pass, so it neither centres nor squares.
- The gradient of the input waits for that of the variance, and can then overwrite its source.
- The gradients of the means are broadcast. TensorFlow spreads each over a whole tensor.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.gradients import attach_gradient, in_turn
from bigbird_ckpt.recompute.runtime.tensor_types import Gradient

_ARGUMENTS = ("x", "mean", "variance", "offset", "scale", "variance_epsilon", "name")


def is_batch_statistic(op_type: str, inputs: Sequence[tf.Tensor]) -> bool:
    """Tells whether an op takes a mean over the batch that leaves one number for each channel."""
    if op_type != "Mean" or not (rank := inputs[0].shape.rank):
        return False
    axes = tf.get_static_value(inputs[1])
    reduced = set() if axes is None else {axis % rank for axis in axes.flat}
    return 0 in reduced and len(reduced) == rank - 1


@contextlib.contextmanager
def lean_batch_norms() -> Iterator[None]:
    """Gives the leaner gradients to each batch normalization that the block adds to this graph.

    A layer normalization is left as it is, because its gradients would round differently. So is
    all that a second tape records: the leaner gradients cannot be differentiated, and a gradient
    that the region itself takes must be the one of its forward pass.
    """
    graph = tf.compat.v1.get_default_graph()
    # For a tensor whose moments were taken, the alias whose gradient is added to theirs in place.
    aliases: dict[int, tf.Tensor] = {}
    has_own_tape = False

    def new_tape(proceed: hooks.Hook, *args: Any) -> Any:
        nonlocal has_own_tape
        has_own_tape = True
        return proceed(*args)

    def may_be_lean(sources: Sequence[Any], others: Sequence[Any] = ()) -> bool:
        tensors = [*sources, *(x for x in others if not isinstance(x, float | str | None))]
        if has_own_tape or tf.compat.v1.get_default_graph() is not graph:
            return False
        if not all(tf.is_symbolic_tensor(x) and x.graph is graph for x in tensors):
            return False
        is_watched = all(internals.is_watched([x]) for x in sources)
        return is_watched and not internals.is_watched_twice(tensors)

    def moments(proceed: hooks.Hook, x: Any, axes: Any, *args: Any, **kwargs: Any) -> Any:
        results = proceed(x, axes, *args, **kwargs)
        has_plain_axes = isinstance(axes, list | tuple) and all(isinstance(a, int) for a in axes)
        if not (may_be_lean([x]) and x.shape.rank and has_plain_axes and 0 in axes):
            return results
        if x.dtype not in (tf.float32, tf.float64):
            return results
        reduced = [axis % x.shape.rank for axis in axes]
        aliases[internals.tensor_id(x)], mean, variance = attach_gradient(
            [_detached(y) for y in (x, *results)],
            [x],
            lambda grads: [_gradient(x, reduced, results[0], grads)],
        )
        return mean, variance

    def normalization(proceed: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        if may_be_lean([given.get(name) for name in _ARGUMENTS[:3]], list(given.values())):
            x = aliases.get(internals.tensor_id(given["x"]), given["x"])
            return _with_gradients_in_turn(proceed, given | {"x": x})
        return proceed(*args, **kwargs)

    with (
        hooks.hooked(*internals.NEW_TAPE, new_tape),
        hooks.hooked(tf.nn, "moments", moments),
        hooks.hooked(tf.nn, "batch_normalization", normalization),
    ):
        yield


def _detached(x: Any) -> Any:
    with internals.stop_recording():
        return tf.identity(x) if tf.is_tensor(x) else x


def _with_gradients_in_turn(normalize: hooks.Hook, given: dict[str, Any]) -> tf.Tensor:
    """Traces it once for the input's gradient and once for the others. Only the first is run."""
    detached = {name: _detached(value) for name, value in given.items()}
    y = normalize(**detached | {"x": given["x"]})
    (waiting, mean), (variance,) = in_turn([y, given["mean"]], [given["variance"]])
    leading = normalize(**given | {"x": detached["x"], "mean": mean, "variance": variance})
    y = _detached(y)
    internals.record_operation("Both", [y], [waiting, leading], lambda grad: [grad, grad])
    return y


def _gradient(x: tf.Tensor, axes: list[int], mean: tf.Tensor, grads: list[Gradient]) -> tf.Tensor:
    """Adds the gradients through the moments of `x` to its direct one, in TensorFlow's order.

    The small terms are subtracted. TensorFlow would regroup sums, which changes their rounding.
    """
    sizes = [tf.shape(x)[axis] if n is None else n for axis, n in enumerate(x.shape)]
    shape = [1 if axis in axes else n for axis, n in enumerate(sizes)]
    count = tf.cast(tf.reduce_prod([tf.cast(sizes[axis], tf.int64) for axis in axes]), x.dtype)
    direct, of_mean, of_variance = (g if g is None else tf.convert_to_tensor(g) for g in grads)
    total, shift = tf.zeros_like(x) if direct is None else direct, None
    if of_variance is not None:
        of_variance = tf.reshape(of_variance, shape)
        with tf.control_dependencies([of_variance]):
            centred = x - tf.reshape(tf.stop_gradient(mean), shape)
        shift = of_variance * (2 * tf.reduce_mean(centred, axes, keepdims=True)) / count
        with tf.control_dependencies([shift]):  # so that the product can overwrite `centred`
            total += centred * (2 * (of_variance / count))
    if of_mean is not None:
        total -= tf.reshape(of_mean, shape) / -count
    return total if shift is None else total - shift
