"""A numbered set of examples, from which batches are made."""

import abc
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
    """

    shapes: tuple[Shape, ...]
    pads: tuple[int, ...]
    fingerprint: str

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
        batch = tuple(
            np.full((len(picks), *shape), pad, np.int32)
            for shape, pad in zip(self.shapes, self.pads, strict=True)
        )
        for row, (index, draw) in enumerate(picks):
            for field, ids in zip(batch, self.example(index, draw), strict=True):
                field.reshape(len(picks), -1)[row, : len(ids)] = ids
        return batch
