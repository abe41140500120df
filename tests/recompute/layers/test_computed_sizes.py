"""XLA must know a size as it compiles, also one that a block computes from its arguments."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb

X = np.random.default_rng(0).normal(size=(2, 10, 4)).astype("float32")
# A block's second argument, and the positions that it makes of it.
SIZES = {
    "a float": (np.float32(10), tf.range),
    "a float that is cast": (np.float32(5), lambda n: tf.ones([tf.cast(2 * n, "int32")])),
    "an axis": (np.float32(0), lambda axis: tf.cumsum(tf.ones([10]), tf.cast(axis, "int32"))),
    "a large mask": (
        np.ones([2, 10], "float32"),
        lambda mask: tf.range(tf.reduce_max(tf.reduce_sum(mask, 1))),
    ),
}


class Positioned(layers.Layer):
    def __init__(self, positions):
        super().__init__()
        self.positions, self.dense = positions, layers.Dense(4, "tanh")

    def call(self, x, size):
        return self.dense(x * tf.sin(self.positions(size))[:, None])


@pytest.mark.parametrize("granularity", ["full", "tiled"])
@pytest.mark.parametrize("name", SIZES)
def test_an_argument_that_sets_a_size(name, granularity, assert_same):
    size, positions = SIZES[name]
    keras.utils.set_random_seed(0)
    plain, arguments = Positioned(positions), (tf.constant(X), tf.constant(size))
    plain(*arguments)

    def gradients(layer):
        @tf.function(jit_compile=True)
        def step(x, size):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(layer(x, size, training=True)))
            return tape.gradient(loss, plain.trainable_weights)

        return step(*arguments)

    assert_same(gradients(bb.Recompute(plain, granularity)), gradients(plain))
