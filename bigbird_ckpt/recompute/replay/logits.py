"""Keras' cross-entropies look behind a softmax or sigmoid for its logits.

Without them they clip the probabilities, which changes the loss and its gradient. So a region
returns those logits too, and its results lead to them as the plain function's do.
"""

from collections.abc import Callable

import tensorflow as tf

from bigbird_ckpt.recompute.runtime.internals import get_keras_logits, set_keras_logits

_OPS = {"Softmax": tf.nn.softmax, "Sigmoid": tf.math.sigmoid}


def logits_of(y: tf.Tensor) -> tf.Tensor | None:
    """Returns the logits that a loss would find, by Keras' note or, in a graph, by the op."""
    noted = get_keras_logits(y)
    if noted is None and tf.is_symbolic_tensor(y) and y.op.type in _OPS:
        return y.op.inputs[0]
    return noted


def with_logits(old: tf.Tensor, stand_in: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Returns the stand-in of `old`, leading to the stand-in of its logits if it has any."""
    logits = logits_of(old)
    if logits is None:
        return stand_in(old)
    if get_keras_logits(old) is None:
        return _OPS[old.op.type](stand_in(logits))
    set_keras_logits(stand_in(old), stand_in(logits))
    return stand_in(old)
