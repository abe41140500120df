"""On an accelerator, masks that follow from positions give loops whose length XLA knows."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.tiling.mask_patterns import MaskPattern
from bigbird_ckpt.recompute.tiling.planned_attention import PlannedAttentionPasses

from .masked_layers import (
    DOCUMENTS,
    MASKS,
    PREFIX,
    RULES,
    WIDTH,
    Attention,
    Scored,
    X,
    added,
    hide,
)

OPEN = tf.TensorSpec([None, None, WIDTH]), tf.TensorSpec([None, None], tf.int32)
MORE_MASKS = {
    "padded causal": lambda q, k, d: (q >= k) & (d[:, None] > 0),
    "padded window": lambda q, k, d: (abs(q - k) < 3) & (d[:, None] > 0),
    "sinks": lambda q, k, _: (q >= k) & ((q - k < 3) | (k < 2)),
    "filled band": lambda q, k, _: tf.linalg.band_part(tf.fill(tf.shape(q - k), True), 3, 1),
    "earlier": lambda q, k, _: q > k + 5,
}


@pytest.fixture(autouse=True)
def _more_masks(gpu, monkeypatch):
    for name, mask in MORE_MASKS.items():
        monkeypatch.setitem(MASKS, name, mask)


@pytest.fixture
def was_enough(monkeypatch):
    """Tells whether the last forward pass needed only its planned tiles; None if it had no plan."""
    verdict, prove = tf.Variable(-1.0), PlannedAttentionPasses._is_enough

    def noted(*arguments):
        is_enough = prove(*arguments)
        with tf.control_dependencies(
            [verdict.assign(tf.cast(tf.reduce_all(is_enough), tf.float32))]
        ):
            return tf.identity(is_enough)

    monkeypatch.setattr(PlannedAttentionPasses, "_is_enough", noted)
    return lambda: None if verdict < 0 else bool(verdict)


def case(*values, is_quick=False):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(
    "mask, way, is_enough",
    [
        case("causal", "where", True),
        case("filled band", "added", True),
        case("band", "where", None),  # whose ones are a constant with a value for each pair
        case("counted", "zeroed", True),
        case("chunks", "zeroed", True),
        case("sinks", "where", True),
        case("padded causal", "where", True),
        case("padded window", "zeroed", True, is_quick=True),  # rows of padding need no key
        case("padded window", "where", False, is_quick=True),  # and here they need every key
        case("earlier", "zeroed", True),  # its first queries visit no tile
        case("earlier", "added", False),
        case("packed", "zeroed", None),
    ],
)
def test_the_planned_tiles_give_the_plain_result(
    uncompiled, was_enough, compare_tiled, mask, way, is_enough
):
    tolerance = 1e-3 if way == "added" else 2e-5
    compare_tiled(lambda: Attention(mask, way), [(X, DOCUMENTS)], tolerance=tolerance)
    assert was_enough() is is_enough


@pytest.mark.parametrize("rule", [case(name) for name in RULES])
def test_a_tile_is_left_out_only_if_its_weights_are_zero(uncompiled, compare_tiled, rule):
    (block,) = compare_tiled(lambda: Scored(RULES[rule][0]), [(X, PREFIX, X)])
    assert block.attentions == 1


@pytest.mark.parametrize("place", [case(0), case(2)])
def test_a_hidden_nan_spreads_as_in_the_plain_layer(uncompiled, place, assert_same):
    inputs = [X.astype("float64") for _ in range(3)]
    inputs[place][0, -1] = np.nan
    plain, inputs = Scored(lambda s, q, k, _: s + added(q >= k)), tuple(map(tf.constant, inputs))
    expected = plain(inputs)
    assert np.isnan(expected[0]).all()
    assert_same(tf.function(bb.Tiled(plain, 4))(inputs, training=True), expected)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["function", "jit"])
@pytest.mark.parametrize("way", ["zeroed", "where"])
def test_at_any_length(compare_tiled, mode, way):
    batches = [(X, DOCUMENTS), (X[:1, :3], DOCUMENTS[:1, :3])]
    compare_tiled(lambda: Attention("padded window", way), batches, mode, OPEN)


@pytest.mark.parametrize(
    "mask, signature, is_known",
    [
        case("padded window", None, True, is_quick=True),
        case("padded causal", OPEN, True),
        case("packed", None, False),
    ],
)
def test_xla_knows_the_length_of_every_loop(mask, signature, is_known):
    inputs, layer = (tf.constant(X), tf.constant(DOCUMENTS)), Attention(mask, "zeroed", 0.0)
    layer(inputs)
    tiled = bb.Tiled(layer, 4)

    @tf.function(jit_compile=True, input_signature=signature and [signature], autograph=False)
    def gradients(inputs):
        with tf.GradientTape() as tape:
            y = tf.square(tiled(inputs, training=True))
        return tape.gradient(y, layer.trainable_weights)

    program = gradients.experimental_get_compiler_ir(inputs)("optimized_hlo")
    loops = re.findall(r"^.* while\(.*$", program, re.MULTILINE)
    assert loops and all("known_trip_count" in loop for loop in loops) == is_known


@pytest.mark.slow
@pytest.mark.parametrize("policy, tolerance", [("mixed_bfloat16", 5e-2), ("mixed_float16", 1e-2)])
def test_keras_own_attention_in_half_precision(
    was_enough, uncompiled, compare_tiled, policy, tolerance
):
    keras.mixed_precision.set_global_policy(policy)
    batch = np.concatenate([X, X[::-1]], 1) / 2  # A shorter one's mask would be a constant.

    def make():
        x = keras.Input(batch.shape[1:])
        attention = keras.layers.MultiHeadAttention(3, 2, dropout=0.1)
        return keras.Model(x, attention(x, x, use_causal_mask=True))

    compare_tiled(make, [batch], tolerance=tolerance, select="multi_head")
    assert was_enough()


def near(q, k):
    return abs(q - k) <= 16


def looked_up(table, q, k):
    return tf.gather(table, tf.clip_by_value(q - k + 2, 0, 4))


WINDOWS = {
    "padded": lambda s, q, k, p: hide(near(q, k) & (p[:, None] > 0), s),
    "square": lambda s, q, k, _: hide(tf.square(q - k) <= 256, s),
    "remainder": lambda s, q, k, _: hide((k <= q + 16) & (k >= q - q % 16), s),
    "learned bias": lambda s, q, k, p: s + looked_up(p[0, :5], q, k) + added(near(q, k)),
    "logarithm": lambda s, q, k, _: (
        s - tf.math.log1p(tf.cast(abs(q - k), s.dtype)) + added(near(q, k))
    ),
    "table": lambda s, q, k, _: hide(looked_up([False, True, True, True, False], q, k), s),
    "sine of the scores": lambda s, q, k, _: hide(near(q, k), tf.sin(s)),
}


@pytest.mark.parametrize(
    "rule, is_planned",
    [
        case("padded", True, is_quick=True),  # whose last queries alone need every key
        case("square", True),
        case("remainder", True),
        case("learned bias", True),
        case("sine of the scores", True),
        case("logarithm", False),
        case("table", False),
    ],
)
def test_a_window_is_skipped_however_it_is_written(
    compare_tiled, computed_scores, was_enough, rule, is_planned
):
    length = 256
    x = np.random.default_rng(0).normal(size=(1, length, WIDTH))
    batch = x, (np.arange(length) < [[length - 24]]).astype("float64"), x
    compare_tiled(lambda: Scored(WINDOWS[rule]), [batch], tile_size=16)
    assert (was_enough() is not None) == is_planned
    computed_scores.count.assign(0)
    tf.function(bb.Tiled(Scored(WINDOWS[rule]), 16))(tuple(map(tf.constant, batch)), training=True)
    assert 0 < computed_scores.count < length**2 / 3


@pytest.mark.slow
def test_a_replica_may_get_an_empty_batch():
    layer = Scored(lambda s, q, k, _: hide(near(q, k), s))
    inputs = tf.ones([0, 600, WIDTH], tf.float64), tf.ones([0, 600], tf.float64)
    signature = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in inputs]
    layer.dense.build([None, WIDTH])
    tiled = bb.Tiled(layer)
    step = tf.function(lambda x, p: tiled((x, p, x), training=True), input_signature=signature)
    assert step(*inputs).shape == (0, 600, WIDTH)


@pytest.mark.slow
def test_the_sample_of_an_image_is_no_longer_than_that_of_a_text(monkeypatch):
    lengths = []

    def noted(pattern, size_of, ranges):
        lengths.extend(size_of(dimension.size) for dimension in ranges)
        raise ValueError("That is all we need to see.")

    class Captioned(keras.layers.Layer):
        def call(self, image, text):
            batch, height, width, _ = keras.ops.shape(image)
            pixels = tf.reshape(image, [batch, height * width, WIDTH])
            allowed = tf.range(height * width)[:, None] >= tf.range(tf.shape(text)[1])
            return tf.nn.softmax(hide(allowed, tf.einsum("bqd,bkd->bqk", pixels, text))) @ text

    monkeypatch.setattr(MaskPattern, "visible", noted)
    tiled, signature = bb.Tiled(Captioned(), 4), [tf.TensorSpec([None] * 3 + [WIDTH]), OPEN[0]]
    tf.function(lambda *x: tiled(*x, training=True)).get_concrete_function(*signature)
    assert lengths and max(lengths) <= 2**15
