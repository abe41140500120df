"""The three problem types: what a label is, and its outputs, loss, figures and answer."""

import abc
import collections
import logging
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.tasks import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from bigbird_ckpt.data.examples import Ids, Shape
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.tasks.classification import label_sets, metrics
from bigbird_ckpt.tasks.classification.labels import Labels, class_number, find_labels, label_key

_log = logging.getLogger(__name__)


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{x:.6g}") for x in values]


class Problem(abc.ABC):
    """One problem type, for some classes.

    Attributes:
        output: The name of the model's outputs in an export.
        figure: The figure by which epochs are ranked; the greater the better.
        baseline: A figure, and the one that a constant answer gets for it.
    """

    output = "log_probs"
    figure = "macro_f1"
    baseline = ("accuracy", "baseline_accuracy")

    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self.names: Sequence[str | int] = labels.names or range(labels.count)

    @property
    def shape(self) -> Shape:
        """The shape of one example's target."""
        return ()

    @staticmethod
    @abc.abstractmethod
    def outputs(logits: tf.Tensor) -> tf.Tensor:
        """Returns what the model gives for its last layer's result."""

    @staticmethod
    @abc.abstractmethod
    def losses(outputs: tf.Tensor, labels: tf.Tensor, weights: Sequence[float] = ()) -> tf.Tensor:
        """Returns each row's loss, with each class counted `weights` times if those are given."""

    @staticmethod
    def stratum(record: Record) -> Hashable:
        """Returns what validation should have the same share of."""
        return None

    @abc.abstractmethod
    def find_classes(
        self, train: Iterable[Record], fixed_count: bool, fixed_names: bool
    ) -> tuple[Labels, dict[int, float]]:
        """Returns the training set's classes, and the weight that balances each one that occurs."""

    def for_records(self, records: Iterable[Record], trained_multi_hot: bool | None) -> "Problem":
        """Returns the problem whose `target` reads labels as these records write them."""
        return self

    @abc.abstractmethod
    def target(self, record: Record) -> Ids:
        """Returns a record's label as the int32 values that a batch holds."""

    def labels_of(self, targets: tf.Tensor) -> tf.Tensor:
        """Turns a batch of those values into what `losses` takes."""
        return targets

    @abc.abstractmethod
    def figures(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        """Returns the results of an evaluation, besides the loss."""

    @abc.abstractmethod
    def decided(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns what an export gives besides the outputs."""

    @abc.abstractmethod
    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        """Returns what `predict` writes for one document."""

    def _probabilities(self, log_probs: np.ndarray) -> dict[str, Any]:
        """Returns the classes' probabilities in order, and by name."""
        values = _rounded(map(math.exp, log_probs))
        by_name = dict(zip(map(str, self.names), values, strict=True))
        return {"probabilities": values, "probability_of": by_name}


class SingleLabel(Problem):
    """One class for each document. The outputs are a log-softmax."""

    @staticmethod
    def outputs(logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(logits)

    @staticmethod
    def losses(outputs: tf.Tensor, labels: tf.Tensor, weights: Sequence[float] = ()) -> tf.Tensor:
        """A row whose label is no class gets NaN."""
        labels = tf.cast(tf.reshape(labels, [-1, 1]), tf.int32)
        chosen = tf.equal(labels, tf.range(outputs.shape[-1]))
        weighted = outputs * weights if weights else outputs
        losses = -tf.reduce_sum(tf.where(chosen, weighted, tf.zeros_like(outputs)), -1)
        return tf.where(tf.reduce_any(chosen, -1), losses, tf.constant(math.nan, losses.dtype))

    @staticmethod
    def stratum(record: Record) -> Hashable:
        return label_key(record)

    def find_classes(
        self, train: Iterable[Record], fixed_count: bool, fixed_names: bool
    ) -> tuple[Labels, dict[int, float]]:
        labels, sizes = find_labels(train, self.labels, fixed_count, fixed_names)
        return labels, {index: sizes.total() / len(sizes) / n for index, n in sizes.items()}

    def target(self, record: Record) -> Ids:
        return [self.labels.number(record)]

    def figures(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        return metrics.of_classes(labels, outputs.argmax(-1), self.names)

    def decided(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"label": tf.argmax(outputs, -1, tf.int32)}

    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        return {"label": self.names[int(outputs.argmax())], **self._probabilities(outputs)}


class MultiLabel(Problem):
    """Any number of classes for each document. The outputs are each one's log-sigmoid."""

    baseline = ("macro_f1", "baseline_macro_f1")

    def __init__(self, labels: Labels, is_multi_hot: bool = False) -> None:
        super().__init__(labels)
        self._is_multi_hot = is_multi_hot

    @property
    def shape(self) -> Shape:
        return (self.labels.count,)

    @staticmethod
    def outputs(logits: tf.Tensor) -> tf.Tensor:
        # Beyond this limit, float32 could not give the logit back.
        return tf.math.log_sigmoid(logits - tf.stop_gradient(tf.nn.relu(logits - 80)))

    @staticmethod
    def losses(outputs: tf.Tensor, labels: tf.Tensor, weights: Sequence[float] = ()) -> tf.Tensor:
        """`labels` has a 0 or a 1 for each class. Weights apply to the ones."""
        present, absent = outputs * weights if weights else outputs, -tf.math.expm1(outputs)
        return -tf.reduce_mean(tf.where(tf.cast(labels, tf.bool), present, tf.math.log(absent)), -1)

    @staticmethod
    def stratum(record: Record) -> Hashable:
        bits = label_sets.bits_of(record)
        if bits and label_sets.repeats_a_number(bits):
            return tuple(bits)
        return frozenset(map(label_key, label_sets.each_label(record)))

    def find_classes(
        self, train: Iterable[Record], fixed_count: bool, fixed_names: bool
    ) -> tuple[Labels, dict[int, float]]:
        if label_sets.is_multi_hot(train):
            width = len(label_sets.each_label(next(iter(train))))
            count = self.labels.count if fixed_count or fixed_names else width
            labels = Labels(count, self.labels.names if fixed_names else None)
            targets = map(MultiLabel(labels, is_multi_hot=True).target, train)
            sizes = collections.Counter(int(i) for bits in targets for i in np.flatnonzero(bits))
        else:
            each = (label for record in train for label in self._listed(record))
            labels, sizes = find_labels(each, self.labels, fixed_count, fixed_names)
        total = sum(1 for _ in train)
        return labels, {index: max(total - n, 1) / n for index, n in sizes.items()}

    def for_records(self, records: Iterable[Record], trained_multi_hot: bool | None) -> "Problem":
        if_unclear = self.labels.count == 2 if trained_multi_hot is None else trained_multi_hot
        return MultiLabel(self.labels, label_sets.is_multi_hot(records, if_unclear))

    @staticmethod
    def _listed(record: Record) -> list[Record]:
        if (bits := label_sets.bits_of(record)) and label_sets.repeats_a_number(bits):
            raise record.error(
                f"{record.shown('label')} has a 0 or 1 for each class, but earlier rows list the "
                "classes that apply; write all rows in one way."
            )
        return label_sets.each_label(record)

    def target(self, record: Record) -> Ids:
        if not self._is_multi_hot:
            chosen = set(map(self.labels.number, self._listed(record)))
            return [index in chosen for index in range(self.labels.count)]
        bits = label_sets.bits_of(record)
        if bits is None or len(bits) != self.labels.count:
            raise record.error(
                f"the labels are {record.shown('label')}, where a 0 or 1 is needed for each of the "
                f"{self.labels.count} classes; correct them, or give num_labels or label_names."
            )
        return bits

    def figures(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        return metrics.of_label_sets(labels, outputs > math.log(0.5), self.names)

    def decided(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"labels": tf.cast(outputs > math.log(0.5), tf.int32)}

    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        chosen = [self.names[int(i)] for i in np.flatnonzero(outputs > math.log(0.5))]
        return {"labels": chosen, **self._probabilities(outputs)}


class Regression(Problem):
    """One number for each document. The output is that number, and the loss its squared error."""

    output, figure, baseline = "value", "r2", ("r2", "baseline_r2")

    @staticmethod
    def outputs(logits: tf.Tensor) -> tf.Tensor:
        return logits

    @staticmethod
    def losses(outputs: tf.Tensor, labels: tf.Tensor, weights: Sequence[float] = ()) -> tf.Tensor:
        return tf.square(outputs[:, 0] - tf.cast(tf.reshape(labels, [-1]), outputs.dtype))

    def find_classes(
        self, train: Iterable[Record], fixed_count: bool, fixed_names: bool
    ) -> tuple[Labels, dict[int, float]]:
        if (largest := max(abs(self._number(record)) for record in train)) > 100:
            _log.warning(
                "The labels reach %g, which takes long to learn; scale them down.", largest
            )
        return Labels(1), {}

    @staticmethod
    def _number(record: Record) -> float:
        number = class_number(record.value("label"))
        if number is None or not abs(number) < 1e18:
            raise record.error(
                f"{record.column('label')!r} is {record.shown('label')}; regression needs a "
                "number, with no separator of thousands."
            )
        return number

    def target(self, record: Record) -> Ids:
        return np.array([self._number(record)], np.float32).view(np.int32)

    def labels_of(self, targets: tf.Tensor) -> tf.Tensor:
        return tf.bitcast(targets, tf.float32)

    def figures(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        return metrics.of_numbers(labels, outputs[:, 0])

    def decided(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {}

    def answer(self, outputs: np.ndarray) -> dict[str, Any]:
        return {"value": _rounded(outputs)[0]}


_PROBLEMS: dict[str, type[Problem]] = {
    SINGLE_LABEL: SingleLabel,
    MULTI_LABEL: MultiLabel,
    REGRESSION: Regression,
}


def problem_class(problem_type: str) -> type[Problem]:
    """Raises `ValueError` for an unknown `problem_type`."""
    if problem_type not in _PROBLEMS:
        raise ValueError(f"problem_type is {problem_type!r}; use one of {', '.join(_PROBLEMS)}.")
    return _PROBLEMS[problem_type]
