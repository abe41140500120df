"""One example as a file gave it, and the checks that turn its fields into text and numbers."""

import dataclasses
import json
import logging
import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

# For each field that a task reads, the names that it may have in a file, the preferred one first.
Columns = Mapping[str, Sequence[str]]

_Row = TypeVar("_Row")

_log = logging.getLogger(__name__)
_MOST_NOTES = 20
_NESTED = re.compile(r"""\s*(\[\s*([]\[{"']|\d+\s*,)|\{\s*["'])""")
_TARGETS = ("label", "summary", "tags", "answers")
_SPREADSHEET_ERROR = re.compile(r"\s*#(N/A|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC)!|NAME\?)\s*")


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """Stands for a cell that has no value. It stops a run only if its column is used."""

    cause: str

    @classmethod
    def spreadsheet_error(cls, code: str) -> "Unreadable":
        """Stands for a formula that failed with a code such as `#N/A`."""
        return cls(f"is the spreadsheet error {code}; correct the cell, or remove the example")


def folded(name: str) -> str:
    """Returns a column's name without regard to case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", name).casefold()


@dataclasses.dataclass
class Reading:
    """What a reader is to look for. Files are read several times, but each warning comes once.

    Attributes:
        encoding: That of all text files, if the user named one.
        counts_characters: Whether offsets refer to the texts, so that a cell keeps its CRLF.
        answers_each_row: Whether results are matched to rows by position, so none may be skipped.
        detected: The encoding of each file that has been read, if the user named none.
    """

    columns: Columns = dataclasses.field(default_factory=dict)
    encoding: str | None = None
    counts_characters: bool = False
    answers_each_row: bool = False
    detected: dict[Path, str] = dataclasses.field(default_factory=dict)
    _notes: set[str] = dataclasses.field(default_factory=set)

    def record(self, fields: Sequence[tuple[str, Any]], place: str) -> "Record":
        return Record(fields, place, self.columns)

    def positional(self, values: Sequence[Any], place: str) -> "Record":
        """Returns a record of a format that has no names, with the values in the task's order."""
        names = (spellings[0] for spellings in self.columns.values())
        return self.record(list(zip(names, values, strict=False)), place)

    def without_empty(self, rows: Iterable[tuple[str, _Row | None]]) -> Iterator[tuple[str, _Row]]:
        """Takes each row after its place, with None for an empty one, and yields the others.

        Raises:
            ValueError: If each row is to be answered, and an empty one comes before others.
        """
        empty = None
        for place, row in rows:
            if row is None:
                empty = empty or place
            elif empty and self.answers_each_row:
                raise ValueError(
                    f"{empty}: the row is empty, so later results would not line up with their "
                    "rows; fill it in or remove it."
                )
            else:
                yield place, row

    def warn(self, message: str) -> None:
        if message not in self._notes and len(self._notes) < _MOST_NOTES:
            self._notes.add(message)
            is_last = len(self._notes) == _MOST_NOTES
            _log.warning("%s", message + " Further warnings are left out." * is_last)


@dataclasses.dataclass(frozen=True)
class Record:
    """Named values, in the file's order, and where they stand: `train.jsonl, line 3`.

    Attributes:
        class_names: For each column of numbered classes, their names, if the file has them.
    """

    fields: Sequence[tuple[str, Any]]
    place: str
    columns: Columns = dataclasses.field(default_factory=dict)
    class_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.place}: {problem}")

    def _found(self, name: str) -> list[tuple[str, Any]]:
        for spelling in self.columns.get(name, [name]):
            exact = [field for field in self.fields if field[0] == spelling]
            if matches := exact or [x for x in self.fields if folded(x[0]) == folded(spelling)]:
                return matches
        return []

    def names_of_numbers(self, name: str) -> Sequence[str]:
        """Returns what the file calls the classes 0, 1, 2 and so on of a field, or no names."""
        fields = self._found(name) if self.class_names else ()
        names = self.class_names.get(fields[0][0], ()) if fields else ()
        return () if all(x == str(number) for number, x in enumerate(names)) else names

    def column(self, name: str) -> str:
        """Returns what the user calls a field."""
        return self.columns.get(name, [name])[0]

    def with_only(self, name: str, value: Any) -> "Record":
        """Returns a record of the same place whose one field, `name`, holds `value`."""
        column = self.column(name)
        classes = {column: self.names_of_numbers(name)}
        return Record([(column, value)], self.place, self.columns, classes)

    def has(self, name: str) -> bool:
        return bool(self._found(name))

    def value(self, name: str) -> Any:
        """Returns a field; failing that, one whose name differs only in case or spaces."""
        matches = self._found(name)
        if not matches:
            keys = reprlib.repr([key for key, _ in self.fields])
            raise self.error(
                f"there is no {self.column(name)!r} among the fields {keys}; {remedy(name)}."
            )
        if len(matches) > 1:
            raise self.error(
                f"the field {self.column(name)!r} appears {len(matches)} times; keep one."
            )
        value = matches[0][1]
        if name in _TARGETS and isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value):
            value = Unreadable.spreadsheet_error(value.strip())  # as a CSV file has it
        if isinstance(value, Unreadable):
            raise self.error(f"{self.column(name)!r} {value.cause}.")
        return value

    def shown(self, name: str) -> str:
        """Returns a field for a message."""
        return reprlib.repr(self.value(name))

    def text(self, name: str) -> str:
        """Returns a field that must be valid Unicode and not blank."""
        value, name = self.value(name), self.column(name)
        try:
            if isinstance(value, bytes):
                value = value.decode()
            elif isinstance(value, str):
                value.encode()  # JSON can spell half of a surrogate pair.
        except UnicodeError as error:
            raise self.error(f"{name!r} is not valid Unicode ({error}); repair it.") from error
        if not isinstance(value, str):
            raise self.error(f"{name!r} is {reprlib.repr(value)}; it must be a string.")
        if not value.strip():
            raise self.error(f"{name!r} is empty; fill it in or remove the example.")
        return value

    def nested(self, name: str) -> Any:
        """Returns a field that holds lists or objects. A table's cell has them as JSON."""
        value = self.value(name)
        if isinstance(value, bytes):
            value = self.text(name)
        if not (isinstance(value, str) and _NESTED.match(value)):
            return value
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise self.error(
                f"{self.column(name)!r} is {self.shown(name)}, which is not JSON; write it with "
                "json.dumps, or save the file as JSON Lines or Parquet."
            ) from error

    def key(self, name: str) -> str | int | float | None:
        """Returns a field that names the record, as a value that JSON can hold."""
        value = self.value(name)
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        raise self.error(f"{name!r} is {reprlib.repr(value)}; it must be a string or a number.")

    def integers(self, name: str, limit: int, origin: str | None = None) -> list[int]:
        """Returns a list of whole numbers below `limit`, whose `origin` an error names."""
        value = self.value(name)
        values = value if isinstance(value, list) else [value]
        for x in values:
            if not (isinstance(x, int | float) and 0 <= x < limit and x == int(x)):
                raise self.error(
                    f"{name!r} holds {reprlib.repr(x)}; use whole numbers from 0 to {limit - 1}"
                    + (f", as {origin} is {limit}." if origin else ".")
                )
        return [int(x) for x in values]


def remedy(name: str) -> str:
    """Says what to do about a field that is missing."""
    flag = "text" if name in ("document", "context") else name
    flag *= flag in ("text", "text_pair", "label", "summary", "id")
    return f"add it, or name another with --{flag}_column" if flag else "add or rename it"
