"""State and side effects happen once."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from bigbird_ckpt import get_recompute_context, recompute_grad


@pytest.mark.parametrize(
    "make",
    [layers.BatchNormalization, lambda: layers.SpectralNormalization(layers.Dense(4))],
    ids=["batch_norm", "spectral_norm"],
)
def test_layers_that_update_their_weights(compare, make):
    def scenario(wrap):
        layer = make()
        layer.build((None, 4))
        block = wrap(lambda x: layer(x, training=True))
        return lambda x: block(block(x)), layer.variables

    compare(scenario, 1e-4)


def test_metric_and_counter(compare):
    def scenario(wrap):
        mean, counter = keras.metrics.Mean(), tf.Variable(1.0, trainable=False)

        def f(x):
            mean.update_state(x)
            return x * counter * counter.assign_add(1.0) + mean.result()

        return wrap(f), [*mean.variables, counter]

    assert compare(scenario)[-1][-1] == 3.0


def test_weight_that_changes_before_the_backward_pass(compare):
    def scenario(wrap):
        w = tf.Variable(2.0)

        def f(x):
            y = wrap(lambda x: tf.sin(x * w))(x)
            w.assign_add(1.0)
            return y

        return f, [w]

    compare(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["loop", "branch", "function"])
def test_state_inside_control_flow(compare, where):
    def scenario(wrap):
        inner = keras.Sequential(
            [layers.Input([4]), layers.Dropout(0.3), layers.BatchNormalization()]
        )

        def body(x):
            return inner(x, training=True)

        f = {
            "loop": lambda x: tf.while_loop(
                lambda _: True, lambda h: [body(h)], [x], maximum_iterations=2
            )[0],
            "branch": lambda x: tf.cond(tf.reduce_max(x) > 0, lambda: body(x), lambda: x),
            "function": tf.function(body),
        }[where]
        return lambda x: wrap(lambda h: body(f(h)))(wrap(f)(x)), inner.variables

    compare(scenario, 1e-4)


class Penalized(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")

    def call(self, x):
        self.add_loss(tf.reduce_sum(tf.square(self.dense(x))))
        return tf.tanh(x)


@pytest.mark.parametrize("nested", [False, True])
def test_losses_are_added_once_and_keep_their_gradients(compare, nested):
    made = []

    def scenario(wrap):
        layer = Penalized()
        layer(tf.zeros([1, 4]))
        made.append(layer)
        block = wrap(wrap(layer)) if nested else wrap(layer)
        return lambda x: [block(x), *layer.losses], layer.variables

    compare(scenario)
    assert [len(layer._losses) for layer in made] == [1, 1]


def test_stateless_call(compare):
    def scenario(wrap):
        class Outer(layers.Layer):
            def __init__(self):
                super().__init__()
                self.parts = [layers.Dropout(0.5), Penalized()]

            def call(self, x, training=None):
                return wrap(lambda h: self.parts[1](self.parts[0](h, training=training)))(x)

        layer = Outer()
        layer(tf.zeros([1, 4]))
        state = layer.trainable_variables, layer.non_trainable_variables
        return lambda x: layer.stateless_call(*state, x, training=True, return_losses=True), state[
            0
        ]

    compare(scenario)


def test_variable_made_in_the_first_call(x):
    made = []

    def f(x):
        if not made:
            made.append(tf.Variable(tf.random.normal(x.shape)))
        return tf.nn.dropout(made[0], 0.5) * x

    with tf.GradientTape() as tape:
        y = recompute_grad(f)(x)
    np.testing.assert_allclose(tape.gradient(y, made[0]) * made[0], y, rtol=1e-5)


def test_effects_may_be_kept_to_one_pass(compiled, x):
    counts = [tf.Variable(0), tf.Variable(0)]

    def f(x):
        counts[get_recompute_context().is_recomputing].assign_add(1)
        return tf.sin(x)

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = recompute_grad(f)(x)
        return tape.gradient(y, x)

    np.testing.assert_allclose(step(x), tf.cos(x), rtol=1e-5)
    assert [int(count) for count in counts] == [1, 1]


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("inner, times", [(lambda f: f, 1), (tf.function, 2)], ids=["own", "inner"])
def test_prints_repeat_only_in_inner_functions(compiled, x, tmp_path, inner, times):
    def f(x):
        tf.print("seen", output_stream=f"file://{tmp_path / 'log'}")
        return tf.sin(x)

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = recompute_grad(inner(f))(x)
        return tape.gradient(y, x)

    step(x)
    assert (tmp_path / "log").read_text().count("seen") == times
