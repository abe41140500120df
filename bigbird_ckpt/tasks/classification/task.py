"""Classification and regression as a task for the trainer."""

import functools
import logging
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.settings import TOKENS_IN_A_PASS, Settings
from bigbird_ckpt.config.tasks import MULTI_LABEL, REGRESSION, SINGLE_LABEL, ClassificationSettings
from bigbird_ckpt.data.examples import Examples, Ids, Shape
from bigbird_ckpt.data.records import Columns, Record
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.data.windows import a_few_at_a_time, real_windows
from bigbird_ckpt.functional.primitives import get_activation
from bigbird_ckpt.pretrained.loading import LoadReport
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.recompute.runtime.internals import is_recording
from bigbird_ckpt.tasks.classification import inputs, label_sets, pooling
from bigbird_ckpt.tasks.classification.labels import Labels
from bigbird_ckpt.tasks.classification.model import Classifier
from bigbird_ckpt.tasks.classification.problems import Problem, problem_class
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import (
    Batch,
    DocumentReader,
    Evaluation,
    Pooled,
    Records,
    Results,
    Rows,
    Task,
    reorder_classes,
)

_log = logging.getLogger(__name__)
_CLASSES = ("num_labels", "label_names")
_ENOUGH_UPDATES, _SMALLEST_BATCH = 200, 2  # for a new head to learn, and to compare two classes


class ClassifierTask(Task):
    """Learns `label` from `text`, and perhaps a second text. A batch is ids, targets and types.

    A long document is one example of several windows, whose logits are pooled before the loss.
    """

    options: ClassificationSettings
    name = "classifier"
    config_file = "classifier.config"

    def __init__(self, settings: Settings | Params) -> None:
        super().__init__(settings)
        self.problem, self._pair_column = _problem(self.options), self.options.text_pair_column
        self.pools_windows = not self.options.cut_documents
        self.reads_pooler = not self.options.head_modules
        self.options.declared()["window_pooling"].check(self.options.window_pooling)
        if self._pair_column:
            self.serving_inputs, self.token_fields = ("input_ids", "segment_ids"), (0, 2)

    @classmethod
    def adapt(cls, source: WeightSource, settings: Settings) -> dict[str, Any]:
        """A new head gets the activation with which the model can go back to `transformers`."""
        changes, given = super().adapt(source, settings), settings.given
        is_new = not cls.has_head(source) and "pooler_act" not in given
        if is_new and (activation := settings.model.new_classifier_activation):
            changes["pooler_act"] = activation
        ours, theirs = map(ClassificationSettings.from_params, (settings.params, source.params))
        if ours.problem_type != theirs.problem_type:  # the source's classes are another problem's
            usual, names = ClassificationSettings(), (*_CLASSES, "window_pooling")
            changes |= {name: getattr(usual, name) for name in names if name not in given}
        return changes

    def check(self) -> None:
        is_regression, given = self.options.problem_type == REGRESSION, self.settings.given
        if is_regression and (self.options.label_names or self.options.class_weights):
            raise ValueError(
                "Regression has no classes; leave --label_names and --class_weights out."
            )
        if "num_labels" in given and (self.options.num_labels == 1) != is_regression:
            raise ValueError(
                f"--num_labels is {self.options.num_labels}, but regression has one output, and "
                "classification at least two; check --problem_type."
            )
        if self.options.label_names and "num_labels" in given:
            Labels(self.options.num_labels, self.options.label_names)

    @classmethod
    def has_head(cls, source: WeightSource) -> bool:
        return "num_labels" in source.params

    def columns(self) -> Columns:
        pair = (
            {"text_pair": [self.options.text_pair_column]} if self.options.text_pair_column else {}
        )
        return {**super().columns(), "label": [self.options.label_column], **pair}

    def document(self, record: Record) -> str:
        second = [record.text("text_pair")] if self.options.text_pair_column else []
        return " \0 ".join([record.text("text"), *second])

    def stratum(self, record: Record) -> Hashable:
        return problem_class(self.options.problem_type).stratum(record)

    def stratified_classes(self, examples: Examples) -> np.ndarray | None:
        if not self.options.stratify_batches or self.options.problem_type != SINGLE_LABEL:
            return None
        return np.array([examples.example(index)[1][0] for index in range(len(examples))])

    def settings_for_epochs(self, examples: Examples, epochs: float) -> dict[str, Any]:
        """A short run gets more updates from smaller batches, as long as those still fill a pass.

        A small batch that has only one class teaches the model to answer that class, whatever the
        text. So these batches are stratified.
        """
        updates = self.settings.optimizer
        size = usual = updates.train_batch_size
        seen = epochs * len(examples) / (updates.gradient_accumulation_steps * updates.replicas)
        if seen >= _ENOUGH_UPDATES * size or self.options.problem_type != SINGLE_LABEL:
            return {}
        tokens = np.mean([len(examples.example(index)[0]) for index in range(len(examples))])
        smallest = max(_SMALLEST_BATCH, TOKENS_IN_A_PASS / tokens)
        while seen < _ENOUGH_UPDATES * size and size // 2 >= smallest:
            size //= 2
        return {"train_batch_size": size, "stratify_batches": True} if size < usual else {}

    def settings_from_data(self, train: Records, others: Sequence[Records]) -> dict[str, Any]:
        fixed = [name in self.settings.given for name in _CLASSES]
        labels, balanced = self.problem.find_classes(train, *fixed)
        for records in others if self.options.problem_type == SINGLE_LABEL else ():
            for record in records:
                if labels.number(record) not in balanced:
                    raise record.error(
                        f"the label {record.shown('label')} never occurs in {train}; add examples "
                        "of it there, or correct it here."
                    )
        weights = _class_weights(self.options.class_weights, labels.count, balanced)
        decided = {
            "num_labels": labels.count,
            "label_names": labels.names,
            "weight_of_each_class": weights,
            "score_activation": "linear",  # so that the model learns the labels as they are
        }
        if self.options.problem_type == MULTI_LABEL:
            return decided | {"labels_are_multi_hot": label_sets.is_multi_hot(train)}
        return decided

    def texts(self, records: Records) -> Iterator[str]:
        names = ["text", *["text_pair"] * bool(self.options.text_pair_column)]
        newline = self.settings.data.substitute_newline
        return (inputs.prepare(record.text(name), newline) for record in records for name in names)

    def _order_in(self, source: WeightSource) -> list[int] | None:
        """Returns each class's output in the source's head, or None if that head is of no use."""
        if not self.has_head(source):
            return None
        theirs = _problem(ClassificationSettings.from_params(source.params))
        is_alike = type(theirs) is type(self.problem)
        return self.problem.labels.order_in(theirs.labels) if is_alike else None

    def weights_to_renew(self, model: Classifier, source: WeightSource) -> list[keras.Variable]:
        """A head is of use only for the same problem, with the same classes in any order."""
        if not self.has_head(source) or self._order_in(source):
            return []
        _log.warning("%s has other classes, so the classifier's last layer is new.", source.path)
        return model.head.weights

    def load(self, model: Classifier, source: WeightSource) -> LoadReport:
        report = super().load(model, source)
        if order := self._order_in(source):
            reorder_classes(model.head, order)
        if self.options.scale_new_head and model.head.kernel.path in report.new:
            model.scale_head()
        return report

    def tokenize(self, records: Records, vocabulary: Vocabulary) -> TokenStore:
        problem = self.problem.for_records(records, self.options.labels_are_multi_hot)
        return inputs.tokenize(records, vocabulary, self.settings.data, self.options, problem)

    def field_shapes(self) -> Sequence[Shape]:
        tokens = (self.settings.data.max_encoder_length,)
        return [tokens, self.problem.shape, *[tokens] * bool(self._pair_column)]

    def make_model(self) -> Classifier:
        return Classifier({**self.settings.params, "num_labels": self.problem.labels.count})

    def window_outputs(
        self, model: Classifier, windows: Sequence[tf.Tensor], training: bool
    ) -> tf.Tensor:
        ids, *types = windows
        segment_ids = types[0] if types and self.settings.model.type_vocab_size > 1 else None
        return model(ids, training=training, segment_ids=segment_ids, return_logits=True)[1]

    def pooled(self, outputs: tf.Tensor, owners: tf.Tensor, count: int | tf.Tensor) -> tf.Tensor:
        logits = pooling.pooled_logits(outputs, owners, count, self.options.chosen_pooling)
        return tf.ensure_shape(logits, [None, self.problem.labels.count])

    def _logits(self, model: Classifier, fields: Sequence[tf.Tensor], training: bool) -> tf.Tensor:
        """Returns each document's logits from its ids and any token types, in a batch's forms."""
        if isinstance(fields[0], Pooled):
            return fields[0].outputs
        logits_of = functools.partial(self.window_outputs, model, training=training)
        if fields[0].shape.rank == 2:
            return logits_of(fields)
        if fields[0].shape[1] == 1:
            return logits_of([field[:, 0] for field in fields])
        windows, owners = real_windows(fields, self.settings.model.pad_id)
        count = tf.shape(fields[0])[0]
        if training or is_recording():  # a loop would keep as much for the backward pass
            return self.pooled(logits_of(windows), owners, count)
        return self.pooled(a_few_at_a_time(logits_of, windows, count), owners, count)

    def outputs(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns the problem's outputs. A cross-encoder's score gets its activation."""
        is_score = self.options.problem_type == REGRESSION
        activation = get_activation(self.options.score_activation if is_score else None)
        return self.problem.outputs(activation(logits))

    def _document_logits(self, rows: Sequence[Rows]) -> tf.Tensor:
        logits = tf.constant(np.stack([row["logits"] for row in rows]))
        return self.pooled(logits, tf.zeros([len(rows)], tf.int32), 1)

    def loss(self, model: Classifier, batch: Batch, training: bool = True) -> tf.Tensor:
        return self.loss_and_outputs(model, batch, training)[0]

    def loss_and_outputs(
        self, model: Classifier, batch: Batch, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Classes have their weights only in training."""
        ids, targets, *types = batch
        outputs = self.outputs(self._logits(model, [ids, *types], training))
        weights = self.options.weight_of_each_class if training else ()
        losses = self.problem.losses(outputs, self.problem.labels_of(targets), weights)
        count = tf.maximum(tf.size(losses), 1)  # a replica's share of the last batch may be empty
        return tf.reduce_sum(losses) / tf.cast(count, losses.dtype), outputs

    def score(self, model: Classifier, batch: Batch) -> dict[str, tf.Tensor]:
        ids, targets, *types = batch
        return self._scores(
            self._logits(model, [ids, *types], False), self.problem.labels_of(targets)
        )

    def document_score(self, rows: Sequence[Rows]) -> Rows:
        scores = self._scores(self._document_logits(rows), tf.constant(rows[0]["labels"][None]))
        return {name: values.numpy()[0] for name, values in scores.items()}

    def _scores(self, logits: tf.Tensor, labels: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = self.outputs(logits)
        losses = self.problem.losses(outputs, labels)
        return {"loss": losses, "logits": logits, "outputs": outputs, "labels": labels}

    def results(self, evaluation: Evaluation) -> Results:
        scores = evaluation.scores
        loss = float(scores["loss"].mean(dtype="float64"))
        return {"loss": loss, **self.problem.figures(scores["outputs"], scores["labels"])}

    def quality(self, results: Results) -> list[float]:
        return [results[self.problem.figure], -results["loss"]]

    def review(self, results: Results) -> None:
        figure, baseline = self.problem.baseline
        if results[figure] <= results[baseline]:
            _log.warning(
                "The model is no better than a constant answer: its %s is %.4f, against %.4f. "
                "Check the labels, start from an --init_checkpoint, or train for longer.",
                *(figure, results[figure], results[baseline]),
            )

    def serve(self, model: Classifier, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._served(self._logits(model, inputs, False))

    def _served(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = self.outputs(logits)
        return {**self.problem.decided(outputs), self.problem.output: outputs, "logits": logits}

    def input_columns(self) -> Columns:
        pair = {"text_pair": [self._pair_column]} if self._pair_column else {}
        return {**super().input_columns(), **pair}

    def document_readers(self, vocabulary: Vocabulary) -> list[DocumentReader]:
        """A model with one score may be a reranker, so it also reads pairs."""
        data = self.settings.data
        prepare = functools.partial(inputs.prepare_in_graph, data.substitute_newline)
        divide = functools.partial(
            inputs.windows_in_graph, vocabulary, data.max_encoder_length, self.options
        )
        tasks = [self, self.of_pairs()] if self.problem.labels.count == 1 else [self]
        by_texts = {len(task.serving_inputs): task for task in tasks}
        return [DocumentReader(x, n, prepare, divide, x._joined) for n, x in by_texts.items()]

    def _joined(
        self, rows: dict[str, tf.Tensor], owners: tf.Tensor, count: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        return self._served(self.pooled(rows["logits"], owners, count))

    def of_pairs(self) -> "ClassifierTask":
        """Returns the task that reads two texts, whether or not this one does."""
        return self.updated(text_pair_column=self._pair_column or "text_pair")

    def encode(self, record: Record, vocabulary: Vocabulary) -> tuple[list[Sequence[Ids]], bool]:
        return inputs.encode(record, vocabulary, self.settings.data, self.options)

    def answer(self, record: Record, rows: Sequence[Rows], vocabulary: Vocabulary) -> Results:
        if len(rows) == 1 and self.options.problem_type != REGRESSION:
            return self.problem.answer(rows[0][self.problem.output])
        if len(rows) == 1 and self.options.score_activation == "linear":
            return self.problem.answer(rows[0]["logits"])  # since `rerank` activates later
        return self.problem.answer(self.outputs(self._document_logits(rows)).numpy()[0])

    def table_rows(self, answer: Results) -> list[Results]:
        row = {name: value for name, value in answer.items() if not name.startswith("probabilit")}
        if "labels" in row:
            row["labels"] = ", ".join(map(str, row["labels"]))
        probabilities = answer.get("probability_of", {}).items()
        return [row | {f"probability of {name}": value for name, value in probabilities}]


def _problem(options: ClassificationSettings) -> Problem:
    names = options.label_names
    labels = Labels(1)
    if options.problem_type != REGRESSION:
        labels = Labels(len(names) if names else options.num_labels, names)
    return problem_class(options.problem_type)(labels)


def _class_weights(
    given: str | Sequence[Any] | None, count: int, balanced: dict[int, float]
) -> list[float]:
    words = given.split(",") if isinstance(given, str) else list(given or ())
    if words == ["balanced"]:
        return [balanced.get(index, 1.0) for index in range(count)]
    try:
        weights = list(map(float, words))
    except ValueError:
        weights = [math.nan]
    if words and not (len(weights) == count and all(0 <= x < math.inf for x in weights)):
        raise ValueError(
            f"--class_weights is {','.join(map(str, words))}; give balanced, or a number from 0 "
            f"for each of the {count} classes."
        )
    return weights
