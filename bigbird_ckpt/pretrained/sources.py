"""Finds the checkpoint that a path means, and reads its weights by name."""

import dataclasses
import re
import zipfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.fields import Inherit
from bigbird_ckpt.config.run import RunSettings
from bigbird_ckpt.config.split_records import SPLITS, SplitRecord, as_json
from bigbird_ckpt.config.tasks import SearchSettings
from bigbird_ckpt.files.hub import ModelFiles, is_hub_name
from bigbird_ckpt.files.paths import PathLike, local_path
from bigbird_ckpt.pretrained.archive import WEIGHTS, Archive, archive_of_run
from bigbird_ckpt.pretrained.huggingface.hub_source import hub_vocabulary, open_hub_model
from bigbird_ckpt.pretrained.huggingface.hub_tensors import TORCH_FILE
from bigbird_ckpt.pretrained.huggingface.peft_adapters import CONFIG_FILE
from bigbird_ckpt.pretrained.keras_files import open_keras_file
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary


def hub_files(path: PathLike) -> ModelFiles | None:
    """Returns the files of the Hugging Face model that `path` names, if it names one."""
    if is_hub_name(path):
        return ModelFiles(str(path))
    folder = local_path(path, "The checkpoint")
    signs = ("config.json", "*.safetensors", TORCH_FILE, CONFIG_FILE)
    is_model = any(any(folder.glob(sign)) for sign in signs) and not any(folder.glob("*.index"))
    return ModelFiles(folder) if is_model else None


def open_source(path: PathLike) -> WeightSource:
    """Opens a Hugging Face model, a `.keras` file, a checkpoint, or the newest one in a folder."""
    if files := hub_files(path):
        return open_hub_model(files)
    location = local_path(path, "The checkpoint")
    if location.is_dir():
        location = _newest_in(location)
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(location.absolute()))
    if Path(f"{prefix}.index").is_file():
        return _open_tensorflow(prefix)
    if not location.is_file():
        raise ValueError(
            f"There is no checkpoint at {str(path)!r}; give a run's folder, a ckpt-<step>.npz "
            "file, a Hugging Face model's name or folder, or a TensorFlow checkpoint's prefix."
        )
    if location.suffix in (".bin", ".safetensors"):
        raise ValueError(f"{location} holds only a model's tensors; give the folder that it is in.")
    if location.suffix == ".keras":
        return _with_handed_on(open_keras_file(location))
    archive = Archive(location)
    names = [name.removeprefix(WEIGHTS) for name in archive.names if name.startswith(WEIGHTS)]
    source = WeightSource(
        location,
        names,
        lambda name: archive.read(WEIGHTS + name),
        archive.vocabulary,
        task=archive.manifest.get("task"),
        flags=archive.params,
    )
    return _with_handed_on(source)


def _with_handed_on(source: WeightSource) -> WeightSource:
    """Picks out of a run's flags those that a model needs to use its weights."""
    saved = source.flags
    declared = flag_table.settings_of(source.task, saved).values()
    names = [x.name for x in declared if x.inherit in (Inherit.ALWAYS, Inherit.REQUIRED)]
    names.append(SPLITS)
    if SearchSettings.from_params(saved).search_rules == "huggingface":
        # It searches as its pretrained model did.
        names += ["max_decoder_length", *SearchSettings.declared()]
    params = {name: saved[name] for name in names if name in saved}
    if SPLITS not in saved and source.task:  # it does not say what it held out
        params[SPLITS] = as_json({source.task: SplitRecord(RunSettings.from_params(saved).seed)})
    return dataclasses.replace(source, params=params, length=saved.get("max_encoder_length"))


def load_vocabulary(name_or_folder: PathLike) -> Vocabulary:
    """Returns the tokenizer of a Hugging Face model or of a run, or the one in a file.

    Args:
        name_or_folder: A Hugging Face model's name or folder, a run's folder, or a file. The file
            is a SentencePiece model, a `tokenizer.json`, a checkpoint or a `.keras` file.

    Returns:
        A vocabulary, whose `encode` turns a text into ids and whose `decode` turns them back.

    Raises:
        ValueError: If there is no such model or file, or it holds no vocabulary.

    Example:
        No weights are downloaded for this::

            vocabulary = bigbird_ckpt.load_vocabulary("google/bigbird-roberta-base")
            ids = vocabulary.encode("A long document.")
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
