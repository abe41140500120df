"""The tables of losses, optimizers and steps, the data, and the run that is compared."""

import keras
import numpy as np
import tensorflow as tf
from keras import losses, metrics, optimizers

from .parts import HEADS

BATCH_SIZES = (4, 4, 3)


def sparse_labels(rng, shape, width):
    return rng.integers(0, width, shape).astype("int32")


def one_hot_labels(rng, shape, width):
    return np.eye(width, dtype="float32")[sparse_labels(rng, shape, width)]


def real_targets(rng, shape, width):
    return rng.normal(size=(*shape, width)).astype("float32")


def smoothed(**options):
    return losses.CategoricalCrossentropy(label_smoothing=0.1, **options)


# Each has the maker of its targets, and the maker of the loss.
LOSSES = {
    "sparse": (sparse_labels, losses.SparseCategoricalCrossentropy),
    "one-hot": (one_hot_labels, losses.CategoricalCrossentropy),
    "smoothed": (one_hot_labels, smoothed),
    "mse": (real_targets, lambda from_logits, **options: losses.MeanSquaredError(**options)),
}
# The factor keeps a sum's gradients about as large as a mean's.
REDUCTIONS = {"sum_over_batch_size": 1.0, "mean_with_sample_weight": 1.0, "sum": 1 / 32}
# By the kind of targets, this makes the metrics of one output.
METRICS = {
    sparse_labels: lambda from_logits: [
        metrics.SparseCategoricalAccuracy(),
        metrics.SparseCategoricalCrossentropy(from_logits=from_logits),
    ],
    one_hot_labels: lambda from_logits: [metrics.CategoricalCrossentropy(from_logits=from_logits)],
    real_targets: lambda _: [metrics.MeanAbsoluteError(), metrics.RootMeanSquaredError()],
}
METRIC_ARGUMENTS = ((), ("metrics",), ("weighted_metrics",), ("metrics", "weighted_metrics"))
SAMPLE_WEIGHTS = ("none", "by example", "by position")

# A small epsilon would blow up the rounding in a gradient that is truly zero, as a key bias's is.
OPTIMIZERS = {
    "sgd": lambda **clip: optimizers.SGD(0.05, momentum=0.9, **clip),
    "adam": lambda **clip: optimizers.Adam(0.01, beta_2=0.9, epsilon=3e-3, **clip),
    "adamw": lambda **clip: optimizers.AdamW(0.01, 0.1, beta_2=0.9, epsilon=3e-3, **clip),
    "rmsprop": lambda **clip: optimizers.RMSprop(0.005, epsilon=1e-4, **clip),
}
CLIPPINGS = {
    "none": {},
    "clipnorm": {"clipnorm": 0.05},
    "global_clipnorm": {"global_clipnorm": 0.2},
    "clipvalue": {"clipvalue": 0.01},
}
EXECUTIONS = {
    "function": {"jit_compile": False},
    "eager": {"jit_compile": False, "run_eagerly": True},
    "jit": {"jit_compile": True},
}


def scaled_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
    return 0.5 * keras.Model.compute_loss(self, x, y, y_pred, sample_weight, training)


def penalized_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
    penalty = sum(tf.reduce_mean(output**2) for output in tf.nest.flatten(y_pred))
    return keras.Model.compute_loss(self, x, y, y_pred, sample_weight, training) + 0.1 * penalty


def own_step(by_logits):
    def train_step(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            outputs = self(x, training=True)
            loss = self.compute_loss(x, y, outputs, weights)
        sources = self.trainable_weights, tf.nest.flatten(outputs) if by_logits else []
        gradients, slopes = tape.gradient(loss, sources)
        logs = {"own_loss": loss}
        if by_logits:  # A softmax's result has no gradient if the loss reads the logits behind it.
            logs["slope"] = tf.linalg.global_norm([tf.zeros([]), *slopes])
            gradients = [tf.scalar_mul(1 / (1 + logs["slope"]), g) for g in gradients]
        self.optimizer.apply(gradients, self.trainable_weights)
        return self.compute_metrics(x, y, outputs, weights) | logs

    return train_step


# These are the methods that the model's class overrides.
STEPS = {
    "stock": {},
    "scaled compute_loss": {"compute_loss": scaled_loss},
    "compute_loss that reads the outputs": {"compute_loss": penalized_loss},
    "own train_step": {"train_step": own_step(by_logits=False)},
    "gradient by the logits": {"train_step": own_step(by_logits=True)},
}


def for_outputs(recipe, make):
    """Calls `make(width, is_by_position)` for each output, and nests the results as they are."""
    made = {name: make(*output) for name, output in HEADS[recipe.head].outputs.items()}
    return made.get("only", made)


def batch(recipe, rng, size, length):
    """Draws from few words, so that they repeat, and pads all examples but the first."""
    ids = rng.integers(1, 7, (size, length)).astype("int32")
    for row in ids[1:]:
        row[rng.integers(2, length) :] = 0

    def targets(width, is_by_position):
        return LOSSES[recipe.loss][0](rng, ids.shape[: 1 + is_by_position], width)

    def weights(_, is_by_position):
        shape = size, length if recipe.sample_weights == "by position" else 1
        return rng.uniform(0.2, 1.5, shape[: 1 + is_by_position]).astype("float32")

    data = ids, for_outputs(recipe, targets)
    return data if recipe.sample_weights == "none" else (*data, for_outputs(recipe, weights))


def batches(recipe):
    """Only the last batch is smaller, and maybe shorter, since each new shape costs a trace."""
    rng = np.random.default_rng(recipe.seed)
    lengths = [recipe.length - (0 if recipe.is_fixed else cut) for cut in (0, 0, 3)]
    return [batch(recipe, rng, *shape) for shape in zip(BATCH_SIZES, lengths, strict=True)]


def dataset(recipe):
    def spec(*arrays):
        sizes = zip(*(x.shape for x in arrays), strict=True)
        return tf.TensorSpec([n[0] if len(set(n)) == 1 else None for n in sizes], arrays[0].dtype)

    made = batches(recipe)
    signature = tf.nest.map_structure(spec, *made)
    data = tf.data.Dataset.from_generator(lambda: iter(made), output_signature=signature)
    return data.apply(tf.data.experimental.assert_cardinality(len(made)))


def compile_model(model, recipe):
    (targets, loss), from_logits = LOSSES[recipe.loss], recipe.activation is None
    options = {"from_logits": from_logits, "reduction": recipe.reduction}
    model.compile(
        OPTIMIZERS[recipe.optimizer](**CLIPPINGS[recipe.clipping]),
        for_outputs(recipe, lambda *_: loss(**options)),
        for_outputs(recipe, lambda *_: REDUCTIONS[recipe.reduction]),
        steps_per_execution=recipe.steps_per_execution,
        **{
            argument: for_outputs(recipe, lambda *_: METRICS[targets](from_logits))
            for argument in recipe.metrics
        },
        **EXECUTIONS[recipe.execution],
    )


def train(model, recipe):
    """Fits and evaluates a compiled model, and returns all that must not depend on the mode."""
    data, steps = dataset(recipe), []
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: steps.append(logs))
    model.fit(data, shuffle=False, verbose=0, callbacks=[note])
    evaluation = model.evaluate(data.take(2), verbose=0, return_dict=True)
    return {
        "the logs of the steps": steps,
        "the weights and other state": [v.numpy() for v in model.variables],
        "the optimizer's variables": [v.numpy() for v in model.optimizer.variables],
        "the evaluation": evaluation,
    }
