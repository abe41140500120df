"""Second and higher derivatives of tiled code.

TensorFlow cannot differentiate a tiled backward pass. So where a gradient is differentiated, the
pass that made it is replayed without tiles, in ordinary ops, and that replay is differentiated. The
same holds for the result in its turn, so each order keeps only its arguments. Nothing is traced
until such a derivative is asked for.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.replay.offload import HostCopy
from bigbird_ckpt.recompute.replay.watching import is_watching
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.gradients import (
    INNER_SOURCE,
    RecomputeError,
    attach_gradient,
    delayed_until,
    is_differentiable,
)
from bigbird_ckpt.recompute.runtime.structures import map_tensors, tensors_in
from bigbird_ckpt.recompute.runtime.tensor_types import Gradient
from bigbird_ckpt.recompute.tiling.tiles import untiled

_REFUSAL = "Cannot differentiate the gradient of a tiled or selectively recomputed layer: "
_OFFLOADED = (
    "its saved input was moved off its device, and no gradient leads back from that copy. Turn off "
    "offload_saved_activations and distribute_saved_activations."
)


class UntiledPass:
    """A backward pass that can be replayed in ordinary ops.

    Args:
        function: A pure function `function(variable, fixed)` that returns a list of gradients. Both
            arguments are structures of tensors. Only the floats in `variable` get a derivative.
    """

    def __init__(self, function: Callable[[Any, Any], list[Gradient]]) -> None:
        self._function = function

    @functools.cached_property
    def derivative(self) -> "UntiledPass":
        """This pass's own backward pass, whose `variable` adds the incoming gradients."""
        return UntiledPass(self._differentiated)

    @functools.cached_property
    def traced(self) -> Callable[[Any, Any], list[Gradient]]:
        """The pass as a `tf.function`, which all layers of one shape share.

        If its ops were copied into the step, the next layer's replay could start before it ends.
        """
        function = tf.function(
            self._function, autograph=False, experimental_attributes={"_noinline": True}
        )
        internals.allow_retracing(function)
        return function

    def _differentiated(self, arguments: tuple[Any, list[Gradient]], fixed: Any) -> list[Gradient]:
        # A tensor that is given in two places needs a derivative for each of them.
        variable, incoming = map_tensors(tf.identity, arguments)
        with untiled():
            results = _entries(self._function(variable, fixed))
        sources = _floats(variable)
        used = [n for n, y in enumerate(results) if y is not None and incoming[n] is not None]
        if not used:
            return [None] * len(sources)
        try:
            return tf.gradients([results[n] for n in used], sources, [incoming[n] for n in used])
        except LookupError as error:
            raise RecomputeError(
                f"{_REFUSAL}TensorFlow has no derivative of this order for one of its ops. Replace "
                f"that op, or use granularity='full' if this derivative does not need it. {error}"
            ) from error


def differentiable_again(
    results: list[Gradient],
    replay: UntiledPass,
    variable: Any,
    fixed: Any,
    outputs: Collection[int] = (),
    offloaded: Sequence[HostCopy] = (),
) -> list[Gradient]:
    """Returns the results of a backward pass, now differentiable through its replay.

    Args:
        results: What `replay` would give for `variable` and `fixed`, but made without any record.
        outputs: The ids of the tensors that the forward pass returned.
        offloaded: The copies from which the pass has fetched some of its arguments.
    """
    present = [n for n, y in enumerate(results) if y is not None]
    if not present:
        return results
    variable, fixed = captured((variable, fixed))
    count, anchors = len(results), [copy.anchor for copy in offloaded]

    def backward(grads: list[Gradient]) -> list[Gradient]:
        if anchors:
            raise RecomputeError(_REFUSAL + _OFFLOADED)
        if internals.gradient_sources().intersection(outputs):
            raise RecomputeError(_REFUSAL + INNER_SOURCE)
        incoming: list[Gradient] = [None] * count
        for number, grad in zip(present, grads, strict=True):
            incoming[number] = None if grad is None else tf.convert_to_tensor(grad)
        with internals.stop_recording():
            derivatives = replay.derivative.traced((_late(variable, incoming), incoming), fixed)
        return differentiable_again(
            derivatives, replay.derivative, (variable, incoming), fixed, outputs
        )

    sources, entries = _floats(variable) + anchors, _entries(results)
    # Telling which results are used takes an op for each, which only pays under an outer tape.
    # Inside a region, both of its passes must run the same ops.
    is_tracked = internals.is_watched(sources) or is_watching()
    attached = attach_gradient([entries[n] for n in present], sources, backward, is_tracked)
    again = list(results)
    for number, y in zip(present, attached, strict=True):
        if isinstance(old := results[number], tf.IndexedSlices):
            again[number] = tf.IndexedSlices(y, old.indices, old.dense_shape)
        else:
            again[number] = y
    return again


def captured(structure: Any) -> Any:
    """Returns tensors as the graph that is being traced has them, which may be from an outer one.

    The gradient of a function, branch or loop can read only the tensors of that very graph.
    """
    if not tf.inside_function():
        return structure
    return map_tensors(tf.compat.v1.get_default_graph().capture, structure)


def _floats(structure: Any) -> list[tf.Tensor]:
    return [x for x in tensors_in(structure) if is_differentiable(x)]


def _entries(grads: list[Gradient]) -> list[tf.Tensor | None]:
    return [grad.values if isinstance(grad, tf.IndexedSlices) else grad for grad in grads]


def _late(variable: Any, grads: list[Gradient]) -> Any:
    """Makes a replay wait for its gradients. A graph would otherwise hold all layers' at once.

    A number or a vector may set a size, which XLA must know as it compiles, so those do not wait.
    """
    if tf.executing_eagerly():
        return variable
    (ready,) = delayed_until(grads, [tf.constant(True)])

    def delayed(x: tf.Tensor) -> tf.Tensor:
        may_wait = x.dtype.is_floating and x.shape.rank not in (0, 1)
        return tf.where(ready, x, tf.zeros([], x.dtype)) if may_wait else x

    return map_tensors(delayed, variable)
