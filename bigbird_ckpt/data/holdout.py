"""Holds a seeded, stratified share of the records out for validation."""

import array
import collections
import dataclasses
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from bigbird_ckpt.data.records import Record

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Subset:
    """Those of the records whose entry in `kept` is true."""

    records: Iterable[Record]
    kept: np.ndarray
    title: str

    def __iter__(self) -> Iterator[Record]:
        return (record for record, kept in zip(self.records, self.kept, strict=True) if kept)

    def __str__(self) -> str:
        return f"{self.records} ({self.title})"


def hold_out(
    records: Iterable[Record], stratum: Callable[[Record], Hashable], share: float, seed: int
) -> tuple[Iterable[Record], Subset | None]:
    """Returns the records to train on, and the others if there are any.

    Each stratum gives up its share, to the nearest record, but never its last one.
    """
    places: dict[Hashable, array.array[int]] = collections.defaultdict(lambda: array.array("q"))
    for place, record in enumerate(records):
        places[stratum(record)].append(place)
    is_held, owed = np.zeros(sum(map(len, places.values())), bool), 0.0
    rng = np.random.RandomState(seed)  # which, unlike Generator, draws the same in every version
    for own in places.values():
        owed += share * len(own)  # what rounding leaves over goes to the next stratum
        count = min(max(round(owed), 0), len(own) - 1)
        is_held[rng.permutation(np.asarray(own))[:count]] = True
        owed -= count
    if not is_held.any():
        if share:
            _log.warning("%s has too few examples to hold any out for validation.", records)
        return records, None
    return Subset(records, ~is_held, "training share"), Subset(records, is_held, "held out")
