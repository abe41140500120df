"""Greedy and beam search over any model that gives the next token's logits."""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.tiling.tiles import Tensors

State = Any  # any nest of tensors, which the search only hands from one step to the next
# step(ids, parents, position, state) -> (logits, state). `ids` is (batch, beams): the token that
# each beam chose last. `parents` says which beam of the step before each one continues.
# The logits are (batch, beams, vocabulary).
Step = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, State], tuple[tf.Tensor, State]]
# restrict(scores, history, position) -> scores, as in `SearchRules.restricted`.
Restriction = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]

_IMPOSSIBLE = -1e30


def _unrestricted(scores: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    return scores


def _written(ids: tf.Tensor, position: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.range(ids.shape[-1]) == position, new[..., None], ids)


def _take(values: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    return tf.gather(values, places, batch_dims=1)


def _loop(
    going_on: Callable[..., tf.Tensor], body: Callable[..., State], length: int, *state: State
) -> State:
    return tf.while_loop(
        going_on, body, (0, *state), parallel_iterations=1, maximum_iterations=length
    )


def greedy_search(
    step: Step,
    state: State,
    start_ids: tf.Tensor,
    length: int,
    end_id: int = 1,
    pad_id: int = 0,
    restrict: Restriction = _unrestricted,
) -> tf.Tensor:
    """Returns the likeliest token at each step, int32 (batch, length), and padding after the end.

    It stops once every row has ended.
    """
    batch = keras.ops.shape(start_ids)[0]

    def body(
        position: tf.Tensor, last: tf.Tensor, ended: tf.Tensor, ids: tf.Tensor, state: State
    ) -> State:
        logits, state = step(last[:, None], tf.zeros_like(last)[:, None], position, state)
        logits = restrict(logits, tf.concat([start_ids[:, None], ids], 1)[:, None], position)
        chosen = tf.where(ended, pad_id, tf.argmax(logits[:, 0], -1, tf.int32))
        chosen = tf.ensure_shape(chosen, last.shape)
        ended |= chosen == end_id
        return position + 1, chosen, ended, _written(ids, position, chosen), state

    def going_on(_: tf.Tensor, __: tf.Tensor, ended: tf.Tensor, *___: State) -> tf.Tensor:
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


def _first_beams(start_ids: tf.Tensor, beam_size: int, length: int, pad_id: int) -> Tensors:
    """Returns the live beams before the first step. All but one are impossible."""
    batch = keras.ops.shape(start_ids)[0]
    return {
        "last": tf.tile(start_ids[:, None], [1, beam_size]),
        "parents": tf.zeros([batch, beam_size], tf.int32),
        "ids": tf.fill([batch, beam_size, length], pad_id),
        "scores": tf.tile([[0.0] + [_IMPOSSIBLE] * (beam_size - 1)], [batch, 1]),
    }


def _candidates(
    live: Tensors,
    logits: tf.Tensor,
    start_ids: tf.Tensor,
    position: tf.Tensor,
    restrict: Restriction,
) -> Tensors:
    """Returns the best continuations, twice as many as there are beams, so that enough go on."""
    (batch, beam_size), size = keras.ops.shape(live["scores"]), logits.shape[-1]
    history = tf.concat([tf.tile(start_ids[:, None, None], [1, beam_size, 1]), live["ids"]], 2)
    log_probs = restrict(tf.nn.log_softmax(tf.cast(logits, tf.float32)), history, position)
    totals = tf.reshape(live["scores"][..., None] + log_probs, [batch, beam_size * size])
    scores, places = _best(totals, 2 * beam_size)
    parents, tokens = places // size, places % size
    ids = _written(_take(live["ids"], parents), position, tokens)
    return {"last": tokens, "parents": parents, "ids": ids, "scores": scores}


def _survivors(candidates: Tensors, ended: tf.Tensor) -> Tensors:
    """Returns the better half of the candidates, leaving out those that have `ended`."""
    scores, kept = _best(
        tf.where(ended, 2 * _IMPOSSIBLE, candidates["scores"]), ended.shape[1] // 2
    )
    return {name: _take(values, kept) for name, values in candidates.items()} | {"scores": scores}


def _improved(best: Tensors, candidates: Tensors, final_scores: tf.Tensor) -> Tensors:
    """Returns each row's best finished sequence, which may now be one of the candidates."""
    score, which = _best(final_scores, 1)
    is_better = score > best["score"]
    return {
        "score": tf.where(is_better, score, best["score"]),
        "ids": tf.where(is_better, _take(candidates["ids"], which)[:, 0], best["ids"]),
    }


def _nothing_finished(live: Tensors) -> Tensors:
    return {"score": tf.zeros_like(live["scores"][:, :1]) - math.inf, "ids": live["ids"][:, 0]}


def beam_search(
    step: Step,
    state: State,
    start_ids: tf.Tensor,
    length: int,
    beam_size: int,
    alpha: float | tf.Tensor = 0.0,
    end_id: int = 1,
    pad_id: int = 0,
    restrict: Restriction = _unrestricted,
) -> tf.Tensor:
    """Returns each row's best finished sequence, int32 (batch, length), or else its best live one.

    A finished sequence scores its log-probability over `((5 + its length) / 6) ** alpha`. The
    search stops once no live sequence can still beat the best finished one.
    """

    def penalty(size: int | tf.Tensor) -> tf.Tensor:
        return ((5.0 + tf.cast(size, tf.float32)) / 6.0) ** alpha

    def body(position: tf.Tensor, live: Tensors, best: Tensors, state: State) -> State:
        logits, state = step(live["last"], live["parents"], position, state)
        candidates = _candidates(live, logits, start_ids, position, restrict)
        ended = candidates["last"] == end_id
        counts = ended & (candidates["scores"] > _IMPOSSIBLE / 2)
        final_scores = tf.where(counts, candidates["scores"] / penalty(position + 1), -math.inf)
        return (
            position + 1,
            _survivors(candidates, ended),
            _improved(best, candidates, final_scores),
            state,
        )

    def going_on(position: tf.Tensor, live: Tensors, best: Tensors, _: State) -> tf.Tensor:
        mildest = tf.maximum(penalty(position + 1), penalty(length))
        return tf.reduce_any(live["scores"][:, :1] / mildest > best["score"])

    live = _first_beams(start_ids, beam_size, length, pad_id)
    _, live, best, _ = _loop(going_on, body, length, live, _nothing_finished(live), state)
    return tf.where(best["score"] > -math.inf, best["ids"], live["ids"][:, 0])


def huggingface_beam_search(
    step: Step,
    state: State,
    start_ids: tf.Tensor,
    length: int,
    beam_size: int,
    alpha: float | tf.Tensor,
    end_id: int,
    pad_id: int,
    restrict: Restriction,
    early_stopping: str,
) -> tf.Tensor:
    """Returns each row's best sequence, int32 (batch, length), as `transformers` finds it.

    A sequence finishes with the end id or at `length`, if it is then among the `beam_size` best,
    and scores its log-probability over `its length ** alpha`. Once a row has `beam_size` finished
    ones, it is done at once if `early_stopping` is "true". Otherwise it goes on while a live one
    would beat the worst of them: at its present length if "false", and at any length if "never".
    """

    def body(position: tf.Tensor, live: Tensors, done: Tensors, state: State) -> State:
        logits, state = step(live["last"], live["parents"], position, state)
        candidates = _candidates(live, logits, start_ids, position, restrict)
        size = tf.cast(position + 1, tf.float32)
        ended = (candidates["last"] == end_id) | (position + 1 == length)
        counts = ended & (tf.range(2 * beam_size) < beam_size) & done["is_open"]
        counts &= candidates["scores"] > _IMPOSSIBLE / 2
        final_scores = tf.where(counts, candidates["scores"] / size**alpha, -math.inf)
        scores, _ = _best(tf.concat([done["scores"], final_scores], 1), beam_size)
        live, worst = _survivors(candidates, ended), scores[:, -1:]
        if early_stopping == "never":
            size = tf.where(alpha > 0, float(length), size)
        is_open = done["is_open"] & (live["scores"][:, :1] / size**alpha > worst)
        if early_stopping == "true":
            is_open &= worst == -math.inf
        done = _improved(done, candidates, final_scores) | {"scores": scores, "is_open": is_open}
        return position + 1, live, done, state

    def going_on(_: tf.Tensor, __: Tensors, done: Tensors, ___: State) -> tf.Tensor:
        return tf.reduce_any(done["is_open"])

    live = _first_beams(start_ids, beam_size, length, pad_id)
    done = _nothing_finished(live) | {
        "scores": tf.zeros_like(live["scores"]) - math.inf,
        "is_open": tf.ones_like(live["scores"][:, :1], tf.bool),
    }
    return _loop(going_on, body, length, live, done, state)[2]["ids"]
