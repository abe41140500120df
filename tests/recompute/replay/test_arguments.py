"""Any arguments, results and surroundings."""

import collections
import dataclasses
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from bigbird_ckpt import recompute_grad

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    value: tf.Tensor


def test_keywords_python_values_and_structures(compare):
    def f(pair, names, flag=None, *, times, axis, keep):
        assert flag is None and pair.left is pair.right["same"]
        y = tf.reduce_sum(tf.where(keep, pair.left * pair.right["other"], 0.0), axis)
        return {names[0]: y * times, "none": None, "index": tf.argmax(y), "input": pair.left}

    def scenario(wrap):
        def call(x):
            pair = Pair(x, {"same": x, "other": tf.cos(x)})
            return wrap(f)(pair, ["y"], times=3, axis=tf.constant(1), keep=x > 0)

        return call, []

    compare(scenario)


def test_dataclass_in_and_out(compare):
    compare(lambda wrap: (lambda x: wrap(lambda b: Box(tf.sin(b.value)))(Box(x * 2)).value, []))


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_ragged_sparse_and_string_tensors(compare):
    def f(ragged, sparse, text):
        scale = tf.strings.to_number(text)
        return ragged * ragged * scale, tf.sparse.sparse_dense_matmul(sparse, ragged.flat_values)

    def scenario(wrap):
        def call(x):
            sparse = tf.SparseTensor([[0, 1], [1, 5]], x[0, :2], [2, 6])
            ragged, dense = wrap(f)(
                tf.RaggedTensor.from_row_lengths(x, [2, 4]), sparse, tf.constant("2")
            )
            return ragged.flat_values, dense

        return call, []

    compare(scenario)


def test_variables_as_arguments(compare):
    def scenario(wrap):
        raw, ours = tf.Variable(tf.ones([4, 4])), keras.Variable(np.ones(4, "float32"))
        return lambda x: wrap(lambda x, a, b: tf.matmul(x, a) * b)(x, raw, ours), [raw, ours]

    compare(scenario)


def test_closures(compare):
    def scenario(wrap):
        def call(x):
            memory = tf.cos(x)
            first = wrap(lambda: tf.identity(memory) * x)()
            return wrap(lambda h: (h * x * memory, memory))(x), first

        return call, []

    compare(scenario)


def test_loop_variables_keep_their_values(compare):
    def scenario(wrap):
        denses = [layers.Dense(4, "tanh") for _ in range(3)]
        for dense in denses:
            dense.build((None, 4))

        def call(x):
            for scale, dense in enumerate(denses, 1):

                def helper(h, shift):
                    return dense(h) * scale + shift  # noqa: B023

                x = wrap(functools.partial(lambda h, shift: helper(h, shift), shift=1.0))(x)  # noqa: B023
            return x

        return call, [w for dense in denses for w in dense.weights]

    compare(scenario)


def test_unused_output_spreads_neither_zeros_nor_nan(compare):
    def scenario(wrap):
        w = tf.Variable(0.0)
        return lambda x: wrap(lambda x: (tf.sqrt(x * w), tf.tanh(x)))(x)[1], [w]

    assert compare(scenario)[0][1][1] is None


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_sparse_gradients_in_both_directions(compare):
    def scenario(wrap):
        table = tf.Variable(tf.reshape(tf.range(40.0), [10, 4]) / 40)
        return lambda x: tf.gather(wrap(lambda x: x[:3] * tf.gather(table, [1, 1, 7]))(x), [2]), [
            table
        ]

    assert isinstance(compare(scenario)[0][1][1], tf.IndexedSlices)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_autocast_and_inherited_training(compare, policy):
    def scenario(wrap):
        keras.mixed_precision.set_global_policy(policy)

        class Block(layers.Layer):
            def __init__(self):
                super().__init__()
                self.w, self.dropout = self.add_weight(shape=(4, 4)), layers.Dropout(0.5)

            def call(self, x):
                return wrap(lambda h: self.dropout(tf.matmul(h, self.w)))(x)

        model = keras.Sequential([layers.Input([4]), Block()])
        return lambda x: model(x, training=True), model.variables

    results = compare(scenario, 2e-2)
    assert np.mean(results[0][0][0] == 0) > 0.2


def test_masks_pass_in_and_out(compare):
    def scenario(wrap):
        embed, attend = layers.Embedding(6, 4, mask_zero=True), layers.MultiHeadAttention(1, 4)
        pool, ids = layers.GlobalAveragePooling1D(), tf.constant([[1, 2, 0, 0]])
        attend(embed(ids), embed(ids))
        return lambda _: pool(
            wrap(lambda h: attend(h, h))(embed(ids))
        ), embed.weights + attend.weights

    compare(scenario)


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_mask_of_a_captured_tensor(compare):
    def scenario(wrap):
        embed, attend = layers.Embedding(6, 4, mask_zero=True), layers.MultiHeadAttention(1, 4)
        ids = tf.constant([[1, 2, 0, 0]])
        attend(embed(ids), embed(ids))

        def decode(x):
            memory = embed(ids)
            return wrap(lambda h: attend(h, memory))(x[None])

        return decode, embed.weights

    compare(scenario)


@pytest.mark.parametrize("mode", ["function"])
def test_constant_argument_that_is_used_in_a_branch(compare):
    order = tf.constant([2, 0, 1, 5, 4, 3])

    def f(x, order):
        return tf.cond(tf.reduce_max(x) > 0, lambda: tf.gather(tf.sin(x), order), lambda: x)

    compare(lambda wrap: (lambda x: wrap(f)(x, order), []))


def test_python_control_flow_on_tensors(compare):
    def f(x):
        if tf.reduce_sum(x) > 10:
            return tf.sin(x)
        return x * x

    compare(lambda wrap: (wrap(f), []))


def test_only_callables_are_accepted():
    with pytest.raises(TypeError, match="function or a layer"):
        recompute_grad(3)
