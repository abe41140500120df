"""A gradient by a tensor that a region makes is the plain one, or is refused."""

import keras
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb


class Features(layers.Layer):
    """Returns its features beside what it makes of them, or only stores them."""

    def __init__(self, stores=False):
        super().__init__()
        self.stores, self.first, self.second = stores, layers.Dense(4, "tanh"), layers.Dense(4)

    def call(self, x):
        features = self.first(x)
        if self.stores:
            vars(self)["features"] = features
        return [self.second(features), x if self.stores else features]


def gradient_by(layer, x, source):
    with tf.GradientTape() as tape:
        outputs = layer(x, training=True)
        loss = tf.add_n([tf.reduce_sum(tf.sin(y)) for y in outputs])
    return tape.gradient(loss, source(outputs))


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("granularity", ["full", "tiled"])
def test_of_two_results_only_the_last_may_be_a_source(
    uncompiled, compiled, granularity, x, assert_same
):
    def by(layer, number):
        return compiled(lambda: gradient_by(layer, x, lambda outputs: outputs[number]))()

    (plain := Features())(x)
    ours = bb.Recompute(plain, granularity)
    assert_same(by(ours, 0), by(plain, 0))
    with pytest.raises(bb.RecomputeError, match="both makes and goes on to use"):
        by(ours, 1)


def test_a_stored_tensor_is_refused_as_a_source(x):
    layer = Features(stores=True)
    with pytest.raises(bb.RecomputeError, match="both makes and goes on to use"):
        gradient_by(bb.Recompute(layer), x, lambda _: layer.features)


def test_an_output_between_regions_that_feeds_two_branches(x, assert_same):
    inputs = keras.Input([4])
    features = layers.Dense(4, name="features")(inputs)
    branches = [layers.Dense(4, "tanh", name=f"branch_{n}")(features) for n in range(2)]
    model = keras.Model(inputs, [layers.Add()(branches), features])

    def gradient():
        return tf.function(lambda: gradient_by(model, x, lambda outputs: outputs[1]))()

    plain = gradient()
    bb.enable_recomputation(model, "branch")
    assert_same(gradient(), plain)
