"""From the logits of a document's windows to those of the document."""

import tensorflow as tf

from bigbird_ckpt.recompute.runtime.tensor_types import Index

_POOLINGS = {"mean": tf.math.unsorted_segment_mean, "max": tf.math.unsorted_segment_max}


def pooled_logits(logits: tf.Tensor, owners: tf.Tensor, count: Index, pooling: str) -> tf.Tensor:
    """Returns a row for each of `count` documents. `owners` has each window's document."""
    return _POOLINGS[pooling](logits, owners, count)
