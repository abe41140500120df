"""What `BertModel` and `TransformerModel` have in common: embeddings and an encoder."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.model import BigBirdConfig
from bigbird_ckpt.config.model_defaults import get_default_config
from bigbird_ckpt.functional.arguments import Index, TensorLike
from bigbird_ckpt.layers.base import Dense, within_length
from bigbird_ckpt.layers.token_ids import checked_ids
from bigbird_ckpt.models.backbone import Backbone
from bigbird_ckpt.models.bigbird.budgets import definite_policy
from bigbird_ckpt.models.bigbird.embeddings import EmbeddingLayer
from bigbird_ckpt.models.bigbird.encoder import EncoderStack
from bigbird_ckpt.models.bigbird.stack import Stack
from bigbird_ckpt.models.family import refuse_export
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy


class BigBirdModel(Backbone):
    """Embeddings and an encoder, with the rules for their lengths.

    A model of at most 512 tokens attends fully.

    A longer sparse one rounds its length up to whole blocks; an input of exactly
    `max_encoder_length` tokens then gives an output of the rounded length, as in Google's BigBird.
    Every other input keeps its length, and at real tokens gives what it would give if padded. With
    `attention_rules="huggingface"` the sparse pattern follows each document's own length.
    """

    config_class, splits_over_ranks, skips_padding = BigBirdConfig, True, True
    config: BigBirdConfig
    embeder: EmbeddingLayer
    encoder: EncoderStack

    def __init__(self, params: Params, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(get_default_config() | dict(params), name, **kwargs)
        self.scope = self.config.scope

    @property
    def stacks(self) -> list[Stack]:
        """The encoder, and the decoder if there is one."""
        return [self.encoder]

    def embedding_layer(self) -> EmbeddingLayer:
        return self.embeder

    def blocks(self) -> list[list[keras.layers.Layer]]:
        return [list(self.encoder.encoder_layers)]

    def lora_targets(self, block: keras.layers.Layer) -> dict[str, list[Dense]]:
        """A decoder's cross-attention has the same roles as self-attention."""
        attentions, projections = [block.attn_layer], [block.projection_layer]
        if block.spec.cross:
            attentions.append(block.cross_attn_layer)
            projections.append(block.cross_projection_layer)
        return {
            "query": [attention.query_layer for attention in attentions],
            "key": [attention.key_layer for attention in attentions],
            "value": [attention.value_layer for attention in attentions],
            "projection": projections,
            "expand": [block.expand_layer],
            "contract": [block.contract_layer],
        }

    def frozen_weights(self, num_frozen_layers: int | None) -> list[keras.Variable]:
        """A post-norm encoder begins with the embeddings' LayerNorm."""
        weights = super().frozen_weights(num_frozen_layers)
        if weights and self.config.norm_type == "postnorm":
            weights += self.encoder.layer_norm.weights
        return weights

    def exported_config(self) -> BigBirdConfig:
        """Has the layers' real attention type, and refuses Google's sparse pattern."""
        if self.encoder.encoder_layers[0].attn_layer.attention_type == "original_full":
            return dataclasses.replace(self.config, attention_type="original_full")
        if self.config.attention_rules != "huggingface":
            refuse_export(
                "which uses no random blocks at inference. Give --attention_rules=huggingface, and "
                "evaluate again under it"
            )
        return self.config

    def _follow(self, stack_policies: Sequence[RecomputePolicy]) -> None:
        for stack, policy in zip(self.stacks, stack_policies, strict=True):
            stack.policy = policy

    def _stack_params(self) -> list[dict[str, Any]]:
        parts = self._policy.for_stacks(self.layer_counts)
        return [dict(self.params) | part.to_params() for part in parts]

    def _stack_policies(
        self, call: Callable[..., Any], ids: Sequence[Any], training: bool | None
    ) -> Sequence[RecomputePolicy | None]:
        """Plans a budget for the whole model. Otherwise each stack follows its own policy."""
        if not self._policy.memory_budget:
            return [None] * len(self.layer_counts)
        return definite_policy(self, call, ids, training).for_stacks(self.layer_counts)

    def _missing_tokens(self, length: Index) -> Index:
        """Returns how much padding an input of this length gets, to fill its last block."""
        given = self.requested_length
        missing = self.config.max_encoder_length - given
        if isinstance(length, int) or not missing:
            return missing and missing * (length == given)
        return tf.where(length == given, missing, 0)

    def _filled(self, input_ids: TensorLike, pad_id: int) -> tf.Tensor:
        """Checks the encoder's ids, and fills their last block."""
        ids = within_length(checked_ids("input_ids", input_ids), self.config.max_encoder_length)
        return tf.pad(
            ids,
            [[0, 0], [0, self._missing_tokens(keras.ops.shape(ids)[1])]],
            constant_values=pad_id,
        )

    def _sequence_spec(self, input_ids: keras.KerasTensor) -> keras.KerasTensor:
        batch, length = input_ids.shape
        shape = (batch, length and length + self._missing_tokens(length), self.config.hidden_size)
        return keras.KerasTensor(shape, self.compute_dtype)
