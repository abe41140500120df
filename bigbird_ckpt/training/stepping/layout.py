"""Where a run's work goes: to which devices and workers, and which rows to each."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.run import DeviceSettings
from bigbird_ckpt.recompute.runtime import device_errors, internals, shards
from bigbird_ckpt.recompute.runtime.ranks import Ranks, assign_ranks
from bigbird_ckpt.recompute.tiling.program_cache import compiling_every_shape
from bigbird_ckpt.training.stepping.strategies import choose_strategy
from bigbird_ckpt.training.task import Batch

_log = logging.getLogger(__name__)
_LOST = (
    *(tf.errors.UnavailableError, tf.errors.DeadlineExceededError, tf.errors.AbortedError),
    *(tf.errors.CancelledError, tf.errors.FailedPreconditionError, tf.errors.InternalError),
)


class Layout:
    """Devices form groups of tensor-parallel ranks. Each group trains one copy of the model.

    Attributes:
        devices: The number of devices in this process.
        copies: The number of groups in all processes.
        own_copies: Those of which this process has a device.
        is_chief: Whether this is the one process that writes.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy | None = None,
        worker: int = 0,
        ranks: int = 1,
        distributes: bool = False,
        timeout: float = 0,
    ) -> None:
        self.strategy, self.is_chief, self._worker = strategy, worker == 0, worker
        self.devices = len(strategy.extended.worker_devices) if strategy else 1
        total = strategy.num_replicas_in_sync if strategy else 1
        if total % ranks:
            raise ValueError(
                f"--tensor_parallel_size is {ranks}, which does not divide the number of devices, "
                f"{total}. To try it on a CPU, give --num_cpu_devices={ranks}."
            )
        self.workers, self.copies = total // self.devices, total // ranks
        first = worker * self.devices
        self.ranks = Ranks(ranks, distributes, total, first, timeout * (self.workers > 1))
        self.own_copies = range(first // ranks, (first + self.devices - 1) // ranks + 1)

    @classmethod
    def from_settings(cls, settings: DeviceSettings) -> "Layout":
        """Call it before anything else uses TensorFlow's devices."""
        ranks, distributes = settings.tensor_parallel_size, settings.distribute_saved_activations
        layout = cls(*choose_strategy(settings), ranks, distributes, settings.worker_timeout)
        if layout.strategy:
            _log.info(
                "%s: %d data-parallel replicas x %d tensor-parallel ranks.",
                *(type(layout.strategy).__name__, layout.copies, ranks),
            )
        return layout

    def unsplit(self) -> "Layout":
        """Returns the same devices, each with a whole model."""
        return self if self.ranks.size == 1 else Layout(self.strategy, self._worker)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Variables made in this scope lie on all devices."""
        if self.strategy is None:
            return contextlib.nullcontext()
        assign_ranks(self.strategy, self.ranks)
        return self.strategy.scope()

    def split(self, batch: Batch) -> list[Batch]:
        """Cuts this process's rows into one batch for each copy, and returns each device's."""
        if self.devices == 1:
            return [batch]
        parts = list(zip(*(tf.split(field, len(self.own_copies)) for field in batch), strict=True))
        replicas = range(self.ranks.first, self.ranks.first + self.devices)
        return [parts[replica // self.ranks.size - self.own_copies.start] for replica in replicas]

    def on_devices(
        self, function: Callable[..., Any], compiled: bool, any_shape: bool = False
    ) -> Callable[..., list[Any]]:
        """Returns a traced function that takes, and gives, a list with an entry for each device.

        With `any_shape`, arguments whose shapes vary lead to one more trace, not to one for each.
        """
        strategy, function = self.strategy, compiling_every_shape()(function)
        if strategy is None:
            alone = tf.function(
                function, jit_compile=compiled, autograph=False, reduce_retracing=any_shape
            )
            internals.allow_retracing(alone)  # once for each length of a pass
            return lambda *lists: [alone(*(values[0] for values in lists))]
        inner = tf.function(function, jit_compile=True) if compiled else function

        @tf.function(autograph=False, reduce_retracing=any_shape)
        def everywhere(*lists: Sequence[Any]) -> Any:
            assign_ranks(strategy, self.ranks)
            # Given a `tf.function`, the strategy would compile all replicas as one program.
            results = strategy.run(
                lambda *arguments: inner(*arguments), tuple(map(self._spread, lists))
            )
            parts = [strategy.experimental_local_results(x) for x in tf.nest.flatten(results)]
            # A result that is the same object on all devices comes only once.
            each = ([x[i % len(x)] for x in parts] for i in range(self.devices))
            return [tf.nest.pack_sequence_as(results, values) for values in each]

        internals.allow_retracing(everywhere)
        return everywhere

    def _spread(self, values: Sequence[Any]) -> Any:
        assert self.strategy is not None
        each = iter(values)
        return self.strategy.experimental_distribute_values_from_function(lambda _: next(each))

    def gathered(self, values: Sequence[Any]) -> np.ndarray:
        """Joins an array from each device of each worker along axis 0. All workers must call."""
        arrays = [np.asarray(value) for value in values]
        if self.strategy is None or self.workers == 1:
            return np.concatenate(arrays)
        # GPUs exchange neither booleans nor every kind of integer. Doubles hold all of ours.
        doubles = [array.astype(np.float64) for array in arrays]
        return shards.gather(self.strategy, doubles).astype(arrays[0].dtype)

    def of_workers(self, *numbers: float) -> np.ndarray:
        """Returns a row with each worker's numbers, once all have given theirs."""
        return self.gathered([np.array([numbers], np.float64)] * self.devices)[:: self.devices]

    @contextlib.contextmanager
    def watching_workers(self) -> Iterator[None]:
        """Explains the loss of a worker."""
        try:
            yield
        except _LOST as error:
            own = device_errors.is_out_of_memory(error), device_errors.installation_problem(error)
            if self.workers == 1 or any(own):
                raise
            raise ConnectionError(
                "Another worker has stopped, or has not answered within --worker_timeout "
                f"({type(error).__name__}). Start all workers again; they resume from the last "
                "checkpoint."
            ) from error
