"""Running an op that reads neighbouring positions on a tile, which is shorter than traced."""

from collections.abc import Sequence

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Node
from bigbird_ckpt.recompute.graphs.reaches import CONVOLUTIONS, RESIZINGS, TRANSPOSED
from bigbird_ckpt.recompute.runtime.tensor_types import Index


def names_sizes(node: Node) -> bool:
    """Tells whether an input of the op names a size that a tile changes."""
    return node.type in (*TRANSPOSED, *RESIZINGS) or bool(
        node.type == "StridedSlice" and node.reaches
    )


def resized_inputs(
    node: Node, inputs: list[tf.Tensor], given: Sequence[Index], shape: Sequence[Index]
) -> list[tf.Tensor]:
    """Adapts the inputs that name sizes, for a first input and a result of these shapes."""
    if node.type in TRANSPOSED:
        return [tf.cast(tf.stack(shape), inputs[0].dtype), *inputs[1:]]
    if node.type in RESIZINGS:
        return [inputs[0], tf.stack(shape[1:3])]
    ends: list[Index] = [*(node.inputs[2].integers() or ())]
    for axis in (axis for axis in node.reaches if ends[axis] > 0):
        ends[axis] += given[axis] - (node.inputs[0].shape[axis].known or 0)
    return [*inputs[:2], tf.cast(tf.stack(ends), inputs[2].dtype), inputs[3]]


def is_dilated(node: Node) -> bool:
    """Tells whether an op is a dilated convolution, which not all of TensorFlow's kernels take."""
    if node.type not in CONVOLUTIONS or not node.reaches:
        return False
    return max(node.attrs["dilations"].list.i) > 1 and max(node.attrs["strides"].list.i) == 1


def dilated(node: Node, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Computes such a convolution as the plain layer does."""
    padding, gaps = node.attrs["padding"].s.decode(), list(node.attrs["dilations"].list.i)[1:-1]
    if node.type == "DepthwiseConv2dNative":
        return tf.nn.depthwise_conv2d(x, kernel, [1] * 4, padding, dilations=gaps)
    return tf.nn.convolution(x, kernel, 1, padding, dilations=gaps)


def only_skips(node: Node) -> bool:
    """Tells whether an op is a strided convolution whose kernel has a single position."""
    if node.type not in ("Conv2D", "Conv3D") or not node.reaches:
        return False
    return set(node.inputs[1].static_shape[:-2]) == {1} and max(node.attrs["strides"].list.i) > 1


def skipping(node: Node, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Computes it without strides. With few channels, oneDNN's gradient crashes on some sizes."""
    kept = x[tuple(slice(None, None, stride) for stride in node.attrs["strides"].list.i)]
    return tf.nn.convolution(kept, kernel)
