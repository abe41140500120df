"""Reads what `torch.save` wrote, without PyTorch and without running anything from the file.

Such a file is a zip of one pickle and raw storages. Before PyTorch 1.6 it was five pickles and then
the storages. The pickle may name only the few classes and functions that describe tensors, and
each name stands for a plain record of ours.
"""

import contextlib
import functools
import io
import mmap
import pickle
import pickletools
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

_MAGIC = 0x1950A86A20F9469CFC6C
_MOST_PICKLE_BYTES = 2**24  # The records of a thousand tensors take about 2**17.
_DTYPES = {
    f"{name}Storage": np.dtype(dtype)
    for name, dtype in {
        "Double": "<f8",
        "Float": "<f4",
        "Half": "<f2",
        "BFloat16": ml_dtypes.bfloat16,
        "Long": "<i8",
        "Int": "<i4",
        "Short": "<i2",
        "Char": "i1",
        "Byte": "u1",
        "Bool": "?",
    }.items()
}
_DAMAGE = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError),
)
# read(start, size) gives bytes of one storage.
_StorageReader = Callable[[int, int], bytes]


class StoredTensor(NamedTuple):
    """A tensor in a file. Tensors with equal `place`s are one and the same."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    place: object


class _Storage(NamedTuple):
    key: str
    kind: str
    length: int

    @property
    def bytes(self) -> int:
        return self.length * _DTYPES[self.kind].itemsize


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """The number of values from its first in the storage to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)


class _ForeignName(Exception):
    """The pickle names something that describes no tensor."""


class _StateDict(dict[str, Any]):
    """Stands for an `OrderedDict`, to which PyTorch adds an attribute."""

    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)

    def __setstate__(self, _: object) -> None:
        pass


class _RecordUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content), encoding="utf-8")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> object:
        """Each function is made anew, since a pickle can set attributes of what it is given."""
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *items: _StateDict(*items)
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _View(
                storage, offset, shape, strides
            )
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name in _DTYPES:
            return name
        raise _ForeignName(f"{module}.{name}")

    def persistent_load(self, record: Any) -> _Storage:
        tag, storage_type, key, _, length, *view = record
        storage = _Storage(key, storage_type, length)
        if tag != "storage" or storage_type not in _DTYPES or any(view) or not _are_counts(length):
            raise ValueError("it has a record that describes no storage")
        if self.storages.setdefault(key, storage) != storage:
            raise ValueError(f"storage {key} has two sizes")
        return storage


def _are_counts(*values: object) -> bool:
    return all(type(value) is int and value >= 0 for value in values)


def _next_pickle(file: IO[bytes] | mmap.mmap) -> tuple[Any, dict[str, _Storage]]:
    """Returns the object and its storages. Its sizes are checked before anything is allocated."""
    start = file.tell()
    for opcode, argument, _ in pickletools.genops(file):  # type: ignore[arg-type]
        size = file.tell() - start
        if size > _MOST_PICKLE_BYTES or (opcode.name.endswith("PUT") and (argument or 0) > size):
            raise ValueError("its pickle is too large for a list of tensors")
        if opcode.name.startswith("EXT"):
            raise _ForeignName(f"the extension code {argument}")
    file.seek(start)
    unpickler = _RecordUnpickler(file.read(size))
    return unpickler.load(), unpickler.storages


def _open_zip(path: Path) -> tuple[Any, dict[str, _StorageReader]]:
    def read(name: str, start: int, size: int) -> bytes:
        with zipfile.ZipFile(path) as archive, archive.open(name) as member:
            member.seek(start)
            return member.read(size)

    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        if f"{root}/byteorder" in archive.namelist():
            _check_little_endian(read(f"{root}/byteorder", 0, 6) == b"little")
        state, storages = _next_pickle(io.BytesIO(read(f"{root}/data.pkl", 0, _MOST_PICKLE_BYTES)))
        for key, storage in storages.items():
            if archive.getinfo(f"{root}/data/{key}").file_size != storage.bytes:
                raise ValueError(f"storage {key} does not have its stated size")
    return state, {key: functools.partial(read, f"{root}/data/{key}") for key in storages}


def _open_older(path: Path) -> tuple[Any, dict[str, _StorageReader]]:
    def read(first: int, start: int, size: int) -> bytes:
        with path.open("rb") as file:
            file.seek(first + start)
            return file.read(size)

    # Unlike a file, a map allocates no more for a read than there is.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
        if _next_pickle(view)[0] != _MAGIC:
            raise ValueError("torch.save did not write it")
        _version, (system, _), (state, storages), (keys, _) = (_next_pickle(view) for _ in range(4))
        place, end = view.tell(), len(view)
    _check_little_endian(system["little_endian"])
    readers: dict[str, _StorageReader] = {}
    for key in keys:
        length = int.from_bytes(read(place, 0, 8), "little")
        readers[key] = functools.partial(read, place + 8)
        place += 8 + storages[key].bytes
        if length != storages[key].length or place > end:
            raise ValueError(f"storage {key} does not have its stated size")
    return state, readers


def _check_little_endian(is_little: bool) -> None:
    if not is_little:
        raise ValueError("it was written on a big-endian machine")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except _ForeignName as name:
        raise ValueError(
            f"{path} holds more than tensors: its pickle names {name}, and no code from a file is "
            "ever run. Save only the model's state_dict, or save it as safetensors."
        ) from None
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is damaged or cannot be read ({error}); copy or download it again."
        ) from error


def _values(path: Path, view: _View, read: _StorageReader) -> np.ndarray:
    dtype = _DTYPES[view.storage.kind]
    with _explained(path):
        content = read(view.offset * dtype.itemsize, view.span * dtype.itemsize)
        strides = [stride * dtype.itemsize for stride in view.strides]
        return np.ndarray(view.shape, dtype, content, strides=strides)


def list_torch_tensors(path: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of a saved `state_dict`, having checked that each lies in its storage."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    tensors = {}
    with _explained(path):
        state, readers = (_open_zip if is_zip else _open_older)(path)
        for name, view in dict.items(state):
            if not (isinstance(name, str) and isinstance(view, _View)):
                raise ValueError(f"its entry {name!r} is no tensor")
            is_sound = _are_counts(view.offset, *view.shape, *view.strides)
            if not is_sound or view.offset + view.span > view.storage.length:
                raise ValueError(f"{name} reaches beyond its storage")
            read = functools.partial(_values, path, view, readers[view.storage.key])
            tensors[name] = StoredTensor(tuple(view.shape), read, (path, view))
    return tensors
