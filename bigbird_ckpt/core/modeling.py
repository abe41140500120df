"""BigBird's models: `BertModel`, and `TransformerModel` from `core.seq2seq`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.core.encoder import EncoderStack
from bigbird_ckpt.core.model_base import BigBirdModel
from bigbird_ckpt.core.seq2seq import TransformerModel
from bigbird_ckpt.functional import primitives
from bigbird_ckpt.functional.arguments import TensorLike
from bigbird_ckpt.layers import costs
from bigbird_ckpt.layers.base import Dense
from bigbird_ckpt.layers.embeddings import EmbeddingLayer
from bigbird_ckpt.layers.lora import add_lora
from bigbird_ckpt.recompute.planning.calibration import Cost
from bigbird_ckpt.recompute.planning.cost_model import Workload
from bigbird_ckpt.recompute.runtime.internals import unconverted

__all__ = ["BertModel", "TransformerModel"]


@keras.saving.register_keras_serializable("bigbird_ckpt")
class BertModel(BigBirdModel):
    """An encoder with embeddings and a pooler. `BigBirdModel` has the rules for lengths.

    Example:
        >>> params = {"vocab_size": 100, "hidden_size": 24, "num_hidden_layers": 1}
        >>> sequence, pooled = BertModel(params)(tf.ones([2, 700], tf.int32))
        >>> tuple(sequence.shape), tuple(pooled.shape)
        ((2, 700, 24), (2, 24))
    """

    def __init__(self, params: Mapping[str, Any], name: str | None = None, **kwargs: Any) -> None:
        super().__init__(params, name, **kwargs)
        config, dtype, width = self.config, self.dtype_policy, self.config.hidden_size
        with self.own_scope(config.scope):
            self.embeder = EmbeddingLayer(config, dtype=dtype)
            self.encoder = EncoderStack(self._stack_params()[0], dtype=dtype)
            self.pooler = Dense(
                width,
                width,
                config.initializer_range,
                True,
                primitives.get_activation(config.pooler_act),
                name="pooler/dense",
                dtype=dtype,
            )
        add_lora(self, self.params)

    @unconverted
    def call(
        self,
        input_ids: tf.Tensor,
        token_type_ids: TensorLike | None = None,
        training: bool | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the output at each position and the pooled output. `pad_id` is padding."""
        ids = self._filled(input_ids, self.config.pad_id)
        if token_type_ids is not None:
            if not input_ids.shape.is_compatible_with(token_type_ids.shape):
                raise ValueError(
                    f"token_type_ids has shape {token_type_ids.shape}, but input_ids "
                    f"{input_ids.shape}."
                )
            token_type_ids = self._filled(token_type_ids, 0)
        (policy,) = self._stack_policies([ids.shape], training)
        embedded = self.embeder(ids, token_type_ids, training=training)
        real = ids != self.config.pad_id
        sequence = self.encoder(embedded, real, training=training, policy=policy)
        if self.config.pooling == "first":
            return sequence, self.pooler(sequence[:, 0])
        shares = tf.cast(real, tf.float32)[:, None]
        shares /= tf.maximum(tf.reduce_sum(shares, 2, keepdims=True), 1)
        return sequence, self.pooler(tf.matmul(tf.cast(shares, sequence.dtype), sequence)[:, 0])

    def workload(self, size: costs.Size, measured_at: costs.Size | None = None) -> Workload:
        rows, table = self.config.vocab_size, costs.weight_bytes([self.embeder.word_embeddings])
        rows = {"rows": min(rows, size.batch * size.length), "dense": rows, "tied": 0}[
            self.word_gradient
        ]
        words = self._embedding_cost(size, rows)
        output = costs.activation_bytes(self.encoder.encoder_layers[0], size.batch, size.length)
        gradients = costs.weight_bytes(self.pooler.trainable_weights)
        if self.word_gradient == "tied":  # the look-up's share is made dense before it is added
            words, gradients = (
                dataclasses.replace(words, peak=words.peak + table),
                gradients + table,
            )
        head = Cost(0, 4 * output + gradients, gradients)
        return costs.workload([words, *self.encoder.workload(size, measured_at).parts, head])

    def compute_output_spec(
        self, input_ids: keras.KerasTensor, *_: object, **__: object
    ) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        pooled = keras.KerasTensor(
            (input_ids.shape[0], self.config.hidden_size), self.compute_dtype
        )
        return self._sequence_spec(input_ids), pooled
