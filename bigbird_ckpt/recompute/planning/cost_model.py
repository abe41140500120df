"""Predicting a step's memory and time from the costs of its parts."""

import dataclasses
from collections.abc import Callable, Sequence

from bigbird_ckpt.recompute.planning.calibration import Cost
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.policies.schedule import (
    LayerPlan,
    Node,
    Step,
    indices,
    leading_tiled,
    schedule,
    steps,
)


@dataclasses.dataclass(frozen=True)
class LayerCosts:
    """One layer of a stack: the size of its input, and its cost under any plan.

    Attributes:
        sharers: The number of ranks among which a saved input is spread.
        opening: What runs before a stack that begins with this layer.
        around_tiled: If the stack begins with tiled layers, what runs before and after those in
            place of `opening`.
    """

    input_bytes: float
    under: Callable[[LayerPlan], Cost]
    sharers: int = 1
    opening: Cost = Cost()
    around_tiled: tuple[Cost, Cost] | None = None


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model at one input size.

    Attributes:
        parts: In the order of the forward pass, stacks of layers and the fixed costs around them.
        granularities: Those that the layers can run under.
        scratch: Bytes that a step takes besides its tensors, but at most a fifth of theirs.
        releases_gradients: Whether each part's gradients go when its backward pass ends. Those of
            one part then count as step memory.
    """

    parts: Sequence[Cost | Sequence[LayerCosts]]
    granularities: Sequence[str] = ("tiled", "full", "selective")
    scratch: int = 0
    releases_gradients: bool = False

    @property
    def stacks(self) -> list[Sequence[LayerCosts]]:
        return [part for part in self.parts if not isinstance(part, Cost)]


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A policy with the step memory, in bytes, and the step time that it should take."""

    policy: RecomputePolicy
    memory: int
    seconds: float


def _in_sequence(costs: Sequence[Cost]) -> Cost:
    """During a part's backward pass, earlier parts hold activations and later ones gradients."""
    total = sum(cost.gradients for cost in costs)
    kept, later, peak = 0.0, total, 0.0
    for cost in costs:
        later -= cost.gradients
        peak = max(peak, kept + later + cost.peak)
        kept += cost.kept
    return Cost(kept, peak, total, sum(cost.seconds for cost in costs))


def _cost(node: Node, layers: Sequence[LayerCosts]) -> Cost:
    cost, first = _whole_cost(node, layers), layers[indices(node)[0]]
    if first.sharers > 1 and (node.plan.offload if isinstance(node, Step) else node.offload):
        share = first.input_bytes / first.sharers
        kept = max(cost.kept - first.input_bytes, 0) + share
        return dataclasses.replace(cost, kept=kept, peak=cost.peak + share)
    return cost


def _whole_cost(node: Node, layers: Sequence[LayerCosts]) -> Cost:
    if isinstance(node, Step):
        return layers[node.index].under(dataclasses.replace(node.plan, offload=False))
    inside = _in_sequence([_cost(inner, layers) for inner in node.nodes])
    # A backward pass is worth two forward passes, and a recomputed layer runs a third.
    again = sum(
        _cost(step, layers).seconds / (4 if step.plan.granularity in ("full", "tiled") else 3)
        for step in steps(node)
    )
    size = layers[indices(node)[0]].input_bytes  # the first layer's peak counts it too
    return Cost(size, inside.peak, inside.gradients, inside.seconds + again)


def _stack_costs(layers: Sequence[LayerCosts], policy: RecomputePolicy) -> list[Cost]:
    first = layers[0]
    nodes = schedule(policy, len(layers), first.sharers > 1)
    costs, count = [_cost(node, layers) for node in nodes], leading_tiled(nodes)
    if count and first.around_tiled:
        before, after = first.around_tiled
        return [before, *costs[:count], after, *costs[count:]]
    return [first.opening, *costs]


def predict(workload: Workload, policy: RecomputePolicy) -> Prediction:
    """Step memory is the peak, less what was held before and less the gradients.

    Offloading gets no credit.
    """
    policies = iter(policy.for_stacks([len(stack) for stack in workload.stacks]))
    costs = []
    for part in workload.parts:
        costs += [part] if isinstance(part, Cost) else _stack_costs(part, next(policies))
    if workload.releases_gradients:
        costs = [dataclasses.replace(cost, gradients=0) for cost in costs]
    whole = _in_sequence(costs)
    tensors = max(whole.peak - whole.gradients, 0)
    return Prediction(policy, round(tensors + min(workload.scratch, tensors / 5)), whole.seconds)
