"""The settings of a search, and the limits that they put on the next id."""

import math

import keras
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.model import InputSizes
from bigbird_ckpt.config.tasks import SearchSettings


class SearchRules(SearchSettings):
    """The checked settings of a search, which restrict its next id."""

    @classmethod
    def from_params(cls, params: Params) -> "SearchRules":
        """Picks and checks the settings. `params` also has `vocab_size`."""
        stopping = str(params.get("early_stopping", cls.early_stopping)).lower()
        rules = super().from_params({**params, "early_stopping": stopping})
        vocab_size = InputSizes.from_params(params).vocab_size
        for name in ("forced_first_id", "forced_last_id"):
            index = getattr(rules, name)
            if index is not None and index not in range(vocab_size):
                raise ValueError(f"{name} must be below vocab_size ({vocab_size}), not {index!r}.")
        return rules

    def __post_init__(self) -> None:
        self.check_values()
        if not self.repetition_penalty:
            raise ValueError("repetition_penalty must be a number above 0, not 0.")

    def restricted(
        self, scores: tf.Tensor, history: tf.Tensor, position: tf.Tensor, end_id: int
    ) -> tf.Tensor:
        """Returns the next id's scores with repeats penalized and forbidden ids at minus infinity.

        Args:
            scores: Logits or log-probabilities, (batch, beams, vocabulary).
            history: The start id and then room for every id, (batch, beams, 1 + length).
            position: The number of ids that have been chosen so far.
            end_id: The id that ends a sequence.
        """
        size, places = scores.shape[-1], tf.range(history.shape[-1])
        is_past = tf.broadcast_to(places <= position, tf.shape(history))
        if (penalty := self.repetition_penalty) != 1:
            lowered = tf.where(scores < 0, scores * penalty, scores / penalty)
            scores = tf.where(_marked(history, is_past, size), lowered, scores)
        if count := self.no_repeat_ngram_size:
            # An earlier id would repeat an n-gram if the ids before it are the latest ones.
            repeats = is_past & (places >= count - 1)
            for back in range(1, count):
                latest = tf.gather(history, [tf.maximum(position + 1 - back, 0)], axis=2)
                repeats &= tf.gather(history, tf.maximum(places - back, 0), axis=2) == latest
            scores = tf.where(_marked(history, repeats, size), _never(scores), scores)
        if self.min_decoder_length > 1:
            is_early = (tf.range(size) == end_id) & (position + 1 < self.min_decoder_length)
            scores = tf.where(is_early, _never(scores), scores)
        last = history.shape[-1] - 2
        for forced, place in ((self.forced_first_id, 0), (self.forced_last_id, last)):
            if forced is not None:
                only = tf.where(
                    tf.range(size) == forced, tf.zeros([], scores.dtype), _never(scores)
                )
                scores = tf.where(position == place, only, scores)
        return scores


def _never(scores: tf.Tensor) -> tf.Tensor:
    return tf.constant(-math.inf, scores.dtype)


def _marked(ids: tf.Tensor, counts: tf.Tensor, size: int) -> tf.Tensor:
    """Tells for each id below `size` whether a beam has it in a place that `counts`."""
    batch, beams, _ = keras.ops.shape(ids)
    rows = tf.reshape(tf.range(batch * beams), [batch, beams, 1])
    totals = tf.math.unsorted_segment_sum(
        tf.cast(counts, tf.int32), rows * size + ids, batch * beams * size
    )
    return tf.reshape(totals, [batch, beams, size]) > 0
