"""Falling back to the layers inside a block that cannot be replayed as a whole."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.interception import RunLayer, intercepting
from bigbird_ckpt.recompute.replay.python_state import private_streams, private_traces
from bigbird_ckpt.recompute.replay.region import run_region
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.gradients import RecomputeError
from bigbird_ckpt.recompute.runtime.structures import map_tensors, tensors_in


def inner_blocks(layers: Sequence[keras.Layer]) -> list[keras.Layer]:
    """Lists the layers that hold other layers, among several layers or else inside a single one."""
    inside = layers if len(layers) > 1 else internals.sublayers(layers[0], recursive=False)
    return [layer for layer in inside if internals.sublayers(layer)]


def with_inner_blocks(
    function: Callable[..., Any], layers: Sequence[keras.Layer], run: RunLayer
) -> Callable[..., Any]:
    """Returns a function like `function` in which `run` makes each outermost call of `layers`."""
    wanted = set(map(id, layers))

    def whole(*args: Any, **kwargs: Any) -> Any:
        with intercepting(lambda layer: id(layer) in wanted, run):
            return function(*args, **kwargs)

    return whole


def replay_obstacle(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], name: str
) -> str | None:
    """Traces both passes of a region for trial, and returns why it cannot be replayed, if so."""
    given = tensors_in([args, kwargs])
    autocast, call, _ = internals.copy_keras_scopes()
    with contextlib.ExitStack() as stack:
        stack.enter_context(private_streams())
        stack.enter_context(private_traces())
        for x in given:  # attention layers remove the masks of their inputs
            stack.callback(internals.set_keras_mask, x, internals.get_keras_mask(x))
        stack.enter_context(hooks.suspended())
        stack.enter_context(internals.stop_recording())
        stack.enter_context(internals.keras_scopes([autocast, call, None]))
        stack.enter_context(keras.StatelessScope(initialize_variables=False))

        def passes() -> None:
            copies = map_tensors(tf.identity, (args, kwargs))
            floats = [x for x in tensors_in(copies) if x.dtype.is_floating]
            with tf.GradientTape() as tape:
                tape.watch(floats)
                result = run_region(function, copies[0], copies[1], name)
            tape.gradient([y for y in tensors_in(result) if y.dtype.is_floating], floats)

        try:
            with internals.FuncGraph("trial").as_default(), internals.recording():
                passes()
        except RecomputeError as error:
            return str(error).partition(": ")[2].partition(". ")[0]
        except Exception:  # It cannot be traced, which says nothing about its replay.
            return None
    return None
