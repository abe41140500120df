"""Tagging as a task for the trainer."""

import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.flag_table import GIVEN
from bigbird_ckpt.config.settings import Params
from bigbird_ckpt.data.examples import Ids
from bigbird_ckpt.data.records import Columns, Record
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.tagging import annotations, inputs
from bigbird_ckpt.tagging.model import TaggingModel
from bigbird_ckpt.tagging.tags import OUTSIDE, Entity, TagSet, entities_of, tags_of
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import Batch, Evaluation, PredictingTask, Records, Results, Rows

_log = logging.getLogger(__name__)


class TaggingTask(PredictingTask):
    """Learns a tag for each word. A batch is ids, and targets as `Document.by_window` has them."""

    name = "tagging"
    config_file = "tagging.config"
    usual_columns = (*PredictingTask.usual_columns, "tokens")
    plain_text, counts_characters, reads_pooler = True, True, False
    token_fields = (0, 1)

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.tags = TagSet(self.settings.params["tag_names"])

    @classmethod
    def check(cls, params: Params) -> None:
        if params["substitute_newline"]:
            raise ValueError("--substitute_newline would move the spans' offsets; leave it out.")

    @classmethod
    def has_head(cls, source: WeightSource) -> bool:
        return bool(source.params.get("tag_names"))

    @classmethod
    def columns(cls, params: Params) -> Columns:
        text = [params["text_column"]] if params["text_column"] else ["text", "tokens"]
        return {"text": text, "tags": ["tags", "ner_tags", "spans", "entities", "labels", "label"]}

    @classmethod
    def survey(cls, train: Records, others: Sequence[Records], params: Params) -> dict[str, Any]:
        """The tags of the starting weights stay if they cover the data's."""
        own = TagSet(params["tag_names"]) if params["tag_names"] else None
        labels = {
            entity.label
            for record in train
            for entity in annotations.entities_in(
                record, annotations.text_of(record), own.names if own else None
            )
        }
        if not labels:
            raise ValueError(f"{train} marks no entity at all; check its tags or spans.")
        if own and (labels <= own.labels or "tag_names" in params[GIVEN]):
            return {"tag_names": own.names}
        return {"tag_names": TagSet.for_labels(labels).names}

    @classmethod
    def texts(cls, records: Records, params: Params) -> Iterator[str]:
        return (annotations.text_of(record).characters for record in records)

    def unfit(self, source: WeightSource) -> list[str]:
        if source.params.get("tag_names") in (None, self.tags.names):
            return []
        _log.warning("%s has other tags, so the last layer is new.", source.path)
        return [f"{self.settings.model.scope}/tagger/{name}" for name in ("kernel", "bias")]

    def tokenize(self, records: Records, vocabulary: Vocabulary) -> TokenStore:
        return inputs.tokenize(records, vocabulary, self.settings, self.tags)

    def make_model(self) -> TaggingModel:
        return TaggingModel({**self.settings.params, "tag_names": self.tags.names})

    def loss(self, model: TaggingModel, batch: Batch, training: bool = True) -> tf.Tensor:
        ids, targets = batch
        total = tf.reduce_sum(_losses(tf.nn.log_softmax(model(ids, training=training)), targets))
        return total / tf.maximum(tf.reduce_sum(tf.cast(targets > 0, tf.float32)), 1)

    def counts(self, batch: Batch) -> int:
        return int(np.count_nonzero(batch[1].numpy()))

    def score(self, model: TaggingModel, batch: Batch) -> dict[str, tf.Tensor]:
        ids, targets = batch
        served = self.serve(model, ids)
        missing = self.settings.data.max_encoder_length - keras.ops.shape(ids)[1]
        return {
            "loss": _losses(served["log_probs"], targets),
            "words": tf.reduce_sum(tf.cast(targets > 0, tf.int32), 1),
            "tags": tf.pad(served["tags"], [[0, 0], [0, missing]]),
        }

    def serve(self, model: TaggingModel, *fields: tf.Tensor) -> dict[str, tf.Tensor]:
        log_probs = tf.nn.log_softmax(model(fields[0], training=False))
        return {"tags": tf.argmax(log_probs, 2, tf.int32), "log_probs": log_probs}

    def encode(self, record: Record, vocabulary: Vocabulary) -> tuple[list[Sequence[Ids]], bool]:
        return [[x] for x in inputs.Document.of(record, vocabulary, self.settings).framed], False

    def _predicted(self, document: inputs.Document, rows: Sequence[Rows]) -> list[Entity]:
        numbers = document.by_word([row["tags"].tolist() for row in rows])
        return entities_of(OUTSIDE if n is None else self.tags.names[n] for n in numbers)

    def answer(self, record: Record, rows: Sequence[Rows], vocabulary: Vocabulary) -> Results:
        """A span's score is the mean probability of its words' tags."""
        document, spans = inputs.Document.of(record, vocabulary, self.settings), []
        scores = document.by_word([np.exp(row["log_probs"].max(1)).tolist() for row in rows])
        for entity in self._predicted(document, rows):
            start, end, label = document.in_characters(entity)
            score = float(np.mean([*filter(None, scores[entity.start : entity.end])]))
            text = document.text.characters[start:end]
            spans.append({"start": start, "end": end, "label": label, "text": text, "score": score})
        return {"spans": spans}

    def table_row(self, answer: Results) -> Results:
        return {"spans": json.dumps(answer["spans"], ensure_ascii=False)}

    def results(self, evaluation: Evaluation) -> Results:
        from seqeval.metrics import classification_report  # late, as it takes time and memory

        true, predicted = [], []
        for record, rows in self.rows_by_record(evaluation):
            document = inputs.Document.of(record, evaluation.vocabulary, self.settings)
            given = annotations.entities_in(record, document.text, self.tags.names)
            true.append(tags_of(document.in_words(given), len(document.words)))
            predicted.append(tags_of(self._predicted(document, rows), len(document.words)))
        has_any = any(tag != OUTSIDE for tags in true + predicted for tag in tags)
        report = (
            classification_report(true, predicted, output_dict=True, zero_division=0)
            if has_any
            else {}
        )
        rows_by_label = {name: _figures(row) for name, row in report.items()}
        overall = rows_by_label.get("micro avg", dict.fromkeys(("precision", "recall", "f1"), 0.0))
        scores = evaluation.scores
        return {
            "loss": float(scores["loss"].sum(dtype=np.float64) / max(scores["words"].sum(), 1)),
            **{name: overall[name] for name in ("precision", "recall", "f1")},
            "classes": {x: row for x, row in rows_by_label.items() if x in self.tags.labels},
            "examples": len(true),
        }

    def quality(self, results: Results) -> list[float]:
        return [results["f1"], -results["loss"]]

    def review(self, results: Results) -> None:
        if not results["f1"]:
            _log.warning("The model found no entity; train it for longer, or at a higher rate.")


def _figures(row: dict[str, Any]) -> dict[str, float]:
    rates = {"precision": row["precision"], "recall": row["recall"], "f1": row["f1-score"]}
    return {**{name: float(x) for name, x in rates.items()}, "entities": int(row["support"])}


def _losses(log_probs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns the sum of each window's cross-entropies."""
    return -tf.reduce_sum(tf.one_hot(targets - 1, log_probs.shape[2]) * log_probs, [1, 2])
