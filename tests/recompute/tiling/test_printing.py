"""The printout of a block's loops, which is logged when its program is made."""

import logging

import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.tiling import program_cache


class Block(layers.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.first, self.last = layers.Dense(6, name="first"), layers.Dense(5, name="last")
        self.scale = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        y = self.first(x) * tf.exp(self.scale)
        weights = tf.nn.softmax(tf.matmul(y, y, transpose_b=True, name="scores"))
        return self.last(tf.matmul(weights, y, name="context"))


@pytest.fixture
def logged(caplog):
    """Gives a function that traces a block for a shape, and returns the lines that were logged."""

    def trace(shape, level=logging.DEBUG):
        program_cache._PROGRAMS.clear()
        caplog.set_level(level, program_cache.__name__)
        (block := Block())(tf.ones([3, 12, 4]))
        layer = bb.Tiled(block, 4)
        tf.function(lambda x: layer(x, training=True)).get_concrete_function(tf.TensorSpec(shape))
        records = [r for r in caplog.records if r.name == program_cache.__name__]
        return [line.strip() for r in records for line in r.getMessage().splitlines()]

    return trace


def test_each_loop_says_what_it_reads_makes_keeps_and_repeats(logged):
    lines = logged([3, 12, 4])
    assert lines[0] == "Made a program for layer 'block'. Its tile size is 4."
    assert [line for line in lines if line.startswith("Loop")] == [
        "Loop 1 runs over 3 examples by 12 positions.",
        "Loop 2 computes attention over 3 examples and heads by 12 queries.",
        "Loop 3 runs over 3 examples by 12 positions.",
        *(f"Loop {number} is compiled by XLA." for number in (1, 2, 3)),
    ]
    assert "1 op runs whole: Exp." in lines
    assert "It reads a tile of input 0 (an argument), float32 [3, 12, 4]." in lines
    assert "It makes 'block/last/BiasAdd', float32 [3, 12, 5]." in lines
    kept = [line.split("keeps ")[1] for line in lines if "keeps" in line]
    assert kept == ["no result.", "'block/context'.", "no result."]
    assert (
        "The backward pass repeats up to 3 ops for each tile, "
        "with the matrix products 'block/scores' and 'block/context'."
    ) in lines
    assert sum("runs once more" in line for line in lines) == 1


def test_an_unknown_length_is_given_as_the_reason_not_to_compile(logged):
    lines = logged([3, None, 4])
    assert "Loop 1 runs over 3 examples by ? positions." in lines
    assert lines[-1].startswith("Loop 3 is not compiled by itself, because its length")


def test_no_text_is_built_without_debug_logging(logged, monkeypatch):
    monkeypatch.delattr(program_cache, "describe_loops")
    assert logged([3, 12, 4], logging.INFO) == [] and program_cache._PROGRAMS
