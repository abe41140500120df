"""Finds the checkpoint that a path means, and reads its weights by name."""

import re
from pathlib import Path

import numpy as np
import tensorflow as tf

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.files.hub import ModelFiles, is_hub_name
from bigbird_ckpt.files.paths import PathLike, local_path
from bigbird_ckpt.pretrained.archive import WEIGHTS, Archive, archive_of_run
from bigbird_ckpt.pretrained.huggingface.hub_source import open_hub_model
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary

# What a run hands on to one that starts from it, besides the flags of its own task's head.
_HANDED_ON = (
    *flag_table.names_in("Architecture", "Attention"),
    *("norm_before_dropout", "vocab_size", "pad_id", "end_id"),
    *flag_table.TASKS["summarization"].architecture,
    *flag_table.TASKS["classifier"].architecture,
)


def open_source(path: PathLike) -> WeightSource:
    """Opens a Hugging Face model, a checkpoint, or the newest checkpoint in a folder or a run."""
    if is_hub_name(path):
        return open_hub_model(ModelFiles(str(path)))
    found = local_path(path, "The checkpoint")
    if found.is_dir():
        is_hub_model = any(found.glob("*.safetensors")) or (found / "config.json").is_file()
        if is_hub_model and not any(found.glob("*.index")):
            return open_hub_model(ModelFiles(found))
        found = _newest_in(found)
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(found.absolute()))
    if Path(f"{prefix}.index").is_file():
        return _open_tensorflow(prefix)
    if not found.is_file():
        raise ValueError(
            f"There is no checkpoint at {str(path)!r}; give a run's folder, a ckpt-<step>.npz "
            "file, a Hugging Face model's name or folder, or a TensorFlow checkpoint's prefix."
        )
    archive = Archive(found)
    names = [name.removeprefix(WEIGHTS) for name in archive.names if name.startswith(WEIGHTS)]
    saved = archive.params
    params = {name: saved[name] for name in _HANDED_ON if name in saved}
    return WeightSource(
        found,
        names,
        lambda name: archive.read(WEIGHTS + name),
        archive.vocabulary,
        params,
        length=saved.get("max_encoder_length"),
    )


def load_vocabulary(name_or_folder: PathLike) -> Vocabulary:
    """Returns the tokenizer of a Hugging Face model or of a run."""
    source = open_source(name_or_folder)
    if source.vocabulary is None:
        raise ValueError(f"{source.path} holds no vocabulary.")
    return Vocabulary(source.vocabulary)


def _newest_in(folder: Path) -> Path:
    if ours := archive_of_run(folder):
        return ours.path
    indexes = {
        path: re.fullmatch(r"(.*?)(\d*)", path.stem).groups()  # type: ignore[union-attr]
        for path in folder.glob("*.index")
    }
    if len({stem for stem, _ in indexes.values()}) != 1:
        holds = "unrelated checkpoints" if indexes else "no checkpoint"
        raise ValueError(f"{folder} holds {holds}; give the path of the one to load.")
    return max(indexes, key=lambda path: int(indexes[path][1] or 0))


def _open_tensorflow(prefix: str) -> WeightSource:
    failures = (tf.errors.OpError, RuntimeError, ValueError, IndexError)
    damaged = f"The TensorFlow checkpoint {prefix} is damaged or incomplete; copy its files again."
    try:
        reader = tf.train.load_checkpoint(prefix)
        names = sorted(reader.get_variable_to_shape_map())
    except failures as error:
        raise ValueError(damaged) from error

    def read(name: str) -> np.ndarray:
        try:
            return np.asarray(reader.get_tensor(name))
        except failures as error:
            raise ValueError(damaged) from error

    return WeightSource(Path(prefix), names, read)
