"""The decoder, its cache and the searches."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt import TransformerModel
from bigbird_ckpt.core import decoder
from bigbird_ckpt.functional import beam_search
from bigbird_ckpt.models.bigbird.attention import MultiHeadedAttentionLayer
from bigbird_ckpt.recompute.replay.context import recomputation_switch
from bigbird_ckpt.recompute.runtime.memory import step_memory

PARAMS = {
    "vocab_size": 20,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_encoder_length": 12,
    "max_decoder_length": 5,
    "max_position_embeddings": 12,
    "initializer_range": 0.5,
    "beam_size": 2,
}
RNG = np.random.default_rng(0)
IDS, TARGETS = RNG.integers(3, 20, (3, 12)), RNG.integers(3, 20, (3, 5))
IDS[1, 7:] = 0
X, SOURCE = (RNG.normal(size=(3, length, 8)).astype("float32") for length in (5, 12))


@pytest.mark.parametrize("norm", ["prenorm", "postnorm"])
def test_cached_steps_give_the_whole_result_and_never_recompute(norm, assert_same):
    stack = decoder.DecoderStack(PARAMS | {"norm_type": norm, "recompute_granularity": "full"})
    causal = decoder.create_self_attention_mask(5)
    cache = {"layer_0": dict.fromkeys("kv", tf.zeros([3, 2, 5, 4]))}
    with tf.GradientTape(), recomputation_switch(True) as switch:
        steps = [
            stack(X[:, i : i + 1], causal[:, :, i : i + 1], SOURCE, IDS > 0, cache, i)
            for i in range(5)
        ]
    assert switch.asked == 0 and set(cache["layer_0"]) == {"k", "v"}
    assert np.all(cache["layer_0"]["k"].numpy() != 0)
    assert_same(tf.concat(steps, 1), stack(X, causal, SOURCE, IDS > 0))


def test_the_attention_layer_fills_a_cache(assert_same):
    layer = MultiHeadedAttentionLayer("original_full", 2, 4)
    causal, cache = (
        decoder.create_self_attention_mask(5),
        dict.fromkeys("kv", tf.zeros([3, 2, 5, 4])),
    )
    steps = [
        layer(X[:, [i]], X[:, [i]], [causal[:, :, i : i + 1]], cache=cache, decode_i=i)
        for i in range(5)
    ]
    assert_same(tf.concat(steps, 1), layer(X, X, [causal]))
    with pytest.raises(ValueError, match="both cache and decode_i"):
        layer(X, X, cache=cache)


def test_recomputed_layer_classes_pass_gradients_to_the_encoder(assert_same):
    def gradients(layer_class, **options):
        keras.utils.set_random_seed(0)
        layer = layer_class(8, 16, "relu", 0.2, 0.2, 0.5, 2, **options)
        inputs = [tf.constant(X), tf.constant(SOURCE)]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            masks = decoder.create_self_attention_mask(5), (IDS > 0)[:, None, None] * 1.0
            loss = tf.reduce_sum(tf.sin(layer(*inputs, *masks, training=True)))
        return tape.gradient(loss, [*inputs, *layer.weights])

    plain = gradients(decoder.PostnormDecoderLayer)
    assert np.abs(plain[1][0]).min() > 0 and not np.any(plain[1][1, 7:])
    assert_same(gradients(decoder.add_gradient_recomputation(decoder.PostnormDecoderLayer)), plain)
    assert_same(gradients(decoder.PostnormDecoderLayer, tile_size=2), plain)


def test_a_coupled_model_fits_and_is_saved_coupled(tmp_path, assert_same):
    inputs = [keras.Input([n], dtype="int32") for n in (12, 5)]
    params = PARAMS | {"couple_encoder_decoder": True, "recompute_granularity": "full"}
    model = keras.Model(inputs, TransformerModel(params)(*inputs)[0][1])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    before = model.get_weights()
    model.fit([IDS, TARGETS], TARGETS, verbose=0)
    assert all(
        np.any(a != b)
        for a, b, w in zip(before, model.get_weights(), model.weights, strict=True)
        if "key/bias" not in w.path
    )
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert_same(loaded.get_weights(), model.get_weights())
    inner = loaded.layers[2]
    assert (
        inner.decoder.decoder_layers[0].expand_layer is inner.encoder.encoder_layers[0].expand_layer
    )
    assert len({w.path for w in inner.weights}) == len(inner.weights)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_rows_are_generated_alike_in_any_batch(policy):
    model = TransformerModel(PARAMS, dtype=policy)
    generate = tf.function(model.generate, input_signature=[tf.TensorSpec([None, 12], tf.int32)])
    together = generate(IDS.astype("int32")).numpy()
    assert together.shape == (3, 5)
    np.testing.assert_array_equal(generate(IDS[1:2].astype("int32")), together[1:2])


def table_search(table, beams, alpha, length):
    """Searches a model whose logits depend on the position and the last id. Counts the steps."""
    steps = []

    def step(ids, parents, position, state):
        steps.append(int(position))
        return tf.gather(table[position], ids), state

    start = (step, (), tf.constant([2]), length)
    found = (
        beam_search.beam_search(*start, beams, alpha)
        if beams > 1
        else beam_search.greedy_search(*start)
    )
    return found.numpy()[0].tolist(), len(steps)


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), alpha=st.sampled_from([-1.0, 0.0, 0.8, 3.0]))
def test_a_wide_beam_finds_the_best_of_all_sequences(seed, alpha):
    table = tf.nn.log_softmax(np.random.default_rng(seed).normal(size=(3, 3, 3)).astype("float32"))

    def score(ids):
        total = sum(table[i, a, b] for i, (a, b) in enumerate(itertools.pairwise([2, *ids])))
        return float(total) / ((5 + len(ids)) / 6) ** alpha

    best = max(
        ([*head, 1] for n in range(3) for head in itertools.product([0, 2], repeat=n)), key=score
    )
    assert table_search(table, 6, alpha, 3)[0] == (best + [0, 0])[:3]


@pytest.mark.parametrize("beams", [1, 3])
def test_a_search_stops_once_it_is_settled(beams):
    table = np.zeros((50, 4, 4), "float32")
    table[0, :, 3] = table[1, :, 1] = 20
    assert table_search(tf.constant(table), beams, 0.8, 50) == ([3, 1] + [0] * 48, 2)


@pytest.mark.slow
def test_look_ups_cost_no_table_of_gradients_each():
    model = TransformerModel(PARAMS | {"vocab_size": 2**19, "hidden_size": 32})

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model.token_losses(IDS, TARGETS, training=True))
        return tape.gradient(loss, model.trainable_weights)

    # These fill the gaps that the initializer left, which the allocator would count whole.
    _plugs = [tf.raw_ops.Empty(shape=[2**19, 32], dtype=tf.float32) for _ in range(4)]
    assert step_memory(step) < 1.5 * 2**19 * 32 * 4  # the scatter itself copies the table once


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"beam_size": 0}, (), "beam_size must be"),
        ({"max_decoder_length": 13}, (), "more than max_position_embeddings"),
        ({"num_decoder_layers": 0}, (), "num_decoder_layers must be"),
        ({}, (IDS,), "Training needs target_ids"),
        ({}, (IDS, IDS), "raise max_decoder_length"),
        ({}, (IDS, TARGETS[:2]), "target_ids has 2 rows"),
    ],
)
def test_bad_input_is_explained(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        TransformerModel(PARAMS | options)(*arguments, training=True)
