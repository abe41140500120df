"""Word, position and token-type embeddings."""

import math
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.model import BigBirdConfig
from bigbird_ckpt.layers.base import ScopedLayer, create_initializer
from bigbird_ckpt.layers.token_ids import look_up
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout
from bigbird_ckpt.recompute.runtime.gradients import attach_gradient
from bigbird_ckpt.recompute.runtime.internals import (
    in_forward_mode,
    is_watched,
    stored_value,
    unconverted,
)


class EmbeddingLayer(ScopedLayer):
    """Adds up a token's embeddings and applies dropout.

    With a decoder there are no token types, and there may be a second table of positions.
    """

    def __init__(
        self,
        config: BigBirdConfig,
        has_decoder: bool = False,
        name: str = "embeddings",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.scale = math.sqrt(config.hidden_size) if config.rescale_embedding else 1.0
        self._uncounted_id = config.pad_id if config.positions_skip_padding else None

        def table(title: str, rows: int) -> keras.Variable:
            initializer = create_initializer(config.initializer_range)
            return self.add_weight(
                shape=(rows, config.hidden_size), initializer=initializer, name=title
            )

        with self.own_scope():
            self.word_embeddings = table("word_embeddings", config.vocab_size)
            self.position_embeddings = table("position_embeddings", config.max_position_embeddings)
            self.token_type_embeddings = (
                table("token_type_embeddings", config.type_vocab_size)
                if config.type_vocab_size and not has_decoder
                else None
            )
            self.decoder_position_embeddings = (
                table("decoder_position_embeddings", config.max_position_embeddings)
                if has_decoder and config.separate_decoder_positions
                else None
            )
            rate = 0.0 if config.drops_after_norm else config.hidden_dropout_prob
            self.dropout = RecomputingDropout(rate, name="dropout", dtype=self.dtype_policy)

    def positions(self, for_decoder: bool) -> tf.Tensor:
        """Returns the encoder's or the decoder's table of positions."""
        table = self.decoder_position_embeddings if for_decoder else None
        return stored_value(self.position_embeddings if table is None else table)

    @unconverted
    def call(
        self,
        input_ids: tf.Tensor,
        token_type_ids: tf.Tensor | None = None,
        training: bool | None = None,
        words: "TiedTable | None" = None,
        for_decoder: bool = False,
    ) -> tf.Tensor:
        """`words` stands in for the word table where that also scores the output."""
        table = words.for_look_up if words else stored_value(self.word_embeddings)
        x = look_up(table, input_ids, "vocab_size")
        if self.scale != 1.0:
            x *= self.scale
        if self.token_type_embeddings is not None:
            types = stored_value(self.token_type_embeddings)
            given = token_type_ids is not None
            x += look_up(types, token_type_ids, "type_vocab_size") if given else types[0]
        length = keras.ops.shape(input_ids)[1]
        positions = self.positions(for_decoder)[:length]
        # Filling the last block can pass the table's end. Those places hold only padding.
        missing = length - keras.ops.shape(positions)[0]
        if not isinstance(missing, int) or missing:
            positions = tf.pad(positions, [[0, missing], [0, 0]])
        if self._uncounted_id is not None and not for_decoder:
            is_counted = tf.cast(input_ids != self._uncounted_id, tf.int32)
            # The reshape makes the gradient dense, as that of the slice alone is.
            positions = tf.reshape(positions, [length, table.shape[1]])
            positions = tf.gather(positions, tf.cumsum(is_counted, 1, exclusive=True))
        return self.dropout(tf.cast(x + positions, self.compute_dtype), training=training)


class TiedTable:
    """A word table that both looks ids up and scores them.

    TensorFlow would make each look-up's sparse gradient as large as the table before adding it.
    """

    def __init__(self, variable: keras.Variable) -> None:
        table = stored_value(variable)
        self.for_look_up = self.for_scores = table
        if is_watched([table]) and not in_forward_mode():
            self.for_look_up, self.for_scores = attach_gradient([table] * 2, [table], _added)


def _added(grads: list[tf.Tensor | tf.IndexedSlices | None]) -> list[tf.Tensor | None]:
    rows, whole = grads
    if rows is None or whole is None:
        return [whole if rows is None else rows]
    if isinstance(rows, tf.IndexedSlices):
        return [tf.tensor_scatter_nd_add(whole, rows.indices[:, None], rows.values)]
    return [whole + rows]
