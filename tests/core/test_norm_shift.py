"""Tiled post-norm layers hand their last norm on: less work, and the same results."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import Recompute
from bigbird_ckpt.core.decoder import PostnormDecoderLayer, PrenormDecoderLayer
from bigbird_ckpt.core.encoder import EncoderStack, PostnormEncoderLayer, PrenormEncoderLayer
from bigbird_ckpt.models.bigbird import norm_shift

PARAMS = {
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "max_encoder_length": 20,
    "attention_type": "original_full",
    "norm_type": "postnorm",
    "skip_padding": True,
}
TILED = {"recompute_tile_size": 8}
X = tf.constant(np.random.default_rng(0).normal(size=(2, 20, 8)), tf.float32)
MASK = np.arange(20) < np.array([[20], [7]])


def gradients(stack):
    with tf.GradientTape() as tape:
        tape.watch(X)
        y = stack(X, MASK, training=True)
        loss = tf.reduce_mean(tf.sin(y)) + sum(stack.losses)
    return y, tape.gradient(loss, [X, *stack.trainable_weights])


def step(params, change=lambda layers: None):
    keras.utils.set_random_seed(0)
    stack, rng = EncoderStack(PARAMS | params), np.random.default_rng(0)
    for weight in stack.trainable_weights:  # so that no two norms are alike
        weight.assign_add(rng.normal(0, 0.3, weight.shape))
    change(stack.encoder_layers)
    return gradients(stack)


@pytest.mark.slow
@pytest.mark.parametrize("norm_before_dropout", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recompute_method": "uniform", "recompute_num_layers": 2},
        {"recompute_granularity": "tiled,none,tiled"},
    ],
    ids=["all", "groups", "first"],
)
def test_each_norm_is_applied_once_and_in_its_place(norm_before_dropout, options, assert_same):
    params = {"norm_before_dropout": norm_before_dropout}
    assert_same(step(params | TILED | options), step(params))


def test_the_backward_pass_has_one_product_less(monkeypatch):
    def products():
        stack = EncoderStack(PARAMS | TILED | {"num_hidden_layers": 1})
        program = tf.function(lambda: gradients(stack), jit_compile=True)
        return program.experimental_get_compiler_ir()("optimized_hlo").count(" dot(")

    shifted = products()
    monkeypatch.setattr(norm_shift, "can_shift", lambda *_: False)
    assert products() == shifted + 1


class Squaring(PostnormEncoderLayer):
    prenorm = False

    def call(self, layer_input, from_mask=None, to_mask=None, training=None, recompute=None):
        masks = {"from_mask": from_mask, "to_mask": to_mask}
        return super().call(layer_input, **masks, training=training, recompute=recompute) ** 2


def test_only_a_class_that_sets_the_marker_itself_is_shifted():
    class Inheriting(PostnormEncoderLayer):
        pass

    class Marked(PostnormEncoderLayer):
        norm_may_shift = True

    kinds = (PostnormEncoderLayer, PrenormEncoderLayer, Inheriting, Marked)
    layers = [kind("original_full", 8, 16, num_attention_heads=2) for kind in kinds]
    layers += [
        kind(8, 16, num_attention_heads=2) for kind in (PostnormDecoderLayer, PrenormDecoderLayer)
    ]
    shifted = [norm_shift.can_shift(layer, layer.second_layer_norm) for layer in layers]
    assert shifted == [True, False, False, True, True, False]


def subclass(layers):
    layers[1] = Squaring.from_config(layers[1].get_config())


def replace_call(layers):
    layers[1].call = lambda *args, call=layers[1].call, **kwargs: call(*args, **kwargs) ** 2


def regularize(layers):
    layers[1].activity_regularizer = keras.regularizers.L2(0.1)


def wrap(layers):
    layers[1] = Recompute(layers[1])


def change_epsilon(layers):
    layers[1].first_layer_norm.epsilon = 0.5


@pytest.mark.slow
@pytest.mark.parametrize("change", [subclass, replace_call, regularize, wrap, change_epsilon])
def test_whatever_reads_a_layers_output_gets_it_normalized(change, assert_same):
    assert_same(step(TILED, change), step({}, change))
