"""Reads a file, gzipped or not, in whichever encoding and line ending it was saved."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from bigbird_ckpt.data.records import Reading

MAX_RECORD_LENGTH = 2**26  # Characters, or bytes in a TFRecord.
# Text shrinks about 4 times under gzip. Beyond this many bytes, it may not have shrunk 200 times.
ALWAYS_DECOMPRESSED, MAX_RATIO = 2**28, 200

_PIECE = 2**20
# Under "surrogateescape", a byte that does not decode becomes one of these.
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED_NON_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")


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
        if self._content.tell() > max(ALWAYS_DECOMPRESSED, MAX_RATIO * self._file.tell()):
            raise ValueError(
                f"{self._path} grows over {MAX_RATIO} times when decompressed, which no real text "
                "does; if it is sound, decompress it yourself."
            )
        return count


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


def read_pieces(path: Path, reading: Reading) -> Iterator[tuple[int, str]]:
    """Yields the text in order, with the number of each piece's line. A long line comes in several.

    Every line end becomes a newline, and byte-order marks that start a line are removed.
    """
    encoding = _detect_encoding(path, reading)
    number, starts_line = 1, True
    with open_bytes(path) as file, io.TextIOWrapper(file, encoding, "surrogateescape") as text:
        try:
            while piece := text.readline(_PIECE):
                if "\0" in piece:
                    raise ValueError(
                        f"{path}, line {number}: there is a NUL character; remove it, or save the "
                        "file as UTF-8 text."
                    )
                if not piece.isascii() and _UNDECODED.search(piece):
                    raise ValueError(
                        f"{path}, line {number}: not valid {encoding} text; save the file as UTF-8."
                    )
                yield number, piece.lstrip("\ufeff") if starts_line else piece
                number += (starts_line := piece.endswith("\n"))
        except UnicodeError as error:
            raise ValueError(
                f"{path}, from line {number}: not valid {encoding}; save the file as UTF-8."
            ) from error


def read_lines(path: Path, reading: Reading) -> Iterator[tuple[int, str]]:
    """Yields each whole line with its number, from 1."""
    line, number = "", 0
    for number, piece in read_pieces(path, reading):
        line += piece
        if len(line) > MAX_RECORD_LENGTH:
            raise too_long(f"{path}, line {number}")
        if line.endswith("\n"):
            yield number, line
            line = ""
    if line := line.removesuffix("\x1a"):  # with which DOS programs end a file
        yield number, line


def _detect_encoding(path: Path, reading: Reading) -> str:
    """Picks UTF-8, -16 or -32, or Windows-1252, whose bytes are valid UTF-8 only by chance."""
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4))
    if encoding != "utf-8":
        return encoding
    with open_bytes(path) as file:
        decoded = undecoded = 0
        chunks = iter(lambda: file.read(_PIECE), b"")
        for text in codecs.iterdecode(chunks, "utf-8", "surrogateescape"):
            if not text.isascii():
                decoded += len(_DECODED_NON_ASCII.findall(text))
                undecoded += len(_UNDECODED.findall(text))
                if decoded > undecoded + 100:
                    break
    if undecoded <= 3 * decoded:
        return "utf-8"
    reading.warn(f"{path} is not UTF-8; reading it as Windows-1252.")
    return "cp1252"
