"""The two passes of attention over a sequence: first all keys and values, then the queries."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from bigbird_ckpt.functional import attention_math as math
from bigbird_ckpt.functional.attention_math import ABSENT, AttentionSpec
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.recompute.tiling.tile_sizes import CPU, device, tile_rows
from bigbird_ckpt.recompute.tiling.tiles import (
    Tensors,
    Tile,
    TileShape,
    fitted_tile,
    is_untiled,
    map_tiles,
    pad_to_multiple,
)

# What attention reads besides queries, keys and values. The first two are always there.
CONSTANTS = ("mask", "key_mask", "pair_mask", "table", "last_block", "attention_seed", "first_head")
# From 32 MiB, glibc maps fresh pages for every tensor. More pieces take longer to trace.
_PIECE_BYTES, _MOST_PIECES = 28 * 2**20, 8
# project(weights, rows) gives `keys` and `values`, each (batch, length, heads, head size).
Projection = Callable[[Tensors, Tensors], Tensors]


def default_tokens(spec: AttentionSpec, masks: Tensors, width: int = 0) -> int:
    """Returns the tokens in a tile, which has all heads and perhaps other rows of this width.

    A tile does the work of a whole layer, so it has enough tokens for a CPU's matrix products.
    """
    keys = masks["key_mask"].shape[1]
    if spec.attention_type == "block_sparse":
        keys = masks["table"].shape[3] * spec.block_size
    rows = tile_rows(4 * max(spec.heads * keys, width)) if keys else device().fewest_rows
    return max(rows, CPU.rows)


def padded_masks(constants: Tensors, query_unit: Index, key_unit: Index) -> tuple[Tensors, Tensors]:
    """Fills the masks up to whole tiles. Returns those with a row per query, and the rest."""
    shared = dict(constants)
    rows = {"mask": pad_to_multiple(shared.pop("mask"), query_unit, ABSENT)}
    shared["key_mask"] = pad_to_multiple(shared["key_mask"], key_unit, ABSENT)
    if "pair_mask" in shared:
        pairs = pad_to_multiple(shared.pop("pair_mask"), query_unit)
        pairs = pad_to_multiple(pairs, key_unit, axis=3)
        batch = keras.ops.shape(rows["mask"])[0]
        rows["pair_mask"] = tf.broadcast_to(pairs, [batch, *keras.ops.shape(pairs)[1:]])
    return rows, shared


def prepare_keys_values(
    spec: AttentionSpec,
    project: Projection,
    weights: Tensors,
    source: Tensors,
    masks: Tensors,
    global_queries: tf.Tensor | None,
    shape: TileShape | None = None,
    wanted: tf.Tensor | None = None,
    handed_on: Sequence[str] = (),
) -> Tensors:
    """Returns what `attend` needs to know of the whole `source` sequence.

    That includes the result of block-sparse attention's global rows, which see every key.
    `masks` holds `key_mask` and the sparse pattern.
    `wanted` and `handed_on` are those of `map_tiles`.
    """
    key_mask, columns = masks["key_mask"], math.keeps_columns(bool(shape))
    if shape and isinstance(shape.positions, int):
        # A token costs less in this pass, and each tile leaves a share of the global rows.
        tiles = (key_mask.shape[1] or shape.positions) // shape.positions
        most = min(max(4 * device().rows // shape.positions, 1), 4)
        factor = next(factor for factor in range(most, 0, -1) if tiles % factor == 0)
        shape = shape._replace(positions=factor * shape.positions)

    def keys_values(_: Tile, rows: Tensors, shared: Tensors) -> Tensors:
        pair = project(shared, rows)
        if global_queries is None:
            return pair
        return {name: math.to_blocks(spec, x, columns) for name, x in pair.items()}

    size = shape if weights else None
    memory = map_tiles(keys_values, source, weights, size, wanted, handed_on=handed_on)
    others = {name: memory.pop(name) for name in handed_on}
    if global_queries is None:
        return others | {name: math.heads_first(x) for name, x in memory.items()}

    def share(tile: Tile, rows: Tensors, shared: Tensors) -> Tensors:
        return math.global_share(
            tile.rows_of(shared["queries"]), rows["keys"], rows["values"], rows["mask"], columns
        )

    blocked_mask = tf.reshape(key_mask, keras.ops.shape(memory["keys"])[:2] + (spec.block_size,))
    shares = map_tiles(
        share,
        {**memory, "mask": blocked_mask},
        {"queries": global_queries},
        shape and shape._replace(positions=shape.positions // spec.block_size),
        tf.reduce_any(blocked_mask == math.REAL, 2),
        handed_on=list(memory),
    )
    memory = {name: shares.pop(name) for name in memory}
    rows = {name: tf.reshape(x, [-1, *x.shape[-2:]]) for name, x in memory.items()}
    rows |= math.unlisted_blocks(memory, blocked_mask, masks, columns)
    return others | rows | {"global": math.join_shares(shares)}


def attend(
    spec: AttentionSpec, tile: Tile, queries: tf.Tensor, rows: Tensors, shared: Tensors
) -> tf.Tensor:
    """Attends from one tile. `rows` holds its `mask`, and perhaps its `pair_mask`."""
    if spec.attention_type == "block_sparse":
        return math.sparse_attention(spec, tile, queries, rows["mask"], shared)
    return math.full_attention(spec, tile, queries, rows["mask"], shared, rows.get("pair_mask"))


def _piece_lengths(spec: AttentionSpec, queries: tf.Tensor, table: tf.Tensor) -> list[int]:
    batch, length, heads, width = queries.shape
    if length is None or has_accelerator() or internals.in_xla_context():
        return [length]
    blocks, keys = length // spec.block_size, table.shape[3] * spec.block_size
    block_bytes = 4 * (batch or 1) * heads * keys * max(spec.block_size, width)
    count = min(blocks * block_bytes // _PIECE_BYTES + 1, _MOST_PIECES, blocks)
    return [(blocks + i) // count * spec.block_size for i in range(count)]


def _in_pieces(spec: AttentionSpec, rows: Tensors, shared: Tensors) -> tf.Tensor:
    """Runs plain block-sparse attention on a few runs of queries, if one's tensors would be large.

    Nothing is recomputed. On a CPU that saves a fifth of a step, which went to page faults.
    """
    lengths = _piece_lengths(spec, rows["queries"], shared["table"])
    if len(lengths) < 2:
        return attend(spec, Tile(), rows["queries"], rows, shared)
    queries, masks = (tf.split(rows[name], lengths, 1) for name in ("queries", "mask"))
    results = []
    for i, (piece, mask) in enumerate(zip(queries, masks, strict=True)):
        # A reshape sums each piece's sparse gradient. Else they would be joined, into a large one.
        memory = {n: tf.reshape(shared[n], keras.ops.shape(shared[n])) for n in ("keys", "values")}
        tile = Tile(start=sum(lengths[:i]))
        results.append(attend(spec, tile, piece, {"mask": mask}, shared | memory))
    return tf.concat(results, 1)


def core_attention(
    settings: tuple[AttentionSpec, int | None], inputs: Tensors, _: Tensors, constants: Tensors
) -> tf.Tensor:
    """Runs both passes on projected `queries`, `keys` and `values`, in tiles if a size is set."""
    spec, tile_size = settings[0], None if is_untiled() else settings[1]
    query_tile, key_tile = (
        fitted_tile(tile_size, inputs[name], spec.block_size) if tile_size else None
        for name in ("queries", "keys")
    )
    query_unit, key_unit = (x.positions if x else spec.block_size for x in (query_tile, key_tile))
    rows, shared = padded_masks(constants, query_unit, key_unit)
    queries = rows["queries"] = pad_to_multiple(inputs["queries"], query_unit)
    source = {name: pad_to_multiple(inputs[name], key_unit) for name in ("keys", "values")}
    ends = None
    if spec.attention_type == "block_sparse":
        ends = math.global_rows(spec, queries, shared)
    shared |= prepare_keys_values(spec, lambda _, pair: pair, {}, source, shared, ends, key_tile)

    def one_tile(tile: Tile, tile_rows: Tensors, whole: Tensors) -> Tensors:
        return {"context": attend(spec, tile, tile_rows["queries"], tile_rows, whole)}

    if tile_size or spec.attention_type != "block_sparse":
        like = {"context": "queries"}
        result = map_tiles(one_tile, rows, shared, query_tile, None, like)["context"]
    else:
        result = _in_pieces(spec, rows, shared)
    length = keras.ops.shape(inputs["queries"])[1]
    return result if queries is inputs["queries"] else result[:, :length]
