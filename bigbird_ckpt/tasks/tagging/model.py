"""A backbone with a head that gives each token a tag."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.tasks import TaggingSettings
from bigbird_ckpt.models.family import TAGGER
from bigbird_ckpt.tasks.tagging.tags import UNNAMED
from bigbird_ckpt.tasks.task_model import TokenModel


@keras.saving.register_keras_serializable("bigbird_ckpt")
class TaggingModel(TokenModel):
    """A call returns float32 `(batch, length, tags)`: a logit for each of `tag_names`."""

    exported_head = TAGGER

    def __init__(self, params: Mapping[str, Any], **kwargs: Any) -> None:
        names = list(TaggingSettings.from_params(params).tag_names or UNNAMED)
        super().__init__({**params, "label_names": names}, **kwargs)  # under which exports look
        self.dropout = self._dropout()
        self.head = self._dense("tagger", self.bert.config.hidden_size, len(names))

    def call(
        self,
        input_ids: tf.Tensor,
        segment_ids: tf.Tensor | None = None,
        training: bool | None = None,
    ) -> tf.Tensor:
        x = self.dropout(self._sequence(input_ids, segment_ids, training), training=training)
        return tf.cast(self.head(x), self.variable_dtype)
