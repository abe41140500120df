"""Overlapping windows over a document that is longer than a model reads."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.tasks import overlap_of
from bigbird_ckpt.data.examples import Draw, Examples, Ids


@dataclasses.dataclass(frozen=True)
class Window:
    """A run of a document's tokens.

    Attributes:
        tokens: Those that the model reads.
        central: Those that lie further from an edge here than in any other window. Each token is
            central in exactly one window.
    """

    tokens: range
    central: range


def windows_over(count: int, size: int, overlap: int | None) -> list[Window]:
    """Covers `count` tokens. Unset, `overlap` is 128 tokens, or a quarter of a smaller window."""
    overlap = overlap_of(size, overlap)
    if overlap >= size:
        raise ValueError(
            f"a window has room for {max(size, 0)} tokens of the document, of which {overlap} "
            "would overlap; raise --max_encoder_length, or lower --window_overlap."
        )
    starts = range(0, max(count - overlap, 1), size - overlap)
    borders = [0, *(start + overlap // 2 for start in starts[1:]), count]
    return [
        Window(range(start, min(start + size, count)), range(*bounds))
        for start, bounds in zip(starts, itertools.pairwise(borders), strict=True)
    ]


def in_one_example(windows: Sequence[Sequence[Ids]], length: int, pad_id: int) -> list[Ids]:
    """Joins the fields of a document's windows, as `Examples.windowed_fields` holds them."""
    joined: list[Ids] = []
    for place, (*earlier, last) in enumerate(zip(*windows, strict=True)):
        pad = 0 if place else pad_id
        padded = [np.pad(ids, (0, length - len(ids)), constant_values=pad) for ids in earlier]
        joined.append(np.concatenate([*padded, last]))
    return joined


def real_windows(fields: Sequence[tf.Tensor], pad_id: int) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Drops the windows of padding from fields that are (documents, windows, length).

    Returns:
        The fields as (windows, length), and for each of those rows the number of its document.
    """
    places = tf.where(tf.reduce_any(fields[0] != pad_id, -1))
    return [tf.gather_nd(field, places) for field in fields], tf.cast(places[:, 0], tf.int32)


def a_few_at_a_time(
    function: Callable[[Sequence[tf.Tensor]], Any],
    windows: Sequence[tf.Tensor],
    size: int | tf.Tensor,
    dtypes: Any = tf.float32,
) -> Any:
    """Returns `function(windows)` from a loop over `size` rows at a time, inside a graph too.

    `dtypes` has the structure of that result.
    """
    size = tf.maximum(size, 1)  # a replica's share of the last batch may be empty
    count = tf.maximum((tf.shape(windows[0])[0] + size - 1) // size, 1)

    def step(index: tf.Tensor, parts: Any) -> tuple[tf.Tensor, Any]:
        results = function([field[index * size : (index + 1) * size] for field in windows])
        return index + 1, tf.nest.map_structure(lambda x, y: x.write(index, y), parts, results)

    empty = tf.nest.map_structure(lambda x: tf.TensorArray(x, count, infer_shape=False), dtypes)
    start = tf.constant(0), empty
    _, parts = tf.while_loop(lambda i, _: i < count, step, start, parallel_iterations=1)
    return tf.nest.map_structure(lambda x: x.concat(), parts)


class EachWindow(Examples):
    """The windows of the first `count` examples, each as an example. It repeats the other fields.

    Attributes:
        counts: The number of windows of each document.
    """

    def __init__(self, documents: Examples, count: int) -> None:
        self.shapes, self.pads = documents.shapes, documents.pads
        self.fingerprint, self._documents = documents.fingerprint, documents
        self.counts = [documents.window_count(documents.example(index)) for index in range(count)]
        self._firsts = np.cumsum([0, *self.counts])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def example(self, index: int, draw: Draw = ()) -> list[Ids]:
        document = int(np.searchsorted(self._firsts, index, "right")) - 1
        length = math.prod(self.shapes[0])
        start = (index - self._firsts[document]) * length
        return [
            ids[start : start + length] if place in self._documents.windowed_fields else ids
            for place, ids in enumerate(self._documents.example(document, draw))
        ]
