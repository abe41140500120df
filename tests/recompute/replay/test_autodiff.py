"""Regions under every way of differentiating, on replicas and in threads."""

import concurrent.futures
import gc
import pathlib
import traceback
import types
import weakref

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from bigbird_ckpt import RecomputingDropout, get_recompute_context, recompute_grad
from bigbird_ckpt.recompute.runtime import hooks
from bigbird_ckpt.recompute.runtime.gradients import delayed_until


def block(dropout=layers.Dropout):
    model = keras.Sequential([layers.Input([4]), layers.Dense(4, "tanh"), dropout(0.3)])
    return lambda x: model(x, training=True), model.variables


@pytest.mark.parametrize("mode", ["eager", "function", pytest.param("jit", marks=pytest.mark.slow)])
def test_nesting_and_a_persistent_tape(compare):
    def scenario(wrap):
        f, variables = block()
        nested = f
        for _ in range(3):
            nested = wrap(lambda x, inner=nested: f(inner(x)) + x)

        def twice(x):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(x)
                y = nested(x)
                losses = tf.reduce_sum(y), tf.reduce_sum(y * y)
            return [tf.stop_gradient(tape.gradient(loss, x)) for loss in losses] + [y]

        return twice, variables

    compare(scenario, 1e-4)


@pytest.mark.parametrize("tape_is_inside", [False, True])
def test_second_order(compare, tape_is_inside):
    def scenario(wrap):
        f, variables = block()
        f = f if tape_is_inside else wrap(f)

        def slope(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = tf.square(f(x))
            return tape.gradient(y, x)

        return wrap(slope) if tape_is_inside else slope, variables

    compare(scenario)


def test_forward_mode(compare):
    def scenario(wrap):
        f, variables = block()

        def tangent(x):
            with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
                y = wrap(f)(x)
            return accumulator.jvp(y)

        return tangent, variables

    compare(scenario, is_replayed=False)  # forward mode keeps no activations


@pytest.mark.parametrize("where", ["loop", "branch", "function"])
def test_region_inside_control_flow(compare, where):
    def scenario(wrap):
        f, variables = block()
        g = wrap(f)
        return {
            "loop": lambda x: tf.while_loop(
                lambda _: True, lambda h: [g(h) + x], [x], maximum_iterations=3
            )[0],
            "branch": lambda x: tf.cond(tf.reduce_max(x) > 0, lambda: g(x), lambda: x),
            "function": tf.function(lambda x: g(g(x))),
        }[where], variables

    compare(scenario)


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_weights_of_a_function_that_is_already_traced(compare):
    def scenario(wrap):
        w = tf.Variable(2.0)
        f = tf.function(lambda x: tf.sin(x * w))
        f(tf.ones([6, 4]))
        return wrap(f), [w]

    compare(scenario)


@pytest.mark.parametrize("mode", ["function"])
def test_nested_control_flow(compare):
    def scenario(wrap):
        f, variables = block()
        branch = wrap(lambda h: tf.cond(tf.reduce_max(h) > 0, lambda: f(h), lambda: h))
        return lambda x: tf.while_loop(
            lambda _: True, lambda h: [branch(h) * x], [x], maximum_iterations=2
        )[0], variables

    compare(scenario)


def test_autograph_leaves_the_machinery_alone(x):
    files = []

    def note(x):
        files.extend(frame.filename for frame in traceback.extract_stack())
        return x

    def step(x):
        return recompute_grad(note)(x)

    tf.function(step)(x)
    assert {"functions.py", "region.py"} <= {pathlib.Path(file).name for file in files}


def test_custom_gradient_inside_a_region(compare):
    @tf.custom_gradient
    def doubled_slope(x):
        return tf.identity(x), lambda grad: 2 * grad

    compare(lambda wrap: (wrap(lambda x: tf.sin(doubled_slope(x))), []))


def test_jacobian(x, assert_same):
    def jacobian(f):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.jacobian(y, x)

    assert_same(jacobian(recompute_grad(tf.nn.softmax)), jacobian(tf.nn.softmax))


@settings(max_examples=20)
@given(
    dtype=st.sampled_from(
        ["float16", "bfloat16", "float32", "float64", "complex64", "int32", "bool"]
    ),
    grad=st.lists(st.floats(width=32), max_size=2),
    size=st.sampled_from([0, 5]),
    jit=st.booleans(),
)
def test_the_dependency_changes_no_bit(dtype, grad, size, jit):
    value = tf.cast(tf.constant([-0.0, np.inf, np.nan, 1e-30, 3.0][:size]), dtype)
    tied = tf.function(lambda g, v: delayed_until([g], [v])[0], jit_compile=jit)(
        tf.constant(grad), value
    )
    assert tied.numpy().tobytes() == value.numpy().tobytes()


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_replicas(compiled, strategy, x, assert_same):
    def run(wrap):
        keras.utils.set_random_seed(1)
        with strategy.scope():
            f, variables = block(RecomputingDropout)
            norm = layers.BatchNormalization(synchronized=True)
            norm.build((None, 4))
            total = tf.Variable(0.0, trainable=False, aggregation=tf.VariableAggregation.MEAN)

        def body(x):
            total.assign_add(1.0)
            return f(norm(x, training=True))

        def step():
            with tf.GradientTape() as tape:
                y = wrap(body)(x)
            return y, tape.gradient(y, [v for v in variables + norm.weights if v.trainable])

        results = strategy.experimental_local_results(compiled(lambda: strategy.run(step))())
        return results, [v.numpy() for v in [total, *variables, *norm.variables]]

    ours = run(recompute_grad)
    assert_same(ours, run(lambda f: f))
    assert not np.array_equal(ours[0][0][0] == 0, ours[0][1][0] == 0)


def test_threads_do_not_disturb_each_other(x, assert_same):
    def train(f, variables):
        grads = []
        for _ in range(15):
            with tf.GradientTape() as tape:
                y = f(x)
            grads.append(tape.gradient(y, variables[:2]))
        return grads

    def blocks():
        keras.utils.set_random_seed(2)
        return [block() for _ in range(4)]

    expected = [train(*made) for made in blocks()]
    mixed = [(recompute_grad(f) if i else f, v) for i, (f, v) in enumerate(blocks())]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda made: train(*made), mixed)), expected)
    assert not hooks._PATCHES


@pytest.mark.xdist_group("memory")  # which runs first, before the process holds much else
@pytest.mark.parametrize("steps", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_memory_is_flat(steps, request):
    request.addfinalizer(gc.enable)
    gc.disable()  # tensors must not wait for the cycle collector
    tf.random.set_seed(None)  # with a seed, TensorFlow itself keeps a new kernel for each draw
    w, dropout = tf.Variable(1.0), layers.Dropout(0.5)
    f = recompute_grad(lambda x: tf.nn.dropout(dropout(x * w, training=True), 0.5))
    sizes = []
    for step in range(steps + 30):
        with tf.GradientTape() as tape:
            y = f(tf.ones([256, 128]))  # 128 KiB, as is each tensor made from it
        tape.gradient(y, w)
        if step in (29, steps + 29):
            held = tf.config.experimental.get_memory_info("CPU:0")["current"]
            sizes.append((psutil.Process().memory_info().rss, len(gc.get_objects()), held))
    assert sizes[1][0] - sizes[0][0] < 20 * 2**20
    assert sizes[1][1] - sizes[0][1] < 1000
    assert sizes[1][2] - sizes[0][2] < 2**17


def test_50_retraces_keep_no_graph_alive(x):
    w, graphs = tf.Variable(1.0), []
    f = recompute_grad(lambda x: (tf.nn.dropout(x * w, 0.5), x * x))

    def step(x):
        graphs.append(weakref.ref(tf.compat.v1.get_default_graph()))
        with tf.GradientTape() as tape:
            y = f(x)
        return tape.gradient(y, w)

    for _ in range(50):
        tf.function(lambda x: step(x), autograph=False)(x)
    gc.collect()
    assert len(graphs) == 50
    assert sum(graph() is not None for graph in graphs) <= 1


SCALE = 2.0


def test_a_replay_leaves_other_threads_their_variables(x, monkeypatch):
    """One thread calls a function while another is in the middle of replaying it."""
    offset = 1.0

    def helper(x):
        return SCALE * offset * x

    def f(x):
        if getattr(get_recompute_context(), "is_recomputing", False):
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                meanwhile.append(pool.submit(shared.f, 1.0).result())
        return helper(x)

    meanwhile, shared = [], types.SimpleNamespace(f=f)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = recompute_grad(f)(x)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    offset = 10.0
    assert np.all(tape.gradient(y, x) == 2)
    assert meanwhile == [30.0]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_region_takes_the_gradient_of_regions_inside_it(depth, compare):
    def scenario(wrap):
        dense, dropout = layers.Dense(4, "tanh"), layers.Dropout(0.3, seed=1)
        dense.build([None, 4])
        calls = tf.Variable(1.0, trainable=False)

        def critic(x):
            return tf.sin(dropout(dense(x), training=True) * calls.assign_add(1.0))

        for _ in range(depth):
            critic = wrap(critic)

        def penalty(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = critic(x)
            return y, *(g**2 for g in tape.gradient(y, [x, dense.kernel]))

        return wrap(penalty), [*dense.weights, calls]

    compare(scenario, 1e-4)
