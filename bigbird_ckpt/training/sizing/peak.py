"""Predicts a run's peak memory from a model of one layer, so that the real one need not fit."""

import dataclasses
import math

import keras

from bigbird_ckpt.layers import costs
from bigbird_ckpt.layers.costs import Size
from bigbird_ckpt.optimizers.registry import optimizer_entry
from bigbird_ckpt.recompute.planning import calibration
from bigbird_ckpt.recompute.planning.calibration import Cost
from bigbird_ckpt.recompute.planning.cost_model import Workload, predict
from bigbird_ckpt.recompute.planning.planner import MIB
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime import heap
from bigbird_ckpt.recompute.runtime.ranks import simulated_rank
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.training.sizing import footprint
from bigbird_ckpt.training.stepping import pressure
from bigbird_ckpt.training.task import Task

# Measured as `docs/benchmarks.md` describes.
_LIBRARIES = 640 * MIB  # TensorFlow, Keras and this package, imported
_PROGRAMS, _PROGRAM_PER_LAYER = 300 * MIB, 8 * MIB  # traced and compiled
COMPILER = (
    280 * MIB
)  # what XLA takes during a tiled first step, and half of it for selective layers
_TOKENIZER_PER_PIECE = 800
_HEAP_GAPS = 0.1  # of the activations and gradients, that the allocator holds besides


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
        return sum(dataclasses.astuple(self))


def caveat() -> str | None:
    """Says what the prediction cannot know on this system, if anything."""
    if has_accelerator():
        return "Sizes are the device's. They come from one layer, and were not checked on a GPU."
    if not heap.can_trim():
        return (
            "What the runtime takes cannot be measured here. Its figure is that of Linux with "
            "glibc, so the peak may be further off."
        )
    return None


class Specimen:
    """A task's model with one layer in each stack, standing in for the whole."""

    def __init__(self, task: Task) -> None:
        settings = task.settings
        self.task, self.size, self.counts = task, pressure.step_size(settings), task.layer_counts()
        one = {"num_hidden_layers": 1, "num_decoder_layers": 1, **RecomputePolicy().to_params()}

        def build() -> keras.layers.Layer:  # in a thread of its own, where Keras' policy stays
            devices = settings.devices
            with simulated_rank(devices.tensor_parallel_size, devices.distribute_saved_activations):
                return task.updated(**one).build_model(seeds=False)

        model = calibration.run_isolated(build)
        self.backbone = pressure.backbone(task, model)
        self.held = costs.weight_bytes(model.weights)
        # Each weight of the whole model, as its path and the specimen's weight that it is like.
        self._weights = [(w.path, w) for w in model.weights if "/layer_0/" not in w.path]
        seen: set[int] = set()
        for stack, count in zip(self.backbone.stacks, self.counts, strict=True):
            own = [w for w in stack.weights if "/layer_0/" in w.path and id(w) not in seen]
            seen |= set(map(id, own))
            self._weights += [
                (w.path.replace("/layer_0/", f"/layer_{i}/"), w) for i in range(count) for w in own
            ]

    def workload(self, size: Size) -> Workload:
        counts = iter(self.counts)
        parts = self.backbone.workload(size, self.size).parts
        return costs.workload([p if isinstance(p, Cost) else [p[0]] * next(counts) for p in parts])

    def peak(self, policy: RecomputePolicy, size: Size, task: Task | None = None) -> Peak:
        """Predicts a run at this size. `task` may have another optimizer or micro-batch size."""
        own = (task or self.task).updated(**policy.to_params(), jit_compile=False)
        releases = (
            own.settings.releases_gradients and own.settings.devices.tensor_parallel_size == 1
        )
        workload = dataclasses.replace(self.workload(size), releases_gradients=releases)
        found = self.around(predict(workload, policy).memory, size, own)
        share = 1.0 if policy.is_tiled else 0.5 * ("selective" in policy.kinds)
        share *= not (has_accelerator() or footprint.compiles_ahead(own.settings))
        return dataclasses.replace(
            found,
            runtime=found.runtime + int(share * COMPILER),
            gradients=0 if releases else found.gradients,
        )

    def around(self, activations: int, size: Size, task: Task | None = None) -> Peak:
        """Adds the other parts to a step's memory. The table of positions grows to fit."""
        settings, embeder = (task or self.task).settings, self.backbone.embeder

        def shape(weight: keras.Variable) -> tuple[int, ...]:
            rows, *rest = weight.shape
            return (
                max(size.length, rows) if weight is embeder.position_embeddings else rows,
                *rest,
            )

        trained = [w for path, w in self._weights if w.trainable and not self.task.is_frozen(path)]
        copies = pressure.gradient_copies(settings)
        gradients = sum(4 * math.prod(shape(weight)) for weight in trained)
        if any(w is embeder.word_embeddings for w in trained) and self._has_row_gradients():
            table, rows = costs.weight_bytes([embeder.word_embeddings]), size.batch * size.length
            gradients -= table - min(4 * rows * settings.model.hidden_size, table)
            activations = max(activations, table)  # the update makes that gradient dense
        is_scaled = settings.memory.precision == "mixed_float16"
        activations = max(activations, gradients * is_scaled)  # unscaling copies them
        runtime = _LIBRARIES + _PROGRAMS + _PROGRAM_PER_LAYER * sum(self.counts)
        runtime += _TOKENIZER_PER_PIECE * settings.model.vocab_size
        runtime += int(_HEAP_GAPS * (activations + copies * gradients))
        state_bytes = optimizer_entry(settings.optimizer.optimizer).state_bytes
        return Peak(
            0 if has_accelerator() else runtime,
            sum(4 * math.prod(shape(weight)) for _, weight in self._weights),
            copies * gradients,
            sum(state_bytes(shape(weight)) for weight in trained),
            activations,
        )

    def _has_row_gradients(self) -> bool:
        return self.task.word_gradient == "rows" and len(self.counts) == 1
