"""Varied Keras models with random weights, each with a batch, for `benchmark_budgets.py`."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from bigbird_ckpt.recompute.blocks import running, stacks
from bigbird_ckpt.recompute.planning import trials
from bigbird_ckpt.recompute.replay import region
from bigbird_ckpt.recompute.runtime.structures import map_tensors, tensors_in

Example = tuple[keras.Model, Any]
_RANDOM = np.random.default_rng(0)


def images(batch: int, size: int) -> tf.Tensor:
    return tf.constant(_RANDOM.random((batch, size, size, 3), "float32"))


def ids(batch: int, length: int) -> tf.Tensor:
    return tf.constant(_RANDOM.integers(1, 500, (batch, length), "int32"))


def application(name: str, batch: int, size: int) -> Example:
    model = getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3))
    return model, images(batch, size)


def unet() -> Example:
    """Three levels with skip connections, and attention on the two lowest."""

    def block(x: Any, width: int) -> Any:
        x = y = layers.Conv2D(width, 1)(x)
        for _ in range(2):
            y = layers.Activation("swish")(layers.GroupNormalization(8)(y))
            y = layers.Conv2D(width, 3, padding="same")(y)
        x = x + y
        if x.shape[1] > 32:
            return x
        flat = layers.LayerNormalization()(layers.Reshape((-1, width))(x))
        return x + layers.Reshape(x.shape[1:])(layers.MultiHeadAttention(2, 16)(flat, flat))

    x, skips = (inputs := keras.Input((64, 64, 3))), []
    for width in (16, 32):
        skips.append(x := block(x, width))
        x = layers.AveragePooling2D(2)(x)
    x = block(x, 64)
    for skip in reversed(skips):
        x = block(layers.Concatenate()([layers.UpSampling2D()(x), skip]), skip.shape[-1])
    return keras.Model(inputs, layers.Conv2D(3, 1)(x)), images(8, 64)


class TransformerBlock(layers.Layer):
    """Attention, and then a feed-forward network or a softly routed mixture of them."""

    def __init__(self, width: int, experts: int = 1) -> None:
        super().__init__()
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.attention, self.dropout = layers.MultiHeadAttention(4, width // 4), layers.Dropout(0.1)
        self.experts = [
            keras.Sequential([layers.Dense(4 * width, "gelu"), layers.Dense(width)])
            for _ in range(experts)
        ]
        self.router = layers.Dense(experts, "softmax") if experts > 1 else None

    def call(self, x: Any) -> Any:
        y = self.norms[0](x)
        x = x + self.dropout(self.attention(y, y))
        y = self.norms[1](x)
        shares = ops.ones_like(y[..., :1]) if self.router is None else self.router(y)
        return x + sum(shares[..., n, None] * expert(y) for n, expert in enumerate(self.experts))


def transformer(depth: int = 6, experts: int = 1, length: int = 512) -> Example:
    x = layers.Embedding(500, 128)(inputs := keras.Input((length,), dtype="int32"))
    for _ in range(depth):
        x = TransformerBlock(128, experts)(x)
    return keras.Model(inputs, layers.Dense(2)(ops.mean(x, 1))), ids(4, length)


class SwinBlock(layers.Layer):
    """Attention in windows of 4 by 4, with a bias that a plain `tf.Variable` indexes."""

    def __init__(self, width: int, shift: int) -> None:
        super().__init__()
        self.shift, self.norms = shift, [layers.LayerNormalization() for _ in range(2)]
        self.projections, self.output_layer = layers.Dense(3 * width), layers.Dense(width)
        self.mlp = keras.Sequential([layers.Dense(4 * width, "gelu"), layers.Dense(width)])
        self.table = self.add_weight((49,), "normal")
        rows, columns = np.divmod(np.arange(16), 4)
        offsets = 7 * (rows[:, None] - rows + 3) + columns[:, None] - columns + 3
        self.offsets = tf.Variable(offsets, trainable=False)

    def call(self, x: Any) -> Any:
        _, size, _, width = x.shape
        y = tf.roll(self.norms[0](x), [-self.shift] * 2, [1, 2])
        y = tf.transpose(tf.reshape(y, [-1, size // 4, 4, size // 4, 4, width]), [0, 1, 3, 2, 4, 5])
        q, k, v = tf.split(self.projections(tf.reshape(y, [-1, 16, width])), 3, -1)
        scores = tf.matmul(q, k, transpose_b=True) + tf.gather(self.table, self.offsets)
        y = tf.reshape(tf.nn.softmax(scores) @ v, [-1, size // 4, size // 4, 4, 4, width])
        y = tf.reshape(tf.transpose(y, [0, 1, 3, 2, 4, 5]), [-1, size, size, width])
        x = x + self.output_layer(tf.roll(y, [self.shift] * 2, [1, 2]))
        return x + self.mlp(self.norms[1](x))


def swin() -> Example:
    x = inputs = keras.Input((64, 64, 3))
    for width in (32, 64):
        x = layers.Conv2D(width, 2, 2)(x)
        for shift in (0, 2, 0, 2):
            x = SwinBlock(width, shift)(x)
    return keras.Model(inputs, layers.Dense(10)(ops.mean(x, (1, 2)))), images(8, 64)


class VAE(keras.Model):
    """It has a `train_step` and no `call`."""

    def __init__(self) -> None:
        super().__init__()

        def convolutions(count: int) -> list[layers.Layer]:
            return [layers.Conv2D(16, 3, padding="same", activation="gelu") for _ in range(count)]

        down = [*convolutions(5), layers.AveragePooling2D(8), layers.Conv2D(8, 1)]
        up = [layers.UpSampling2D(8), *convolutions(5), layers.Conv2D(3, 1)]
        self.encoder = keras.Sequential([keras.Input((64, 64, 3)), *down])
        self.decoder = keras.Sequential([keras.Input((8, 8, 4)), *up])
        self.seeds = keras.random.SeedGenerator(0)
        self.compile("sgd")

    def train_step(self, x: Any) -> dict[str, Any]:
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(x), 2, -1)
            noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
            decoded = self.decoder(mean + ops.exp(log_variance / 2) * noise)
            divergence = ops.mean(ops.exp(log_variance) + mean**2 - 1 - log_variance) / 2
            loss = ops.mean((decoded - x) ** 2) + divergence
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def vit() -> Example:
    import keras_hub

    return keras_hub.models.ViTBackbone((128, 128, 3), 8, 6, 4, 64, 256), images(4, 128)


def whisper() -> Example:
    import keras_hub

    model = keras_hub.models.WhisperBackbone(500, 3, 4, 64, 256, max_encoder_sequence_length=1000)
    features = tf.constant(_RANDOM.random((2, 1000, 80), "float32"))
    tokens = {"decoder_token_ids": ids(2, 64), "decoder_padding_mask": tf.ones((2, 64), "int32")}
    return model, {"encoder_features": features, **tokens}


def llama() -> Example:
    import keras_hub

    model = keras_hub.models.LlamaBackbone(500, 6, 4, 64, 256, 2)
    return model, {"token_ids": ids(2, 512), "padding_mask": tf.ones((2, 512), "int32")}


def mixer() -> Example:
    """A flat network of dense layers, norms and activations."""
    x = layers.Dense(128)(inputs := keras.Input((256, 16)))
    for _ in range(8):
        x = x + layers.Dense(128)(layers.Dense(512, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(inputs, x), tf.constant(_RANDOM.random((8, 256, 16), "float32"))


@contextlib.contextmanager
def regions_made_by(checkpoint: Callable[..., Any]) -> Iterator[None]:
    """Has another library's `checkpoint`, which takes only tensors, make each of our regions.

    The planner is left alone, so that the regions are those which it chooses for ours.
    """

    def run_region(function: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> Any:
        if threading.current_thread().name.startswith(trials.THREAD):
            return region.run_region(function, args, kwargs, *more, **options)
        layout: list[Any] = []

        def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
            given = iter(tensors)
            filled = map_tensors(
                lambda x: next(given) if x.dtype.is_floating else x, (args, kwargs)
            )
            layout[:] = [function(*filled[0], **filled[1])]
            return tensors_in(layout)

        floats = [x for x in tensors_in([args, kwargs]) if x.dtype.is_floating]
        outputs = iter(tf.nest.flatten((checkpoint(flat) if floats else flat)(*floats)))
        return map_tensors(lambda _: next(outputs), layout[0])

    with (
        mock.patch.object(running, "run_region", run_region),
        mock.patch.object(stacks, "run_region", run_region),
    ):
        yield


MODELS: dict[str, Callable[[], Example]] = {
    "ResNet50": lambda: application("ResNet50", 16, 224),
    "MobileNet": lambda: application("MobileNet", 8, 128),
    "VGG16": lambda: (keras.applications.VGG16(False, None), images(8, 96)),
    "U-Net": unet,
    "transformer": transformer,
    "experts": lambda: transformer(4, 4, 256),
    "Swin": swin,
    "VAE": lambda: (VAE(), images(16, 64)),
    "ViT": vit,
    "Whisper": whisper,
    "Llama": llama,
    "dense": mixer,
}
