"""Saved inputs wait on the host. Here the second logical CPU plays the accelerator."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from bigbird_ckpt import RecomputePolicy
from bigbird_ckpt.core.encoder import EncoderStack
from bigbird_ckpt.recompute.replay import offload

PARAMS = {
    "attention_type": "original_full",
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
}
X = np.random.default_rng(0).normal(size=(2, 12, 8)).astype("float32")


def step_on(device, options, compiled=lambda f: f):
    keras.utils.set_random_seed(0)
    with tf.device(device):
        stack = EncoderStack(PARAMS | options)

    @compiled
    def step(x):
        with tf.device(device):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.sin(stack(x, training=True)))
            return tape.gradient(loss, stack.weights)

    return step


@pytest.fixture
def moves(monkeypatch):
    """Notes the device of each offloaded tensor, and of each that comes back."""
    found, fetch = [], offload.HostCopy.fetch

    def noting(self, grads):
        back = fetch(self, grads)
        found.append((self.tensor.device[-5:], back.device[-5:]))
        return back

    monkeypatch.setattr(offload.HostCopy, "fetch", noting)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize(
    ("policy", "saved"),
    [
        (RecomputePolicy("tiled,selective,full", offload=True), 1 + 3 + 1),
        (RecomputePolicy("full", method="uniform", num_layers=2, offload=True), 2),
    ],
    ids=["mix", "groups"],
)
def test_placement_and_exactness(policy, saved, compiled, moves, assert_same):
    assert_same(step_on("CPU:1", policy.to_params(), compiled)(X), step_on("CPU:0", {})(X))
    assert moves == [("CPU:0", "CPU:1")] * saved


def test_the_transfers_survive_graph_optimization():
    options = {"recompute_granularity": "full", "offload_saved_activations": True}
    step = step_on("CPU:1", options, tf.function)
    tf.summary.trace_on()
    try:
        step(X)
        functions = context.export_run_metadata().function_graphs
    finally:
        tf.summary.trace_off()
    graphs = [graph for function in functions for graph in function.partition_graphs]
    host = [node for graph in graphs for node in graph.node if node.device.endswith("CPU:0")]
    assert sum(node.op == "SelectV2" for node in host) == 2 * 3


@pytest.mark.parametrize("granularity", ["full", "tiled"])
@pytest.mark.parametrize("offloaded", [False, True])
def test_the_device_lets_go_of_the_input(granularity, offloaded):
    with tf.device("CPU:1"):
        layer = keras.layers.Dense(8, "tanh")
        layer.build(X.shape)
        with tf.GradientTape() as tape:
            x = tf.constant(X) + 1
            y = RecomputePolicy(granularity, offload=offloaded).apply([layer], x, training=True)
        reference = weakref.ref(x)
        del x
        gc.collect()
        assert (reference() is None) == offloaded
        assert tape.gradient(y, layer.kernel) is not None


@pytest.mark.parametrize(
    ("mode", "device", "cause"),
    [("eager", "CPU:0", "host memory already"), ("jit", "CPU:0", "XLA")],
)
def test_it_says_where_it_has_no_effect(compiled, device, cause):
    options = {"recompute_granularity": "full", "offload_saved_activations": True}
    with pytest.warns(UserWarning, match=f"has no effect: .*{cause}"):
        step_on(device, options | {"num_hidden_layers": 1}, compiled)(X)
