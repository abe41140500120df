"""The sizes and the small layers that all tables share."""

import tensorflow as tf
from keras import layers

WIDTH, HEADS, WORDS, CLASSES = 8, 2, 24, 3
DEPTH = WIDTH // HEADS


class Apply(layers.Layer):
    """Lets a function of TensorFlow's tensors stand in a functional model too."""

    def __init__(self, function, keeps_mask=True):
        super().__init__()
        self.function, self.supports_masking = function, keeps_mask

    def call(self, x, other=None):
        return self.function(x) if other is None else self.function(x, other)


def positions(x):
    return tf.range(tf.shape(x)[1])


def floats(x):
    return tf.cast(x, tf.float32)


def fitted(constant, x, recipe):
    """Cuts a constant's leading axis to the length of `x`, unless that length is fixed."""
    return constant if recipe.is_fixed else constant[: tf.shape(x)[1]]
