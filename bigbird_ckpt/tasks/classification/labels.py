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
_NUMBERS = re.compile(r"\s*\[\s*[\d.]+[\s,][\d.,\s]*\]\s*")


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
    if _NUMBERS.fullmatch(str(record.value("label"))):
        raise record.error(
            f"{record.column('label')!r} is the list {record.shown('label')}; give one class, or "
            "--problem_type=multi_label_classification."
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
        self._classes_of_file: dict[tuple[str, ...], list[int] | None] = {}
        if self.names and (len(self._by_name) != count or count < 2):
            raise ValueError(
                f"label_names is {reprlib.repr(self.names)} for {count} classes; give one distinct "
                "name for each of at least two classes."
            )

    def order_in(self, other: "Labels") -> list[int] | None:
        """Returns the number that `other` has for each class, or None if its classes differ.

        Where either has no names, the classes are taken to be the same if they are as many.
        """
        if self.count != other.count:
            return None
        return other.numbers_of(self.names) if self.names and other.names else [*range(self.count)]

    def numbers_of(self, names: Sequence[str]) -> list[int] | None:
        """Returns the class of each name, or None if any is no class."""
        if (key := tuple(names)) not in self._classes_of_file:
            numbers = [self._by_name.get(_key(name), -1) for name in names]
            self._classes_of_file[key] = None if -1 in numbers else numbers
        return self._classes_of_file[key]

    def number(self, record: Record) -> int:
        """Returns a record's class. `1`, `1.0`, `"1"` and `true` all mean the same."""
        value = record.value("label")
        classes = self.numbers_of(record.names_of_numbers("label"))
        if classes and isinstance(value, int) and 0 <= value < len(classes):
            return classes[value]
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
        stated = f"{record.column('label')!r} is {record.shown('label')}"
        if self.names:
            raise record.error(f"{stated}, but the model's labels are {reprlib.repr(self.names)}.")
        more = ", or raise --num_labels" if number and is_whole and number > 0 else ""
        raise record.error(
            f"{stated}; use a whole number from 0 to {self.count - 1}{more}, or list the classes "
            "with --label_names."
        )


def find_labels(
    split: Iterable[Record], labels: Labels, fixed_count: bool = False, fixed_names: bool = False
) -> tuple[Labels, collections.Counter[int]]:
    """Returns the classes of a training set, and how often each occurs in it.

    Names come from the user or from the data. Those of `labels` stay if they are `fixed_names`, or
    if they cover the data's. Otherwise the classes are the file's list of names, or the names in
    the rows in sorted order, or numbers with no names.
    """
    firsts: dict[Any, Record] = {}
    counts: collections.Counter[Any] = collections.Counter()
    is_listed = False
    for record in split:
        if not (counts or fixed_names) and (listed := record.names_of_numbers("label")):
            is_distinct = len(set(map(_key, listed))) == len(listed) > 1
            is_listed = is_distinct and (len(listed) == labels.count or not fixed_count)
            if is_listed and not labels.numbers_of(listed):
                labels = Labels(len(listed), listed)
        number = class_number(record.value("label"))
        key = _key(_name(record)) if number is None else labels.number(record)
        if key not in firsts:
            firsts[key] = record.with_only("label", record.value("label"))
        counts[key] += 1
        if len(firsts) > MAX_LABELS:
            raise record.error(f"there are over {MAX_LABELS:,} labels; check --label_column.")
    named = {key: record for key, record in firsts.items() if isinstance(key, str)}
    if not fixed_names and named.keys() - set(map(_key, labels.names or ())):
        labels = _classes_named(named, firsts, labels.count if fixed_count else None)
    elif not (fixed_names or named or is_listed) and _are_words(labels.names):
        _log.info("The labels are numbers, so the starting model's names for them are not kept.")
        labels = Labels(labels.count)
    sizes: collections.Counter[int] = collections.Counter()
    for key, record in firsts.items():
        sizes[labels.number(record)] += counts[key]
    names = labels.names or range(labels.count)
    shown = [f"{names[index]} ({size})" for index, size in sorted(sizes.items())]
    _log.info("Labels: %s%s.", ", ".join(shown[:20]), ", ..." * (len(shown) > 20))
    return labels, sizes


def _are_words(names: Sequence[str] | None) -> bool:
    return any(class_number(name) is None for name in names or ())


def _classes_named(
    named: dict[str, Record], firsts: dict[Any, Record], count: int | None
) -> Labels:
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
