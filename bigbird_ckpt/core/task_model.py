"""The base of the models that put a task's head on a `BertModel`."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.model import saved_params
from bigbird_ckpt.core.modeling import BertModel
from bigbird_ckpt.functional.primitives import Activation, linear
from bigbird_ckpt.layers.base import Dense, ScopedLayer
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout


class TaskModel(ScopedLayer):
    """Holds the encoder as `bert`, in the model's own dtype policy.

    No head reads the output at padded positions, so the encoder skips them.
    """

    def __init__(self, params: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.params = dict(params)
        self.bert = BertModel({**params, "skip_padding": True}, dtype=self.dtype_policy)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "params": saved_params(self.params)}


class TokenModel(TaskModel):
    """The base of the models whose head reads every token. The pooler is never trained."""

    def __init__(self, params: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(params, **kwargs)
        for weight in self.bert.pooler.weights:
            weight.trainable = False

    def _dense(self, path: str, inputs: int, units: int, activation: Activation = linear) -> Dense:
        config = self.bert.config
        name, spread = f"{config.scope}/{path}", config.initializer_range
        return Dense(inputs, units, spread, True, activation, name=name, dtype=self.dtype_policy)

    def _dropout(self) -> RecomputingDropout:
        return RecomputingDropout(self.bert.config.hidden_dropout_prob, dtype=self.dtype_policy)

    def _sequence(
        self, input_ids: tf.Tensor, segment_ids: tf.Tensor | None, training: bool | None
    ) -> tf.Tensor:
        """Returns the encoder's output at the given positions, without those that fill a block."""
        types = segment_ids if self.bert.config.type_vocab_size > 1 else None
        return self.bert(input_ids, types, training=training)[0][:, : keras.ops.shape(input_ids)[1]]
