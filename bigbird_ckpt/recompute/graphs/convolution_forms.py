"""Hooks that trace any convolution as one op with its channels last, whose reach is known."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import hooks

_CHANNELS_FIRST = "with_channels_first"  # in the name of the op that moves them back


def _gaps(dilations: Any, strides: Any, data_format: str | None) -> list[int] | None:
    """Returns the dilations of a convolution that TensorFlow would write as three ops."""
    gaps, steps = (np.ravel(1 if x is None else x).tolist() for x in (dilations, strides))
    is_last = data_format is None or data_format.endswith("C")
    return gaps if is_last and max(gaps) > 1 and max(steps) == 1 else None


def dilated(proceed: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
    """Writes a dilated convolution as one op, whose reach is then plain."""
    names = ("input", "filters", "strides", "padding", "data_format", "dilations")
    given = dict(zip(names, args, strict=False)) | kwargs
    gaps = _gaps(given.get("dilations"), given.get("strides"), given.get("data_format"))
    x, padding = given["input"], given.get("padding", "VALID")
    if gaps is None or not isinstance(padding, str) or x.shape.rank != len(given["filters"].shape):
        return proceed(*args, **kwargs)
    convolve = {3: tf.nn.conv1d, 4: tf.nn.conv2d, 5: tf.nn.conv3d}[x.shape.rank]
    gaps = gaps * (x.shape.rank - 2) if len(gaps) == 1 else gaps
    gaps = gaps if len(gaps) == x.shape.rank else [1, *gaps, 1]
    if x.shape.rank == 5 and padding != "SAME" and gaps[2] != gaps[3]:
        return proceed(*args, **kwargs)  # TensorFlow would infer the shape with those two swapped.
    return convolve(x, given["filters"], [1] * x.shape.rank, padding, dilations=gaps)


def dilated_depthwise(proceed: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
    """Does the same for a depthwise convolution."""
    names = ("input", "filter", "strides", "padding", "data_format", "dilations")
    given = dict(zip(names, args, strict=False)) | kwargs
    gaps = _gaps(given.get("dilations"), given["strides"], given.get("data_format"))
    if gaps is None or len(gaps) != 2 or not isinstance(given["padding"], str):
        return proceed(*args, **kwargs)
    return tf.raw_ops.DepthwiseConv2dNative(
        **{name: given[name] for name in names[:4]}, dilations=[1, *gaps, 1]
    )


def dilated_separable(proceed: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
    """Does the same for a separable convolution."""
    names = ("input", "depthwise_filter", "strides", "padding")
    order = (*names[:2], "pointwise_filter", *names[2:], "data_format", "dilations")
    given = dict(zip(order, args, strict=False)) | kwargs
    if _gaps(given.get("dilations"), given["strides"], given.get("data_format")) is None:
        return proceed(*args, **kwargs)
    x = tf.nn.depthwise_conv2d(*map(given.get, names), dilations=given["dilations"])
    return tf.nn.conv2d(x, given["pointwise_filter"], 1, "VALID")


def grouped(proceed: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
    """Keras would hide a convolution with groups in a function that XLA compiles."""
    if len(args) != 2 or kwargs.get("data_format") != "channels_last":
        return proceed(*args, **kwargs)
    x, kernel = map(keras.ops.convert_to_tensor, args)
    strides, gaps = (
        np.ravel(kwargs.get(name, 1)).tolist() for name in ("strides", "dilation_rate")
    )
    if x.shape[-1] in (None, kernel.shape[-2]) or min(max(strides), max(gaps)) > 1:
        return proceed(x, kernel, **kwargs)
    return tf.nn.convolution(x, kernel, strides, kwargs.get("padding", "valid").upper(), None, gaps)


def transposed_at_open_sizes(proceed: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
    """Writes a transposed convolution as one that multiplies each size, and crops its result.

    Of an unknown size, we can follow a multiple but not a sum.
    """
    is_plain = np.max(kwargs.get("dilation_rate", 1)) == 1
    if len(args) != 2 or kwargs.get("data_format") != "channels_last" or not is_plain:
        return proceed(*args, **kwargs)
    x, kernel = map(keras.ops.convert_to_tensor, args)
    if None not in x.shape[1:-1] or not kernel.shape.is_fully_defined():
        return proceed(x, kernel, **kwargs)
    window = np.array(kernel.shape[:-2])
    strides = np.broadcast_to(kwargs.get("strides", 1), window.shape)
    sample = map(keras.KerasTensor, ([1, *window.tolist(), kernel.shape[-1]], kernel.shape))
    growth = keras.ops.conv_transpose(*sample, **kwargs).shape[1:-1] - window * strides
    overlap, is_valid = window - strides, kwargs.get("padding", "valid").lower() == "valid"
    most = window - 1 if is_valid else np.zeros_like(window)
    is_refused = ((growth > most) | (growth <= most - strides)).any()
    if is_refused or (len(window) == 3 and overlap.min() < -1):  # "SAME" can be wrong for those.
        return proceed(x, kernel, **kwargs)
    # What to crop from each end of the result of "same". Margins of zeros supply what it lacks.
    before = (0 if is_valid else np.maximum(overlap - growth, 0) // 2) - np.maximum(overlap, 0) // 2
    after = -before - growth
    margins = -(np.minimum(before, after).clip(max=0) // strides)
    if margins.any():
        x = tf.pad(x, [[0, 0], *([n, n] for n in margins.tolist()), [0, 0]])
    y = proceed(x, kernel, **kwargs | {"padding": "same", "output_padding": None})
    before, after = before + margins * strides, after + margins * strides
    if not (before.any() or after.any()):
        return y
    return y[:, *(slice(int(a), -int(b) or None) for a, b in zip(before, after, strict=True))]


def with_channels_last(proceed: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
    """Puts one of Keras' convolutions whose channels come first between two transpositions."""
    if not args or kwargs.get("data_format") != "channels_first":
        return proceed(*args, **kwargs)
    rank = len(args[0].shape)
    x = tf.transpose(args[0], [0, *range(2, rank), 1])
    y = proceed(x, *args[1:], **kwargs | {"data_format": "channels_last"})
    return tf.transpose(y, [0, rank - 1, *range(1, rank - 1)], name=_CHANNELS_FIRST)


def has_channels_first(graph: tf.Graph) -> bool:
    """Tells whether a trace has a convolution that was written with its channels first."""
    return any(_CHANNELS_FIRST in op.name for op in graph.get_operations())
