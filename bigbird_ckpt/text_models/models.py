"""The Keras model on strings of each task."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.classifier.task import ClassifierTask
from bigbird_ckpt.config.flag_table import GIVEN
from bigbird_ckpt.config.settings import Params
from bigbird_ckpt.config.task_table import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.text_models.base import TextModel
from bigbird_ckpt.training.task import Batch, Records, Results

_METRICS = {
    SINGLE_LABEL: lambda: keras.metrics.SparseCategoricalAccuracy("accuracy"),
    MULTI_LABEL: keras.metrics.BinaryAccuracy,
    REGRESSION: lambda: keras.metrics.MeanAbsoluteError("mae"),
}


@keras.saving.register_keras_serializable("bigbird_ckpt")
class TextClassifier(TextModel):
    """Classifies or scores documents. A call and `predict` give probabilities, or the scores.

    For more than two classes give `num_labels` or `label_names`. Labels are those names, or
    numbers. With any `text_pair_column`, each document is a pair of strings.
    """

    task_name, target_name = "classifier", "label"
    task: ClassifierTask

    def __init__(self, params: Params, vocabulary: Vocabulary, **kwargs: Any) -> None:
        super().__init__(params, vocabulary, **kwargs)
        self.input_names = tuple(self._asked_names)

    @property
    def label_names(self) -> list[str | int]:
        """The classes, in the order of the probabilities."""
        return list(self.task.problem.names)

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """The usual metric is the accuracy, or for regression the mean absolute error."""
        kwargs.setdefault("metrics", [_METRICS[self.task.settings.params["problem_type"]]()])
        super().compile(optimizer, loss, **kwargs)

    def _learn_labels(self, train: Records, others: list[Records]) -> None:
        params, labels = self.task.settings.params, self.task.problem.labels
        fixed = {
            "num_labels": labels.count,
            GIVEN: ["num_labels", *["label_names"] * bool(labels.names)],
        }
        found = self.task.survey(train, others, {**params, **fixed})
        self.task, self._predictor = self.task.updated(**found), None
        self.network.bert.params["label_names"] = found["label_names"]  # for exports

    def _loss_and_outputs(self, batch: Batch, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        loss, outputs = self.task.loss_and_outputs(self.network, batch, training)
        return loss, self._shown({self.task.problem.output: outputs})

    def _labels(self, batch: Batch) -> tf.Tensor:
        return self.task.problem.labels_of(batch[1])

    def _shown(self, served: dict[str, tf.Tensor]) -> tf.Tensor:
        return served["value"] if "value" in served else tf.exp(served["log_probs"])

    def _collected(self, answers: list[Results]) -> np.ndarray:
        return np.array([x.get("probabilities") or [x["value"]] for x in answers], np.float32)


@keras.saving.register_keras_serializable("bigbird_ckpt")
class Summarizer(TextModel):
    """Writes summaries. `predict` gives a list of strings, and a call gives `pred_ids`."""

    task_name, input_names, target_name = "summarization", ("document",), "summary"

    def _collected(self, answers: list[Results]) -> list[str]:
        return [answer["summary"] for answer in answers]


@keras.saving.register_keras_serializable("bigbird_ckpt")
class MaskedLanguageModel(TextModel):
    """Goes on with pre-training on documents that have no targets. It does not `predict`."""

    task_name = "pretraining"


@keras.saving.register_keras_serializable("bigbird_ckpt")
class QuestionAnswerer(TextModel):
    """Finds answers. Each input is `(question, context)`, and each target as in a file's `answers`.

    `predict` gives a dictionary for each, with the `answer`, its `start` and `end`, and a `score`.
    """

    task_name, input_names, target_name = "answering", ("question", "context"), "answers"

    @property
    def _asked_names(self) -> Sequence[str]:
        return self.input_names

    def _learn_labels(self, train: Records, others: list[Records]) -> None:
        found = self.task.survey(train, others, self.task.settings.params)
        self.task, self._predictor = self.task.updated(**found), None


@keras.saving.register_keras_serializable("bigbird_ckpt")
class TextTagger(TextModel):
    """Marks entities in texts with spans as targets, or in lists of tokens with lists of tags.

    A model with no trained head needs `tag_names`. `predict` gives a list of spans for each text.
    """

    task_name, target_name = "tagging", "tags"

    def _collected(self, answers: list[Results]) -> list[list[Results]]:
        return [answer["spans"] for answer in answers]
