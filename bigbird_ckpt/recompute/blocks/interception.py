"""Taking over the calls of chosen Keras layers that other code makes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import hooks, internals

# run(layer, the function that calls it, args, kwargs)
RunLayer = Callable[[keras.Layer, Callable[..., Any], Sequence[Any], dict[str, Any]], Any]


@contextlib.contextmanager
def intercepting(
    is_chosen: Callable[[keras.Layer], bool],
    run: RunLayer,
    before_others: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Has `run` make each outermost call of a chosen layer, unless it only works out shapes.

    Args:
        is_chosen: Is asked about every layer that is called, also inside a chosen one.
        run: Makes the call, and returns its result.
        before_others: Is called before each other call that is not inside a chosen layer.
    """
    is_inside = False

    def call(proceed: hooks.Hook, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if not is_chosen(layer) or is_inside or _is_symbolic(args, kwargs):
            if not is_inside:
                before_others()
            return proceed(layer, *args, **kwargs)
        is_inside = True
        try:
            return run(layer, functools.partial(proceed, layer), args, kwargs)
        finally:
            is_inside = False

    with hooks.hooked(keras.Layer, "__call__", call):
        yield


def _is_symbolic(*arguments: Any) -> bool:
    return internals.in_symbolic_call() or any(
        isinstance(x, keras.KerasTensor) for x in tf.nest.flatten(arguments)
    )
