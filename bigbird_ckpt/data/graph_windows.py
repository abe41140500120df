"""The windows of `windows.windows_over` as TensorFlow operations, for exports to run.

A batch of texts is a ragged tensor of int32 ids, with a row for each document.
"""

from collections.abc import Sequence

import tensorflow as tf

from bigbird_ckpt.config.tasks import OVERLAP_DIVISOR, USUAL_OVERLAP
from bigbird_ckpt.text.tokenization import Frame


def lengths(ids: tf.RaggedTensor) -> tf.Tensor:
    """Returns the number of ids in each row, as int32."""
    return tf.cast(ids.row_lengths(), tf.int32)


def runs(
    ids: tf.RaggedTensor, owners: tf.Tensor | None, starts: tf.Tensor, stops: tf.Tensor
) -> tf.RaggedTensor:
    """Returns `ids[owner, start:stop]` for each entry. Without `owners`, each row has one."""
    offsets = tf.cast(ids.row_starts(), tf.int32)
    offsets = offsets if owners is None else tf.gather(offsets, owners)
    return tf.gather(ids.values, tf.ragged.range(offsets + starts, offsets + stops))


def cut(ids: tf.RaggedTensor, rooms: tf.Tensor, keeps_end: bool) -> tf.RaggedTensor:
    """Keeps at most its entry of `rooms` from the start of each row, or from its end."""
    kept = tf.minimum(lengths(ids), rooms)
    starts = lengths(ids) - kept if keeps_end else tf.zeros_like(kept)
    return runs(ids, None, starts, starts + kept)


def numbered(counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns, for documents of this many windows, each window's document and its place there."""
    places = tf.ragged.range(counts)
    return tf.cast(places.value_rowids(), tf.int32), places.values


class Windows:
    """Overlapping windows over each text, which hold its entry of `rooms` tokens.

    Attributes:
        counts: The number of windows over each text.
    """

    def __init__(self, ids: tf.RaggedTensor, rooms: tf.Tensor, overlap: int | None) -> None:
        self._ids, self._rooms, self._sizes = ids, rooms, lengths(ids)
        usual = tf.minimum(USUAL_OVERLAP, rooms // OVERLAP_DIVISOR)
        self._overlaps = usual if overlap is None else tf.fill(tf.shape(rooms), overlap)
        fits, strides = self._sizes <= rooms, rooms - self._overlaps
        problem = "A window has no more room than its overlap; export with a lower window_overlap."
        check = tf.debugging.Assert(tf.reduce_all(fits | (strides > 0)), [problem])
        with tf.control_dependencies([check]):
            self._strides = tf.maximum(strides, 1)
        self.counts = tf.where(fits, 1, -((self._overlaps - self._sizes) // self._strides))

    def ids(self, owners: tf.Tensor, places: tf.Tensor) -> tf.RaggedTensor:
        """Returns the ids of the windows at these `places` in the texts `owners`."""
        strides, rooms, sizes = (
            tf.gather(x, owners) for x in (self._strides, self._rooms, self._sizes)
        )
        starts = places * strides
        return runs(self._ids, owners, starts, tf.minimum(starts + rooms, sizes))

    def central(self, owners: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns where the central tokens start and stop in a window between two others."""
        first = tf.gather(self._overlaps, owners) // 2
        return first, first + tf.gather(self._strides, owners)


def framed(frame: Frame, texts: Sequence[tf.RaggedTensor]) -> list[tf.RaggedTensor]:
    """Returns the ids and the token types that `frame.around` gives for each row of the texts."""
    rows = texts[0].nrows()

    def joined(
        around: Sequence[Sequence[int]], between: Sequence[tf.RaggedTensor]
    ) -> tf.RaggedTensor:
        first, *others = (
            tf.RaggedTensor.from_row_lengths(
                tf.tile(tf.constant(values, tf.int32), [rows]),
                tf.fill([rows], tf.constant(len(values), tf.int64)),
            )
            for values in around
        )
        return tf.concat(
            [first, *(x for pair in zip(between, others, strict=True) for x in pair)], 1
        )

    types = [tf.zeros_like(x) + type_id for x, type_id in zip(texts, frame.text_types, strict=True)]
    return [joined(frame.ids, texts), joined(frame.types, types)]
