"""`bigbird-ckpt predict`: labels or summaries for new documents, from a trained run."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bigbird_ckpt.classifier.task import ClassifierTask
from bigbird_ckpt.core import flags
from bigbird_ckpt.core.files import json_line, local_path, write_atomically
from bigbird_ckpt.core.vocabulary import Vocabulary
from bigbird_ckpt.data.readers import read_file
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.pretrained.archive import Archive, list_archives
from bigbird_ckpt.summarization.task import SummarizationTask
from bigbird_ckpt.training import checkpoints, inference, steps
from bigbird_ckpt.training.task import Params, PredictingTask

FORMAT_VERSION = 1

_log = logging.getLogger(__name__)
_TASKS: dict[str, PredictingTask] = {t.name: t for t in (ClassifierTask(), SummarizationTask())}
_TEXT_FIELDS = {"classifier": ("text", "document"), "summarization": ("document", "text")}
_OVERRIDES = ("eval_batch_size", "beam_size", "alpha")


def run(params: Params) -> None:
    """Writes one JSON line for each document of `input_file`, in order.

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
    else:
        with write_atomically(target) as file:
            file.writelines(map(json_line, answers))


def _newest_checkpoint(path: Path) -> Archive:
    found = [path] if path.is_file() else list_archives(path / "checkpoints") or list_archives(path)
    if not found:
        raise ValueError(f"There is no checkpoint in {path}; give the --output_dir of a run.")
    checkpoint = Archive(found[-1])
    if checkpoint.manifest.get("task") not in _TASKS:
        raise ValueError(
            f"{checkpoint.path} is neither a classifier nor a summarizer; first give it to "
            "classify or summarize as --init_checkpoint."
        )
    return checkpoint


def _answers(checkpoint: Archive, source: Path, given: Params) -> Iterator[dict[str, Any]]:
    task = _TASKS[checkpoint.manifest["task"]]
    params = flags.defaults(task.name) | checkpoint.manifest["params"]
    for name in _OVERRIDES:
        if given.get(name) is not None:
            if name not in flags.defaults(task.name):
                raise ValueError(f"--{name} has no effect on a {task.name}; leave it out.")
            params[name] = given[name]
    vocabulary = Vocabulary(checkpoint.vocabulary)
    documents, keys = _tokenize(task, source, vocabulary, params)
    model = steps.build_model(task, params)
    position = checkpoints.restore(checkpoint, checkpoints.named_state(model))
    _log.info("Restored step %d from %s.", position.step, checkpoint.path)
    rows = inference.each_row(lambda b: task.serve(model, *b), documents, params, "Predicting")
    for key, row in zip(keys, rows, strict=True):
        if not all(np.isfinite(values).all() for values in row.values()):
            raise ValueError(f"{checkpoint.path} gives results that are not finite; use another.")
        yield {**key, **task.answer(row, vocabulary, params), "format_version": FORMAT_VERSION}


def _tokenize(
    task: PredictingTask, source: Path, vocabulary: Vocabulary, params: Params
) -> tuple[TokenStore, list[dict[str, Any]]]:
    """Returns the documents' ids, and for each document its `id` field if it has one."""
    keys: list[dict[str, Any]] = []
    fields, length, truncated = _TEXT_FIELDS[task.name], params["max_encoder_length"], 0

    def texts() -> Iterator[str]:
        for record in read_file(source):
            keys.append({"id": record.key("id")} if record.has("id") else {})
            yield record.text(next(filter(record.has, fields), fields[0]))

    def examples() -> Iterator[list[list[int]]]:
        nonlocal truncated
        for ids, cut in task.encode(texts(), vocabulary, params):
            truncated += cut
            yield [ids]

    store = TokenStore(examples(), [(length,)])
    if not keys:
        raise ValueError(f"There are no documents in {source}; add some.")
    _log.info("%s: %d documents, %d cut to %d tokens.", source, len(store), truncated, length)
    return store, keys
