"""Every policy trains the plain model, encoder and decoder alike."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bigbird_ckpt import RecomputePolicy, TransformerModel
from bigbird_ckpt.core.encoder import EncoderStack

PARAMS = {
    "vocab_size": 30,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 5,
    "num_decoder_layers": 3,
    "max_encoder_length": 24,
    "max_decoder_length": 10,
    "max_position_embeddings": 24,
    "initializer_range": 0.3,
    "activation_dropout_prob": 0.2,
    "skip_padding": True,
}
RNG = np.random.default_rng(0)
IDS, TARGETS = RNG.integers(3, 30, (2, 2, 24)), RNG.integers(3, 30, (2, 2, 10))
IDS[:, 1, 9:], TARGETS[:, 0, 4:] = 0, 0
KINDS = st.sampled_from(["tiled", "full"])
GROUPS = st.sampled_from([(), (2,), (3,), (4, 2)])
POLICIES = st.one_of(
    st.builds(
        RecomputePolicy,
        KINDS,
        method=st.sampled_from(["uniform", "block"]),
        num_layers=st.integers(1, 5),
        nested_groups=GROUPS,
    ),
    st.builds(
        RecomputePolicy,
        st.lists(st.sampled_from(["tiled", "full", "selective", None]), min_size=8, max_size=8),
        nested_groups=GROUPS,
    ),
)


def accumulate(options, compiled=lambda f: f):
    """Returns the losses of two batches, and the sum of their gradients."""
    keras.utils.set_random_seed(1)
    model = TransformerModel(PARAMS | options)

    @compiled
    def step(ids, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model.token_losses(ids, targets, 0.1, training=True))
        return loss, [tf.convert_to_tensor(g) for g in tape.gradient(loss, model.weights)]

    losses, grads = zip(*map(step, tf.constant(IDS), tf.constant(TARGETS)), strict=True)
    return losses, [a + b for a, b in zip(*grads, strict=True)]


@pytest.fixture(scope="module")
def plain():
    return accumulate({})


@pytest.mark.slow
@settings(max_examples=4)
@given(policy=POLICIES)
@example(policy=RecomputePolicy("full", method="uniform", num_layers=2))
@example(policy=RecomputePolicy(modules="core_attn,mlp,layernorm"))
def test_any_policy_gives_the_plain_loss_and_gradients(plain, assert_same, policy):
    assert_same(accumulate(policy.to_params()), plain)


def test_dropout_inside_the_feed_forward_applies():
    keras.utils.set_random_seed(1)
    others = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = TransformerModel(PARAMS | others)
    losses = [model.token_losses(IDS[0], TARGETS[0], training=x) for x in (False, False, True)]
    assert np.array_equal(losses[0], losses[1]) and not np.allclose(losses[0], losses[2], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["jit"])
def test_a_mix_in_groups_in_a_graph(compiled, assert_same):
    options = {"num_hidden_layers": 3, "num_decoder_layers": 2, "norm_type": "prenorm"}
    options |= {"couple_encoder_decoder": True}
    policy = RecomputePolicy("tiled,selective,full,tiled,full", 7, nested_groups=[2])
    assert_same(accumulate(options | policy.to_params(), compiled), accumulate(options))


@pytest.mark.parametrize("attention", ["block_sparse", "simulated_sparse"])
def test_selective_sparse_attention(attention, assert_same):
    params = PARAMS | {"attention_type": attention, "num_hidden_layers": 1, "block_size": 8}
    x = tf.constant(np.random.default_rng(0).normal(size=(2, 600, 8)), tf.float32)

    def step(**options):
        keras.utils.set_random_seed(0)
        stack = EncoderStack(params | {"max_encoder_length": 600} | options)
        with tf.GradientTape() as tape:
            y = stack(x, np.arange(600) < np.array([[600], [70]]), training=True)
            loss = tf.reduce_mean(tf.sin(y))
        return y, tape.gradient(loss, stack.weights)

    assert_same(step(recompute_activations=True), step())


def test_weights_and_files_do_not_depend_on_the_policy(tmp_path):
    def functional(**options):
        ids = keras.Input([24], dtype="int32")
        return keras.Model(ids, TransformerModel(PARAMS | options)(ids, ids[:, :10])[1])

    first = functional(recompute_granularity="full", recompute_nested_groups="2")
    second = functional(recompute_activations=True)
    first.save_weights(tmp_path / "first.weights.h5")
    second.load_weights(tmp_path / "first.weights.h5")
    for a, b in zip(first.weights, second.weights, strict=True):
        assert a.path == b.path
        np.testing.assert_array_equal(a, b)


def test_a_new_policy_reaches_both_stacks_and_the_config():
    model = TransformerModel(PARAMS | {"recompute-activations": True})
    assert model.decoder.policy.granularities == {"selective"}
    model.policy = RecomputePolicy("tiled*5,full*3")
    assert (model.encoder.policy.granularities, model.decoder.policy.granularities) == (
        {"tiled"},
        {"full"},
    )
    assert TransformerModel.from_config(model.get_config()).policy == model.policy
    with pytest.raises(ValueError, match="names 2 layers, but there are 5 \\+ 3"):
        model.policy = RecomputePolicy("tiled,full")
