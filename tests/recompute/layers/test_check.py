import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.tiling import program_cache

X = np.random.default_rng(0).normal(size=(512, 8)).astype("float32")


def deep_model():
    blocks = [keras.Sequential([layers.Dense(512, "tanh"), layers.Dense(8)]) for _ in range(10)]
    first = keras.Sequential([layers.Dropout(0.1), layers.BatchNormalization()])
    return keras.Sequential([keras.Input([8]), first, *blocks])


@pytest.mark.parametrize("how", ["eager", "function", "jit_compile"])
@pytest.mark.xdist_group("memory")
def test_reports_agreement_and_the_saving_and_changes_nothing(how, assert_same):
    model = deep_model()
    before = [v.numpy() for v in model.variables]
    report = bb.check_recomputation(model, X, select=keras.Sequential, mode=how)
    assert report.ok and report.gradient_difference < 1e-5, report
    assert report.plain_bytes > 2.5 * report.recomputed_bytes > 0, report
    assert_same([v.numpy() for v in model.variables], before, 0)
    assert type(model.layers[0]) is keras.Sequential


class Moody(layers.Layer):
    """Behaves differently once it has been replayed, in a way that no replay can notice."""

    def build(self, _):
        self.w = self.add_weight(shape=(), initializer="ones", name="w")
        self.replays = self.add_weight(
            shape=(), initializer="zeros", name="replays", trainable=False
        )

    def call(self, x):
        context = bb.get_recompute_context()
        if context and context.is_recomputing:
            self.replays.assign_add(1.0)
            return x * (self.w + self.w - tf.stop_gradient(self.w))
        return x * self.w


def test_reports_a_difference():
    model = keras.Sequential([keras.Input([8]), bb.Recompute(Moody(name="moody"))])
    model.compile(loss="mse")
    report = bb.check_recomputation(model, X[:4], X[4:8], mode="eager")
    assert not report.ok and "DIFFERENT" in str(report)
    assert report.gradient_difference == pytest.approx(1.0)
    assert report.worst_weight.endswith("moody/w")
    assert list(report.state_differences.values()) == [1.0]


def test_refuses_a_check_that_could_not_fail():
    with pytest.raises(ValueError, match="Nothing .* is recomputed"):
        bb.check_recomputation(deep_model(), X[:4], mode="eager")


@pytest.mark.slow
def test_a_tiled_bias_in_bfloat16_is_not_blamed_for_the_plain_steps_rounding(uncompiled):
    half, ids = {"dtype": "mixed_bfloat16"}, np.random.default_rng(0).integers(0, 3, (2, 2, 600))
    embedding, head = layers.Embedding(3, 4, **half), layers.Dense(16, **half)
    model = keras.Sequential([keras.Input([600], dtype="int32"), embedding, head])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert bb.check_recomputation(model, *ids, granularity="tiled").ok


def test_a_fault_is_still_found_in_bfloat16():
    half = {"dtype": "mixed_bfloat16"}
    model = keras.Sequential([keras.Input([8]), layers.Dense(2, **half), bb.Recompute(Moody())])
    report = bb.check_recomputation(model, X[:4], mode="eager")
    assert report.gradient_difference > report.tolerance and "moody" in report.worst_weight


class Counting(layers.Layer):
    """Keeps state that Keras does not know of."""

    def __init__(self):
        super().__init__()
        self.calls = tf.Variable(0.0, trainable=False)
        self.noise = tf.random.Generator.from_seed(0)

    def call(self, x):
        return x * self.calls.assign_add(1.0) + self.noise.normal(tf.shape(x))


@pytest.mark.slow
@pytest.mark.parametrize("how, is_built", [("eager", False), ("function", True)])
def test_stateful_layers_are_judged_rightly_and_keep_their_state(how, is_built, assert_same):
    lstm, counting, x = layers.LSTM(3, stateful=True), Counting(), X[:8].reshape(2, 4, 8)
    model = keras.Sequential([lstm, counting])

    def state():
        return [v.numpy() for v in (*lstm.states, counting.calls, counting.noise.state)]

    if is_built:
        model(x)
    before = state() if is_built else [np.zeros([2, 3])] * 2 + [0.0, counting.noise.state.numpy()]
    report = bb.check_recomputation(model, x, select=[layers.LSTM, Counting], mode=how)
    assert report.ok, report
    assert_same(state(), before, 0)


class Touchy(layers.Layer):
    """Its gradient moves by far more than 1e-4 when a weight's last bit does."""

    def build(self, _):
        self.w = self.add_weight(shape=(), initializer="ones", name="w")

    def call(self, x):
        w, context, error = self.w, bb.get_recompute_context(), 3e-4
        if context and context.is_recomputing:  # as if the backward pass rounded differently
            w = w + error * (w - tf.stop_gradient(w))
        return tf.sin(2e4 * x * w) + error


def test_a_difference_within_the_models_own_noise_is_no_fault():
    model = keras.Sequential([keras.Input([8]), bb.Recompute(Touchy())])
    report = bb.check_recomputation(model, X[:4], mode="eager")
    assert report.ok and report.gradient_difference > 1e-4 and "rounding noise" in str(report)


@pytest.mark.parametrize("how", ["eager", "function"])
def test_a_random_layer_that_the_model_does_not_own(how, tmp_path, assert_same):
    outside, noise = layers.Dropout(0.5), tf.random.Generator.from_seed(0)

    class Borrowing(layers.Dense):
        def call(self, x):
            x = outside(super().call(x), training=True) + noise.normal([2])
            tf.summary.scalar("mean", tf.reduce_mean(x), step=0)
            return x + keras.random.normal([2])

    def state():
        return [outside.seed_generator.state.numpy(), noise.state.numpy()]

    model = keras.Sequential([keras.Input([8]), Borrowing(2)])
    before = state()
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        report = bb.check_recomputation(model, X[:4], select=Borrowing, mode=how)
    assert report.ok, report
    assert_same(state(), before, 0)


def test_a_sparse_gradient_that_is_made_dense_is_a_difference(uncompiled, monkeypatch):
    def check():
        program_cache._PROGRAMS.clear()
        return bb.check_recomputation(model, np.ones([2, 3], "int32"), granularity="tiled")

    model = keras.Sequential(
        [keras.Input([3], dtype="int32"), layers.Embedding(4, 2), layers.Dense(2)]
    )
    model = keras.Sequential([keras.Input([3], dtype="int32"), model])
    assert check().ok
    monkeypatch.setattr(program_cache, "mark_lookups", lambda *_: None)
    assert not check().ok
    program_cache._PROGRAMS.clear()


def test_a_step_that_reads_an_iterator_is_refused_before_it_takes_an_item():
    items = iter(tf.data.Dataset.range(9, output_type=tf.float32))

    class Reading(layers.Dense):
        def call(self, x):
            return super().call(x) + next(items)

    model = keras.Sequential([Reading(2)])
    model.layers[0].build((None, 8))
    with pytest.raises(ValueError, match="cannot undo its op IteratorGetNext"):
        bb.check_recomputation(model, X[:4], select=Reading)
    assert next(items) == 0
