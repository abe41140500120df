"""Finds the checkpoint that a path means, and reads its weights by name."""

import re
import zipfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from bigbird_ckpt.config import flag_table, model_flags
from bigbird_ckpt.files.hub import ModelFiles, is_hub_name
from bigbird_ckpt.files.paths import PathLike, local_path
from bigbird_ckpt.pretrained.archive import WEIGHTS, Archive, archive_of_run
from bigbird_ckpt.pretrained.huggingface.hub_source import hub_vocabulary, open_hub_model
from bigbird_ckpt.pretrained.huggingface.hub_tensors import TORCH_FILE
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary

# What a run hands on to one that starts from it, besides the flags of its own task's head.
_HANDED_ON = (
    *flag_table.names_in("Architecture", "Attention"),
    *("norm_before_dropout", "vocab_size", "pad_id", "end_id", "text_rules"),
    *flag_table.TASKS["summarization"].architecture,
    *flag_table.TASKS["classifier"].architecture,
    *("tag_names", "qa_feed_forward", "allow_no_answer"),
)
# A run that searches as its pretrained model did hands that on too.
_SEARCH = ("max_decoder_length", *(flag.name for flag in model_flags.SEARCH))


def hub_files(path: PathLike) -> ModelFiles | None:
    """Returns the files of the Hugging Face model that `path` names, if it names one."""
    if is_hub_name(path):
        return ModelFiles(str(path))
    folder = local_path(path, "The checkpoint")
    signs = ("config.json", "*.safetensors", TORCH_FILE)
    is_model = any(any(folder.glob(sign)) for sign in signs) and not any(folder.glob("*.index"))
    return ModelFiles(folder) if is_model else None


def open_source(path: PathLike) -> WeightSource:
    """Opens a Hugging Face model, a checkpoint, or the newest checkpoint in a folder or a run."""
    if files := hub_files(path):
        return open_hub_model(files)
    found = local_path(path, "The checkpoint")
    if found.is_dir():
        found = _newest_in(found)
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(found.absolute()))
    if Path(f"{prefix}.index").is_file():
        return _open_tensorflow(prefix)
    if not found.is_file():
        raise ValueError(
            f"There is no checkpoint at {str(path)!r}; give a run's folder, a ckpt-<step>.npz "
            "file, a Hugging Face model's name or folder, or a TensorFlow checkpoint's prefix."
        )
    if found.suffix in (".bin", ".safetensors"):
        raise ValueError(f"{found} holds only a model's tensors; give the folder that it is in.")
    archive = Archive(found)
    names = [name.removeprefix(WEIGHTS) for name in archive.names if name.startswith(WEIGHTS)]
    saved = archive.params
    handed_on = _HANDED_ON + _SEARCH * (saved.get("search_rules") == "huggingface")
    params = {name: saved[name] for name in handed_on if name in saved}
    return WeightSource(
        found,
        names,
        lambda name: archive.read(WEIGHTS + name),
        archive.vocabulary,
        params,
        length=saved.get("max_encoder_length"),
    )


def load_vocabulary(name_or_folder: PathLike) -> Vocabulary:
    """Returns the tokenizer of a Hugging Face model or of a run, or the one in a file.

    The file is a SentencePiece model, a `tokenizer.json` or a checkpoint.
    """
    if files := hub_files(name_or_folder):
        serialized = hub_vocabulary(files)
    elif (path := local_path(name_or_folder, "The vocabulary")).is_file() and not _is_checkpoint(
        path
    ):
        return Vocabulary.from_file(path)
    else:
        serialized = open_source(name_or_folder).vocabulary
    if serialized is None:
        raise ValueError(f"{name_or_folder} holds no vocabulary.")
    return Vocabulary(serialized)


def _is_checkpoint(file: Path) -> bool:
    return file.suffix in (".npz", ".index") or zipfile.is_zipfile(file)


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
