"""Work that nobody needs is left out: gradients of frozen weights, and traces of equal blocks."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.graphs import tracing
from bigbird_ckpt.recompute.tiling import program_cache

X = np.random.default_rng(0).normal(size=(2, 10, 8)).astype("float32")


def gradients(model, sources):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(model(X, training=True)))
    return tape.gradient(loss, sources)


def stack():
    keras.utils.set_random_seed(0)
    blocks = [keras.Sequential([layers.Dense(8, "tanh")]) for _ in range(3)]
    model = keras.Sequential([keras.Input([10, 8]), *blocks])
    blocks[0].trainable = blocks[2].trainable = False
    return model


@pytest.mark.parametrize("granularity", ["full", "tiled"])
def test_frozen_weights_and_what_lies_below_get_no_gradient(
    uncompiled, granularity, replays, assert_same
):
    model, plain = stack(), stack()
    bb.enable_recomputation(model, keras.Sequential, granularity)
    ours = gradients(model, model.weights)
    assert [grad is not None for grad in ours] == [w.trainable for w in model.weights]
    assert_same(ours[2:4], gradients(plain, plain.trainable_weights))
    assert len(replays) == (2 if granularity == "full" else 0)


def test_a_frozen_weight_does_not_take_the_gradient_of_a_tf_variable(uncompiled, assert_same):
    class Mixed(layers.Layer):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(8, use_bias=False, trainable=False)
            self.scale = tf.Variable(2.0)

        def call(self, x):
            return self.dense(x) * self.scale

    plain = Mixed()
    assert_same(gradients(bb.Tiled(plain, 4), plain.scale), gradients(plain, plain.scale))


@pytest.mark.parametrize(
    "make", [lambda: layers.Dense(12), lambda: layers.EinsumDense("btw,whd->bthd", (None, 3, 4))]
)
def test_lora_never_forms_a_tensor_of_the_kernels_size(uncompiled, make, compare_tiled):
    def with_lora():
        layer = make()
        layer.build(X.shape)
        layer.enable_lora(2, lora_alpha=5, b_initializer="random_normal")
        return layer

    program_cache._PROGRAMS.clear()
    compare_tiled(with_lora, [X])
    (program,) = program_cache._PROGRAMS.values()
    products = [n for n in program.stages.computation.nodes if n.type == "Contraction"]
    assert len(products) == 3 and all(node.outputs[0].is_activation for node in products)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantized_layers_are_tiled(uncompiled, quantization, compare_tiled):
    def make():
        dense, heads = layers.Dense(8), layers.EinsumDense("btw,whd->bthd", (None, 2, 4))
        model = keras.Sequential([keras.Input([10, 8]), dense, heads])
        model.quantize(quantization)
        dense.enable_lora(2, b_initializer="random_normal")
        return model

    assert {block.granularity for block in compare_tiled(make, [X])} == {"tiled"}


def test_equal_library_layers_share_a_trace(uncompiled, compare_tiled, monkeypatch):
    traced, trace = [], tracing._trace

    def noted(call, given, called, *options):
        if threading.current_thread() is threading.main_thread():  # The planner has another.
            traced.append(called[0].name)
        return trace(call, given, called, *options)

    monkeypatch.setattr(tracing, "_trace", noted)

    def make():
        x = inputs = keras.Input([10], dtype="int32")
        x = layers.Embedding(5, 8, mask_zero=True, name="table")(x)
        for name, rate in zip("abcd", (0.1, 0.1, 0.3, 0.1), strict=True):
            x = layers.MultiHeadAttention(2, 4, dropout=rate, name=name)(x, x)
        return keras.Model(inputs, layers.GlobalAveragePooling1D(name="pool")(x))

    ids = np.array([[1, 2, 3, 4, 1, 2, 0, 0, 0, 0]] * 2, "int32")
    compare_tiled(make, [ids, ids[:, ::-1]])
    assert traced == ["a", "c"]
