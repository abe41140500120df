"""Holds documents out for validation, and keeps those that were trained on out of every score.

A document is known by a hash of its text, so it stays on its side wherever it stands in a file.
"""

import array
import collections
import dataclasses
import hashlib
import logging
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from bigbird_ckpt.data.records import Record

_log = logging.getLogger(__name__)
RANKS = 2**64  # the number of ranks that a document can have


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclasses.dataclass(frozen=True, eq=False)
class Ledger:
    """The hashes of the documents that a model was given to train on, and of those held out."""

    trained: np.ndarray = dataclasses.field(default_factory=_no_hashes)
    held_out: np.ndarray = dataclasses.field(default_factory=_no_hashes)

    def extended(self, trained: np.ndarray, held_out: np.ndarray) -> "Ledger":
        """Adds documents. One that was ever trained on is no longer held out."""
        trained = np.union1d(self.trained, trained)
        return Ledger(trained, np.setdiff1d(np.union1d(self.held_out, held_out), trained))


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


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def document_hash(text: str) -> int:
    """Returns 64 bits that depend neither on white space nor on how accents are encoded.

    Checkpoints store these, so this function must never change.
    """
    return _hash(_normalized(text).encode(errors="replace"))


def _normalized(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def hashes_of(records: Iterable[Record], document: Callable[[Record], str]) -> np.ndarray:
    """Returns the hash of each record's document."""
    return np.fromiter((document_hash(document(record)) for record in records), np.uint64)


def lengths_of(records: Iterable[Record], document: Callable[[Record], str]) -> dict[int, int]:
    """Returns the number of characters of each distinct document, by its hash."""
    return {document_hash(x): len(_normalized(x)) for x in map(document, records)}


def ranks_of(hashes: np.ndarray, seed: int) -> np.ndarray:
    """Returns a number below `RANKS` for each document. The lowest of each class are held out."""
    return np.fromiter((_hash(b"%d %d" % (seed, x)) for x in hashes), np.uint64)


def hold_out(
    records: Iterable[Record],
    document: Callable[[Record], str],
    stratum: Callable[[Record], Hashable],
    share: float,
    seed: int,
    ledger: Ledger | None = None,
) -> tuple[Iterable[Record], Subset | None]:
    """Returns the records to train on, and the others if there are any.

    Args:
        records: They are read once here, and again whenever a result is read.
        document: Gives a record's text. All records of one document go to the same side.
        stratum: Gives a record's class. Each class gives up its share, to the nearest document,
            but never its last one.
        share: The part of the documents to hold out.
        seed: With the documents' text it decides which they are. Their order does not matter.
        ledger: Documents that it lists stay on their side, and others make up the share.
    """
    ledger, rows = ledger or Ledger(), array.array("Q")
    codes: dict[Hashable, int] = {}
    for record in records:
        code = codes.setdefault(stratum(record), _hash(b"%d" % len(codes)))
        rows.extend((document_hash(document(record)), code))
    table = np.asarray(rows).reshape(-1, 2)
    distinct = np.unique(table, axis=0)
    hashes, firsts = np.unique(distinct[:, 0], return_index=True)
    strata = np.add.reduceat(distinct[:, 1], firsts)  # a document with two classes has a third
    ranks = ranks_of(hashes, seed)
    order = np.lexsort((ranks, strata))
    groups = np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)
    was_trained = np.isin(hashes, ledger.trained)
    is_held, owed = np.isin(hashes, ledger.held_out) & bool(share), 0.0
    for group in sorted(groups, key=lambda group: ranks[group[0]]):
        owed += share * len(group) - is_held[group].sum()  # the rest goes to the next stratum
        undecided = group[~(is_held[group] | was_trained[group])]
        count = max(min(round(owed), len(undecided) - (not was_trained[group].any())), 0)
        is_held[undecided[:count]] = True
        owed -= count
    if share and not is_held.any():
        cause = "that the model has not trained on" if was_trained.any() else "that differ"
        _log.warning("%s has too few documents %s to hold any out.", records, cause)
    return divided(records, np.isin(table[:, 0], hashes[is_held]))


def divided(
    records: Iterable[Record], is_held: np.ndarray
) -> tuple[Iterable[Record], Subset | None]:
    """Returns the records to train on, and those that are held out if there are any."""
    if not is_held.any():
        return records, None
    return Subset(records, ~is_held, "training share"), Subset(records, is_held, "held out")


def held_by_position(
    records: Iterable[Record], stratum: Callable[[Record], Hashable], share: float, seed: int
) -> np.ndarray:
    """Tells for each record whether a stored run whose checkpoints have no ledger held it out."""
    places: dict[Hashable, array.array[int]] = collections.defaultdict(lambda: array.array("q"))
    for place, record in enumerate(records):
        places[stratum(record)].append(place)
    is_held, owed = np.zeros(sum(map(len, places.values())), bool), 0.0
    rng = np.random.RandomState(seed)  # which, unlike Generator, draws the same in every version
    for members in places.values():
        owed += share * len(members)  # what rounding leaves over goes to the next stratum
        count = min(max(round(owed), 0), len(members) - 1)
        is_held[rng.permutation(np.asarray(members))[:count]] = True
        owed -= count
    return is_held
