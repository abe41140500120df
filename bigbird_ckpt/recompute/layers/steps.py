"""A user's training step as a function that returns its gradients and updates no weight."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.planning import trials
from bigbird_ckpt.recompute.replay.python_state import private_traces, python_state_kept
from bigbird_ckpt.recompute.runtime import hooks, internals

Gradients = list[tuple[keras.Variable, Any]]


def gradients_of_step(train_step: Callable[[Any], Any], data: Any) -> Gradients:
    """Runs a `train_step`, and returns what it gave its optimizers, which do nothing with it."""
    given: Gradients = []

    def apply(_: hooks.Hook, optimizer: Any, grads: Any, trainable_variables: Any = None) -> None:
        weights = trainable_variables or internals.optimized_variables(optimizer)
        given.extend(zip(weights, grads, strict=True))

    with (
        hooks.hooked(internals.BaseOptimizer, "apply", apply),
        hooks.hooked(keras.optimizers.LossScaleOptimizer, "apply", apply),
        private_traces(),
    ):
        train_step(data)
    return given


def gradients_of_call(
    model: keras.Layer, call: Callable[[], Any], inputs: Sequence[tf.Tensor] = ()
) -> Gradients:
    """Returns the gradients of a stand-in loss on the outputs of `call()` and the added losses.

    They are those of the trained weights, and then those of the `inputs`.
    """
    with tf.GradientTape() as tape:
        tape.watch(list(inputs))
        loss = trials.stand_in_loss([call(), model.losses])
    sources = [*model.trainable_weights, *inputs]
    return list(zip(sources, tape.gradient(loss, sources), strict=True))


@contextlib.contextmanager
def outside_the_step(model: keras.Layer) -> Iterator[None]:
    """Leaves the present trace and Keras' scopes, then restores added losses and Python's state."""
    with contextlib.ExitStack() as stack:
        for layer in (model, *internals.sublayers(model)):
            stack.callback(internals.save_losses(layer))
        stack.enter_context(
            python_state_kept([model, *internals.sublayers(model)], with_seeds=False)
        )
        stack.enter_context(tf.init_scope())
        stack.enter_context(hooks.suspended())
        stack.enter_context(internals.keras_scopes([None] * 3))
        yield


def make_variables(step: Callable[[Any], Any], sample: Any) -> None:
    """Traces a step, so that layers and metrics make their variables as in the first real one."""

    def run(sample: Any) -> None:
        step(sample)

    with internals.recording():  # `outside_the_step` pauses all tapes, the step's own too.
        tf.function(run).get_concrete_function(sample)
