"""Excel workbooks, through openpyxl. Formulas are never evaluated: their stored results count."""

import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from bigbird_ckpt.data.formats import tables, text_files
from bigbird_ckpt.data.records import Reading, Record, Unreadable

LONGEST_CELL, MOST_ROWS = 32_767, 1_048_576  # Excel's limits

Cells = tuple[Any, ...]  # of openpyxl, each with a `value` and a `data_type`

_CELL_TEXT = re.compile(rb"(?<=>)[^<>]*</t>")
_DECLARATION_WITHIN = 100  # bytes
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def read_workbook(path: Path, reading: Reading) -> Iterator[Record]:
    """Yields the rows of the first visible sheet that has the wanted columns, as text."""
    from openpyxl import load_workbook  # late, as it takes time and memory

    with path.open("rb") as file:
        try:
            sizes = [member.file_size for member in zipfile.ZipFile(file).infolist()]
        except zipfile.BadZipFile as error:
            raise _unreadable(path, error) from error
        text_files.check_growth(path, path.stat().st_size, sum(sizes))
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                content = _with_carriage_returns(file) if reading.counts_characters else file
                book = load_workbook(content, read_only=True, data_only=True)
        except Exception as error:  # its parsers each have their own
            raise _unreadable(path, error) from error
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        problems = []
        for sheet in sheets:
            name = f"{path}, sheet {sheet.title}"
            first_rows = itertools.islice(_rows(sheet, path), tables.HEADER_WITHIN)
            top = [(number, {"": list(map(_text, cells))}) for number, cells in first_rows]
            try:
                start, _, header = tables.find_header(name, reading, top)
                break
            except ValueError as error:
                problems.append(error)
        else:
            raise problems[0] if problems else _unreadable(path, "it has no visible sheet")
        if others := [s.title for s in sheets if s is not sheet and any(_rows(s, path))]:
            reading.warn(f"Reading {name}, and not {', '.join(others)}.")
        for place, cells in reading.without_empty(_body(sheet, path, name, start)):
            row = [_text(cell, reading.counts_characters) for cell in cells]
            row += [""] * (len(header) - len(cells))
            if tables.repeats_header(row, header, place, reading):
                continue
            if LONGEST_CELL in map(len, row):
                reading.warn(f"{place}: a cell is full, so Excel may have cut its text.")
            values = (
                Unreadable.spreadsheet_error(text) if cell and cell.data_type == "e" else text
                for text, cell in itertools.zip_longest(row, cells)
            )
            yield reading.record(list(zip(header, values, strict=False)), place)


def _with_carriage_returns(file: BinaryIO) -> BinaryIO:
    """Returns the workbook with each cell's carriage returns escaped, so that XML keeps them.

    openpyxl writes them as they are. Excel escapes them itself, and its raw CRLF is only the line
    end of its files, which then also follows their XML declaration.
    """
    copy = io.BytesIO()
    with (
        zipfile.ZipFile(file) as source,
        zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            part = source.read(name)
            if name.endswith(".xml") and b"?>\r\n" not in part[:_DECLARATION_WITHIN]:
                part = _CELL_TEXT.sub(lambda text: text[0].replace(b"\r", b"&#13;"), part)
            target.writestr(name, part, compresslevel=1)
    return copy


def _body(sheet: Any, path: Path, name: str, start: int) -> Iterator[tuple[str, Cells | None]]:
    """Yields each row under the header after its place, and None for the first of empty ones."""
    last = start
    for number, cells in _rows(sheet, path):
        if number > last + 1:
            yield f"{name}, row {last + 1}", None
        if number > start:
            last = number
            yield f"{name}, row {number}", cells


def _unreadable(path: Path, cause: object) -> ValueError:
    return ValueError(
        f"{path} is damaged, has a password or is no .xlsx workbook ({cause}); save it again."
    )


def _rows(sheet: Any, path: Path) -> Iterator[tuple[int, Cells]]:
    sheet.reset_dimensions()  # some programs state a wrong size
    try:
        for number, cells in enumerate(sheet.iter_rows(), 1):
            if any(_text(cell).strip() for cell in cells):
                yield number, cells
    except Exception as error:
        raise _unreadable(path, error) from error


def _text(cell: Any, keeps_crlf: bool = False) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    text = "" if value is None else str(value)
    text = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
    return text if keeps_crlf else text.replace("\r\n", "\n")


def write_workbook(
    file: BinaryIO, rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()
) -> None:
    """Writes one sheet. Text is stored as text, whatever it looks like."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Results")

    def cell(value: object) -> object:
        if not isinstance(value, str) and not (isinstance(value, int) and abs(value) >= 10**15):
            return value
        text = _UNWRITABLE.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))
        if len(text) > LONGEST_CELL:
            raise ValueError(f"A cell cannot hold {len(text):,} characters; write .jsonl or .csv.")
        text_cell = WriteOnlyCell(sheet, text)
        text_cell.data_type = "s"
        return text_cell

    try:
        for number, values in enumerate(tables.with_header(rows, columns), 1):
            if number > MOST_ROWS:
                raise ValueError(f"A sheet has only {MOST_ROWS:,} rows; write .csv or .parquet.")
            sheet.append(list(map(cell, values)))
    finally:
        book.save(file)  # which also removes the sheet's temporary file
