"""Folders in which each text file is one document."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from bigbird_ckpt.data.formats import text_files
from bigbird_ckpt.data.records import Reading, Record

_DOCUMENT = re.compile(r"[^.]*|.*\.(txt|text|md|\d+)(\.gz)?", re.IGNORECASE)


def visible_paths(folder: Path) -> list[Path]:
    """Lists a folder without what systems and editors hide in it."""
    hidden = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")
    return sorted(path for path in folder.iterdir() if not path.name.startswith(hidden))


def is_document(path: Path) -> bool:
    """Tells whether a path is a file whose name is that of plain text."""
    return path.is_file() and bool(_DOCUMENT.fullmatch(path.name))


def read_document(path: Path, reading: Reading) -> str:
    """Returns a whole file, without its last line end. Where offsets count, CRLF stays."""
    text = ""
    for _, line in text_files.read_lines(path, reading, reading.counts_characters):
        text += line
        if len(text) > text_files.MAX_RECORD_LENGTH:
            raise text_files.too_long(str(path))
    return text.removesuffix("\n").removesuffix("\r")


def read_folder(folder: Path, reading: Reading, id_name: str) -> Iterator[Record]:
    """Yields each text file in a folder and its subfolders, with its path from there as its id.

    Raises:
        ValueError: If there is none, or if the reading needs more than one text for a record.
    """
    if len(reading.columns) > 1:
        raise ValueError(
            f"The model reads {' and '.join(reading.columns)}, but each file in {folder} is one "
            "text; give a .jsonl or .csv file with both."
        )
    paths = {path: is_document(path) for path in _below(folder)}
    if not any(paths.values()):
        raise ValueError(
            f"There are no .txt or .md files in {folder}; add some, or give one file of documents."
        )
    if others := [str(path.relative_to(folder)) for path, is_text in paths.items() if not is_text]:
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        reading.warn(f"Not reading {', '.join(others[:3])}{more} in {folder}: no text file.")
    for path in filter(paths.get, paths):
        if not (text := read_document(path, reading)).strip():
            raise ValueError(f"{path} is empty; fill it in or remove it.")
        name = os.fsencode(path.relative_to(folder).as_posix())  # which may be no valid Unicode
        fields = reading.positional([text], str(path)).fields
        yield reading.record([*fields, (id_name, name)], str(path))


def _below(folder: Path) -> Iterator[Path]:
    """A link to a folder is not followed, because it could lead in a circle."""
    for path in visible_paths(folder):
        yield from _below(path) if path.is_dir() and not path.is_symlink() else [path]
