"""`bigbird-ckpt predict`: answers for new documents, from a run or a published model."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from bigbird_ckpt.commands.table import PREDICTION_OVERRIDES
from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.settings import Params
from bigbird_ckpt.data.formats.readers import read_file
from bigbird_ckpt.data.formats.writers import Row, writer_for
from bigbird_ckpt.data.records import Reading, Record
from bigbird_ckpt.files.paths import local_path
from bigbird_ckpt.files.writing import write_atomically
from bigbird_ckpt.pretrained.archive import archive_of_run
from bigbird_ckpt.tasks import load_trained
from bigbird_ckpt.training.prediction import Predictor
from bigbird_ckpt.training.task import Results

FORMAT_VERSION = 1


@dataclasses.dataclass
class Documents:
    """The records of one file. Reading them notes which kinds of id they have."""

    path: Path
    reading: Reading
    id_column: str | None
    _id_types: set[type] = dataclasses.field(default_factory=set)

    def __iter__(self) -> Iterator[Record]:
        for number, record in enumerate(read_file(self.path, self.reading), 1):
            key = self.key(record).get(self.id_column or "id", number)
            self._id_types.add(str if isinstance(key, int) and abs(key) >= 2**63 else type(key))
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


def run(params: Params) -> None:
    """Writes an answer for each document of `input_file`, in order.

    Every document is checked before the first is answered, and `output_file` appears only whole.
    """
    flag_table.check_finite(params)
    source, target = checked_files(params)
    writer = target and writer_for(target)
    given = {name: params[name] for name in PREDICTION_OVERRIDES if params.get(name) is not None}
    task, model, vocabulary = load_trained(model_origin(params), given)
    named = {"text": [given["text_column"]]} if "text_column" in given else {}
    reading = Reading({**task.input_columns(), **named}, given.get("encoding"))
    documents = Documents(source, reading, params.get("id_column"))
    answers = Predictor(task, model, vocabulary).answers(documents)

    def rows() -> Iterator[Row]:
        for number, (record, answer) in enumerate(answers, 1):
            key = documents.key(record)
            if writer and writer.is_table:
                key, answer = documents.table_key(record, number), task.table_row(answer)
            if clash := key.keys() & {*answer, "format_version"}:
                raise ValueError(f"The answers have a {clash.pop()!r} too; rename that id column.")
            yield {**key, **answer, "format_version": FORMAT_VERSION}

    if not (target and writer):
        for row in rows():
            print(json.dumps(row))  # ASCII, which every terminal and pipe can take.
        return
    with write_atomically(target) as file:
        writer.write(file, rows())
