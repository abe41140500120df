"""Updates that overwrite a weight and its state, with no temporary of their size."""

import functools
import math
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.runtime.xla_tuning import compiled_once, has_accelerator

# rule(values, gradient, numbers) returns the new values of a weight and of its state.
Rule = Callable[[list[tf.Tensor], tf.Tensor, dict[str, tf.Tensor]], Sequence[tf.Tensor]]

_COMPILED_FROM = 2**16  # values. A smaller weight's temporaries cost less than a compilation.


def update_in_place(
    rule: Rule,
    variables: Sequence[tf.Variable | keras.Variable],
    gradient: tf.Tensor | tf.IndexedSlices,
    numbers: dict[str, tf.Tensor],
) -> None:
    """Applies a rule to a weight, which comes first in `variables`, and to its state.

    For a large weight XLA compiles the rule, once for each shape. Under a strategy, call it from
    an optimizer's `update_step`, where a variable stands for one replica's copy.
    """
    stored = [v.value if isinstance(v, keras.Variable) else v for v in variables]
    specs = tuple(tf.TensorSpec(v.shape, v.dtype) for v in stored)
    dense = tf.cast(tf.convert_to_tensor(gradient), specs[0].dtype)
    is_compiled = math.prod(specs[0].shape) >= _COMPILED_FROM
    # Outside XLA, a GPU cannot gather or scatter bytes.
    is_compiled |= has_accelerator() and any(spec.dtype.size == 1 for spec in specs)
    update = _compiled(rule, specs) if is_compiled else functools.partial(_apply, rule, specs)
    update([v.handle for v in stored], dense, numbers)


def _apply(
    rule: Rule,
    specs: Sequence[tf.TensorSpec],
    handles: list[tf.Tensor],
    gradient: tf.Tensor,
    numbers: dict[str, tf.Tensor],
) -> None:
    values = [
        tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype), spec.shape)
        for handle, spec in zip(handles, specs, strict=True)
    ]
    for handle, value in zip(handles, rule(values, gradient, numbers), strict=True):
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)


@functools.lru_cache(maxsize=256)
def _compiled(rule: Rule, specs: tuple[tf.TensorSpec, ...]) -> Callable[..., None]:
    return compiled_once(lambda *tensors: _apply(rule, specs, *tensors))
