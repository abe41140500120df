"""Question answering as a task for the trainer."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.tasks import AnsweringSettings
from bigbird_ckpt.data.examples import Ids, Shape
from bigbird_ckpt.data.records import Columns, Record
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.tasks.answering import inputs
from bigbird_ckpt.tasks.answering.answers import answers_of
from bigbird_ckpt.tasks.answering.metrics import exact_match_and_f1
from bigbird_ckpt.tasks.answering.model import AnsweringModel
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import Batch, Evaluation, Records, Results, Rows, Task

_EXCLUDED = -1e9


class AnsweringTask(Task):
    """Finds `answers` to a `question` in a `context`. A batch is the inputs and then the targets.

    A window that does not hold the answer learns to point at its first token.
    """

    options: AnsweringSettings
    name = "answering"
    example_unit = "windows"
    config_file = "answering.config"
    answers_file = "answers.jsonl"
    usual_columns = ("context", *Task.usual_columns)
    counts_characters, reads_pooler = True, False
    serving_inputs, token_fields = ("input_ids", "segment_ids", "context_mask"), (0, 1, 2)

    def check(self) -> None:
        if self.settings.data.substitute_newline:
            raise ValueError("--substitute_newline would move the answers' offsets; leave it out.")

    @classmethod
    def has_head(cls, source: WeightSource) -> bool:
        return "qa_feed_forward" in source.params

    def columns(self) -> Columns:
        context = [self.settings.data.text_column or "context"]
        return {"context": context, "question": ["question"], "answers": ["answers", "answer"]}

    def input_columns(self) -> Columns:
        return {"context": super().input_columns()["text"], "question": ["question"]}

    def settings_from_data(self, train: Records, others: Sequence[Records]) -> dict[str, Any]:
        if "allow_no_answer" in self.settings.given:
            return {}
        return {"allow_no_answer": not all(map(answers_of, train))}

    def document(self, record: Record) -> str:
        return record.text("context")

    def texts(self, records: Records) -> Iterator[str]:
        last = None
        for record in records:
            yield record.text("question")
            if last != (last := record.text("context")):
                yield last

    def tokenize(self, records: Records, vocabulary: Vocabulary) -> TokenStore:
        return inputs.tokenize(records, vocabulary, self.settings, self.options)

    def field_shapes(self) -> Sequence[Shape]:
        return [*[(self.settings.data.max_encoder_length,)] * 3, (2,)]

    def make_model(self) -> AnsweringModel:
        return AnsweringModel(self.settings.params)

    def loss(self, model: AnsweringModel, batch: Batch, training: bool = True) -> tf.Tensor:
        ids, types, mask, targets = batch
        losses = _losses(_log_probs(model(ids, types, training=training), mask), targets)
        known = tf.reduce_sum(tf.cast(targets[:, 0] >= 0, tf.float32))
        return tf.reduce_sum(losses) / tf.maximum(known, 1)

    def counts(self, batch: Batch) -> int:
        return int(np.count_nonzero(batch[3].numpy()[:, 0] >= 0))

    def score(self, model: AnsweringModel, batch: Batch) -> dict[str, tf.Tensor]:
        ids, types, mask, targets = batch
        logits = model(ids, types, training=False)
        losses = {
            "loss": _losses(_log_probs(logits, mask), targets),
            "has_loss": targets[:, 0] >= 0,
        }
        return self._best_spans(logits, mask) | losses

    def serve(self, model: AnsweringModel, *fields: tf.Tensor) -> dict[str, tf.Tensor]:
        ids, types, mask = fields
        logits = model(ids, types, training=False)
        each = {"start_logits": logits[..., 0], "end_logits": logits[..., 1]}
        return self._best_spans(logits, mask) | each

    def _best_spans(self, logits: tf.Tensor, mask: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns each window's likeliest span, beside the figures of its having no answer."""
        (batch, length), longest = keras.ops.shape(mask), self.options.max_answer_length
        longest = min(longest, mask.shape[1] or longest)
        starts, ends = tf.unstack(tf.where(mask[..., None] > 0, logits, _EXCLUDED), axis=2)
        lasts = tf.minimum(tf.range(length)[:, None] + tf.range(longest), length - 1)
        sums = tf.reshape(starts[..., None] + tf.gather(ends, lasts, axis=1), [batch, -1])
        best = tf.argmax(sums, 1, tf.int32)
        span = tf.stack([best // longest, tf.gather(tf.reshape(lasts, [-1]), best)], 1)
        log_probs = _log_probs(logits, mask)
        return {
            "span": span,
            "span_logit": tf.reduce_max(sums, 1),
            "span_score": tf.exp(-2 * _losses(log_probs, span)),
            "no_answer_logit": tf.reduce_sum(logits[:, 0], 1),
            "no_answer_score": tf.exp(tf.reduce_sum(log_probs[:, 0], 1)),
        }

    def encode(self, record: Record, vocabulary: Vocabulary) -> tuple[list[Sequence[Ids]], bool]:
        return [*inputs.Question.of(record, vocabulary, self.settings, self.options).fields], False

    def answer(self, record: Record, rows: Sequence[Rows], vocabulary: Vocabulary) -> Results:
        """The highest sum of logits wins. To give no answer, every window must prefer that."""
        window = max(range(len(rows)), key=lambda index: rows[index]["span_logit"])
        best, doubter = rows[window], min(rows, key=lambda row: row["no_answer_logit"])
        rival = doubter["no_answer_logit"] if self.options.allow_no_answer else _EXCLUDED / 2
        if best["span_logit"] < rival:
            return {"answer": "", "start": 0, "end": 0, "score": float(doubter["no_answer_score"])}
        question = inputs.Question.of(record, vocabulary, self.settings, self.options)
        start, end = question.characters(window, *best["span"].tolist())
        text = record.text("context")[start:end]
        return {"answer": text, "start": start, "end": end, "score": float(best["span_score"])}

    def results(self, evaluation: Evaluation) -> Results:
        figures = []
        with evaluation.json_lines(self.answers_file) as write:
            for record, rows in self.rows_by_record(evaluation):
                answer = self.answer(record, rows, evaluation.vocabulary)
                references = [reference.text for reference in answers_of(record)]
                figures.append(exact_match_and_f1(answer["answer"], references))
                write({"question": record.text("question"), **answer, "references": references})
        scores, (exact_match, f1) = evaluation.scores, np.mean(figures, 0).tolist()
        loss = float(scores["loss"].sum(dtype=np.float64) / max(scores["has_loss"].sum(), 1))
        return {"loss": loss, "exact_match": exact_match, "f1": f1, "examples": len(figures)}

    def quality(self, results: Results) -> list[float]:
        return [results["f1"], -results["loss"]]


def _log_probs(logits: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Only the context and the first token compete, so padding changes nothing."""
    competes = (mask > 0) | (tf.range(keras.ops.shape(mask)[1]) == 0)
    return tf.nn.log_softmax(tf.where(competes[..., None], logits, _EXCLUDED), axis=1)


def _losses(log_probs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns each window's mean cross-entropy of the start and the end; 0 for negative targets."""
    chosen = tf.one_hot(targets, keras.ops.shape(log_probs)[1], axis=1)
    return -tf.reduce_sum(chosen * log_probs, [1, 2]) / 2
