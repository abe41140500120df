"""`bigbird-ckpt predict`: labels or summaries for new documents, from a trained run."""

import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.data.readers import read_file
from bigbird_ckpt.data.records import Reading
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.data.writers import write_csv
from bigbird_ckpt.files.paths import local_path
from bigbird_ckpt.files.writing import json_line, write_atomically
from bigbird_ckpt.pretrained.archive import Archive, archive_of_run
from bigbird_ckpt.tasks import TASKS
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import checkpoints, inference, steps
from bigbird_ckpt.training.layout import Layout
from bigbird_ckpt.training.task import Params, PredictingTask

FORMAT_VERSION = 1

_log = logging.getLogger(__name__)
_TASKS = {name: task for name, task in TASKS.items() if isinstance(task, PredictingTask)}
_USUAL_COLUMNS = {"classifier": ["text", "document"], "summarization": ["document", "text"]}
_OVERRIDES = ("eval_batch_size", "beam_size", "alpha")


def run(params: Params) -> None:
    """Writes one JSON line or CSV row for each document of `input_file`, in order.

    Every document is checked before the first is answered, and `output_file` appears only whole.
    """
    for name in ("run_dir", "input_file"):
        if not params.get(name):
            raise ValueError(f"--{name} is missing; give a path.")
    source = local_path(params["input_file"], "input_file")
    if not source.is_file():
        raise ValueError(f"input_file {str(source)!r} is not a file.")
    target = local_path(params["output_file"], "output_file") if params.get("output_file") else None
    checkpoint = _newest_checkpoint(local_path(params["run_dir"], "run_dir"))
    inputs = (source, checkpoint.path)
    if target and target.exists() and (not target.is_file() or any(map(target.samefile, inputs))):
        raise ValueError(f"output_file {str(target)!r} is an input or no plain file; use another.")
    answers = _answers(checkpoint, source, params)
    if target is None:
        for answer in answers:
            print(json.dumps(answer))  # ASCII, which every terminal and pipe can take.
        return
    first = next(answers)  # which reads the input, whose errors are not the output's
    with write_atomically(target) as file:
        if target.suffix.lower() == ".csv":
            write_csv(file, _table(first, answers, checkpoint.manifest["params"]))
        else:
            file.writelines(map(json_line, itertools.chain([first], answers)))


def _table(first: Params, rest: Iterator[Params], params: Params) -> Iterator[list[Any]]:
    """Yields a header and the rows. A document without an `id` gets its number, from 1."""
    answer = "label" if "label" in first else "summary"
    classes = params.get("label_names") or range(len(first.get("probabilities", ())))
    yield ["id", answer, *(f"probability of {name}" for name in classes), "format_version"]
    for number, row in enumerate(itertools.chain([first], rest), 1):
        yield [row.get("id", number), row[answer], *row.get("probabilities", ()), FORMAT_VERSION]


def _newest_checkpoint(path: Path) -> Archive:
    checkpoint = Archive(path) if path.is_file() else archive_of_run(path)
    if checkpoint is None:
        raise ValueError(f"There is no checkpoint in {path}; give the --output_dir of a run.")
    if checkpoint.manifest.get("task") not in _TASKS:
        raise ValueError(
            f"{checkpoint.path} is neither a classifier nor a summarizer; first give it to "
            "classify or summarize as --init_checkpoint."
        )
    return checkpoint


def _answers(checkpoint: Archive, source: Path, given: Params) -> Iterator[dict[str, Any]]:
    task = _TASKS[checkpoint.manifest["task"]]
    defaults = flag_table.defaults(task.name)
    params = defaults | checkpoint.manifest["params"] | {"tensor_parallel_size": 1}
    for name in _OVERRIDES:
        if given.get(name) is not None:
            if name not in defaults:
                raise ValueError(f"--{name} has no effect on a {task.name}; leave it out.")
            params[name] = given[name]
    usual = [*filter(None, [params["text_column"]]), *_USUAL_COLUMNS[task.name]]
    reading = Reading({"text": [given["text_column"]] if given.get("text_column") else usual})
    vocabulary = Vocabulary(checkpoint.vocabulary)
    documents = _tokenize(task, source, reading, vocabulary, params)
    model = steps.build_model(task, params)
    position = checkpoints.restore(checkpoint, checkpoints.named_state(model))
    _log.info("Restored step %d from %s.", position.step, checkpoint.path)
    rows = inference.each_row(
        lambda batch: task.serve(model, *batch), documents, params, "Predicting", Layout()
    )
    for record, row in zip(read_file(source, reading), rows, strict=True):
        if not all(np.isfinite(values).all() for values in row.values()):
            raise ValueError(f"{checkpoint.path} gives results that are not finite; use another.")
        key = {"id": record.key("id")} if record.has("id") else {}
        yield {**key, **task.answer(row, vocabulary, params), "format_version": FORMAT_VERSION}


def _tokenize(
    task: PredictingTask, source: Path, reading: Reading, vocabulary: Vocabulary, params: Params
) -> TokenStore:
    length, truncated = params["max_encoder_length"], 0

    def texts() -> Iterator[str]:
        for record in read_file(source, reading):
            if record.has("id"):
                record.key("id")
            yield record.text("text")

    def examples() -> Iterator[list[list[int]]]:
        nonlocal truncated
        for ids, cut in task.encode(texts(), vocabulary, params):
            truncated += cut
            yield [ids]

    store = TokenStore(examples(), [(length,)], pads=[params["pad_id"]])
    if not len(store):
        raise ValueError(f"There are no documents in {source}; add some.")
    _log.info("%s: %d documents, %d cut to %d tokens.", source, len(store), truncated, length)
    return store
