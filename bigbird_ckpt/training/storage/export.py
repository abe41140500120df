"""Writes a run's model for use without this package: as a SavedModel, or for `transformers`."""

import logging
from pathlib import Path

import keras
import tensorflow as tf

from bigbird_ckpt.files.writing import check_replaceable, write_folder, write_json
from bigbird_ckpt.layers import lora
from bigbird_ckpt.pretrained import hub_export, peft_export
from bigbird_ckpt.text.vocabulary import SENTENCEPIECE_FILE, TOKENIZER_FILE, Vocabulary
from bigbird_ckpt.training.storage import serving
from bigbird_ckpt.training.task import Task

FORMAT_VERSION = 1

_log = logging.getLogger(__name__)
_EXTRA, _MANIFEST = "assets.extra", "bigbird_ckpt.json"
_FOLDERS = {"saved_model": "export", "huggingface": "huggingface", "peft": "peft"}


def check(task: Task, model: keras.layers.Layer, run_folder: Path) -> None:
    """Refuses, before any training, an export that could not be written after it."""
    export_format = task.settings.run.export_format
    if export_format == "saved_model":
        check_replaceable(run_folder / _FOLDERS[export_format], f"{_EXTRA}/{_MANIFEST}")
    else:
        (peft_export if export_format == "peft" else hub_export).check(
            model, run_folder / _FOLDERS[export_format]
        )


def export(
    task: Task, model: keras.layers.Layer, vocabulary: Vocabulary, step: int, run_folder: Path
) -> None:
    """Writes the model and its vocabulary. For a SavedModel, LoRA is merged into `model` itself."""
    check(task, model, run_folder)
    export_format = task.settings.run.export_format
    folder = run_folder / _FOLDERS[export_format]
    if export_format == "huggingface":
        hub_export.save_pretrained(model, folder, vocabulary)
    elif export_format == "peft":
        peft_export.save_adapter(model, folder, vocabulary)
    else:
        lora.merge_lora(model)
        write_saved_model(task, model, vocabulary, folder, step)
    _log.info("Exported step %d to %s.", step, folder)


def write_saved_model(
    task: Task,
    model: keras.layers.Layer,
    vocabulary: Vocabulary,
    folder: Path,
    step: int | None = None,
) -> None:
    """Writes a SavedModel that takes ids, with its vocabulary, in place of an earlier one."""
    check_replaceable(folder, f"{_EXTRA}/{_MANIFEST}")
    manifest = {"format_version": FORMAT_VERSION, "task": task.name, "step": step}
    vocabularies = [f"{_EXTRA}/{name}" for name in (SENTENCEPIECE_FILE, TOKENIZER_FILE)]
    try:
        with write_folder(folder, [*vocabularies, *serving.OPTIONAL_FILES]) as partial:
            serving.save(task, model, vocabulary, partial)
            params = dict(task.settings.params)
            write_json(
                partial / _EXTRA / _MANIFEST, {**manifest, **task.export_notes(), "params": params}
            )
            (partial / _EXTRA / vocabulary.file_name).write_bytes(vocabulary.for_export())
    except tf.errors.OpError as error:
        raise OSError(f"Cannot write {folder}: {error.message}") from error
