"""The backward pass sees the forward pass's random numbers, and each stream advances once."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from bigbird_ckpt import RecomputingDropout, get_recompute_context, recompute_grad

LAYERS = {
    "dropout": lambda: layers.Dropout(0.5),
    "ours": lambda: RecomputingDropout(0.5),
    "noise": lambda: layers.GaussianDropout(0.5),
    "lstm": lambda: layers.LSTM(3, dropout=0.3, recurrent_dropout=0.3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_keras_layers(compare, name):
    def scenario(wrap):
        layer = LAYERS[name]()
        layer(tf.zeros([2, 3, 4]))
        return lambda x: wrap(layer)(tf.reshape(x, [2, 3, 4]), training=True), layer.variables

    compare(scenario)


def test_attention_dropout(compare):
    def scenario(wrap):
        layer = layers.MultiHeadAttention(2, 2, dropout=0.5)
        layer.build((1, 6, 4), (1, 6, 4))
        return lambda x: wrap(layer)(x[None], x[None], training=True), layer.variables

    compare(scenario)


def test_generators(compare):
    def scenario(wrap):
        ours, theirs = keras.random.SeedGenerator(1), tf.random.Generator.from_seed(2)

        def noisy(x):
            return x * keras.random.normal(x.shape, seed=ours) * theirs.normal(x.shape)

        return lambda x: wrap(noisy)(wrap(noisy)(x)), [ours.state, theirs.state]

    compare(scenario)


DRAWS = {
    "dropout": lambda x: tf.nn.dropout(x, 0.5),
    "op_seed": lambda x: x * tf.random.normal(tf.shape(x), seed=4),
    "integers": lambda x: x * tf.cast(tf.random.uniform(x.shape, 0, 9, tf.int32), x.dtype),
    "keras_global": lambda x: x * keras.random.uniform(x.shape),
}


@pytest.mark.parametrize("name", DRAWS)
def test_gradient_uses_the_numbers_of_the_forward_pass(compiled, name):
    keras.random.uniform([1])  # makes Keras' global generator

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = recompute_grad(DRAWS[name])(x)
        return y, tape.gradient(y, x)

    (first, grad), (second, _) = step(tf.ones([8, 8])), step(tf.ones([8, 8]))
    np.testing.assert_allclose(grad, first, rtol=1e-6)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("mode", ["eager", "function"])  # XLA ignores TensorFlow's seeds
@pytest.mark.parametrize("name", ["dropout", "op_seed"])
def test_later_draws_are_those_of_the_plain_program(compare, name):
    def scenario(wrap):
        def two_passes(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = wrap(DRAWS[name])(x)
            return tape.gradient(y, x) * DRAWS[name](x)

        return two_passes, []

    compare(scenario)


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_gradient_through_a_random_op(compare):
    compare(lambda wrap: (wrap(lambda x: tf.random.gamma([], tf.exp(x))), []))


def test_seeds_of_nested_regions_repeat_and_differ(compiled):
    def noise(x):
        return x * tf.random.stateless_normal(x.shape, [get_recompute_context().seed, 0])

    @recompute_grad
    def outer(x):
        return tf.stack([noise(x), recompute_grad(noise)(x), recompute_grad(noise)(x)])

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = outer(x)
        return y, tape.gradient(y, x)

    y, grad = step(tf.ones([5]))
    np.testing.assert_allclose(grad, tf.reduce_sum(y, 0), rtol=1e-5)
    assert len({tuple(row) for row in y.numpy()}) == 3


def test_context_tells_the_passes_apart(compiled, x):
    seen = []

    def f(x):
        context = get_recompute_context()
        y = recompute_grad(tf.sin)(x)
        seen.append((context.is_recomputing, context.seed, len(context.children)))
        return y

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = recompute_grad(f, seed=7)(x)
        return tape.gradient(y, x)

    step(x)
    assert seen == [(False, 7, 1), (True, 7, 1)]
    assert get_recompute_context() is None


@pytest.mark.parametrize("module", ["user", "bigbird_ckpt.recompute.moved_here"])
def test_a_draw_of_the_replay_alone_does_not_take_another_lines_numbers(compiled, module):
    def f(x):
        if get_recompute_context().is_recomputing:
            tf.random.uniform(x.shape)
        return x * tf.random.uniform(x.shape)

    f = types.FunctionType(f.__code__, globals() | {"__name__": module})

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = recompute_grad(f)(x)
        return y, tape.gradient(y, x)

    np.testing.assert_allclose(*compiled(step, autograph=False)(tf.ones([8])))
