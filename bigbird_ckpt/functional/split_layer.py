"""A transformer layer across tensor-parallel ranks, cut as in Megatron-LM (Shoeybi et al., 2019).

Each rank has some of the heads and of the feed-forward's columns. It runs one part of the layer on
them, the ranks add their results up, and each applies the same bias, dropout, residual and norm.
"""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from bigbird_ckpt.functional import layer_math
from bigbird_ckpt.functional.layer_math import CROSS, FEED_FORWARD, LayerSpec, without_prefix
from bigbird_ckpt.recompute.runtime.ranks import current_ranks
from bigbird_ckpt.recompute.tiling.compiled import compiled_region
from bigbird_ckpt.recompute.tiling.tiles import Tensors, Tile

_BIASES = ("projection/bias", "contract/bias")  # added once, after the sum


def _part_input(spec: LayerSpec, inputs: Tensors, weights: Tensors, _: Tensors) -> tf.Tensor:
    return layer_math.part_input(spec, weights, inputs["x"])


def _add_update(
    spec: LayerSpec, inputs: Tensors, weights: Tensors, constants: Tensors
) -> tf.Tensor:
    update = inputs["update"] + sum(weights[name] for name in _BIASES if name in weights)
    assert spec.part is not None
    x = layer_math.add_residual(spec, spec.part, Tile(), weights | constants, inputs["x"], update)
    return layer_math.zero_padding(spec, x, constants) if spec.part == FEED_FORWARD else x


def split_layer(
    spec: LayerSpec, inputs: Tensors, weights: Tensors, constants: Tensors
) -> tf.Tensor:
    """Takes and gives what `layer_math.transformer_layer` does, with this rank's weights."""

    def run(function: Callable[..., tf.Tensor], spec: LayerSpec, *tensors: Tensors) -> tf.Tensor:
        if spec.plan.granularity == "tiled":
            return compiled_region(function, spec)(*tensors)
        return function(spec, *tensors)

    ranks, x = current_ranks(), inputs["x"]
    for part in ("", CROSS, FEED_FORWARD) if spec.cross else ("", FEED_FORWARD):
        part_weights, outer = without_prefix(weights, part), dataclasses.replace(spec, part=part)
        whole = {n: w for n, w in part_weights.items() if n.startswith("norm/") or n in _BIASES}
        split = layer_math.prefixed(part, {n: w for n, w in part_weights.items() if n not in whole})
        given = {
            "x": ranks.copy_to_ranks(
                run(_part_input, outer, {"x": x}, whole, {}) if spec.prenorm else x
            )
        }
        if part == CROSS:
            given["source"] = ranks.copy_to_ranks(inputs["source"])
        inner = dataclasses.replace(outer, prenorm=False)
        update = ranks.reduce_from_ranks(
            run(layer_math.transformer_layer, inner, given, split, constants)
        )
        seed = {name: c for name, c in without_prefix(constants, part).items() if name == "seed"}
        needed = seed | {"mask": constants["mask"]}
        x = run(_add_update, outer, {"x": x, "update": update}, whole, needed)
    return x
