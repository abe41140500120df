"""The masked-language and next-sentence heads, with Google's variable names."""

from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.functional import primitives
from bigbird_ckpt.layers.base import Dense, LayerNorm, ScopedLayer, create_initializer
from bigbird_ckpt.models.family import MASKED_LM, PRETRAINING
from bigbird_ckpt.recompute.runtime.internals import stored_value
from bigbird_ckpt.recompute.tiling.vocabulary_loss import vocabulary_loss

_CANDIDATES = 8192  # Ids scored at a time in the search for the best one.


class MaskedLMLayer(ScopedLayer):
    """A dense layer and a LayerNorm, whose output is scored against `embeder`'s word table.

    A call returns `(loss, log_probs)`, and so holds a score for every id at every position.
    `transform` with `losses_at` and `best_ids` never does. A backbone's `pooler`, if given, takes
    the place of the dense layer and the LayerNorm.
    """

    exported_head = MASKED_LM

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        embeder: keras.layers.Layer,
        initializer: Any = None,
        activation_fn: Any = None,
        name: str = "cls/predictions",
        layer_norm_epsilon: float = 1e-12,
        pooler: keras.layers.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        if tuple(embeder.word_embeddings.shape) != (vocab_size, hidden_size):
            raise ValueError(
                f"The word table has shape {tuple(embeder.word_embeddings.shape)}, not "
                f"(vocab_size, hidden_size) = {vocab_size, hidden_size}."
            )
        self.embeder, self.pooler = embeder, pooler
        with self.own_scope():
            if pooler is None:
                self._add_transform(hidden_size, initializer, activation_fn, layer_norm_epsilon)
            self.output_bias = self.add_weight(
                name="output_bias", shape=(vocab_size,), initializer="zeros", autocast=False
            )

    def _add_transform(self, width: int, initializer: Any, activation: Any, epsilon: float) -> None:
        activation, dtype = primitives.get_activation(activation), self.dtype_policy
        self.dense = Dense(
            width, width, 0.02, True, activation, name="transform/dense", dtype=dtype
        )
        self.layer_norm = LayerNorm(width, epsilon, name="transform/LayerNorm", dtype=dtype)
        if initializer is not None:
            kernel = self.dense.kernel
            kernel.assign(keras.initializers.get(initializer)(kernel.shape, kernel.dtype))

    def transform(self, sequence: tf.Tensor, positions: tf.Tensor | None = None) -> tf.Tensor:
        """Returns the vectors to score at `positions`, (batch, predictions), or at all."""
        if positions is not None:
            sequence = tf.gather(sequence, positions, batch_dims=1)
        return self.pooler(sequence) if self.pooler else self.layer_norm(self.dense(sequence))

    def losses_at(self, hidden: tf.Tensor, label_ids: tf.Tensor) -> tf.Tensor:
        """Returns the cross-entropy of each transformed vector."""
        table = stored_value(self.embeder.word_embeddings)
        return vocabulary_loss(hidden, table, label_ids, self.output_bias)

    def logits(self, hidden: tf.Tensor, ids: slice = slice(None)) -> tf.Tensor:
        """Returns the scores of `ids`, by default all, in at least float32."""
        table = tf.cast(stored_value(self.embeder.word_embeddings)[ids], hidden.dtype)
        products = primitives.widened(tf.einsum("...h,vh->...v", hidden, table))
        return products + stored_value(self.output_bias)[ids]

    def best_ids(self, hidden: tf.Tensor) -> tf.Tensor:
        """Returns the likeliest id for each transformed vector."""
        ids: list[tf.Tensor] = []
        scores: list[tf.Tensor] = []
        for start in range(0, self.output_bias.shape[0], _CANDIDATES):
            with tf.control_dependencies(ids[-1:] + scores[-1:]):
                logits = self.logits(hidden, slice(start, start + _CANDIDATES))
            ids.append(start + tf.argmax(logits, -1, tf.int32))
            scores.append(tf.reduce_max(logits, -1))
        best = tf.argmax(tf.stack(scores, -1), -1)
        return tf.gather(tf.stack(ids, -1), best, batch_dims=best.shape.rank)

    def call(
        self,
        input_tensor: tf.Tensor,
        label_ids: tf.Tensor | None = None,
        label_weights: tf.Tensor | None = None,
        masked_lm_positions: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The loss is the weighted mean over the predictions, or 0 without labels."""
        hidden = self.transform(input_tensor, masked_lm_positions)
        log_probs = tf.nn.log_softmax(self.logits(hidden))
        if label_ids is None:
            return tf.zeros((), log_probs.dtype), log_probs
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(label_ids, log_probs)
        weights = tf.ones_like(losses) if label_weights is None else label_weights
        return weighted_mean(losses, weights), log_probs


class NSPLayer(ScopedLayer):
    """Tells from the pooled output whether the second segment follows the first (0) or not (1).

    A call returns `(loss, log_probs)`. The loss is the mean over the batch, or 0 without labels.
    """

    exported_head = PRETRAINING

    def __init__(
        self,
        hidden_size: int,
        initializer: Any = None,
        name: str = "cls/seq_relationship",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        with self.own_scope():
            self.output_weights = self.add_weight(
                name="output_weights",
                shape=(2, hidden_size),
                initializer=initializer or create_initializer(),
            )
            self.output_bias = self.add_weight(name="output_bias", shape=(2,), initializer="zeros")

    def call(
        self, input_tensor: tf.Tensor, next_sentence_labels: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        logits = tf.matmul(input_tensor, self.output_weights, transpose_b=True) + self.output_bias
        log_probs = tf.nn.log_softmax(primitives.widened(logits))
        if next_sentence_labels is None:
            return tf.zeros((), log_probs.dtype), log_probs
        labels = tf.reshape(next_sentence_labels, [-1])
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, log_probs)
        return tf.reduce_mean(losses), log_probs


def weighted_mean(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Returns 0 if all the weights are."""
    weights = tf.cast(weights, values.dtype)
    return tf.math.divide_no_nan(tf.reduce_sum(values * weights), tf.reduce_sum(weights))
