"""Attention under many kinds of mask, for the tests of skipped tiles."""

import numpy as np
import tensorflow as tf
from keras import layers, ops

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


class Scored(layers.Layer):
    """Attention whose softmax gets `rule(scores, q, k, p)`, where `p` marks a prefix with ones."""

    def __init__(self, rule):
        super().__init__(dtype="float64")  # in which very large scores still have exact gradients
        self.rule, self.dense = rule, layers.Dense(WIDTH, dtype="float64")

    def call(self, inputs):
        x, prefix, values = inputs
        places = tf.range(tf.shape(x)[1])
        scores = tf.einsum("bqd,bkd->bqk", self.dense(x), x)
        return tf.nn.softmax(self.rule(scores, places[:, None], places[None], prefix)) @ values


def hide(allowed, scores):
    return tf.where(allowed, scores, -1e9)


def added(allowed):
    return tf.cast(tf.where(allowed, 0.0, -1e4), "float64")


def pairs(p):
    return tf.einsum("bid,bjd->bij", p, p)


PREFIX = (np.arange(LENGTH) < [[10], [3]]).astype("float32")
# Each with the share of the 6 x 6 tiles that it visits, where that can be told.
RULES = {
    "prefix": (lambda s, q, k, p: hide((q >= k) | (tf.einsum("bi,bj->bij", p, p) > 0), s), 22.5),
    "prefix of vectors": (
        lambda s, q, k, p: hide((q >= k) | (pairs(tf.stack([p, p], -1)) > 0), s),
        36,
    ),
    "large scores pass": (lambda s, q, k, _: hide((abs(q - k) < 3) | (s > 1), s), 36),
    "scores above an added mask": (lambda s, q, k, _: 3000 * s + added(q >= k), 36),
    "scores below a chosen mask": (lambda s, q, k, _: tf.where(q >= k, 3000 * s, -1e4), 36),
    "a mask that scales the scores": (lambda s, q, k, _: (s + 0.5) * added(q >= k), 36),
    "an op without a rule": (lambda s, q, k, _: 2e4 * tf.sin(s) + added(q >= k), 36),
    "a bias without a rule": (
        lambda s, q, k, _: hide(q >= k, s + tf.cast(q % 2, s.dtype) * tf.cast(k == 5, s.dtype)),
        21,
    ),
    "positions that wrap": (lambda s, q, k, _: hide((q + k + 1) * 2**28 > 0, s), None),
    "a NaN that is compared": (
        lambda s, q, k, _: hide((q == k) | (tf.sqrt(tf.cast(q - k, "float32")) > 0.5), s),
        21,
    ),
}
