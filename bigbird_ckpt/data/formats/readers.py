"""The file formats, by name, and the readers of the simple ones."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from bigbird_ckpt.data.formats import text_files
from bigbird_ckpt.data.formats.conll import read_conll
from bigbird_ckpt.data.formats.json_files import read_json
from bigbird_ckpt.data.formats.label_studio import flattened
from bigbird_ckpt.data.formats.parquet_files import read_parquet
from bigbird_ckpt.data.formats.squad import read_squad
from bigbird_ckpt.data.formats.tables import read_table
from bigbird_ckpt.data.formats.workbooks import read_workbook
from bigbird_ckpt.data.records import Reading, Record

Reader = Callable[[Path, Reading], Iterator[Record]]


def read_json_layouts(path: Path, reading: Reading) -> Iterator[Record]:
    """Yields a JSON file's objects, out of the nesting that SQuAD or Label Studio gives them."""
    if "question" in reading.columns:
        return read_squad(path, reading)
    records = read_json(path, reading)
    return map(flattened, records) if "tags" in reading.columns else records


def read_plain_text(path: Path, reading: Reading) -> Iterator[Record]:
    """Yields each line that is not blank as a document. Tagged text is in CoNLL's columns."""
    if "tags" in reading.columns:
        yield from read_conll(path, reading)
        return
    lines = (
        (f"{path}, line {number}", line.rstrip("\n") if line.strip() else None)
        for number, line in text_files.read_lines(path, reading)
    )
    for place, line in reading.without_empty(lines):
        yield reading.positional([line], place)


def read_tfrecords(path: Path, reading: Reading) -> Iterator[Record]:
    """Yields each `tf.train.Example`. A feature with one value gives that value, not a list."""
    _check_sizes(path)
    number, compression = 1, "GZIP" if text_files.is_gzipped(path) else ""
    try:
        for raw in tf.data.TFRecordDataset(str(path.resolve()), compression).as_numpy_iterator():
            features = tf.train.Example.FromString(raw).features.feature
            fields = [(name, _feature_value(features[name])) for name in sorted(features)]
            yield reading.record(fields, f"{path}, record {number}")
            number += 1
    except (tf.errors.OpError, DecodeError) as error:
        raise ValueError(
            f"{path}, record {number}: damaged or not a tf.train.Example; write the file again."
        ) from error


def _check_sizes(path: Path) -> None:
    """TensorFlow would allocate whatever length a record claims, and overlook a cut-off header."""
    with text_files.open_bytes(path) as file:
        number = 1
        while header := file.read(12):
            size = int.from_bytes(header[:8], "little")
            if size > text_files.MAX_RECORD_LENGTH or len(file.read(size + 4)) < size + 4:
                raise ValueError(
                    f"{path}, record {number}: damaged, or longer than "
                    f"{text_files.MAX_RECORD_LENGTH:,} bytes; write it again, plain or gzipped."
                )
            number += 1


def _feature_value(feature: Any) -> Any:
    list_name = feature.WhichOneof("kind")
    values = list(getattr(feature, list_name).value) if list_name else []
    return values[0] if len(values) == 1 else values


_READERS: dict[str, Reader] = {
    "jsonl|ndjson|json": read_json_layouts,
    "conllu?|iob2?|bio|bmes": read_conll,
    "csv|tsv": read_table,
    "parquet": read_parquet,
    "xlsx": read_workbook,
    "tfrecords?": read_tfrecords,
    "txt": read_plain_text,
}


def reader_for(path: Path) -> Reader | None:
    """Returns the reader that a file's name asks for, which may end in a shard's number and .gz."""
    for endings, reader in _READERS.items():
        if re.search(rf"\.({endings})([-._]?\d+(-of-\d+)?)?(\.gz)?$", path.name, re.IGNORECASE):
            return reader
    return None


def read_file(path: Path, reading: Reading) -> Iterator[Record]:
    """Yields the records of one file."""
    reader = reader_for(path)
    if reader is None:
        raise ValueError(
            f"Cannot tell the format of {path}; name it .jsonl, .json, .csv, .tsv, .parquet, "
            ".xlsx, .tfrecord, .conll or .txt."
        )
    return reader(path, reading)
