"""A Hugging Face model's tensors, read and written one at a time."""

import contextlib
import functools
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors

from bigbird_ckpt.files.hub import ModelFiles, read_json
from bigbird_ckpt.pretrained.huggingface.torch_files import StoredTensor, list_torch_tensors

WEIGHTS_FILE, TORCH_FILE = "model.safetensors", "pytorch_model.bin"

_ENTRY_BYTES = 120  # more than a tensor's entry in a safetensors header takes beside its name


class StoredTensors:
    """The tensors of safetensors or PyTorch files, sharded or not. No file stays open or mapped.

    Attributes:
        shapes: Each tensor's shape, with `gamma` and `beta` under today's `weight` and `bias`.
    """

    def __init__(self, tensors: Mapping[str, StoredTensor], origin: str) -> None:
        self._origin = origin
        self._tensors = {
            re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name)): tensor
            for name, tensor in tensors.items()
        }
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}

    def read(self, name: str) -> np.ndarray:
        """Returns a tensor's values, in float32 if they are stored in less."""
        value = self._tensors[name].read()
        if value.dtype.kind in "iub":
            raise ValueError(
                f"{name} in {self._origin} is quantized ({value.dtype}); use the plain model."
            )
        return value.astype(np.float32) if value.dtype.itemsize < 4 else value

    def are_equal(self, *names: str) -> bool:
        """Tells whether tensors have the same values, by checksums if they are stored apart."""
        apart = {self._tensors[name].place: name for name in names}.values()
        sums = (zlib.crc32(np.ascontiguousarray(self.read(name)).data) for name in apart)
        return len(apart) < 2 or len(set(sums)) == 1


def list_tensors(
    files: ModelFiles, names: tuple[str, str] = (WEIGHTS_FILE, TORCH_FILE)
) -> dict[str, StoredTensor]:
    """Returns a model's tensors, unread. `names` are those of its safetensors and PyTorch files."""
    for name, list_file in zip(names, (_list_safetensors, list_torch_tensors), strict=True):
        if whole := files.find(name):
            return list_file(whole)
        if index := files.find(f"{name}.index.json"):
            places = read_json(index).get("weight_map")
            shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
            if not shards or any(Path(shard).name != shard for shard in shards):
                raise ValueError(
                    f"{index} does not list files beside it; copy or download it again."
                )
            return {k: x for shard in shards for k, x in list_file(files.get(shard)).items()}
    raise ValueError(
        f"{files} has no {names[0]} or {names[1]}; copy or download all of the model's files."
    )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[safetensors.safe_open]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is damaged or cannot be read ({error}); copy or download it again."
        ) from error


def _list_safetensors(path: Path) -> dict[str, StoredTensor]:
    def read(name: str) -> np.ndarray:
        with _opened(path) as file:
            return file.get_tensor(name)

    with _opened(path) as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    return {
        name: StoredTensor(shape, functools.partial(read, name), (path, name))
        for name, shape in shapes.items()
    }


def write_safetensors(path: Path, readers: Mapping[str, Callable[[], np.ndarray]]) -> None:
    """Writes floating-point tensors, holding one at a time where the library would hold them all.

    The header comes last, into room that was left for it. The format lets spaces fill the rest.
    """
    room = sum(len(json.dumps(name)) + _ENTRY_BYTES for name in readers) + _ENTRY_BYTES
    room += -room % 8
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    with path.open("wb") as file:
        first = file.seek(8 + room)
        for name, read in readers.items():
            value, start = read(), file.tell() - first
            value = np.ascontiguousarray(value, f"<f{max(value.dtype.itemsize, 4)}")
            offsets = [start, start + file.write(value.data)]
            dtype = f"F{8 * value.itemsize}"
            header[name] = {"dtype": dtype, "shape": value.shape, "data_offsets": offsets}
            del value
        file.seek(0)
        file.write(room.to_bytes(8, "little") + json.dumps(header).encode().ljust(room))
