"""Multi-headed attention: full, block-sparse, or full with the block-sparse mask."""

import dataclasses
import functools
import random
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.model import ATTENTION_TYPES, AttentionSettings
from bigbird_ckpt.functional import attention_math, attention_passes, primitives, random_plans
from bigbird_ckpt.functional.arguments import ActivationLike, Index, TensorLike
from bigbird_ckpt.functional.attention_math import REAL, AttentionSpec
from bigbird_ckpt.functional.primitives import split_heads
from bigbird_ckpt.layers.base import (
    Dense,
    ScopedLayer,
    constructor_arguments,
    within_length,
    without_keras_mask,
)
from bigbird_ckpt.models.bigbird import caches
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.replay.context import may_recompute
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout
from bigbird_ckpt.recompute.runtime.internals import unconverted
from bigbird_ckpt.recompute.runtime.ranks import current_ranks
from bigbird_ckpt.recompute.tiling.compiled import compiled_region
from bigbird_ckpt.recompute.tiling.tiles import Tensors


@keras.saving.register_keras_serializable("bigbird_ckpt")
class MultiHeadedAttentionLayer(caches.TakesCache, ScopedLayer):
    """Projects queries, keys and values and attends. The heads are returned apart.

    The sparse types take one sequence length and one block size for both sides, and any input
    up to that length. With too few blocks for their pattern they warn and attend fully. Only
    full attention applies `attention_probs_dropout_prob`. Inputs are `input_size` wide: by
    default, as wide as all the heads together. A layer with a `twin` shares its projections.

    With `attention_rules="huggingface"` each document gets the pattern that `transformers` gives
    it alone and unpadded, in a model of `max_position_embeddings`.

    Attributes:
        rand_attn: The random key blocks, (heads, blocks - 2, num_rand_blocks), if sparse.
    """

    takes_layer_plan = True

    def __init__(
        self,
        attention_type: str,
        num_attention_heads: int = 1,
        size_per_head: int = 512,
        num_rand_blocks: int = 3,
        from_seq_length: int = 1024,
        to_seq_length: int = 1024,
        from_block_size: int = 64,
        to_block_size: int = 64,
        attention_probs_dropout_prob: float = 0.0,
        initializer_range: float = 0.02,
        use_bias: bool = True,
        seed: int | None = None,
        query_act: ActivationLike = None,
        key_act: ActivationLike = None,
        value_act: ActivationLike = None,
        name: str | None = None,
        *,
        input_size: int | None = None,
        attention_rules: str = "upstream",
        max_position_embeddings: int = 4096,
        twin: "MultiHeadedAttentionLayer | None" = None,
        **kwargs: Any,
    ) -> None:
        if attention_type not in ATTENTION_TYPES:
            raise NotImplementedError(
                f"attention_type must be one of {', '.join(ATTENTION_TYPES)}, "
                f"not {attention_type!r}."
            )
        AttentionSettings.declared()["attention_rules"].check(attention_rules)
        seed = random.randrange(2**31) if seed is None else seed  # kept, so that saving keeps it
        arguments = constructor_arguments(locals())
        super().__init__(name=name, **kwargs)
        self._arguments, self.supports_masking = arguments, True
        self.rand_attn = None
        if attention_type != "original_full":
            if (from_seq_length, from_block_size) != (to_seq_length, to_block_size):
                raise ValueError(
                    f"{attention_type} attention needs one length and block size on both sides, "
                    f"not {from_seq_length} and {to_seq_length} in blocks of {from_block_size} "
                    f"and {to_block_size}. Use original_full between different sequences."
                )
            length = from_seq_length + -from_seq_length % from_block_size
            self.rand_attn = random_plans.random_blocks(
                length, from_block_size, num_attention_heads, num_rand_blocks, seed
            )
            if self.rand_attn is None and attention_rules == "upstream":
                warnings.warn(
                    f"{length} tokens in blocks of {from_block_size} leave too few blocks for "
                    f"{num_rand_blocks} random ones, so attention is full. A smaller block_size "
                    "would keep it sparse.",
                    stacklevel=1,
                )
        sparse = self.rand_attn is not None
        self.attention_type = attention_type if sparse else "original_full"
        self.num_attention_heads = num_attention_heads
        self.ranks = current_ranks()
        self._rank_heads = num_attention_heads // self.ranks.size
        self.block_size = from_block_size if sparse else 1
        self._table = None if self.rand_attn is None else random_plans.key_blocks(self.rand_attn)
        width = num_attention_heads * size_per_head
        with self.own_scope():
            self.query_layer, self.key_layer, self.value_layer = (
                getattr(twin, f"{part}_layer", None)
                or Dense(
                    input_size or width,
                    width,
                    initializer_range,
                    use_bias,
                    primitives.get_activation(activation),
                    split_axis=1,
                    name=part,
                    dtype=self.dtype_policy,
                )
                for part, activation in (
                    ("query", query_act),
                    ("key", key_act),
                    ("value", value_act),
                )
            )
            rate = 0.0 if sparse else attention_probs_dropout_prob
            self.dropout = RecomputingDropout(rate, name="dropout", dtype=self.dtype_policy)

    @property
    def spec(self) -> AttentionSpec:
        """The settings that the attention functions need."""
        return AttentionSpec(
            self.attention_type, self._rank_heads, self.block_size, self.dropout.rate
        )

    def spec_for(self, constants: Tensors) -> AttentionSpec:
        """The settings for one input. Without a table it is too short for the sparse pattern."""
        if "table" in constants:
            return self.spec
        return dataclasses.replace(self.spec, attention_type="original_full", block_size=1)

    def _pattern(self, key_mask: tf.Tensor, rank_heads: slice, training: bool) -> Tensors:
        """Returns the sparse pattern as `attention_math` takes it; nothing for full attention."""
        assert self._table is not None
        given, table = dict(self._arguments), self._table
        size, count = self.block_size, given["num_rand_blocks"]
        if given["attention_rules"] == "upstream":
            return {"table": tf.constant(table[None, :, rank_heads])}
        blocks = -(-(key_mask.shape[1] or given["from_seq_length"]) // size)
        if blocks <= random_plans.most_full_blocks(count):
            return {}
        plans = np.zeros((2, blocks, self.num_attention_heads, count), np.int32)
        if training:
            plan = (len(table) * size, size, self.num_attention_heads, count, given["seed"])
            positions = given["max_position_embeddings"]
            plans = random_plans.huggingface_plans(*plan, positions)[:, :blocks]
        tables, last_block = random_plans.document_tables(
            plans[:, :, rank_heads], size, key_mask == REAL
        )
        return {"table": tables, "last_block": last_block}

    def tensors(self) -> Tensors:
        """Returns the weights of the three projections."""
        return (
            self.query_layer.tensors("query")
            | self.key_layer.tensors("key")
            | self.value_layer.tensors("value")
        )

    def constants(
        self,
        queries: tf.Tensor,
        keys: tf.Tensor,
        masks: Sequence[TensorLike | None],
        training: bool | None,
        keras_masks: tuple[tf.Tensor | None, tf.Tensor | None] = (None, None),
    ) -> Tensors:
        """Turns Google's list of masks into token masks, and adds the table and dropout seed.

        `keras_masks` are those that the queries and the keys carry. They hide further tokens.
        """
        pairs, _, from_mask, to_mask, from_blocked, to_blocked = [*masks, *[None] * 6][:6]
        constants = {
            "mask": _token_mask(queries, keras_masks[0], from_mask, from_blocked),
            "key_mask": _token_mask(keys, keras_masks[1], to_mask, to_blocked),
            "attention_seed": self.dropout.next_seed(training),
        }
        first = current_ranks().rank * self._rank_heads
        if self.ranks.size > 1:
            constants["first_head"] = tf.constant(first)
        if self._table is not None:
            limit = len(self._table) * self.block_size
            constants["mask"] = within_length(constants["mask"], limit)
            rank_heads = slice(first, first + self._rank_heads)
            constants |= self._pattern(constants["key_mask"], rank_heads, bool(training))
        if pairs is not None and self.spec_for(constants).attention_type != "block_sparse":
            pairs = tf.stop_gradient(pairs)
            size = [
                *keras.ops.shape(pairs)[:2],
                keras.ops.shape(queries)[1],
                keras.ops.shape(keys)[1],
            ]
            constants["pair_mask"] = attention_math.heads_first(tf.broadcast_to(pairs, size))
        elif pairs is not None and to_mask is None and to_blocked is None:
            raise ValueError(
                "block_sparse attention cannot apply attention_mask. Give the token mask as "
                "from_mask, (batch, 1, length, 1), and to_mask, (batch, 1, 1, length)."
            )
        return {name: value for name, value in constants.items() if value is not None}

    @unconverted
    def call(
        self,
        from_tensor: tf.Tensor,
        to_tensor: tf.Tensor,
        masks: Sequence[TensorLike | None] | None = None,
        cache: dict[str, tf.Tensor] | None = None,
        decode_i: Index | None = None,
        training: bool | None = None,
        from_tensor_mask: tf.Tensor | None = None,
        to_tensor_mask: tf.Tensor | None = None,
        recompute: LayerPlan | None = None,
    ) -> tf.Tensor:
        """Returns (batch, query length, heads, head size).

        `masks` is `[attention_mask, band_mask, from_mask, to_mask, from_blocked_mask,
        to_blocked_mask]`, with 1 for "attend". Any of them may be None. A `cache` holds `k` and
        `v`, (batch, heads, length, head size); the new ones are written into it at `decode_i`.
        Keras fills in the two tensors' masks, as after `Embedding(mask_zero=True)`. A policy gives
        `recompute`, and the scores are then computed in tiles in both passes.
        """
        keras_masks = from_tensor_mask, to_tensor_mask if cache is None else None
        from_tensor = without_keras_mask(from_tensor, from_tensor_mask)
        to_tensor = without_keras_mask(to_tensor, to_tensor_mask)
        cache, spec = caches.callers_cache(cache, decode_i), self.spec
        inputs = {
            "queries": split_heads(self.query_layer(from_tensor), spec.heads),
            "keys": split_heads(self.key_layer(to_tensor), spec.heads),
            "values": split_heads(self.value_layer(to_tensor), spec.heads),
        }
        if cache is not None:
            if self.attention_type != "original_full":
                raise ValueError(
                    f"A cache needs original_full attention, not {self.attention_type}."
                )
            for name in ("keys", "values"):
                cache[name[0]] = attention_math.write_cache(cache[name[0]], inputs[name], decode_i)
                inputs[name] = attention_math.heads_first(cache[name[0]])
        constants = self.constants(from_tensor, inputs["keys"], masks or (), training, keras_masks)
        if recompute and recompute.granularity and cache is None and may_recompute():
            spec = self.spec_for(constants)
            settings = spec, recompute.tile_size or attention_passes.default_tokens(spec, constants)
            return compiled_region(attention_passes.core_attention, settings)(inputs, {}, constants)
        return attention_passes.core_attention(
            (self.spec_for(constants), None), inputs, {}, constants
        )

    def compute_output_spec(
        self, from_tensor: keras.KerasTensor, *_: object, **__: object
    ) -> keras.KerasTensor:
        heads = self.num_attention_heads
        shape = (*from_tensor.shape[:2], heads, self.query_layer.kernel.shape[1] // heads)
        return keras.KerasTensor(shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | dict(self._arguments)
        for name in ("query_act", "key_act", "value_act"):
            config[name] = primitives.activation_config(config[name])
        return config


def _token_mask(
    x: tf.Tensor, keras_mask: tf.Tensor | None, *candidates: TensorLike | None
) -> tf.Tensor:
    shape = keras.ops.shape(x)[:2]
    given = next((mask for mask in candidates if mask is not None), None)
    masks = [tf.reshape(tf.cast(m, tf.bool), shape) for m in (given, keras_mask) if m is not None]
    if not masks:
        return tf.fill(shape, REAL)
    return tf.cast(functools.reduce(tf.logical_and, masks), tf.int32)
