"""`bigbird-ckpt embed`: one vector for each document, or for each of its passages."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bigbird_ckpt.commands.documents import Documents, checked_files, model_origin, report_written
from bigbird_ckpt.commands.table import EMBEDDING_OVERRIDES
from bigbird_ckpt.config.commands import EmbedSettings
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.run import DataSettings
from bigbird_ckpt.data.formats.writers import Row, writer_for
from bigbird_ckpt.data.records import Reading
from bigbird_ckpt.files.writing import json_line, write_atomically
from bigbird_ckpt.tasks.embedding.task import EmbeddingTask, PassageTask, open_embedder
from bigbird_ckpt.tasks.loading import for_inference, pretrained_params, within_trained_length
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import allocator
from bigbird_ckpt.training.prediction import Predictor
from bigbird_ckpt.training.setting_effects import check_effects
from bigbird_ckpt.training.stepping.devices import report_devices

FORMAT_VERSION = 1

_ENDINGS = (".npy", ".parquet", ".jsonl", ".ndjson", ".json")


def run(params: Params) -> None:
    """Writes a vector for each document or passage, in order, with the document's id or number."""
    options, data = EmbedSettings.from_params(params), DataSettings.from_params(params)
    source, target = checked_files(options, data)
    ending = target.suffix.lower() if target else ".jsonl"
    if ending not in _ENDINGS:
        raise ValueError(f"Cannot write vectors to {target}; use {', '.join(_ENDINGS)}.")
    if target and ending == ".npy" and _ids_file(target).resolve() == source.resolve():
        raise ValueError(f"The ids would replace {source}; use another output_file.")
    if options.id_column in ("vector", "format_version", *("start", "end") * options.passages):
        raise ValueError(f"The rows have a {options.id_column!r} too; rename that id column.")
    given = {name: params[name] for name in EMBEDDING_OVERRIDES if params.get(name) is not None}
    weights, modules = open_embedder(model_origin(options), options.prompt, options.prompt_name)
    given = within_trained_length(weights, given)
    task_class = PassageTask if options.passages else EmbeddingTask
    flags = pretrained_params(weights, task_class.name, given)
    check_effects(task_class.name, flags, given)
    embedder = task_class(for_inference(flags), modules)
    with allocator.unpooled():
        embedder.load(model := embedder.build_model(), weights)
    names = embedder.usual_columns if data.text_column is None else [data.text_column]
    reading = Reading({"text": names}, data.encoding, embedder.counts_characters)
    documents = Documents(source, reading, options.id_column)
    report_devices()
    answers = Predictor(embedder, model, Vocabulary(weights.vocabulary or b"")).answers(documents)

    def rows() -> Iterator[Row]:
        for number, (record, answer) in enumerate(answers, 1):
            key = documents.table_key(record, number)
            for part in answer.get("passages", [answer]):
                vector = (
                    part["vector"] if ending in (".npy", ".parquet") else part["vector"].tolist()
                )
                yield {**key, **part, "vector": vector, "format_version": FORMAT_VERSION}

    if target is None:
        for row in rows():
            print(json.dumps(row))
    elif ending == ".npy":
        _write_npy(target, rows(), embedder.width)
        report_written("vectors and their ids", target, _ids_file(target))
    else:
        with write_atomically(target) as file:
            writer_for(target).write(file, rows())
        report_written("vectors", target)


def _ids_file(target: Path) -> Path:
    return target.with_suffix(".ids.jsonl")


def _write_npy(target: Path, rows: Iterator[Row], width: int) -> None:
    """Writes the vectors a row at a time, and the ids into a file beside them."""
    with write_atomically(target) as file, write_atomically(_ids_file(target)) as ids:

        def write_header(count: int) -> None:  # NumPy leaves room in it for any count
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, width)}
            np.lib.format.write_array_header_1_0(file, header)

        write_header(count := 0)
        for row in map(dict, rows):
            file.write(row.pop("vector").astype("<f4").tobytes())
            ids.write(json_line(row))
            count += 1
        file.seek(0)
        write_header(count)
