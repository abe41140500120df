"""Finds where the examples of a split are, and streams them."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bigbird_ckpt.data.formats import readers, tfds_source
from bigbird_ckpt.data.formats.folders import is_document, read_document, visible_paths
from bigbird_ckpt.data.records import Columns, Reading, Record
from bigbird_ckpt.files.paths import PathLike, local_path

_SPLITS = ("train", "test", "validation")


class NoSplit(ValueError):
    """The data has no split of the wanted name."""


def is_one_file(data_dir: PathLike) -> bool:
    """Tells whether the data is a single file, which has no splits."""
    is_tfds = str(data_dir).startswith(tfds_source.PREFIX)
    return not is_tfds and local_path(data_dir, "data_dir").is_file()


class Split:
    """The records of `<data_dir>/<name>.*` or of the folder `<name>`, in the order of their names.

    If `data_dir` is a file, they are all of its records. It can be iterated many times, and holds
    one record in memory at a time. With `plain_text`, `.txt` files with a document on each line
    count too.
    """

    def __init__(
        self,
        data_dir: PathLike,
        name: str,
        columns: Columns,
        plain_text: bool = False,
        encoding: str | None = None,
        counts_characters: bool = False,
    ) -> None:
        self._reading, self._plain_text = Reading(columns, encoding, counts_characters), plain_text
        self._parts: dict[str, Callable[[], Iterator[Record]]] = {}
        if str(data_dir).startswith(tfds_source.PREFIX):
            if name == "validation" and not tfds_source.has_split(str(data_dir), name):
                raise NoSplit(f"{data_dir} has no split {name!r}.")
            read = functools.partial(tfds_source.read_tfds, str(data_dir), name, self._reading)
            self._parts[f"{data_dir} ({name})"] = read
            return
        folder = local_path(data_dir, "data_dir")
        if folder.is_file():
            self._parts[str(folder)] = functools.partial(readers.read_file, folder, self._reading)
            return
        if not folder.is_dir():
            raise ValueError(
                f"data_dir {str(data_dir)!r} is not a folder or a file; give one file, or the "
                f"folder with {name}.jsonl or {name}.csv in it."
            )
        entries = visible_paths(folder)
        named = [p for p in entries if re.match(rf"{name}($|\.|[-_]\d)", p.name, re.IGNORECASE)]
        inner = [path for path in named if path.is_dir()]
        has_splits = any(path.name.lower().startswith(_SPLITS) for path in entries)
        if name == "train" and not has_splits and self._label_folders(entries):
            inner = [folder]
        if inner and any(map(self._reader, named)):
            raise ValueError(
                f"{folder} has both the folder {name} and files of that name; keep one."
            )
        for path in inner:
            content = visible_paths(path)
            if labels := self._label_folders(content):
                self._parts[str(path)] = functools.partial(self._read_labelled, labels)
                self._skip(
                    [entry for entry in content if entry not in labels], "in no label's folder"
                )
            else:
                self._add_files(content)
        self._add_files([path for path in named if path not in inner])
        similar = [p for p in entries if p.name.lower().startswith(name) and p not in named]
        if not self._parts:
            unread = ", ".join(path.name for path in named + similar)
            raise (ValueError if unread else NoSplit)(
                f"{folder} has no {f'{name}.txt, ' * plain_text}{name}.jsonl, .json, .csv, .tsv, "
                f".parquet, .xlsx or .tfrecord, and no folder {name} with examples; "
                + (f"convert or rename {unread}." if unread else "add one.")
            )
        self._skip(similar, f"further parts need names such as {name}.2.csv")

    def _reader(self, path: Path) -> readers.Reader | None:
        reader = readers.reader_for(path) if path.is_file() else None
        return reader if self._plain_text or reader is not readers.read_plain_text else None

    def _label_folders(self, entries: Sequence[Path]) -> list[Path]:
        """Only a class can be a folder's name."""
        is_refused = self._reading.columns.keys() & {"summary", "question", "tags"}
        return [] if is_refused else [path for path in entries if path.is_dir()]

    def _add_files(self, paths: Sequence[Path]) -> None:
        reader_of = {path: reader for path in paths if (reader := self._reader(path))}
        listed = ", ".join(map(str, reader_of))
        if len(set(reader_of.values())) > 1:
            raise ValueError(f"{listed} are in different formats; keep the files of one.")
        if len({re.sub(r"(\.[a-z]+)?(\.gz)?$", "", p.name.lower()) for p in reader_of}) < len(
            reader_of
        ):
            raise ValueError(f"{listed} seem to hold the same examples; keep one.")
        for path, reader in reader_of.items():
            self._parts[str(path)] = functools.partial(reader, path, self._reading)
        if reader_of:
            self._skip([path for path in paths if path not in reader_of], "in no known format")

    def _skip(self, paths: Sequence[Path], cause: str) -> None:
        if paths:
            more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
            names = ", ".join(path.name for path in paths[:3])
            self._reading.warn(f"Not reading {names}{more} in {paths[0].parent}: {cause}.")

    def _read_labelled(self, folders: Sequence[Path]) -> Iterator[Record]:
        for folder in folders:
            others, count = [], 0
            for path in visible_paths(folder):
                if is_document(path):
                    text, count = read_document(path, self._reading), count + 1
                    yield self._reading.positional([text, folder.name], str(path))
                else:
                    others.append(path)
            self._skip(others, "no text file")
            if not count:
                self._reading.warn(f"{folder} has no text file, so it is no label.")

    def __str__(self) -> str:
        return ", ".join(self._parts)

    def __iter__(self) -> Iterator[Record]:
        empty = True
        for read in self._parts.values():
            for record in read():
                empty = False
                yield record
        if empty:
            raise ValueError(f"There are no examples in {self}; add some.")
