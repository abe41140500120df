"""What cannot be replayed raises, with the cause and the remedy."""

import types

import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import RecomputeError, recompute_grad
from bigbird_ckpt.recompute.runtime import hooks


def gradient(compiled, f, x):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x)

    return compiled(step)(x)


def test_python_function(compiled, x):
    f = recompute_grad(lambda x: x * tf.py_function(lambda: np.random.rand(), [], tf.float32))
    with pytest.raises(RecomputeError, match="EagerPyFunc.*outside the region"):
        gradient(compiled, f, x)


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_pure_numpy_function_is_allowed(compiled, x):
    f = recompute_grad(lambda x: x * tf.numpy_function(np.abs, [x], x.dtype, stateful=False))
    np.testing.assert_allclose(gradient(compiled, f, x), np.abs(x))


def drop(x):
    return tf.nn.dropout(x, 0.5)


def drop_in_a_branch(x):
    return tf.cond(tf.reduce_max(x) > 0, lambda: drop(x), lambda: x)


def drop_in_a_loop(x):
    return tf.while_loop(lambda _: True, lambda h: [drop(h)], [x], maximum_iterations=2)[0]


@pytest.mark.parametrize(
    "mode, inner",
    [(mode, tf.function(drop)) for mode in ("eager", "function", "jit")]
    + [("function", drop_in_a_branch), ("function", drop_in_a_loop)],
)
def test_stateful_random_op_out_of_reach(compiled, x, inner):
    with pytest.raises(RecomputeError, match="RandomUniform.*Put the region inside"):
        gradient(compiled, recompute_grad(lambda x: inner(x)), x)


def test_numpy_randomness(compiled, x):
    with pytest.raises(RecomputeError, match="NumPy random numbers"):
        gradient(compiled, recompute_grad(lambda x: x * np.random.rand(4).astype("float32")), x)


def test_attribute_that_changes_between_the_passes(compiled, x):
    holder = types.SimpleNamespace(scale=2.0)

    def f(x):
        y = recompute_grad(lambda x: tf.sin(x * holder.scale))(x)
        holder.scale = 3.0
        return y

    with pytest.raises(RecomputeError, match="changed in between"):
        gradient(compiled, f, x)


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("change", [{"shift": 2}, {"activation": tf.tanh}], ids=["integer", "op"])
def test_change_inside_a_branch(compiled, x, change):
    holder = types.SimpleNamespace(shift=1, activation=tf.sin)

    def branch(x):
        return tf.roll(holder.activation(x), holder.shift, 0)

    def f(x):
        y = recompute_grad(lambda: tf.cond(tf.reduce_max(x) > 0, lambda: branch(x), lambda: x))()
        vars(holder).update(change)
        return y

    with pytest.raises(RecomputeError, match="changed in between"):
        gradient(compiled, f, x)


def test_tensor_array_that_needs_a_gradient(compiled, x):
    f = recompute_grad(lambda x: tf.TensorArray(x.dtype, 1).write(0, tf.sin(x)))
    with pytest.raises(RecomputeError, match="TensorArray"):
        gradient(compiled, lambda x: f(x).stack(), x)


def test_cache_that_hides_an_input_from_the_replay(compiled, x):
    cache = {}

    def f(x):
        if "sine" not in cache:
            cache["sine"] = tf.sin(x)
        return cache["sine"] * 2

    with pytest.raises(RecomputeError, match="cache"):
        gradient(compiled, recompute_grad(f), x)


def test_stored_tensor_is_refused_only_if_it_needs_a_gradient(compiled, x):
    kept = {}

    @recompute_grad
    def f(x):
        kept.update(inner=tf.sin(x), constant=tf.range(4.0))
        kept["result"] = kept["inner"] * 2
        return kept["result"]

    with pytest.raises(RecomputeError, match="stored outside itself"):
        gradient(compiled, lambda x: f(x) + kept["inner"], x)
    found = gradient(compiled, lambda x: f(x) * kept["constant"] + kept["result"], x)
    np.testing.assert_allclose(found, 2 * np.cos(x) * np.arange(1, 5), rtol=1e-5)


def test_an_error_leaves_no_hook_behind(x):
    with pytest.raises(ZeroDivisionError), tf.GradientTape():
        recompute_grad(lambda x: 1 / 0)(x)
    assert not hooks._PATCHES
    np.testing.assert_allclose(gradient(lambda f: f, tf.square, x), 2 * x)


def reversed_by_closure(x, factor):
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda grad: -factor * grad))(x)


def reversed_by_argument(x, factor):
    @tf.custom_gradient
    def reverse(x, factor):
        return tf.identity(x), lambda grad: (-factor * grad, None)

    return reverse(x, tf.constant(factor))


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize(
    "reverse",
    [
        reversed_by_closure,
        reversed_by_argument,
        lambda x, factor: tf.stop_gradient((1 + factor) * x) - factor * x,
        lambda x, factor: x - (factor + 1) * (x - tf.stop_gradient(x)),
    ],
    ids=["closure", "argument", "stop_gradient", "zero branch"],
)
def test_attribute_that_only_the_gradient_sees(compiled, x, reverse):
    holder = types.SimpleNamespace()
    region = recompute_grad(lambda x: reverse(x, holder.factor))

    def twice(factors):
        def f(x):
            total = 0
            for holder.factor in factors:
                total += region(x)
            return total

        return f

    np.testing.assert_allclose(gradient(compiled, twice([3.0, 3.0]), x), -6)
    with pytest.raises(RecomputeError, match="changed in between"):
        gradient(compiled, twice([1.0, 5.0]), x)
