"""The Python-side state that a function saw, put back for its replay."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.replay.bindings import Bindings
from bigbird_ckpt.recompute.runtime import internals


class Surroundings:
    """A snapshot of outer Python variables, Keras' scopes, the device and the replica.

    By the backward pass a loop variable has moved on and all those scopes have closed.

    Attributes:
        masks: Captured tensors, each with the Keras mask that it had. Attention layers remove them.
    """

    def __init__(self, function: Any) -> None:
        self._bindings = Bindings(function)
        self.masks: list[tuple[tf.Tensor, Any]] = []
        self._scopes = internals.copy_keras_scopes()
        self._device = internals.current_device()
        self._replica = (
            tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
        )

    def forget_own_changes(self) -> None:
        """Leaves to the function the variables that it has just assigned itself."""
        self._bindings.forget_changed()

    @contextlib.contextmanager
    def restored(self) -> Iterator[Callable[..., Any]]:
        """Runs the block in the surroundings of the snapshot, and gives the function to call."""
        with contextlib.ExitStack() as stack:
            for tensor, mask in self.masks:
                stack.callback(internals.set_keras_mask, tensor, internals.get_keras_mask(tensor))
                internals.set_keras_mask(tensor, mask)
            stack.enter_context(internals.keras_scopes(self._scopes))
            if (
                self._replica is not None
                and self._replica is not tf.distribute.get_replica_context()
            ):
                stack.enter_context(self._replica)
            if self._device:
                stack.enter_context(tf.device(self._device))
            yield self._bindings.rebound()
