"""Keeping a region's saved inputs in host memory, or spread over ranks, between its passes."""

import contextlib
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.gradients import delayed_until
from bigbird_ckpt.recompute.runtime.ranks import Ranks, current_ranks
from bigbird_ckpt.recompute.runtime.structures import by_id, tensors_in
from bigbird_ckpt.recompute.runtime.tensor_types import Gradient
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator


class _Marked(threading.local):
    ids: frozenset[int] = frozenset()


_MARKED = _Marked()


@contextlib.contextmanager
def offloading(structure: Any) -> Iterator[None]:
    """Has the next region that starts in the block park those of its inputs that are listed."""
    before, _MARKED.ids = _MARKED.ids, frozenset(by_id(tensors_in(structure)))
    try:
        yield
    finally:
        _MARKED.ids = before


class HostCopy:
    """A tensor's copy on the host.

    Attributes:
        tensor: That copy.
        anchor: An empty tensor that, to a tape, depends on the original.
    """

    def __init__(self, x: tf.Tensor, home: str, host: str) -> None:
        self._home, self._host = home, host
        with hooks.suspended():
            self.anchor = tf.gather(x, tf.zeros([0], tf.int32))
        # Grappler would remove a plain identity, and the transfer with it.
        with tf.device(host), internals.stop_recording(), hooks.suspended():
            self.tensor = delayed_until([x], [x])[0]

    def fetch(self, grads: Sequence[Gradient]) -> tf.Tensor:
        """Returns the tensor on its own device, where it arrives only once `grads` exist."""
        with internals.stop_recording(), hooks.suspended():
            with tf.device(self._home):
                ready = delayed_until(grads, [tf.constant(True)])[0]
            with tf.device(self._host):
                late = tf.where(ready, self.tensor, tf.zeros([], self.tensor.dtype))
            with tf.device(self._home):
                return tf.identity(late)


class RankShare(HostCopy):
    """This rank's share of a tensor that all ranks have. Fetching gathers the shares."""

    def __init__(self, x: tf.Tensor, ranks: Ranks) -> None:
        self._ranks = ranks
        with hooks.suspended():
            self.anchor = tf.gather(x, tf.zeros([0], tf.int32))
        with internals.stop_recording(), hooks.suspended():
            self._shape = keras.ops.shape(x)
            flat = tf.pad(tf.reshape(x, [-1]), [[0, -math.prod(self._shape) % ranks.size]])
            # A slice would keep the whole tensor's buffer alive.
            self.tensor = tf.gather(tf.reshape(flat, [ranks.size, -1]), [ranks.rank])

    def fetch(self, grads: Sequence[Gradient]) -> tf.Tensor:
        with internals.stop_recording(), hooks.suspended():
            flat = tf.reshape(self._ranks.all_gather(delayed_until(grads, [self.tensor])[0]), [-1])
            return tf.reshape(flat[: math.prod(self._shape)], self._shape)


def offload_marked(inputs: Sequence[tf.Tensor]) -> dict[int, HostCopy]:
    """Parks the inputs that `offloading` listed, and returns them by id. Warns where it cannot."""
    marked = {key: x for key, x in by_id(inputs).items() if key in _MARKED.ids}
    _MARKED.ids = frozenset()
    if (ranks := current_ranks()).distributes:
        return {key: RankShare(x, ranks) for key, x in marked.items()}
    offloaded = {}
    for key, x in marked.items() if internals.is_recording() else ():
        scope = x.device if tf.executing_eagerly() else internals.current_device()
        home = tf.DeviceSpec.from_string(scope)
        on_cpu = home.device_type == "CPU" or (home.device_type is None and not has_accelerator())
        if internals.in_xla_context():
            _warn("XLA keeps a compiled step on one device. Set jit_compile=False")
        elif internals.in_control_flow():
            _warn("TensorFlow keeps what a loop or branch saves on its own device")
        elif on_cpu and not home.device_index:
            _warn("the layers run on the CPU, so their inputs are in host memory already")
        else:
            host = home.replace(device_type="CPU", device_index=0)
            offloaded[key] = HostCopy(x, home.to_string(), host.to_string())
    return offloaded


def _warn(cause: str) -> None:
    warnings.warn(f"offload_saved_activations has no effect: {cause}.", stacklevel=1)
