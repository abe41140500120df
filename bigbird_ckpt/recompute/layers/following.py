"""The fourth stage, running: each call that a step makes follows its part of one schedule."""

import collections
import dataclasses
import gc
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.finding import Partition, Rules
from bigbird_ckpt.recompute.blocks.recording import Unbuilt
from bigbird_ckpt.recompute.blocks.running import run_block
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan, Node, Step, indices, renumbered
from bigbird_ckpt.recompute.blocks.splitting import ENTERED, PLAIN, Splitter, warn_once
from bigbird_ckpt.recompute.blocks.stacks import run_stack
from bigbird_ckpt.recompute.planning.planner import BudgetError
from bigbird_ckpt.recompute.planning.workloads import UNDECIDED
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime.memory import weight_bytes

_MANY_SPANS = 16
CallKey = tuple[int, int]  # a layer's id, and the number of its earlier calls in the step


class CallPlan(NamedTuple):
    """How one call is divided, and the schedule of each of its stacks."""

    partition: Partition
    stacks: list[list[Node]]


class _Counting(Splitter):
    """Knows which call of which layer it is in."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._counts: collections.Counter[int] = collections.Counter()
        self._calls: list[CallKey] = []

    def run(
        self, root: Block, args: Sequence[Any], kwargs: dict[str, Any], is_whole: bool = True
    ) -> Any:
        self._calls.append((id(root.owner), self._counts[id(root.owner)]))
        self._counts[id(root.owner)] += 1
        try:
            return super().run(root, args, kwargs, is_whole)
        finally:
            self._calls.pop()

    def run_head(self, block: Block, x: Any, training: bool) -> Any:
        return run_block(block, LayerPlan("tiled"), [x], {}, training)


class Marker(_Counting):
    """Finds the blocks of a step, and marks them for the planner, which is tracing that step.

    Args:
        plain: The calls to leave as they are.

    Attributes:
        blocks: For each block so far, the call that it belongs to.
        obstacles: For each layer whose own code could not be cut, its name and the reason.
    """

    def __init__(self, model: keras.Layer, rules: Rules, plain: Collection[CallKey]) -> None:
        super().__init__(rules)
        self._model, self._plain = model, plain
        self._partitions: dict[CallKey, Partition] = {}
        self._stacks: list[range] = []
        self.blocks: list[CallKey] = []
        self.obstacles: list[tuple[str, str]] = []

    @property
    def has_neighbours(self) -> bool:
        """Whether any call so far has a convolution or a recurrent layer."""
        return any(partition.has_neighbours for partition in self._partitions.values())

    def division_of(self, root: Block, rules: Rules) -> Rules | Partition:
        if self._calls[-1] in self._plain:
            return PLAIN
        if rules.members is not None and len(self._calls) > 1:  # The model itself was entered.
            is_member = id(root.owner) in rules.members
            return dataclasses.replace(rules, members=None) if is_member else PLAIN
        is_network = 4 * weight_bytes(root.weights) > weight_bytes(self._model.weights)
        is_whole = rules.is_whole or (is_network and len(self._calls) == 1)
        return dataclasses.replace(rules, is_whole=is_whole)

    def accepted(self, root: Block, partition: Partition) -> Partition:
        self._partitions[self._calls[-1]] = partition
        self.obstacles += [(root.name, partition.obstacle)] if partition.obstacle else []
        if len(partition.spans) > _MANY_SPANS:  # The step's trace can reuse the recording's memory.
            gc.collect()
        return partition

    def not_traceable(self, root: Block, error: BaseException) -> Partition:
        if isinstance(error, Unbuilt):
            raise error
        # The step's own trace will show whether its layers can be traced.
        return dataclasses.replace(ENTERED, obstacle=f"it cannot be recorded ({error})")

    def run_blocks(self, blocks: Sequence[Block], x: Any, training: bool) -> Any:
        self._stacks.append(range(len(self.blocks), len(self.blocks) + len(blocks)))
        self.blocks += [self._calls[-1]] * len(blocks)
        marked = [Step(index, UNDECIDED) for index in range(len(blocks))]
        return run_stack(marked, blocks, x, (), {}, training)

    def plans(self, schedule: Sequence[Node]) -> dict[CallKey, CallPlan]:
        """Shares a schedule of all blocks out among the calls that have a recomputed one."""
        plans: dict[CallKey, CallPlan] = {
            key: CallPlan(partition, []) for key, partition in self._partitions.items()
        }
        for stack in self._stacks:
            nodes = [renumbered(x, -stack.start) for x in schedule if indices(x)[0] in stack]
            plans[self.blocks[stack.start]].stacks.append(nodes)
        return {key: plan for key, plan in plans.items() if not _is_plain(plan)}


def _is_plain(plan: CallPlan) -> bool:
    nodes = (node for stack in plan.stacks for node in stack)
    is_idle = all(isinstance(node, Step) and not node.plan.granularity for node in nodes)
    return is_idle and not plan.partition.acts_without_blocks


class Follower(_Counting):
    """Runs each call as its plan says. A call without one runs plainly."""

    def __init__(self, plans: Mapping[CallKey, CallPlan], has_budget: bool) -> None:
        super().__init__(Rules(None, False))
        self._plans, self._has_budget = plans, has_budget
        self._turns: collections.Counter[CallKey] = collections.Counter()

    def division_of(self, root: Block, rules: Rules) -> Partition:
        plan = self._plans.get(self._calls[-1])
        return PLAIN if plan is None else plan.partition

    def not_traceable(self, root: Block, error: BaseException) -> Partition:
        cause = f"{root.name} cannot follow the plan that was made for it: {error}"
        remedy = (
            "Call enable_recomputation again if you have changed the model. Otherwise give its "
            "inputs fixed shapes, or choose its blocks with select=..."
        )
        if self._has_budget:
            raise BudgetError(f"The memory budget cannot be kept, because {cause}. {remedy}")
        warn_once(root.owner, f"Nothing is recomputed, because {cause}. {remedy}")
        return PLAIN

    def run_blocks(self, blocks: Sequence[Block], x: Any, training: bool) -> Any:
        key = self._calls[-1]
        nodes = self._plans[key].stacks[self._turns[key]]
        self._turns[key] += 1
        return run_stack(nodes, blocks, x, (), {}, training)


class PolicyFollower(Splitter):
    """Lays a policy out over the blocks of a call, which the rules' `stack` names."""

    def __init__(self, rules: Rules, policy: RecomputePolicy) -> None:
        super().__init__(rules)
        self._policy = policy

    def not_traceable(self, root: Block, error: BaseException) -> Partition:
        raise ValueError(
            f"Cannot apply the policy to {root.name}, which cannot be traced ({error}). Run its "
            "stack with RecomputePolicy.apply, or choose its blocks with select=..."
        )

    def run_blocks(self, blocks: Sequence[Block], x: Any, training: bool) -> Any:
        nodes = self._policy.schedules([len(blocks)], False)[0]
        return run_stack(nodes, blocks, x, (), {}, training)
