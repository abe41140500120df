"""The tables of a model's stems, of the parts of its blocks, and of its heads.

An entry makes its layers, hands each to `own`, and returns a function that calls them. That
function must also work on symbolic tensors, so it leaves TensorFlow's operations to a layer.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from keras import layers, ops

from .basics import CLASSES, WIDTH, WORDS, Apply, fitted, floats, positions


def table(rows=WORDS, **options):
    return layers.Embedding(rows, WIDTH, "glorot_normal", **options)


def position_table(own, recipe):
    places, rows = own(Apply(lambda x: positions(x)[None], False)), own(table(recipe.length))
    plus = own(Apply(tf.add))
    return lambda x, *_: plus(x, rows(places(x)))


def with_positions(own, recipe, words):
    words, placed = own(words), position_table(own, recipe)
    return lambda ids: placed(words(ids))


def with_dropout(own, recipe, words):
    words, dropout = own(words), own(layers.Dropout(0.2))
    return lambda ids: dropout(words(ids))


# These are the options of the word table.
WORD_TABLES = {"plain": {}, "mask_zero": {"mask_zero": True}, "frozen": {"trainable": False}}
# Each also takes the word table, and its function maps the ids to the first hidden states.
STEMS = {
    "words": lambda own, recipe, words: own(words),
    "words and positions": with_positions,
    "words and dropout": with_dropout,
}


def residual(*makers):
    """Adds the result of a chain of layers to its input."""

    def part(own, recipe):
        chain, add = [own(make()) for make in makers], own(layers.Add())

        def call(x, *_):
            y = x
            for layer in chain:
                y = layer(y)
            return add([x, y])

        return call

    return part


def single(make):
    def part(own, recipe):
        layer = own(make())
        return lambda x, *_: layer(x)

    return part


def gated(own, recipe):
    gate, up = own(layers.Dense(12, "silu")), own(layers.Dense(12))
    down = own(layers.Dense(WIDTH))
    return lambda x, *_: x + down(gate(x) * up(x))


def dense_twice(own, recipe):
    dense, dropout = own(layers.Dense(WIDTH, "tanh")), own(layers.Dropout(0.1))
    return lambda x, *_: dropout(dense(x + dropout(dense(x))))


def look_up(**options):
    def part(own, recipe):
        rows, dense = own(table(**options)), own(layers.Dense(WIDTH, "tanh"))
        return lambda x, ids, _: dense(x + rows(ids))

    return part


def constant(convert, width):
    """Adds a constant with a row for each position. Wide ones have over 128 entries."""

    def part(own, recipe):
        values = np.random.default_rng(0).normal(size=(recipe.length, width)) / width
        rows = convert(values.astype("float32"))

        def add(x):
            used = fitted(tf.convert_to_tensor(rows), x, recipe)
            return x + tf.reduce_sum(used, -1, keepdims=True) * tf.tanh(x)

        return single(lambda: Apply(add))(own, recipe)

    return part


def wrapped_by_feature(x):
    return x + floats((tf.range(13) * 1103515245 + 12345) % 7)[:WIDTH] / 7


def wrapped_by_position(x):
    return x * (0.5 + floats((positions(x) * 1103515245 + 12345) % 7)[:, None] / 7)


def float_size(own, recipe):
    waves = own(Apply(lambda x, length: x * tf.cos(tf.range(length) / 9)[:, None]))
    return lambda x, _, length: waves(x, length)


class Penalty(layers.Layer):
    def __init__(self):
        super().__init__()
        self.supports_masking = True

    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        return x


def regularized():
    return layers.Dense(WIDTH, "tanh", kernel_regularizer="l2", activity_regularizer="l2")


# Each function takes the hidden states, the ids, and the length as a float.
PARTS = {
    "feed-forward": residual(
        lambda: layers.Dense(12, "gelu"), lambda: layers.Dropout(0.1), lambda: layers.Dense(WIDTH)
    ),
    "gated": gated,
    "dense twice": dense_twice,
    "frozen dense": residual(lambda: layers.Dense(WIDTH, "tanh", trainable=False)),
    "layer norm": single(lambda: layers.LayerNormalization(epsilon=0.01)),
    "batch norm": single(lambda: layers.BatchNormalization(momentum=0.5, epsilon=0.01)),
    "add_loss": single(Penalty),
    "regularizers": residual(regularized),
    "convolution": residual(lambda: layers.Conv1D(WIDTH, 3, padding="causal", activation="tanh")),
    "rnn": residual(lambda: layers.SimpleRNN(WIDTH, return_sequences=True, dropout=0.1)),
    "look-up": look_up(),
    "frozen look-up": look_up(trainable=False),
    "position table": position_table,
    "small numpy constant": constant(np.asarray, 1),
    "large numpy constant": constant(np.asarray, 20),
    "small eager constant": constant(tf.constant, 1),
    "large eager constant": constant(tf.constant, 20),
    "wrapped features": single(lambda: Apply(wrapped_by_feature)),
    "wrapped positions": single(lambda: Apply(wrapped_by_position)),
    "float size": float_size,
}


@dataclasses.dataclass(frozen=True)
class Head:
    """Describes a head.

    Attributes:
        make: Takes `own`, the last activation and the word table. Its function maps the last and
            the first hidden states to one output, or to a dictionary of several.
        outputs: By name, each output's width and whether it has a row for each position.
    """

    make: Callable
    outputs: dict


def wide(own, activation, words):
    dense = own(layers.Dense(WORDS, activation))
    return lambda high, low: dense(high)


def twice(own, activation, words):
    dense, average = own(layers.Dense(WORDS, activation)), own(layers.Average())
    return lambda high, low: average([dense(high), dense(low)])


def capped(own, activation, words):
    dense, last = own(layers.Dense(WORDS)), own(layers.Activation(activation))
    return lambda high, low: last(3 * ops.tanh(dense(high) / 3))


class Tied(layers.Layer):
    def __init__(self, words):
        super().__init__()
        self.words, self.supports_masking = words, True

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.words.embeddings))


def tied(own, activation, words):
    product, last = own(Tied(words)), own(layers.Activation(activation))
    return lambda high, low: last(product(high))


def pooled(own, activation, words):
    pool, dense = own(layers.GlobalAveragePooling1D()), own(layers.Dense(CLASSES, activation))
    return lambda high, low: dense(pool(high))


def both(first, second):
    def make(*arguments):
        heads = {"first": first(*arguments), "second": second(*arguments)}
        return lambda high, low: {name: head(high, low) for name, head in heads.items()}

    return make


WIDE, NARROW = (WORDS, True), (CLASSES, False)
HEADS = {
    "wide": Head(wide, {"only": WIDE}),
    "twice": Head(twice, {"only": WIDE}),
    "capped": Head(capped, {"only": WIDE}),
    "tied": Head(tied, {"only": WIDE}),
    "pooled": Head(pooled, {"only": NARROW}),
    "wide and pooled": Head(both(wide, pooled), {"first": WIDE, "second": NARROW}),
    "tied and wide": Head(both(tied, wide), {"first": WIDE, "second": WIDE}),
}
