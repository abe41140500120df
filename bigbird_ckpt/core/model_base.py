"""What `BertModel` and `TransformerModel` have in common: embeddings and an encoder."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.model import (
    ModelConfig,
    apply_length_rules,
    saved_params,
    warn_of_near_misses,
)
from bigbird_ckpt.config.model_defaults import get_default_config
from bigbird_ckpt.core.encoder import EncoderStack
from bigbird_ckpt.functional.arguments import Index, TensorLike
from bigbird_ckpt.layers import costs
from bigbird_ckpt.layers.base import ScopedLayer, within_length
from bigbird_ckpt.layers.embeddings import EmbeddingLayer
from bigbird_ckpt.layers.stack import Stack
from bigbird_ckpt.recompute.planning.calibration import Cost
from bigbird_ckpt.recompute.planning.cost_model import Workload
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.policies.policy_options import as_flags
from bigbird_ckpt.recompute.runtime.internals import sublayers


class BigBirdModel(ScopedLayer):
    """Embeddings and an encoder, with the rules for their lengths.

    A model of at most 512 tokens attends fully.

    A longer sparse one rounds its length up to whole blocks; an input of exactly
    `max_encoder_length` tokens then gives an output of the rounded length, as in upstream. Every
    other input keeps its length, and at real tokens gives what it would give if padded. With
    `attention_rules="huggingface"` the sparse pattern follows each document's own length.
    """

    embeder: EmbeddingLayer
    encoder: EncoderStack
    # For the planner: whether the word table's gradient has a row for each token ("rows"), is made
    # "dense", or also comes from a head that scores the table ("tied").
    word_gradient = "rows"

    def __init__(self, params: Mapping[str, Any], name: str | None = None, **kwargs: Any) -> None:
        params = as_flags(params)
        warn_of_near_misses(params)
        own = apply_length_rules(params)
        config = ModelConfig.from_params(own)
        super().__init__(name=name or config.scope, **kwargs)
        self._given_params = get_default_config() | dict(params)
        self.params = own
        self.config = config
        self.scope = config.scope
        self._policy = RecomputePolicy.from_params(own, self.layer_counts)

    @property
    def layer_counts(self) -> list[int]:
        """The number of layers in each stack."""
        return [self.config.num_hidden_layers]

    @property
    def stacks(self) -> list[Stack]:
        """The encoder, and the decoder if there is one."""
        return [self.encoder]

    @property
    def policy(self) -> RecomputePolicy:
        """It may be replaced at any time; a `tf.function` follows when it is traced again."""
        return self._policy

    @policy.setter
    def policy(self, policy: RecomputePolicy) -> None:
        for stack, part in zip(self.stacks, policy.for_stacks(self.layer_counts), strict=True):
            stack.policy = part
        self._policy = policy
        self._given_params = dict(self._given_params) | policy.to_params()

    def _stack_params(self) -> list[dict[str, Any]]:
        parts = self._policy.for_stacks(self.layer_counts)
        return [dict(self.params) | part.to_params() for part in parts]

    def _stack_policies(
        self, shapes: list[tf.TensorShape], training: bool | None
    ) -> Sequence[RecomputePolicy | None]:
        """Plans a budget for the whole model. Otherwise each stack follows its own policy."""
        if not self._policy.memory_budget:
            return [None] * len(self.layer_counts)
        return costs.definite_policy(self, shapes, training).for_stacks(self.layer_counts)

    def workload(self, size: costs.Size, measured_at: costs.Size | None = None) -> Workload:
        """Describes a step for the planner. Layers are measured at `measured_at`, or `size`."""
        raise NotImplementedError

    def _embedding_cost(self, size: costs.Size, word_rows: int) -> Cost:
        """`word_rows` of the word table's gradient appear only as the step ends."""
        row = self.config.hidden_size * tf.as_dtype(self.variable_dtype).size
        whole = size.batch * size.length * row
        gradients = (word_rows + self.config.max_position_embeddings) * row
        mask = whole / 4 if self.config.hidden_dropout_prob else 0
        return Cost(mask, gradients + 2 * whole, gradients)

    def _missing_tokens(self, length: Index) -> Index:
        """Returns how much padding an input of this length gets, to fill its last block."""
        given = self._given_params["max_encoder_length"]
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

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"params": saved_params(self._given_params)}


def backbone_of(model: keras.layers.Layer) -> BigBirdModel:
    """Returns the `BertModel` or `TransformerModel` that a model is or holds."""
    for layer in (model, *sublayers(model)):
        if isinstance(layer, BigBirdModel):
            return layer
    raise ValueError(f"{model.name} holds no BertModel or TransformerModel.")


def checked_ids(name: str, ids: TensorLike) -> tf.Tensor:
    """Returns (batch, length) ids as int32."""
    ids = tf.convert_to_tensor(ids)
    if ids.shape.rank != 2:
        raise ValueError(f"{name} must have shape (batch, length), not {ids.shape}.")
    if ids.dtype.is_floating and ids.dtype.size < 4:
        raise ValueError(
            f"{name} arrived as {ids.dtype.name}, which rounds ids. Give integers, "
            "for example with keras.Input(..., dtype='int32')."
        )
    return tf.cast(ids, tf.int32)
