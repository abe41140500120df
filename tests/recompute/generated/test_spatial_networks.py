"""A generated convolutional or recurrent network takes the same step in tiles as it does whole.

`GENERATED_SEEDS=0:300` runs those seeds in place of the samples.
"""

import os
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.blocks.reports import block_reports
from bigbird_ckpt.recompute.tiling import spatial_stages

from .test_whole_models import seeds_in

QUICK_SEEDS, SLOW_SEEDS = "0:4", "4:24"
WIDTH, OTHER_AXES = 4, [[], [], [2], [2, 2], [21, 2]]


def kind(name, x):
    return getattr(layers, name.format(len(x.shape) - 2))


def window(rng, x, most=3):
    """The first axis of positions is long, and the second may be."""
    later = [rng.randint(1, most) if n > 12 else 1 for n in x.shape[2:-1]]
    return (rng.randint(1, most), *later)


def convolution(rng, x):
    options = rng.choice([{}, {"strides": window(rng, x)}, {"dilation_rate": window(rng, x)}])
    options |= rng.choice([{}, {}, {"groups": 2}, {"groups": WIDTH}])
    padding = rng.choice(["same", "valid", *["causal"] * (len(x.shape) == 3)])
    layer = kind("Conv{}D", x)(WIDTH, window(rng, x, 4), padding=padding, **options)
    return layers.Activation("tanh")(layer(x))


def channels_first(rng, x):
    layer, last = (
        kind("Conv{}D", x)(WIDTH, window(rng, x), data_format="channels_first"),
        x.ndim - 1,
    )
    y = layer(layers.Permute([last, *range(1, last)])(x))
    return layers.Permute([*range(2, last + 1), 1])(y)


def transposed(rng, x):
    """With oneDNN, TensorFlow crashes on some kernels that are shorter than their stride."""
    pair = window(rng, x, 4), window(rng, x, 2)
    sizes = [tuple(map(pick, *pair)) for pick in (max, min)]
    padding = rng.choice(["same", "valid"])
    return kind("Conv{}DTranspose", x)(WIDTH, *sizes, padding=padding)(x)


def pooling(rng, x):
    layer = kind(rng.choice(["AveragePooling{}D", "MaxPooling{}D"]), x)
    return layer(window(rng, x), window(rng, x, 2), rng.choice(["same", "valid"]))(x)


def resizing(rng, x):
    size = window(rng, x)
    return kind("UpSampling{}D", x)(size if len(size) > 1 else size[0])(x)


def borders(rng, x):
    amounts = [(rng.randint(0, 2), rng.randint(1, 2)), *[(0, 0)] * (len(x.shape) - 3)]
    layer = kind(rng.choice(["ZeroPadding{}D", "Cropping{}D"]), x)
    return layer(tuple(amounts) if len(amounts) > 1 else amounts[0])(x)


def residual(rng, x):
    return x + kind("Conv{}D", x)(x.shape[-1], 3, padding="same", activation="tanh")(x)


def excitation(rng, x):
    means = kind("GlobalAveragePooling{}D", x)(keepdims=True)(x)
    return x * layers.Dense(x.shape[-1], "sigmoid")(means)


def recurrence(rng, x):
    options = {"return_sequences": True, "go_backwards": rng.random() < 0.3, "dropout": 0.2}
    if len(x.shape) > 3:
        return getattr(layers, f"ConvLSTM{len(x.shape) - 3}D")(WIDTH, 1, **options)(x)
    layer = rng.choice([layers.LSTM, layers.GRU, layers.SimpleRNN])(WIDTH, **options)
    return (layers.Bidirectional(layer, "sum") if rng.random() < 0.3 else layer)(x)


PARTS = [
    *(convolution, convolution, transposed, pooling, resizing, borders),
    *(residual, excitation, recurrence, channels_first),
    lambda rng, x: layers.Dropout(0.2)(x),
    lambda rng, x: layers.Dense(WIDTH, "tanh")(x),
    lambda rng, x: layers.BatchNormalization(epsilon=0.1)(x),
    lambda rng, x: layers.GroupNormalization(2, epsilon=0.1)(x),
]


def steps(seed, is_tiled):
    """Returns the outputs, the gradients and the weights after a step, and the model."""
    rng = random.Random(seed)
    keras.utils.set_random_seed(seed)
    shape = [rng.choice([1, 2, 9]), rng.randint(150, 190), *rng.choice(OTHER_AXES), WIDTH]
    known = [None if axis < 2 and rng.random() < 0.3 else n for axis, n in enumerate(shape)]
    y = residual(rng, given := keras.Input(batch_shape=known))
    for part in rng.choices(PARTS, k=4):
        y = part(rng, y)
    model = keras.Model(given, y)
    layer = bb.Tiled(model, rng.randint(3, 40)) if is_tiled else model

    @tf.function(input_signature=[tf.TensorSpec(known)])
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
            loss = tf.reduce_sum(tf.sin(y))
        return y, tape.gradient(loss, [x, *model.trainable_weights])

    y, (of_input, *of_weights) = step(np.random.default_rng(0).normal(size=shape).astype("float32"))
    joined = [np.concatenate([np.ravel(x) for x in xs]) for xs in (of_weights, model.weights)]
    return [y, of_input, *joined], model


def cases():
    asked = os.environ.get("GENERATED_SEEDS")
    samples = {asked: []} if asked else {QUICK_SEEDS: [], SLOW_SEEDS: [pytest.mark.slow]}
    return [pytest.param(n, marks=marks) for x, marks in samples.items() for n in seeds_in(x)]


@pytest.mark.parametrize("seed", cases())
def test_tiles_do_not_change_the_step(seed, monkeypatch):
    monkeypatch.setattr(spatial_stages, "LONG_SIDE", 2)
    ours, model = steps(seed, is_tiled=True)
    for x, plain in zip(ours, steps(seed, is_tiled=False)[0], strict=True):
        assert np.abs(x - plain).max() <= 2e-4 * np.abs(plain).max()
    assert [report.granularity for report in block_reports(model).values()] == ["tiled"]
