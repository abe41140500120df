"""Writes results in the format that a file's name says. Text stays text in each."""

import csv
import dataclasses
import functools
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from bigbird_ckpt.data.formats.parquet_files import write_parquet
from bigbird_ckpt.data.formats.tables import with_header
from bigbird_ckpt.data.formats.workbooks import write_workbook
from bigbird_ckpt.files.writing import json_line

Row = Mapping[str, Any]

# What a spreadsheet would run: it starts with an operator, and is more than a signed number.
_FORMULA = re.compile(r"\s*(?![-+][.,]?\d[\d.,]*([eE][-+]?\d+)?%?\s*\Z)[-+=@]\s*\S")


@dataclasses.dataclass(frozen=True)
class Writer:
    """A format. A table needs rows with the same columns, each of plain values of one type.

    Attributes:
        write: Takes the file, the rows, and optionally the header for a table that has no rows.
    """

    write: Callable[..., None]
    is_table: bool = True


def write_csv(
    file: BinaryIO, rows: Iterable[Row], columns: Sequence[str] = (), delimiter: str = ","
) -> None:
    """Writes UTF-8 with the mark by which Excel knows it. A formula gets an apostrophe."""
    text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
    try:
        writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_inert, values) for values in with_header(rows, columns))
    finally:
        text.detach()


def _inert(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _write_json_lines(file: BinaryIO, rows: Iterable[Row], _: Sequence[str] = ()) -> None:
    file.writelines(map(json_line, rows))


def _write_json_array(file: BinaryIO, rows: Iterable[Row], _: Sequence[str] = ()) -> None:
    file.write(b"[")
    for index, row in enumerate(rows):
        file.write((b",\n" if index else b"\n") + json_line(row).rstrip(b"\n"))
    file.write(b"\n]\n")


WRITERS = {
    ".jsonl": Writer(_write_json_lines, is_table=False),
    ".ndjson": Writer(_write_json_lines, is_table=False),
    ".json": Writer(_write_json_array, is_table=False),
    ".csv": Writer(write_csv),
    ".tsv": Writer(functools.partial(write_csv, delimiter="\t")),
    ".xlsx": Writer(write_workbook),
    ".parquet": Writer(write_parquet),
}


def writer_for(path: Path) -> Writer:
    """Raises `ValueError` for a name that says no known format."""
    if path.suffix.lower() not in WRITERS:
        raise ValueError(f"Cannot tell which format to write {path} in; use {', '.join(WRITERS)}.")
    return WRITERS[path.suffix.lower()]
