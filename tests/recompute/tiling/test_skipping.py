"""Tiles of scores that a mask hides are skipped, with the same results."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.tiling import masked_attention, program_cache
from bigbird_ckpt.recompute.tiling.masked_attention import MaskedAttentionPasses

from .masked_layers import (
    DOCUMENTS,
    MASKS,
    PREFIX,
    RULES,
    WAYS,
    WIDTH,
    Attention,
    Scored,
    X,
    added,
    hide,
)


@pytest.fixture
def visited(monkeypatch):
    """Returns a function that gives the share of tiles that the last forward pass visited."""
    program_cache._PROGRAMS.clear()
    share, find = tf.Variable(-1.0), MaskedAttentionPasses._visited_tiles

    def noted(passes, whole, table):
        table, faults = find(passes, whole, table)
        with tf.control_dependencies([share.assign(tf.reduce_mean(tf.cast(table, tf.float32)))]):
            return tf.identity(table), faults

    monkeypatch.setattr(MaskedAttentionPasses, "_visited_tiles", noted)
    yield lambda: float(share)
    program_cache._PROGRAMS.clear()


@pytest.mark.parametrize(
    "mask, way, tiles",
    [
        ("causal", "where", 21),
        ("window", "added", 16),
        ("packed", "zeroed", (12 + 9) / 2),  # rows of padding need no key
        ("packed", "where", (12 + 30) / 2),  # and here they need every key
    ],
)
def test_hidden_tiles_are_skipped(uncompiled, visited, compare_tiled, mask, way, tiles):
    compare_tiled(
        lambda: Attention(mask, way), [(X, DOCUMENTS)], tolerance=1e-3 if way == "added" else 2e-5
    )
    assert visited() == pytest.approx(tiles / 36, abs=1.1 / 36)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["function", "jit"])
@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("mask, way", [("window", "zeroed"), ("packed", "where")])
def test_compiled_and_at_any_length(compare_tiled, mode, is_known, mask, way):
    signature = tf.TensorSpec([None, None, WIDTH]), tf.TensorSpec([None, None], tf.int32)
    batches = [(X, DOCUMENTS), *([] if is_known else [(X[:1, :3], DOCUMENTS[:1, :3])])]
    compare_tiled(lambda: Attention(mask, way), batches, mode, None if is_known else signature)


@pytest.mark.parametrize("policy, tolerance", [("mixed_bfloat16", 5e-2), ("float64", 1e-9)])
def test_other_precisions(uncompiled, compare_tiled, policy, tolerance):
    keras.mixed_precision.set_global_policy(policy)
    compare_tiled(lambda: Attention("causal", "zeroed"), [(X / 2, DOCUMENTS)], tolerance=tolerance)


def test_weights_that_are_not_used_linearly_visit_all_keys(
    uncompiled, visited, compare_tiled, monkeypatch
):
    monkeypatch.setitem(WAYS, "squared", lambda s, m: ops.square(WAYS["where"](s, m)) + 0.1)
    (block,) = compare_tiled(lambda: Attention("causal", "squared"), [(X, DOCUMENTS)])
    assert block.attentions == 1 and visited() == -1


def test_the_work_of_a_window_grows_linearly(uncompiled, visited):
    layer, tiles = bb.Tiled(Attention("window", "where", 0.0), 8), []
    for length in (64, 256):
        inputs = tf.ones([1, length, WIDTH]), tf.ones([1, length], tf.int32)
        tf.function(lambda x: layer(x, training=True))(inputs)
        tiles.append(round(visited() * (length / 8) ** 2))
    assert tiles == [3 * 8 - 2, 3 * 32 - 2]


@pytest.mark.parametrize("mask", MASKS)
def test_bounds_find_the_tiles_that_the_whole_mask_does(uncompiled, visited, monkeypatch, mask):
    shares = []
    for bounds_every_pair in (False, True):  # as it must where an op could raise an error
        program_cache._PROGRAMS.clear()
        monkeypatch.setattr(masked_attention, "can_fail", lambda _, a=bounds_every_pair: a)
        layer = bb.Tiled(Attention(mask, "zeroed", 0.0), 4)
        tf.function(lambda x, layer=layer: layer(x, training=True))(
            (tf.constant(X), tf.constant(DOCUMENTS))
        )
        shares.append(visited())
    assert 0 < shares[0] == shares[1] < 1


@pytest.mark.parametrize("rule", RULES)
def test_a_tile_is_skipped_only_if_its_weights_are_zero(uncompiled, visited, compare_tiled, rule):
    make, tiles = RULES[rule]
    (block,) = compare_tiled(lambda: Scored(make), [(X, PREFIX, X)])
    assert block.attentions == 1
    assert tiles is None or visited() == pytest.approx(tiles / 36)


@pytest.mark.parametrize(
    "rule",
    [
        pytest.param(name, marks=() if name == "a bias without a rule" else pytest.mark.slow)
        for name in RULES
    ],
)
def test_the_bounds_hold_under_xla_too(rule, assert_same):
    inputs = tuple(map(tf.constant, (X, PREFIX, X)))
    plain = Scored(RULES[rule][0])
    expected = plain(inputs)
    assert_same(tf.function(bb.Tiled(plain, 4))(inputs, training=True), expected)


def outputs(rule, inputs):
    plain = Scored(rule)
    plain(inputs)
    return [tf.function(f)(inputs, training=True) for f in (bb.Tiled(plain, 32), plain)]


@pytest.mark.parametrize("bucket", [lambda x: tf.floor(x / 41.0), lambda x: x // 41.0])
def test_no_position_is_rounded_into_another_bucket(bucket, assert_same):
    def rule(scores, q, k, _):
        return hide(bucket(tf.cast(q, "float32")) == bucket(tf.cast(k, "float32")), scores)

    x = tf.constant(np.random.default_rng(0).normal(size=(1, 100, WIDTH)))
    assert_same(*outputs(rule, (x, x, x)))


def test_nor_is_a_distance_in_a_mask_that_is_too_large_for_a_constant(assert_same):
    def rule(scores, q, k, _):
        return hide(tf.cast(abs(q - k), "float32") // 41.0 < 1, scores)

    x = tf.constant(np.random.default_rng(0).normal(size=(1, 300, WIDTH)))
    assert_same(*outputs(rule, (x, x, x)))


@pytest.mark.parametrize("place", [0, 2])
def test_a_hidden_nan_spreads_as_in_the_plain_layer(uncompiled, place, assert_same):
    x = np.random.default_rng(0).normal(size=(2, 100, WIDTH))
    inputs = [x.copy(), x, x.copy()]
    inputs[place][0, -1] = np.nan
    ours, plain = outputs(lambda s, q, k, _: s + added(q >= k), tuple(map(tf.constant, inputs)))
    assert np.isnan(plain[0]).all()
    assert_same(ours, plain)


@pytest.mark.parametrize("mask, count", [("window", 0), ("causal", 1)])
def test_attention_in_a_narrow_window_is_computed_again_and_not_kept(
    uncompiled, visited, compare_tiled, mask, count
):
    compare_tiled(lambda: Attention(mask, "where"), [(X, DOCUMENTS)])
    (program,) = program_cache._PROGRAMS.values()
    assert len(program.stages.kept) == count
