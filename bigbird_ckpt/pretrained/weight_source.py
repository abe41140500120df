"""What every kind of checkpoint offers."""

import dataclasses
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
        adapted: For a foreign format, gives the source under the names of a model of these shapes.
        length: The `max_encoder_length` that a run trained with.
    """

    path: Path | str
    names: Sequence[str]
    read: Callable[[str], np.ndarray]
    vocabulary: bytes | None = None
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    adapted: Callable[[Shapes], "WeightSource"] | None = None
    length: int | None = None
