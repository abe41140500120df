"""Recomputed regions of pure functions, with each pass compiled by XLA on its own."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.replay import effects
from bigbird_ckpt.recompute.replay.offload import HostCopy, offload_marked
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.gradients import RecomputeError, attach_gradient, delayed_until
from bigbird_ckpt.recompute.runtime.tensor_types import Gradient
from bigbird_ckpt.recompute.runtime.xla_tuning import compiled_once, unclustered
from bigbird_ckpt.recompute.tiling.higher_orders import UntiledPass, captured, differentiable_again
from bigbird_ckpt.recompute.tiling.tiles import Tensors, is_untiled

# function(settings, inputs, weights, constants)
PureFunction = Callable[[Any, Tensors, Tensors, Tensors], tf.Tensor]


class CompiledRegion:
    """A pure function whose backward pass recomputes it from its arguments.

    Call it with `(inputs, weights, constants)`, three dictionaries of tensors. The first two get
    gradients. Weights are arguments, so that layers of one shape share one compilation.
    """

    def __init__(self, function: Callable[[Tensors, Tensors, Tensors], tf.Tensor]) -> None:
        def gradients(
            variable: tuple[Tensors, Tensors, tf.Tensor], constants: Tensors
        ) -> list[Gradient]:
            inputs, weights, grad = variable
            with internals.recording():
                with tf.GradientTape(watch_accessed_variables=False) as tape:
                    tape.watch(
                        [x for x in (*inputs.values(), *weights.values()) if x.dtype.is_floating]
                    )
                    output = function(inputs, weights, constants)
                results = tape.gradient(output, tf.nest.flatten([inputs, weights]), grad)
            # Tiles add a sparse gradient up, and their replay must give the same kind.
            return [None if x is None else tf.convert_to_tensor(x) for x in results]

        self._function, self._replay = function, UntiledPass(gradients)
        self._forward = tf.function(function, jit_compile=True, autograph=False)
        self._backward = compiled_once(gradients)

    def __call__(self, inputs: Tensors, weights: Tensors, constants: Tensors) -> tf.Tensor:
        if is_untiled():
            return self._function(inputs, weights, constants)
        with internals.stop_recording():
            forward = self._forward.get_concrete_function(inputs, weights, constants)
            with unclustered():
                output = forward(inputs, weights, constants)
        _check_pure(forward)
        sources = tf.nest.flatten([inputs, weights])
        offloaded = offload_marked(list(inputs.values()))
        saved = {name: offloaded.get(internals.tensor_id(x), x) for name, x in inputs.items()}
        copies = list(offloaded.values())
        if internals.in_control_flow():
            saved, weights, constants = captured((saved, weights, constants))

        def backward(grads: list[Gradient]) -> list[Gradient]:
            grad = tf.convert_to_tensor(grads[0])
            back = {n: x.fetch([grad]) if isinstance(x, HostCopy) else x for n, x in saved.items()}
            late = [back, constants]
            if internals.in_xla_context():  # both passes end up in one program
                late = tf.nest.pack_sequence_as(late, delayed_until([grad], tf.nest.flatten(late)))
            arguments = (late[0], weights, grad), late[1]
            if internals.in_control_flow():  # A compiled call would capture them wrongly.
                arguments = captured(arguments)
            with internals.stop_recording():
                results = self._backward(*arguments)
            variable = back, weights, grad
            return differentiable_again(
                results, self._replay, variable, constants, returned, copies
            )

        (attached,) = attach_gradient([output], sources, backward)
        returned = [internals.tensor_id(attached)]
        return attached


def _check_pure(function: Any) -> None:
    """What bypasses the arguments would lose its gradient, or act again in the backward pass."""
    outside = [
        x for x in function.captured_inputs if x.dtype == tf.resource or internals.is_watched([x])
    ]
    stateful = effects.stateful_ops(tf.compat.as_str(function.name))
    if outside or stateful:
        names = [variable.name for variable in function.graph.variables] or stateful or outside
        raise RecomputeError(
            f"Cannot tile a function that uses {names[0]}, which is neither an input nor a Keras "
            "weight of the tiled layer. Use recompute_granularity='full', or Recompute(layer)."
        )


@functools.lru_cache(maxsize=128)
def compiled_region(function: PureFunction, settings: Hashable) -> CompiledRegion:
    """Returns the one `CompiledRegion` of `function` with these settings as its first argument."""
    return CompiledRegion(lambda *tensors: function(settings, *tensors))
