"""`bigbird-ckpt embed`: one vector for each document."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bigbird_ckpt.commands.documents import Documents, checked_files, model_origin
from bigbird_ckpt.commands.table import EMBEDDING_OVERRIDES
from bigbird_ckpt.config.settings import Params
from bigbird_ckpt.data.formats.writers import Row, writer_for
from bigbird_ckpt.data.records import Reading
from bigbird_ckpt.embedding.embedder import load_encoder, open_embedder
from bigbird_ckpt.files.writing import json_line, write_atomically
from bigbird_ckpt.recompute.runtime import heap
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.prediction import Predictor
from bigbird_ckpt.training.stepping.devices import report_devices
from bigbird_ckpt.training.task import PredictingTask

FORMAT_VERSION = 1

_ENDINGS = (".npy", ".parquet", ".jsonl", ".ndjson", ".json")


def run(params: Params) -> None:
    """Writes a vector for each document of `input_file`, in order and with its id or its number."""
    source, target = checked_files(params)
    ending = target.suffix.lower() if target else ".jsonl"
    if ending not in _ENDINGS:
        raise ValueError(f"Cannot write vectors to {target}; use {', '.join(_ENDINGS)}.")
    if target and ending == ".npy" and _ids_file(target).resolve() == source.resolve():
        raise ValueError(f"The ids would replace {source}; use another output_file.")
    if params.get("id_column") in ("vector", "format_version"):
        raise ValueError(f"The rows have a {params['id_column']!r} too; rename that id column.")
    given = {name: params[name] for name in EMBEDDING_OVERRIDES if params.get(name) is not None}
    embedder, weights = open_embedder(model_origin(params), given)
    with heap.unpooled():
        load_encoder(model := embedder.make_model(), weights)
    names = [given["text_column"]] if "text_column" in given else PredictingTask.usual_columns
    reading = Reading({"text": names}, given.get("encoding"))
    documents = Documents(source, reading, params.get("id_column"))
    report_devices()
    answers = Predictor(embedder, model, Vocabulary(weights.vocabulary or b"")).answers(documents)

    def rows() -> Iterator[Row]:
        for number, (record, answer) in enumerate(answers, 1):
            vector = (
                answer["vector"] if ending in (".npy", ".parquet") else answer["vector"].tolist()
            )
            key = documents.table_key(record, number)
            yield {**key, "vector": vector, "format_version": FORMAT_VERSION}

    if target is None:
        for row in rows():
            print(json.dumps(row))
    elif ending == ".npy":
        _write_npy(target, rows(), (documents.count, embedder.width))
    else:
        with write_atomically(target) as file:
            writer_for(target).write(file, rows())


def _ids_file(target: Path) -> Path:
    return target.with_suffix(".ids.jsonl")


def _write_npy(target: Path, rows: Iterator[Row], shape: tuple[int, int]) -> None:
    """Writes the vectors a row at a time, and the ids into a file beside them."""
    with write_atomically(target) as file, write_atomically(_ids_file(target)) as ids:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for row in map(dict, rows):
            file.write(row.pop("vector").astype("<f4").tobytes())
            ids.write(json_line(row))
