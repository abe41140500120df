"""`check_recomputation` on an emulated GPU, which rounds the operands of products to TF32."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.graphs import tracing
from bigbird_ckpt.recompute.layers import check
from bigbird_ckpt.recompute.runtime import internals, precision
from bigbird_ckpt.recompute.tiling import compiled, program_cache, programs

X = np.random.default_rng(0).normal(size=(1, 8, 8)).astype("float32")
uses_tf32 = tf.config.experimental.tensor_float_32_execution_enabled


def rounded(x):
    """Keeps 10 bits of the mantissa. The gradient passes unchanged."""
    bits = tf.bitcast(tf.stop_gradient(x), tf.int32)
    near = tf.bitcast(tf.bitwise.bitwise_and(bits + 2**12, -(2**13)), tf.float32)
    return x + tf.stop_gradient(near - x)


@pytest.fixture(autouse=True)
def _gpu(monkeypatch):
    """A function keeps the setting under which it was traced, as a compiled program does."""
    create = getattr(tf.Graph, internals.CREATE_OP)

    def create_rounding(graph, op_type, inputs, *args, **kwargs):
        is_run = getattr(graph, "name", None) != tracing._GRAPH_NAME  # which tiling only reads
        if op_type in ("MatMul", "BatchMatMulV2", "Einsum") and is_run and uses_tf32():
            inputs = [rounded(x) if x.dtype == tf.float32 else x for x in inputs]
        return create(graph, op_type, inputs, *args, **kwargs)

    monkeypatch.setattr(tf.Graph, internals.CREATE_OP, create_rounding)
    monkeypatch.setattr(precision, "has_accelerator", lambda: True)
    monkeypatch.setattr(program_cache, "_PROGRAMS", type(program_cache._PROGRAMS)())
    yield
    tf.config.experimental.enable_tensor_float_32_execution(True)


class Attention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 4)

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, x):
        return self.attention(x, x, use_causal_mask=True)


def tiled_model():
    model = keras.Sequential([keras.Input(X.shape[1:]), Attention()])
    bb.enable_recomputation(model, Attention, granularity="tiled", tile_size=4)
    return model


def gradients(model):
    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sin(model(x, training=True)))
        return tape.gradient(loss, model.trainable_weights)

    return step(tf.constant(X))


def test_a_right_model_is_the_same_only_because_tf32_is_off(monkeypatch):
    model = tiled_model()
    report = bb.check_recomputation(model, X)
    assert report.ok and report.gradient_difference < 1e-5 and uses_tf32(), report
    monkeypatch.setattr(check, "without_tf32", contextlib.nullcontext)
    report = bb.check_recomputation(model, X)
    assert not report.ok, report


def test_the_programs_of_earlier_training_are_neither_used_nor_replaced(assert_same):
    before = gradients(model := tiled_model())
    report = bb.check_recomputation(model, X)
    assert report.ok and report.gradient_difference < 1e-5, report
    assert_same(gradients(model), before, 0)


@pytest.mark.parametrize("order", [(True, False, True), (False, True, False)])
def test_a_compiled_region_follows_the_setting_whichever_came_first(order):
    region = compiled.CompiledRegion(lambda inputs, *_: inputs["x"] @ inputs["x"])
    x = tf.constant([[1 + 2**-11 - 2**-13]])
    for rounds in order:
        with contextlib.nullcontext() if rounds else precision.without_tf32():
            assert (float(region({"x": x}, {}, {})[0, 0]) == 1) == rounds


class SlightlyWrong(layers.Dense):
    """Its replay has gradients that are off by about as much as TF32 rounds."""

    def call(self, x):
        context, y = bb.get_recompute_context(), super().call(x)
        slope = 5e-4 * (y - tf.stop_gradient(y))
        return y + slope + slope if context and context.is_recomputing else y + slope


def test_a_layer_whose_fault_is_as_small_as_that_rounding_is_reported():
    model = keras.Sequential([keras.Input(X.shape[1:]), bb.Recompute(SlightlyWrong(4))])
    report = bb.check_recomputation(model, X, mode="eager")
    assert not report.ok and report.gradient_difference == pytest.approx(5e-4, rel=0.05)


def test_tiles_with_such_a_fault_are_reported(monkeypatch):
    def slightly_wrong(gradients, *_):
        return tf.nest.map_structure(lambda x: x if x is None else 1.0005 * x, gradients)

    monkeypatch.setattr(programs, "differentiable_again", slightly_wrong)
    report = bb.check_recomputation(tiled_model(), X)
    assert not report.ok and report.gradient_difference == pytest.approx(5e-4, rel=0.05)


@pytest.mark.parametrize("setting", [True, False])
def test_the_users_setting_is_put_back_after_an_error_too(setting):
    tf.config.experimental.enable_tensor_float_32_execution(setting)
    function = tf.function(lambda: tf.constant(1))
    trace = function.get_concrete_function()
    with pytest.raises(ValueError, match="Nothing .* is recomputed"):
        bb.check_recomputation(keras.Sequential([keras.Input(X.shape[1:]), layers.Dense(2)]), X)
    assert uses_tf32() == setting and function.get_concrete_function() is trace


def test_a_cpu_compiles_nothing_again(monkeypatch):
    monkeypatch.setattr(precision, "has_accelerator", lambda: False)
    function = tf.function(lambda: tf.constant(1))
    trace = function.get_concrete_function()
    with precision.without_tf32():
        assert function.get_concrete_function() is trace
