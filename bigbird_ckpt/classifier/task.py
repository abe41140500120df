"""Classification as a task for the trainer."""

import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from bigbird_ckpt.classifier import inputs
from bigbird_ckpt.classifier.labels import Labels, find_labels
from bigbird_ckpt.classifier.model import Classifier, cross_entropy
from bigbird_ckpt.config.flag_table import GIVEN
from bigbird_ckpt.data.records import Columns
from bigbird_ckpt.data.splits import Split
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import Batch, Params, PredictingTask, Rows

_log = logging.getLogger(__name__)


class ClassifierTask(PredictingTask):
    """Learns `label` from `text`, and reports `loss` and `accuracy`."""

    name = "classifier"
    config_file = "classifier.config"
    eval_split = "test"

    def adapt(self, source: WeightSource, params: Params) -> dict[str, Any]:
        """A new head on a sparse Hugging Face model is BigBird's there, so that it can go back."""
        found = super().adapt(source, params)
        is_new = "num_labels" not in source.params and "pooler_act" not in params[GIVEN]
        is_bigbird = params["attention_type"] != "original_full"
        if is_new and is_bigbird and params["attention_rules"] == "huggingface":
            found["pooler_act"] = params["hidden_act"]
        return found

    def unfit(self, source: WeightSource, params: Params) -> list[str]:
        """A head is of use only for the same classes in the same order."""
        ours, theirs = _labels(params), _labels({**params, **source.params})
        if "num_labels" not in source.params or ours.matches(theirs):
            return []
        _log.warning("%s has other classes, so the classifier's last layer is new.", source.path)
        return [f"{params['scope']}/classifier/{name}" for name in ("kernel", "bias")]

    def check(self, params: Params) -> None:
        if params["label_names"] and "num_labels" in params[GIVEN]:
            Labels(params["num_labels"], params["label_names"])

    def columns(self, params: Params) -> Columns:
        return {**super().columns(params), "label": [params["label_column"]]}

    def survey(self, train: Split, evaluation: Split | None, params: Params) -> dict[str, Any]:
        fixed = [name in params[GIVEN] for name in ("num_labels", "label_names")]
        labels, seen = find_labels(train, _labels(params), *fixed)
        for record in evaluation or ():
            if labels.number(record) not in seen:
                raise record.error(
                    f"the label {record.shown('label')} never occurs in {train}; add examples of "
                    "it there, or correct it here."
                )
        return {"num_labels": labels.count, "label_names": labels.names}

    def texts(self, split: Split, params: Params) -> Iterator[str]:
        return (inputs.prepare(r.text("text"), params["substitute_newline"]) for r in split)

    def tokenize(self, split: Split, vocabulary: Vocabulary, params: Params) -> TokenStore:
        return inputs.tokenize(
            split,
            vocabulary,
            params["max_encoder_length"],
            params["substitute_newline"],
            _labels(params),
        )

    def build_model(self, params: Params) -> Classifier:
        return Classifier(params)

    def loss(self, model: Classifier, batch: Batch) -> tf.Tensor:
        ids, labels = batch
        return model(ids, labels, training=True)[0]

    def score(self, model: Classifier, batch: Batch) -> dict[str, tf.Tensor]:
        ids, labels = batch
        _, log_probs = model(ids, training=False)
        return {
            "loss": cross_entropy(log_probs, labels),
            "accuracy": tf.equal(tf.argmax(log_probs, -1, tf.int32), labels),
        }

    def serve(self, model: Classifier, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        _, log_probs = model(*inputs, training=False)
        return {"label": tf.argmax(log_probs, -1, tf.int32), "log_probs": log_probs}

    def encode(
        self, texts: Iterable[str], vocabulary: Vocabulary, params: Params
    ) -> Iterator[tuple[list[int], bool]]:
        newline, length = params["substitute_newline"], params["max_encoder_length"]
        return (inputs.encode(inputs.prepare(text, newline), vocabulary, length) for text in texts)

    def answer(self, row: Rows, vocabulary: Vocabulary, params: Params) -> dict[str, Any]:
        probabilities = [float(f"{math.exp(x):.6g}") for x in row["log_probs"]]
        names = params["label_names"] or range(params["num_labels"])
        return {"label": names[int(row["label"])], "probabilities": probabilities}


def _labels(params: Params) -> Labels:
    names = params["label_names"]
    return Labels(len(names) if names else params["num_labels"], names)
