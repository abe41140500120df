"""Labels as files give them, names or numbers, and the classes that they stand for."""

import collections
import logging
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from bigbird_ckpt.data.records import Record

MAX_LABELS, MAX_NAME_LENGTH = 100_000, 200

_log = logging.getLogger(__name__)
_NUMBER = re.compile(r"[-+]?(\d{1,18}([.,]\d*)?|\.\d+)([eE][-+]?\d{1,2})?")


def class_number(value: Any) -> float | None:
    """Returns the number that a label is or spells; None for a name. `true` is 1."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(text, str):
        return text if isinstance(text, int | float) else None
    text = text.strip().casefold()
    if text in ("false", "true"):
        return int(text == "true")
    if re.fullmatch(r"\d+,\d{3}", text) and not text.startswith("0"):
        return float("nan")  # a thousand, or one
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold().removesuffix(".")


def _name(record: Record) -> str:
    if record.value("label") is None:
        raise record.error(
            f"{record.column('label')!r} is empty; fill it in or remove the example."
        )
    name = record.text("label").strip()
    if len(name) > MAX_NAME_LENGTH:
        raise record.error(f"the label {reprlib.repr(name)} is too long; check --label_column.")
    return name


def label_key(record: Record) -> str | float:
    """Returns what is the same for all spellings of a record's label."""
    number = class_number(record.value("label"))
    return _key(_name(record)) if number is None else number


class Labels:
    """`count` classes. With `names`, a label is one of those, in any case, or else a number."""

    def __init__(self, count: int, names: Sequence[str] | None = None) -> None:
        self.count, self.names = count, list(names) if names else None
        self._by_name = {_key(name): index for index, name in enumerate(self.names or ())}
        self._by_number = {class_number(name): i for i, name in enumerate(self.names or ())}
        self._by_number.pop(None, None)
        if self.names and (len(self._by_name) != count or count < 2):
            raise ValueError(
                f"label_names is {reprlib.repr(self.names)} for {count} classes; give one distinct "
                "name for each of at least two classes."
            )

    def matches(self, other: "Labels") -> bool:
        """Tells whether each class may mean the same in both."""
        names = list(self._by_name), list(other._by_name)
        return self.count == other.count and (not all(names) or names[0] == names[1])

    def number(self, record: Record) -> int:
        """Returns a record's class. `1`, `1.0`, `"1"` and `true` all mean the same."""
        value = record.value("label")
        if isinstance(value, str) and _key(value) in self._by_name:  # 1.1 and 1.10 may be two
            return self._by_name[_key(value)]
        number = class_number(value)
        if number in self._by_number:
            return self._by_number[number]
        if number is None and _key(_name(record)) in self._by_name:
            return self._by_name[_key(_name(record))]
        is_whole = number is not None and (isinstance(number, int) or number.is_integer())
        if number is not None and is_whole and 0 <= number < self.count and not self._by_number:
            return int(number)
        found = f"{record.column('label')!r} is {record.shown('label')}"
        if self.names:
            raise record.error(f"{found}, but the model's labels are {reprlib.repr(self.names)}.")
        more = ", or raise --num_labels" if number and is_whole and number > 0 else ""
        raise record.error(
            f"{found}; use a whole number from 0 to {self.count - 1}{more}, or list the classes "
            "with --label_names."
        )


def find_labels(
    split: Iterable[Record], labels: Labels, fixed_count: bool = False, fixed_names: bool = False
) -> tuple[Labels, collections.Counter[int]]:
    """Returns the classes of a training set, and how often each occurs in it.

    They are `labels` if the data fits those, and otherwise its own names in sorted order.
    """
    firsts: dict[Any, Record] = {}
    counts: collections.Counter[Any] = collections.Counter()
    for record in split:
        number = class_number(record.value("label"))
        key = _key(_name(record)) if number is None else labels.number(record)
        if key not in firsts:
            kept = [(record.column("label"), record.value("label"))]
            firsts[key] = Record(kept, record.place, record.columns)
        counts[key] += 1
        if len(firsts) > MAX_LABELS:
            raise record.error(f"there are over {MAX_LABELS:,} labels; check --label_column.")
    named = {key: record for key, record in firsts.items() if isinstance(key, str)}
    if not fixed_names and named.keys() - set(map(_key, labels.names or ())):
        labels = _own_names(named, firsts, labels.count if fixed_count else None)
    elif labels.names and not (fixed_names or named):
        _log.warning("The numbers stand for the starting model's labels, or give --label_names.")
    sizes: collections.Counter[int] = collections.Counter()
    for key, record in firsts.items():
        sizes[labels.number(record)] += counts[key]
    names = labels.names or range(labels.count)
    shown = [f"{names[index]} ({size})" for index, size in sorted(sizes.items())]
    _log.info("Labels: %s%s.", ", ".join(shown[:20]), ", ..." * (len(shown) > 20))
    return labels, sizes


def _own_names(named: dict[str, Record], firsts: dict[Any, Record], count: int | None) -> Labels:
    records = list(named.values())
    if number := next((record for key, record in firsts.items() if key not in named), None):
        raise records[0].error(
            f"the label {records[0].shown('label')} is a name, but {number.shown('label')} "
            f"({number.place}) is a number; correct one, or list the classes with --label_names."
        )
    if count is not None and count < len(records):
        raise records[count].error(
            f"{records[count].shown('label')} is label number {count + 1}, but --num_labels is "
            f"{count}; correct it, or leave that flag out."
        )
    if len(records) < (count or 2):
        raise records[-1].error(
            f"there is no further label after {records[-1].shown('label')}, but there are to be "
            f"{count or 'at least 2'} classes; add examples, or list them with --label_names."
        )
    return Labels(len(records), [_name(named[key]) for key in sorted(named)])
