"""Reads a text file line by line, in whichever encoding and line ending it was saved."""

import codecs
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

MAX_LINE_LENGTH = 2**27  # Characters.

_log = logging.getLogger(__name__)
# Under "surrogateescape", a byte that does not decode becomes one of these.
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED_NON_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each line with its number, from 1. Byte-order marks that start a line are removed."""
    encoding = _detect_encoding(path)
    number = 0
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            while line := file.readline(MAX_LINE_LENGTH + 1):
                number += 1
                if len(line) > MAX_LINE_LENGTH:
                    raise ValueError(
                        f"{path}, line {number}: longer than {MAX_LINE_LENGTH:,} characters; "
                        "put one example on each line."
                    )
                if _UNDECODED.search(line):
                    raise ValueError(
                        f"{path}, line {number}: not valid {encoding}; save the file as UTF-8."
                    )
                yield number, line.lstrip("\ufeff")
        except UnicodeError as error:
            raise ValueError(
                f"{path}, after line {number}: not valid {encoding}; save the file as UTF-8."
            ) from error


def _detect_encoding(path: Path) -> str:
    """Picks UTF-8, -16 or -32, or Windows-1252 if no non-ASCII character is valid UTF-8."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
        if encoding != "utf-8":
            return encoding
        file.seek(0)
        undecoded = False
        chunks = iter(lambda: file.read(2**20), b"")
        for text in codecs.iterdecode(chunks, "utf-8", "surrogateescape"):
            if _DECODED_NON_ASCII.search(text):
                return "utf-8"
            undecoded = undecoded or bool(_UNDECODED.search(text))
    if undecoded:
        _log.warning("%s is not UTF-8; reading it as Windows-1252.", path)
    return "cp1252" if undecoded else "utf-8"
