"""What `predict` and `embed` share: their files, their model, and the documents' ids."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from bigbird_ckpt.config.settings import Params
from bigbird_ckpt.data.formats.readers import read_file
from bigbird_ckpt.data.records import Reading, Record
from bigbird_ckpt.files.paths import local_path
from bigbird_ckpt.pretrained.archive import archive_of_run
from bigbird_ckpt.training.task import Results


@dataclasses.dataclass
class Documents:
    """The records of one file. Reading them notes their `count`, and their kinds of id."""

    path: Path
    reading: Reading
    id_column: str | None
    count: int = 0
    _id_types: set[type] = dataclasses.field(default_factory=set)

    def __iter__(self) -> Iterator[Record]:
        for number, record in enumerate(read_file(self.path, self.reading), 1):
            key = self.key(record).get(self.id_column or "id", number)
            self._id_types.add(str if isinstance(key, int) and abs(key) >= 2**63 else type(key))
            self.count = max(self.count, number)
            yield record

    def __str__(self) -> str:
        return str(self.path)

    def key(self, record: Record) -> Results:
        """Returns the record's id under its name, or nothing if it has none."""
        name = self.id_column or "id"
        own = dataclasses.replace(record, columns={"id": [name]})
        return {name: own.key("id")} if self.id_column or own.has("id") else {}

    def table_key(self, record: Record, number: int) -> Results:
        """In a table all ids have one type, and a record without one gets its number."""
        name = self.id_column or "id"
        key = self.key(record).get(name, number)
        return {
            name: key if self._id_types in ({int}, {float}) else "" if key is None else str(key)
        }


def checked_files(params: Params) -> tuple[Path, Path | None]:
    """Returns `input_file`, which exists, and `output_file`, which may be written."""
    if not params.get("input_file"):
        raise ValueError("--input_file is missing; give a path.")
    source = local_path(params["input_file"], "input_file")
    if not source.is_file():
        raise ValueError(f"input_file {str(source)!r} is not a file.")
    target = local_path(params["output_file"], "output_file") if params.get("output_file") else None
    if target and target.exists() and (not target.is_file() or target.samefile(source)):
        raise ValueError(f"output_file {str(target)!r} is an input or no plain file; use another.")
    return source, target


def model_origin(params: Params) -> str:
    """Returns what `run_dir` or `init_checkpoint` names."""
    if bool(params.get("run_dir")) == bool(params.get("init_checkpoint")):
        raise ValueError("Give either --run_dir or --init_checkpoint, to say which model answers.")
    if not params.get("run_dir"):
        return params["init_checkpoint"]
    path = local_path(params["run_dir"], "run_dir").absolute()
    if path.is_file():
        return str(path)
    if (best := archive_of_run(path)) is None:
        raise ValueError(
            f"There is no checkpoint in {params['run_dir']}; give the --output_dir of a run."
        )
    return str(best.path)
