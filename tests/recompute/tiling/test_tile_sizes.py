"""Default tiles fill the device, span heads and examples, and waste little under a window."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import bigbird_ckpt as bb
from bigbird_ckpt.functional import layer_math
from bigbird_ckpt.recompute.tiling import program_cache, tile_sizes

from .masked_layers import MASKS, WIDTH, Attention


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    program_cache._PROGRAMS.clear()
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    yield tile_sizes.device()
    program_cache._PROGRAMS.clear()


@given(row_bytes=st.integers(4, 2**22))
def test_a_tile_of_rows_fills_the_device_and_stays_below_its_limit(device, row_bytes):
    rows = tile_sizes.tile_rows(row_bytes)
    assert rows * row_bytes > device.filling_bytes / 2
    assert rows * row_bytes <= device.most_bytes or rows == device.fewest_rows


@given(heads=st.integers(1, 200), seen=st.none() | st.integers(1, 5000), slides=st.booleans())
def test_a_tile_of_scores_has_about_the_same_bytes_in_any_model(device, heads, seen, slides):
    tile = tile_sizes.score_tile(tf.float32, heads, None, seen, slides)
    assert 0.5 <= 4 * np.prod(tile) / device.score_bytes <= 1.6


WINDOWS = {
    "both sides": lambda q, k, _: abs(q - k) <= 64,
    "causal": lambda q, k, _: (q >= k) & (q - k < 130),
    "narrow": lambda q, k, _: (q >= k) & (q - k < 16),
    "band": lambda q, k, _: tf.linalg.band_part(tf.ones_like(q - k, tf.bool), 40, 7),
    "sinks": lambda q, k, _: (q >= k) & ((q - k < 100) | (k < 4)),
    "chunks": lambda q, k, _: (q // 200 == k // 200) & (q >= k),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow if i else ()) for i, n in enumerate(WINDOWS)]
)
def test_a_window_computes_at_most_five_scores_for_each_that_it_allows(
    device, computed_scores, monkeypatch, assert_same, name, length=1500
):
    monkeypatch.setitem(MASKS, name, WINDOWS[name])
    layer, places = Attention(name, "where", 0.0), tf.range(length)
    inputs = tf.random.normal([1, length, WIDTH]), tf.ones([1, length], tf.int32)
    expected = layer(inputs)
    assert_same(tf.function(bb.Tiled(layer))(inputs, training=True), expected)
    allowed = 2 * np.sum(WINDOWS[name](places[:, None], places[None], None))
    assert allowed <= computed_scores.count <= 5 * allowed
    (span,) = set(map(tuple, computed_scores.shapes))
    assert 2 in span  # A tile has both heads.


@pytest.mark.parametrize(
    "own, length",
    [
        ({"attention_type": "original_full"}, 16),
        pytest.param(
            {"attention_rules": "huggingface", "skip_padding": True}, 60, marks=pytest.mark.slow
        ),
        pytest.param({"norm_type": "prenorm"}, 64, marks=pytest.mark.slow),
        pytest.param({"attention_type": "simulated_sparse"}, 64, marks=pytest.mark.slow),
    ],
)
def test_bigbirds_tiles_span_short_examples(device, monkeypatch, assert_same, own, length):
    params = {"vocab_size": 50, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    params |= {"num_hidden_layers": 1, "max_encoder_length": 64, "initializer_range": 0.3}
    params |= {"block_size": 4, "num_rand_blocks": 1, "layer_norm_epsilon": 2e-9} | own
    ids = np.random.default_rng(0).integers(1, 50, (7, length), np.int32)
    ids[1, 9:], ids[6, 13:] = 0, 0
    shapes, apply = set(), layer_math.apply_to_tile

    def noted(spec, tile, rows, shared):
        shapes.add(tuple(rows["x"].shape[:2]))
        return apply(spec, tile, rows, shared)

    def step(options):
        keras.utils.set_random_seed(0)
        # In float32, the mask of -10,000 would round the scores of padding to three places.
        model = bb.BertModel(params | options, dtype="float64")
        with tf.GradientTape() as tape:
            outputs = model(ids, training=True)
            loss = sum(tf.reduce_mean(tf.sin(3 * y)) for y in outputs)
        return outputs, tape.gradient(loss, model.trainable_weights)

    plain = step({})
    monkeypatch.setattr(layer_math, "apply_to_tile", noted)
    assert_same(step({"recompute_tile_size": 3 * length}), plain, 1e-9)
    assert shapes == {(3, length)}  # so the last of three tiles is filled up
