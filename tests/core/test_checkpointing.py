"""Checkpointing never changes what the BigBird encoder computes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt import RecomputingDropout
from bigbird_ckpt.core.encoder import EncoderStack, PostnormEncoderLayer
from bigbird_ckpt.core.modeling import BertModel
from bigbird_ckpt.functional import attention_math, attention_passes

PARAMS = {
    "vocab_size": 50,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "max_encoder_length": 576,
    "max_position_embeddings": 576,
    "block_size": 16,
    "initializer_range": 0.3,
}
FLAG = {"use_gradient_checkpointing": True}
FULL = {"recompute_granularity": "full"}
IDS = np.random.default_rng(0).integers(1, 50, (2, 576)).astype("int32")
IDS[1, 200:] = 0


def two_steps(make, inputs, compiled=lambda f: f):
    """Returns the first weights, then the outputs and gradients of two steps."""
    keras.utils.set_random_seed(4)
    model = make()

    @compiled
    def step(*inputs):
        with tf.GradientTape() as tape:
            outputs = tf.nest.flatten(model(*inputs, training=True))
            loss = sum(tf.reduce_mean(tf.sin(3 * tf.cast(y, "float32"))) for y in outputs)
        return outputs, tape.gradient(loss, model.trainable_weights)

    return [w.numpy() for w in model.weights], step(*inputs), step(*inputs)


@pytest.fixture(scope="module")
def plain():
    return two_steps(lambda: BertModel(PARAMS), [IDS])


@pytest.mark.promise
@pytest.mark.parametrize("options", [FLAG, FULL], ids=["flag", "full"])
def test_same_weights_masks_and_gradients(options, compiled, plain, assert_same):
    assert_same(two_steps(lambda: BertModel(PARAMS | options), [IDS], compiled), plain)
    assert not np.allclose(plain[1][0][0], plain[2][0][0])  # dropout is on


@pytest.mark.slow
def test_same_under_auto_clustering(passes_alone):
    chosen = "test_same_weights_masks_and_gradients and function"
    assert passes_alone(__file__, "-k", chosen, auto_clustered=True) == 2


@pytest.mark.slow
@settings(max_examples=4)
@given(
    attention=st.sampled_from(["block_sparse", "original_full", "simulated_sparse"]),
    norm=st.sampled_from(["prenorm", "postnorm"]),
    length=st.integers(1, 100),
    batch=st.integers(1, 3),
    tile=st.integers(1, 70),
    skip=st.booleans(),
)
def test_any_tile_size_gives_the_plain_result(
    assert_same, attention, norm, length, batch, tile, skip
):
    test_odd_tile_sizes(assert_same, attention, norm, length, batch, tile, skip)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attention", "norm", "length", "batch", "tile", "skip"),
    [
        ("original_full", "prenorm", 37, 3, 10, False),
        ("simulated_sparse", "postnorm", 100, 2, 24, True),
        ("block_sparse", "prenorm", 100, 2, 17, True),
    ],
)
def test_odd_tile_sizes(assert_same, attention, norm, length, batch, tile, skip):
    params = PARAMS | {"attention_type": attention, "norm_type": norm, "skip_padding": skip}
    params |= {"max_encoder_length": 100, "block_size": 8, "num_hidden_layers": 1}
    rng = np.random.default_rng(length)
    x = rng.normal(size=(batch, length, 8)).astype("float32")
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    tiled, whole = (
        two_steps(lambda own=own: EncoderStack(params | own), [x, mask])
        for own in ({"recompute_tile_size": tile}, {})
    )
    # Scores near -10000 are rounded, and under full attention a padded query has only those.
    assert_same(tiled, whole, 1e-5 if skip or attention == "block_sparse" or mask.all() else 5e-3)


@pytest.mark.parametrize("length", [576, 100, 20])
def test_plain_attention_in_pieces_equals_the_whole(monkeypatch, assert_same, length):
    def run():
        return two_steps(lambda: BertModel(PARAMS | {"num_hidden_layers": 1}), [IDS[:, :length]])

    whole, attend, starts = run(), attention_passes.attend, set()

    def noting(spec, tile, *tensors):
        starts.add(tile.start)
        return attend(spec, tile, *tensors)

    monkeypatch.setattr(attention_passes, "_PIECE_BYTES", 1)
    monkeypatch.setattr(attention_passes, "attend", noting)
    assert_same(run(), whole)
    assert len(starts) > 1


def test_the_layout_for_accelerators_gives_the_plain_result(monkeypatch, assert_same):
    monkeypatch.setattr(attention_math, "has_accelerator", lambda: True)
    params = PARAMS | {"num_hidden_layers": 1, "layer_norm_epsilon": 3e-9}  # a program of its own
    tiled, whole = (two_steps(lambda o=o: BertModel(params | o), [IDS]) for o in (FLAG, {}))
    assert_same(tiled, whole)


def test_float16_holds_an_average_over_many_keys():
    queries, keys = tf.zeros([1, 2, 1, 4], tf.float16), tf.ones([1, 64, 1, 16, 4], tf.float16)
    mask = tf.ones([1, 64, 16], tf.int32)
    shares = attention_math.global_share(queries, keys, 1000 * keys, mask, columns=False)
    np.testing.assert_allclose(attention_math.join_shares(shares), 1000, rtol=1e-3)


def test_tiles_apply_any_attention_mask(assert_same):
    x = np.random.default_rng(0).normal(size=(2, 21, 8)).astype("float32")
    causal = np.tril(np.ones((1, 1, 21, 21), "float32"))

    def make(tile_size):
        return PostnormEncoderLayer(
            "original_full", 8, 16, num_attention_heads=2, tile_size=tile_size
        )

    assert_same(two_steps(lambda: make(8), [x, causal]), two_steps(lambda: make(None), [x, causal]))


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_is_as_close_to_float32_as_the_plain_model(policy, plain):
    def error(options):
        grads = two_steps(lambda: BertModel(PARAMS | options), [IDS], tf.function)[1][1]
        pairs = zip(
            map(tf.convert_to_tensor, grads), map(tf.convert_to_tensor, plain[1][1]), strict=True
        )
        return tf.linalg.global_norm([a - b for a, b in pairs]) / tf.linalg.global_norm(plain[1][1])

    keras.mixed_precision.set_global_policy(policy)
    allowed = 1.5 * error({})
    assert 0 < allowed < 0.3
    assert error(FLAG) < allowed and error(FULL) < allowed


@pytest.mark.slow
def test_gradients_against_finite_differences():
    model = BertModel(PARAMS | FLAG, dtype="float64")
    seeds = [
        layer.seed_generator.state
        for layer in model._flatten_layers()
        if isinstance(layer, RecomputingDropout)
    ]
    start = [seed.numpy() for seed in seeds]

    def loss():
        for seed, value in zip(seeds, start, strict=True):
            seed.assign(value)
        return sum(tf.reduce_mean(tf.sin(3 * y)) for y in model(IDS, training=True))

    with tf.GradientTape() as tape:
        value = loss()
    rng = np.random.default_rng(0)
    for weight, grad in zip(model.weights, tape.gradient(value, model.weights), strict=True):
        direction, ends = rng.normal(size=weight.shape), []
        for move in (1e-6, -2e-6, 1e-6):
            weight.assign_add(move * direction)
            ends.append(float(loss()))
        slope = np.sum(tf.convert_to_tensor(grad) * direction)
        assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-5, abs=1e-8), weight.path


def test_new_data_needs_no_new_compilation():
    layer = PostnormEncoderLayer(
        "block_sparse", 8, 16, num_attention_heads=2, block_size=8, tile_size=16
    )

    @tf.function(jit_compile=True)
    def step(x, mask):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x, to_mask=mask, from_mask=mask, training=True) * x)
        return tape.gradient(loss, layer.weights)

    program = step.experimental_get_compiler_ir(tf.ones([1, 64, 8]), tf.ones([1, 64], tf.bool))
    # What XLA needs as a constant is no parameter, and each new value would compile again.
    signature = program("hlo").splitlines()[0]
    assert "f32[1,64,8]" in signature and "pred[1,64]" in signature


@pytest.mark.slow
def test_fit_on_two_replicas(strategy, assert_same):
    def fit(own):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            ids = keras.Input([576], dtype="int32")
            model = keras.Model(ids, BertModel(PARAMS | own | {"num_hidden_layers": 1})(ids)[1])
            model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(IDS, np.ones((2, 8)), epochs=2, shuffle=False, verbose=0)
        return model.get_weights()

    assert_same(fit(FULL), fit({}))
