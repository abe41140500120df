"""Classification and regression as a task for the trainer."""

import logging
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.classifier import inputs
from bigbird_ckpt.classifier.labels import Labels
from bigbird_ckpt.classifier.model import Classifier
from bigbird_ckpt.classifier.problems import Problem, problem_class
from bigbird_ckpt.config.flag_table import GIVEN
from bigbird_ckpt.config.settings import Params
from bigbird_ckpt.config.task_table import REGRESSION, SINGLE_LABEL
from bigbird_ckpt.data.examples import Ids
from bigbird_ckpt.data.records import Columns, Record
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.pretrained.loading import LoadReport
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import Batch, Evaluation, PredictingTask, Records, Results, Rows

_log = logging.getLogger(__name__)
_WEIGHTS = "weight_of_each_class"  # the numbers that `class_weights` came to


class ClassifierTask(PredictingTask):
    """Learns `label` from `text`, and perhaps a second text. A batch is ids, targets and types."""

    name = "classifier"
    config_file = "classifier.config"

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        params = self.settings.params
        self.problem, self._weights = _problem(params), params.get(_WEIGHTS) or ()
        self._pair_column: str | None = params["text_pair_column"]
        if self._pair_column:
            self.serving_inputs, self.token_fields = ("input_ids", "segment_ids"), (0, 2)

    @classmethod
    def adapt(cls, source: WeightSource, params: Params) -> dict[str, Any]:
        """A new head on a sparse Hugging Face model is BigBird's there, so that it can go back."""
        found = super().adapt(source, params)
        is_new = "num_labels" not in source.params and "pooler_act" not in params[GIVEN]
        is_bigbird = params["attention_type"] != "original_full"
        if is_new and is_bigbird and params["attention_rules"] == "huggingface":
            found["pooler_act"] = params["hidden_act"]
        if params["problem_type"] != source.params.get("problem_type", SINGLE_LABEL):
            usual = {"num_labels": 2, "label_names": None}  # the source's belong to another problem
            found |= {name: value for name, value in usual.items() if name not in params[GIVEN]}
        return found

    @classmethod
    def check(cls, params: Params) -> None:
        is_regression, given = params["problem_type"] == REGRESSION, params[GIVEN]
        if is_regression and (params["label_names"] or params["class_weights"]):
            raise ValueError(
                "Regression has no classes; leave --label_names and --class_weights out."
            )
        if "num_labels" in given and (params["num_labels"] == 1) != is_regression:
            raise ValueError(
                f"--num_labels is {params['num_labels']}, but regression has one output, and "
                "classification at least two; check --problem_type."
            )
        if params["label_names"] and "num_labels" in given:
            Labels(params["num_labels"], params["label_names"])

    @classmethod
    def has_head(cls, source: WeightSource) -> bool:
        return "num_labels" in source.params

    @classmethod
    def columns(cls, params: Params) -> Columns:
        pair = {"text_pair": [params["text_pair_column"]]} if params["text_pair_column"] else {}
        return {**super().columns(params), "label": [params["label_column"]], **pair}

    @classmethod
    def stratum(cls, record: Record, params: Params) -> Hashable:
        return problem_class(params["problem_type"]).stratum(record)

    @classmethod
    def survey(cls, train: Records, others: Sequence[Records], params: Params) -> dict[str, Any]:
        fixed = [name in params[GIVEN] for name in ("num_labels", "label_names")]
        labels, balanced = _problem(params).survey(train, *fixed)
        for records in others if params["problem_type"] == SINGLE_LABEL else ():
            for record in records:
                if labels.number(record) not in balanced:
                    raise record.error(
                        f"the label {record.shown('label')} never occurs in {train}; add examples "
                        "of it there, or correct it here."
                    )
        weights = _class_weights(params["class_weights"], labels.count, balanced)
        return {"num_labels": labels.count, "label_names": labels.names, _WEIGHTS: weights}

    @classmethod
    def texts(cls, records: Records, params: Params) -> Iterator[str]:
        names = ["text", *["text_pair"] * bool(params["text_pair_column"])]
        newline = params["substitute_newline"]
        return (inputs.prepare(record.text(name), newline) for record in records for name in names)

    def unfit(self, source: WeightSource) -> list[str]:
        """A head is of use only for the same problem, with the same classes in the same order."""
        if "num_labels" not in source.params:
            return []
        theirs = _problem({"problem_type": SINGLE_LABEL, "label_names": None, **source.params})
        if type(theirs) is type(self.problem) and theirs.labels.matches(self.problem.labels):
            return []
        _log.warning("%s has other classes, so the classifier's last layer is new.", source.path)
        return [f"{self.settings.model.scope}/classifier/{name}" for name in ("kernel", "bias")]

    def load(self, model: Classifier, source: WeightSource) -> LoadReport:
        report = super().load(model, source)
        if self.settings.params["scale_new_head"] and model.head.kernel.path in report.new:
            model.scale_head()
        return report

    def tokenize(self, records: Records, vocabulary: Vocabulary) -> TokenStore:
        is_pair = bool(self._pair_column)
        return inputs.tokenize(records, vocabulary, self.settings.data, self.problem, is_pair)

    def make_model(self) -> Classifier:
        return Classifier({**self.settings.params, "num_labels": self.problem.labels.count})

    def _outputs(
        self, model: Classifier, ids: tf.Tensor, *types: tf.Tensor, training: bool
    ) -> tf.Tensor:
        has_types = types and self.settings.model.type_vocab_size > 1
        return model(ids, training=training, segment_ids=types[0] if has_types else None)[1]

    def loss(self, model: Classifier, batch: Batch, training: bool = True) -> tf.Tensor:
        return self.loss_and_outputs(model, batch, training)[0]

    def loss_and_outputs(
        self, model: Classifier, batch: Batch, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Classes have their weights only in training."""
        ids, targets, *types = batch
        outputs = self._outputs(model, ids, *types, training=training)
        weights = self._weights if training else ()
        return tf.reduce_mean(
            self.problem.losses(outputs, self.problem.labels_of(targets), weights)
        ), outputs

    def score(self, model: Classifier, batch: Batch) -> dict[str, tf.Tensor]:
        ids, targets, *types = batch
        outputs, labels = (
            self._outputs(model, ids, *types, training=False),
            self.problem.labels_of(targets),
        )
        return {"loss": self.problem.losses(outputs, labels), "outputs": outputs, "labels": labels}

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
        outputs = self._outputs(model, *inputs, training=False)
        return {**self.problem.decided(outputs), self.problem.output: outputs}

    def input_columns(self) -> Columns:
        pair = {"text_pair": [self._pair_column]} if self._pair_column else {}
        return {**super().input_columns(), **pair}

    def encode(self, record: Record, vocabulary: Vocabulary) -> tuple[list[Sequence[Ids]], bool]:
        fields, cut = inputs.encode(record, vocabulary, self.settings.data)
        return [fields], cut

    def answer(self, record: Record, rows: Sequence[Rows], vocabulary: Vocabulary) -> Results:
        return self.problem.answer(rows[0][self.problem.output])

    def table_row(self, answer: Results) -> Results:
        row = dict(answer)
        if "labels" in row:
            row["labels"] = ", ".join(map(str, row["labels"]))
        probabilities = zip(self.problem.names, row.pop("probabilities", ()), strict=False)
        return row | {f"probability of {name}": value for name, value in probabilities}


def _problem(params: Params) -> Problem:
    kind, names = problem_class(params["problem_type"]), params["label_names"]
    if params["problem_type"] == REGRESSION:
        return kind(Labels(1))
    return kind(Labels(len(names) if names else params["num_labels"], names))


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
