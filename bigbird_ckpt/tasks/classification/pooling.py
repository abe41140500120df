"""From the logits of a document's windows to those of the document."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from bigbird_ckpt.recompute.runtime.tensor_types import Index

_POOLINGS = {"mean": tf.math.unsorted_segment_mean, "max": tf.math.unsorted_segment_max}


def pooled_logits(logits: tf.Tensor, owners: tf.Tensor, count: Index, pooling: str) -> tf.Tensor:
    """Returns a row for each of `count` documents. `owners` has each window's document."""
    return _POOLINGS[pooling](logits, owners, count)


def a_few_at_a_time(
    logits_of: Callable[[Sequence[tf.Tensor]], tf.Tensor], windows: Sequence[tf.Tensor], size: Index
) -> tf.Tensor:
    """Returns `logits_of(windows)` from a loop over `size` rows at a time, inside a graph too."""
    size = tf.maximum(size, 1)  # a replica's share of the last batch may be empty
    count = tf.maximum((tf.shape(windows[0])[0] + size - 1) // size, 1)

    def step(index: tf.Tensor, parts: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        rows = [field[index * size : (index + 1) * size] for field in windows]
        return index + 1, parts.write(index, logits_of(rows))

    start = tf.constant(0), tf.TensorArray(tf.float32, count, infer_shape=False)
    return tf.while_loop(lambda i, _: i < count, step, start, parallel_iterations=1)[1].concat()
