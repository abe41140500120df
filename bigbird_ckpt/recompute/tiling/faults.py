"""Invalid inputs that TensorFlow's CPU kernels refuse, and that XLA would quietly accept.

For each op that can meet one, a compiled loop hands out a *witness*: an invalid operand if there
was any, or else a valid one. TensorFlow's own kernel then gets the witness, and raises its error.
"""

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.axes import DIVISIONS, INDEXING
from bigbird_ckpt.recompute.graphs.computation import Node


def indexed_axis(node: Node) -> int:
    """Returns the axis of a lookup's first input in which its second input picks entries."""
    axes = node.inputs[2].integers() if node.type == "GatherV2" else None
    return axes[0] % len(node.inputs[0].shape) if axes else -1


def invalid_entries(node: Node, inputs: list[tf.Tensor]) -> tf.Tensor:
    """Marks the invalid entries of the second input."""
    second = inputs[1]
    if node.type in DIVISIONS:
        return tf.equal(second, 0)
    if node.type == "Pow":
        return second < 0
    return (second < 0) | (second >= tf.cast(tf.shape(inputs[0])[indexed_axis(node)], second.dtype))


def refusal(node: Node, inputs: list[tf.Tensor]) -> tf.Operation:
    """Returns an op that raises as the CPU's kernel does, for a division or a power of integers."""
    message = "Integer division by zero"
    if node.type == "Pow":
        message = "Integers to negative integer powers are not allowed"
    is_valid = ~tf.reduce_any(invalid_entries(node, inputs))
    return tf.raw_ops.Assert(condition=is_valid, data=[message])


def valid_witness() -> tf.Tensor:
    """Returns a witness, which is an operand and the size of the axis that it may index."""
    return tf.constant([1, 2], tf.int64)


def witness_after(before: tf.Tensor, node: Node, inputs: list[tf.Tensor]) -> tf.Tensor:
    """Returns the witness once the op has run on one more tile."""
    invalid = invalid_entries(node, inputs)
    operand = tf.reduce_max(tf.where(invalid, tf.cast(inputs[1], tf.int64), tf.int64.min))
    size = tf.shape(inputs[0], tf.int64)[indexed_axis(node)] if node.type in INDEXING else 0
    return tf.where(tf.reduce_any(invalid), tf.stack([operand, size]), before)


def checked(node: Node, witness: tf.Tensor) -> tf.Tensor:
    """Returns a number whose computation raises if the witness is invalid."""
    operand, size = tf.unstack(witness)
    if node.type in INDEXING:
        return tf.gather(tf.zeros([size], tf.int32), operand, name=node.name)
    return (tf.pow if node.type == "Pow" else tf.math.floordiv)(size, operand, name=node.name)
