"""The base of the models that put a task's head on a backbone."""

from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.functional.primitives import Activation, linear
from bigbird_ckpt.layers.base import Dense, ScopedLayer, saved_params
from bigbird_ckpt.models.architecture import make_backbone
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout


class TaskModel(ScopedLayer):
    """Holds the backbone as `bert`, whatever its architecture: `.keras` files have that name.

    No head reads the output at padded positions, so the encoder skips them.
    """

    def __init__(self, params: Params, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.params = dict(params)
        self.bert = make_backbone({**params, "skip_padding": True}, dtype=self.dtype_policy)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "params": saved_params(self.params)}


class TokenModel(TaskModel):
    """The base of the models whose head reads every token. An unread pooler is not trained."""

    def __init__(self, params: Params, **kwargs: Any) -> None:
        super().__init__(params, **kwargs)
        for weight in () if self.bert.pooler_starts_every_head else self.bert.pooler_weights():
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
        filled, _ = self.bert(input_ids, types, training=training)
        sequence = filled[:, : keras.ops.shape(input_ids)[1]]
        return self.bert.pooler(sequence) if self.bert.pooler_starts_every_head else sequence
