"""Running an op that reads neighbouring positions on a tile, which is shorter than traced."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Node
from bigbird_ckpt.recompute.graphs.reaches import (
    CONVOLUTIONS,
    RESIZINGS,
    TRANSPOSED,
    has_channels_last,
)
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.runtime.unfolding import unfolds
from bigbird_ckpt.recompute.runtime.xla_tuning import compiled_once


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


def _setting(node: Node, name: str) -> list[int]:
    return list(node.attrs[name].list.i)[1:-1]


def convolved(node: Node, inputs: Sequence[tf.Tensor]) -> tf.Tensor | None:
    """Computes a convolution that its own op cannot run, or runs badly. Any other op gives None."""
    if node.type not in (*CONVOLUTIONS, *TRANSPOSED) or not has_channels_last(node):
        return None
    if node.type in TRANSPOSED:
        return _spread_out(node, inputs)
    (x, kernel), padding = inputs, node.attrs["padding"].s.decode()
    *window, channels, _ = node.inputs[1].static_shape
    strides, gaps = _setting(node, "strides"), _setting(node, "dilations")
    if padding == "EXPLICIT" or None in window or min(max(strides), max(gaps)) > 1:
        return None
    if node.type == "DepthwiseConv2dNative":
        return _depthwise(x, kernel, strides, padding, gaps) if max(gaps) > 1 else None
    if node.inputs[0].static_shape[-1] not in (None, channels):
        return _in_groups(x, kernel, strides, padding, gaps)
    is_volume = len(window) == 3 and window[0] != 1 and strides[0] == 1
    if is_volume and unfolds(x.dtype) and not internals.in_xla_context():
        return _by_planes(x, kernel, strides, padding, gaps)
    if max(gaps) > 1:  # Not all of TensorFlow's kernels take those.
        return tf.nn.convolution(x, kernel, 1, padding, dilations=gaps)
    if set(window) == {1} and max(strides) > 1:  # oneDNN's gradient crashes on some sizes.
        return tf.nn.convolution(x[:, *(slice(None, None, n) for n in strides)], kernel)
    return None


def _spread_out(node: Node, inputs: Sequence[tf.Tensor]) -> tf.Tensor | None:
    """Computes a transposed convolution that has a stride and a window of one position.

    oneDNN's gradient crashes on some sizes of those too. Any other one gives None.
    """
    (shape, kernel, x), strides = inputs, [1, *_setting(node, "strides"), 1]
    is_pointwise = set(node.inputs[1].static_shape[:-2]) == {1}
    if not is_pointwise or max(strides) == 1 or node.attrs["padding"].s == b"EXPLICIT":
        return None
    y, shape = tf.nn.convolution(x, tf.linalg.matrix_transpose(kernel)), tf.cast(shape, tf.int32)
    return tf.raw_ops.StridedSliceGrad(
        shape=shape, begin=[0] * len(strides), end=shape, strides=strides, dy=y
    )


def _depthwise(
    x: tf.Tensor, kernel: tf.Tensor, strides: list[int], padding: str, gaps: list[int]
) -> tf.Tensor:
    return tf.nn.depthwise_conv2d(x, kernel, [1, *strides, 1], padding, dilations=gaps)


def _in_groups(
    x: tf.Tensor, kernel: tf.Tensor, strides: list[int], padding: str, gaps: list[int]
) -> tf.Tensor:
    """A CPU has no gradient for groups outside XLA, unless each group has a single channel."""
    if kernel.shape[-2] == 1 and len(strides) == 2 and strides[0] == strides[1]:
        by_channel = tf.reshape(kernel, [*kernel.shape[:2], x.shape[-1], -1])
        return _depthwise(x, by_channel, strides, padding, gaps)
    return compiled_once(tf.nn.convolution)(x, kernel, strides, padding, None, gaps)


def _by_planes(
    x: tf.Tensor, kernel: tf.Tensor, strides: list[int], padding: str, gaps: list[int]
) -> tf.Tensor:
    """Adds up 2D convolutions, which unfold a few planes at a time and not the whole volume."""
    depth, reach = kernel.shape[0], (kernel.shape[0] - 1) * gaps[0]
    if padding == "SAME":
        x = tf.pad(x, [[0, 0], [reach // 2, reach - reach // 2], [0, 0], [0, 0], [0, 0]])
    batch, planes, *rest = keras.ops.shape(x)
    images, side_by_side = tf.reshape(x, [batch * planes, *rest]), tf.concat(tf.unstack(kernel), -1)
    y = tf.nn.convolution(images, side_by_side, strides[1:], padding, dilations=gaps[1:])
    terms = tf.split(tf.reshape(y, [batch, planes, *keras.ops.shape(y)[1:]]), depth, -1)
    starts = range(0, reach + 1, gaps[0])
    return tf.add_n([y[:, n : n + planes - reach] for n, y in zip(starts, terms, strict=True)])
