"""Planning for a model whose stacks follow one policy, so that the answer can be given as flags."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.schedule import LayerPlan, Node, renumbered
from bigbird_ckpt.recompute.planning import cost_model, planner, trials
from bigbird_ckpt.recompute.planning.cost_model import Prediction, Workload
from bigbird_ckpt.recompute.planning.plan_store import PlanStore, Shapes
from bigbird_ckpt.recompute.planning.workloads import Progress, trace_workload
from bigbird_ckpt.recompute.policies import alternatives
from bigbird_ckpt.recompute.runtime.ranks import current_ranks, simulated_rank
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.recompute.tiling.tile_sizes import device

_QUICK = 1.0  # seconds for a layer, below which trying one more tile size costs little


class _Policy(Protocol):
    def schedules(self, layer_counts: Sequence[int], scatters: bool) -> list[tuple[Node, ...]]: ...


Policy = TypeVar("Policy", bound=_Policy)


class PolicySearch(Generic[Policy]):
    """Predicts a step under any policy, and finds the fastest policy within a size.

    Args:
        workload: The step.
        policy_class: Makes a policy from its options.
    """

    def __init__(self, workload: Workload, policy_class: Callable[..., Policy]) -> None:
        self.workload, self._policy_class = workload, policy_class
        self._predictions: dict[Policy, Prediction[Policy]] = {}
        self._candidates: dict[tuple[str, int | None], list[Prediction[Policy]]] = {}
        names: dict[int, set[str]] = {}
        for block in workload.blocks:
            names.setdefault(block.stack, set()).add(block.name)
        self.layer_counts = [len(stack) for stack in names.values()]

    def schedule(self, policy: Policy) -> list[Node]:
        """Lays a policy out over all the step's calls of blocks."""
        blocks, start = self.workload.blocks, 0
        schedules = policy.schedules(self.layer_counts, self.workload.ranks > 1) if blocks else []
        nodes: list[Node] = []
        while start < len(blocks):
            nodes += [renumbered(node, start) for node in schedules[blocks[start].stack]]
            start += self.layer_counts[blocks[start].stack]
        return nodes

    def predict(self, policy: Policy) -> Prediction[Policy]:
        """Returns the step's memory and time under a policy."""
        if policy not in self._predictions:
            nodes = self.schedule(policy)
            self._predictions[policy] = cost_model.predict(self.workload, nodes, policy)
        return self._predictions[policy]

    def candidates(self, lean: str, tile_size: int | None = None) -> list[Prediction[Policy]]:
        """Predicts the policies whose leanest layers have this granularity and tile size."""
        if (lean, tile_size) not in self._candidates:
            counts, blocks = self.layer_counts, self.workload.blocks
            options = list(alternatives.mixes(counts, lean, tile_size))
            if sum(block.joins for block in blocks):
                options += alternatives.groupings(max(counts), lean, tile_size)
            predictions = [self.predict(self._policy_class(**given)) for given in options]
            self._candidates[lean, tile_size] = predictions
        return self._candidates[lean, tile_size]

    def fastest(self, fits: Callable[[Prediction[Policy]], bool]) -> Prediction[Policy]:
        """Returns the fastest policy whose prediction `fits`, or else the leanest.

        The plain step counts as the fastest, and nothing else is measured if it fits.
        """
        options = [self.predict(self._policy_class())]
        if fits(options[0]) or not self.workload.blocks:
            return options[0]

        def best() -> Prediction[Policy]:
            by_time = sorted(options, key=lambda p: (p.seconds, p.memory))
            return next(filter(fits, by_time), min(by_time, key=lambda p: p.memory))

        tile_size = device().rows
        options += self.candidates("full") + self.candidates("tiled")
        if has_accelerator() or self.workload.blocks[-1].under(LayerPlan("tiled")).seconds < _QUICK:
            options += self.candidates("tiled", tile_size * 4)
        # Smaller tiles are slower, so they can only win against groups.
        if not fits(best()) or len(self.schedule(best().choice)) < len(self.workload.blocks):
            options += self.candidates("tiled", tile_size // 4)
        return best()

    def __call__(self, size: float) -> Prediction[Policy]:
        """Returns the fastest policy predicted to stay within `size` bytes, or else the leanest."""
        return self.fastest(lambda prediction: prediction.memory <= size)


@dataclasses.dataclass
class PolicyStep(Generic[Policy]):
    """A training step whose blocks follow a policy.

    Attributes:
        forward: Takes a policy and the sample, and returns the loss or else the outputs.
        weights: Those that get gradients.
        sample: Tensors or `tf.TensorSpec`s, in any structure.
        policy_class: Makes a policy from its options.
        finish: What the step does to each gradient.
        compiled: Whether XLA compiles the step.
    """

    forward: Callable[[Policy, Any], Any]
    weights: Sequence[keras.Variable]
    sample: Any
    policy_class: Callable[..., Policy]
    finish: Callable[[Any], Any] = lambda gradient: gradient
    ranks: Any = dataclasses.field(default_factory=current_ranks)
    compiled: bool = False

    def _under(self, policy: Policy) -> Callable[[Any], Any]:
        def gradients(sample: Any) -> Any:
            inputs = [x for x in tf.nest.flatten(sample) if x.dtype.is_floating]
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                loss = trials.stand_in_loss(self.forward(policy, sample))
            results = tape.gradient(loss, list(self.weights) or inputs)
            return [self.finish(gradient) for gradient in results if gradient is not None]

        return gradients

    def search(
        self, may_run: bool = True, progress: Progress = lambda _: None
    ) -> PolicySearch[Policy]:
        """Traces the step to find its blocks. Without `may_run`, none of them is measured."""
        with simulated_rank(self.ranks.size, self.ranks.distributes):
            step, most_to_run = self._under(self.policy_class("full")), math.inf if may_run else 0
            workload = trace_workload(step, self.sample, most_to_run, progress)
        return PolicySearch(workload, self.policy_class)

    def choose(
        self, budget: int, setting: str, search: PolicySearch[Policy] | None = None
    ) -> Prediction[Policy]:
        """Returns the fastest policy in `budget` bytes, as `planner.choose` does."""

        def trial(policy: Policy) -> int:
            return planner.trial_memory(self._under(policy), self.sample, self.compiled)

        if self.ranks.size > 1:  # A trial on one rank would wait for the others.
            return planner.choose(search or self.search(), budget, None, setting, self.compiled)
        return planner.choose(search or self.search(), budget, trial, setting, self.compiled)


def under_policy(owner: Any, call: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    """Returns a `PolicyStep.forward` that sets `owner.policy` for the time of `call(sample)`."""

    def forward(policy: Any, sample: Any) -> Any:
        before, owner.policy = owner.policy, policy
        try:
            return call(sample)
        finally:
            owner.policy = before

    return forward


def planned_policy(
    owner: keras.layers.Layer, policy: Any, step: PolicyStep[Any], setting: str, key: object = None
) -> Any:
    """Turns a policy with a budget into a definite one, once for each size of the step's sample.

    A plan also serves smaller inputs, and those of unknown size, such as a smaller last batch.

    Args:
        owner: The layer on which the plans are kept, under `key`.
        step: Its sample is a list of `tf.TensorSpec`s.
        setting: The name under which the user gave the budget.

    Raises:
        BudgetError: No policy fits.
        ValueError: The sample has unknown sizes, and nothing has been planned before.
    """

    def plan(shapes: Shapes) -> Any:
        sample = [
            tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, step.sample, strict=True)
        ]
        budget = planner.budget_bytes(policy.memory_budget, planner.reserved_bytes(step.weights))
        sized = dataclasses.replace(step, sample=sample, compiled=planner.is_compiled())
        return sized.choose(budget, setting).choice.with_offload(policy.offload)

    state = policy, tuple(map(id, step.weights)), planner.is_compiled()
    remedy = f"{setting} needs them. Call the model in training on its largest batch first."
    return PlanStore.of(owner, key).get(state, step.sample, plan, remedy)
