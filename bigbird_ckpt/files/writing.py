"""Writing a file or folder so that it is either whole or as it was."""

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once it is complete and on disk.

    A killed process leaves `<name>.partial` behind, which the next write of `path` replaces.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    """Puts a new name on disk before an older file goes. Not every system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def write_folder(folder: Path, outdated: Collection[str] = ()) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `folder` once it is complete.

    Files that only the old folder has are kept, except for those at the paths `outdated`.
    """
    partial, old = (folder.with_name(f"{folder.name}.{end}") for end in ("partial", "replaced"))
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for name in outdated:
        (old / name).unlink(missing_ok=True)
    _keep_others(old, folder)
    shutil.rmtree(old, ignore_errors=True)


def _keep_others(old: Path, new: Path) -> None:
    """Moves over what the user added to a folder that has been replaced."""
    for path in list(old.iterdir()) if old.is_dir() and not old.is_symlink() else ():
        if (new / path.name).exists():
            _keep_others(path, new / path.name)
        else:
            path.rename(new / path.name)


def check_replaceable(folder: Path, mark: str) -> None:
    """An export replaces an earlier one, known by the file `mark`, and nothing else."""
    empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if folder.is_symlink() or not (empty or (folder / mark).is_file()):
        raise ValueError(f"{folder} is in the way of the export; move it away.")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Writes `content` atomically, with sorted keys and an indent of 4."""
    with write_atomically(path) as file:
        file.write(json.dumps(content, sort_keys=True, indent=4).encode() + b"\n")


def json_line(content: Mapping[str, Any]) -> bytes:
    """Returns one line of UTF-8 JSON. Only what some readers take for a line's end is escaped."""
    text = json.dumps(content, ensure_ascii=False)
    for character in "\x85\u2028\u2029":
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text.encode(errors="backslashreplace") + b"\n"
