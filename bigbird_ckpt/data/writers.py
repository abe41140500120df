"""Writes results as CSV that a spreadsheet shows as they are."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

# What a spreadsheet would run, or would turn into a date or a number that is spelt otherwise.
_CHANGED = re.compile(r"[\t\r\n]|\s*[-+=@]|(?!(0|[1-9]\d{0,10})\Z)\.?\d[-+\d.,:/%eE ]*\Z")


def write_csv(file: BinaryIO, rows: Iterable[Sequence[Any]]) -> None:
    """Writes UTF-8 with the mark by which Excel knows it. Text becomes no formula or date."""
    text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
    try:
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in rows)
    finally:
        text.detach()


def _inert(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _CHANGED.match(value) else value
