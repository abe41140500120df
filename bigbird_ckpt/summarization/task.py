"""Summarization as a task for the trainer."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.settings import Params
from bigbird_ckpt.core import modeling
from bigbird_ckpt.data.examples import Ids
from bigbird_ckpt.data.records import Columns, Record
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.functional.search_rules import SearchRules
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.summarization import inputs, loss
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import Batch, Evaluation, PredictingTask, Records, Results, Rows

_PEGASUS_POSITIONS = "pegasus/embeddings/position_embeddings"


class SummarizationTask(PredictingTask):
    """Learns `summary` from `document`, reports `loss` and ROUGE, and writes `summaries.jsonl`."""

    name = "summarization"
    config_file = "summarization.config"
    eval_split = "validation"
    usual_columns = ("document", "text")

    @classmethod
    def check(cls, params: Params) -> None:
        loss.smoothing_entropy(params["label_smoothing"], params["vocab_size"])
        SearchRules.from_params({**params, "vocab_size": sys.maxsize})  # which is not known yet

    @classmethod
    def adapt(cls, source: WeightSource, params: Params) -> dict[str, Any]:
        """Any source serves: weights that it lacks start new."""
        return {}

    @classmethod
    def has_head(cls, source: WeightSource) -> bool:
        return "num_decoder_layers" in source.params

    @classmethod
    def columns(cls, params: Params) -> Columns:
        document = params["text_column"] or "document"
        return {"document": [document], "summary": [params["summary_column"]]}

    @classmethod
    def texts(cls, records: Records, params: Params) -> Iterator[str]:
        rules = inputs.TextRules.from_params(params)
        return (rules.prepare(x.text(name)) for x in records for name in ("document", "summary"))

    def layer_counts(self) -> list[int]:
        return [self.settings.model.num_hidden_layers, self.settings.model.decoder_layers]

    def tokenize(self, records: Records, vocabulary: Vocabulary) -> TokenStore:
        lengths = self.settings.data.max_encoder_length, self.settings.model.max_decoder_length
        rules = inputs.TextRules.from_params(self.settings.params)
        return inputs.tokenize(records, vocabulary, lengths, rules)

    def make_model(self) -> keras.layers.Layer:
        # Cross-attention masks padding, so nothing needs the encoder's output there.
        return modeling.TransformerModel({**self.settings.params, "skip_padding": True})

    def is_frozen(self, path: str) -> bool:
        """Pegasus, which upstream knows by its lack of biases, has a fixed position table."""
        is_learned = self.settings.model.use_bias or self.settings.model.separate_decoder_positions
        return super().is_frozen(path) or (path == _PEGASUS_POSITIONS and not is_learned)

    def loss(self, model: keras.layers.Layer, batch: Batch, training: bool = True) -> tf.Tensor:
        document, summary = batch
        return loss.mean_over_tokens(
            loss.token_losses(model, document, summary, training), summary, model.config.pad_id
        )

    def counts(self, batch: Batch) -> int:
        return int(np.count_nonzero(batch[1] != self.settings.model.pad_id))

    def score(self, model: keras.layers.Layer, batch: Batch) -> dict[str, tf.Tensor]:
        document, summary = batch
        return {
            "loss": tf.reduce_sum(loss.token_losses(model, document, summary, False), 1),
            "tokens": tf.math.count_nonzero(summary != model.config.pad_id, 1),
            **self.serve(model, document),
        }

    def results(self, evaluation: Evaluation) -> Results:
        # Imported late because it loads NLTK, which takes a second that training can do without.
        from bigbird_ckpt.summarization.rouge import rouge

        scores, newline = evaluation.scores, self.settings.data.substitute_newline
        pairs = [
            (record.text("summary"), inputs.decode(ids, evaluation.vocabulary, newline))
            for ids, record in zip(scores["pred_ids"], evaluation.records, strict=False)
        ]
        with evaluation.json_lines("summaries.jsonl") as write:
            for reference, summary in pairs:
                write({"summary": summary, "reference": reference})
        mean = scores["loss"].sum(dtype=np.float64) / scores["tokens"].sum()
        return {"loss": float(mean), **rouge(pairs)}

    def serve(self, model: keras.layers.Layer, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"pred_ids": model.generate(*inputs)}

    def encode(self, record: Record, vocabulary: Vocabulary) -> tuple[list[Sequence[Ids]], bool]:
        rules = inputs.TextRules.from_params(self.settings.params)
        length = self.settings.data.max_encoder_length
        ids, cut = rules.document_ids(record.text("text"), vocabulary, length)
        return [[ids]], cut

    def answer(self, record: Record, rows: Sequence[Rows], vocabulary: Vocabulary) -> Results:
        newline = self.settings.data.substitute_newline
        return {"summary": inputs.decode(rows[0]["pred_ids"], vocabulary, newline)}
