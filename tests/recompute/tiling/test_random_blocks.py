"""A tiled block computes what the plain one does, with its loops compiled by XLA."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import bigbird_ckpt as bb

WIDTH = 8


def positions(x):
    return ops.cast(ops.arange(ops.shape(x)[1]), x.dtype)


def attention(x, dense, mask):
    scores = ops.einsum("bqd,bkd->bqk", dense(x), x) / 4
    allowed = mask(positions(x)[:, None], positions(x)[None, :])
    return ops.matmul(ops.softmax(ops.where(allowed, scores, -1e9)), x)


# Each maps (batch, length, WIDTH) to the same shape, given a Dense layer and a Dropout layer.
PIECES = {
    "dense": lambda x, dense, _: ops.tanh(dense(x)),
    "dropout": lambda x, dense, drop: drop(dense(x)),
    "seeded normal": lambda x, *_: x @ keras.random.normal((WIDTH, WIDTH), seed=3) / 3,
    "seeded integers": lambda x, *_: (
        x + ops.cast(keras.random.randint([WIDTH], 0, 3, seed=1), x.dtype)
    ),
    "seeded noise": lambda x, *_: x + keras.random.uniform(ops.shape(x), seed=2),
    "first position": lambda x, dense, _: dense(x + x[:, :1]),
    "last position": lambda x, dense, _: dense(x[:, -1:] * x),
    "shift": lambda x, dense, _: dense(ops.pad(x[:, 1:] - x[:, :-1], [[0, 0], [1, 0], [0, 0]])),
    "mean": lambda x, dense, _: dense(x - ops.mean(x, 1, keepdims=True)),
    "running sum": lambda x, dense, _: dense(ops.cumsum(x, 1) / 5),
    "reversed": lambda x, dense, _: dense(x) * ops.flip(x, 1),
    "halves": lambda x, dense, _: ops.concatenate(ops.split(dense(x), 2, -1)[::-1], -1),
    "gathered": lambda x, dense, _: ops.take(dense(x), [7, 0, 0, 3, 2, 5, 1, 1], -1),
    "positions": lambda x, dense, _: dense(x + ops.sin(positions(x))[:, None]),
    "causal": lambda x, dense, _: attention(x, dense, lambda q, k: q >= k),
    "window": lambda x, dense, _: attention(x, dense, lambda q, k: ops.abs(q - k) < 2),
    "rows hidden": lambda x, dense, _: attention(x, dense, lambda q, k: (q > 2) & (k < 7)),
}


class Composed(layers.Layer):
    def __init__(self, names):
        super().__init__()
        self.names = tuple(names)
        self.dense, self.drop = layers.Dense(WIDTH), layers.Dropout(0.3)

    def call(self, x):
        for name in self.names:
            x = PIECES[name](x, self.dense, self.drop)
        return self.dense(x)


def cases():
    """Every piece occurs with a known and with an unknown length, in seeded company."""
    rng = np.random.default_rng(0)
    for is_known in (True, False):
        for names in np.array_split(rng.permutation(list(PIECES)), 5):
            yield pytest.param(list(names), is_known, marks=pytest.mark.slow)
    yield ["seeded normal", "seeded integers"], True
    yield ["first position", "last position"], False


@pytest.mark.parametrize("names, is_known", list(cases()), ids=str)
def test_random_blocks(compare_tiled, names, is_known):
    x = np.random.default_rng(1).normal(size=(2, 11, WIDTH)).astype("float32")
    signature = None if is_known else tf.TensorSpec([None, None, WIDTH])
    report = compare_tiled(lambda: Composed(names), [x, x + 1], signature=signature, tolerance=1e-4)
    assert [block.granularity for block in report] == ["tiled"]


def hashed(numbers):
    return tf.cast((numbers * 1103515245 + 12345) % 7, "float32")


NUMBERS = {
    "a range": lambda _: hashed(tf.range(WIDTH)),
    "a narrowing cast": lambda _: hashed(tf.cast(tf.constant(2**33 + 5, tf.int64), tf.int32)),
    "an open length": lambda n: tf.cast(n * 2**30 // 2**29, "float32"),
    "an open length in 64 bits": lambda n: hashed(tf.cast(n, tf.int64) * 2**29 // 3),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_integers_wrap_around_as_in_the_plain_block(uncompiled, compare_tiled, monkeypatch, name):
    monkeypatch.setitem(PIECES, name, lambda x, *_: x + NUMBERS[name](tf.shape(x)[1]))
    x, signature = np.ones([2, 11, WIDTH], "float32"), tf.TensorSpec([None, None, WIDTH])
    (block,) = compare_tiled(lambda: Composed([name]), [x], signature=signature)
    assert block.granularity == "tiled"


def test_a_running_sum_of_a_constant_rounds_as_in_the_plain_block(uncompiled, monkeypatch):
    def counted(x, *_):
        return x + tf.cast(tf.cumsum(tf.ones(tf.shape(x), "bfloat16"), 1), "float32")

    monkeypatch.setitem(PIECES, "counted", counted)
    plain, x = Composed(["counted"]), tf.zeros([1, 600, WIDTH])
    np.testing.assert_allclose(bb.Tiled(plain, 64)(x, training=True), plain(x), rtol=1e-4)


class Lookup(layers.Layer):
    def __init__(self, change):
        super().__init__()
        self.change, self.table, self.dense = change, layers.Embedding(20, 4), layers.Dense(4)

    def call(self, ids):
        return self.dense(self.table(self.change(ids)))


@pytest.mark.parametrize(
    "change, wrong, message",
    [
        (lambda ids: ids, 99, r"not in \[0, 20\)"),
        (lambda ids: 12 // ids, 0, "division by zero"),
    ],
)
def test_what_the_plain_block_refuses_is_refused(change, wrong, message):
    ids = np.ones([2, 12], "int32")
    plain = Lookup(change)
    for layer in (plain, bb.Tiled(plain, 4)):
        step = tf.function(lambda ids, layer=layer: layer(ids, training=True))
        ids[1, 5] = 1
        step(ids)
        ids[1, 5] = wrong
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            step(ids)
