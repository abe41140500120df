"""Decoding token by token, with the keys and values of both attentions cached."""

import dataclasses
import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from bigbird_ckpt.functional import beam_search, layer_math, primitives
from bigbird_ckpt.functional.attention_math import REAL, heads_first, write_cache
from bigbird_ckpt.functional.layer_math import CROSS, LayerSpec, without_prefix
from bigbird_ckpt.functional.search_rules import SearchRules
from bigbird_ckpt.recompute.tiling.tiles import Tensors, Tile

# Which slots of the caches each beam sees, and each layer's cache.
_State = tuple[tf.Tensor, list[Tensors]]


def cross_cache(spec: LayerSpec, weights: Tensors, source: tf.Tensor) -> Tensors:
    """Projects the encoder's output for one layer."""
    pair = layer_math.keys_values(spec, without_prefix(weights, CROSS), source)
    return {"cross_k": heads_first(pair["keys"]), "cross_v": heads_first(pair["values"])}


def cached_layer(
    spec: LayerSpec, x: tf.Tensor, tensors: Tensors, cache: Tensors, start: int | tf.Tensor
) -> tuple[tf.Tensor, Tensors]:
    """Runs a decoder layer on the positions from `start`. Returns them and the new `k` and `v`.

    `tensors` holds the weights and constants that `layer_math.transformer_layer` takes.
    """
    pair = layer_math.self_keys_values(spec, without_prefix(tensors, ""), x)
    new = {name[0]: write_cache(cache[name[0]], pair[name], start) for name in pair}
    memory = {"keys": new["k"], "values": new["v"]}
    memory |= {CROSS + "keys": cache["cross_k"], CROSS + "values": cache["cross_v"]}
    return layer_math.apply_to_tile(spec, Tile(), tensors | {"x": x}, tensors | memory)["x"], new


@dataclasses.dataclass(frozen=True)
class SearchSpec:
    """All that decides the program of a search."""

    layer: LayerSpec
    embedding_scale: float
    length: int
    rules: SearchRules  # but for their `alpha`, which is an argument
    start_id: int
    end_id: int
    pad_id: int


def _search(
    spec: SearchSpec, outer: Tensors, layers: list[Tensors], source: tf.Tensor, real: tf.Tensor
) -> tf.Tensor:
    """The beams of an example are its queries, so they share the encoder's keys and values.

    They share one self-attention cache too, with a slot for each step and beam. Each sees only
    its ancestors' slots, so that no cache is ever reordered.
    """
    beams, heads = spec.rules.beam_size, spec.layer.attention.heads
    batch, _, width = keras.ops.shape(source)
    slots = spec.length * beams
    crosses = [cross_cache(spec.layer, weights, source) for weights in layers]
    everything = tf.fill([batch, beams], REAL)
    masks = {"mask": everything, "key_mask": tf.fill([batch, slots], REAL)}
    masks |= {CROSS + "mask": everything, CROSS + "key_mask": tf.cast(real, tf.int32)}

    def normalized(x: tf.Tensor) -> tf.Tensor:
        return primitives.layer_norm(outer, "norm", x, spec.layer.epsilon)

    def step(
        ids: tf.Tensor, parents: tf.Tensor, position: tf.Tensor, state: _State
    ) -> tuple[tf.Tensor, _State]:
        own_slot = tf.range(slots) == position * beams + tf.range(beams)[:, None]
        seen = tf.gather(state[0], parents, batch_dims=1) | own_slot
        x = tf.gather(outer["words"], ids) * spec.embedding_scale
        x = tf.cast(x + tf.gather(outer["positions"], position), source.dtype)
        x = x if spec.layer.prenorm else normalized(x)
        written = []
        for weights, cache, cross in zip(layers, state[1], crosses, strict=True):
            tensors = weights | masks | {"pair_mask": seen[:, :, None]}
            x, cache = cached_layer(spec.layer, x, tensors, cache | cross, position * beams)
            written.append(cache)
        x = normalized(x) if spec.layer.prenorm else x
        return logits(outer["words"], x, outer.get("bias")), (seen, written)

    empty = tf.zeros([batch, heads, slots, width // heads], source.dtype)
    state = tf.zeros([batch, beams, slots], tf.bool), [{"k": empty, "v": empty} for _ in layers]
    start = (step, state, tf.fill([batch], spec.start_id), spec.length)
    limits = spec.end_id, spec.pad_id, functools.partial(spec.rules.restricted, end_id=spec.end_id)
    if beams == 1:
        return beam_search.greedy_search(*start, *limits)
    if spec.rules.search_rules == "upstream":
        return beam_search.beam_search(*start, beams, outer["alpha"], *limits)
    return beam_search.huggingface_beam_search(
        *start, beams, outer["alpha"], *limits, spec.rules.early_stopping
    )


def logits(words: tf.Tensor, hidden: tf.Tensor, bias: tf.Tensor | None = None) -> tf.Tensor:
    """Scores each row of the word table, in at least float32."""
    table = tf.cast(words, hidden.dtype)
    rows = tf.reshape(hidden, [-1, table.shape[1]])
    # With few rows, XLA's CPU kernels are faster when the large operand is on the left.
    rows = tf.transpose(tf.matmul(table, rows, transpose_b=True))
    scores = primitives.widened(tf.reshape(rows, [*keras.ops.shape(hidden)[:-1], table.shape[0]]))
    return scores if bias is None else scores + tf.cast(bias, scores.dtype)


@functools.lru_cache(maxsize=16)
def compiled_search(spec: SearchSpec) -> Callable[..., tf.Tensor]:
    """Returns `search(outer, layers, encoder output, encoder mask)`, compiled by XLA.

    `outer` holds `words`, `positions`, `alpha`, the stack's norm and perhaps a `bias`. `layers`
    holds each layer's weights.
    """
    return tf.function(lambda *tensors: _search(spec, *tensors), jit_compile=True, autograph=False)
