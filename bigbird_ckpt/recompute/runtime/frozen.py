"""Finding the frozen weights among a computation's tensors.

Setting `trainable = False` in Keras leaves the TensorFlow variable behind a weight as it was, so
gradient tapes go on watching it.
"""

from collections.abc import Iterable

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.runtime.internals import keras_scopes, tensor_id


def handle_ids(weights: Iterable[keras.Variable | tf.Variable]) -> frozenset[int]:
    """Returns the ids of the resource handles of these weights, on every replica."""
    with keras_scopes([None] * 3):  # no autocast, and no stand-ins
        values = [w.value if isinstance(w, keras.Variable) else w for w in weights]
    copies = (copy for value in values for copy in getattr(value, "values", [value]))
    return frozenset(tensor_id(copy.handle) for copy in copies if isinstance(copy, tf.Variable))
