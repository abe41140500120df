"""Reads a Hugging Face model's safetensors, sharded or not. Pickles are never opened."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from bigbird_ckpt.files.hub import ModelFiles, read_json

WEIGHTS_FILE = "model.safetensors"

_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


class Tensors:
    """`shapes` lists the tensors, with `gamma` and `beta` under today's `weight` and `bias`."""

    def __init__(self, files: ModelFiles) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in _shards(files):
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (it is no mapping)
                    name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", key))
                    self._places[name] = path, key
                    self.shapes[name] = tuple(file.get_slice(key).get_shape())

    def read(self, name: str) -> np.ndarray:
        path, key = self._places[name]
        with _opened(path) as file:
            value = file.get_tensor(key)
        if value.dtype.kind in "iub":
            raise ValueError(f"{key} in {path} is quantized ({value.dtype}); use the plain model.")
        return value.astype(np.float32) if value.dtype.itemsize < 4 else value


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is damaged or cannot be read ({error}); copy or download it again."
        ) from error


def _shards(files: ModelFiles) -> list[Path]:
    if whole := files.find(WEIGHTS_FILE):
        return [whole]
    if index := files.find(f"{WEIGHTS_FILE}.index.json"):
        places = read_json(index).get("weight_map")
        names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        if not names or any(Path(name).name != name for name in names):
            raise ValueError(f"{index} does not list files beside it; copy or download it again.")
        return [files.get(name) for name in names]
    if any(map(files.has, _PICKLES)):
        raise ValueError(
            f"{files} has its weights only as a pickle (pytorch_model.bin), which can run code and "
            "is never opened here. If you trust it, load it with transformers, save_pretrained it "
            "and give that folder; or name a revision with safetensors, as in NAME@refs/pr/1."
        )
    return [files.get(WEIGHTS_FILE)]  # raises, with the cause
