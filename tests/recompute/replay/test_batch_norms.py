"""A replayed batch normalization is leaner than TensorFlow's, and gives the same results."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.graphs import liveness
from bigbird_ckpt.recompute.runtime.memory import step_memory

X = tf.constant(np.random.default_rng(0).normal(size=(5, 6, 6, 3)), tf.float32)


def gradients(model, shape):
    @tf.function(input_signature=[tf.TensorSpec(shape)])
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_mean(tf.sin(tf.cast(model(x, training=True), tf.float32)))
        return tape.gradient(loss, [x, *model.trainable_weights])

    return step.get_concrete_function()


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (5, {}),
        (None, {"axis": 1}),
        (5, {"center": False, "scale": False}),
        (5, {"dtype": "mixed_bfloat16"}),
    ],
    ids=str,
)
def test_the_same_gradients_come_from_fewer_tensors(batch, options, assert_same):
    norm = layers.BatchNormalization(**options)
    model = keras.Sequential([keras.Input([6, 6, 3]), layers.Dense(8), norm, layers.Dense(2)])
    plain, ours = (gradients(m, [batch, 6, 6, 3]) for m in (model, bb.Recompute(model)))
    assert_same(ours(X), plain(X), 1e-6)

    def count(function, *types):
        ops = [op for op in liveness.needed_ops(function.graph) if op.type in types]
        return sum(op.outputs[0].shape[1:] == [6, 6, 8] for op in ops)

    assert count(ours, "Tile", "BroadcastTo") == 0 < count(plain, "Tile", "BroadcastTo")
    squares = ("Square", "SquaredDifference")
    assert count(ours, *squares) == count(plain, *squares) == 1


@pytest.mark.xdist_group("memory")
def test_its_passes_hold_about_three_tensors():
    x, norm = tf.random.normal([16, 64, 64, 32]), layers.BatchNormalization()
    norm.build(x.shape)

    def tensors(layer):
        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x, training=True)
            return [tf.reduce_max(g) for g in tape.gradient(y, [x, *norm.trainable_weights], -y)]

        return step_memory(lambda: step(x)) / (4 * x.shape.num_elements())

    assert tensors(bb.Recompute(norm)) < 3.5 < tensors(norm)


def nested(wrap, norm):
    return wrap(lambda x: tf.sin(wrap(norm)(tf.tanh(x))))


def on_two_draws(wrap, norm):
    return wrap(lambda x: [norm(x * keras.random.normal(x.shape, seed=n)) for n in (1, 2)])


def on_one_input_twice(wrap, norm):
    return wrap(lambda x: norm(x) * tf.sin(norm(x)) + x)


def after_alike_functions(wrap, norm):
    functions = [tf.function(lambda x, n=n: tf.sin(n * x)) for n in (1.0, 2.0)]
    return wrap(lambda x: [norm(function(x)) for function in functions])


def in_a_loop(wrap, norm):
    def body(n, x):
        return n + 1, tf.ensure_shape(wrap(norm)(tf.sin(x)), x.shape)

    return lambda x: tf.while_loop(lambda n, _: n < 2, body, (0, x), maximum_iterations=2)[1]


def around_a_branch(wrap, norm):
    return wrap(lambda x: tf.cond(x[0, 0] < 9, lambda: norm(x), lambda: x))


def with_one_moment_each(wrap, _):
    return wrap(lambda x: x * tf.nn.moments(x, [0])[0] + tf.nn.moments(tf.sin(x), [0])[1])


def with_a_bare_mean(wrap, _):
    return wrap(lambda x: tf.sin(x - tf.reduce_mean(x * x, 0)))


def with_statistics_of_another_tensor(wrap, _):
    return wrap(lambda x: tf.nn.batch_normalization(x, *tf.nn.moments(x * x, [0]), None, None, 0.1))


@pytest.mark.parametrize(
    "use",
    [
        nested,
        on_two_draws,
        on_one_input_twice,
        after_alike_functions,
        in_a_loop,
        around_a_branch,
        with_one_moment_each,
        with_a_bare_mean,
        with_statistics_of_another_tensor,
    ],
)
def test_each_use_is_exact(use, compare):
    def scenario(wrap):
        layer = layers.BatchNormalization()
        layer.build([None, 4])
        return use(wrap, lambda x: layer(x, training=True)), layer.weights

    compare(scenario)


def test_means_follow_a_variable_that_changes_between_them(compare):
    def scenario(wrap):
        factor = tf.Variable(1.0, trainable=False)

        def function(x):
            first = tf.reduce_mean(x * factor, 0)
            factor.assign_add(1.0)
            return x * first * tf.reduce_mean(x * factor, 0)

        return wrap(function), [factor]

    compare(scenario)


@pytest.mark.parametrize("outer_tape_is_traced", [True, False])
def test_second_derivatives(outer_tape_is_traced, assert_same):
    def normalized(x):
        mean, variance = tf.nn.moments(x, [0, 1, 2])
        y = tf.nn.batch_normalization(x, mean, variance, None, None, 1e-3)
        return tf.sin(y) + tf.sin(x - mean) * tf.math.rsqrt(variance)

    def size_of_gradient(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tf.reduce_sum(tape.gradient(y, x) ** 2)

    def second(size, function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = size(function, x)
        return tape.gradient(y, x)

    region = bb.recompute_grad(normalized)
    if outer_tape_is_traced:
        ours = tf.function(second)(size_of_gradient, region, X)
    else:
        ours = second(tf.function(size_of_gradient), region, X)
    assert_same(ours, second(size_of_gradient, normalized, X), 1e-4)


@pytest.mark.parametrize("inner", ["a region", "plain", "on a constant"])
def test_a_gradient_penalty_inside_a_region(inner, compare):
    def scenario(wrap):
        norm = layers.BatchNormalization()
        norm.build([None, 4])

        def critic(x):
            return tf.sin(norm(x, training=True))

        def penalty(x):
            at = tf.reshape(tf.sin(tf.range(24.0)), [6, 4]) if inner == "on a constant" else x
            with tf.GradientTape() as tape:
                tape.watch(at)
                y = (wrap(critic) if inner == "a region" else critic)(at)
            return x * tape.gradient(y, at) ** 2

        return wrap(penalty), norm.weights

    compare(scenario, 1e-4)
