"""Tiles in whole models: the ways in, the report, `fit`, LoRA, replicas, files and memory."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import bigbird_ckpt as bb
from bigbird_ckpt.core.attention import MultiHeadedAttentionLayer
from bigbird_ckpt.recompute.runtime.memory import step_memory

X = np.random.default_rng(0).normal(size=(4, 11, 8)).astype("float32")


@keras.saving.register_keras_serializable("tiling_tests")
class Block(layers.Layer):
    def __init__(self, returns_scores=False, **kwargs):
        super().__init__(**kwargs)
        self.returns_scores = returns_scores
        self.attend = layers.MultiHeadAttention(2, 4, dropout=0.1)
        self.dense, self.norm = layers.Dense(8, "gelu"), layers.LayerNormalization()

    def build(self, shape):
        self.attend.build(shape, shape), self.dense.build(shape), self.norm.build(shape)

    def call(self, x):
        if not self.returns_scores:
            return self.norm(x + self.dense(self.attend(x, x)))
        attended, scores = self.attend(x, x, return_attention_scores=True)
        return self.norm(x + self.dense(attended)), scores


def stack(wrap=lambda block: block, depth=2):
    keras.utils.set_random_seed(0)
    blocks = [wrap(Block(name=f"block_{i}")) for i in range(depth)]
    return keras.Sequential([keras.Input([None, 8]), *blocks])


def tiled(model):
    bb.enable_recomputation(model, granularity="tiled", tile_size=4)
    return model


def fitted(model):
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(X, X[::-1], batch_size=2, shuffle=False, verbose=0)
    return model.get_weights()


@pytest.mark.slow
def test_both_ways_in_fit_as_the_plain_model_and_stay_tiled_in_a_file(
    uncompiled, tmp_path, assert_same
):
    plain = fitted(stack())
    wrapped = stack(lambda block: bb.Recompute(block, granularity="tiled", tile_size=4))
    for model in (wrapped, tiled(stack())):
        assert_same(fitted(model), plain)
        model.save(tmp_path / "model.keras")
        report = bb.recomputation_report(keras.saving.load_model(tmp_path / "model.keras"), X)
        assert sum(block.attentions for block in report) == 2


@pytest.mark.slow
def test_keras_lora_on_replicas(uncompiled, strategy, assert_same):
    found = []
    for change in (tiled, lambda model: model):
        with strategy.scope():
            model = stack(depth=1)
            model.layers[0].attend.query_dense.enable_lora(2)
            found.append((fitted(change(model)), bb.recomputation_report(model)))
    assert_same(found[0][0], found[1][0])
    assert [block.attentions for block in found[0][1]] == [1]


def test_returned_scores_are_reported(uncompiled):
    inputs = keras.Input([256, 8])
    model = keras.Model(inputs, Block(returns_scores=True, name="shows")(inputs))
    x = np.resize(X, (1, 256, 8))
    with pytest.warns(UserWarning, match="shows.*holds the attention scores that it returns whole"):
        report = bb.check_recomputation(model, x, select=Block, granularity="tiled", mode="eager")
    assert report.ok and "scores that it returns" in str(report)


def test_scores_that_are_mixed_over_the_queries_are_not_tiled(compare_tiled):
    def make():
        x = keras.Input([11, 8])
        scores = ops.softmax(ops.einsum("bqd,bkd->bqk", layers.Dense(8)(x), x))
        return keras.Model(x, ops.matmul(scores / ops.sum(scores, 1, keepdims=True), x))

    with pytest.warns(UserWarning, match="recomputed whole"):
        assert {block.granularity for block in compare_tiled(make, [X])} == {"full"}


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
def test_memory_grows_linearly():
    def memory(model, length):
        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.sin(model(x, training=True)))
            return tape.gradient(loss, model.trainable_weights)

        x = tf.ones([1, length, 8])
        return step_memory(lambda: step(x))

    model = stack(depth=1)
    plain = memory(model, 1024)
    bb.enable_recomputation(model, granularity="tiled", tile_size=64)
    short, long = memory(model, 1024), memory(model, 4096)
    assert plain > 10 * short > 0 and long < 4.5 * short


@pytest.mark.parametrize("attention_type", ["original_full", "block_sparse"])
def test_our_attention_layer_is_tiled_inside_a_users_block(attention_type):
    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.attention = MultiHeadedAttentionLayer(attention_type, 2, 4, 1, 64, 64, 8, 8, 0.1)
            self.dense = keras.layers.Dense(8)

        def call(self, x):
            return self.dense(keras.ops.reshape(self.attention(x, x), [-1, 64, 8]))

    model = keras.Sequential([keras.Input([64, 8]), Block()])
    x = tf.random.stateless_normal([2, 64, 8], [0, 0])
    report = bb.check_recomputation(model, x, granularity="tiled", tile_size=16)
    assert report.ok and sum(block.attentions for block in report.blocks) == 1, report


def test_both_passes_tile_the_same_inner_blocks_of_a_call_that_is_not_told_to_train(
    uncompiled, assert_same
):
    plain, x = keras.layers.MultiHeadAttention(1, 2), tf.random.normal([2, 6, 4])
    plain(x, x)

    def gradients(layer):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(layer(x, x)))
        return tape.gradient(loss, plain.trainable_weights)

    ours = tf.function(lambda: gradients(bb.recompute_grad(tiled)))
    tiled = bb.Tiled(plain, 4)
    assert_same(ours(), gradients(plain))
