"""Streams the rows of a CSV or TSV file, as spreadsheets and programs save them."""

import csv
import itertools
import reprlib
from collections.abc import Iterator
from pathlib import Path

from bigbird_ckpt.data import text_files
from bigbird_ckpt.data.records import Reading, Record, folded, remedy

HEADER_WITHIN = 50  # Lines.

_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 100_000  # Characters.


def read_table(path: Path, reading: Reading) -> Iterator[Record]:
    """Yields each row under the header, which is the first line that has the wanted columns."""
    start, delimiter, header = _find_header(path, reading)
    quoting: int = csv.QUOTE_MINIMAL
    # Programs that write TSV often use no quoting, and leave a text's own quotes as they are.
    layout = (path, reading, start, delimiter, header)
    is_unquoted = delimiter == "\t" and not _is_sound(_rows(*layout, csv.QUOTE_MINIMAL))
    if is_unquoted and _is_sound(_rows(*layout, csv.QUOTE_NONE)):
        reading.warn(f"The quotes in {path} do not enclose fields; reading them as text.")
        quoting = csv.QUOTE_NONE
    for place, row in _rows(*layout, quoting):
        yield reading.record(list(zip(header, row, strict=False)), place)


def _is_sound(rows: Iterator[tuple[str, list[str]]]) -> bool:
    try:
        return all(rows)
    except ValueError:
        return False


def _find_header(path: Path, reading: Reading) -> tuple[int, str, list[str]]:
    """Returns the header's line number, delimiter and names."""
    delimiters = (
        sorted(_DELIMITERS, key=lambda d: d != "\t") if ".tsv" in path.name else _DELIMITERS
    )
    nearest: tuple[tuple[int, int], int, list[str], str] | None = None
    titles = 0
    for number, line in itertools.islice(text_files.read_lines(path, reading), HEADER_WITHIN):
        if not line.strip(_DELIMITERS + ' \n"'):
            continue
        for delimiter in delimiters:
            names = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter))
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
        titles += 1
    if nearest is None:
        raise ValueError(f"There are no examples in {path}; add a header and some rows.")
    _, number, names, lacking = nearest
    raise ValueError(
        f"{path}, line {number}: there is no column {reading.columns[lacking][0]!r} in "
        f"{reprlib.repr(names)}; {remedy(lacking)}."
    )


def _rows(
    path: Path, reading: Reading, start: int, delimiter: str, header: list[str], quoting: int
) -> Iterator[tuple[str, list[str]]]:
    size, place = 0, ""

    def lines() -> Iterator[str]:
        nonlocal size
        for number, line in text_files.read_lines(path, reading):
            size += len(line) * (number > start)
            if size > text_files.MAX_RECORD_LENGTH:
                raise text_files.too_long(place)
            if number > start:
                yield line

    # The module has one limit for the whole process. Ours is checked above.
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_RECORD_LENGTH))
    reader = csv.reader(lines(), delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
    width = max(index + 1 for index, name in enumerate(header) if name)
    while True:
        size, place = 0, f"{path}, line {start + reader.line_num + 1}"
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
            continue
        if len(row) < width or any(map(str.strip, row[len(header) :])):
            raise ValueError(
                f"{place}: the row has {len(row)} fields, but the header {width}; put quotes "
                f"around a text that holds {delimiter!r} or a line break."
            )
        pairs = zip(row, header, strict=False)
        if width > 1 and all(len(a) < 200 and folded(a) == folded(b) for a, b in pairs):
            reading.warn(f"{place}: not reading this repetition of the header.")
            continue
        yield place, row
