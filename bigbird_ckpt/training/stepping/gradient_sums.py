"""Arithmetic on a model's gradients that never holds a second copy of them all.

The gradient of an embedding table stays a list of rows for as long as that is smaller.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.xla_tuning import unclustered

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
Gradients = dict[str, Gradient]  # by weight path
Result = tuple[tf.Tensor, Gradients]  # a loss and its gradients
Handles = Mapping[str, tf.Tensor]  # of the variables that hold sums, by weight path


def compact(gradient: Gradient) -> Gradient:
    """Returns the smaller of a gradient's two forms."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    shape, rows = tf.get_static_value(gradient.dense_shape), gradient.values.shape[0]
    is_smaller = shape is not None and rows is not None and 2 * rows < shape[0]
    return gradient if is_smaller else tf.convert_to_tensor(gradient)


def kept(gradients: Mapping[str, Gradient | None], may_be_rows: bool) -> Gradients:
    """Returns the gradients that exist, in the form in which they are added up."""
    keep = compact if may_be_rows else tf.convert_to_tensor
    return {path: keep(gradient) for path, gradient in gradients.items() if gradient is not None}


class RunningSums:
    """Variables to which a step's passes add each gradient as soon as it exists, and so free it.

    Make it in the scope of the run's strategy. Between steps each variable holds a single zero.

    Args:
        weights: Those whose gradients are added up in this way, by path.

    Attributes:
        handles: For each device, what `added` takes.
    """

    def __init__(self, weights: Mapping[str, keras.Variable], devices: int) -> None:
        self._weights, self._filled = weights, set[str]()
        self._variables = {path: _on_each_device(x.dtype) for path, x in weights.items()}
        self.handles = [
            {path: x[device].handle for path, x in self._variables.items()}
            for device in range(devices)
        ]

    def added(self, handles: Handles, gradients: Gradients) -> Gradients:
        """Traces the additions, and returns None in place of each gradient that it has added.

        A list of rows is left for `add_into`.
        """
        dense = [p for p, x in gradients.items() if p in handles and isinstance(x, tf.Tensor)]
        if internals.in_xla_context():  # XLA cannot change a variable's shape.
            self._filled.update(dense)
            with tf.init_scope():
                self.start()
        with unclustered():
            for path in dense:
                handle, gradient = handles[path], gradients[path]
                so_far = tf.raw_ops.ReadVariableOp(resource=handle, dtype=gradient.dtype)
                tf.raw_ops.AssignVariableOp(resource=handle, value=gradient + so_far)
        return gradients | dict.fromkeys(dense)

    def start(self) -> None:
        """Call it before a step's first pass."""
        for path in self._filled:
            for x in self._variables[path]:
                with tf.device(x.device):
                    x.assign(tf.broadcast_to(x, self._weights[path].shape))

    def take(self, device: int, paths: Collection[str]) -> Gradients:
        """Returns a device's sums for these paths, and lets go of all its sums."""
        sums: Gradients = {}
        for path, x in ((path, x[device]) for path, x in self._variables.items()):
            with tf.device(x.device):
                sums |= {path: x.value()} if path in paths else {}
                x.assign(tf.zeros([], x.dtype))
        return sums


def _on_each_device(dtype: str) -> Sequence[tf.Variable]:
    variable = tf.Variable(
        tf.zeros([], dtype),
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        shape=tf.TensorShape(None),
    )
    return tf.distribute.get_strategy().experimental_local_results(variable)


def add_into(total: Gradients, more: Gradients) -> None:
    """Adds `more` to `total`, and empties it on the way."""
    for path in list(more):
        old, new = total.get(path), more.pop(path)
        if old is None or new is None:
            total[path] = new if old is None else old
        elif not isinstance(new, tf.IndexedSlices):
            total[path] = tf.convert_to_tensor(old) + new
        elif isinstance(old, tf.IndexedSlices):
            parts = [
                tf.concat(x, 0) for x in ((old.values, new.values), (old.indices, new.indices))
            ]
            total[path] = _merged(tf.IndexedSlices(*parts, old.dense_shape))
        else:
            total[path] = tf.tensor_scatter_nd_add(old, new.indices[:, None], new.values)


def scale(gradients: Gradients, factor: float) -> None:
    """Multiplies the gradients, one at a time."""
    for path, gradient in gradients.items():
        with tf.device(gradient.device):
            gradients[path] = tf.math.scalar_mul(factor, gradient)


def squared_norm(gradient: Gradient) -> tf.Tensor:
    """Returns the sum of the squares of a gradient's entries."""
    values = _merged(gradient).values if isinstance(gradient, tf.IndexedSlices) else gradient
    return 2 * tf.nn.l2_loss(values)


def _merged(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """Adds up the rows that have the same index."""
    indices, places = tf.unique(gradient.indices)
    values = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(indices))
    return tf.IndexedSlices(values, indices, gradient.dense_shape)
