"""Under `transformers`' rules, a document's answer depends neither on its batch nor on padding."""

import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import BertModel, RecomputePolicy
from bigbird_ckpt.core.attention import MultiHeadedAttentionLayer
from bigbird_ckpt.functional import random_plans

PARAMS = {
    "attention_rules": "huggingface",
    "vocab_size": 50,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "block_size": 4,
    "num_rand_blocks": 2,
    "max_encoder_length": 64,
    "hidden_dropout_prob": 0.0,
    "initializer_range": 0.5,
    "skip_padding": True,
}
# There are 7 slots, and attention is full up to 9 blocks: these have 1, 7, 8, 9, 10, 13 and 16.
LENGTHS = (3, 28, 29, 36, 37, 50, 64)


def documents(lengths, width):
    ids = np.random.default_rng(0).integers(1, 50, (len(lengths), width), np.int32)
    return ids * (np.arange(width) < np.array(lengths)[:, None])


def like(model, **changes):
    other = BertModel(PARAMS | changes)
    for ours, theirs in zip(other.weights, model.weights, strict=True):
        ours.assign(theirs)
    return other


def step(model, ids, training):
    with tf.GradientTape() as tape:
        hidden = model(ids, training=training)[0]
        loss = tf.reduce_sum(tf.sin(hidden))
    weights = [w for w in model.trainable_weights if "pooler" not in w.path]
    return hidden, [tf.convert_to_tensor(g) for g in tape.gradient(loss, weights)]


def pattern_for_the_inputs_length(layer, key_mask, heads, training):
    """One table for the whole input, which is what `transformers` makes for a single document."""
    blocks, seed = -(-key_mask.shape[1] // 4), layer.get_config()["seed"]
    if blocks <= random_plans.most_full_blocks(2):
        return {}
    drawn = random_plans.random_blocks(blocks * 4, 4, 2, 2, seed) if training else None
    chosen = np.zeros((2, blocks - 2, 2), np.int32) if drawn is None else drawn
    return {"table": tf.constant(random_plans.key_blocks(chosen)[None])}


@pytest.fixture(scope="module")
def alone():
    """A model, and what each document gives alone and unpadded in inference and in training."""
    model, results = BertModel(PARAMS), {}
    for training in (False, True):
        rows = zip(documents(LENGTHS, 64), LENGTHS, strict=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(MultiHeadedAttentionLayer, "_pattern", pattern_for_the_inputs_length)
            each = [step(model, ids[None, :n], training) for ids, n in rows]
        hidden, grads = zip(*each, strict=True)
        padded = [np.pad(x[0], [(0, 64 - x.shape[1]), (0, 0)]) for x in hidden]
        results[training] = np.stack(padded), [sum(parts) for parts in zip(*grads, strict=True)]
    return model, results


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", ["block_sparse", "simulated_sparse"])
def test_a_padded_batch_gives_what_each_document_gives_alone(alone, kind, training, assert_same):
    model, results = alone
    ours = step(like(model, attention_type=kind), documents(LENGTHS, 64), training)
    assert_same(ours, results[training], 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "jit_compile"),
    [
        (RecomputePolicy("tiled", 16), False),
        (RecomputePolicy("selective"), False),
        (RecomputePolicy("full"), True),
    ],
    ids=["tiled", "selective", "full"],
)
def test_policies_and_unknown_lengths_keep_the_pattern(alone, policy, jit_compile, assert_same):
    model = like(alone[0])
    model.policy = policy
    traced = tf.function(
        lambda ids: step(model, ids, True),
        input_signature=[tf.TensorSpec([None, None], tf.int32)],
        jit_compile=jit_compile,
    )
    assert_same(traced(documents(LENGTHS, 64)), alone[1][True], 2e-4)


def test_less_padding_changes_nothing(alone, assert_same):
    model, ids = like(alone[0]), documents(LENGTHS, 64)
    signature = [tf.TensorSpec([None, None], tf.int32)]
    traced = tf.function(lambda ids: model(ids)[0], input_signature=signature)
    for count, width in ((1, 3), (3, 30), (5, 41)):
        for run in (traced, traced.python_function):
            assert_same(run(ids[:count, :width]), alone[1][False][0][:count, :width], 2e-4)


@pytest.mark.slow
@pytest.mark.interop
@pytest.mark.parametrize("training", [False, True])
def test_each_document_gets_what_transformers_gives_it(tmp_path, training, assert_same):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    from bigbird_ckpt import save_pretrained

    sizes = {"block_size": 64, "max_encoder_length": 2112, "max_position_embeddings": 2176}
    model = BertModel(PARAMS | sizes | {"num_hidden_layers": 2, "num_rand_blocks": 3})
    save_pretrained(model, tmp_path)
    lengths = (152, 600, 704, 705, 1000, 1500, 2048, 2112)
    ids = documents(lengths, 2112)
    for row, ours, length in zip(ids, model(ids, training=training)[0], lengths, strict=True):
        theirs = transformers.AutoModel.from_pretrained(tmp_path, attention_probs_dropout_prob=0.0)
        hidden = theirs.train(training)(torch.tensor(row[None, :length])).last_hidden_state
        assert_same(ours[:length], hidden[0].detach().numpy(), 1e-4)
