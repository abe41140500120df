import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import recompute_grad
from bigbird_ckpt.recompute.tiling import program_cache


@pytest.fixture
def uncompiled(monkeypatch):
    """Runs the loops on TensorFlow's ordinary kernels, which saves XLA's compilations."""
    monkeypatch.setattr(program_cache, "_COMPILED_SHAPES", 0)


@pytest.fixture
def x():
    return tf.constant(np.random.default_rng(1).normal(size=(6, 4)), tf.float32)


@pytest.fixture
def count_replays(replays):
    """Counts the regions that run again in one backward pass of a model."""

    def count(model, x):
        before = len(replays)
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        tape.gradient(y, model.trainable_weights)
        return len(replays) - before

    return count


@pytest.fixture
def compare(compiled, x, assert_same, replays):
    """Checks that a scenario gives the same with `recompute_grad` as with no wrapper.

    `scenario(wrap)` returns a function of `x` and the variables to follow. Two steps are compared:
    their results, all gradients, and the variables afterwards. A region must have been replayed.
    """

    def run(scenario, wrap):
        keras.utils.set_random_seed(3)
        function, variables = scenario(wrap)

        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                results = [y for y in tf.nest.flatten(function(x)) if y is not None]
                loss = tf.add_n([tf.reduce_sum(tf.sin(tf.cast(y, "float32"))) for y in results])
            return results, tape.gradient(loss, [x, *(v for v in variables if v.trainable)])

        step = compiled(step)
        return [step(x), step(x + 1), [v.numpy() for v in variables]]

    def check(scenario, tolerance=1e-5, is_replayed=True):
        ours = run(scenario, recompute_grad)
        assert bool(replays) == is_replayed
        assert_same(ours, run(scenario, lambda f: f), tolerance)
        return ours

    return check
