"""Tiles of scores that a mask hides are skipped, with the same results."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.tiling import masked_attention, program_cache
from bigbird_ckpt.recompute.tiling.masked_attention import MaskedAttentionPasses

LENGTH, WIDTH = 22, 6
X = np.random.default_rng(0).normal(size=(2, LENGTH, WIDTH)).astype("float32")
DOCUMENTS = np.array([[1] * 8 + [2] * 8 + [3] * 6, [1] * 10 + [0] * 12], "int32")
MASKS = {
    "causal": lambda q, k, _: q >= k,
    "window": lambda q, k, _: ops.abs(q - k) < 3,
    "band": lambda q, k, _: tf.linalg.band_part(tf.ones_like(q - k, tf.bool), 3, 1),
    "counted": lambda q, k, _: (
        tf.cumsum(tf.fill(tf.shape(q - k), 1), 1) > tf.cumsum(tf.fill(tf.shape(q - k), 1), 2)
    ),
    "chunks": lambda q, k, d: ~((q // 6 != k // 6) | (ops.cast(d, "float32")[:, None] < 0.5)),
    "dilated": lambda q, k, _: (q - k) % 16 == 0,
    "packed": lambda q, k, d: (d[:, :, None] == d[:, None, :]) & (d[:, None, :] > 0),
}
WAYS = {
    "where": lambda s, m: ops.softmax(ops.where(m, s, -1e9)),
    "added": lambda s, m: ops.softmax(s - 1e4 * (1 - ops.cast(m, s.dtype))),
    "zeroed": lambda s, m: ops.where(m, ops.softmax(ops.where(m, s, -1e9)), 0),
}


class Attention(layers.Layer):
    def __init__(self, mask, way, rate=0.2):
        super().__init__()
        self.mask, self.way, self.drop = MASKS[mask], WAYS[way], layers.Dropout(rate)
        self.heads = [layers.EinsumDense("btw,whd->bthd", (None, 2, 3)) for _ in range(3)]

    def call(self, inputs):
        x, documents = inputs
        q, k, v = (head(x) for head in self.heads)
        places = ops.arange(ops.shape(x)[1])
        allowed = self.mask(places[None, :, None], places[None, None, :], documents)
        scores = 5 * ops.tanh(ops.einsum("bqhd,bkhd->bhqk", q, k))
        return ops.einsum("bhqk,bkhd->bqhd", self.drop(self.way(scores, allowed[:, None])), v)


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
    compare_tiled(lambda: Attention("causal", "zeroed"), [(X, DOCUMENTS)], tolerance=tolerance)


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
    bound, found, shares = masked_attention.upper_bounds, [], []
    for bounds in (lambda *a: found.append(bound(*a)) or found[-1], lambda *_: None):
        program_cache._PROGRAMS.clear()
        monkeypatch.setattr(masked_attention, "upper_bounds", bounds)
        layer = bb.Tiled(Attention(mask, "zeroed", 0.0), 4)
        tf.function(lambda x, layer=layer: layer(x, training=True))(
            (tf.constant(X), tf.constant(DOCUMENTS))
        )
        shares.append(visited())
    assert 0 < shares[0] == shares[1] < 1
    assert (found[0] is None) == (mask == "dilated")


@pytest.mark.parametrize("mask, count", [("window", 0), ("causal", 1)])
def test_attention_in_a_narrow_window_is_computed_again_and_not_kept(
    uncompiled, visited, compare_tiled, mask, count
):
    compare_tiled(lambda: Attention(mask, "where"), [(X, DOCUMENTS)])
    (program,) = program_cache._PROGRAMS.values()
    assert len(program.stages.kept) == count
