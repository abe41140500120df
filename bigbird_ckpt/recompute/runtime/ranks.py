"""Tensor-parallel ranks: consecutive replicas of a `tf.distribute` strategy that share a batch.

Every rank runs the same program. They exchange tensors through TensorFlow's collective ops, which
need a traced function.
"""

import collections
import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.gradients import attach_gradient
from bigbird_ckpt.recompute.runtime.tensor_types import Gradient

_FIRST_KEY = 2**30  # tf.distribute counts its own keys from 1
_SERIALS = itertools.count()


class Ranks:
    """How a strategy's replicas form groups.

    Attributes:
        size: Ranks in a group.
        distributes: Whether each keeps only its share of a region's saved input.
        replicas: All the strategy's replicas. With none, one rank is being measured on its own.
        first: The number of this process's first replica.
        timeout: Seconds to wait for the others, or 0 for no limit.
    """

    def __init__(
        self,
        size: int = 1,
        distributes: bool = False,
        replicas: int = 0,
        first: int = 0,
        timeout: float = 0,
    ) -> None:
        self.size, self.distributes = size, distributes
        self.replicas, self.first, self.timeout = replicas, first, timeout
        self._serial = next(_SERIALS) if replicas and size > 1 else 0
        self._calls: collections.Counter[int] = collections.Counter()

    @property
    def replica(self) -> int:
        """The number of the replica that is being traced, or whose variable is being updated."""
        if not self.replicas:
            return 0
        if (context := tf.distribute.get_replica_context()) is None:
            return self.first + internals.updated_replica()
        return int(tf.get_static_value(context.replica_id_in_sync_group))

    @property
    def rank(self) -> int:
        return self.replica % self.size if self.size > 1 else 0

    def channel(self, across_groups: bool = False) -> dict[str, Any] | None:
        """Names the next exchange within this group, or among this rank of all groups.

        All ranks trace the same calls in the same order, so counting gives each the same name.
        """
        if not self.replicas:
            return None
        replica = self.replica
        group = self.replicas + self.rank if across_groups else replica // self.size
        self._calls[replica] += 1
        return {
            "group_size": self.replicas // self.size if across_groups else self.size,
            "group_key": _FIRST_KEY + self._serial * 2**16 + group,
            "instance_key": _FIRST_KEY + self._calls[replica] * 2 * self.replicas + group,
            "timeout_seconds": self.timeout,
        }

    def all_reduce(self, x: tf.Tensor, across_groups: bool = False) -> tf.Tensor:
        """Adds `x` up over the group, or over this rank of all groups. It has no gradient."""
        return exchange(x, self.channel(across_groups))

    def all_gather(self, share: tf.Tensor) -> tf.Tensor:
        """Returns the ranks' shares along axis 0. It has no gradient."""
        return exchange(share, self.channel(), gather=True)

    def reduce_from_ranks(self, x: tf.Tensor) -> tf.Tensor:
        """Adds up the ranks' partial results. Each then has the whole gradient."""
        with internals.stop_recording():
            result = self.all_reduce(x)
        return attach_gradient([result], [x], lambda grads: grads)[0]

    def copy_to_ranks(self, x: tf.Tensor) -> tf.Tensor:
        """Returns a tensor that all ranks have, for use in a split part: gradients are added up."""
        channel = self.channel()

        def backward(grads: Sequence[Gradient]) -> list[tf.Tensor]:
            return [exchange(tf.convert_to_tensor(grads[0]), channel)]

        return attach_gradient([x], [x], backward)[0]


@hooks.hookable
def exchange(x: tf.Tensor, channel: dict[str, Any] | None, gather: bool = False) -> tf.Tensor:
    """Runs one collective op. A region runs it again in its replay, and keeps nothing of it."""
    if channel is None or channel["group_size"] == 1:
        return tf.identity(x)
    channel = channel | {"ordering_token": [_token(internals.current_device())]}
    # Auto-clustering must leave it out, since XLA's collectives do not span CPU devices.
    with tf.xla.experimental.jit_scope(compile_ops=False):
        if gather:  # The op has no bfloat16 kernel, but it only moves bits.
            bits = tf.bitcast(x, tf.float16) if x.dtype == tf.bfloat16 else x
            return tf.bitcast(tf.raw_ops.CollectiveGatherV2(input=bits, **channel), x.dtype)
        wide = tf.cast(x, tf.float32) if x.dtype.size < 4 else x
        total = tf.raw_ops.CollectiveReduceV2(input=wide, merge_op="Add", final_op="Id", **channel)
        return tf.cast(total, x.dtype)


@functools.cache
def _token(device: str) -> tf.Tensor:
    """Orders one device's exchanges. Without it `tf.function` chains all devices', which hangs."""
    with tf.init_scope(), tf.device(device):
        # An int32 variable would be kept on the host, away from a GPU's collective ops.
        return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="bigbird_ckpt_order")


class _Simulation(threading.local):
    ranks: Ranks | None = None


_ALONE, _SIMULATION = Ranks(), _Simulation()
_BY_STRATEGY: "weakref.WeakKeyDictionary[Any, Ranks]" = weakref.WeakKeyDictionary()


def assign_ranks(strategy: tf.distribute.Strategy, ranks: Ranks) -> None:
    """Makes `ranks` the current ones in the strategy's scope and replicas."""
    _BY_STRATEGY[strategy.extended] = ranks


def current_ranks() -> Ranks:
    """Returns the ranks that the calling code is one of."""
    return _SIMULATION.ranks or _BY_STRATEGY.get(tf.distribute.get_strategy().extended, _ALONE)


@contextlib.contextmanager
def simulated_rank(size: int, distributes: bool = False) -> Iterator[None]:
    """Builds or runs one rank with no others, to measure it. Its results mean nothing."""
    before, _SIMULATION.ranks = _SIMULATION.ranks, Ranks(size, distributes)
    try:
        yield
    finally:
        _SIMULATION.ranks = before
