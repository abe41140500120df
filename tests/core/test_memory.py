"""The savings are real. XLA can undo them while every gradient stays right."""

import pytest
import tensorflow as tf

from bigbird_ckpt.core.modeling import BertModel
from bigbird_ckpt.recompute.replay import region
from bigbird_ckpt.recompute.runtime.memory import step_memory

pytestmark = pytest.mark.xdist_group("memory")
PARAMS = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 8,
    "max_encoder_length": 2048,
    "block_size": 32,
}


def memory(compiled, training=True, **options):
    model = BertModel(PARAMS | options)
    ids = tf.ones([1, model.params["max_encoder_length"]], tf.int32)

    @compiled
    def step(ids):
        if not training:
            return model(ids)[1]
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sin(model(ids, training=True)[0]))
        return tape.gradient(loss, model.trainable_weights)

    return step_memory(lambda: step(ids))


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("function", marks=pytest.mark.promise),
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("eager", "jit")),
    ],
)
def test_checkpointing_saves(compiled):
    plain = memory(compiled)
    assert plain > 10 * memory(compiled, use_gradient_checkpointing=True) > 0
    assert plain > 3 * memory(compiled, recompute_granularity="full") > 0


@pytest.mark.slow
def test_checkpointing_saves_under_auto_clustering(passes_alone):
    assert passes_alone(f"{__file__}::test_checkpointing_saves[function]", auto_clustered=True) == 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["jit"])
def test_xla_needs_the_data_dependency(compiled, monkeypatch):
    options = {"recompute_granularity": "full", "num_hidden_layers": 6}
    with_it = memory(compiled, **options)
    monkeypatch.setattr(
        region, "delayed_until", lambda _, tensors: [tf.identity(x) for x in tensors]
    )
    assert memory(compiled, **options) > 2 * with_it


def test_inference_goes_tile_by_tile():
    options = {"training": False, "num_hidden_layers": 1, "max_encoder_length": 4096}
    tiled = memory(tf.function, use_gradient_checkpointing=True, **options)
    assert memory(tf.function, **options) > 3 * tiled > 0
