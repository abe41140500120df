"""Writes a run's model for use without this package: as a SavedModel, or for `transformers`."""

import logging
from pathlib import Path

import keras
import tensorflow as tf

from bigbird_ckpt.files.writing import check_replaceable, write_folder, write_json
from bigbird_ckpt.layers import lora
from bigbird_ckpt.pretrained import hub_export, peft_export
from bigbird_ckpt.recompute.replay.context import recomputation_switch
from bigbird_ckpt.text.vocabulary import SENTENCEPIECE_FILE, TOKENIZER_FILE, Vocabulary
from bigbird_ckpt.training.stepping.passes import cuts_padding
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
        with write_folder(folder, vocabularies) as partial:
            _save(task, model, partial)
            params = dict(task.settings.params)
            write_json(
                partial / _EXTRA / _MANIFEST, {**manifest, **task.export_notes(), "params": params}
            )
            (partial / _EXTRA / vocabulary.file_name).write_bytes(vocabulary.for_export())
    except tf.errors.OpError as error:
        raise OSError(f"Cannot write {folder}: {error.message}") from error


def _save(task: Task, model: keras.layers.Layer, folder: Path) -> None:
    """Saves `task.serve` as the default signature, for any batch size."""
    length = task.settings.data.max_encoder_length
    pads = {"input_ids": task.settings.model.pad_id}
    pads |= dict.fromkeys(("segment_ids", "context_mask", "pooled_mask"), 0)

    def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        if cuts_padding(task.settings):  # such a model takes any length as it is
            return task.serve(model, *inputs)
        named = zip(task.serving_inputs, inputs, strict=True)
        return task.serve(
            model, *(_pad(x, n, length, pads[n]) if n in pads else x for n, x in named)
        )

    specs = [tf.TensorSpec((None, None), tf.int32, name) for name in task.serving_inputs]
    root = tf.Module()
    root.weights = [variable.value for variable in model.variables]
    root.serve = tf.function(serve, input_signature=specs)
    with recomputation_switch(False):  # serving has no backward pass
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, str(folder), root.serve, options)


def _pad(ids: tf.Tensor, name: str, length: int, pad: int) -> tf.Tensor:
    given = tf.shape(ids)[1]
    message = [f"{name} has", given, f"tokens, but this model takes at most {length}."]
    with tf.control_dependencies([tf.debugging.Assert(given <= length, message)]):
        return tf.ensure_shape(
            tf.pad(ids, [[0, 0], [0, length - given]], constant_values=pad), (None, length)
        )
