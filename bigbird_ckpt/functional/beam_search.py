"""Greedy and beam search over any model that gives the next token's logits."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

# step(ids, parents, position, state) -> (logits, state). `ids` is (batch, beams): the token that
# each beam chose last. `parents` says which beam of the step before each one continues.
# The logits are (batch, beams, vocabulary).
Step = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, Any], tuple[tf.Tensor, Any]]

_IMPOSSIBLE = -1e30


def _written(ids: tf.Tensor, position: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.range(ids.shape[-1]) == position, new[..., None], ids)


def _loop(going_on: Callable[..., Any], body: Callable[..., Any], length: int, *state: Any) -> Any:
    return tf.while_loop(
        going_on, body, (0, *state), parallel_iterations=1, maximum_iterations=length
    )


def greedy_search(
    step: Step, state: Any, start_ids: tf.Tensor, length: int, end_id: int = 1, pad_id: int = 0
) -> tf.Tensor:
    """Returns the likeliest token at each step, int32 (batch, length), and padding after the end.

    It stops once every row has ended.
    """
    batch = keras.ops.shape(start_ids)[0]

    def body(
        position: tf.Tensor, last: tf.Tensor, ended: tf.Tensor, ids: tf.Tensor, state: Any
    ) -> Any:
        logits, state = step(last[:, None], tf.zeros_like(last)[:, None], position, state)
        chosen = tf.where(ended, pad_id, tf.argmax(logits[:, 0], -1, tf.int32))
        chosen = tf.ensure_shape(chosen, last.shape)
        return (
            position + 1,
            chosen,
            ended | (chosen == end_id),
            _written(ids, position, chosen),
            state,
        )

    def going_on(_: Any, __: Any, ended: tf.Tensor, *___: Any) -> tf.Tensor:
        return ~tf.reduce_all(ended)

    empty = tf.zeros([batch], tf.bool), tf.fill([batch, length], pad_id)
    return _loop(going_on, body, length, start_ids, *empty, state)[3]


def _best(scores: tf.Tensor, count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """`tf.math.top_k` along the last axis. XLA's would sort a whole vocabulary."""
    places = tf.range(scores.shape[-1])
    values, indices = [], []
    for _ in range(count):
        values.append(tf.reduce_max(scores, -1))
        is_best = scores == values[-1][..., None]
        indices.append(tf.reduce_min(tf.where(is_best, places, scores.shape[-1] - 1), -1))
        scores = tf.where(places == indices[-1][..., None], float("-inf"), scores)
    return tf.stack(values, -1), tf.stack(indices, -1)


def beam_search(
    step: Step,
    state: Any,
    start_ids: tf.Tensor,
    length: int,
    beam_size: int,
    alpha: Any = 0.0,
    end_id: int = 1,
    pad_id: int = 0,
) -> tf.Tensor:
    """Returns each row's best finished sequence, int32 (batch, length), or else its best live one.

    A finished sequence scores its log-probability over `((5 + its length) / 6) ** alpha`. The
    search stops once no live sequence can still beat the best finished one.
    """
    batch = keras.ops.shape(start_ids)[0]

    def penalty(size: Any) -> tf.Tensor:
        return ((5.0 + tf.cast(size, tf.float32)) / 6.0) ** alpha

    def take(values: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        return tf.gather(values, places, batch_dims=1)

    def body(position: tf.Tensor, live: dict[str, Any], best: dict[str, Any], state: Any) -> Any:
        logits, state = step(live["last"], live["parents"], position, state)
        size = logits.shape[-1]
        totals = live["scores"][..., None] + tf.nn.log_softmax(tf.cast(logits, tf.float32))
        scores, places = _best(tf.reshape(totals, [batch, beam_size * size]), 2 * beam_size)
        parents, tokens = places // size, places % size
        ids = _written(take(live["ids"], parents), position, tokens)

        ended = tokens == end_id
        final, which = _best(tf.where(ended, scores / penalty(position + 1), float("-inf")), 1)
        better = (final > best["score"]) & (take(scores, which) > _IMPOSSIBLE / 2)
        best = {
            "score": tf.where(better, final, best["score"]),
            "ids": tf.where(better, take(ids, which)[:, 0], best["ids"]),
        }
        scores, kept = _best(tf.where(ended, 2 * _IMPOSSIBLE, scores), beam_size)
        chosen = {"last": tokens, "parents": parents, "ids": ids}
        live = {name: take(values, kept) for name, values in chosen.items()} | {"scores": scores}
        return position + 1, live, best, state

    def going_on(position: tf.Tensor, live: Any, best: Any, _: Any) -> tf.Tensor:
        mildest = tf.maximum(penalty(position + 1), penalty(length))
        return tf.reduce_any(live["scores"][:, :1] / mildest > best["score"])

    live = {
        "last": tf.tile(start_ids[:, None], [1, beam_size]),
        "parents": tf.zeros([batch, beam_size], tf.int32),
        "ids": tf.fill([batch, beam_size, length], pad_id),
        "scores": tf.tile([[0.0] + [_IMPOSSIBLE] * (beam_size - 1)], [batch, 1]),
    }
    best = {"score": tf.fill([batch, 1], float("-inf")), "ids": tf.fill([batch, length], pad_id)}
    _, live, best, _ = _loop(going_on, body, length, live, best, state)
    return tf.where(best["score"] > float("-inf"), best["ids"], live["ids"][:, 0])
