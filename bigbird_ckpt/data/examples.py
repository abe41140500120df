"""A numbered set of examples, from which batches are made."""

import abc
import math
from collections.abc import Sequence

import numpy as np

Shape = tuple[int] | tuple[()]
Ids = Sequence[int] | np.ndarray
Draw = tuple[int, ...]


class Examples(abc.ABC):
    """Examples made of int32 fields.

    Attributes:
        shapes: Each field's shape in a batch row: `(length,)` to pad, `()` for one id.
        pads: What each field is padded with.
        fingerprint: A hash of the data behind the examples.
        windowed_fields: The places of the fields that may hold several windows, one after another.
            In a batch these are (examples, windows, length), with as many windows as its longest
            example has.
    """

    shapes: tuple[Shape, ...]
    pads: tuple[int, ...]
    fingerprint: str
    windowed_fields: tuple[int, ...] = ()

    @abc.abstractmethod
    def __len__(self) -> int:
        """Returns the number of examples."""

    @abc.abstractmethod
    def example(self, index: int, draw: Draw = ()) -> Sequence[Ids]:
        """Returns the unpadded fields of one example.

        Whatever is random about it depends only on the arguments. `draw` is the seed and the epoch
        in training, and empty in evaluation.
        """

    def rows(self, picks: Sequence[tuple[int, Draw]]) -> tuple[np.ndarray, ...]:
        """Returns one array for each field, with a row for each `(index, draw)`."""
        examples, batch = [self.example(index, draw) for index, draw in picks], []
        for place, (shape, pad) in enumerate(zip(self.shapes, self.pads, strict=True)):
            windows = [max(map(self.window_count, examples))] * (place in self.windowed_fields)
            batch.append(field := np.full((len(picks), *windows, *shape), pad, np.int32))
            for row, example in zip(field.reshape(len(picks), -1), examples, strict=True):
                row[: len(example[place])] = example[place]
        return tuple(batch)

    def window_count(self, example: Sequence[Ids]) -> int:
        """Returns the number of windows in the fields that `example` returned."""
        return -(-len(example[0]) // math.prod(self.shapes[0]))
