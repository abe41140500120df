"""What keeps a convolutional network's replay small: narrow cuts, and gradients in turn."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.graphs import liveness
from bigbird_ckpt.recompute.runtime.gradients import in_turn

X = tf.constant(np.random.default_rng(0).normal(size=(5, 6, 6, 3)), tf.float32)


def gradients(model):
    @tf.function(input_signature=[tf.TensorSpec([5, 6, 6, 3])])
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sin(model(x, training=True)))
        return tape.gradient(loss, model.trainable_weights)

    return step.get_concrete_function()


def test_a_gradient_waits_for_that_of_the_next_branch():
    @tf.function
    def step(a, b):
        with tf.GradientTape() as tape:
            tape.watch([a, b])
            (first,), (second,) = in_turn([a], [b])
            y = 2 * first + tf.sin(second)
        return tape.gradient(y, [a, b])[0]

    function = step.get_concrete_function(X, X)
    assert "Cos" in [op.type for op in liveness.needed_ops(function.graph)]
    assert np.all(function(X, X) == 2)


def test_branches_give_the_same_gradients_in_turn(assert_same):
    inputs = keras.Input([6, 6, 3])
    stem = layers.Dense(4)(inputs)
    branches = [layers.BatchNormalization()(layers.Conv2D(4, 1)(stem)) for _ in range(3)]
    model = keras.Model(inputs, layers.Concatenate()(branches))
    expected = gradients(model)(X)
    bb.enable_recomputation(model)
    ours = gradients(model)
    assert_same(ours(X), expected)
    assert any(op.type == "Identity" and op.control_inputs for op in ours.graph.get_operations())


def test_a_replay_waits_for_the_weight_gradients_of_the_one_before(assert_same):
    stack = [layers.Conv2D(3, 1, activation="tanh", name=f"conv{n}") for n in range(4)]
    model = keras.Sequential([keras.Input([6, 6, 3]), *stack])
    policy = bb.RecomputePolicy("full", method="uniform", num_layers=2)

    def filter_gradients(asked):
        """Counts those that the gradient of the input waits for."""

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = policy.apply(stack, x, training=True)
            return tape.gradient(y, [x, *asked])[0]

        ops = liveness.needed_ops(step.get_concrete_function(X).graph)
        return step(X), sum(op.type == "Conv2DBackpropFilter" for op in ops)

    with tf.GradientTape() as tape:
        tape.watch(X)
        y = model(X)
    gradient, count = filter_gradients(model.weights)
    assert_same(gradient, tape.gradient(y, X))
    assert (count, filter_gradients(stack[3].weights)[1], filter_gradients([])[1]) == (2, 1, 0)


def test_no_replica_waits_for_the_turn_of_another(strategy):
    with strategy.scope():
        layer = bb.Recompute(layers.Dense(2, "tanh"))
        layer.build([None, 3])

    def step():
        with tf.GradientTape() as tape:
            y = layer(tf.ones([2, 3]))
        return tape.gradient(y, layer.kernel)

    graph = tf.function(lambda: strategy.run(step)).get_concrete_function().graph
    waits = [(x, op) for op in graph.get_operations() for x in op.control_inputs]
    assert "_gradient_op_type" in str(graph.as_graph_def())
    assert not [op.name for x, op in waits if x.device and op.device and x.device != op.device]


def test_the_gradients_of_a_3d_convolution_take_turns(assert_same):
    layer, x = layers.Conv3D(2, 3, activation="tanh"), tf.ones([1, 4, 4, 4, 1])

    def traced(call):
        def step():
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = call(x)
            return tape.gradient(y, [x, layer.kernel])

        return tf.function(step).get_concrete_function()

    plain, ours = traced(layer), traced(bb.Recompute(layer))
    assert_same(ours(), plain())
    first, second = (op for op in ours.graph.get_operations() if "Conv3DBackprop" in op.type)
    assert first in second.control_inputs
