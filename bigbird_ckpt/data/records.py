"""One example as a file gave it, and the checks that turn its fields into text and labels."""

import dataclasses
import math
import reprlib
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Record:
    """Named values, in the file's order, and where they stand: `train.jsonl, line 3`."""

    fields: Sequence[tuple[str, Any]]
    place: str

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.place}: {problem}")

    def has(self, name: str) -> bool:
        return any(key.strip().casefold() == name.casefold() for key, _ in self.fields)

    def value(self, name: str) -> Any:
        """Returns the field `name`; failing that, one that differs in case or outer spaces."""
        found = [value for key, value in self.fields if key == name] or [
            value for key, value in self.fields if key.strip().casefold() == name.casefold()
        ]
        if not found:
            keys = reprlib.repr([key for key, _ in self.fields])
            raise self.error(f"there is no {name!r} among the fields {keys}; add or rename it.")
        if len(found) > 1:
            raise self.error(f"the field {name!r} appears {len(found)} times; keep one.")
        return found[0]

    def text(self, name: str) -> str:
        """Returns a field that must be valid Unicode and not blank."""
        value = self.value(name)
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

    def label(self, name: str, num_labels: int) -> int:
        """Returns a class number. `1`, `1.0`, `"1"` and `true` all mean class 1."""
        value = self.value(name)
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = float("nan")
        if not number.is_integer() or not 0 <= number < num_labels:
            remedy = ", or raise --num_labels" if number.is_integer() and number > 0 else ""
            raise self.error(
                f"{name!r} is {reprlib.repr(value)}; use a whole number from 0 to "
                f"{num_labels - 1}{remedy}."
            )
        return int(number)
