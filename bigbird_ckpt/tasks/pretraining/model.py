"""A backbone with the heads for pre-training."""

from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.tasks import PretrainingSettings
from bigbird_ckpt.layers.base import create_initializer
from bigbird_ckpt.tasks.pretraining.heads import MaskedLMLayer, NSPLayer
from bigbird_ckpt.tasks.task_model import TaskModel


@keras.saving.register_keras_serializable("bigbird_ckpt")
class PretrainingModel(TaskModel):
    """A backbone with its heads. A call returns the vectors to score, and the pooled output."""

    def __init__(self, params: Params, **kwargs: Any) -> None:
        super().__init__(params, **kwargs)
        config, dtype = self.bert.config, self.dtype_policy
        width, spread = config.hidden_size, config.initializer_range
        self.masked_lm = MaskedLMLayer(
            width,
            config.vocab_size,
            self.bert.embedding_layer(),
            create_initializer(spread),
            config.hidden_act,
            layer_norm_epsilon=config.layer_norm_epsilon,
            pooler=self.bert.pooler if self.bert.pooler_starts_every_head else None,
            dtype=dtype,
        )
        self.next_sentence = None
        if PretrainingSettings.from_params(params).use_nsp:
            self.next_sentence = NSPLayer(width, create_initializer(spread), dtype=dtype)

    def call(
        self,
        input_ids: tf.Tensor,
        segment_ids: tf.Tensor,
        masked_lm_positions: tf.Tensor,
        training: bool | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        sequence, pooled = self.bert(input_ids, segment_ids, training=training)
        return self.masked_lm.transform(sequence, masked_lm_positions), pooled
