"""`recompute_grad`: trade a second run of a function for the memory of its intermediates."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.running import run_block
from bigbird_ckpt.recompute.layers.wrapper import Recompute
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.replay.region import run_region
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.backends import require_tensorflow
from bigbird_ckpt.recompute.runtime.tensor_types import Index

_F = TypeVar("_F", bound=Callable[..., Any])


@internals.unconverted
def recompute_grad(
    f: _F, seed: Index | None = None, *, granularity: str = "full", tile_size: int | None = None
) -> _F:
    """Returns a function like `f` that keeps only its inputs for the backward pass.

    The backward pass runs `f` again. It sees the same random numbers and variable values, and
    changes no variable, metric or loss. Python side effects do run twice; `get_recompute_context`
    tells the passes apart. What cannot be replayed raises `RecomputeError` when the gradient is
    taken.

    Args:
        f: Any function or Keras layer, with any arguments and results.
        seed: What `get_recompute_context().seed` gives in both passes. Random by default.
        granularity: "full" recomputes the call whole. "tiled" also runs its attention and its
            position-wise ops a few positions at a time. That works for any code, such as that of a
            `tf.Module`, and `recomputation_report` takes the function that is returned.
        tile_size: The queries or tokens in a tile. The default suits the device, and results do not
            depend on it.

    Raises:
        TypeError: `f` cannot be called.
        ValueError: The other arguments are invalid or do not go together, or Keras does not
            run on TensorFlow.
        RecomputeError: When the gradient is taken: `f` cannot be replayed exactly.

    Example:
        >>> x = tf.ones([4])
        >>> with tf.GradientTape() as tape:
        ...     tape.watch(x)
        ...     y = recompute_grad(lambda x: tf.nn.dropout(x, 0.5))(x)
        >>> bool(tf.reduce_all(tape.gradient(y, x) == y))
        True
    """
    require_tensorflow("recompute_grad")
    if not callable(f):
        raise TypeError(f"recompute_grad needs a function or a layer, not {f!r}.")
    if granularity not in ("full", "tiled"):
        raise ValueError(f"granularity must be 'full' or 'tiled', not {granularity!r}.")
    if granularity == "tiled" and seed is not None:
        raise ValueError("seed has no effect with granularity='tiled'. Pass it in as an argument.")
    plan = RecomputePolicy.for_each_layer(granularity, tile_size).layer_plan
    name = repr(getattr(f, "name", None) or getattr(f, "__qualname__", None) or f)

    @functools.cache
    def as_layer() -> Callable[..., Any]:
        if isinstance(f, keras.layers.Layer):
            return Recompute(f, granularity, tile_size)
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
        convert = internals.autograph_like_caller()
        if plan is None or granularity == "full":
            return run_region(f, args, kwargs, name, seed, convert)
        block = Block.of(f) if isinstance(f, keras.Layer) else Block(name, convert(f), recomputed)
        return run_block(block, plan, args, kwargs, not tf.executing_eagerly())

    return cast(_F, recomputed)
