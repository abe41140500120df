"""Tracing `TimeDistributed` as one call on all the frames of a video, where that is the same.

Keras makes one call for each frame and stacks the results, so each tile would need every frame.
"""

from typing import Any

import keras
import tensorflow as tf
from keras import layers

from bigbird_ckpt.recompute.runtime import hooks, internals

_OF_IMAGES = """
    AveragePooling2D Conv2D Conv2DTranspose Cropping2D DepthwiseConv2D GlobalAveragePooling2D
    GlobalMaxPooling2D MaxPooling2D SeparableConv2D UpSampling2D ZeroPadding2D
"""
_OTHERS = """
    Activation Add BatchNormalization Concatenate Dense Flatten GroupNormalization InputLayer
    LayerNormalization LeakyReLU Multiply ReLU Rescaling Reshape
"""
_BY_FRAME = {getattr(layers, name) for name in (_OF_IMAGES + _OTHERS).split()}
_ACTIVATIONS = "linear relu relu6 gelu elu selu silu tanh sigmoid softmax softplus leaky_relu"
_BY_POSITION = list(map(keras.activations.get, _ACTIVATIONS.split()))


def _keeps_frames_apart(layer: Any) -> bool:
    """Tells whether an operation of a model is known to treat each example by itself."""
    if getattr(layer, "activity_regularizer", None) is not None:
        return False
    if type(layer) in (keras.Sequential, internals.Functional):
        inner = layer.layers if type(layer) is keras.Sequential else layer.operations
        return all(map(_keeps_frames_apart, inner))
    if type(layer) not in _BY_FRAME:
        return False
    if type(layer) is layers.BatchNormalization and layer.trainable:
        return False
    axes = tf.nest.flatten(getattr(layer, "axis", -1))
    is_usual = getattr(layer, "activation", _BY_POSITION[0]) in _BY_POSITION
    return is_usual and all(axis == -1 or axis > 0 for axis in axes)


def all_at_once(
    proceed: hooks.Hook, self: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """A hook on `TimeDistributed.call`, which merges the axis of time into that of the batch."""
    is_video = tf.is_tensor(inputs) and inputs.shape.rank == 5 and mask is None
    if type(self.layer) is layers.Dense or not (is_video and _keeps_frames_apart(self.layer)):
        return proceed(self, inputs, training=training, mask=mask)
    batch, frames, *rest = keras.ops.shape(inputs)
    merged = tf.reshape(inputs, [batch * frames, *rest])
    takes_mode = isinstance(self.layer, keras.Model | layers.BatchNormalization)
    y = self.layer.call(merged, **{"training": training} if takes_mode else {})
    return tf.reshape(y, [batch, frames, *keras.ops.shape(y)[1:]])
