"""Arithmetic on a model's gradients that never holds a second copy of them all.

The gradient of an embedding table stays a list of rows for as long as that is smaller.
"""

from collections.abc import Mapping
from typing import TypeAlias

import tensorflow as tf

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
Gradients = dict[str, Gradient]  # by weight path
Result = tuple[tf.Tensor, Gradients]  # a loss and its gradients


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


def add_into(total: Gradients, more: Gradients) -> None:
    """Adds `more` to `total`, and empties it on the way."""
    for path in list(more):
        old, new = total.get(path), more.pop(path)
        if old is None:
            total[path] = new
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
