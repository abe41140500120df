"""What all loops over tiles share: the loop itself, its buffers of zeros, and its gradient sums."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import tensorflow as tf

from bigbird_ckpt.recompute.runtime.gradients import delayed_until
from bigbird_ckpt.recompute.runtime.tensor_types import Gradient, Index

Zeros = Callable[[Any, tf.DType], tf.Tensor]  # takes a shape and a dtype
_State = TypeVar("_State")


def repeat(
    step: Callable[[tf.Tensor, _State], _State],
    state: _State,
    end: Index,
    following: Callable[[Index], Index] = lambda index: index + 1,
    most_turns: Index | None = None,
) -> _State:
    """Runs `state = step(index, state)` from the index following -1, while that is below `end`."""

    def body(index: tf.Tensor, carried: _State) -> tuple[Index, _State]:
        results = step(index, carried)
        for before, after in zip(tf.nest.flatten(carried), tf.nest.flatten(results), strict=True):
            after.set_shape(before.shape)
        return following(index), results

    start = following(-1), state
    return tf.while_loop(
        lambda index, _: index < end,
        body,
        start,
        parallel_iterations=1,
        maximum_iterations=most_turns,
    )[1]


def unless_empty(tiles: tf.Tensor, loop: Callable[[], _State], state: _State) -> _State:
    """Returns the state that a loop ends with, or the one that it starts from if it has no tiles.

    XLA could not slice a replica's empty batch, and compiles only the chosen branch.
    """
    final = tf.switch_case(tf.cast(tiles > 0, tf.int32), [lambda: state, loop], name="tiles")
    return tf.nest.pack_sequence_as(state, tf.nest.flatten(final))


def zeros_after(tensors: Iterable[Gradient], ready: tf.Tensor | bool = True) -> Zeros:
    """Returns a `tf.zeros` that waits. XLA would fill all layers' buffers as a step starts."""
    zero = ~delayed_until(list(tensors), [tf.convert_to_tensor(ready)])[0]
    return lambda shape, dtype: tf.fill(shape, tf.cast(zero, dtype))


def add_gradient(total: tf.Tensor, grad: Gradient) -> tf.Tensor:
    """Adds a gradient to a running total, without making a sparse one dense."""
    if grad is None:
        return total
    if isinstance(grad, tf.IndexedSlices):
        values = tf.cast(grad.values, total.dtype)
        return tf.tensor_scatter_nd_add(total, grad.indices[:, None], values)
    return total + tf.cast(grad, total.dtype)
