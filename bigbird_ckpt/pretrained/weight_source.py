"""What every kind of checkpoint offers."""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Shapes = Mapping[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class WeightSource:
    """Named arrays, and what else the format records.

    Attributes:
        vocabulary: The content of its SentencePiece model or `tokenizer.json`.
        params: The settings that its model needs.
        adapted: For a foreign format, gives the source under a model's names. It takes the
            `weight_scope` of that model's backbone, and the shape of each weight by path.
        length: The `max_encoder_length` that it was trained with, if this package trained it.
        task: The task of a run, of a saved model on strings or of one of our exports.
        flags: All the flags of that run or model. An export has only those of its windows.
        sentence_modules: The fields of a saved embedder's `SentenceModules`.
        refusals: For each setting that the user must give, why its files cannot decide it.
    """

    path: Path | str
    names: Sequence[str]
    read: Callable[[str], np.ndarray]
    vocabulary: bytes | None = None
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    adapted: Callable[[str, Shapes], "WeightSource"] | None = None
    length: int | None = None
    task: str | None = None
    flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    sentence_modules: Mapping[str, Any] | None = None
    refusals: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A checksum of the weights, which does not depend on where they are kept."""
        checksum = 0
        for name in sorted(self.names):
            with contextlib.suppress(ValueError):  # as for a table of integers beside the weights
                if (value := self.read(name)).dtype.kind == "f":
                    checksum = zlib.crc32(np.ascontiguousarray(value).data, checksum)
        return f"{checksum:08x}"

    @property
    def has_decoder(self) -> bool:
        """Whether it records that it is an encoder and a decoder."""
        return self.params.get("has_decoder", False)
