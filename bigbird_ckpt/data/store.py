"""Tokenized examples in a temporary file, to be read back in any order."""

import array
import contextlib
import hashlib
import itertools
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from bigbird_ckpt.data.examples import Draw, Examples, Ids, Shape
from bigbird_ckpt.files.paths import PathLike


class TokenStore(Examples):
    """Fixed examples. It keeps 8 bytes of memory for each field of each example.

    Args:
        examples: For each example, one sequence of ids for each field.
        shapes: Each field's shape in a batch row.
        tmp_dir: Where to put the file, which goes when the store or the process does.
        pads: What the first fields are padded with. The others get zeros.
    """

    def __init__(
        self,
        examples: Iterable[Sequence[Ids]],
        shapes: Sequence[Shape],
        tmp_dir: PathLike | None = None,
        pads: Sequence[int] = (),
    ) -> None:
        self.shapes = tuple(shapes)
        self.pads = (*pads, *[0] * (len(shapes) - len(pads)))
        self._file = tempfile.TemporaryFile(dir=tmp_dir)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._offsets = array.array("q", [0])
        digest = hashlib.sha256()
        for example in examples:
            for ids, _ in zip(example, self.shapes, strict=True):
                content = np.asarray(ids, "<i4").tobytes()
                self._write(content, tmp_dir)
                digest.update(len(ids).to_bytes(8, "little") + content)
        self.fingerprint = digest.hexdigest()

    def _write(self, content: bytes, tmp_dir: PathLike | None) -> None:
        try:
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.close()
            raise OSError(
                f"Cannot keep the token ids in {tmp_dir or tempfile.gettempdir()}: "
                f"{error.strerror}. Make room there, or set TMPDIR to another folder."
            ) from error
        self._offsets.append(self._offsets[-1] + len(content))

    def __len__(self) -> int:
        return (len(self._offsets) - 1) // len(self.shapes)

    def example(self, index: int, draw: Draw = ()) -> list[np.ndarray]:
        first = index * len(self.shapes)
        offsets = self._offsets[first : first + len(self.shapes) + 1]
        with self._lock:
            self._file.seek(offsets[0])
            return [
                np.frombuffer(self._file.read(end - start), "<i4")
                for start, end in itertools.pairwise(offsets)
            ]
