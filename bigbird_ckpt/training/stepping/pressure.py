"""Choosing a run's recompute policy from its budget, and a leaner one when memory runs short."""

import functools
import logging

import keras
import tensorflow as tf

from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.models.backbone import Backbone, backbone_of
from bigbird_ckpt.recompute.planning import planner
from bigbird_ckpt.recompute.planning.cost_model import Prediction
from bigbird_ckpt.recompute.planning.planner import needed
from bigbird_ckpt.recompute.policies.budgets import PolicySearch, PolicyStep, under_policy
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime import capacity
from bigbird_ckpt.recompute.runtime.capacity import MIB
from bigbird_ckpt.recompute.runtime.ranks import Ranks
from bigbird_ckpt.training.stepping import gradient_sums
from bigbird_ckpt.training.stepping.guard import current_guard
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.task import Task

_log = logging.getLogger(__name__)
_RETREAT = 0.7  # of the step memory that proved too much
_SETTING = "recompute_memory_budget"


def policy_step(task: Task, model: keras.layers.Layer, ranks: Ranks) -> PolicyStep[RecomputePolicy]:
    """Describes one forward and backward pass of a run for the planner."""
    size, config = task.settings.micro_batch_size, task.settings.model
    ids, *rest = (tf.zeros([size, *shape], tf.int32) for shape in task.field_shapes())
    sample = (ids + (config.pad_id + 1) % config.vocab_size, *rest)
    forward = under_policy(backbone_of(model), lambda batch: task.loss(model, batch))
    weights = task.trained_weights(model)
    return PolicyStep(forward, weights, sample, RecomputePolicy, gradient_sums.compact, ranks)


def _gradient_copies(settings: Settings) -> int:
    """Activations may use the room of gradients that are still to come, but not that of sums."""
    return 1 if settings.takes_one_pass else 2


class Pressure:
    """Sets a model's policy. Make it once the optimizer's state exists.

    Attributes:
        task: The run's task. Under a `memory_limit` its micro-batches may shrink.

    Raises:
        BudgetError: If the run has a budget that no policy meets.
    """

    def __init__(self, task: Task, model: keras.layers.Layer, layout: Layout) -> None:
        """The budget is each device's. The devices of a CPU share the machine's memory."""
        settings = task.settings
        self._replicas_in_memory = 1 if tf.config.get_visible_devices("GPU") else layout.devices
        self.task, self._model, self._ranks = task, model, layout.ranks
        self._reserved = planner.reserved_bytes(
            task.trained_weights(model), _gradient_copies(settings), has_optimizer_state=True
        )
        self._held = capacity.held_memory()
        self._planned: Prediction[RecomputePolicy] | None = None
        if settings.policy.memory_budget:
            if layout.devices % layout.ranks.size:
                raise ValueError(
                    "Ranks in different workers could plan recompute_memory_budget differently; "
                    "give the flags that `bigbird-ckpt plan` chooses."
                )
            budget = settings.policy.memory_budget
            size = budget if isinstance(budget, int) else self._room()
            _log.info(
                "Planning for --%s, which measures the layers and may take minutes.", _SETTING
            )
            step = policy_step(task, model, self._ranks)
            step.compiled = bool(settings.memory.jit_compile) or planner.is_compiled()
            self._adopt(step.choose(size, _SETTING, self._search))
            _log.info("Planned %s.", self._described())

    def after_out_of_memory(self) -> bool:
        """Moves to a leaner policy. Returns False if there is none."""
        now = self._search.predict(self._backbone.policy)
        return self._retreat(now, int(needed(now) * _RETREAT), "Out of memory")

    def before_step(self) -> bool:
        """Moves to leaner settings if a limit is near, or other programs took a budget's memory."""
        if (guard := current_guard()) and (flags := guard.leaner_flags()):
            self.task = self.task.updated(**flags)
            self._backbone.policy = self.task.settings.policy
            _log.warning(
                "The process is close to --memory_limit; going on with %s, and %d example(s) in a "
                "pass.",
                *(self._backbone.policy, self.task.settings.micro_batch_size),
            )
            return True
        if self._planned is None or (room := self._room()) >= needed(self._planned):
            return False
        cause = f"Only {max(room, 0) // MIB} MiB are left for a step"
        if self._retreat(self._planned, room, cause):
            return True
        self._planned = None  # nothing is leaner, so there is no use in looking again
        return False

    @functools.cached_property
    def _backbone(self) -> Backbone:
        return backbone_of(self._model)

    @functools.cached_property
    def _search(self) -> PolicySearch[RecomputePolicy]:
        return policy_step(self.task, self._model, self._ranks).search()

    def _room(self) -> int:
        """What the process has taken since the start is its steps' memory, and will be reused."""
        free = capacity.free_memory() + max(capacity.held_memory() - self._held, 0)
        return free // self._replicas_in_memory - self._reserved

    def _retreat(self, now: Prediction[RecomputePolicy], budget: int, cause: str) -> bool:
        chosen = self._search.fastest(lambda prediction: needed(prediction) <= budget)
        if chosen.memory >= now.memory:
            return False
        self._adopt(chosen)
        _log.warning("%s; going on with %s.", cause, self._described())
        return True

    def _adopt(self, chosen: Prediction[RecomputePolicy]) -> None:
        self._backbone.policy = chosen.choice.with_offload(self._backbone.policy.offload)
        self._planned = chosen

    def _described(self) -> str:
        assert self._planned is not None
        size = self._planned.measured or self._planned.memory
        return f"{self._planned.choice}, for about {size / MIB:,.0f} MiB a step"
