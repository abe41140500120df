"""Choosing a run's recompute policy from its budget, and a leaner one when memory runs short."""

import logging

import keras
import tensorflow as tf

from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.core.model_base import BigBirdModel, backbone_of
from bigbird_ckpt.layers import costs
from bigbird_ckpt.recompute.planning import planner
from bigbird_ckpt.recompute.planning.cost_model import Prediction, Workload, predict
from bigbird_ckpt.recompute.planning.planner import MIB, BudgetError, needed
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.task import Task

_log = logging.getLogger(__name__)
_RETREAT = 0.7  # of the step memory that proved too much


def backbone(task: Task, model: keras.layers.Layer) -> BigBirdModel:
    """Returns the BigBird inside a task's model, set to plan for the trainer's gradients."""
    found = backbone_of(model)
    found.word_gradient = task.word_gradient
    return found


def step_size(settings: Settings) -> costs.Size:
    """Returns the size of one forward and backward pass."""
    target_length = settings.params.get("max_decoder_length", 0)
    return costs.Size(settings.micro_batch_size, settings.data.max_encoder_length, target_length)


def gradient_copies(settings: Settings) -> int:
    """Several passes for one update hold the sum so far beside a pass's own gradients."""
    own = settings.optimizer
    return (
        2
        if own.train_batch_size * own.gradient_accumulation_steps > settings.micro_batch_size
        else 1
    )


class Pressure:
    """Sets a model's policy. Make it once the optimizer's state exists.

    Raises:
        BudgetError: If the run has a budget that no policy meets.
    """

    def __init__(self, task: Task, model: keras.layers.Layer, layout: Layout) -> None:
        """The budget is each device's. The devices of a CPU share the machine's memory."""
        settings = task.settings
        self._sharers = 1 if tf.config.get_visible_devices("GPU") else layout.devices
        self._task, self._model, self._size = task, model, step_size(settings)
        self._reserved = gradient_copies(settings) * costs.weight_bytes(task.trained_weights(model))
        self._held = planner.held_memory()
        self._planned: Prediction | None = None
        if settings.policy.memory_budget:
            if layout.devices % layout.ranks.size:
                raise ValueError(
                    "Ranks in different workers could plan recompute_memory_budget differently; "
                    "give the flags that `bigbird-ckpt plan` chooses."
                )
            planner.warn_if_compiled(bool(settings.memory.jit_compile))
            budget = backbone(task, model).policy.memory_budget
            self._adopt(
                planner.choose(
                    self._workload(), budget if isinstance(budget, int) else self._room()
                )
            )
            _log.info("Planned %s.", self._described())

    def after_out_of_memory(self) -> bool:
        """Moves to a leaner policy. Returns False if there is none."""
        try:
            now = predict(self._workload(), backbone(self._task, self._model).policy)
            return self._retreat(now, int(needed(now) * _RETREAT), "Out of memory")
        except tf.errors.ResourceExhaustedError:  # there is no room to measure a plain layer
            model = backbone(self._task, self._model)
            if model.policy.is_tiled:
                return False
            model.policy = RecomputePolicy("tiled", offload=model.policy.offload)
            _log.warning("Out of memory; going on with %s.", model.policy)
            return True

    def before_step(self) -> bool:
        """In a run with a budget, moves to a leaner policy if other programs took its memory."""
        if self._planned is None or (room := self._room()) >= needed(self._planned):
            return False
        if self._retreat(
            self._planned, room, f"Only {max(room, 0) // MIB} MiB are left for a step"
        ):
            return True
        self._planned = None  # nothing is leaner, so there is no use in looking again
        return False

    def _workload(self) -> Workload:
        return backbone(self._task, self._model).workload(self._size)

    def _room(self) -> int:
        """What the process has taken since the start is its steps' memory, and will be reused."""
        free = planner.free_memory() + max(planner.held_memory() - self._held, 0)
        return free // self._sharers - self._reserved

    def _retreat(self, now: Prediction, budget: int, cause: str) -> bool:
        try:
            chosen = planner.choose(self._workload(), budget)
        except BudgetError as error:
            chosen = planner.choose(self._workload(), error.smallest)
        if needed(chosen) >= needed(now):
            return False
        self._adopt(chosen)
        _log.warning("%s; going on with %s.", cause, self._described())
        return True

    def _adopt(self, chosen: Prediction) -> None:
        model = backbone(self._task, self._model)
        model.policy = planner.with_offload(chosen.policy, model.policy.offload)
        self._planned = chosen

    def _described(self) -> str:
        assert self._planned is not None
        return f"{self._planned.policy}, for about {self._planned.memory / MIB:,.0f} MiB a step"
