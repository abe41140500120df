"""Attention as pure functions of one tile of queries. The whole sequence is a tile too.

Token masks are int32: `REAL`, `PADDING`, or `ABSENT` for places that only fill up a tile.
Queries, keys and values arrive as (batch, length, heads, head size).
"""

import dataclasses
import math
from collections.abc import Mapping

import keras
import tensorflow as tf

from bigbird_ckpt.functional.primitives import widened
from bigbird_ckpt.recompute.replay.dropout import dropout_at
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.recompute.tiling.tiles import Tensors, Tile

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
    key_mask = tile.own(shared["key_mask"])[:, None, None, :]
    allowed = tf.cast((query_mask == REAL)[:, None, :, None] & (key_mask == REAL), tf.float32)
    if pair_mask is not None:
        allowed *= tf.cast(heads_first(pair_mask), tf.float32)
    if "table" in shared:
        places = tile.start + tf.range(keras.ops.shape(queries)[1])
        allowed *= _sparse_pairs(spec, shared["table"], places, keras.ops.shape(key_mask)[3])
    bias = tf.where(key_mask == ABSENT, _EXCLUDED, (1 - allowed) * _MASKED)
    probabilities = tf.nn.softmax(_scores(heads_first(queries), tile.own(shared["keys"]), bias))
    probabilities = dropout_at(
        probabilities,
        spec.dropout_rate,
        shared.get("attention_seed"),
        (tile.example, shared.get("first_head", 0), tile.start),
    )
    return heads_first(_average(probabilities, tile.own(shared["values"])))


def _sparse_pairs(spec: AttentionSpec, table: tf.Tensor, places: tf.Tensor, keys: int) -> tf.Tensor:
    last = table.shape[0] - 1
    query_blocks = tf.minimum(places // spec.block_size, last)
    listed = tf.reduce_max(tf.one_hot(tf.gather(table, query_blocks), last + 1), axis=2)
    is_global = (query_blocks == 0) | (query_blocks == last)
    by_block = tf.where(is_global[:, None, None], 1.0, listed)
    by_key = tf.gather(by_block, tf.minimum(tf.range(keys) // spec.block_size, last), axis=2)
    return tf.transpose(by_key, [1, 0, 2])[None]


def to_blocks(spec: AttentionSpec, x: tf.Tensor, columns: bool = False) -> tf.Tensor:
    """Returns (batch, blocks, heads, block size, head size); `columns` exchanges the last two."""
    batch, length, heads, size = keras.ops.shape(x)
    blocked = tf.reshape(x, [batch, length // spec.block_size, spec.block_size, heads, size])
    return tf.transpose(blocked, [0, 1, 3, 4, 2] if columns else [0, 1, 3, 2, 4])


def global_rows(spec: AttentionSpec, x: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
    """Returns the first block of `x`, followed by the last block of the model's full length."""
    size = spec.block_size
    last = keras.ops.minimum((table.shape[0] - 1) * size, keras.ops.shape(x)[1] - size)
    inner = x.shape.rank - 2
    final = tf.slice(x, [0, last, *[0] * inner], [-1, size, *[-1] * inner])
    return tf.concat([x[:, :size], final], axis=1)


def global_share(
    queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, key_mask: tf.Tensor, columns: bool
) -> Tensors:
    """Attends from the global rows to one tile of blocked keys. `join_shares` weighs the tiles."""
    batch, _, heads, width = keras.ops.shape(queries)
    _, blocks, size = keras.ops.shape(key_mask)
    order = [0, 2, 3, 1, 4] if columns else [0, 2, 1, 3, 4]
    matrix = [width, blocks * size] if columns else [blocks * size, width]
    keys, values = (
        tf.reshape(tf.transpose(x, order), [batch, heads, *matrix]) for x in (keys, values)
    )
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


def sparse_attention(
    spec: AttentionSpec,
    tile: Tile,
    queries: tf.Tensor,
    query_mask: tf.Tensor,
    shared: Mapping[str, tf.Tensor],
) -> tf.Tensor:
    """Attends to the key blocks that `table` lists, and puts the global rows in their places.

    `shared` holds `keys` and `values` as `to_blocks` gives them, with the first three axes as one;
    `key_mask`, `table` and `global`, which is the result of `join_shares`.
    """
    size, table = spec.block_size, shared["table"]
    blocked = to_blocks(spec, queries)
    batch, own_blocks, heads, _, width = keras.ops.shape(blocked)
    blocks, last = keras.ops.shape(shared["key_mask"])[1] // size, table.shape[0] - 1
    query_blocks = tile.start // size + tf.range(own_blocks)
    listed = tf.gather(table, tf.minimum(query_blocks, last))
    exists = (listed >= 0) & (listed < blocks)
    examples = tile.example + tf.range(batch)
    chosen = examples[:, None, None, None] * blocks + tf.where(exists, listed, 0)
    key_count, columns = table.shape[2] * size, keeps_columns(not tile.is_whole)

    def gather(name: str) -> tf.Tensor:
        rows = tf.gather(shared[name], tf.reshape(chosen * heads + tf.range(heads)[:, None], [-1]))
        if not columns:
            return tf.reshape(rows, [batch, own_blocks, heads, key_count, width])
        rows = tf.transpose(tf.reshape(rows, [-1, table.shape[2], width, size]), [0, 2, 1, 3])
        return tf.reshape(rows, [batch, own_blocks, heads, width, key_count])

    is_real = tf.gather(tf.reshape(shared["key_mask"], [-1, size]), chosen) == REAL
    bias = tf.where(is_real & exists[..., None], 0.0, _MASKED)
    bias = tf.reshape(bias, [batch, own_blocks, heads, 1, key_count])
    parts = _softmax_parts(blocked, gather("keys"), gather("values"), bias, columns)
    result = tf.cast(parts["share"] / parts["total"], queries.dtype)

    first, final = tf.split(tf.cast(tile.own(shared["global"]), result.dtype)[:, None], 2, axis=3)
    place = query_blocks[:, None, None, None]
    result = tf.where(place == 0, first, tf.where(place == last, final, result))
    result = tf.reshape(tf.transpose(result, [0, 1, 3, 2, 4]), keras.ops.shape(queries))
    return result * tf.cast(query_mask == REAL, result.dtype)[:, :, None, None]
