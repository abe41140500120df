"""Attention of any make runs in tiles, and gives what the untouched model gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from bigbird_ckpt.recompute.tiling import program_cache, tile_ops

pytestmark = pytest.mark.filterwarnings("error:Tiled recomputation")
WIDTH, HEADS, LENGTH = 8, 2, 11
UNKNOWN = tf.TensorSpec([None, None, WIDTH])


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


X = normal(2, LENGTH, WIDTH)


@pytest.fixture
def largest_tile(monkeypatch):
    """Returns a function that gives the most entries that any tensor of scores had."""
    program_cache._PROGRAMS.clear()
    sizes, run = [], tile_ops.Window._run

    def measured(window, step, inputs):
        results = run(window, step, inputs)
        if step.node.outputs[0].is_scores:
            sizes.append(results[0].shape.num_elements())
        return results

    monkeypatch.setattr(tile_ops.Window, "_run", measured)
    return lambda: max(sizes)


def stock_model(depth=1, **options):
    x = inputs = keras.Input([None, WIDTH])
    for _ in range(depth):
        attended = layers.MultiHeadAttention(HEADS, 3, dropout=0.2)(x, x, **options)
        x = layers.LayerNormalization()(x + layers.Dropout(0.2)(attended))
        hidden = layers.Dense(WIDTH)(layers.Dense(16, "silu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.2)(hidden))
    return keras.Model(inputs, x)


def test_stock_blocks_with_their_own_dropout(mode, compare_tiled, largest_tile):
    report = compare_tiled(lambda: stock_model(2 - (mode == "jit")), [X, X + 1], mode)
    assert {(block.granularity, block.attentions) for block in report} == {("tiled", 1)}
    assert largest_tile() == 4 * LENGTH


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "tile_size"), [("function", 4), ("function", None), ("jit", 4)])
def test_lengths_that_are_unknown_when_tracing(mode, tile_size, compare_tiled):
    batches = [X, normal(3, 1, WIDTH), normal(1, 6, WIDTH)]
    (block,) = compare_tiled(
        lambda: stock_model(use_causal_mask=True), batches, mode, UNKNOWN, tile_size=tile_size
    )
    assert (block.attentions, block.reason) == (1, "")


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(policy, compare_tiled, uncompiled):
    keras.mixed_precision.set_global_policy(policy)
    assert compare_tiled(stock_model, [X], tolerance=6e-2 if "bf" in policy else 1e-2)[0].attentions


class Calling(layers.Layer):
    """Calls `function(self, inputs)`, with the given layers as its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.supports_masking = function, True
        for name, part in parts.items():
            setattr(self, name, part)

    def build(self, _):
        pass

    def call(self, inputs):
        return self.function(self, inputs)


def padded(x, lengths):
    return x * (np.arange(x.shape[1]) < np.array(lengths)[:, None])[..., None].astype("float32")


MEMORY, ALLOWED = normal(2, 7, WIDTH), normal(2, LENGTH, 7) > -0.5
INPUTS = (padded(X, [LENGTH, 6]), padded(MEMORY, [3, 7]), ALLOWED)
STOCK = {
    "padding and causal": lambda m, x: m.attend(y := m.mask(x[0]), y, use_causal_mask=True),
    "causal alone": lambda m, x: m.attend(x[0], x[0], use_causal_mask=True),
    "cross and explicit": lambda m, x: m.attend(m.mask(x[0]), m.mask(x[1]), attention_mask=x[2]),
}


@pytest.mark.parametrize(
    "masks, make, is_known",
    [
        ("padding and causal", lambda: layers.MultiHeadAttention(HEADS, 3), True),
        ("padding and causal", lambda: layers.GroupQueryAttention(3, 4, 2, dropout=0.2), False),
        ("causal alone", lambda: layers.MultiHeadAttention(HEADS, 3), False),
        ("causal alone", lambda: layers.GroupQueryAttention(3, 2, 1), True),
        ("cross and explicit", lambda: layers.MultiHeadAttention(HEADS, 3, dropout=0.2), False),
        ("cross and explicit", lambda: layers.GroupQueryAttention(3, 4, 2), True),
    ],
)
def test_stock_masks(masks, make, is_known, compare_tiled, uncompiled):
    signature = None if is_known else (UNKNOWN, UNKNOWN, tf.TensorSpec([None] * 3, tf.bool))
    (block,) = compare_tiled(
        lambda: Calling(STOCK[masks], attend=make(), mask=layers.Masking()),
        [INPUTS],
        signature=signature,
    )
    assert (block.attentions, block.reason) == (1, "")


def by_matmul(m, q, k, v):
    q, k, v = (tf.transpose(x, [0, 2, 1, 3]) for x in (q, k, v))
    scores = tf.matmul(q, k, transpose_b=True) / tf.sqrt(tf.cast(tf.shape(k)[-1], q.dtype))
    future = 1 - tf.linalg.band_part(tf.ones(tf.shape(scores)[2:]), -1, 0)
    weights = m.dropout(tf.nn.softmax(scores + future * -1e9))
    return tf.transpose(weights @ v, [0, 2, 1, 3])


def with_merged_heads(m, q, k, v):
    batch, length, _, size = ops.shape(q)
    q, k, v = (tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [-1, length, size]) for x in (q, k, v))
    scores = tf.reshape(tf.matmul(q, k, transpose_b=True), [batch, HEADS, length, length])
    places = ops.arange(length, dtype="float32")
    scores -= tf.constant([0.5, 0.25])[:, None, None] * ops.abs(places[:, None] - places)
    weights = m.dropout(tf.reshape(tf.nn.softmax(scores), [-1, length, length]))
    return tf.transpose(tf.reshape(weights @ v, [batch, HEADS, length, size]), [0, 2, 1, 3])


def capped_with_shared_keys(m, q, k, v):
    scores = 5 * ops.tanh(ops.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]) / 5)
    allowed = ops.tril(ops.ones(ops.shape(scores)[2:])) > 0
    weights = ops.softmax(ops.where(allowed, scores, -1e9))
    return ops.einsum("bhqk,bkd->bqhd", m.dropout(weights), v[:, :, 0])


def with_a_learned_bias(m, q, k, v):
    places = ops.arange(ops.shape(q)[1])
    m.table.build()
    table = 1.0 * m.table.embeddings  # or its sparse gradient would have a row for each pair
    bias = ops.take(table, ops.clip(places[:, None] - places, -2, 2) + 2, 0)
    scores = tf.einsum("bqhd,bkhd->bqkh", q, k) + bias
    weights = tf.exp(scores - tf.reduce_max(scores, 2, keepdims=True))
    weights /= tf.reduce_sum(weights, 2, keepdims=True)
    return tf.einsum("bqkh,bkhd->bqhd", m.dropout(weights), v)


def with_talking_heads(m, q, k, v):
    scores = m.talk(tf.einsum("bqhd,bkhd->bkqh", q, k))
    return tf.einsum("bkqh,bkhd->bqhd", m.dropout(tf.nn.softmax(scores, 1)), v)


def by_the_stock_op(m, q, k, v):
    bias = ops.sum(k, -1)[:, None, None, :, 0]
    return ops.dot_product_attention(q, k, v, bias, bias > -1, is_causal=True)


def by_hand(attend):
    def block(m, x):
        shape = [*ops.shape(x)[:2], HEADS, WIDTH // HEADS]
        heads = (tf.reshape(part, shape) for part in tf.split(m.project(m.norm(x)), 3, -1))
        return x + m.out(tf.reshape(attend(m, *heads), tf.shape(x)))

    return lambda: Calling(
        block,
        norm=layers.RMSNormalization(),
        project=layers.Dense(3 * WIDTH),
        out=layers.Dense(WIDTH),
        talk=layers.Dense(HEADS),
        table=layers.Embedding(5, HEADS),
        dropout=layers.Dropout(0.2),
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize(
    "attend",
    [
        by_matmul,
        with_merged_heads,
        capped_with_shared_keys,
        with_a_learned_bias,
        with_talking_heads,
        by_the_stock_op,
    ],
)
def test_attention_written_by_hand(attend, is_known, compare_tiled, uncompiled, largest_tile):
    (block,) = compare_tiled(by_hand(attend), [X], signature=None if is_known else UNKNOWN)
    assert (block.attentions, block.reason) == (1, "")
    assert not is_known or largest_tile() <= 4 * LENGTH * HEADS * len(X)


def test_attention_over_the_two_axes_of_an_image(compare_tiled, uncompiled):
    def make():
        attend = layers.MultiHeadAttention(HEADS, 3, dropout=0.2, attention_axes=(1, 2))
        return Calling(lambda m, x: m.attend(x, x), attend=attend)

    assert compare_tiled(make, [normal(2, 3, 5, WIDTH)], tile_size=10)[0].attentions == 1
