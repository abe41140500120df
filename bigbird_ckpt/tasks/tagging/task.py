"""Tagging as a task for the trainer."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.config.tasks import TaggingSettings
from bigbird_ckpt.data.examples import Ids, Shape
from bigbird_ckpt.data.records import Columns, Record
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.pretrained.loading import LoadReport
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.tasks.tagging import annotations, inputs
from bigbird_ckpt.tasks.tagging.metrics import EntityCounts
from bigbird_ckpt.tasks.tagging.model import TaggingModel
from bigbird_ckpt.tasks.tagging.tags import OUTSIDE, Entity, TagSet, entities_of, tags_of
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import (
    Batch,
    Evaluation,
    Records,
    Results,
    Rows,
    Task,
    reorder_classes,
)

_log = logging.getLogger(__name__)


class TaggingTask(Task):
    """Learns a tag for each word. A batch is ids, and targets as `Document.by_window` has them."""

    options: TaggingSettings
    table_columns, table_version = ("start", "end", "label", "text", "score"), 2
    name = "tagging"
    example_unit = "windows"
    config_file = "tagging.config"
    usual_columns = (*Task.usual_columns, "tokens")
    plain_text, counts_characters, reads_pooler = True, True, False
    token_fields = (0, 1)

    def __init__(self, settings: Settings | Params) -> None:
        super().__init__(settings)
        self.tags = TagSet(self.options.tag_names)

    def check(self) -> None:
        if self.settings.data.substitute_newline:
            raise ValueError("--substitute_newline would move the spans' offsets; leave it out.")

    @classmethod
    def has_head(cls, source: WeightSource) -> bool:
        return bool(TaggingSettings.from_params(source.params).tag_names)

    def columns(self) -> Columns:
        text = (
            [self.settings.data.text_column]
            if self.settings.data.text_column
            else ["text", "tokens"]
        )
        marks = ["tags", "ner_tags", "spans", "entities", "labels", "label", "annotations"]
        return {"text": text, "tags": marks}

    def settings_from_data(self, train: Records, others: Sequence[Records]) -> dict[str, Any]:
        """The tags of the starting weights stay if they cover the data's types.

        If the file lists the same tags, they take its order. With no such weights, they are the
        file's list, or else IOB2 tags.
        """
        given = inputs.given_tag_names(self.settings, self.options)
        scheme = annotations.scheme_in(train, given)
        labels = {
            entity.label
            for record in train
            for entity in annotations.entities_in(
                record, annotations.text_of(record), given, scheme
            )
        }
        if not labels:
            raise ValueError(f"{train} marks no entity at all; check its tags or spans.")
        if given:
            return {"tag_names": given}
        listed = next(iter(train)).names_of_numbers("tags")
        tags = TagSet(listed) if listed else TagSet.for_labels(labels)
        if self.options.tag_names and labels <= (start := TagSet(self.options.tag_names)).labels:
            tags = tags if listed and tags.order_in(start) else start
        return {"tag_names": tags.names}

    def document(self, record: Record) -> str:
        return annotations.text_of(record).characters

    def texts(self, records: Records) -> Iterator[str]:
        return (annotations.text_of(record).characters for record in records)

    def _order_in(self, source: WeightSource) -> list[int] | None:
        names = TaggingSettings.from_params(source.params).tag_names
        return self.tags.order_in(TagSet(names)) if names else None

    def load(self, model: TaggingModel, source: WeightSource) -> LoadReport:
        report = super().load(model, source)
        if order := self._order_in(source):
            reorder_classes(model.head, order)
        return report

    def weights_to_renew(self, model: TaggingModel, source: WeightSource) -> list[keras.Variable]:
        if not self.has_head(source) or self._order_in(source):
            return []
        _log.warning("%s has other tags, so the last layer is new.", source.path)
        return model.head.weights

    def tokenize(self, records: Records, vocabulary: Vocabulary) -> TokenStore:
        return inputs.tokenize(records, vocabulary, self.settings, self.options, self.tags)

    def field_shapes(self) -> Sequence[Shape]:
        return [(self.settings.data.max_encoder_length,)] * 2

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
        return [
            [x] for x in inputs.Document.of(record, vocabulary, self.settings, self.options).framed
        ], False

    def _predicted(self, document: inputs.Document, rows: Sequence[Rows]) -> list[Entity]:
        numbers = document.by_word([row["tags"].tolist() for row in rows])
        tags = (OUTSIDE if n is None else self.tags.names[n] for n in numbers)
        return entities_of(tags, self.tags.scheme)

    def answer(self, record: Record, rows: Sequence[Rows], vocabulary: Vocabulary) -> Results:
        """A span's score is the mean probability of its words' tags."""
        document, spans = inputs.Document.of(record, vocabulary, self.settings, self.options), []
        scores = document.by_word([np.exp(row["log_probs"].max(1)).tolist() for row in rows])
        for entity in self._predicted(document, rows):
            start, end, label = document.in_characters(entity)
            score = float(np.mean([*filter(None, scores[entity.start : entity.end])]))
            text = document.text.characters[start:end]
            spans.append({"start": start, "end": end, "label": label, "text": text, "score": score})
        return {"spans": spans}

    def table_rows(self, answer: Results) -> list[Results]:
        """Each entity has a row."""
        return answer["spans"]

    def results(self, evaluation: Evaluation) -> Results:
        counts, documents = EntityCounts(), 0
        names = inputs.given_tag_names(self.settings, self.options)
        scheme = annotations.scheme_in(evaluation.records, names)
        for record, rows in self.rows_by_record(evaluation):
            document = inputs.Document.of(
                record, evaluation.vocabulary, self.settings, self.options
            )
            given = annotations.entities_in(record, document.text, names, scheme)
            true = entities_of(tags_of(document.in_words(given), len(document.words)))
            counts.add(true, self._predicted(document, rows))
            documents += 1
        scores = evaluation.scores
        return {
            "loss": float(scores["loss"].sum(dtype=np.float64) / max(scores["words"].sum(), 1)),
            **counts.overall(),
            "classes": {x: row for x, row in counts.by_label().items() if x in self.tags.labels},
            "examples": documents,
        }

    def quality(self, results: Results) -> list[float]:
        return [results["f1"], -results["loss"]]

    def review(self, results: Results) -> None:
        if not results["f1"]:
            _log.warning("The model found no entity; train it for longer, or at a higher rate.")


def _losses(log_probs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns the sum of each window's cross-entropies."""
    return -tf.reduce_sum(tf.one_hot(targets - 1, log_probs.shape[2]) * log_probs, [1, 2])
