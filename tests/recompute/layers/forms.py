"""One model written in three forms, and how to take and measure its steps."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from bigbird_ckpt.recompute.runtime.memory import step_memory

MIB = 2**20


class Attending:
    """The layers of a transformer's block, which is no layer itself."""

    def __init__(self):
        self.parts = [
            layers.MultiHeadAttention(2, 4, dropout=0.1),
            *(layers.LayerNormalization() for _ in range(2)),
            *(layers.Dense(32, "gelu"), layers.Dense(8)),
        ]

    def __call__(self, x):
        attention, first, second, up, down = self.parts
        x = first(x + attention(x, x, use_causal_mask=True))
        return second(x + down(up(x)))


class Convolving:
    def __init__(self):
        self.parts = [layers.Conv1D(8, 3, padding="same"), layers.BatchNormalization()]

    def __call__(self, x):
        return x + keras.ops.silu(self.parts[1](self.parts[0](x)))


class Holder(layers.Layer):
    def __init__(self, piece):
        super().__init__()
        self.inside, self.run = piece.parts, piece.__call__

    def call(self, x):
        return self.run(x)


class Subclassed(keras.Model):
    def __init__(self, pieces):
        super().__init__()
        self.inside = [layer for piece in pieces for layer in piece.parts]
        self.run = lambda x: chained(pieces, x)

    def call(self, x):
        return self.run(x)


def chained(pieces, x):
    for piece in pieces:
        x = piece(x)
    return x


def functional(pieces):
    inputs = keras.Input([None, 8])
    return keras.Model(inputs, chained(pieces, inputs))


FORMS = {
    "flat": functional,
    "nested": lambda pieces: functional(list(map(Holder, pieces))),
    "subclassed": Subclassed,
}


def built(form, piece, depth):
    keras.utils.set_random_seed(0)
    model = FORMS[form]([piece() for _ in range(depth)])
    model(np.ones([1, 4, 8], "float32"))
    return model


def inputs(*shape):
    return tf.random.stateless_normal([*shape, 8], [0, 0])


def stepper(model, calls=1, **options):
    def step(x):
        with tf.GradientTape() as tape:
            outputs = [model(x + n, training=True) for n in range(calls)]
            loss = tf.add_n([tf.reduce_mean(tf.sin(y)) for y in outputs])
        return tape.gradient(loss, model.trainable_weights)

    return tf.function(step, **options)


def memory_of(model, x, calls=1, **options):
    step = stepper(model, calls, **options)
    return step_memory(lambda: step(x))
