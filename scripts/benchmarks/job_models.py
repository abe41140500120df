"""Training jobs as Keras users write them, at small sizes and with random weights and data."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

VOCABULARY = 16_000
_LOGITS = {"from_logits": True}


class Job(NamedTuple):
    """A model, and a function that trains it for one step."""

    model: keras.Model
    step: Callable[[], Any]


def floats(*shape: int) -> tf.Tensor:
    return tf.random.stateless_normal(shape, [len(shape), shape[-1]])


def whole_numbers(limit: int, *shape: int) -> tf.Tensor:
    return tf.random.stateless_uniform(shape, [len(shape), shape[-1]], 1, limit, tf.int32)


def under_fit(model: keras.Model, x: Any, y: Any = None, loss: Any = None, **options: Any) -> Job:
    model.compile(keras.optimizers.SGD(0.1), loss, jit_compile=False, **options)
    return Job(model, functools.partial(model.train_on_batch, x, y))


def sparse_loss() -> keras.Loss:
    return keras.losses.SparseCategoricalCrossentropy(**_LOGITS)


class OwnStep(keras.Model):
    """Has no `call`. Its step trains the first of its networks on `loss_of(*networks, x, y)`."""

    def __init__(self, loss_of: Callable[..., tf.Tensor], *networks: keras.Model) -> None:
        super().__init__()
        self.loss_of, self.networks, self.built = loss_of, list(networks), True

    def train_step(self, data: Any) -> dict[str, Any]:
        weights = self.networks[0].trainable_weights
        with tf.GradientTape() as tape:
            loss = self.loss_of(*self.networks, *data[:2])
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return {"loss": loss}


def small_llama(trainable: bool = True) -> keras.Model:
    from keras_hub import models

    sizes = {"num_layers": 2, "num_query_heads": 2, "num_key_value_heads": 2, "hidden_dim": 32}
    backbone = models.Llama3Backbone(VOCABULARY, intermediate_dim=64, dtype="float32", **sizes)
    model = models.Llama3CausalLM(backbone, preprocessor=None)
    model.trainable = trainable
    return model


def text() -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """Returns two sequences of 512 tokens, and the token that follows each."""
    ids = whole_numbers(VOCABULARY, 2, 513)
    return {"token_ids": ids[:, :-1], "padding_mask": tf.ones([2, 512], tf.bool)}, ids[:, 1:]


def language_model() -> Job:
    return under_fit(small_llama(), *text(), sparse_loss())


class StockTransformer:
    """Keras' own layers, which a functional model or a subclassed one calls one by one."""

    def __init__(self) -> None:
        self.ends = [layers.Embedding(VOCABULARY, 16), layers.Dense(VOCABULARY)]
        self.blocks = [
            [layers.MultiHeadAttention(2, 8), layers.Dense(64, "gelu"), layers.Dense(16)]
            + [layers.LayerNormalization() for _ in range(2)]
            for _ in range(2)
        ]

    def logits(self, ids: Any) -> Any:
        hidden = self.ends[0](ids)
        for attend, widen, narrow, *norms in self.blocks:
            hidden = norms[0](hidden + attend(hidden, hidden, use_causal_mask=True))
            hidden = norms[1](hidden + narrow(widen(hidden)))
        return self.ends[1](hidden)


def flat_language_model() -> Job:
    given, ids = keras.Input([1024], dtype="int32"), whole_numbers(VOCABULARY, 2, 1024)
    return under_fit(keras.Model(given, StockTransformer().logits(given)), ids, ids, sparse_loss())


def subclassed_language_model() -> Job:
    parts, ids = StockTransformer(), whole_numbers(VOCABULARY, 2, 1024)

    class Subclassed(keras.Model):
        def call(self, ids: tf.Tensor) -> tf.Tensor:
            return parts.logits(ids)

    model = Subclassed()
    model.parts = [parts.ends, parts.blocks]
    model(ids[:, :4])
    return under_fit(model, ids, ids, sparse_loss())


def shifted_loss() -> Job:
    def of_next_token(ids: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return ops.sparse_categorical_crossentropy(ids[:, 1:], logits[:, :-1], **_LOGITS)

    x, _ = text()
    return under_fit(small_llama(), x, x["token_ids"], of_next_token)


def distillation() -> Job:
    class Student(keras.Model):
        def call(self, x: Any) -> tf.Tensor:
            return self.pair[0](x)

        def compute_loss(self, x: Any, y: Any, y_pred: Any, *_: Any, **__: Any) -> tf.Tensor:
            ours, theirs = (
                ops.log_softmax(z / 2) for z in (y_pred, self.pair[1](x, training=False))
            )
            soft = 4 * ops.sum(ops.exp(theirs) * (theirs - ours), -1)
            return ops.mean(soft + ops.sparse_categorical_crossentropy(y, y_pred, **_LOGITS))

    model = Student()
    model.pair, model.built = [small_llama(), small_llama(trainable=False)], True
    return under_fit(model, *text())


def preferences() -> Job:
    """Direct preference optimization, in which the first sequence is preferred to the second."""

    def loss_of(policy: keras.Model, reference: keras.Model, x: Any, y: tf.Tensor) -> tf.Tensor:
        def surprise(logits: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits), 1)

        gain = surprise(reference(x, training=False)) - surprise(policy(x, training=True))
        return tf.nn.softplus(0.1 * (gain[1] - gain[0]))

    return under_fit(OwnStep(loss_of, small_llama(), small_llama(trainable=False)), *text())


def vision_and_language() -> Job:
    from keras_hub import models

    vision = {"patch_size": 4, "num_heads": 2, "hidden_dim": 32, "num_layers": 2}
    vision = {f"vit_{name}": size for name, size in (vision | {"intermediate_dim": 64}).items()}
    backbone = models.PaliGemmaBackbone(
        VOCABULARY, 128, 2, 2, 1, 32, 64, 16, dtype="float32", **vision
    )
    ids = whole_numbers(VOCABULARY, 2, 256)
    x = dict.fromkeys(["padding_mask", "response_mask"], tf.ones_like(ids))
    x |= {"images": floats(2, 128, 128, 3), "token_ids": ids}
    return under_fit(models.PaliGemmaCausalLM(None, backbone), x, ids, sparse_loss())


def segformer() -> Job:
    from keras_hub import models

    stages = {"depths": [2, 2], "num_heads": [1, 2], "sr_ratios": [4, 2], "strides": [4, 2]}
    stages = {f"layerwise_{name}": x for name, x in (stages | {"patch_sizes": [7, 3]}).items()}
    encoder = models.MiTBackbone(
        num_layers=2,
        hidden_dims=[16, 32],
        max_drop_path_rate=0.1,
        image_shape=(192, 192, 3),
        **stages,
    )
    model = models.SegFormerImageSegmenter(models.SegFormerBackbone(encoder, 64), 150)
    labels = whole_numbers(150, 2, 192, 192)
    return under_fit(model, floats(2, 192, 192, 3), labels, sparse_loss(), metrics=[])


def volume() -> Job:
    """A 3D U-Net of four levels, with instance normalization and the Dice loss."""

    def twice(x: Any, width: int) -> Any:
        for _ in range(2):
            x = layers.GroupNormalization(-1)(layers.Conv3D(width, 3, padding="same")(x))
            x = layers.LeakyReLU(0.01)(x)
        return x

    def level(x: Any, width: int) -> Any:
        x = twice(x, width)
        if width == 64:
            return x
        below = layers.Conv3DTranspose(width, 2, 2)(level(layers.MaxPool3D()(x), 2 * width))
        return twice(layers.Concatenate()([below, x]), width)

    given, scan = keras.Input([96, 96, 96, 1]), floats(1, 96, 96, 96, 1)
    model = keras.Model(given, layers.Conv3D(3, 1, activation="softmax")(level(given, 8)))
    return under_fit(model, scan, tf.one_hot(tf.cast(scan[..., 0] > 0, tf.int32), 3), "dice")


def super_resolution() -> Job:
    convolution = functools.partial(layers.Conv2D, kernel_size=3, padding="same")
    given = keras.Input([None, None, 3])
    features = start = convolution(16)(given)
    for _ in range(8):
        features += convolution(16)(convolution(16, activation="relu")(features))
    larger = layers.Lambda(lambda x: tf.nn.depth_to_space(x, 2))(convolution(64)(features + start))
    model = keras.Model(given, convolution(3)(larger))
    return under_fit(model, floats(1, 512, 512, 3), floats(1, 1024, 1024, 3), "mse")


def wavenet() -> Job:
    causal = functools.partial(layers.Conv1D, 32, 2, padding="causal")
    given = keras.Input([32_000, 1])
    signal, outputs = causal()(given), []
    for dilation in [2**n for n in range(8)] * 2:
        value = causal(dilation_rate=dilation, activation="tanh")(signal)
        gated = value * causal(dilation_rate=dilation, activation="sigmoid")(signal)
        outputs.append(layers.Conv1D(64, 1)(gated))
        signal += layers.Conv1D(32, 1)(gated)
    hidden = layers.Conv1D(64, 1, activation="relu")(layers.ReLU()(layers.Add()(outputs)))
    model = keras.Model(given, layers.Conv1D(256, 1)(hidden))
    return under_fit(model, floats(1, 32_000, 1), whole_numbers(256, 1, 32_000), sparse_loss())


def lstm() -> Job:
    model = keras.Sequential([keras.Input([2000, 8]), layers.LSTM(128), layers.Dense(1)])
    return under_fit(model, floats(32, 2000, 8), floats(32, 1), "mse")


def video() -> Job:
    first, second = (layers.ConvLSTM2D(16, 3, padding="same", return_sequences=True) for _ in "ab")
    last, clips = (
        layers.Conv3D(1, 3, padding="same", activation="sigmoid"),
        floats(4, 40, 32, 32, 1),
    )
    stack = [keras.Input(clips.shape[1:]), first, layers.BatchNormalization(), second, last]
    return under_fit(keras.Sequential(stack), clips, tf.sigmoid(clips), "binary_crossentropy")


def graph_network() -> Job:
    """Four rounds of messages along 60,000 edges between 2000 nodes."""
    senders, receivers = tf.unstack(whole_numbers(2000, 2, 60_000))

    class Round(layers.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.on_edges = keras.Sequential([layers.Dense(64, "swish"), layers.Dense(32)])
            self.on_nodes = layers.Dense(32, "swish")

        def call(self, nodes: tf.Tensor) -> tf.Tensor:
            pairs = tf.concat([tf.gather(nodes, ends) for ends in (senders, receivers)], 1)
            received = tf.math.unsorted_segment_mean(self.on_edges(pairs), receivers, 2000)
            return nodes + self.on_nodes(received)

    model = keras.Sequential([*(Round() for _ in range(4)), layers.Dense(1)])
    model(floats(2000, 32))
    return under_fit(model, floats(2000, 32), floats(2000, 1), "mse")


def image_encoder() -> keras.Model:
    model = keras.Sequential([keras.Input([64, 64, 3])])
    for _ in range(6):
        model.add(layers.Conv2D(16, 3, padding="same", activation="swish"))
        model.add(layers.Dropout(0.1))
    model.add(layers.GlobalAveragePooling2D())
    return model


def triplets() -> Job:
    """A loop of the user's own, which calls the model three times in a step."""
    model, optimizer = image_encoder(), keras.optimizers.SGD(1.0)

    @tf.function
    def step(*batches: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            middle, *others = (model(batch, training=True) for batch in batches)
            near, far = (tf.reduce_mean((middle - other) ** 2) for other in others)
            loss = near - far
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return Job(model, functools.partial(step, *(floats(16, 64, 64, 3) + n for n in range(3))))


def slope(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `function(x)` and its gradient."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return y, tape.gradient(y, x)


def gradient_penalty() -> Job:
    def loss_of(critic: keras.Model, images: tf.Tensor, _: None) -> tf.Tensor:
        scores, by_pixel = slope(functools.partial(critic, training=True), images)
        lengths = tf.norm(tf.reshape(by_pixel, [16, -1]), axis=1)
        return tf.reduce_mean(scores) + 10 * tf.reduce_mean((lengths - 1) ** 2)

    return under_fit(OwnStep(loss_of, image_encoder()), floats(16, 64, 64, 3))


def perceptron(inputs: int, width: int, activation: str, outputs: int) -> keras.Model:
    hidden = [layers.Dense(width, activation) for _ in range(8)]
    return keras.Sequential([keras.Input([inputs]), *hidden, layers.Dense(outputs)])


def physics() -> Job:
    """The residual of Burgers' equation at 10,000 points of space and time."""

    def loss_of(network: keras.Model, points: tf.Tensor, _: None) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(points)
            speed, first = slope(functools.partial(network, training=True), points)
            in_space, in_time = tf.split(first, 2, 1)
        curvature = tape.gradient(in_space, points)[:, :1]
        return tf.reduce_mean((in_time + speed * in_space - 0.1 * curvature) ** 2)

    return under_fit(OwnStep(loss_of, perceptron(2, 64, "tanh", 1)), floats(10_000, 2))


def radiance_field() -> Job:
    """A perceptron on 65,536 points along rays."""
    return under_fit(perceptron(3, 128, "relu", 4), floats(65_536, 3), floats(65_536, 4), "mse")


def variational_autoencoder() -> Job:
    """Its encoder draws noise in its own `call`."""

    class Encoder(keras.Model):
        def __init__(self) -> None:
            super().__init__()
            self.stack = [layers.Conv2D(16, 3, padding="same", activation="gelu") for _ in range(5)]

        def call(self, x: tf.Tensor) -> tf.Tensor:
            mean, spread = tf.split(functools.reduce(lambda y, f: f(y), self.stack, x), 2, -1)
            self.add_loss(tf.reduce_mean(mean**2 + tf.exp(2 * spread) - 2 * spread))
            return mean + tf.exp(spread) * tf.random.normal(tf.shape(mean))

    decoder = [layers.Conv2D(n, 3, padding="same", activation="gelu") for n in (16, 16, 16, 3)]
    model, images = keras.Sequential([Encoder(), *decoder]), floats(16, 96, 96, 3)
    model(images[:1])
    return under_fit(model, images, images, "mse")


def mobile_network() -> Job:
    model = keras.applications.MobileNetV2((128, 128, 3), weights=None, classes=10)
    return under_fit(
        model, floats(8, 128, 128, 3), whole_numbers(10, 8), "sparse_categorical_crossentropy"
    )


JOBS: dict[str, Callable[[], Job]] = {
    job.__name__: job
    for job in (
        *(language_model, flat_language_model, subclassed_language_model, shifted_loss),
        *(distillation, preferences, vision_and_language, segformer, volume, super_resolution),
        *(wavenet, lstm, video, graph_network, triplets, gradient_penalty, physics),
        *(radiance_field, variational_autoencoder, mobile_network),
    )
}


def flat_weights(model: keras.Model) -> np.ndarray:
    return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])
