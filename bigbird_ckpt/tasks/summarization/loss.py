"""Label-smoothed cross-entropy that leaves padding out."""

import math

import keras
import tensorflow as tf

from bigbird_ckpt.functional.arguments import TensorLike
from bigbird_ckpt.functional.primitives import widened
from bigbird_ckpt.text.tokenization import PAD_ID


def padded_cross_entropy_loss(
    logits: TensorLike,
    labels: TensorLike | None,
    smoothing: float,
    vocab_size: int,
    pad_id: int = PAD_ID,
) -> tf.Tensor:
    """Returns the mean loss over the labels that are not padding, or 0 if `labels` is None.

    The right id has the weight `1 - smoothing`, and the others share the rest. The entropy of these
    weights is subtracted, so the least possible loss is 0. Google's BigBird also adds up the loss
    at padded positions. A label outside the vocabulary makes the result NaN.

    Args:
        logits: (batch, length, vocab_size).
        labels: Integers, (batch, length).
    """
    if labels is None:
        return tf.zeros(())
    logits, labels = widened(tf.convert_to_tensor(logits)), tf.cast(labels, tf.int32)
    needed = tf.TensorShape(labels.shape).concatenate([vocab_size])
    if not needed.is_compatible_with(logits.shape):
        raise ValueError(
            f"logits has shape {logits.shape}, but labels {labels.shape} and a vocab_size of "
            f"{vocab_size} need {needed}."
        )
    entropy = smoothing_entropy(smoothing, vocab_size)
    other = smoothing / max(vocab_size - 1, 1)
    weights = tf.one_hot(labels, vocab_size, 1 - smoothing, other, dtype=tf.float32)
    losses = tf.nn.softmax_cross_entropy_with_logits(tf.cast(weights, logits.dtype), logits)
    losses = tf.where((labels >= 0) & (labels < vocab_size), losses - entropy, math.nan)
    return mean_over_tokens(_without_padding(losses, labels, pad_id), labels, pad_id)


def token_losses(
    model: keras.layers.Layer,
    input_ids: tf.Tensor,
    target_ids: tf.Tensor,
    smoothing: float,
    training: bool,
) -> tf.Tensor:
    """Returns an encoder-decoder's loss at each position without ever holding all the logits."""
    losses = model.token_losses(input_ids, target_ids, smoothing, training=training)
    entropy = smoothing_entropy(smoothing, model.config.vocab_size)
    return _without_padding(losses - entropy, target_ids, model.config.pad_id)


def mean_over_tokens(losses: tf.Tensor, labels: tf.Tensor, pad_id: int = PAD_ID) -> tf.Tensor:
    """Divides the sum of `losses` by the number of labels that are not padding."""
    return tf.reduce_sum(losses) / tf.maximum(
        tf.math.count_nonzero(labels != pad_id, dtype=losses.dtype), 1
    )


def smoothing_entropy(smoothing: float, vocab_size: int) -> float:
    """Returns the entropy of the smoothed weights."""
    if not 0 <= smoothing < 1:
        raise ValueError(f"label_smoothing must be at least 0 and below 1, not {smoothing!r}.")
    others = smoothing * math.log(smoothing / max(vocab_size - 1, 1)) if smoothing else 0.0
    return -(1 - smoothing) * math.log(1 - smoothing) - others


def _without_padding(losses: tf.Tensor, labels: tf.Tensor, pad_id: int) -> tf.Tensor:
    return tf.where(tf.equal(labels, pad_id), tf.zeros_like(losses), losses)
