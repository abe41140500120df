"""Finds the checkpoint that a path means, and reads its weights by name."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from bigbird_ckpt.core.files import PathLike, local_path
from bigbird_ckpt.pretrained.archive import WEIGHTS, Archive, list_archives


@dataclasses.dataclass(frozen=True)
class WeightSource:
    """Named arrays in a checkpoint, and their SentencePiece model if the format holds one."""

    path: Path
    names: Sequence[str]
    read: Callable[[str], np.ndarray]
    vocabulary: bytes | None = None


def open_source(path: PathLike) -> WeightSource:
    """Opens a checkpoint file or prefix, or the newest checkpoint in a folder or a run."""
    found = local_path(path, "The checkpoint")
    if found.is_dir():
        found = _newest_in(found)
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(found.absolute()))
    if Path(f"{prefix}.index").is_file():
        return _open_tensorflow(prefix)
    if not found.is_file():
        raise ValueError(
            f"There is no checkpoint at {str(path)!r}; give a run's folder, a ckpt-<step>.npz file "
            "or the prefix of a TensorFlow checkpoint."
        )
    archive = Archive(found)
    names = [name.removeprefix(WEIGHTS) for name in archive.names if name.startswith(WEIGHTS)]
    return WeightSource(found, names, lambda name: archive.read(WEIGHTS + name), archive.vocabulary)


def _newest_in(folder: Path) -> Path:
    if ours := list_archives(folder / "checkpoints") or list_archives(folder):
        return ours[-1]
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
