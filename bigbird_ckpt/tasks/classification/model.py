"""The classification head, and a backbone with that head on its pooled output."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.tasks import SINGLE_LABEL, ClassificationSettings
from bigbird_ckpt.functional.primitives import activation_config, get_activation
from bigbird_ckpt.layers.base import ScopedLayer, create_initializer, root_mean_square
from bigbird_ckpt.models.family import CLASSIFIER
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout
from bigbird_ckpt.tasks.classification.module_head import ModuleHead
from bigbird_ckpt.tasks.classification.problems import problem_class
from bigbird_ckpt.tasks.task_model import TaskModel


@keras.saving.register_keras_serializable("bigbird_ckpt")
class ClassifierLossLayer(ScopedLayer):
    """Dropout, a dense layer and log-softmax, with the cross-entropy of the result.

    A call returns `(loss, log_probs)`, in float32 under mixed precision too. The loss is the mean
    over the batch, or 0 without labels. A label outside `range(num_labels)` makes it NaN.
    Another `problem_type` has its own outputs and loss, as `problems` describes. With
    `return_logits`, the second result is the dense layer's own, after any `activation`.
    """

    exported_head = CLASSIFIER

    def __init__(
        self,
        hidden_size: int,
        num_labels: int,
        dropout_prob: float = 0.0,
        initializer: Any = None,
        use_bias: bool = True,
        name: str = "classifier",
        problem_type: str = SINGLE_LABEL,
        activation: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.hidden_size = hidden_size
        self.num_labels = num_labels
        self.dropout_prob = dropout_prob
        self.initializer = keras.initializers.get(initializer or "glorot_uniform")
        self.use_bias, self.activation = use_bias, get_activation(activation)
        self.problem_type, self.problem = problem_type, problem_class(problem_type)
        with self.own_scope():
            self.dropout = RecomputingDropout(dropout_prob, dtype=self.dtype_policy)
            self.kernel = self.add_weight(
                name="kernel", shape=(hidden_size, num_labels), initializer=self.initializer
            )
            if use_bias:
                self.bias = self.add_weight(name="bias", shape=(num_labels,), initializer="zeros")

    def call(
        self,
        input_tensor: tf.Tensor,
        labels: tf.Tensor | None = None,
        training: bool | None = None,
        return_logits: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        logits = tf.matmul(self.dropout(input_tensor, training=training), self.kernel)
        if self.use_bias:
            logits += self.bias
        logits = self.activation(tf.cast(logits, self.variable_dtype))
        outputs, loss = self.problem.outputs(logits), tf.zeros((), logits.dtype)
        if labels is not None:
            loss = tf.reduce_mean(self.problem.losses(outputs, labels))
        return loss, logits if return_logits else outputs

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "hidden_size": self.hidden_size,
            "num_labels": self.num_labels,
            "dropout_prob": self.dropout_prob,
            "initializer": keras.initializers.serialize(self.initializer),
            "use_bias": self.use_bias,
            "problem_type": self.problem_type,
            "activation": activation_config(self.activation),
        }


@keras.saving.register_keras_serializable("bigbird_ckpt")
class Classifier(TaskModel):
    """A backbone with `ClassifierLossLayer`. A call returns `(loss, log_probs)`.

    With another `problem_type`, the second result is each class's own log-probability, or the
    predicted number.
    """

    def __init__(self, params: Mapping[str, Any], **kwargs: Any) -> None:
        options = ClassificationSettings.from_params({"num_labels": None, **params})
        names = options.label_names
        count = options.num_labels or (len(names) if names else 2)
        if names and len(names) != count:
            raise ValueError(
                f"label_names has {len(names)} names, but num_labels is {count}; make them agree."
            )
        super().__init__(params, **kwargs)
        config = self.bert.config
        width, rate, activation = config.hidden_size, config.hidden_dropout_prob, None
        self.module_head = None
        if options.head_modules:
            self.module_head = ModuleHead(options.head_modules, config, dtype=self.dtype_policy)
            width, rate, activation = self.module_head.width, 0.0, self.module_head.last_activation
            for weight in self.bert.pooler_weights():
                weight.trainable = False
        self.head = ClassifierLossLayer(
            width,
            count,
            rate,
            create_initializer(config.initializer_range),
            name=f"{config.scope}/classifier",
            problem_type=options.problem_type or SINGLE_LABEL,
            activation=activation,
            dtype=self.dtype_policy,
        )

    def call(
        self,
        input_ids: tf.Tensor,
        labels: tf.Tensor | None = None,
        training: bool | None = None,
        segment_ids: tf.Tensor | None = None,
        return_logits: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        sequence, pooled = self.bert(input_ids, segment_ids, training=training)
        if self.module_head is not None:
            real = tf.cast(input_ids, tf.int32) != self.bert.config.pad_id
            pooled = self.module_head(sequence, real, training=training)
        return self.head(pooled, labels, training=training, return_logits=return_logits)

    def scale_head(self) -> None:
        """Scales the last layer, and a weak pooler, so that each gives values of about size 1."""
        self.bert.scale_pooler()
        kernel = self.head.kernel
        if gain := root_mean_square(kernel) * math.sqrt(kernel.shape[0]):
            kernel.assign(kernel / gain)
