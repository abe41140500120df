"""Two traces share a fingerprint only if they compute the same."""

import pytest
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.fingerprints import fingerprint
from bigbird_ckpt.recompute.replay.effects import called_functions


def graph_of(function):
    square = tf.TensorSpec([3, 3])
    return tf.function(lambda a, b: function(a, b)).get_concrete_function(square, square).graph


def digest(function, with_values=True):
    graph = graph_of(function)
    return fingerprint(graph.get_operations(), graph.inputs, graph.outputs, with_values)


def looping(factor):
    def function(a, b):
        return tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, factor * x @ b), (0, a))[1]

    return function


@pytest.mark.parametrize(
    "first, second, costs_the_same",
    [
        (lambda a, b: a - b, lambda a, b: b - a, False),
        (tf.matmul, lambda a, b: tf.matmul(a, b, transpose_b=True), False),
        (lambda a, b: a * b + 1, lambda a, b: a * b + 2, True),
        (looping(2), looping(3), True),
    ],
    ids=["operands", "attributes", "constants", "loop bodies"],
)
def test_what_tells_traces_apart(first, second, costs_the_same):
    assert digest(first) == digest(first) != digest(second)
    assert (digest(first, False) == digest(second, False)) == costs_the_same


def test_a_loops_functions_come_in_one_order():
    (loop,) = (op for op in graph_of(looping(2)).get_operations() if "While" in op.type)
    attrs = dict(loop.node_def.attr)
    names = called_functions(loop.type, attrs)
    assert len(names) == 2 and names == called_functions(loop.type, dict(reversed(attrs.items())))
