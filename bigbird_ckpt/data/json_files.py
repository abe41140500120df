"""Streams the objects of a JSON Lines file or of a JSON array."""

import json
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bigbird_ckpt.data import text_files
from bigbird_ckpt.data.records import Reading, Record

MAX_DEPTH = 100

# Pairs rather than a dict, which would silently drop a repeated key.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, strict=False)
_CONTENT = re.compile(r"[^\s\x1a]")
_LONGEST_TOKEN = 16  # An error this near the end of what was read may be only that end.


class _Text:
    """The unread text of a file, of which little more than one record is in memory."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self._path, self._pieces = path, text_files.read_pieces(path, reading)
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long record is parsed only a few times."""
        pieces, size = [self._text[self._at :]], 0
        for _, piece in self._pieces:
            pieces.append(piece)
            size += len(piece)
            if size > len(pieces[0]):
                break
        self._text, self._at = "".join(pieces), 0
        return size > 0

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._at, place)
        self._at = place

    def peek(self) -> str:
        """Skips white space, and returns the next character or, at the end, none."""
        while not (match := _CONTENT.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(match.start())
        return match[0]

    def take(self, character: str) -> bool:
        """Skips `character` if it comes next."""
        found = self.peek() == character
        self._at += found
        return found

    def error(self, expected: str) -> ValueError:
        found = self._text[self._at : self._at + 40].partition("\n")[0]
        shown = reprlib.repr(found) if found else "the end of the file"
        return ValueError(f"{self.place}: expected {expected}, but found {shown}.")

    def fields(self) -> tuple[tuple[tuple[str, Any], ...], str]:
        """Reads one object, and returns its fields and its place."""
        if self.peek() != "{":
            raise self.error("a JSON object")
        while True:
            try:
                fields, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                is_cut = "Unterminated" in error.msg or len(self._text) - error.pos < _LONGEST_TOKEN
                if is_cut and len(self._text) - self._at > text_files.MAX_RECORD_LENGTH:
                    raise text_files.too_long(self.place) from error
                line = self._line + self._text.count("\n", self._at, error.pos)
                if not (is_cut and self._read_more()):
                    raise ValueError(
                        f"{self.place}: the object that starts here is not JSON "
                        f"({error.msg.removesuffix(' at')}, at line {line}); repair it."
                    ) from error
            except ValueError as error:
                raise ValueError(f"{self.place}: a number is too long.") from error
            except RecursionError as error:
                raise self._too_deep() from error
        if end - self._at > text_files.MAX_RECORD_LENGTH:
            raise text_files.too_long(self.place)
        if _depth(fields) > MAX_DEPTH:
            raise self._too_deep()
        place = self.place
        self._move_to(end)
        return fields, place

    def _too_deep(self) -> ValueError:
        return ValueError(f"{self.place}: nested more than {MAX_DEPTH} levels deep; flatten it.")


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [x for x in level if isinstance(x, tuple | list)]:
        depth += 1
        level = [x[1] if isinstance(outer, tuple) else x for outer in level for x in outer]
    return depth


def read_json(path: Path, reading: Reading) -> Iterator[Record]:
    """Yields the objects of an array, or those that follow each other, as on lines."""
    text, count = _Text(path, reading), 0
    if not text.take("["):
        while text.peek():
            yield reading.record(*text.fields())
        return
    while not text.take("]"):
        if count and not text.take(","):
            raise text.error("a comma or the ] that ends the array")
        if text.peek() != "]":
            fields, place = text.fields()
            count += 1
            yield reading.record(fields, f"{place}, item {count}")
    if text.peek():
        raise text.error("nothing after the array")
