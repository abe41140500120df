"""Running a tiled post-norm layer's last LayerNorm at the start of the next layer.

A LayerNorm's gradient needs its input, so a layer that ends in one repeats its last matrix product
in the backward pass. If the layer ends just before the norm, the next one keeps that input anyway.
"""

import dataclasses

import keras
import tensorflow as tf

from bigbird_ckpt.functional import layer_math
from bigbird_ckpt.functional.layer_math import FEED_FORWARD, OPENING, LayerSpec
from bigbird_ckpt.functional.primitives import layer_norm
from bigbird_ckpt.layers.base import LayerNorm
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.tiling.buckets import cropped_like
from bigbird_ckpt.recompute.tiling.compiled import compiled_region
from bigbird_ckpt.recompute.tiling.tiles import Tensors


@dataclasses.dataclass(frozen=True)
class Shifted:
    """Has a layer begin with `norm`, and leave out its own last one.

    Without `applies` it only does the latter, in the program that the other layers have.
    """

    plan: LayerPlan
    norm: LayerNorm
    applies: bool = True

    def arguments(self, weights: Tensors, constants: Tensors) -> tuple[Tensors, Tensors]:
        """Turns a layer's weights and constants into those of the shifted layer."""
        kept = {n: w for n, w in weights.items() if not n.startswith(FEED_FORWARD + "norm/")}
        switch = {f"{OPENING}/applies": tf.constant(self.applies)}
        return kept | self.norm.tensors(OPENING), constants | switch


def can_shift(layer: keras.layers.Layer, like: LayerNorm) -> bool:
    """Tells whether nothing sees a layer's output before the next one does.

    A subclass, a wrapper, a replaced `call`, a regularizer or a cast to another dtype would.
    So a class must set `norm_may_shift` itself: inheriting it does not count.
    """
    return (
        vars(type(layer)).get("norm_may_shift", False)
        and "call" not in vars(layer)
        and layer.activity_regularizer is None
        and layer.compute_dtype == like.compute_dtype
        and layer.first_layer_norm.epsilon == like.epsilon
        and layer.attn_layer.ranks.size == 1
    )


def _last_norm(spec: LayerSpec, inputs: Tensors, weights: Tensors, constants: Tensors) -> tf.Tensor:
    x = layer_norm(weights, "norm", inputs["x"], spec.epsilon)
    return layer_math.zero_padding(spec, x, constants) if constants else x


def apply_last_norm(layer: keras.layers.Layer, x: tf.Tensor, real: tf.Tensor | None) -> tf.Tensor:
    """Does what the last shifted layer left out. `real` marks the tokens that are no padding."""
    mask = {} if real is None else {"mask": tf.cast(real, tf.int32)}
    tiled = dataclasses.replace(layer.spec, plan=LayerPlan("tiled"))
    padded = layer.length_buckets.pad(tiled, {"x": x}, mask)
    inputs, constants = padded or ({"x": x}, mask)
    weights = layer.second_layer_norm.tensors("norm")
    result = compiled_region(_last_norm, layer.spec)(inputs, weights, constants)
    return cropped_like(result, x, 1) if padded else result
