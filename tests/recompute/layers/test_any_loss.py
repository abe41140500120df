"""Whatever a step does with a wide tensor, position by position, runs in tiles."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.blocks.reports import block_reports
from bigbird_ckpt.recompute.layers.tiled_loss import NAME
from bigbird_ckpt.recompute.runtime.memory import step_memory

WORDS, WIDTH = 30, 4
LOGITS = {"from_logits": True}
surprise = tf.nn.sparse_softmax_cross_entropy_with_logits


def batch(size, length, words=WORDS):
    return np.random.default_rng(length).integers(0, words, (2, size, length)).astype("int32")


def network(words=WORDS, body=None, head=None):
    ids = keras.Input([None], dtype="int32")
    hidden = (body or layers.Dense(WIDTH, "tanh"))(layers.Embedding(words, WIDTH)(ids))
    return keras.Model(ids, (head or layers.Dense(words))(hidden))


def shifted(ours, _, y):
    return ops.mean(ops.sparse_categorical_crossentropy(y[:, 1:], ours[:, :-1], **LOGITS))


def distilled(ours, theirs, y):
    wanted = ops.log_softmax(theirs / 2)
    divergence = ops.sum(ops.exp(wanted) * (wanted - ops.log_softmax(ours / 2)), -1)
    return ops.mean(4 * divergence + ops.sparse_categorical_crossentropy(y, ours, **LOGITS))


def preferred(ours, theirs, y):
    def likelihood(logits):
        scores = ops.log_softmax(logits[:, :-1])
        return ops.sum(ops.take_along_axis(scores, y[:, 1:, None], -1), [1, 2])

    gain = likelihood(ours) - likelihood(theirs)
    return ops.mean(ops.softplus(gain[1:] - gain[:1]))


def by_hand(ours, _, y):
    total = tf.reduce_logsumexp(ours, -1)
    return tf.reduce_mean(total - tf.gather(ours, y, batch_dims=2) + 0.01 * total**2)


def flattened(ours, _, y):
    return tf.reduce_mean(surprise(tf.reshape(y, [-1]), tf.reshape(ours, [-1, ours.shape[-1]])))


def masked(limit):
    def loss(ours, _, y):
        return tf.reduce_sum(surprise(*(tf.boolean_mask(x, y < limit) for x in (y, ours)))) / 9

    return loss


def halves(ours, _, y):
    first, second = map(surprise, tf.split(y, 2), tf.split(ours, 2))
    return tf.reduce_mean(tf.nn.softplus(first - second))


def smoothed(ours, _, y):
    wanted = tf.one_hot(y, ours.shape[-1])
    return keras.losses.CategoricalCrossentropy(**LOGITS, label_smoothing=0.1)(wanted, ours)


def weighed_by_position(ours, _, y):
    scaled = ours * tf.cast(y[..., None] % 3 + 1, ours.dtype)
    return tf.reduce_mean(surprise(y[:, 2:], tf.nn.log_softmax(scaled)[:, 1:][:, 1:]))


LOSSES = {
    "shifted": shifted,
    "distilled": distilled,
    "preferred": preferred,
    "by hand": by_hand,
    "flattened": flattened,
    "masked": masked(20),
    "all masked": masked(0),
    "halves": halves,
    "smoothed": smoothed,
    "weighed by position": weighed_by_position,
    "squared": lambda ours, theirs, _: tf.reduce_mean((ours - theirs) ** 2),
    "own labels": lambda ours, theirs, _: tf.reduce_mean(surprise(tf.argmax(theirs, -1), ours)),
    "stopped": lambda ours, _, y: tf.reduce_mean(ours * tf.stop_gradient(tf.nn.softmax(ours))),
}
QUICK = ("shifted", "distilled", "preferred")
NAMES = [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in LOSSES]


class Pair(keras.Model):
    """Trains one network, and may compare it with another. It also counts the right guesses."""

    def __init__(self, loss, make=network):
        keras.utils.set_random_seed(0)
        super().__init__()
        self.loss_of, self.ours, self.theirs, self.built = loss, make(), make(), True
        self.accuracy = keras.metrics.SparseCategoricalAccuracy()

    def gradients(self, x, y):
        with tf.GradientTape() as tape:
            logits = self.ours(x, training=True)
            loss = self.loss_of(logits, self.theirs(x), y)
        return loss, logits, tape.gradient(loss, self.ours.trainable_weights)

    def train_step(self, data):
        loss, logits, gradients = self.gradients(*data[:2])
        self.optimizer.apply(gradients, self.ours.trainable_weights)
        self.accuracy.update_state(data[1], logits)
        return {"loss": loss, "accuracy": self.accuracy.result()}


def trained(model, is_tiled, shapes=((4, 11), (2, 7), (4, 13)), **options):
    """Keras leaves the sizes open from the second shape on."""
    model.compile(keras.optimizers.RMSprop(0.01, epsilon=1e-3), **options)
    if is_tiled:
        bb.enable_recomputation(model, granularity="tiled", tile_size=4)
    logs, reasons = [], []
    for shape in shapes:
        block_reports(model).clear()
        logs.append(model.train_on_batch(*batch(*shape), return_dict=True))
        reasons += [x.reason for x in block_reports(model).values() if x.name == NAME]
    return reasons, [logs, model.get_weights()]


def check(make, assert_same, reason="", **options):
    reasons, ours = trained(make(), True, **options)
    assert len(reasons) >= 2 and all(reason in x and bool(reason) == bool(x) for x in reasons)
    assert_same(ours, trained(make(), False, **options)[1])


@pytest.mark.parametrize("name", NAMES)
def test_a_loss_in_the_users_step(uncompiled, name, assert_same):
    check(lambda: Pair(LOSSES[name]), assert_same)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_a_step_that_xla_compiles(name, assert_same):
    check(lambda: Pair(LOSSES[name]), assert_same, jit_compile=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_loss_in_the_users_own_loop(uncompiled, name, assert_same):
    def run(wrap):
        pair = Pair(LOSSES[name])
        loss_of = wrap(lambda x, y: pair.loss_of(pair.ours(x, training=True), pair.theirs(x), y))

        @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)] * 2)
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = loss_of(x, y)
            return loss, tape.gradient(loss, pair.ours.trainable_weights)

        return loss_of, step(*batch(4, 11))

    loss_of, ours = run(lambda f: bb.recompute_grad(f, granularity="tiled", tile_size=4))
    assert [(x.granularity, x.reason) for x in bb.recomputation_report(loss_of)] == [("tiled", "")]
    assert_same(ours, run(lambda f: f)[1])


@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"body": layers.LSTM(WIDTH, return_sequences=True)},
        lambda: {"head": layers.TimeDistributed(layers.Dense(WORDS, "softmax"))},
        lambda: {"head": keras.Sequential([layers.Dense(WORDS), layers.Softmax()])},
    ],
    ids=["after an LSTM", "in TimeDistributed", "with a softmax"],
)
@pytest.mark.slow
def test_other_heads(uncompiled, parts, assert_same):
    def make():
        keras.utils.set_random_seed(0)
        return network(**parts())

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits="head" not in parts())
    # Keras' own TimeDistributed fails at an unknown length.
    check(make, assert_same, loss=loss, shapes=[(4, 11), (2, 11)])


def classifier():
    keras.utils.set_random_seed(0)
    stack = [layers.Embedding(WORDS, WIDTH), layers.GlobalAveragePooling1D(), layers.Dense(1024)]
    return keras.Sequential([keras.Input([None], dtype="int32"), *stack])


def test_many_classes_for_each_example(uncompiled, assert_same):
    check(
        classifier, assert_same, loss=lambda y, logits: surprise(tf.cast(y[:, 0], "int32"), logits)
    )


def test_a_wide_hidden_layer_is_no_head(uncompiled):
    stack = [layers.Embedding(WORDS, WIDTH), layers.Dense(1024), layers.GlobalMaxPooling1D()]
    model = keras.Sequential([*stack, layers.Dense(1)])
    assert not trained(model, True, loss=lambda _, y: y**2)[0]


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_unknown_size_may_turn_out_to_broadcast(uncompiled, jit_compile, assert_same):
    def run(is_tiled):
        keras.utils.set_random_seed(0)
        (model := network()).compile("sgd", "mse", jit_compile=jit_compile)
        if is_tiled:
            bb.enable_recomputation(model, granularity="tiled", tile_size=4)
        for length, targets in ((11, 11), (7, 7), (7, 1)):
            loss = model.train_on_batch(batch(2, length)[0], np.ones([2, targets, WORDS]))
        return loss, model.get_weights()

    assert_same(run(True), run(False))


class Accumulating(Pair):
    def train_step(self, data):
        def add(start, totals, _):
            loss, logits, gradients = self.gradients(data[0][start::2], data[1][start::2])
            self.accuracy.update_state(data[1][start::2], logits)
            gradients = map(tf.convert_to_tensor, gradients)
            return start + 1, list(map(tf.add, totals, gradients)), loss

        zeros = [tf.zeros_like(w) for w in self.ours.trainable_weights]
        _, totals, loss = tf.while_loop(lambda start, *_: start < 2, add, (0, zeros, 0.0))
        self.optimizer.apply(totals, self.ours.trainable_weights)
        return {"loss": loss, "accuracy": self.accuracy.result()}


class Paused(Pair):
    def gradients(self, x, y):
        with tf.GradientTape() as tape:
            logits = self.ours(x, training=True)
            with tape.stop_recording():
                wanted = 3 * logits
            loss = self.loss_of(logits, wanted, y)
        return loss, logits, tape.gradient(loss, self.ours.trainable_weights)


class Penalized(Pair):
    def gradients(self, x, y):
        with tf.GradientTape() as tape:
            loss, logits, gradients = super().gradients(x, y)
            loss += tf.reduce_sum(gradients[-2] ** 2)
        return loss, logits, tape.gradient(loss, self.ours.trainable_weights)


class PenalizedOnOneTape(Pair):
    def gradients(self, x, y):
        with tf.GradientTape(persistent=True) as tape:
            logits = self.ours(x, training=True)
            loss = self.loss_of(logits, self.theirs(x), y)
            loss += tf.reduce_sum(tape.gradient(loss, self.ours.trainable_weights[-1]) ** 2)
        return loss, logits, tape.gradient(loss, self.ours.trainable_weights)


class Decorated(Pair):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)


class Asserting(Pair):
    def gradients(self, x, y):
        loss, logits, gradients = super().gradients(x, y)
        tf.debugging.assert_greater(loss, 0.0)
        return loss, logits, gradients


@pytest.mark.parametrize(
    "step, reason",
    [
        (Accumulating, ""),
        (Paused, ""),
        (Decorated, ""),
        (PenalizedOnOneTape, "needs all the outputs"),
        pytest.param(Asserting, "", marks=pytest.mark.slow),
        pytest.param(Penalized, "needs all the outputs", marks=pytest.mark.slow),
    ],
)
def test_other_steps(uncompiled, step, reason, assert_same):
    check(lambda: step(distilled), assert_same, reason)


@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize(
    "name", [NAMES[0], *(pytest.param(x, marks=pytest.mark.slow) for x in QUICK[1:])]
)
def test_the_one_line_never_holds_the_logits(name):
    model, (x, y) = Pair(LOSSES[name], lambda: network(8000)), batch(2, 2048, 8000)
    model.compile("sgd")
    bb.enable_recomputation(model)
    assert step_memory(lambda: model.train_on_batch(x, y)) < 4 * x.size * 8000 / 2
