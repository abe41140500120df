"""The classification head, and BigBird with that head on its pooled output."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.classifier.problems import problem_class
from bigbird_ckpt.config.task_table import SINGLE_LABEL
from bigbird_ckpt.core.task_model import TaskModel
from bigbird_ckpt.layers.base import ScopedLayer, create_initializer
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout

_WEAK = 0.3  # a pooler's gain, below which it is scaled up


@keras.saving.register_keras_serializable("bigbird_ckpt")
class ClassifierLossLayer(ScopedLayer):
    """Dropout, a dense layer and log-softmax, with the cross-entropy of the result.

    A call returns `(loss, log_probs)`, in float32 under mixed precision too. The loss is the mean
    over the batch, or 0 without labels. A label outside `range(num_labels)` makes it NaN.
    Another `problem_type` has its own outputs and loss, as `classifier.problems` describes.
    """

    def __init__(
        self,
        hidden_size: int,
        num_labels: int,
        dropout_prob: float = 0.0,
        initializer: Any = None,
        use_bias: bool = True,
        name: str = "classifier",
        problem_type: str = SINGLE_LABEL,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.hidden_size = hidden_size
        self.num_labels = num_labels
        self.dropout_prob = dropout_prob
        self.initializer = keras.initializers.get(initializer or "glorot_uniform")
        self.use_bias = use_bias
        self.problem_type, self.problem = problem_type, problem_class(problem_type)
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
        outputs = self.problem.outputs(tf.cast(logits, self.variable_dtype))
        if labels is None:
            return tf.zeros((), outputs.dtype), outputs
        return tf.reduce_mean(self.problem.losses(outputs, labels)), outputs

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "hidden_size": self.hidden_size,
            "num_labels": self.num_labels,
            "dropout_prob": self.dropout_prob,
            "initializer": keras.initializers.serialize(self.initializer),
            "use_bias": self.use_bias,
            "problem_type": self.problem_type,
        }


@keras.saving.register_keras_serializable("bigbird_ckpt")
class Classifier(TaskModel):
    """`BertModel` with `ClassifierLossLayer`. A call returns `(loss, log_probs)`.

    With another `problem_type`, the second result is each class's own log-probability, or the
    predicted number.
    """

    def __init__(self, params: Mapping[str, Any], **kwargs: Any) -> None:
        names = params.get("label_names")
        count = params.get("num_labels") or (len(names) if names else 2)
        if names and len(names) != count:
            raise ValueError(
                f"label_names has {len(names)} names, but num_labels is {count}; make them agree."
            )
        super().__init__(params, **kwargs)
        config = self.bert.config
        self.head = ClassifierLossLayer(
            config.hidden_size,
            count,
            config.hidden_dropout_prob,
            create_initializer(config.initializer_range),
            name=f"{config.scope}/classifier",
            problem_type=params.get("problem_type") or SINGLE_LABEL,
            dtype=self.dtype_policy,
        )

    def call(
        self,
        input_ids: tf.Tensor,
        labels: tf.Tensor | None = None,
        training: bool | None = None,
        segment_ids: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        _, pooled = self.bert(input_ids, segment_ids, training=training)
        return self.head(pooled, labels, training=training)

    def scale_head(self) -> None:
        """Scales the last layer, and a weak pooler, so that each gives values of about size 1.

        Some models' poolers were never trained and shrink their input tenfold. Documents then all
        get nearly the same logits, and a short run ends before the head has grown.
        """
        encoder, pooler = self.bert.encoder, self.bert.pooler.kernel
        is_prenorm = self.bert.config.norm_type == "prenorm"
        norm = encoder.layer_norm if is_prenorm else encoder.encoder_layers[-1].second_layer_norm

        def size(weight: keras.Variable) -> float:
            return float(np.sqrt(np.mean(np.square(weight.numpy()))))

        root = math.sqrt(pooler.shape[0])
        if 0 < (gain := size(norm.gamma) * size(pooler) * root) < _WEAK:
            pooler.assign(pooler / gain)
        if gain := size(self.head.kernel) * root:
            self.head.kernel.assign(self.head.kernel / gain)
