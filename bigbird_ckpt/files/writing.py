"""Writing a file or folder so that it is either whole or as it was."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once it is complete and on disk.

    The new file has the permissions of the old one, and a link is written through. Each writer
    has a file of its own, so the last to finish wins whole. A killed process leaves that file
    behind, with a name that ends in `.partial`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    target = Path(os.path.realpath(path))
    partial = _beside(target, "partial")
    try:
        with partial.open("xb") as file:
            _copy_permissions(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
        _sync_folder(target.parent)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Does what `write_atomically` does, for a library that takes a path and not a file.

    It yields a path of the same name in a new folder. Once the block has ended, each file in that
    folder takes the place of its namesake.
    """
    target = Path(os.path.realpath(path))
    partial = _beside(target, "partial")
    try:
        partial.mkdir(parents=True)
        yield partial / path.name
        files = [file for file in partial.rglob("*") if file.is_file()]
        for file in files:
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        for file in files:
            old = Path(os.path.realpath(path.parent / file.relative_to(partial)))
            old.parent.mkdir(parents=True, exist_ok=True)
            _copy_permissions(old, file)
            file.replace(old)
        _sync_folder(target.parent)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _beside(path: Path, ending: str) -> Path:
    """Returns a name that no other file has, such as `labels.3fa85f64.csv.partial`."""
    return path.with_name(f"{path.stem[:50]}.{secrets.token_hex(4)}{path.suffix}.{ending}")


def _copy_permissions(old: Path, new: Path) -> None:
    """Copies the group and the mode, if `old` exists and the file system has such things."""
    with contextlib.suppress(OSError, AttributeError):
        os.chown(new, -1, old.stat().st_gid)
    with contextlib.suppress(OSError):
        shutil.copymode(old, new)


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

    Files that only the old folder has are kept, except for the files at the paths `outdated`.
    Permissions stay as they were. If the process is killed before the old folder's files have
    been moved over, they are in a folder beside it whose name ends in `.replaced`.
    """
    partial, old = _beside(folder, "partial"), _beside(folder, "replaced")
    try:
        partial.mkdir(parents=True)
        _copy_permissions(folder, partial)
        yield partial
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for name in outdated:
        if not (old / name).is_dir():
            (old / name).unlink(missing_ok=True)
    _keep_others(old, folder)
    shutil.rmtree(old, ignore_errors=True)


def _keep_others(old: Path, new: Path) -> None:
    """Moves over what the user added to a folder that has been replaced."""
    for path in list(old.iterdir()) if old.is_dir() and not old.is_symlink() else ():
        successor = new / path.name
        if not successor.exists():
            path.rename(successor)
        elif path.is_dir() != successor.is_dir():
            path.rename(_beside(successor, "replaced"))
        else:
            _copy_permissions(path, successor)
            _keep_others(path, successor)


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
