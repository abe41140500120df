"""Parquet files, through PyArrow, which is imported late because it takes time and memory."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from bigbird_ckpt.data.formats import text_files
from bigbird_ckpt.data.records import Reading, Record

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
            rows = (
                zip(*(column.to_pylist() for column in x.columns), strict=True) for x in batches
            )
            for number, row in enumerate(itertools.chain.from_iterable(rows), 1):
                place = f"{path}, row {number}"
                length = sum(len(x) for x in row if isinstance(x, str | bytes | list))
                if length > text_files.MAX_RECORD_LENGTH:
                    raise text_files.too_long(place)
                yield reading.record(list(zip(file.schema_arrow.names, row, strict=True)), place)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is damaged or not Parquet ({cause}); write it again.") from error


def write_parquet(file: BinaryIO, rows: Iterable[Mapping[str, Any]]) -> None:
    """Writes rows whose columns each have one type, which the first rows show."""
    import pyarrow
    from pyarrow import parquet

    unread = iter(rows)
    first = pyarrow.Table.from_pylist(list(itertools.islice(unread, _ROWS_WRITTEN)))
    with parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        while more := list(itertools.islice(unread, _ROWS_WRITTEN)):
            writer.write_table(pyarrow.Table.from_pylist(more, first.schema))
