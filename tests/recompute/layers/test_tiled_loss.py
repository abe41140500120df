"""Under `fit` and `evaluate`, a wide head runs in tiles together with its loss and metrics."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, metrics, ops

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.runtime.memory import step_memory

WORDS, WIDTH = 30, 4
RNG = np.random.default_rng(0)
IDS, LABELS = RNG.integers(0, 6, (2, 5, 11))
WEIGHTS = RNG.random((5, 11)).astype("float32")
LOGITS = {"from_logits": True}


def functional(activation=None, words=WORDS):
    ids = keras.Input([None], dtype="int32")
    hidden = layers.Embedding(words, WIDTH, mask_zero=True)(ids)
    return keras.Model(ids, layers.Dense(words, activation)(layers.Dropout(0.2)(hidden)))


class Tied(keras.Model):
    """Reads its logits off the embeddings, and caps them, in its own call."""

    def __init__(self, depth=2):
        super().__init__()
        self.table = layers.Embedding(WORDS, WIDTH)
        self.blocks = [
            keras.Sequential(
                [layers.Dense(WIDTH, "tanh", activity_regularizer="l2"), layers.Dropout(0.1)]
            )
            for _ in range(depth)
        ]

    def call(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = block(x)
        return 3 * ops.tanh(ops.matmul(9 * x, ops.transpose(self.table.embeddings)))


def head_report(model):
    (report,) = (r for r in bb.recomputation_report(model) if r.name == "the head and the loss")
    return report


def trained(make, loss, is_tiled, labels=LABELS, weights=WEIGHTS, recomputation=(), **options):
    keras.utils.set_random_seed(0)
    model = make()
    model(IDS)
    accuracies = [metrics.SparseCategoricalAccuracy(), metrics.SparseTopKCategoricalAccuracy(9)]
    options = {
        "weighted_metrics": accuracies,
        "optimizer": keras.optimizers.SGD(0.01 if getattr(loss, "reduction", "") == "sum" else 0.5),
    } | options
    model.compile(loss=loss, **options)
    if is_tiled:
        bb.enable_recomputation(model, granularity="tiled", tile_size=4, **dict(recomputation))
    data = {"x": IDS, "y": labels, "sample_weight": weights, "batch_size": 4, "verbose": 0}
    history = model.fit(**data, epochs=2, shuffle=False).history
    return model, [history, model.evaluate(**data), model.get_weights()]


SPARSE = losses.SparseCategoricalCrossentropy
CASES = {
    "mask and weights": (functional, SPARSE(**LOGITS)),
    "tied and capped": (Tied, SPARSE(**LOGITS, reduction="sum")),
    "one block": (lambda: Tied(1), SPARSE(**LOGITS, ignore_class=2)),
    "softmax": (lambda: functional("softmax"), SPARSE(reduction="mean_with_sample_weight")),
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.slow] * (i > 0)) for i, name in enumerate(CASES)]
)
def test_fit_and_evaluate_give_the_plain_figures(uncompiled, case, assert_same):
    model, ours = trained(*CASES[case], is_tiled=True)
    assert head_report(model).granularity == "tiled", head_report(model)
    assert_same(ours, trained(*CASES[case], is_tiled=False)[1])


@pytest.mark.slow
@pytest.mark.parametrize("way", ["compiled", "jit_compile", "loss scale", "replicas", "one-hot"])
def test_other_ways_to_fit(way, strategy, assert_same):
    def run(is_tiled):
        loss, options = SPARSE(**LOGITS), {"jit_compile": way == "jit_compile"}
        if way == "loss scale":
            keras.mixed_precision.set_global_policy("mixed_float16")
            options["weighted_metrics"] = ["accuracy"]
        if way == "one-hot":
            loss = losses.CategoricalCrossentropy(**LOGITS, label_smoothing=0.1)
            options |= {"labels": np.eye(WORDS)[LABELS], "weighted_metrics": ["accuracy"]}
        with (strategy if way == "replicas" else tf.distribute.get_strategy()).scope():
            return trained(functional, loss, is_tiled, **options)

    model, ours = run(True)
    assert head_report(model).granularity == "tiled", head_report(model)
    assert_same(ours, run(False)[1], 2e-2 if way == "loss scale" else 1e-5)


def over_positions(labels, logits):
    return SPARSE(**LOGITS, reduction=None)(labels, ops.cumsum(ops.cumsum(logits, 0), 1))


def test_the_report_says_what_cannot_be_tiled(uncompiled, assert_same):
    model, ours = trained(functional, over_positions, True)
    assert re.search("Cumsum.* needs all the outputs at once. Reduce", str(head_report(model)))
    assert_same(ours, trained(functional, over_positions, False)[1])


class TwiceHeaded(Tied):
    def __init__(self):
        super().__init__()
        self.head = layers.Dense(WORDS)

    def call(self, ids):
        low = self.table(ids)
        return (self.head(self.blocks[1](self.blocks[0](low))) + self.head(9 * low)) / 2


class Masked(keras.Model):
    """Its one block reads a constant that is too large for a graph to hold as an op."""

    def __init__(self):
        super().__init__()
        self.table, self.head = layers.Embedding(WORDS, WIDTH), layers.Dense(WORDS)
        self.offsets = tf.constant(np.random.default_rng(0).normal(size=(11, WORDS)), "float32")

    def call(self, ids):
        return self.head(self.table(ids)) + self.offsets


@pytest.mark.parametrize("make", [TwiceHeaded, Masked])
def test_each_call_in_a_head_keeps_its_own_inputs(uncompiled, make, assert_same):
    def run(is_tiled):
        select = {"select": (layers.Dense, keras.Sequential)} if make is TwiceHeaded else {}
        return trained(make, SPARSE(**LOGITS), is_tiled, recomputation=select)

    model, ours = run(True)
    assert head_report(model).granularity == "tiled", head_report(model)
    assert_same(ours, run(False)[1])


class Penalized(Masked):
    """Its one block looks words up, and has a second result: a loss of its own."""

    def call(self, ids):
        hidden = self.table(ids)
        self.add_loss(ops.mean(ops.sin(hidden)))
        return self.head(hidden)


def test_a_table_gets_one_row_of_gradient_from_the_head_and_another_loss(uncompiled, assert_same):
    def run(is_tiled):
        return trained(Penalized, SPARSE(**LOGITS), is_tiled, optimizer=keras.optimizers.RMSprop())

    model, ours = run(True)
    assert head_report(model).granularity == "tiled", head_report(model)
    assert_same(ours, run(False)[1])


class Curious(Tied):
    """Its step reports the size of the gradient by the logits, or else only by its weights."""

    def __init__(self, differentiate):
        super().__init__()
        self.differentiate = differentiate

    def train_step(self, data):
        ids, labels, weights = data
        with tf.GradientTape(persistent=True) as tape:
            logits = self(ids, training=True)
            loss = self.compute_loss(ids, labels, logits, weights)
        grads = self.differentiate(tape, loss, logits, self.trainable_weights)
        self.optimizer.apply(grads[: len(self.trainable_weights)], self.trainable_weights)
        size = tf.norm(tf.convert_to_tensor(grads[-1]))
        return self.compute_metrics(ids, labels, logits, weights) | {"size": size}


DIFFERENTIATIONS = {
    "together": lambda tape, loss, y, weights: tape.gradient(loss, [*weights, y]),
    "apart": lambda tape, loss, y, weights: [*tape.gradient(loss, weights), tape.gradient(loss, y)],
    "tf.gradients": lambda _, loss, y, weights: tf.gradients(loss, [*weights, y]),
    "never": lambda tape, loss, _, weights: tape.gradient(loss, weights),
}


@pytest.mark.parametrize(
    "way",
    [pytest.param(x, marks=[pytest.mark.slow] * (i > 1)) for i, x in enumerate(DIFFERENTIATIONS)],
)
def test_a_gradient_by_the_logits(uncompiled, way, assert_same):
    def run(is_tiled):
        return trained(lambda: Curious(DIFFERENTIATIONS[way]), SPARSE(**LOGITS), is_tiled)

    assert_same(run(True)[1], run(False)[1])


def test_a_label_outside_the_vocabulary_is_refused():
    model = functional()
    model.compile("sgd", SPARSE(**LOGITS))
    bb.enable_recomputation(model, granularity="tiled", tile_size=4)
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"(?s)CrossEntropy.* not in \[0, 30\)"
    ):
        model.test_on_batch(IDS, LABELS + 28)


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("step", ["train_on_batch", "test_on_batch"])
def test_the_logits_never_exist_whole(step):
    model, ids = functional(words=4000), np.ones([2, 1024], "int32")
    model.compile("sgd", SPARSE(**LOGITS), weighted_metrics=["accuracy"])
    bb.enable_recomputation(model, granularity="tiled", tile_size=32)
    assert step_memory(lambda: getattr(model, step)(ids, ids)) < 4 * ids.size * 4000 / 8
