"""Attention as pure functions of one tile of queries. The whole sequence is a tile too.

Token masks are int32: `REAL`, `PADDING`, or `ABSENT` for places that only fill up a tile.
Queries, keys and values arrive as (batch, length, heads, head size).

A sparse pattern is a `table` of the key blocks that each query block sees, (1, blocks, heads,
slots). Where each document has its own, the table has a row for each, and `last_block`, (batch,),
tells where each one ends.
"""

import dataclasses
import math
from collections.abc import Mapping

import keras
import tensorflow as tf

from bigbird_ckpt.functional.primitives import widened
from bigbird_ckpt.functional.random_plans import FIXED_SLOTS, most_full_blocks
from bigbird_ckpt.recompute.replay.dropout import dropout_at
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.recompute.tiling.tiles import Tensors, Tile, TileShape, is_untiled, map_tiles

REAL, PADDING, ABSENT = 1, 0, -1
_MASKED, _EXCLUDED = -10000.0, -1e9


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """The sizes and settings of one attention layer."""

    attention_type: str
    heads: int
    block_size: int = 1
    dropout_rate: float = 0.0


def keeps_columns(is_tiled: bool) -> bool:
    """Tells whether block-sparse keys and values are kept transposed, a column for each token.

    Their gradients then come without transposing the scores, which is slow in XLA on a CPU.
    """
    return is_tiled and not has_accelerator()


def _scores(
    queries: tf.Tensor, keys: tf.Tensor, bias: tf.Tensor, columns: bool = False
) -> tf.Tensor:
    scaled = queries * (1 / math.sqrt(queries.shape[-1]))
    scores = widened(tf.matmul(scaled, keys, transpose_b=not columns))
    return scores + tf.cast(bias, scores.dtype)


def _average(probabilities: tf.Tensor, values: tf.Tensor, columns: bool = False) -> tf.Tensor:
    return tf.matmul(tf.cast(probabilities, values.dtype), values, transpose_b=columns)


def _softmax_parts(
    queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, bias: tf.Tensor, columns: bool
) -> Tensors:
    """Returns what attention gives as `share` / `total`, both relative to exp(`peak`).

    Dividing the result is less work than dividing every weight.
    """
    scores = _scores(queries, keys, bias, columns)
    peak = tf.stop_gradient(tf.reduce_max(scores, -1, keepdims=True))
    weights = tf.exp(scores - peak)
    total = tf.reduce_sum(weights, -1, keepdims=True)
    if values.dtype == tf.float16:  # which the sum over many keys could overflow
        share = widened(_average(weights / total, values, columns)) * total
    else:
        share = widened(_average(weights, values, columns))
    return {"share": share, "total": total, "peak": peak}


def heads_first(x: tf.Tensor) -> tf.Tensor:
    """Exchanges the length and head axes."""
    return tf.transpose(x, [0, 2, 1, 3])


def write_cache(cache: tf.Tensor, new: tf.Tensor, start: int | tf.Tensor) -> tf.Tensor:
    """Puts `new`, (batch, count, heads, head size), into (batch, heads, length, head size)."""
    batch, count, heads, _ = keras.ops.shape(new)
    axes = tf.range(batch), tf.cast(start, tf.int32) + tf.range(count), tf.range(heads)
    example, place, head = tf.meshgrid(*axes, indexing="ij")
    places = tf.stack([example, head, place], -1)
    return tf.tensor_scatter_nd_update(tf.cast(cache, new.dtype), places, new)


def full_attention(
    spec: AttentionSpec,
    tile: Tile,
    queries: tf.Tensor,
    query_mask: tf.Tensor,
    shared: Mapping[str, tf.Tensor],
    pair_mask: tf.Tensor | None = None,
) -> tf.Tensor:
    """Attends to every key.

    `shared` holds `keys` and `values` (batch, heads, length, head size) and `key_mask`. It may
    hold `attention_seed` and this rank's `first_head`, for dropout, and `table`, to mask what
    block-sparse attention skips.
    `pair_mask` is (batch or 1, queries, heads or 1, keys), with 1 for "attend".
    """
    key_mask = tile.rows_of(shared["key_mask"])[:, None, None, :]
    allowed = tf.cast((query_mask == REAL)[:, None, :, None] & (key_mask == REAL), tf.float32)
    if pair_mask is not None:
        allowed *= tf.cast(heads_first(pair_mask), tf.float32)
    repeats = 0.0
    if "table" in shared:
        sizes = keras.ops.shape(queries)[1], keras.ops.shape(key_mask)[3]
        counts = _sparse_counts(spec, tile, shared, *sizes)
        allowed *= tf.minimum(counts, 1)
        if "last_block" in shared:  # in `transformers`, a block that is listed twice counts twice
            repeats = tf.math.log(tf.maximum(counts, 1))
    bias = tf.where(key_mask == ABSENT, _EXCLUDED, (1 - allowed) * _MASKED + repeats)
    probabilities = tf.nn.softmax(_scores(heads_first(queries), tile.rows_of(shared["keys"]), bias))
    probabilities = dropout_at(
        probabilities,
        spec.dropout_rate,
        shared.get("attention_seed"),
        (tile.example, shared.get("first_head", 0), tile.start),
    )
    return heads_first(_average(probabilities, tile.rows_of(shared["values"])))


def _pattern(tile: Tile, shared: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the table and the last block of the tile's examples, or the one that all share."""
    if "last_block" in shared:
        return tile.rows_of(shared["table"]), tile.rows_of(shared["last_block"])
    return shared["table"], tf.constant([shared["table"].shape[1] - 1])


def _is_short(table: tf.Tensor, last_block: tf.Tensor) -> tf.Tensor:
    return last_block < most_full_blocks(table.shape[3] - FIXED_SLOTS)


def _sparse_counts(
    spec: AttentionSpec, tile: Tile, shared: Mapping[str, tf.Tensor], queries: int, keys: int
) -> tf.Tensor:
    """Returns how often each query sees each key, (examples or 1, heads, queries, keys)."""
    table, last = _pattern(tile, shared)
    blocks = table.shape[1]
    query_blocks = tf.minimum((tile.start + tf.range(queries)) // spec.block_size, blocks - 1)
    listed = tf.reduce_sum(tf.one_hot(tf.gather(table, query_blocks, axis=1), blocks), axis=3)
    sees_all = (query_blocks == 0) | (query_blocks == last[:, None])
    if "last_block" in shared:
        sees_all |= _is_short(table, last)[:, None]
    by_block = tf.where(sees_all[..., None, None], 1.0, listed)
    key_blocks = tf.minimum(tf.range(keys) // spec.block_size, blocks - 1)
    return heads_first(tf.gather(by_block, key_blocks, axis=3))


def to_blocks(spec: AttentionSpec, x: tf.Tensor, columns: bool = False) -> tf.Tensor:
    """Returns (batch, blocks, heads, block size, head size); `columns` exchanges the last two."""
    batch, length, heads, size = keras.ops.shape(x)
    blocked = tf.reshape(x, [batch, length // spec.block_size, spec.block_size, heads, size])
    return tf.transpose(blocked, [0, 1, 3, 4, 2] if columns else [0, 1, 3, 2, 4])


def global_rows(spec: AttentionSpec, x: tf.Tensor, pattern: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Returns the first block of `x`, followed by the last block of each example's pattern."""
    size, table = spec.block_size, pattern["table"]
    if "last_block" in pattern:
        batch, length, *rest = keras.ops.shape(x)
        blocks = tf.reshape(x, [batch * (length // size), size, *rest])
        chosen = tf.range(batch)[:, None] * (length // size) + pattern["last_block"][:, None] * [
            0,
            1,
        ]
        return tf.reshape(tf.gather(blocks, tf.reshape(chosen, [-1])), [batch, 2 * size, *rest])
    last = keras.ops.minimum((table.shape[1] - 1) * size, keras.ops.shape(x)[1] - size)
    if is_untiled() or internals.is_watched_twice([x]):
        final = tf.ensure_shape(x[:, last : last + size], [x.shape[0], size, *x.shape[2:]])
    else:  # Under XLA the gradient of this op needs less memory, but has no gradient of its own.
        inner = x.shape.rank - 2
        final = tf.slice(x, [0, last, *[0] * inner], [-1, size, *[-1] * inner])
    return tf.concat([x[:, :size], final], axis=1)


def _joined_blocks(blocked: tf.Tensor, columns: bool) -> tf.Tensor:
    """Turns what `to_blocks` gives into one matrix for each example and head."""
    batch, blocks, heads, rows, width = keras.ops.shape(blocked)
    order = [0, 2, 3, 1, 4] if columns else [0, 2, 1, 3, 4]
    matrix = [rows, blocks * width] if columns else [blocks * rows, width]
    return tf.reshape(tf.transpose(blocked, order), [batch, heads, *matrix])


def global_share(
    queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, key_mask: tf.Tensor, columns: bool
) -> Tensors:
    """Attends from the global rows to one tile of blocked keys. `join_shares` weighs the tiles."""
    batch, blocks, size = keras.ops.shape(key_mask)
    keys, values = (_joined_blocks(x, columns) for x in (keys, values))
    bias = tf.reshape(tf.where(key_mask == REAL, 0.0, _MASKED), [batch, 1, 1, blocks * size])
    parts = _softmax_parts(heads_first(queries), keys, values, bias, columns)
    return {name: x[:, None] for name, x in parts.items()}


def join_shares(shares: Tensors) -> tf.Tensor:
    """Returns the global rows' result, (batch, heads, 2 x block size, head size)."""
    skipped, peaks = shares["total"] == 0, tf.stop_gradient(shares["peak"])
    peaks = tf.where(skipped, tf.cast(_EXCLUDED, peaks.dtype), peaks)
    weights = tf.exp(peaks - tf.reduce_max(peaks, 1, keepdims=True))
    total = tf.reduce_sum(weights * shares["total"], axis=1)
    # The total is at least 1, unless the example is all padding.
    return tf.reduce_sum(weights * shares["share"], axis=1) / tf.maximum(total, 0.5)


def unlisted_blocks(
    blocked: Tensors, blocked_mask: tf.Tensor, pattern: Mapping[str, tf.Tensor], columns: bool
) -> Tensors:
    """Returns the keys and values that full attention on a short document has no table slots for.

    Wider tables would slow every document down. `blocked` holds `keys` and `values` as `to_blocks`
    gives them. The result is empty unless each document has its own pattern.
    """
    table = pattern["table"]
    slots = table.shape[3]
    count = most_full_blocks(slots - FIXED_SLOTS) - slots
    if "last_block" not in pattern or not count:
        return {}

    def taken(x: tf.Tensor) -> tf.Tensor:
        x = x[:, slots : slots + count]
        missing = count - keras.ops.shape(x)[1]
        x = tf.pad(x, [[0, 0], [0, missing], *[[0, 0]] * (x.shape.rank - 2)])
        return tf.ensure_shape(x, [None, count, *x.shape[2:]])

    is_seen = (taken(blocked_mask) == REAL) & _is_short(table, pattern["last_block"])[:, None, None]
    batch, _, size = keras.ops.shape(is_seen)
    unlisted = {"unlisted_mask": tf.reshape(is_seen, [batch, 1, 1, 1, count * size])}
    for name, x in blocked.items():
        unlisted[f"unlisted_{name}"] = _joined_blocks(taken(x), columns)[:, None]
    return unlisted


def _with_unlisted_blocks(
    tile: Tile, queries: tf.Tensor, parts: Tensors, shared: Mapping[str, tf.Tensor]
) -> tf.Tensor:
    """Returns attention's result from `parts`, with what `unlisted_blocks` adds to it.

    Only the first query blocks do more work, and on a CPU the tiles of a long document skip it.
    """
    most = most_full_blocks(shared["table"].shape[3] - FIXED_SLOTS)
    memory = {name: tile.rows_of(shared[f"unlisted_{name}"]) for name in ("keys", "values", "mask")}

    def attend(_: Tile, rows: Tensors, document: Tensors) -> Tensors:
        bias, columns = tf.where(document["mask"], 0.0, _EXCLUDED), keeps_columns(not tile.is_whole)
        return _softmax_parts(rows["queries"], document["keys"], document["values"], bias, columns)

    first, shape, wanted = queries[:, :most], None, None
    if tile.is_single and not has_accelerator():  # XLA would hoist the work out of a single turn
        shape, wanted = TileShape(1), tf.fill(first.shape[:2], tf.reduce_any(memory["mask"]))
    listed = {name: x[:, :most] for name, x in parts.items()}
    further = map_tiles(attend, {"queries": first}, memory, shape, wanted)
    lead = tf.stop_gradient(further["peak"] - listed["peak"])
    lead = tf.where(further["total"] == 0, tf.cast(_EXCLUDED, lead.dtype), lead)
    old, new = tf.sigmoid(-lead), tf.sigmoid(lead)  # in the ratio of the peaks' exponentials
    total = old * listed["total"] + new * further["total"]
    result = listed["share"] * (old / total) + further["share"] * (new / total)
    if queries.shape[1] is not None and queries.shape[1] <= most:
        return result
    return tf.concat([result, parts["share"][:, most:] / parts["total"][:, most:]], 1)


def sparse_attention(
    spec: AttentionSpec,
    tile: Tile,
    queries: tf.Tensor,
    query_mask: tf.Tensor,
    shared: Mapping[str, tf.Tensor],
) -> tf.Tensor:
    """Attends to the key blocks that `table` lists, and puts the global rows in their places.

    `shared` holds `keys` and `values` as `to_blocks` gives them, with the first three axes as one;
    `key_mask`, the pattern, `global`, which is the result of `join_shares`, and what
    `unlisted_blocks` returns.
    """
    size, (table, last) = spec.block_size, _pattern(tile, shared)
    blocked = to_blocks(spec, queries)
    batch, own_blocks, heads, _, width = keras.ops.shape(blocked)
    blocks, slots = keras.ops.shape(shared["key_mask"])[1] // size, table.shape[3]
    query_blocks = tile.start // size + tf.range(own_blocks)
    listed = tf.gather(table, tf.minimum(query_blocks, table.shape[1] - 1), axis=1)
    exists = (listed >= 0) & (listed < blocks)
    examples = tile.rows_of(tf.range(keras.ops.shape(shared["key_mask"])[0]))
    chosen = examples[:, None, None, None] * blocks + tf.where(exists, listed, 0)
    key_count, columns = slots * size, keeps_columns(not tile.is_whole)

    def gather(name: str) -> tf.Tensor:
        rows = tf.gather(shared[name], tf.reshape(chosen * heads + tf.range(heads)[:, None], [-1]))
        if not columns:
            return tf.reshape(rows, [batch, own_blocks, heads, key_count, width])
        rows = tf.transpose(tf.reshape(rows, [-1, slots, width, size]), [0, 2, 1, 3])
        return tf.reshape(rows, [batch, own_blocks, heads, width, key_count])

    is_real = tf.gather(tf.reshape(shared["key_mask"] == REAL, [-1, size]), chosen)
    bias = tf.where(is_real & exists[..., None], 0.0, _MASKED)
    bias = tf.reshape(bias, [batch, own_blocks, heads, 1, key_count])
    parts = _softmax_parts(blocked, gather("keys"), gather("values"), bias, columns)
    if "unlisted_mask" in shared:
        result = tf.cast(_with_unlisted_blocks(tile, blocked, parts, shared), queries.dtype)
    else:
        result = tf.cast(parts["share"] / parts["total"], queries.dtype)

    first, final = tf.split(
        tf.cast(tile.rows_of(shared["global"]), result.dtype)[:, None], 2, axis=3
    )
    place = query_blocks[:, None, None, None]
    result = tf.where(
        place == 0, first, tf.where(place == last[:, None, None, None, None], final, result)
    )
    result = tf.reshape(tf.transpose(result, [0, 1, 3, 2, 4]), keras.ops.shape(queries))
    return result * tf.cast(query_mask == REAL, result.dtype)[:, :, None, None]
