"""Summarization as a task for the trainer."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.config.tasks import SummarizationSettings
from bigbird_ckpt.data.examples import Ids, Shape
from bigbird_ckpt.data.records import Columns, Record
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.functional.search_rules import SearchRules
from bigbird_ckpt.models.architecture import make_backbone
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.tasks.summarization import inputs, loss
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import Batch, Evaluation, Records, Results, Rows, Task


class SummarizationTask(Task):
    """Learns `summary` from `document`, reports `loss` and ROUGE, and writes `summaries.jsonl`."""

    options: SummarizationSettings
    name = "summarization"
    config_file = "summarization.config"
    answers_file = "summaries.jsonl"
    eval_split = "validation"
    usual_columns = ("document", "text")

    def check(self) -> None:
        loss.smoothing_entropy(self.options.label_smoothing, self.settings.model.vocab_size)
        SearchRules.from_params({**self.settings.params, "vocab_size": sys.maxsize})  # unknown yet

    @classmethod
    def adapt(cls, source: WeightSource, settings: Settings) -> dict[str, Any]:
        """Any source serves: weights that it lacks start new."""
        return {}

    @classmethod
    def has_head(cls, source: WeightSource) -> bool:
        return source.has_decoder

    def columns(self) -> Columns:
        document = self.settings.data.text_column or "document"
        return {"document": [document], "summary": [self.options.summary_column]}

    def document(self, record: Record) -> str:
        return record.text("document")

    def texts(self, records: Records) -> Iterator[str]:
        rules = self.text_rules
        return (rules.prepare(x.text(name)) for x in records for name in ("document", "summary"))

    @property
    def text_rules(self) -> inputs.TextRules:
        """How documents and summaries become ids."""
        return inputs.TextRules(self.settings.data.substitute_newline, self.options.text_rules)

    def tokenize(self, records: Records, vocabulary: Vocabulary) -> TokenStore:
        lengths = self.settings.data.max_encoder_length, self.options.max_decoder_length
        return inputs.tokenize(records, vocabulary, lengths, self.text_rules)

    def field_shapes(self) -> Sequence[Shape]:
        return [(self.settings.data.max_encoder_length,), (self.options.max_decoder_length,)]

    def make_model(self) -> keras.layers.Layer:
        # Cross-attention masks padding, so nothing needs the encoder's output there.
        return make_backbone({**self.settings.params, "skip_padding": True}, has_decoder=True)

    def loss(self, model: keras.layers.Layer, batch: Batch, training: bool = True) -> tf.Tensor:
        document, summary = batch
        return loss.mean_over_tokens(
            loss.token_losses(model, document, summary, self.options.label_smoothing, training),
            summary,
            model.config.pad_id,
        )

    def counts(self, batch: Batch) -> int:
        return int(np.count_nonzero(batch[1] != self.settings.model.pad_id))

    def score(self, model: keras.layers.Layer, batch: Batch) -> dict[str, tf.Tensor]:
        document, summary = batch
        losses = loss.token_losses(model, document, summary, self.options.label_smoothing, False)
        return {
            "loss": tf.reduce_sum(losses, 1),
            "tokens": tf.math.count_nonzero(summary != model.config.pad_id, 1),
            **self.serve(model, document),
        }

    def results(self, evaluation: Evaluation) -> Results:
        # Imported late because it loads NLTK, which takes a second that training can do without.
        from bigbird_ckpt.tasks.summarization.rouge import rouge

        scores, newline = evaluation.scores, self.settings.data.substitute_newline
        pairs = [
            (record.text("summary"), inputs.decode(ids, evaluation.vocabulary, newline))
            for ids, record in zip(scores["pred_ids"], evaluation.records, strict=False)
        ]
        with evaluation.json_lines(self.answers_file) as write:
            for reference, summary in pairs:
                write({"summary": summary, "reference": reference})
        mean = scores["loss"].sum(dtype=np.float64) / scores["tokens"].sum()
        return {"loss": float(mean), **rouge(pairs)}

    def serve(self, model: keras.layers.Layer, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"pred_ids": model.generate(*inputs)}

    def encode(self, record: Record, vocabulary: Vocabulary) -> tuple[list[Sequence[Ids]], bool]:
        length = self.settings.data.max_encoder_length
        ids, cut = self.text_rules.document_ids(record.text("text"), vocabulary, length)
        return [[ids]], cut

    def answer(self, record: Record, rows: Sequence[Rows], vocabulary: Vocabulary) -> Results:
        newline = self.settings.data.substitute_newline
        return {"summary": inputs.decode(rows[0]["pred_ids"], vocabulary, newline)}
