"""The classification head, and BigBird with that head on its pooled output."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.core import utils
from bigbird_ckpt.core.modeling import BertModel
from bigbird_ckpt.layers.base import ScopedLayer
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout


@keras.saving.register_keras_serializable("bigbird_ckpt")
class ClassifierLossLayer(ScopedLayer):
    """Dropout, a dense layer and log-softmax, with the cross-entropy of the result.

    A call returns `(loss, log_probs)`, in float32 under mixed precision too. The loss is the mean
    over the batch, or 0 without labels. A label outside `range(num_labels)` makes it NaN.
    """

    def __init__(
        self,
        hidden_size: int,
        num_labels: int,
        dropout_prob: float = 0.0,
        initializer: Any = None,
        use_bias: bool = True,
        name: str = "classifier",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.hidden_size = hidden_size
        self.num_labels = num_labels
        self.dropout_prob = dropout_prob
        self.initializer = keras.initializers.get(initializer or "glorot_uniform")
        self.use_bias = use_bias
        with self.own_scope():
            self.dropout = RecomputingDropout(dropout_prob, dtype=self.dtype_policy)
            self.kernel = self.add_weight(
                name="kernel", shape=(hidden_size, num_labels), initializer=self.initializer
            )
            if use_bias:
                self.bias = self.add_weight(name="bias", shape=(num_labels,), initializer="zeros")

    def call(
        self, input_tensor: tf.Tensor, labels: tf.Tensor | None = None, training: bool | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        logits = tf.matmul(self.dropout(input_tensor, training=training), self.kernel)
        if self.use_bias:
            logits += self.bias
        log_probs = tf.nn.log_softmax(tf.cast(logits, self.variable_dtype))
        if labels is None:
            return tf.zeros((), log_probs.dtype), log_probs
        return tf.reduce_mean(cross_entropy(log_probs, labels)), log_probs

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "hidden_size": self.hidden_size,
            "num_labels": self.num_labels,
            "dropout_prob": self.dropout_prob,
            "initializer": keras.initializers.serialize(self.initializer),
            "use_bias": self.use_bias,
        }


def cross_entropy(log_probs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns each row's loss, and NaN where its label is not a class."""
    labels = tf.cast(tf.reshape(labels, [-1, 1]), tf.int32)
    chosen = tf.equal(labels, tf.range(log_probs.shape[-1]))
    losses = -tf.reduce_sum(tf.where(chosen, log_probs, tf.zeros_like(log_probs)), -1)
    return tf.where(tf.reduce_any(chosen, -1), losses, tf.constant(float("nan"), losses.dtype))


@keras.saving.register_keras_serializable("bigbird_ckpt")
class Classifier(ScopedLayer):
    """`BertModel` with `ClassifierLossLayer`. A call returns `(loss, log_probs)`."""

    def __init__(self, params: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.params = dict(params)
        # The head reads position 0 alone, so nothing needs the output at padded positions.
        self.bert = BertModel({**params, "skip_padding": True})
        self.head = ClassifierLossLayer(
            params["hidden_size"],
            params["num_labels"],
            params["hidden_dropout_prob"],
            utils.create_initializer(params["initializer_range"]),
            name=f"{params['scope']}/classifier",
        )

    def call(
        self, input_ids: tf.Tensor, labels: tf.Tensor | None = None, training: bool | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        _, pooled = self.bert(input_ids, training=training)
        return self.head(pooled, labels, training=training)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "params": dict(self.params)}
