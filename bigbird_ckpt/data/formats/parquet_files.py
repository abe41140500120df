"""Parquet files, through PyArrow, which is imported late because it takes time and memory."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from bigbird_ckpt.data.formats import text_files
from bigbird_ckpt.data.records import Reading, Record, Unreadable

_ROWS_READ, _ROWS_WRITTEN = 16, 1024  # at a time


def read_parquet(path: Path, reading: Reading) -> Iterator[Record]:
    """Yields each row, with its values in their own types."""
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as stream:
            file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            size = sum(group.total_byte_size for group in groups)
            text_files.check_growth(path, path.stat().st_size, size)
            batches = file.iter_batches(_ROWS_READ, use_threads=False)
            rows = (zip(*map(_values, batch.columns), strict=True) for batch in batches)
            names, classes = file.schema_arrow.names, _class_names(file.schema_arrow.metadata)
            for number, row in enumerate(itertools.chain.from_iterable(rows), 1):
                place = f"{path}, row {number}"
                length = sum(len(x) for x in row if isinstance(x, str | bytes | list))
                if length > text_files.MAX_RECORD_LENGTH:
                    raise text_files.too_long(place)
                yield Record(list(zip(names, row, strict=True)), place, reading.columns, classes)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is damaged or not Parquet ({cause}); write it again.") from error


def _values(column: Any) -> list[Any]:
    """Python has no value for some of Arrow's, such as a time in nanoseconds."""
    try:
        return column.to_pylist()
    except (ValueError, OverflowError, KeyError, NotImplementedError):
        if len(column) == 1:
            return [Unreadable(f"cannot be read as {column.type}; save that column as text")]
        return [_values(column.slice(row, 1))[0] for row in range(len(column))]


def _class_names(metadata: Mapping[bytes, bytes] | None) -> dict[str, list[str]]:
    """Returns the names that the `datasets` library stored for each column of `ClassLabel`s."""
    try:
        features = json.loads((metadata or {})[b"huggingface"])["info"]["features"].items()
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
    classes = {}
    for column, feature in features:
        if isinstance(feature, list) and feature:  # an older way to describe a list
            feature = feature[0]
        feature = feature.get("feature", feature) if isinstance(feature, dict) else None
        if isinstance(feature, dict) and isinstance(feature.get("names"), list):
            classes[column] = list(map(str, feature["names"]))
    return classes


def write_parquet(
    file: BinaryIO, rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()
) -> None:
    """Writes rows whose columns each have one type, which the first rows show."""
    import pyarrow
    from pyarrow import parquet

    unread = iter(rows)
    first = pyarrow.Table.from_pylist(list(itertools.islice(unread, _ROWS_WRITTEN)))
    if not first.num_rows:
        first = pyarrow.table({name: [] for name in columns})
    with parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        while more := list(itertools.islice(unread, _ROWS_WRITTEN)):
            writer.write_table(pyarrow.Table.from_pylist(more, first.schema))
