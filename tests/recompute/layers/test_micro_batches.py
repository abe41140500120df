"""`Recompute(layer, micro_batch_size=...)` runs a few examples at a time, and changes nothing."""

import pathlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb
from bigbird_ckpt.models.bigbird.attention import MultiHeadedAttentionLayer
from bigbird_ckpt.recompute.runtime.memory import step_memory
from bigbird_ckpt.recompute.tiling import program_cache

RUN = pathlib.Path(__file__).parents[2] / "fixtures/formats/1/run"
X = np.random.default_rng(0).normal(size=(7, 6, 6, 3)).astype("float32")


def tower():
    keras.utils.set_random_seed(0)
    first = [keras.Input([6, 6, 3]), layers.Conv2D(4, 3), layers.Dropout(0.3), layers.MaxPool2D()]
    return keras.Sequential([*first, layers.Flatten(), bb.RecomputingDropout(0.3), layers.Dense(4)])


def contrastive_step(model, weights):
    def step(x):
        with tf.GradientTape() as tape:
            vectors = model(x, training=True)
            loss = tf.reduce_mean(tf.reduce_logsumexp(vectors @ tf.transpose(vectors), 1))
        return loss, [tf.convert_to_tensor(g) for g in tape.gradient(loss, weights)]

    return step


@pytest.mark.parametrize("batch", [7, None])
def test_a_loss_over_all_examples_gets_the_same_gradients_with_dropout(batch, assert_same):
    def two_steps(wrap):
        layer = tower()
        signature = [tf.TensorSpec([batch, 6, 6, 3])]
        step = tf.function(contrastive_step(wrap(layer), layer.trainable_weights), signature)
        return step(X), step(X[: batch or 2])

    assert_same(two_steps(lambda x: bb.Recompute(x, micro_batch_size=3)), two_steps(lambda x: x))


class WithTable(layers.Layer):
    def __init__(self, is_table_first=False):
        super().__init__()
        self.is_table_first, self.dense, self.out = is_table_first, layers.Dense(3), layers.Dense(2)

    def call(self, first, second):
        x, table = (second, first) if self.is_table_first else (first, second)
        return tf.reduce_sum(self.out(tf.tanh(x + self.dense(table))), 1)


@pytest.mark.parametrize(
    "batch, shape, is_table_first", [(6, [6, 5], False), (7, [6, 5], True), (7, [1, 6, 5], True)]
)
def test_one_table_for_all_examples(uncompiled, batch, shape, is_table_first, assert_same):
    plain, table = WithTable(is_table_first), tf.random.normal(shape)

    def step(layer):
        call = (lambda x, **k: layer(table, x, **k)) if is_table_first else None
        call = call or (lambda x, **k: layer(x, table, **k))
        call(x := tf.constant(X[:batch, 0]))
        return contrastive_step(call, plain.trainable_weights)(x)

    program_cache._PROGRAMS.clear()
    assert_same(step(bb.Recompute(plain, micro_batch_size=2)), step(plain))
    assert all(any(x.dimensions for x in p.stages.loops) for p in program_cache._PROGRAMS.values())


@pytest.mark.parametrize("batch", [7, None])
def test_batch_norms_get_the_whole_batchs_statistics(batch, assert_same):
    def two_steps(wrap):
        keras.utils.set_random_seed(0)
        stack = [layers.Conv2DTranspose(4, 2, use_bias=False), layers.BatchNormalization()]
        stack += [layers.Activation("tanh"), layers.Flatten(), layers.Dense(4, use_bias=False)]
        layer = keras.Sequential([keras.Input([6, 6, 3]), *stack, layers.BatchNormalization()])
        signature = [tf.TensorSpec([batch, 6, 6, 3])]
        step = tf.function(contrastive_step(wrap(layer), layer.trainable_weights), signature)
        return step(X), step(X[: batch or 4]), layer.get_weights()

    ours = two_steps(lambda x: bb.Recompute(x, micro_batch_size=3))
    assert_same(ours, two_steps(lambda x: x), 1e-4)


def test_channels_may_come_first(assert_same):
    layer, x = layers.Conv2D(4, 2, data_format="channels_first"), tf.random.normal([5, 2, 4, 3])
    assert_same(bb.Recompute(layer, micro_batch_size=2)(x, training=True), layer(x))


def test_mixed_examples_are_refused():
    stack = [layers.BatchNormalization(), layers.Lambda(lambda x: tf.cumsum(x))]
    layer = bb.Recompute(keras.Sequential([keras.Input([6, 6, 3]), *stack]), micro_batch_size=2)
    with pytest.raises(bb.RecomputeError, match="Cumsum' mixes the examples"):
        layer(X, training=True)


@pytest.mark.parametrize(
    ("make", "shape", "cause"),
    [
        (lambda: layers.LSTM(3), [5, 4, 2], "'lstm.*/while' is a loop"),
        (lambda: layers.Lambda(lambda x: x[::-1]), [5, 4], "strided_slice' mixes the examples"),
        (
            lambda: MultiHeadedAttentionLayer("block_sparse", 2, 4, 1, 64, 64, 8, 8),
            [5, 64, 8],
            "its op '.*' ",
        ),
    ],
    ids=["rnn", "reversed", "sparse"],
)
def test_an_op_that_cannot_be_followed_along_the_batch_is_named(make, shape, cause):
    layer = make()
    inputs = [tf.ones(shape)] * (2 if isinstance(layer, MultiHeadedAttentionLayer) else 1)
    with pytest.raises(bb.RecomputeError, match=f"{cause}.*Leave out micro_batch_size"):
        bb.Recompute(layer, micro_batch_size=2)(*inputs, training=True)


def test_the_size_is_checked_and_saved():
    with pytest.raises(ValueError, match="micro_batch_size must be a whole number"):
        bb.Recompute(layers.Dense(1), micro_batch_size=0)
    config = bb.Recompute(layers.Dense(1), micro_batch_size=4).get_config()
    assert bb.Recompute.from_config(config).get_config()["micro_batch_size"] == 4


@pytest.mark.xdist_group("memory")
def test_memory_does_not_grow_with_the_batch():
    layer = keras.Sequential([keras.Input([256, 2]), layers.Dense(512, "tanh"), layers.Dense(1)])
    layer.add(layers.Flatten())
    step = tf.function(contrastive_step(bb.Recompute(layer, micro_batch_size=4), layer.weights))
    small, large = (step_memory(lambda n=n: step(tf.ones([n, 256, 2]))) for n in (8, 64))
    assert large < 1.6 * small


@pytest.mark.slow
def test_a_text_embedder_in_micro_batches(assert_same):
    texts = tf.constant(["the ox", "the cat the cat", "cat", "ox ox", "the"])

    def step(wrap):
        keras.utils.set_random_seed(0)
        model = bb.TextEmbedder.from_pretrained(RUN, hidden_dropout_prob=0.2)
        return tf.function(contrastive_step(wrap(model), model.trainable_weights))(texts)

    assert_same(step(lambda x: bb.Recompute(x, micro_batch_size=2)), step(lambda x: x))
