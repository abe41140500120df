"""Predicts a run's peak memory with the planner, without holding the whole model's weights."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.optimizers.registry import optimizer_entry
from bigbird_ckpt.recompute.planning import trials
from bigbird_ckpt.recompute.planning.cost_model import predict
from bigbird_ckpt.recompute.planning.workloads import Progress
from bigbird_ckpt.recompute.policies.budgets import PolicySearch
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime import heap, hooks
from bigbird_ckpt.recompute.runtime.capacity import MIB
from bigbird_ckpt.recompute.runtime.memory import weight_bytes
from bigbird_ckpt.recompute.runtime.ranks import Ranks, simulated_rank
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.training.sizing import footprint
from bigbird_ckpt.training.stepping import pressure
from bigbird_ckpt.training.stepping.passes import lengths_under_limit
from bigbird_ckpt.training.task import Task

# A first guess at what the process holds besides tensors. A run under a limit then watches itself.
_LIBRARIES = 640 * MIB  # TensorFlow, Keras and this package, imported
_PROGRAMS, _PROGRAM_PER_LAYER = 300 * MIB, 8 * MIB  # traced and compiled
_WINDOWS, _WINDOWS_PER_LAYER = 70 * MIB, 10 * MIB  # for their further passes; tiles share programs
_FURTHER_LENGTH = 0.5  # of the programs, for each further length of a pass
_COMPILER = 280 * MIB  # what XLA takes during a tiled first step; half of it for selective layers
_TOKENIZER_PER_PIECE = 800
_HEAP_GAPS = 0.1  # of the activations and gradients, that the allocator holds besides
_LONGER, _LEAST_LONGER = 4, 2048  # the second length, from which growth is read


@dataclasses.dataclass(frozen=True)
class Peak:
    """The parts of a process's peak, in bytes.

    Attributes:
        runtime: The libraries, the tokenizer, the compiled programs and the allocator's gaps. On
            an accelerator, where the peak is the device's, it is 0.
        gradients: 0 if each is freed at once, and counts among the activations.
        activations: The step memory, or the update's temporaries if those take more.
    """

    runtime: int
    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def total(self) -> int:
        """The sum of the parts."""
        return sum(dataclasses.astuple(self))


def caveat() -> str | None:
    """Says what the prediction cannot know on this system, if anything."""
    if has_accelerator():
        return "Sizes are the device's. They were not checked on a GPU."
    if not heap.can_trim():
        return (
            "What the runtime takes cannot be measured here. Its figure is that of Linux with "
            "glibc, so the peak may be further off."
        )
    return None


def _program_bytes(settings: Settings, layers: int) -> int:
    """Returns what a run's traced and compiled programs take, and the compiler while it works."""
    policy, size = settings.policy, _PROGRAMS + _PROGRAM_PER_LAYER * layers
    if settings.data.has_long_documents:
        size += _WINDOWS + _WINDOWS_PER_LAYER * layers * (policy.granularities != {"tiled"})
    further = len(lengths_under_limit(settings)) - 1 if settings.memory.memory_limit else 0
    compiling = 1.0 if policy.is_tiled else 0.5 * ("selective" in policy.granularities)
    compiles_in_a_step = further or not footprint.compiles_ahead(settings)
    return int(
        size * (1 + _FURTHER_LENGTH * further) + _COMPILER * compiling * bool(compiles_in_a_step)
    )


@contextlib.contextmanager
def _shared_storage() -> Iterator[None]:
    """Gives the matrices that are made in the block one buffer for each shape and dtype."""

    @functools.cache
    def value(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
        return tf.fill(shape, tf.constant(1e-3, dtype))

    def add_weight(proceed: hooks.Hook, layer: keras.Layer, *args: Any, **options: Any) -> Any:
        if len(options.get("shape") or ()) > 1 and len(args) < 2:
            options["initializer"] = lambda shape, dtype: value(tuple(shape), dtype)
        return proceed(layer, *args, **options)

    with hooks.hooked(keras.Layer, "add_weight", add_weight):
        yield


class Forecast:
    """Predicts runs of a task, from a model whose equal weights share their memory.

    Args:
        task: The run. Its policy plays no part.
        may_run: Whether blocks are run to measure them, or only traced.
        progress: Is told of each measurement as it starts.
    """

    def __init__(
        self, task: Task, may_run: bool = True, progress: Progress = lambda _: None
    ) -> None:
        devices = task.settings.devices
        self.task, self._may_run, self._progress = task, may_run, progress
        self._ranks = Ranks(devices.tensor_parallel_size, devices.distribute_saved_activations)

        def build() -> keras.layers.Layer:  # in a thread of its own, where Keras' policy stays
            with simulated_rank(self._ranks.size, self._ranks.distributes), _shared_storage():
                return task.updated(**RecomputePolicy().to_params()).build_model(seeds=False)

        self._model = trials.isolated(build)
        self._searches: dict[int, PolicySearch[RecomputePolicy]] = {}

    def search(self, task: Task | None = None) -> PolicySearch[RecomputePolicy]:
        """Returns the predictions for one pass. `task` may have another micro-batch size."""
        task = task or self.task
        if (size := task.settings.micro_batch_size) not in self._searches:
            step = pressure.policy_step(task, self._model, self._ranks)
            self._searches[size] = step.search(self._may_run, self._progress)
        return self._searches[size]

    def _activations(self, policy: RecomputePolicy, task: Task | None = None) -> int:
        """Returns the step memory if each block's gradients are freed at once."""
        search = self.search(task)
        workload = dataclasses.replace(search.workload, releases_gradients=True)
        return predict(workload, search.schedule(policy), policy).memory

    def peak(self, policy: RecomputePolicy, task: Task | None = None) -> Peak:
        """Predicts a run. `task` may have another optimizer or micro-batch size."""
        task = (task or self.task).updated(**policy.to_params(), jit_compile=False)
        settings, search = task.settings, self.search(task)
        trained, gradients = task.trained_weights(self._model), search.workload.gradients
        activations = search.predict(policy).memory
        if settings.releases_gradients and self._ranks.size == 1:
            activations, gradients = self._activations(policy, task), 0
        elif not settings.takes_one_pass:  # Each gradient goes into its sum at once.
            activations = self._activations(policy, task)
        if search.workload.gradients < weight_bytes(trained):  # the update makes rows dense
            activations = max(activations, *(weight_bytes([weight]) for weight in trained))
        if settings.memory.precision == "mixed_float16":  # unscaling copies them
            activations = max(activations, gradients)
        runtime = _LIBRARIES + _program_bytes(settings, sum(search.layer_counts))
        runtime += _TOKENIZER_PER_PIECE * settings.model.vocab_size
        runtime += int(_HEAP_GAPS * (activations + gradients))
        state_bytes = optimizer_entry(settings.optimizer.optimizer).state_bytes
        return Peak(
            0 if has_accelerator() else runtime,
            weight_bytes(self._model.weights),
            gradients,
            sum(state_bytes(tuple(weight.shape)) for weight in trained),
            activations,
        )

    @functools.cached_property
    def _at_two_lengths(self) -> tuple["Forecast", "Forecast"]:
        settings = self.task.settings
        length = max(_LONGER * settings.data.max_encoder_length, _LEAST_LONGER)
        positions = max(length, settings.model.max_position_embeddings)
        self._progress(f"Tracing the step at {length:,} tokens, to see how its memory grows.")
        longer = self.task.updated(max_encoder_length=length, max_position_embeddings=positions)
        return Forecast(self.task, may_run=False), Forecast(longer, may_run=False)

    def growth(self, policy: RecomputePolicy, task: Task | None = None) -> "Growth":
        """Returns how the peak under a policy changes with the size of a pass."""
        short, long = self._at_two_lengths
        lengths = [x.task.settings.data.max_encoder_length for x in (short, long)]
        ratio = max(long._activations(policy), 1) / max(short._activations(policy), 1)
        power = min(max(math.log(ratio) / math.log(lengths[1] / lengths[0]), 1), 2)
        fixed = [x.weights + x.optimizer for x in (short.peak(policy), long.peak(policy))]
        per_token = max(fixed[1] - fixed[0], 0) / (lengths[1] - lengths[0])
        return Growth(lengths[0], self._activations(policy, task), power, per_token)


@dataclasses.dataclass(frozen=True)
class Growth:
    """Activations grow in proportion to the batch, and with a `power` of the length.

    Attributes:
        length, activations: The size that was planned, and the bytes that it takes.
        per_token: What each further position adds in weights and their state.
    """

    length: int
    activations: int
    power: float
    per_token: float

    def added_to_step(self, length: int, batches: float = 1) -> float:
        """Returns the change in step memory at this length, and `batches` times the batch."""
        return self.activations * (batches * (length / self.length) ** self.power - 1)

    def added_to_peak(self, length: int, batches: float = 1) -> float:
        """Returns the change in the process's peak."""
        positions = self.per_token * max(length - self.length, 0)
        return (1 + _HEAP_GAPS) * self.added_to_step(length, batches) + positions
