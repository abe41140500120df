"""Reads a file, gzipped or not, in whichever encoding and line ending it was saved."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import chardet

from bigbird_ckpt.data.records import Reading

MAX_RECORD_LENGTH = 2**26  # Characters, or bytes in a TFRecord.
# Text shrinks about 4 times under gzip. Beyond this many bytes, it may not have shrunk 200 times.
ALWAYS_DECOMPRESSED, MAX_RATIO = 2**28, 200

_PIECE, _SAMPLE = 2**20, 2**20  # Characters read at a time, and bytes that chardet sees.
# Under "surrogateescape", a byte that does not decode becomes one of these.
_UNDECODED = re.compile("[\udc80-\udcff]")
_OTHER_FORMATS = "A workbook needs the extension .xlsx and a Parquet file .parquet."
# One encoding for each script. A few accents cannot tell the Latin ones apart.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "big5", "cp949"),
    "iso8859-1",  # chardet reports it as cp1252, and without it takes short Western text for Greek
)


class _Decompressed(io.RawIOBase):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path, self._content = file, path, gzip.GzipFile(fileobj=file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._content.readinto(buffer)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{self._path} is damaged ({error}); compress it again.") from error
        check_growth(self._path, self._file.tell(), self._content.tell())
        return count


def check_growth(path: Path, compressed: int, decompressed: int) -> None:
    """Refuses a file that would fill the memory or the disk from a few bytes."""
    if decompressed > max(ALWAYS_DECOMPRESSED, MAX_RATIO * compressed):
        raise ValueError(
            f"{path} grows over {MAX_RATIO} times when decompressed, which no real text does; if "
            "it is sound, save it as plain JSON Lines or CSV."
        )


def is_gzipped(path: Path) -> bool:
    """Goes by the content, since browsers decompress files and leave their names."""
    with path.open("rb") as file:
        return file.read(3) == b"\x1f\x8b\x08"


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file for reading, decompressed."""
    with path.open("rb") as file:
        yield io.BufferedReader(_Decompressed(file, path), 2**16) if is_gzipped(path) else file


def too_long(place: str) -> ValueError:
    return ValueError(
        f"{place}: the record is longer than {MAX_RECORD_LENGTH:,} characters; check that it ends "
        "where it should, or split it."
    )


def read_pieces(
    path: Path, reading: Reading, keeps_crlf: bool = False
) -> Iterator[tuple[int, str]]:
    """Yields the text in order, with the number of each piece's line. A long line comes in several.

    Every line end becomes a newline, but for CRLF if it `keeps_crlf`. Byte-order marks that start
    a line are removed.
    """
    encoding = _encoding_of(path, reading)
    number, starts_line = 1, True
    options = encoding, "surrogateescape", "" if keeps_crlf else None
    with open_bytes(path) as file, io.TextIOWrapper(file, *options) as text:
        try:
            while piece := text.readline(_PIECE):
                piece = piece[:-1] + "\n" if piece.endswith("\r") else piece
                if "\0" in piece:
                    raise _not_text(f"{path}, line {number}")
                if not piece.isascii() and _UNDECODED.search(piece):
                    raise ValueError(
                        f"{path}, line {number}: not valid {encoding} text; repair that line, or "
                        f"give --encoding. {_OTHER_FORMATS}"
                    )
                yield number, piece.lstrip("\ufeff") if starts_line else piece
                number += (starts_line := piece.endswith("\n"))
        except UnicodeError as error:
            raise ValueError(
                f"{path}, from line {number}: not valid {encoding}; repair it, or give --encoding."
            ) from error


def read_lines(path: Path, reading: Reading, keeps_crlf: bool = False) -> Iterator[tuple[int, str]]:
    """Yields each whole line with its number, from 1."""
    line, number = "", 0
    for number, piece in read_pieces(path, reading, keeps_crlf):
        line += piece
        if len(line) > MAX_RECORD_LENGTH:
            raise too_long(f"{path}, line {number}")
        if line.endswith("\n"):
            yield number, line
            line = ""
    if line := line.removesuffix("\x1a"):  # with which DOS programs end a file
        yield number, line


def _encoding_of(path: Path, reading: Reading) -> str:
    """Returns the encoding that the user named, or else the one that chardet finds."""
    if reading.encoding:
        try:
            "".encode(reading.encoding)
            return codecs.lookup(reading.encoding).name
        except LookupError as error:
            raise ValueError(
                f"--encoding is {reading.encoding!r}, which Python does not know; use a name such "
                "as utf-8, cp1251, shift_jis or gbk."
            ) from error
    if path not in reading.detected:
        with open_bytes(path) as file:
            start = file.read(_SAMPLE + 1)  # the extra byte tells chardet that the text goes on
        name = chardet.detect(
            start, max_bytes=_SAMPLE, include_encodings=_ENCODINGS, prefer_superset=True
        )["encoding"]
        # Plain ASCII suits any encoding, and chardet names none for text that starts like a PDF.
        name = "utf-8" if not name or (start.isascii() and b"\0" not in start) else name
        reading.detected[path] = codecs.lookup(name).name
        if not reading.detected[path].startswith("utf-8"):
            reading.warn(f"{path} is not UTF-8; reading it as {name}. If not, give --encoding.")
    return reading.detected[path]


def _not_text(place: str) -> ValueError:
    return ValueError(
        f"{place}: this is not text, or it has a NUL character; give --encoding, or save it as "
        f"UTF-8. {_OTHER_FORMATS}"
    )
