"""Keras' losses use the logits behind a softmax or sigmoid. Without them they would clip."""

import keras
import pytest
import tensorflow as tf

from bigbird_ckpt import Tiled, recompute_grad

LOGITS = tf.constant([[30.0, -30.0], [0.5, 1.0]])  # the first row is confidently wrong
LABELS = tf.constant([[0.0, 1.0], [1.0, 0.0]])
CATEGORICAL, BINARY = keras.losses.categorical_crossentropy, keras.losses.binary_crossentropy


@pytest.mark.parametrize(
    "loss",
    [
        lambda wrap, x: CATEGORICAL(LABELS, wrap(lambda x: keras.activations.softmax(2 * x))(x)),
        lambda wrap, x: BINARY(LABELS, wrap(wrap(keras.layers.Activation("sigmoid")))(x)),
        lambda wrap, x: CATEGORICAL(LABELS, wrap(wrap(lambda x: tf.nn.softmax(2 * x)))(x)),
        lambda wrap, x: wrap(CATEGORICAL)(LABELS, keras.activations.softmax(2 * x)),
        lambda wrap, x: CATEGORICAL(LABELS, wrap(lambda p: (p, p * p))(keras.ops.softmax(x))[0]),
    ],
    ids=["softmax", "nested sigmoid", "raw op", "loss inside", "passed through"],
)
def test_a_confident_mistake_keeps_its_loss_and_gradient(loss, compiled, assert_same):
    def run(wrap):
        @compiled
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                value = loss(wrap, x)
            return value, tape.gradient(value, x)

        return step(LOGITS)

    assert_same(run(recompute_grad), run(lambda f: f))


def test_tiles_hand_the_logits_on(uncompiled, assert_same):
    dense = keras.layers.Dense(2, "softmax", kernel_initializer="identity")
    losses = [
        tf.function(lambda x, f=f: CATEGORICAL(LABELS, f(x, training=True)))(LOGITS)
        for f in (dense, Tiled(dense, 1))
    ]
    assert_same(*losses)
    assert losses[1][0] == 60
