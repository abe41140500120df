"""Streams the rows of a CSV or TSV file, as spreadsheets and programs save them."""

import csv
import itertools
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bigbird_ckpt.data.formats import text_files
from bigbird_ckpt.data.records import Reading, Record, folded, remedy

HEADER_WITHIN = 50  # Lines.

_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 100_000  # Characters.
_MOST_SHAPES, _LONGEST_VALUE = 100, 200  # Of a column's short values, such as labels and ids.


def read_table(path: Path, reading: Reading) -> Iterator[Record]:
    """Yields each row under the header, which is the first line that has the wanted columns."""
    is_tsv = ".tsv" in path.name.lower()
    delimiters = sorted(_DELIMITERS, key=lambda delimiter: is_tsv and delimiter != "\t")
    candidates = (
        (number, {d: next(csv.reader([line[:_LONGEST_HEADER]], delimiter=d)) for d in delimiters})
        for number, line in itertools.islice(text_files.read_lines(path, reading), HEADER_WITHIN)
        if line.strip(_DELIMITERS + ' \n"')
    )
    start, delimiter, header = find_header(str(path), reading, candidates)
    quoting: int = csv.QUOTE_MINIMAL
    if len(header) == 1 and delimiter == ",":  # one name shows no delimiter, so the rows must
        fitting = (x for x in ",;" if _is_sound(_rows(path, reading, start, x, header, quoting)))
        delimiter = next(fitting, delimiter)
    # Programs that write TSV often use no quoting, and leave a text's own quotes as they are.
    layout = (path, reading, start, delimiter, header)
    is_unquoted = delimiter == "\t" and not _is_sound(_rows(*layout, csv.QUOTE_MINIMAL, False))
    if is_unquoted and _is_sound(_rows(*layout, csv.QUOTE_NONE)):
        reading.warn(f"The quotes in {path} do not enclose fields; reading them as text.")
        quoting = csv.QUOTE_NONE
    for place, row in reading.without_empty(_rows(*layout, quoting)):
        yield reading.record(list(zip(header, row, strict=False)), place)


def _is_sound(rows: Iterator[tuple[str, list[str] | None]]) -> bool:
    try:
        return all(rows)
    except ValueError:
        return False


def find_header(
    path: str, reading: Reading, candidates: Iterable[tuple[int, dict[str, list[str]]]]
) -> tuple[int, str, list[str]]:
    """Returns the header's line number, delimiter and names.

    `candidates` has the number of each line that is not blank, and its cells under each delimiter.
    """
    nearest: tuple[tuple[int, int], int, list[str], str] | None = None
    for titles, (number, readings) in enumerate(candidates):
        for delimiter, names in readings.items():
            names = [name.strip().strip('"') for name in names]
            have = set(map(folded, names))
            lacks = [n for n, ways in reading.columns.items() if not have & set(map(folded, ways))]
            # One name alone may as well be a value, under a header that lacks it.
            is_row = len(reading.columns) == 1 and nearest and len(nearest[2]) == len(names) > 1
            if not lacks and not (titles and is_row):
                if titles:
                    reading.warn(f"{path}: the header is line {number}; not reading what is above.")
                return number, delimiter, names
            closeness = len(lacks), -len(names) * (not titles)
            if lacks and (nearest is None or closeness < nearest[0]):
                nearest = closeness, number, names, lacks[0]
    if nearest is None:
        raise ValueError(f"There are no examples in {path}; add a header and some rows.")
    _, number, names, lacking = nearest
    raise ValueError(
        f"{path}, line {number}: there is no column {reading.columns[lacking][0]!r} in "
        f"{reprlib.repr(names)}; {remedy(lacking)}."
    )


def _rows(
    path: Path,
    reading: Reading,
    start: int,
    delimiter: str,
    header: list[str],
    quoting: int,
    checks_merging: bool = True,
) -> Iterator[tuple[str, list[str] | None]]:
    """Yields each row after its place, and None for an empty one."""
    size, place = 0, ""
    raw: list[str] = []  # the lines of the row that is being read
    shapes: list[set[str]] = [set() for _ in header]

    def lines() -> Iterator[str]:
        nonlocal size
        for number, line in text_files.read_lines(path, reading, reading.counts_characters):
            size += len(line) * (number > start)
            if size > text_files.MAX_RECORD_LENGTH:
                raise text_files.too_long(place)
            if number > start:
                raw.append(line)
                yield line

    # The module has one limit for the whole process. Ours is checked above.
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_RECORD_LENGTH))
    reader = csv.reader(lines(), delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
    width = max(index + 1 for index, name in enumerate(header) if name)
    while True:
        size, place = 0, f"{path}, line {start + reader.line_num + 1}"
        raw.clear()
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise ValueError(
                f"{place}: a quoted field does not end properly ({error}); close it, and write a "
                'quote inside it as "".'
            ) from error
        if row is None:
            return
        if not any(map(str.strip, row)):
            if len(row) > 1 or width == 1:  # in a wider table, a blank line is no row
                yield place, None
            continue
        if len(row) < width or any(map(str.strip, row[len(header) :])):
            raise ValueError(
                f"{place}: the row has {len(row)} fields, but the header {width}; put quotes "
                f"around a text that holds {delimiter!r} or a line break."
            )
        if repeats_header(row, header, place, reading):
            continue
        for seen, cell in zip(shapes, row, strict=False):
            if len(seen) < _MOST_SHAPES and len(cell) <= _LONGEST_VALUE:
                seen.add(_shape(cell))
        if len(raw) > 1 and checks_merging:
            _check_not_merged(row[:width], raw, delimiter, shapes, place, reading)
        yield place, row


def repeats_header(row: list[str], header: list[str], place: str, reading: Reading) -> bool:
    """Tells, with a warning, whether a row is the header again, as in files that were joined."""
    pairs = zip(row, header, strict=False)
    is_same = all(len(a) < 200 and folded(a) == folded(b) for a, b in pairs)
    if is_repeat := is_same and sum(map(bool, header)) > 1:
        reading.warn(f"{place}: not reading this repetition of the header.")
    return is_repeat


def _shape(cell: str) -> str:
    """Gives `0` for `17`, and `a-0` for `doc-3`."""
    return re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "0", cell))


def _check_not_merged(
    row: list[str],
    lines: list[str],
    delimiter: str,
    shapes: list[set[str]],
    place: str,
    reading: Reading,
) -> None:
    """A text that opens with a quote and a later one that ends in one make a valid long field.

    The sign of that is that each of its lines is a whole row, with plausible other cells.
    """
    text = next(index for index, cell in enumerate(row) if "\n" in cell)
    others = [i for i, cell in enumerate(row) if i != text and len(cell) <= _LONGEST_VALUE]

    def is_row(line: str) -> bool:
        cells = line.rstrip("\r\n").split(delimiter)
        return len(cells) >= len(row) and all(
            _shape(cells[i if i < text else i - len(row)]) in shapes[i] for i in others
        )

    filled = [line for line in lines if line.strip()]
    rows = sum(map(is_row, filled)) if others else 0
    problem = (
        f"{place}: a quote opens a text here and another closes it {len(lines) - 1} line(s) on, "
        "but those lines look like rows of their own. If they are, put each of the two texts in "
        'quotes and write its own quote as "". If it is one text, JSON Lines can say so.'
    )
    if rows == len(filled):
        raise ValueError(problem)
    if rows > len(filled) // 2 + 1 or (not others and row[text][-1].isdigit()):
        reading.warn(problem)


def with_header(
    rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()
) -> Iterator[list[Any]]:
    """Yields the names of the first row's columns, or else `columns`, then each row's values."""
    index = None
    for index, row in enumerate(rows):
        if not index:
            yield list(row)
        yield list(row.values())
    if index is None and columns:
        yield list(columns)
