"""`recompute_grad`: trade a second run of a function for the memory of its intermediates."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.replay.context import may_recompute, new_context
from bigbird_ckpt.recompute.replay.region import Region
from bigbird_ckpt.recompute.runtime import hooks, internals

_F = TypeVar("_F", bound=Callable[..., Any])


@internals.unconverted
def recompute_grad(f: _F, seed: Any = None) -> _F:
    """Returns a function like `f` that keeps only its inputs for the backward pass.

    The backward pass runs `f` again. It sees the same random numbers and variable values, and
    changes no variable, metric or loss. Python side effects do run twice; `get_recompute_context`
    tells the passes apart. What cannot be replayed raises `RecomputeError` when the gradient is
    taken.

    Args:
        f: Any function or Keras layer, with any arguments and results.
        seed: What `get_recompute_context().seed` gives in both passes. Random by default.

    Example:
        >>> x = tf.ones([4])
        >>> with tf.GradientTape() as tape:
        ...     tape.watch(x)
        ...     y = recompute_grad(lambda x: tf.nn.dropout(x, 0.5))(x)
        >>> bool(tf.reduce_all(tape.gradient(y, x) == y))
        True
    """
    if not callable(f):
        raise TypeError(f"recompute_grad needs a function or a layer, not {f!r}.")
    name = repr(getattr(f, "name", None) or getattr(f, "__qualname__", None) or f)

    @functools.cache
    def as_layer() -> Any:
        from bigbird_ckpt.recompute.layers.wrapper import Recompute  # which is built on this module

        if isinstance(f, keras.layers.Layer):
            return Recompute(f)
        warnings.warn(
            f"{name} was called on symbolic Keras tensors, so the model holds its layers as they "
            "are and recomputes nothing. Use Recompute(layer) or enable_recomputation(model).",
            stacklevel=3,
        )
        return f

    @internals.unconverted
    @functools.wraps(f, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, keras.KerasTensor) for x in tf.nest.flatten([args, kwargs])):
            return as_layer()(*args, **kwargs)
        return run_region(internals.autograph_like_caller(f), args, kwargs, name, seed, source=f)

    return cast(_F, recomputed)


def is_training(kwargs: dict[str, Any]) -> bool:
    """Tells whether a layer called with these keywords trains, by its own word or its caller's."""
    training = kwargs.get("training")
    if training is None:
        training = getattr(internals.copy_keras_scopes()[1], "training", None)
    return training is not None and training is not False


@internals.unconverted
def run_region(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    name: str,
    seed: Any = None,
    source: Any = None,
    training: bool = True,
) -> Any:
    """Calls a function as a region, or plainly where no backward pass can follow.

    A graph can be differentiated after it is traced, so there only `training` False, with no tape
    in sight, counts as inference. Forward mode keeps no activations and needs no region.
    """
    context = new_context(seed)
    may_follow = internals.is_recording() or (training and not tf.executing_eagerly())
    # Inside a region, both of its passes must run the same ops.
    if (may_follow or hooks.any_active()) and may_recompute():
        return Region(function, name, context, source).forward(args, kwargs)
    with context:
        return function(*args, **kwargs)
