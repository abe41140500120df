"""Writes a SavedModel that needs only TensorFlow to serve."""

import shutil
from pathlib import Path

import keras
import tensorflow as tf

from bigbird_ckpt.core.files import write_json
from bigbird_ckpt.core.vocabulary import Vocabulary
from bigbird_ckpt.recompute.context import switched
from bigbird_ckpt.training.task import Params, Task

FORMAT_VERSION = 1

_EXTRA, _MANIFEST = "assets.extra", "bigbird_ckpt.json"


def check_destination(folder: Path) -> None:
    """An export replaces an earlier one, and nothing else."""
    empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if folder.is_symlink() or not (empty or (folder / _EXTRA / _MANIFEST).is_file()):
        raise ValueError(f"{folder} is in the way of the export; move it away.")


def export(
    task: Task,
    model: keras.layers.Layer,
    vocabulary: Vocabulary,
    params: Params,
    step: int,
    folder: Path,
) -> None:
    """Saves `task.serve` as the default signature, for any batch size, with the vocabulary."""
    check_destination(folder)
    length = params["max_encoder_length"]
    pads = {"input_ids": params["pad_id"], "segment_ids": 0}

    def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        named = zip(task.serving_inputs, inputs, strict=True)
        return task.serve(
            model, *(_pad(x, n, length, pads[n]) if n in pads else x for n, x in named)
        )

    specs = [tf.TensorSpec((None, None), tf.int32, name) for name in task.serving_inputs]
    root = tf.Module()
    root.weights = [variable.value for variable in model.variables]
    root.serve = tf.function(serve, input_signature=specs)
    partial, old = (folder.with_name(f"{folder.name}.{end}") for end in ("partial", "replaced"))
    for leftover in (partial, old):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        # Serving has no backward pass, so there is nothing to recompute or to tile.
        with switched(False):
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            tf.saved_model.save(root, str(partial), root.serve, options)
        manifest = {"format_version": FORMAT_VERSION, "task": task.name, "step": step}
        write_json(partial / _EXTRA / _MANIFEST, {**manifest, "params": dict(params)})
        (partial / _EXTRA / vocabulary.file_name).write_bytes(vocabulary.serialized)
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
    except tf.errors.OpError as error:
        raise OSError(f"Cannot write {folder}: {error.message}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def _pad(ids: tf.Tensor, name: str, length: int, pad: int) -> tf.Tensor:
    given = tf.shape(ids)[1]
    message = [f"{name} has", given, f"tokens, but this model takes at most {length}."]
    with tf.control_dependencies([tf.debugging.Assert(given <= length, message)]):
        return tf.ensure_shape(
            tf.pad(ids, [[0, 0], [0, length - given]], constant_values=pad), (None, length)
        )
