"""Labels as files give them, names or numbers, and the classes that they stand for."""

import collections
import logging
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bigbird_ckpt.data.records import Record

MAX_LABELS, MAX_NAME_LENGTH = 100_000, 200
_MOST_SHOWN = 20  # labels in a message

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
    if re.fullmatch(r"[0-9]{1,18}", text):  # which a float could round
        return int(text)
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _spelling(name: str) -> str:
    """Returns a name without the differences that cannot be seen."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def _key(name: str) -> str:
    """Returns what is left of a name without its case and a full stop at its end."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold().removesuffix(".")


def _class_key(name: str) -> str:
    """Returns what is the same for the spellings of one class.

    Case does not tell words apart, but it does tell short codes apart, such as CO and Co.
    """
    is_word = sum(map(str.isalpha, name)) > 2 or _key(name) in ("no", "ok")
    code = _spelling(name).removesuffix(".")
    return _key(name) if is_word or code == code.capitalize() else code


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
    if isinstance(record.value("label"), bool):
        return str(record.value("label")).lower()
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
        self._by_spelling = {_spelling(name): index for index, name in enumerate(self.names or ())}
        self._by_class_key, self._by_key = map(self._told_apart_by, (_class_key, _key))
        self._by_number = {class_number(name): i for i, name in enumerate(self.names or ())}
        self._by_number.pop(None, None)
        self._classes_of_file: dict[tuple[str, ...], list[int] | None] = {}
        if self.names and (len(self._by_spelling) != count or count < 2):
            raise ValueError(
                f"label_names is {reprlib.repr(self.names)} for {count} classes; give one distinct "
                "name for each of at least two classes."
            )

    def _told_apart_by(self, key: Callable[[str], str]) -> dict[str, int]:
        counts = collections.Counter(map(key, self._by_spelling))
        return {key(x): index for x, index in self._by_spelling.items() if counts[key(x)] == 1}

    def named(self, name: str) -> int | None:
        """Returns the class of this spelling, or else the only one that is spelled like it."""
        if (index := self._by_spelling.get(_spelling(name))) is not None:
            return index
        return self._by_class_key.get(_class_key(name), self._by_key.get(_key(name)))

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
            numbers = [number for number in map(self.named, names) if number is not None]
            self._classes_of_file[key] = numbers if len(set(numbers)) == len(names) else None
        return self._classes_of_file[key]

    def number(self, record: Record) -> int:
        """Returns a record's class. `1`, `1.0`, `"1"` and `true` all mean the same."""
        value = record.value("label")
        classes = self.numbers_of(record.names_of_numbers("label"))
        if classes and isinstance(value, int) and 0 <= value < len(classes):
            return classes[value]
        if isinstance(value, str) and (index := self.named(value)) is not None:
            return index  # before any number, since 1.1 and 1.10 may be two names
        number = class_number(value)
        if number in self._by_number:
            return self._by_number[number]
        if number is None and (index := self.named(_name(record))) is not None:
            return index
        is_whole = number is not None and (isinstance(number, int) or number.is_integer())
        if number is not None and is_whole and 0 <= number < self.count and not self._by_number:
            return int(number)
        stated = f"{record.column('label')!r} is {record.shown('label')}"
        if self.names:
            raise record.error(f"{stated}, but the model's labels are {reprlib.repr(self.names)}.")
        more = ", or raise --num_labels" if number and is_whole and number > 0 else ""
        more = more if is_whole else ", give --problem_type=regression"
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
    the rows in sorted order, or the numbers in the rows. Those need no names if they count from 0.
    """
    firsts: dict[str | float, Record] = {}  # by each spelling, or by the value of a number
    counts: collections.Counter[str | float] = collections.Counter()
    is_listed = False
    for record in split:
        if not (counts or fixed_names) and (listed := record.names_of_numbers("label")):
            is_distinct = len(set(map(_spelling, listed))) == len(listed) > 1
            is_listed = is_distinct and (len(listed) == labels.count or not fixed_count)
            if is_listed and not labels.numbers_of(listed):
                labels = Labels(len(listed), listed)
        value, number = record.value("label"), class_number(record.value("label"))
        if number is not None and not float(number).is_integer():
            labels.number(record)  # which refuses it, unless it is a name
        key = _spelling(_name(record)) if number is None or isinstance(value, str) else number
        if key not in firsts:
            firsts[key] = record.with_only("label", value)
        counts[key] += 1
        if len(firsts) > MAX_LABELS:
            raise record.error(f"there are over {MAX_LABELS:,} labels; check --label_column.")
    if not (fixed_names or is_listed):
        found = _classes_of(list(firsts.values()), labels, fixed_count)
        if found is not labels:
            _refuse_stray([(firsts[key], count) for key, count in counts.items()])
        labels = found
    sizes: collections.Counter[int] = collections.Counter()
    for key, record in firsts.items():
        sizes[labels.number(record)] += counts[key]
    if not fixed_names:
        _report_alike({key: labels.number(x) for key, x in firsts.items() if isinstance(key, str)})
    names = labels.names or range(labels.count)
    shown = [f"{names[index]} ({size})" for index, size in sorted(sizes.items())]
    more = ", ..." if len(shown) > _MOST_SHOWN else ""
    _log.info("Labels: %s%s.", ", ".join(shown[:_MOST_SHOWN]), more)
    return labels, sizes


def _are_words(names: Sequence[str] | None) -> bool:
    return any(class_number(name) is None for name in names or ())


def _classes_of(firsts: list[Record], labels: Labels, fixed_count: bool) -> Labels:
    """Returns `labels` if they cover the first record of each label, and else the records' own."""
    numbers = [class_number(record.value("label")) for record in firsts]
    count = labels.count if fixed_count else None
    if None in numbers:
        names = (_name(x) for x, number in zip(firsts, numbers, strict=True) if number is None)
        is_covered = labels.numbers_of(list({_class_key(name): name for name in names}.values()))
        return labels if is_covered else _classes_named(firsts, count)
    if _are_words(labels.names):
        _log.info("The labels are numbers, so the starting model's names for them are not kept.")
        labels = Labels(labels.count)
    usual = map(class_number, labels.names) if labels.names else range(labels.count)
    found = sorted({int(number) for number in numbers if number is not None})
    if set(numbers) <= set(usual) or len(found) < 2 or count not in (None, len(found)):
        return labels
    return Labels(len(found), None if found == [*range(len(found))] else [*map(str, found)])


def _refuse_stray(occurrences: list[tuple[Record, int]]) -> None:
    """Refuses a number that occurs once beyond a run of others, as a typo or a total would."""
    numbers = [class_number(record.value("label")) for record, _ in occurrences]
    ordered = sorted({number for number in numbers if number is not None})
    if None in numbers or len(ordered) < 3:
        return
    *others, last = ordered
    [(record, count), *spellings] = [
        x for x, n in zip(occurrences, numbers, strict=True) if n == last
    ]
    if (
        count == 1
        and not spellings
        and others[-1] - others[0] + 1 == len(others) < last - others[0]
    ):
        raise record.error(
            f"the label {record.shown('label')} occurs only here, and the others run from "
            f"{others[0]:g} to {others[-1]:g}; correct it, or list the classes with --label_names."
        )


def _report_alike(classes: dict[str, int]) -> None:
    """Says what became of spellings that differ only in case, a full stop or leading zeros."""
    alike = collections.defaultdict(list)
    for spelling in classes:
        is_code = re.fullmatch(r"\d+([eE]\d+)?", spelling)  # unlike 1.0, 007 may not mean 7
        alike[class_number(spelling) if is_code else _key(spelling)].append(spelling)
    for spellings in [x for x in alike.values() if len(x) > 1][:_MOST_SHOWN]:
        outcome = "one class. To keep them apart, list each"
        if len({classes[spelling] for spelling in spellings}) > 1:
            outcome = "different classes. To join them, list only one"
        shown = " and ".join(map(repr, spellings))
        _log.warning("The labels %s count as %s in --label_names.", shown, outcome)


def _classes_named(firsts: list[Record], count: int | None) -> Labels:
    """Beside other names, `true` and `false` are names too."""
    named: dict[str, Record] = {}
    numbers = []
    for record in firsts:
        value = record.value("label")
        is_truth = isinstance(value, bool | str | bytes) and _key(_name(record)) in (
            "true",
            "false",
        )
        if is_truth or class_number(value) is None:
            named.setdefault(_class_key(_name(record)), record)
        else:
            numbers.append(record)
    records = list(named.values())
    for number in numbers:
        name = next(x for x in records if class_number(x.value("label")) is None)
        raise name.error(
            f"the label {name.shown('label')} is a name, but {number.shown('label')} "
            f"({number.place}) is a number; correct one, or list the classes with --label_names."
        )
    if count is not None and count < len(records):
        raise records[count].error(
            f"{records[count].shown('label')} is label number {count + 1}, but the model has "
            f"{count} classes; correct it, or give another num_labels."
        )
    if len(records) < (count or 2):
        raise records[-1].error(
            f"there is no further label after {records[-1].shown('label')}, but there are to be "
            f"{count or 'at least 2'} classes; add examples, or list them with --label_names."
        )
    return Labels(
        len(records), [_name(named[key]) for key in sorted(named, key=lambda x: (_key(x), x))]
    )
