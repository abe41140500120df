"""Precision, recall and F1 over whole entities, as the CoNLL shared tasks define them."""

import collections
from collections.abc import Collection

from bigbird_ckpt.tasks.tagging.tags import Entity


class EntityCounts:
    """Counts entities by type. A predicted one is right if its span and its type are."""

    def __init__(self) -> None:
        self._true: collections.Counter[str] = collections.Counter()
        self._predicted: collections.Counter[str] = collections.Counter()
        self._right: collections.Counter[str] = collections.Counter()

    def add(self, true: Collection[Entity], predicted: Collection[Entity]) -> None:
        """Adds the entities of one document."""
        self._true.update(entity.label for entity in true)
        self._predicted.update(entity.label for entity in predicted)
        self._right.update(entity.label for entity in {*true} & {*predicted})

    def overall(self) -> dict[str, float]:
        """Returns the figures over all types together."""
        return _rates(self._right.total(), self._predicted.total(), self._true.total())

    def by_label(self) -> dict[str, dict[str, float]]:
        """Returns the figures of each type that occurs, with its number of true `entities`."""
        return {
            label: _rates(self._right[label], self._predicted[label], self._true[label])
            | {"entities": self._true[label]}
            for label in sorted(self._true + self._predicted)
        }


def _rates(right: int, predicted: int, true: int) -> dict[str, float]:
    return {
        "precision": right / max(predicted, 1),
        "recall": right / max(true, 1),
        "f1": 2 * right / max(predicted + true, 1),
    }
