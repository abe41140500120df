"""Blocks that differ in one part share the compiled loops of their other parts."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.tiling import program_cache

X = np.random.default_rng(0).normal(size=(2, 12, 6)).astype("float32")


class Block(layers.Layer):
    """It has a loop before its attention, one for the attention, and one after it."""

    def __init__(self, mask=lambda q, k: q >= k, finish=lambda x, y: x - ops.leaky_relu(y) / 2):
        super().__init__()
        self.mask, self.finish = mask, finish
        self.first, self.last = layers.Dense(6), layers.Dense(6)

    def call(self, x):
        y, places = self.first(x), ops.arange(ops.shape(x)[1])
        scores = ops.where(self.mask(places[:, None], places), y @ ops.swapaxes(y, 1, 2), -1e9)
        return self.finish(x, self.last(ops.softmax(scores) @ y))


@pytest.fixture
def loops():
    """Gives a function that lists the loops of the programs that were made in this test."""
    program_cache._PROGRAMS.clear()
    return lambda: [x for program in program_cache._PROGRAMS.values() for x in program._loops]


def trace(block, x=X):
    block(X)
    layer = bb.Tiled(block, 4)
    tf.function(lambda x: layer(x, training=True)).get_concrete_function(x)


@pytest.mark.parametrize(
    "change",
    [
        {"mask": lambda q, k: q > k},
        {"mask": lambda q, k: k >= q},
        {"finish": lambda x, y: x - ops.leaky_relu(y) / 3},
        {"finish": lambda x, y: x - ops.leaky_relu(y, 0.1) / 2},
        {"finish": lambda x, y: ops.leaky_relu(y) / 2 - x},
    ],
    ids=["op", "positions", "constant", "attribute", "order"],
)
def test_only_the_loop_that_differs_is_new(loops, change):
    trace(Block())
    before = {loop.forward for loop in loops() if loop.signature}
    trace(Block(**change))
    assert len(before) == 3 and len({x.forward for x in loops() if x.signature} - before) == 1


def test_loops_with_unknown_sizes_are_not_shared(loops):
    trace(Block(), tf.TensorSpec([None, 12, 6]))
    assert loops() and not any(loop.signature for loop in loops())


def test_shared_loops_give_the_plain_results(loops, compare_tiled):
    compare_tiled(Block, [X])
    compare_tiled(lambda: Block(finish=lambda x, y: x * y), [X])
    assert len({loop.backward for loop in loops() if loop.signature}) == 4
