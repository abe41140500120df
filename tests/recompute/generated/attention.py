"""Stock and hand-written attention, with the tables of its masks and biases."""

import dataclasses

import numpy as np
import tensorflow as tf
from keras import layers, ops

from .basics import DEPTH, HEADS, WIDTH, Apply, floats, positions


@dataclasses.dataclass(frozen=True)
class Attention:
    """Names an entry of each table here. Stock layers leave `hiding` and `bias` unread."""

    kind: str
    mask: str
    hiding: str
    bias: str
    dropout: float


def distances(ids):
    return positions(ids)[:, None] - positions(ids)[None, :]


def causal(ids):
    return (distances(ids) >= 0)[None]


def window(ids):
    return (tf.abs(distances(ids)) < 3)[None]


def square(ids):
    return tf.ones([1, tf.shape(ids)[1], tf.shape(ids)[1]])


def by_cumsum(ids):
    return tf.cumsum(square(ids), axis=1) >= tf.cumsum(square(ids), axis=2)


def packed(ids):
    documents = tf.cumsum(tf.cast(tf.equal(ids, 1), tf.int32), axis=1)
    return tf.equal(documents[:, :, None], documents[:, None, :])


def prefix(ids):
    p = floats(tf.cumsum(ids, axis=1) < 24)
    return causal(ids) | (tf.einsum("bi,bj->bij", p, p) > 0)


def scrambled(ids):
    groups = (positions(ids) * 1103515245 + 12345) % 7
    return tf.equal(groups[:, None], groups[None, :])[None]


def computed(function):
    return lambda recipe: function


def stored(convert):
    """Keeps a causal mask as a constant, which has over 128 entries from a length of 12 on."""

    def make(recipe):
        mask = convert(np.tri(recipe.length, dtype=bool)[None])
        if recipe.is_fixed:
            return lambda ids: tf.convert_to_tensor(mask)
        return lambda ids: tf.convert_to_tensor(mask)[:, : tf.shape(ids)[1], : tf.shape(ids)[1]]

    return make


# Each takes the recipe, and gives a function from the ids to (batch, queries, keys) booleans.
MASKS = {
    "none": computed(None),
    "causal": computed(causal),
    "window": computed(window),
    "causal window": computed(lambda ids: causal(ids) & window(ids)),
    "band_part": computed(lambda ids: tf.linalg.band_part(square(ids), 4, 1) > 0),
    "cumsum": computed(by_cumsum),
    "padding": computed(lambda ids: (square(ids) > 0) & (ids > 0)[:, None, :]),
    "causal padding": computed(lambda ids: causal(ids) & (ids > 0)[:, None, :]),
    "padded rows": computed(lambda ids: (ids > 0)[:, :, None] & (ids > 0)[:, None, :]),
    "packed": computed(packed),
    "causal packed": computed(lambda ids: causal(ids) & packed(ids)),
    "prefix": computed(prefix),
    "wrapped integers": computed(scrambled),
    "numpy constant": stored(np.asarray),
    "eager constant": stored(tf.constant),
}
# Each takes the ids and the scores, which are never within 0.3 of 1.
SCORE_MASKS = {
    "window or high": lambda ids, scores: window(ids)[:, None] | (scores > 1),
    "causal or low": lambda ids, scores: causal(ids)[:, None] | (scores < 1),
}


def added(penalty):
    return lambda scores, mask: tf.nn.softmax(scores + (1 - floats(mask)) * penalty)


# Each turns scores and a mask into weights.
HIDINGS = {
    "where": lambda scores, mask: tf.nn.softmax(tf.where(mask, scores, -1e9)),
    "where -inf": lambda scores, mask: tf.nn.softmax(tf.where(mask, scores, -np.inf)),
    "add -1e4": added(-1e4),
    "add -1e9": added(-1e9),
    "add -inf": lambda scores, mask: tf.nn.softmax(scores + tf.where(mask, 0.0, -np.inf)),
    "zero after": lambda scores, mask: tf.nn.softmax(scores) * floats(mask),
}
# With any other, a row without keys is NaN, or is mostly rounding.
HIDINGS_OF_WHOLE_ROWS = ("where", "zero after")


def alibi(layer):
    slopes = np.float32([0.5, 0.125])[:, None, None]
    return lambda scores, ids: scores - floats(tf.abs(distances(ids))) * slopes


def relative(is_trained):
    def make(layer):
        layer.table = layers.Embedding(7, HEADS, "glorot_normal", trainable=is_trained)
        return lambda scores, ids: (
            scores
            + tf.transpose(layer.table(tf.clip_by_value(distances(ids), -3, 3) + 3), [2, 0, 1])
        )

    return make


def gathered(layer):
    table = layer.add_weight(shape=[5], initializer="random_normal")
    return lambda scores, ids: scores + tf.gather(table, tf.minimum(tf.abs(distances(ids)), 4))


def towering(layer):
    """Only one key of a row is raised, since rounding would decide between two of that size."""
    return lambda scores, ids: (
        scores + 2e4 * floats(ids % 2)[:, None, :, None] * floats(tf.equal(positions(ids), 5))
    )


# Each adds its weights to a layer, and gives a function that changes the scores.
BIASES = {
    "none": lambda layer: lambda scores, ids: scores,
    "alibi": alibi,
    "capped": lambda layer: lambda scores, ids: 2 * tf.tanh(scores / 2),
    "relative table": relative(is_trained=True),
    "frozen relative table": relative(is_trained=False),
    "gathered weight": gathered,
    "very large": towering,
}


def split_heads(x):
    return tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], HEADS, DEPTH])


def join_heads(x):
    return tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], WIDTH])


def away_from_one(x, ids):
    """Makes the product of two such vectors lie within 0.64 of either 0 or 2.25."""
    flag = tf.ones_like(x[..., :1]) * 1.5 * floats(ids % 2)[:, :, None, None]
    return tf.concat([0.4 * tf.tanh(x), flag], -1)


class OwnAttention(layers.Layer):
    """Projects its input for `attend`, which each subclass writes."""

    def __init__(self, choice, recipe):
        super().__init__()
        self.choice, self.supports_masking = choice, True
        self.query, self.key, self.value, self.out = (layers.Dense(WIDTH) for _ in range(4))
        self.dropout = layers.Dropout(choice.dropout)
        self.allowed = MASKS.get(choice.mask, MASKS["none"])(recipe)
        self.biased = BIASES[choice.bias](self)

    def call(self, x, ids):
        q, k, v = (split_heads(dense(x)) for dense in (self.query, self.key, self.value))
        mask = self.allowed(ids)[:, None] if self.allowed else None
        return self.out(join_heads(self.attend(q, k, v, mask, ids)))


class FusedAttention(OwnAttention):
    def attend(self, q, k, v, mask, ids):
        bias = None if self.choice.bias == "none" else self.biased(square(ids)[None], ids)
        return self.dropout(ops.dot_product_attention(q, k, v, bias=bias, mask=mask))


class EinsumAttention(OwnAttention):
    def scores(self, q, k):
        return tf.einsum("bqhd,bkhd->bhqk", q, k)

    def weighed(self, weights, v):
        return tf.einsum("bhqk,bkhd->bqhd", weights, v)

    def attend(self, q, k, v, mask, ids):
        if self.choice.mask in SCORE_MASKS:
            scores = self.scores(away_from_one(q, ids), away_from_one(k, ids))
            mask = SCORE_MASKS[self.choice.mask](ids, scores)
        else:
            scores = self.scores(q, k) / DEPTH**0.5
        scores = self.biased(scores, ids)
        hide = HIDINGS[self.choice.hiding]
        weights = tf.nn.softmax(scores) if mask is None else hide(scores, mask)
        return self.weighed(self.dropout(weights), v)


class MatmulAttention(EinsumAttention):
    def scores(self, q, k):
        return tf.matmul(*(tf.transpose(x, [0, 2, 1, 3]) for x in (q, k)), transpose_b=True)

    def weighed(self, weights, v):
        return tf.transpose(weights @ tf.transpose(v, [0, 2, 1, 3]), [0, 2, 1, 3])


def stock(make):
    def part(own, choice, recipe):
        layer, allowed = own(make(choice.dropout)), MASKS[choice.mask](recipe)
        if choice.mask in ("none", "causal"):
            return lambda x, ids: layer(x, x, use_causal_mask=choice.mask == "causal")
        mask = own(Apply(allowed, keeps_mask=False))
        return lambda x, ids: layer(x, x, attention_mask=mask(ids))

    return part


def written(layer_class):
    return lambda own, choice, recipe: own(layer_class(choice, recipe))


# Each gives a function of the hidden states and the ids.
KINDS = {
    "multi-head": stock(lambda rate: layers.MultiHeadAttention(HEADS, DEPTH, dropout=rate)),
    "grouped": stock(lambda rate: layers.GroupQueryAttention(DEPTH, HEADS, 1, dropout=rate)),
    "dot_product_attention": written(FusedAttention),
    "einsum": written(EinsumAttention),
    "matmul": written(MatmulAttention),
}
STOCK_KINDS, KINDS_WITH_SCORES = ("multi-head", "grouped"), ("einsum", "matmul")
