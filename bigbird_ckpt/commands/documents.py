"""What `predict` and `embed` share: their files, their model, and the documents' ids."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from bigbird_ckpt.config.commands import DocumentSettings
from bigbird_ckpt.config.run import DataSettings
from bigbird_ckpt.data.formats.folders import read_folder
from bigbird_ckpt.data.formats.readers import read_file
from bigbird_ckpt.data.records import Reading, Record
from bigbird_ckpt.files.paths import local_path
from bigbird_ckpt.pretrained.archive import Archive, DamagedArchive, archive_of_run, list_archives
from bigbird_ckpt.training.task import Results

_log = logging.getLogger(__name__)
_MODEL_FILE = re.compile(
    r"(.*config|tokenizer|vocab|.*tokens(_map)?|modules|bigbird_ckpt|.*\.index"
    r"|config_sentence_transformers|(eval|validation)_results)\.json"
)


@dataclasses.dataclass
class Documents:
    """The records of a file or a folder. Reading them notes the types of their ids."""

    path: Path
    reading: Reading
    id_column: str | None
    _id_types: set[type] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        self.reading.answers_each_row = True

    def __iter__(self) -> Iterator[Record]:
        if self.path.is_dir():
            records = read_folder(self.path, self.reading, self.id_column or "id")
        else:
            records = read_file(self.path, self.reading)
        for number, record in enumerate(records, 1):
            key = self.key(record).get(self.id_column or "id", number)
            self._id_types.add(str if isinstance(key, int) and abs(key) >= 2**63 else type(key))
            yield record

    def __str__(self) -> str:
        return str(self.path)

    def key(self, record: Record) -> Results:
        """Returns the record's id under its name, or nothing if it has none."""
        name = self.id_column or "id"
        with_id = dataclasses.replace(record, columns={"id": [name]})
        return {name: with_id.key("id")} if self.id_column or with_id.has("id") else {}

    def table_key(self, record: Record, number: int) -> Results:
        """In a table all ids have one type, and a record without one gets its number."""
        name = self.id_column or "id"
        key = self.key(record).get(name, number)
        return {
            name: key if self._id_types in ({int}, {float}) else "" if key is None else str(key)
        }


def checked_files(options: DocumentSettings, data: DataSettings) -> tuple[Path, Path | None]:
    """Returns `input_file`, which exists, and `output_file`, which may be written."""
    if not options.input_file:
        raise ValueError("--input_file is missing; give a path.")
    source = local_path(options.input_file, "input_file")
    if not (source.is_file() or source.is_dir()):
        raise ValueError(f"input_file {str(source)!r} is not a file or a folder.")
    target = local_path(options.output_file, "output_file") if options.output_file else None
    if target and target.exists() and (not target.is_file() or target.samefile(source)):
        raise ValueError(f"output_file {str(target)!r} is an input or no plain file; use another.")
    if target and target.exists():
        _check_replaceable(target, options, data)
    return source, target


def _check_replaceable(target: Path, options: DocumentSettings, data: DataSettings) -> None:
    """Refuses to write results over documents, such as the training data, or over the model.

    Documents are known by their content, because a run's files may have moved since it trained.
    """
    origin = Path(options.run_dir or options.init_checkpoint or ".").expanduser()
    names = [data.text_column, "text", "document", "context", "tokens", "question"]
    checkpoints = [origin] if origin.is_file() else list_archives(origin / "checkpoints")
    for path in checkpoints[-1:]:
        with contextlib.suppress(DamagedArchive):
            names.append(DataSettings.from_params(Archive(path).params).text_column)
    # The second reading finds the questions that SQuAD's layout nests in articles.
    readings = Reading({"text": list(filter(None, names))}), Reading({"question": ["question"]})
    for reading in readings:
        first = None
        with contextlib.suppress(ValueError):
            reading.encoding = data.encoding
            first = next(read_file(target, reading), None)
        if first and first.has(*reading.columns) and not first.has("format_version"):
            raise ValueError(
                f"output_file {str(target)!r} holds documents, not earlier results, and they "
                "would be lost; use another name."
            )
    if origin.resolve() in target.resolve().parents and _MODEL_FILE.fullmatch(target.name):
        raise ValueError(f"output_file {str(target)!r} belongs to the model; use another name.")


def report_written(what: str, *paths: Path) -> None:
    """Tells the user where the results are."""
    _log.info("Wrote the %s to %s.", what, " and ".join(map(str, paths)))


def model_origin(options: DocumentSettings) -> str:
    """Returns what `run_dir` or `init_checkpoint` names."""
    if bool(options.run_dir) == bool(options.init_checkpoint):
        raise ValueError("Give either --run_dir or --init_checkpoint, to say which model answers.")
    if not options.run_dir:
        return str(options.init_checkpoint)
    path = local_path(options.run_dir, "run_dir").absolute()
    if path.is_file():
        return str(path)
    if (best := archive_of_run(path)) is None:
        raise ValueError(
            f"There is no checkpoint in {options.run_dir}; give the --output_dir of a run."
        )
    return str(best.path)
