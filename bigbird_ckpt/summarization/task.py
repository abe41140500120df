"""Summarization as a task for the trainer."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.core import modeling, optimization
from bigbird_ckpt.data.records import Columns
from bigbird_ckpt.data.splits import Split
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.files.writing import json_line, write_atomically
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.summarization import inputs, loss
from bigbird_ckpt.text.tokenization import PAD_ID
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import Batch, Evaluation, Params, PredictingTask, Rows

SUMMARIES_VERSION = 1

_PEGASUS_POSITIONS = "pegasus/embeddings/position_embeddings"


class SummarizationTask(PredictingTask):
    """Learns `summary` from `document`, reports `loss` and ROUGE, and writes `summaries.jsonl`."""

    name = "summarization"
    config_file = "summarization.config"
    eval_split = "validation"

    def check(self, params: Params) -> None:
        loss.smoothing_entropy(params["label_smoothing"], params["vocab_size"])

    def adapt(self, source: WeightSource, params: Params) -> dict[str, Any]:
        """Any source serves: weights that it lacks start new."""
        return {}

    def columns(self, params: Params) -> Columns:
        document = params["text_column"] or "document"
        return {"document": [document], "summary": [params["summary_column"]]}

    def layer_counts(self, params: Params) -> list[int]:
        layers = params["num_hidden_layers"]
        return [layers, params.get("num_decoder_layers") or layers]

    def texts(self, split: Split, params: Params) -> Iterator[str]:
        return itertools.chain.from_iterable(inputs.pairs(split, params["substitute_newline"]))

    def tokenize(self, split: Split, vocabulary: Vocabulary, params: Params) -> TokenStore:
        lengths = params["max_encoder_length"], params["max_decoder_length"]
        return inputs.tokenize(split, vocabulary, lengths, params["substitute_newline"])

    def build_model(self, params: Params) -> keras.layers.Layer:
        # Cross-attention masks padding, so nothing needs the encoder's output there.
        return modeling.TransformerModel({**params, "skip_padding": True})

    def trained_weights(self, model: keras.layers.Layer, params: Params) -> list[keras.Variable]:
        """Pegasus, which upstream knows by its lack of biases, has a fixed position table."""
        is_learned = params["use_bias"] or params["separate_decoder_positions"]
        fixed = None if is_learned else _PEGASUS_POSITIONS
        return [weight for weight in super().trained_weights(model, params) if weight.path != fixed]

    def schedule(self, params: Params) -> optimization.LinearWarmupRsqrtDecay:
        return optimization.LinearWarmupRsqrtDecay(
            params["learning_rate"], params["hidden_size"], params["num_warmup_steps"]
        )

    def loss(self, model: keras.layers.Layer, batch: Batch) -> tf.Tensor:
        document, summary = batch
        return loss.mean_over_tokens(
            loss.token_losses(model, document, summary, True), summary, model.config.pad_id
        )

    def counts(self, batch: Batch, params: Params) -> int:
        return int(np.count_nonzero(batch[1] != params.get("pad_id", PAD_ID)))

    def score(self, model: keras.layers.Layer, batch: Batch) -> dict[str, tf.Tensor]:
        document, summary = batch
        return {
            "loss": tf.reduce_sum(loss.token_losses(model, document, summary, False), 1),
            "tokens": tf.math.count_nonzero(summary != model.config.pad_id, 1),
            **self.serve(model, document),
        }

    def results(self, evaluation: Evaluation) -> dict[str, float]:
        # Imported late because it loads NLTK, which takes a second that training can do without.
        from bigbird_ckpt.summarization.rouge import rouge

        scores, newline = evaluation.scores, evaluation.params["substitute_newline"]
        pairs = [
            (record.text("summary"), inputs.decode(ids, evaluation.vocabulary, newline))
            for ids, record in zip(scores["pred_ids"], evaluation.split, strict=False)
        ]
        with write_atomically(evaluation.folder / "summaries.jsonl") as file:
            for reference, summary in pairs:
                line = {"summary": summary, "reference": reference}
                file.write(json_line(line | {"format_version": SUMMARIES_VERSION}))
        mean = scores["loss"].sum(dtype=np.float64) / scores["tokens"].sum()
        return {"loss": float(mean), **rouge(pairs)}

    def serve(self, model: keras.layers.Layer, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"pred_ids": model.generate(*inputs)}

    def encode(
        self, texts: Iterable[str], vocabulary: Vocabulary, params: Params
    ) -> Iterator[tuple[list[int], bool]]:
        length = params["max_encoder_length"]
        for text in texts:
            yield vocabulary.encode_start(
                inputs.prepare(text, params["substitute_newline"]), length
            )

    def answer(self, row: Rows, vocabulary: Vocabulary, params: Params) -> dict[str, Any]:
        return {"summary": inputs.decode(row["pred_ids"], vocabulary, params["substitute_newline"])}
