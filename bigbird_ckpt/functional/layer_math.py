"""The one definition of a transformer layer: encoder or decoder; plain, selective or tiled.

The tensors of cross-attention have the names of self-attention's, after `CROSS`.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable

import keras
import tensorflow as tf

from bigbird_ckpt.functional import attention_math, attention_passes
from bigbird_ckpt.functional.attention_math import ABSENT, REAL, AttentionSpec
from bigbird_ckpt.functional.primitives import (
    Activation,
    dense,
    gelu,
    gelu_erf,
    layer_norm,
    split_heads,
)
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.replay.dropout import dropout_at
from bigbird_ckpt.recompute.replay.offload import offloading
from bigbird_ckpt.recompute.tiling.compiled import compiled_region
from bigbird_ckpt.recompute.tiling.tile_sizes import CPU, tile_rows
from bigbird_ckpt.recompute.tiling.tiles import (
    Tensors,
    Tile,
    TileShape,
    fitted_tile,
    is_untiled,
    map_tiles,
    pad_to_multiple,
)

CROSS = "cross:"
FEED_FORWARD = "feed_forward:"
OPENING = "opening"  # the norm with which a shifted layer begins


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """All that decides a layer's program. Layers with equal specs share one compilation."""

    attention: AttentionSpec
    prenorm: bool
    activation: Activation
    epsilon: float
    dropout_rates: tuple[tuple[str, float], ...]  # by the prefix of the part
    skip_padding: bool = False
    activation_dropout_rate: float = 0.0
    cross: AttentionSpec | None = None
    plan: LayerPlan = LayerPlan()
    part: str | None = None  # the prefix of the only part to run, which then gives just its update
    is_shifted: bool = False  # as `norm_shift` describes


def without_prefix(tensors: Tensors, prefix: str) -> Tensors:
    """Returns the tensors of one part of the layer, without their prefix."""
    if not prefix:
        return {name: x for name, x in tensors.items() if ":" not in name}
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    """Puts a part's prefix before each name, which undoes `without_prefix`."""
    return {prefix + name: x for name, x in tensors.items()}


def _starting_with(tensors: Tensors, *starts: str) -> Tensors:
    return {name: x for name, x in tensors.items() if name.startswith(starts)}


def _run_module(
    plan: LayerPlan,
    name: str,
    function: Callable[..., tf.Tensor],
    settings: Hashable,
    *tensors: Tensors,
) -> tf.Tensor:
    """Runs a function that selective recomputation can make a region of."""
    if name not in plan.modules:
        return function(settings, *tensors)
    with offloading(tensors[0] if plan.offload else []):
        return compiled_region(function, settings)(*tensors)


def _normalized(epsilon: float, inputs: Tensors, weights: Tensors, _: Tensors) -> tf.Tensor:
    return layer_norm(weights, "norm", inputs["x"], epsilon)


def _mlp(
    settings: tuple[Activation, float], inputs: Tensors, weights: Tensors, constants: Tensors
) -> tf.Tensor:
    """`constants` may hold the dropout's `seed`, and the `origin` of this tile and rank."""
    activation, rate = settings
    inner = activation(dense(weights, "expand", inputs["x"]))
    if constants:
        inner = dropout_at(inner, rate, constants["seed"], tf.unstack(constants["origin"]))
    return dense(weights, "contract", inner)


def _activated(activation: Activation, inputs: Tensors, *_: Tensors) -> tf.Tensor:
    return activation(inputs["x"])


def _activation(spec: LayerSpec) -> Activation:
    """Selective layers fuse GELU into one op that keeps only its input, as Megatron's do."""
    if spec.activation in (gelu, gelu_erf) and spec.plan.modules and "mlp" not in spec.plan.modules:
        return lambda x: compiled_region(_activated, spec.activation)({"x": x}, {}, {})
    return spec.activation


def _norm(spec: LayerSpec, w: Tensors, x: tf.Tensor) -> tf.Tensor:
    return _run_module(
        spec.plan, "layernorm", _normalized, spec.epsilon, {"x": x}, _starting_with(w, "norm/"), {}
    )


def _opening_norm(spec: LayerSpec, w: Tensors, x: tf.Tensor) -> tf.Tensor:
    if not spec.is_shifted:
        return x
    return tf.where(w[f"{OPENING}/applies"], layer_norm(w, OPENING, x, spec.epsilon), x)


def part_input(spec: LayerSpec, w: Tensors, x: tf.Tensor) -> tf.Tensor:
    """Returns what a part of the layer reads."""
    return _norm(spec, w, x) if spec.prenorm else x


def add_residual(
    spec: LayerSpec, prefix: str, tile: Tile, w: Tensors, x: tf.Tensor, update: tf.Tensor
) -> tf.Tensor:
    """Adds a part's update to its input."""
    rate = dict(spec.dropout_rates)[prefix]
    x += dropout_at(update, rate, w.get("seed"), (tile.example, tile.start))
    is_left_out = spec.prenorm or (spec.is_shifted and prefix == FEED_FORWARD)
    return x if is_left_out else _norm(spec, w, x)


def zero_padding(spec: LayerSpec, x: tf.Tensor, rows: Tensors) -> tf.Tensor:
    """Gives zeros at padding, if the layer skips it."""
    if not spec.skip_padding:
        return x
    return tf.where((rows["mask"] == REAL)[..., None], x, tf.zeros([], x.dtype))


def keys_values(spec: LayerSpec, w: Tensors, source: tf.Tensor) -> Tensors:
    """Returns the `keys` and `values` of `source`, each (batch, length, heads, head size)."""
    heads = spec.attention.heads
    return {f"{name}s": split_heads(dense(w, name, source), heads) for name in ("key", "value")}


def self_keys_values(spec: LayerSpec, w: Tensors, x: tf.Tensor) -> Tensors:
    """Returns the keys and values of self-attention, from the layer's input."""
    return keys_values(spec, w, part_input(spec, w, _opening_norm(spec, w, x)))


def apply_to_tile(spec: LayerSpec, tile: Tile, rows: Tensors, shared: Tensors) -> Tensors:
    """Takes one tile through the layer.

    `shared` holds the weights, and for each attention either what `prepare_keys_values`
    returned or, if that is recomputed on its own, its masks. Cross-attention then has its `source`.
    """
    x = _opening_norm(spec, shared, rows["x"])
    for prefix, attention in _attentions(spec).items():
        w, part_rows = without_prefix(shared, prefix), without_prefix(rows, prefix)
        inner = part_input(spec, w, x)
        queries = split_heads(dense(w, "query", inner), attention.heads)
        if "keys" in w:
            context = attention_passes.attend(attention, tile, queries, part_rows, w)
        else:
            inputs = {"queries": queries} | keys_values(spec, w, w.get("source", inner))
            masks = _starting_with(part_rows | w, *attention_passes.CONSTANTS)
            is_tiled = "core_attn" in spec.plan.modules
            tile_size = attention_passes.default_tokens(attention, masks) if is_tiled else None
            core = attention_passes.core_attention
            context = _run_module(
                spec.plan, "core_attn", core, (attention, tile_size), inputs, {}, masks
            )
        context = tf.reshape(context, [*keras.ops.shape(x)[:2], w["projection/kernel"].shape[0]])
        update = dense(w, "projection", context)
        if spec.part == prefix:
            return {"x": update}
        x = add_residual(spec, prefix, tile, w, x, update)
    w = without_prefix(shared, FEED_FORWARD)
    inputs, weights = {"x": part_input(spec, w, x)}, _starting_with(w, "expand/", "contract/")
    settings, dropout = (_activation(spec), spec.activation_dropout_rate), {}
    if "activation_seed" in w:
        origin = tf.stack([tile.example, tile.start, w["first_column"]])
        dropout = {"seed": w["activation_seed"], "origin": origin}
    update = _run_module(spec.plan, "mlp", _mlp, settings, inputs, weights, dropout)
    if spec.part == FEED_FORWARD:
        return {"x": update}
    return {"x": zero_padding(spec, add_residual(spec, FEED_FORWARD, tile, w, x, update), rows)}


def _attentions(spec: LayerSpec) -> dict[str, AttentionSpec]:
    both = {"": spec.attention} | ({CROSS: spec.cross} if spec.cross else {})
    return {prefix: attention for prefix, attention in both.items() if spec.part in (None, prefix)}


def transformer_layer(
    spec: LayerSpec, inputs: Tensors, weights: Tensors, constants: Tensors
) -> tf.Tensor:
    """Applies the layer to `inputs["x"]`, (batch, length, width).

    A decoder layer also attends to `inputs["source"]`. For each attention, `constants` holds
    what `attention_passes.CONSTANTS` names. Each part may have a dropout `seed` there too.
    """
    x = inputs["x"]
    if spec.plan.granularity != "tiled" or is_untiled():
        source = {CROSS + "source": inputs["source"]} if "source" in inputs else {}
        return apply_to_tile(
            spec, Tile(), {"x": x, "mask": constants["mask"]}, weights | constants | source
        )["x"]
    tokens = spec.plan.tile_size or _default_tokens(spec, weights | constants)
    size, _ = shape = fitted_tile(tokens, x, spec.attention.block_size)
    rows = {"x": pad_to_multiple(x, size), "mask": pad_to_multiple(constants["mask"], size, ABSENT)}
    was_padded = rows["x"] is not x
    shared = prefixed(FEED_FORWARD, without_prefix(weights | constants, FEED_FORWARD))
    for prefix in _attentions(spec):
        w = without_prefix(weights, prefix)
        source = inputs["source"] if prefix else x
        key_size, _ = key_shape = fitted_tile(tokens, source) if prefix else shape
        row_masks, masks = attention_passes.padded_masks(
            without_prefix(constants, prefix), size, key_size
        )
        source = pad_to_multiple(source, key_size) if prefix else rows["x"]
        memory = _tiled_keys_values(spec, bool(prefix), w, source, masks, key_shape)
        rows["x"] = memory.pop("x", rows["x"])
        rest = {name: value for name, value in w.items() if not name.startswith(("key/", "value/"))}
        rows |= prefixed(prefix, row_masks)
        shared |= prefixed(prefix, masks | memory | rest)
    wanted = rows["mask"] == REAL if spec.skip_padding else rows["mask"] != ABSENT
    result = map_tiles(
        functools.partial(apply_to_tile, spec), rows, shared, shape, wanted, {"x": "x"}
    )["x"]
    return result[:, : keras.ops.shape(x)[1]] if was_padded else result


def _default_tokens(spec: LayerSpec, tensors: Tensors) -> int:
    width = max(x.shape[-1] for name, x in tensors.items() if name.endswith("/kernel"))
    sizes = [
        attention_passes.default_tokens(attention, without_prefix(tensors, prefix), width)
        for prefix, attention in _attentions(spec).items()
    ]
    return min(sizes, default=max(tile_rows(4 * width), CPU.rows))


def _tiled_keys_values(
    spec: LayerSpec, is_cross: bool, w: Tensors, source: tf.Tensor, masks: Tensors, shape: TileShape
) -> Tensors:
    attention = spec.cross if is_cross and spec.cross else spec.attention
    project = keys_values if is_cross else self_keys_values
    global_queries = None
    if attention.attention_type == "block_sparse":
        ends = attention_math.global_rows(attention, source, masks)
        ends = part_input(spec, w, _opening_norm(spec, w | masks, ends))
        global_queries = split_heads(dense(w, "query", ends), attention.heads)
    # Under full attention a query that may see no key sees them all, so their values matter.
    is_real, wanted = masks["key_mask"] == REAL, masks["key_mask"] != ABSENT
    if is_cross:
        wanted &= is_real | ~tf.reduce_any(is_real, 1, keepdims=True)
    elif spec.skip_padding or global_queries is not None:
        wanted = is_real
    needed = ("key/", "value/", OPENING, *(["norm/"] if spec.prenorm and not is_cross else []))
    return attention_passes.prepare_keys_values(
        attention,
        lambda weights, rows: project(spec, weights, rows["x"]),
        _starting_with(w | masks, *needed),
        {"x": source},
        masks,
        global_queries,
        shape,
        wanted,
        handed_on=() if is_cross else ["x"],
    )
