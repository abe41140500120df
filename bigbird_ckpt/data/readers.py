"""Finds the files of a split and streams their records."""

import json
import logging
import re
import reprlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from bigbird_ckpt.core.files import PathLike, local_path
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.data.text_files import read_lines

_log = logging.getLogger(__name__)


def read_json_lines(path: Path) -> Iterator[Record]:
    """Yields the JSON object on each line that is not blank."""
    for number, line in read_lines(path):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        if not line.lstrip().startswith("{"):
            found = "a JSON array" if line.lstrip()[0] == "[" else reprlib.repr(line.strip())
            raise ValueError(f"{place}: {found} is not a JSON object; put one on each line.")
        try:
            # Pairs rather than a dict, which would silently drop a repeated key.
            fields = json.loads(line.rstrip(), object_pairs_hook=tuple, strict=False)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{place}, column {error.colno}: not JSON ({error.msg}); "
                "put one whole JSON object on each line."
            ) from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: too deeply nested, or a number is too long.") from error
        yield Record(fields, place)


def read_plain_text(path: Path) -> Iterator[Record]:
    """Yields each line that is not blank as a `text`."""
    for number, line in read_lines(path):
        if line.strip():
            yield Record([("text", line.rstrip("\n"))], f"{path}, line {number}")


def read_tfrecords(path: Path) -> Iterator[Record]:
    """Yields each `tf.train.Example`. A feature with one value gives that value, not a list."""
    number = 1
    try:
        for raw in tf.data.TFRecordDataset(str(path.resolve())).as_numpy_iterator():
            features = tf.train.Example.FromString(raw).features.feature
            fields = [(name, _feature_value(features[name])) for name in sorted(features)]
            yield Record(fields, f"{path}, record {number}")
            number += 1
    except (tf.errors.OpError, DecodeError) as error:
        raise ValueError(
            f"{path}, record {number}: damaged, compressed or not a tf.train.Example; "
            "write the file again, uncompressed."
        ) from error


def _feature_value(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    values = list(getattr(feature, kind).value) if kind else []
    return values[0] if len(values) == 1 else values


Reader = Callable[[Path], Iterator[Record]]
_SHARD = r"([-._]?\d+(-of-\d+)?)?"
# What follows "<split>." in the name of each format's files.
_READERS: dict[str, Reader] = {
    rf"(.*\.)?(jsonl|ndjson|json){_SHARD}": read_json_lines,
    rf"(.*\.)?tfrecords?{_SHARD}": read_tfrecords,
    rf"(.*\.)?txt{_SHARD}": read_plain_text,
}


def read_file(path: Path) -> Iterator[Record]:
    """Yields the records of one file, in the format that its name tells."""
    reader = _reader_for(path.name.partition(".")[2])
    if reader is None:
        raise ValueError(f"Cannot tell the format of {path}; name it .jsonl, .tfrecord or .txt.")
    return reader(path)


class Split:
    """The records of `<data_dir>/<name>.*`, in the order of the files' names.

    It can be iterated many times, and holds one record in memory at a time. With `plain_text`,
    `.txt` files count too.
    """

    def __init__(self, data_dir: PathLike, name: str, plain_text: bool = False) -> None:
        folder = local_path(data_dir, "data_dir")
        if not folder.is_dir():
            raise ValueError(
                f"data_dir {str(data_dir)!r} is not a folder; give the one with {name}.jsonl in it."
            )
        self.name = name
        readers = {
            path: _reader_for(path.name.partition(".")[2])
            for path in sorted(folder.iterdir())
            if path.name.lower().startswith(f"{name}.")
        }
        self._readers = {
            path: reader
            for path, reader in readers.items()
            if reader and (plain_text or reader is not read_plain_text)
        }
        unread = ", ".join(path.name for path in readers if path not in self._readers)
        if not self._readers:
            raise ValueError(
                f"{folder} has no {f'{name}.txt, ' * plain_text}{name}.jsonl or {name}.tfrecord*; "
                + (f"convert {unread} to JSON Lines." if unread else "add one.")
            )
        if len(set(self._readers.values())) > 1:
            raise ValueError(f"{self} are in different formats; keep the files of one.")
        if unread:
            _log.warning("Not reading %s in %s: neither JSON Lines nor TFRecords.", unread, folder)

    def __str__(self) -> str:
        return ", ".join(map(str, self._readers))

    def __iter__(self) -> Iterator[Record]:
        empty = True
        for path, reader in self._readers.items():
            for record in reader(path):
                empty = False
                yield record
        if empty:
            raise ValueError(f"There are no examples in {self}; add some.")


def _reader_for(suffix: str) -> Reader | None:
    for pattern, reader in _READERS.items():
        if re.fullmatch(pattern, suffix, re.IGNORECASE):
            return reader
    return None
