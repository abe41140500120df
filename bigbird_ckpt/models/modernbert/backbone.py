"""ModernBERT without a head."""

from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.functional.arguments import TensorLike
from bigbird_ckpt.layers.base import within_length
from bigbird_ckpt.layers.token_ids import checked_ids
from bigbird_ckpt.models.backbone import Backbone
from bigbird_ckpt.models.modernbert.config import ModernBertConfig
from bigbird_ckpt.models.modernbert.layers import (
    Embeddings,
    EncoderBlock,
    FinalNorm,
    Pooler,
    rotations,
)
from bigbird_ckpt.recompute.runtime.internals import unconverted


@keras.saving.register_keras_serializable("bigbird_ckpt")
class ModernBert(Backbone):
    """An encoder with rotary positions, in which most layers attend only to nearby tokens.

    A call takes int32 ids, (batch, length), of any length up to `max_encoder_length`. It returns
    the output at each position, which means nothing at padding, and the pooled output. Token types
    are ignored. The arguments and errors are those of `Backbone`.

    Example:
        >>> params = {"vocab_size": 100, "hidden_size": 24, "num_hidden_layers": 2}
        >>> sequence, pooled = ModernBert(params)(tf.ones([2, 300], tf.int32))
        >>> tuple(sequence.shape), tuple(pooled.shape)
        ((2, 300, 24), (2, 24))
    """

    config_class, pooler_starts_every_head = ModernBertConfig, True
    config: ModernBertConfig

    def __init__(self, params: Params, name: str | None = None, **kwargs: Any) -> None:
        super().__init__({**params, "architecture": "modernbert"}, name, **kwargs)
        config, dtype = self.config, self.dtype_policy
        with self.own_scope(config.scope):
            self.embeddings = Embeddings(config, dtype=dtype)
            self.encoder_blocks = [
                EncoderBlock(config, index, dtype=dtype)
                for index in range(config.num_hidden_layers)
            ]
            self.final_norm = FinalNorm(config, dtype=dtype)
            self.pooler = Pooler(config, dtype=dtype)
        self.add_adapters()

    def embedding_layer(self) -> Embeddings:
        return self.embeddings

    def blocks(self) -> list[list[keras.layers.Layer]]:
        return [list(self.encoder_blocks)]

    def lora_targets(self, block: keras.layers.Layer) -> dict[str, list[keras.layers.Dense]]:
        """One dense layer makes the queries, keys and values, so they share one adapter."""
        return {
            **{role: [block.attention.qkv] for role in ("query", "key", "value")},
            "projection": [block.attention.projection],
            "expand": [block.mlp.expand],
            "contract": [block.mlp.contract],
        }

    @unconverted
    def call(
        self,
        input_ids: tf.Tensor,
        token_type_ids: TensorLike | None = None,
        training: bool | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        ids = within_length(checked_ids("input_ids", input_ids), self.config.max_encoder_length)
        real = ids != self.config.pad_id
        embedded = self.embeddings(ids, training=training)
        turns = rotations(self.config, keras.ops.shape(ids)[1])
        encoded = self.policy.apply(self.encoder_blocks, embedded, real, turns, training=training)
        sequence = self.final_norm(encoded)
        return sequence, self.pooled(sequence, real)

    def compute_output_spec(
        self, input_ids: keras.KerasTensor, *_: object, **__: object
    ) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        (batch, length), width = input_ids.shape, self.config.hidden_size
        return (
            keras.KerasTensor((batch, length, width), self.compute_dtype),
            keras.KerasTensor((batch, width), self.compute_dtype),
        )
