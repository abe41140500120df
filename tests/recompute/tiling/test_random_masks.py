"""Whatever expression makes the scores, skipping tiles does not change the result."""

import random

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb

# By the kind of its result, each form of expression. A name in braces is another expression.
FORMS = {
    "integer": [
        *("q", "k", "(q - k)", "ids[:, None]", "ids[:, :, None]", "3", "-7", "2**29"),
        *("({integer} + {integer} + 0 * k)", "((k + {integer}) * {integer})"),
        *("((q - {integer}) // 5)", "((k + {integer}) // -3)", "((k - {integer}) % 4)"),
        *("abs(k - {integer})", "tf.minimum(q, {integer})", "tf.cast({truth}, 'int32')"),
    ],
    "truth": [
        *("(q >= k)", "(abs(q - k) < 3)", "(ids[:, None] > 0)", "(s > 0.7)"),
        *("(k + {integer} < {integer})", "tf.equal(q, {integer})", "({real} > 0.3)"),
        *("({truth} & {truth})", "({truth} | {truth})", "~{truth}"),
    ],
    "real": [
        *("s", "(900 * s)", "({real} + {real})", "({real} - {real})", "-{real}"),
        *("tf.sigmoid({real})", "tf.sin(s)", "tf.abs({real})", "tf.maximum({real}, {real})"),
        *("({real} * tf.cast({truth}, 'float64'))", "tf.where({truth}, {real}, -1e4)"),
        *("({real} - 1e4 * tf.cast({truth}, 'float64'))", "({real} / -3.0)", "tf.nn.relu({real})"),
    ],
}


def expression(rng, kind, depth):
    class Parts(dict):
        def __missing__(self, inner):
            return expression(rng, inner, depth - 1)

    forms = [form for form in FORMS[kind] if ("{" in form) == (depth > 0) or rng.random() < 0.3]
    return rng.choice([f for f in forms if depth > 0 or "{" not in f]).format_map(Parts())


class Attention(layers.Layer):
    def __init__(self, source):
        super().__init__(dtype="float64")
        self.source, self.dense = source, layers.Dense(4, dtype="float64")

    def call(self, x, ids):
        places, s = tf.range(tf.shape(x)[1]), tf.einsum("bqd,bkd->bqk", self.dense(x), x)
        names = {"tf": tf, "s": s, "q": places[:, None], "k": places[None], "ids": ids}
        return tf.nn.softmax(eval(self.source, names)) @ x


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 20))]
)
@pytest.mark.filterwarnings("error:Tiled recomputation")
def test_a_random_expression(seed, assert_same):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    allowed, scores = expression(rng, "truth", 2), f"s + {expression(rng, 'real', 2)}"
    hiding = rng.choice(["tf.where({}, {}, -1e9)", "tf.where({}, 0 * s, -1e4) + {}"])
    plain = Attention(hiding.format(allowed, scores))
    x, ids = tf.constant(numbers.normal(size=(2, 14, 4))), numbers.integers(0, 3, (2, 14), "int32")
    expected = plain(x, ids := tf.constant(ids))
    print(plain.source)
    assert_same(tf.function(bb.Tiled(plain, 4), autograph=False)(x, ids, training=True), expected)
