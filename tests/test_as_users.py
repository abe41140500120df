"""Exactness and memory with the allocator and the XLA that users get. `.ci/run` runs these."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import bigbird_ckpt as bb
from bigbird_ckpt.models.modernbert.backbone import ModernBert
from bigbird_ckpt.recompute.tiling.masked_attention import MaskedAttentionPasses

pytestmark = [pytest.mark.slow, pytest.mark.as_users]
PARAMS = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
PARAMS |= {"num_hidden_layers": 1, "max_encoder_length": 1024, "initializer_range": 0.3}
IDS = np.random.default_rng(0).integers(1, 50, (2, 600), np.int32)
IDS[1, 270:] = 0


@pytest.fixture(autouse=True)
def _nothing_is_tuned():
    assert not {"XLA_FLAGS", "TF_CPU_ALLOCATOR_USE_BFC"} & {*os.environ}, "Set TESTS_AS_USERS=1."


def gradients(model_class, **params):
    keras.utils.set_random_seed(0)
    model = model_class(PARAMS | params)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            sequence, pooled = model(IDS, training=True)
            loss = tf.reduce_mean(tf.sin(sequence[IDS > 0])) + tf.reduce_mean(tf.sin(pooled))
        return tape.gradient(loss, model.trainable_weights)

    return step()


def test_bigbirds_tiles_are_exact(assert_same):
    assert_same(gradients(bb.BertModel, use_gradient_checkpointing=True), gradients(bb.BertModel))


def test_a_sliding_window_gets_small_tiles_that_are_exact(monkeypatch, assert_same):
    key_counts, start = [], MaskedAttentionPasses.__init__

    def noted(passes, *arguments, **options):
        start(passes, *arguments, **options)
        key_counts.append(passes.tile.keys)

    monkeypatch.setattr(MaskedAttentionPasses, "__init__", noted)
    local = {"layer_pattern": "L", "local_attention": 8, "activation_dropout_prob": 0.1}
    tiled = gradients(ModernBert, **local, use_gradient_checkpointing=True)
    assert_same(tiled, gradients(ModernBert, **local))
    assert key_counts == [16]


def test_a_budget_counts_the_small_tensors_of_a_recurrent_layer():
    """oneDNN's pool does not count those."""
    model = keras.Sequential([keras.Input([1000, 4]), keras.layers.LSTM(64)])
    model.compile("sgd", "mse", jit_compile=False)
    bb.enable_recomputation(model, memory_budget="1MiB")
    with pytest.raises(bb.BudgetError):
        model.train_on_batch(np.ones([32, 1000, 4]), np.ones([32, 64]))


def test_tiles_of_keras_attention_with_dropout_are_exact_and_small():
    x = keras.Input([2048, 16])
    attended = keras.layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x, use_causal_mask=True)
    model = keras.Model(x, keras.layers.LayerNormalization()(x + attended))
    batch = np.random.default_rng(0).normal(size=(2, 2048, 16)).astype("float32")
    report = bb.check_recomputation(model, batch, granularity="tiled")
    assert report.gradient_difference < 1e-4 and report.ok
    assert report.recomputed_bytes < report.plain_bytes / 4
