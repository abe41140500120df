"""Inputs of many lengths share a few compilations, and give what they give unpadded."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from bigbird_ckpt import BertModel, TransformerModel, vocabulary_loss
from bigbird_ckpt.models.bigbird import length_buckets
from bigbird_ckpt.recompute.tiling.buckets import bucket_length
from bigbird_ckpt.recompute.tiling.compiled import CompiledRegion

PARAMS = {"vocab_size": 50, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
PARAMS |= {"num_hidden_layers": 1, "max_encoder_length": 576, "max_position_embeddings": 576}
PARAMS |= {"block_size": 16, "initializer_range": 0.3, "max_decoder_length": 40}
TILED = {"recompute_tile_size": 64}
IDS = np.random.default_rng(0).integers(1, 50, (2, 576)).astype("int32")
IDS[1, 100:] = 0


@given(st.integers(1, 10**6), st.integers(4, 2048), st.sampled_from([1, 2, 4]))
def test_a_bucket_holds_its_length_with_little_to_spare(length, shortest, steps):
    size = bucket_length(length, shortest, steps)
    assert length <= size <= max(shortest, length * (1 + 1 / steps) + 1)
    assert size == bucket_length(size, shortest, steps)
    assert size == bucket_length(tf.constant(length), shortest, steps)
    assert bucket_length(length, shortest, steps, longest=length) == length


@pytest.fixture
def compiled_lengths(monkeypatch):
    """Collects the lengths at which the layers' compiled regions really run."""
    seen, call = set(), CompiledRegion.__call__

    def noted(region, inputs, *rest):
        if "hidden" not in inputs:  # The vocabulary loss has rows, and no length.
            length = tf.shape(next(iter(inputs.values())))[1]
            tf.numpy_function(lambda n: seen.add(int(n)) or True, [length], tf.bool)
        return call(region, inputs, *rest)

    monkeypatch.setattr(CompiledRegion, "__call__", noted)
    return seen


def losses(model, ids):
    if isinstance(model, TransformerModel):
        return model.token_losses(ids, ids[:, : tf.shape(ids)[1] // 8], training=True)
    return tf.sin(3 * model(ids, training=True)[0]) * tf.cast(ids > 0, tf.float32)[..., None]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "own", "policy", "is_eager", "buckets"),
    [
        (BertModel, {}, TILED, False, {256}),
        slow(BertModel, {"attention_rules": "huggingface"}, TILED, True, {256}),
        slow(BertModel, {}, {"recompute_modules": "core_attn,mlp"}, False, {192, 256}),
        slow(TransformerModel, {"norm_type": "prenorm"}, TILED, False, {64, 256}),
    ],
    ids=["tiled", "eager", "selective", "decoder"],
)
def test_lengths_share_a_bucket(
    monkeypatch, compiled_lengths, assert_same, kind, own, policy, is_eager, buckets
):
    monkeypatch.setattr(length_buckets, "_EXACT_LENGTHS", 0)

    def steps(policy):
        keras.utils.set_random_seed(1)
        model = kind(PARAMS | own | policy)

        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(losses(model, ids))
            return loss, tape.gradient(loss, model.trainable_weights)

        if not is_eager:
            step = tf.function(step, input_signature=[tf.TensorSpec([None, None], tf.int32)])
        return [step(tf.constant(IDS[:, :length])) for length in (181, 200, 256)]

    assert_same(steps(policy), steps({}))
    assert compiled_lengths == buckets


def test_the_vocabulary_loss_of_any_number_of_rows(assert_same):
    table = tf.random.normal([20, 4])

    def gradients(loss, hidden):
        with tf.GradientTape() as tape:
            tape.watch([hidden, table])
            losses = loss(hidden, tf.range(tf.shape(hidden)[0]) % 20)
        return losses, tape.gradient(losses, [hidden, table])

    def plain(hidden, labels):
        logits = tf.matmul(hidden, table, transpose_b=True)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)

    ours = tf.function(
        lambda x: gradients(lambda x, labels: vocabulary_loss(x, table, labels), x),
        input_signature=[tf.TensorSpec([None, 4])],
    )
    for rows in (33, 37):
        hidden = tf.random.normal([rows, 4])
        assert_same(ours(hidden), gradients(plain, hidden))


def test_auto_clustering_is_kept_from_each_compiled_call():
    model = BertModel(PARAMS | TILED)

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            loss = losses(model, ids)
        return tape.gradient(loss, model.trainable_weights)

    nodes = [op.node_def for op in step.get_concrete_function(IDS).graph.get_operations()]
    calls = [node.attr for node in nodes if node.attr["_XlaMustCompile"].b]
    assert len(calls) == 4 and all("_XlaCompile" in a and not a["_XlaCompile"].b for a in calls)
