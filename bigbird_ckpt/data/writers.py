"""Writes results as CSV that a spreadsheet shows as they are."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO


def write_csv(file: BinaryIO, rows: Iterable[Sequence[Any]]) -> None:
    """Writes UTF-8 with the mark by which Excel knows it. Text never becomes a formula."""
    text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
    try:
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in rows)
    finally:
        text.detach()


def _inert(value: Any) -> Any:
    is_formula = isinstance(value, str) and (
        value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(("=", "+", "-", "@"))
    )
    return f"'{value}" if is_formula else value
