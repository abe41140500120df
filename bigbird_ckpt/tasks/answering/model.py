"""A backbone with a head that scores each token as an answer's first and last."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.tasks import AnsweringSettings
from bigbird_ckpt.functional.primitives import get_activation
from bigbird_ckpt.layers.base import LayerNorm
from bigbird_ckpt.models.family import ANSWERER
from bigbird_ckpt.tasks.task_model import TokenModel


@keras.saving.register_keras_serializable("bigbird_ckpt")
class AnsweringModel(TokenModel):
    """A call returns float32 `(batch, length, 2)`: the logits of the start and of the end."""

    exported_head = ANSWERER

    def __init__(self, params: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(params, **kwargs)
        config = self.bert.config
        width, inner = config.hidden_size, config.intermediate_size
        self.has_feed_forward = AnsweringSettings.from_params(params).qa_feed_forward
        if self.has_feed_forward:
            activation = get_activation(config.hidden_act)
            self.expand = self._dense("qa_classifier/intermediate/dense", width, inner, activation)
            self.contract = self._dense("qa_classifier/output/dense", inner, width)
            name = f"{config.scope}/qa_classifier/output/LayerNorm"
            self.norm = LayerNorm(
                width, config.layer_norm_epsilon, name=name, dtype=self.dtype_policy
            )
            self.dropout = self._dropout()
        self.head = self._dense("qa_outputs", width, 2)

    def call(
        self,
        input_ids: tf.Tensor,
        segment_ids: tf.Tensor | None = None,
        training: bool | None = None,
    ) -> tf.Tensor:
        x = self._sequence(input_ids, segment_ids, training)
        if self.has_feed_forward:
            update = self.contract(self.expand(self.dropout(x, training=training)))
            x = self.norm(x + self.dropout(update, training=training))
        return tf.cast(self.head(x), self.variable_dtype)
