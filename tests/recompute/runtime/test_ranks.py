"""Exchanges between tensor-parallel ranks, here two logical devices."""

import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import recompute_grad
from bigbird_ckpt.recompute.replay.journal import Journal
from bigbird_ckpt.recompute.replay.offload import offloading
from bigbird_ckpt.recompute.runtime import ranks


@pytest.fixture
def run_on_ranks(strategy, monkeypatch):
    monkeypatch.setitem(ranks._BY_STRATEGY, strategy.extended, ranks.Ranks(2, True, replicas=2))
    return lambda step: strategy.experimental_local_results(
        tf.function(lambda: strategy.run(step), autograph=False)()
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_saved_input_that_is_spread_over_the_ranks_comes_back_whole(run_on_ranks, dtype):
    values = np.arange(5.0)  # the shares need padding

    def step():
        x = tf.constant(values, dtype)
        with tf.GradientTape() as tape, offloading([x]):
            tape.watch(x)
            y = recompute_grad(tf.square)(x)
        return tape.gradient(y, x), sum("Gather" in op.type for op in x.graph.get_operations())

    for gradient, gathers in run_on_ranks(step):
        np.testing.assert_array_equal(tf.cast(gradient, tf.float64), 2 * values)
        assert gathers


def test_a_region_exchanges_again_and_keeps_no_result(run_on_ranks, monkeypatch):
    kept, handle, exchange = [], Journal.handle, ranks.exchange  # as if imported by name
    monkeypatch.setattr(Journal, "handle", lambda *a: kept.append(a[1].type) or handle(*a))

    def square_of_total(x):
        return x * exchange(tf.stop_gradient(x), ranks.current_ranks().channel())

    def step():
        x = tf.constant([1.0, 2.0])
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = recompute_grad(square_of_total)(x)
        return tape.gradient(y, x)

    np.testing.assert_array_equal(run_on_ranks(step), [[2, 4]] * 2)
    assert "CollectiveReduceV2" not in kept
