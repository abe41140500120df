"""Our checkpoint file, `ckpt-<step>.npz`: a zip of NumPy arrays, a manifest and the vocabulary.

Zip gives each member a checksum, and arrays are written one at a time. Nothing is pickled.

Two kinds of file in the same format may lie beside the checkpoints. `best-<step>.npz` has the
weights of an epoch that validated best. `frozen.npz` has the weights that LoRA does not change; a
checkpoint that needs it has that file's digest in its manifest.
"""

import contextlib
import errno
import json
import logging
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bigbird_ckpt.config.migration import migrated
from bigbird_ckpt.files.writing import write_atomically
from bigbird_ckpt.text.vocabulary import SENTENCEPIECE_FILE, TOKENIZER_FILE, Vocabulary

FORMAT_VERSION = 2
WEIGHTS = "weights/"  # An array named `weights/<path>` is the model's weight with that path.

_log = logging.getLogger(__name__)
_MANIFEST, _FROZEN = "manifest.json", "frozen.npz"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)


def archive_path(folder: Path, step: int) -> Path:
    return folder / f"ckpt-{step}.npz"


def best_path(folder: Path, step: int) -> Path:
    return folder / f"best-{step}.npz"


def step_of(path: Path) -> int:
    return int(path.stem.partition("-")[2])


def list_archives(folder: Path) -> list[Path]:
    """Returns the checkpoints in `folder`, oldest first."""
    paths = (p for p in folder.glob("ckpt-*.npz") if re.fullmatch(r"ckpt-\d+\.npz", p.name))
    return sorted(paths, key=step_of)


def write_archive(
    path: Path,
    arrays: Iterable[tuple[str, np.ndarray]],
    manifest: Mapping[str, Any],
    vocabulary: Vocabulary,
) -> None:
    """Writes a checkpoint atomically. If `arrays` raises an error, nothing is left behind."""
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps({**manifest, "format_version": FORMAT_VERSION}))
        archive.writestr(vocabulary.file_name, vocabulary.serialized)
        for name, value in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, value, allow_pickle=False)


def keep_frozen(
    folder: Path, arrays: Iterable[tuple[str, np.ndarray]], vocabulary: Vocabulary
) -> int:
    """Writes the frozen weights unless a checkpoint relies on them already. Returns the digest."""
    if not list_archives(folder):
        write_archive(folder / _FROZEN, arrays, {}, vocabulary)
    return Archive(folder / _FROZEN).digest


def prune(folder: Path, keep: int) -> None:
    """Deletes all but the newest checkpoints, the best models that they name, and partial files."""
    for old in list_archives(folder)[:-keep]:
        old.unlink()
    for unfinished in folder.glob("*.npz.partial"):
        unfinished.unlink()
    unneeded = {path for path in folder.glob("best-*.npz") if path.stem[5:].isdigit()}
    for path in list_archives(folder) if unneeded else ():
        with contextlib.suppress(DamagedArchive):
            unneeded.discard(_best_beside(Archive(path)))
    for path in unneeded:
        path.unlink()


class DamagedArchive(ValueError):
    """A checkpoint is cut short, or a checksum in it is wrong."""


class Archive:
    """A checkpoint to read from. Damage raises `ValueError` when the damaged part is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as archive:
            self.manifest: dict[str, Any] = json.loads(archive.read(_MANIFEST))
            if not isinstance(self.manifest, dict):
                raise ValueError("its manifest is not an object")
            version = self.manifest["format_version"]
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"{path} has format version {version!r}; upgrade bigbird-ckpt.")
        with self._open() as archive:
            is_json = TOKENIZER_FILE in archive.namelist()
            self.vocabulary = archive.read(TOKENIZER_FILE if is_json else SENTENCEPIECE_FILE)
            self.names = [n.removesuffix(".npy") for n in archive.namelist() if n.endswith(".npy")]
            self.digest = zlib.crc32(repr([m.CRC for m in archive.infolist()]).encode())
        self._frozen = self._open_frozen() if "frozen" in self.manifest else None
        self.names += self._frozen.names if self._frozen else []

    def _open_frozen(self) -> "Archive":
        path = self.path.with_name(_FROZEN)
        if not path.is_file() or (frozen := Archive(path)).digest != self.manifest["frozen"]:
            raise ValueError(
                f"{self.path} holds only what LoRA trained; copy its run's own {_FROZEN} beside it."
            )
        return frozen

    @property
    def params(self) -> dict[str, Any]:
        """The run's settings, as they would be stored today."""
        return migrated(self.manifest["params"], self.manifest.get("task"))

    def read(self, name: str) -> np.ndarray:
        if self._frozen and name in self._frozen.names:
            return self._frozen.read(name)
        with self._open() as archive, archive.open(f"{name}.npy") as member:
            value = np.lib.format.read_array(member, allow_pickle=False)
            if member.read(1):  # The checksum is verified only at the member's end.
                raise ValueError(f"{name} is longer than its shape")
            return value

    def verify(self) -> "Archive":
        """Reads all of the file, and returns it if it is sound."""
        with self._open() as archive:
            if name := archive.testzip():
                raise ValueError(f"the checksum of {name} is wrong")
        return self

    @contextlib.contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise  # not the file's fault; a damaged offset gives EINVAL
            raise DamagedArchive(
                f"{self.path} is damaged or not a bigbird-ckpt checkpoint ({error}); "
                "move it away or choose another."
            ) from error


def newest_archive(folder: Path) -> Archive | None:
    """Returns the newest sound checkpoint in `folder`, and warns of damaged ones after it."""
    damage: list[DamagedArchive] = []
    for path in reversed(list_archives(folder)):
        try:
            archive = Archive(path).verify()
        except DamagedArchive as error:
            damage.append(error)
            continue
        for error_seen in damage:
            _log.warning("%s. Using %s instead.", str(error_seen).rpartition(";")[0], path.name)
        return archive
    if damage:
        raise damage[0]
    return None


def _best_beside(checkpoint: Archive) -> Path:
    best = checkpoint.manifest.get("best")
    return best_path(checkpoint.path.parent, best["step"]) if best else checkpoint.path


def archive_of_run(folder: Path) -> Archive | None:
    """Returns the model that a run, or the folder of its checkpoints, stands for.

    That is the best one if the run validates, and otherwise the newest.
    """
    newest = newest_archive(folder / "checkpoints") or newest_archive(folder)
    return newest and Archive(_best_beside(newest))
