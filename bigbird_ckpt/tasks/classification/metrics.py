"""A classifier's figures, by label name. scikit-learn is imported late, as it is large."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_LARGEST_MATRIX = 100  # classes


def _by_class(
    truth: np.ndarray, predicted: np.ndarray, names: Sequence[str | int], classes: np.ndarray
) -> dict[str, Any]:
    from sklearn import metrics

    columns = metrics.precision_recall_fscore_support(
        truth, predicted, labels=classes, zero_division=0
    )
    titles = ("precision", "recall", "f1", "examples")
    rows = {
        str(names[index]): dict(zip(titles, (*map(float, row[:3]), int(row[3])), strict=True))
        for index, *row in zip(classes, *columns, strict=True)
    }
    accuracy = float(metrics.accuracy_score(truth, predicted))
    return {"accuracy": accuracy, "macro_f1": float(columns[2].mean()), "classes": rows}


def of_classes(
    truth: np.ndarray, predicted: np.ndarray, names: Sequence[str | int]
) -> dict[str, Any]:
    """Covers the classes that occur or are predicted. The matrix has a row for each true one."""
    from sklearn import metrics

    classes = np.union1d(truth, predicted)
    figures = _by_class(truth, predicted, names, classes)
    figures["baseline_accuracy"] = float(np.bincount(truth).max() / len(truth))
    if 1 < len(classes) <= _LARGEST_MATRIX:
        titles, matrix = list(figures["classes"]), metrics.confusion_matrix(truth, predicted)
        rows = (dict(zip(titles, row, strict=True)) for row in matrix.tolist())
        figures["confusion_matrix"] = dict(zip(titles, rows, strict=True))
    return figures


def of_label_sets(
    truth: np.ndarray, predicted: np.ndarray, names: Sequence[str | int]
) -> dict[str, Any]:
    """Accuracy needs a document's whole set right. The baseline gives every class to all."""
    from sklearn import metrics

    classes = np.flatnonzero(truth.any(0) | predicted.any(0))
    classes = classes if len(classes) else np.arange(len(names))
    return _by_class(truth, predicted, names, classes) | {
        "micro_f1": float(metrics.f1_score(truth, predicted, average="micro", zero_division=0)),
        "baseline_macro_f1": _by_class(truth, np.ones_like(truth), names, classes)["macro_f1"],
    }


def of_numbers(truth: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    """The baseline answers with the mean, whose R squared is 0."""
    from sklearn import metrics

    return {
        "rmse": float(metrics.root_mean_squared_error(truth, predicted)),
        "mae": float(metrics.mean_absolute_error(truth, predicted)),
        "r2": float(metrics.r2_score(truth, predicted)) if len(truth) > 1 else 0.0,
        "baseline_r2": 0.0,
    }
