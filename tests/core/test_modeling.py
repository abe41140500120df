import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import bigbird_ckpt
from bigbird_ckpt.core import utils
from bigbird_ckpt.core.modeling import BertModel, TransformerModel
from bigbird_ckpt.models.bigbird.attention import MultiHeadedAttentionLayer

PARAMS = utils.get_default_config() | {
    "vocab_size": 50,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_encoder_length": 600,
    "max_position_embeddings": 600,
    "initializer_range": 0.3,
}
RNG = np.random.default_rng(0)
IDS = RNG.integers(1, 50, (2, 600)).astype("int32")
X = RNG.normal(size=(2, 128, 8)).astype("float32")


def test_default_config_is_usable_as_returned():
    sequence, pooled = BertModel(utils.get_default_config())(IDS[:1, :20])
    assert (sequence.shape, pooled.shape) == ((1, 20, 768), (1, 768))


@pytest.mark.filterwarnings("ignore:.*too few blocks")
@settings(max_examples=20)
@given(
    length=st.integers(513, 1100) | st.sampled_from([1, 512, 1024]),
    block=st.integers(8, 600),
    random_blocks=st.integers(0, 5),
    used=st.integers(1, 1100),
)
def test_a_short_input_equals_the_padded_one(length, block, random_blocks, used):
    sizes = {"max_encoder_length": length, "max_position_embeddings": length}
    model = BertModel(PARAMS | sizes | {"block_size": block, "num_rand_blocks": random_blocks})
    short = np.resize(IDS, (1, min(used, length)))
    whole, pooled = model(np.pad(short, [(0, 0), (0, length - short.shape[1])]))
    sequence, short_pooled = model(short)
    assert sequence.shape[1] == (used if used < length else model.params["max_encoder_length"])
    np.testing.assert_allclose(
        sequence[:, :used], whole[:, : sequence.shape[1]][:, :used], atol=1e-4
    )
    np.testing.assert_allclose(short_pooled, pooled, atol=1e-4)


def test_too_few_blocks_fall_back_with_a_warning():
    with pytest.warns(UserWarning, match="640 tokens in blocks of 64.*smaller block_size"):
        model = BertModel(PARAMS | {"block_size": 64})
    assert model.encoder.encoder_layers[0].attn_layer.attention_type == "original_full"


@pytest.mark.slow
@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("jit", [False, True])
def test_unknown_batch_size_and_length(flag, jit, assert_same):
    model = BertModel(PARAMS | {"use_gradient_checkpointing": flag})

    def step(ids):
        with tf.GradientTape() as tape:
            sequence, pooled = model(ids)
        return sequence, tape.gradient(pooled, model.weights)

    traced = tf.function(step, [tf.TensorSpec([None, None], tf.int32)], jit_compile=jit)
    for ids in (IDS[:1, :70], IDS)[jit:]:
        with bigbird_ckpt.recompute.replay.context.recomputation_switch(False):
            expected = step(ids)
        assert_same(traced(ids), expected, 1e-4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_encoder_length"):
        traced(np.ones((1, 700), "int32"))


def test_skipping_padding_changes_only_padded_positions():
    ids = np.where(np.arange(600) < 90, IDS, 0)
    outputs = []
    for skip in (False, True):
        keras.utils.set_random_seed(0)
        outputs.append(BertModel(PARAMS | {"skip_padding": skip})(ids)[0].numpy())
    np.testing.assert_array_equal(outputs[0][:, :90], outputs[1][:, :90])
    assert outputs[0][:, 90:].all() and not outputs[1][:, 90:].any()


def test_sparse_attention_layer_equals_its_simulation():
    real = np.arange(128) < np.array([[128], [50]])
    masks = [None, None, real[:, None, :, None], real[:, None, None, :], None, None]
    results = []
    for kind in ("block_sparse", "simulated_sparse"):
        keras.utils.set_random_seed(0)
        layer = MultiHeadedAttentionLayer(
            kind, 2, 4, 3, 128, 128, 8, 8, initializer_range=0.5, seed=0
        )
        results.append(layer(X, X, masks).numpy())
    assert results[0].shape == (2, 128, 2, 4) and not results[0][~real].any()
    np.testing.assert_allclose(results[0][real], results[1][real], atol=1e-5)


def test_weight_files_do_not_depend_on_the_policy(tmp_path, assert_same):
    class Pooled(keras.Model):
        def __init__(self, **options):
            super().__init__()
            self.bert = BertModel(PARAMS | options)

        def call(self, ids):
            return self.bert(ids)[1]

    saved, other = Pooled(recompute_granularity="full"), Pooled()
    saved(IDS), other(IDS)
    saved.save_weights(tmp_path / "model.weights.h5")
    other.load_weights(tmp_path / "model.weights.h5")
    assert_same(other(IDS), saved(IDS))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"hidden_size": 9}, "multiple of num_attention_heads"),
        ({"block_size": 0}, "block_size must be a whole number"),
        ({"hidden_dropout_prob": 1}, "hidden_dropout_prob must be"),
        ({"norm_type": "both"}, "postnorm, prenorm"),
        ({"hidden_act": "swish"}, "Unknown activation 'swish'"),
        ({"max_encoder_length": 601}, "Raise max_position_embeddings to 601"),
        ({"recompute_granularity": "half"}, "full, selective, tiled"),
        ({"recompute_granularity": "full", "recompute_tile_size": 8}, "has no effect"),
        ({"recompute_tile_size": 0}, "recompute_tile_size must be"),
    ],
)
def test_bad_params_are_explained(change, message):
    with pytest.raises(ValueError, match=message):
        BertModel(PARAMS | change)


def test_bad_inputs_are_explained():
    model = BertModel(PARAMS)
    with pytest.raises(ValueError, match="700 tokens.*raise max_encoder_length"):
        model(np.ones((1, 700), "int32"))
    with pytest.raises(ValueError, match=r"shape \(batch, length\)"):
        model(IDS[0])
    with pytest.raises(tf.errors.InvalidArgumentError, match="vocab_size is 50"):
        model(IDS + 50)
    assert np.isnan(tf.function(model, jit_compile=True)(IDS + 50)[1]).all()


@pytest.mark.parametrize("model_class", [BertModel, TransformerModel])
def test_a_mistyped_key_is_reported_and_other_keys_pass(model_class):
    small = {"vocab_size": 9, "hidden_size": 12, "intermediate_size": 4, "num_hidden_layers": 1}
    with pytest.warns(UserWarning) as caught:
        model_class(small | {"use_gradient_checkpoint": True, "batch_size": 2, "my_note": ""})
    assert [str(warning.message) for warning in caught] == [
        "There is no setting 'use_gradient_checkpoint'; did you mean 'use_gradient_checkpointing'?"
    ]
