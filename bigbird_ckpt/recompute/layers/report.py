"""Saying what is recomputed in a model, and what holds the memory that remains."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.reports import BlockReport, block_reports
from bigbird_ckpt.recompute.blocks.schedule import Group, LayerPlan, Node, Step, indices
from bigbird_ckpt.recompute.layers import budget, steps, structure
from bigbird_ckpt.recompute.layers.enable import owners
from bigbird_ckpt.recompute.planning.cost_model import (
    HeldTensor,
    Prediction,
    Workload,
    held_at_peak,
    predict,
)
from bigbird_ckpt.recompute.planning.workloads import trace_workload
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.capacity import MIB

_LISTED = 8  # tensors
_LITTLE = 0.9  # of the plain step's memory


@dataclasses.dataclass(frozen=True)
class StepReport:
    """The plan of a training step, and its predicted cost. Printing it gives a summary.

    Attributes:
        plan: A line for each run of blocks that are treated alike. Groups indent their blocks.
        memory, seconds: The predicted step memory in bytes, and the time of both passes.
        plain_memory, plain_seconds: The same if no block were recomputed.
        measured: The step memory that the planner's trial took, if it made one.
        largest: What is alive at the peak, the largest first, each with its `layer` and `size`.
    """

    plan: tuple[str, ...]
    memory: int
    seconds: float
    plain_memory: int
    plain_seconds: float
    measured: int | None
    largest: tuple[HeldTensor, ...]

    def __str__(self) -> str:
        lines = [
            *self.plan,
            f"Predicted step: {self.memory / MIB:,.1f} MiB and {self.seconds:.2f} s, against "
            f"{self.plain_memory / MIB:,.1f} MiB and {self.plain_seconds:.2f} s with plain blocks.",
        ]
        if self.measured is not None:
            lines.append(f"Measured in a trial: {self.measured / MIB:,.1f} MiB.")
        if self.largest and self.memory > _LITTLE * self.plain_memory:
            lines.append(f"Next to nothing is saved. Most is held by {self.largest[0].layer}.")
        return "\n".join([*lines, "Largest at the peak:", *(f"  {x}" for x in self.largest)])


def _span(workload: Workload, nodes: Iterable[Node]) -> str:
    names = [workload.blocks[index].name for node in nodes for index in indices(node)]
    ends = re.findall("'.*?'", names[0])[:1] + re.findall("'.*?'", names[-1])[-1:]
    return f"layers {' to '.join(ends)}, in {len(names)} blocks" if names[1:] else names[0]


def _plan_lines(workload: Workload, nodes: Sequence[Node], indent: str = "") -> Iterator[str]:
    """Under a group stand only those of its members that are recomputed once more."""
    for plan, run in itertools.groupby(nodes, lambda x: x.plan if isinstance(x, Step) else x):
        if isinstance(plan, Group):
            yield f"{indent}{_span(workload, run)}: recomputed together"
            yield from _plan_lines(workload, plan.nodes, indent + "  ")
        elif isinstance(plan, LayerPlan) and (plan.granularity or not indent):
            yield f"{indent}{_span(workload, run)}: {plan}"


def _step_report(workload: Workload, prediction: Prediction[Any]) -> StepReport:
    nodes = prediction.choice
    plain = predict(workload, [Step(n, LayerPlan()) for n in range(len(workload.blocks))], None)
    return StepReport(
        tuple(_plan_lines(workload, nodes)),
        *(prediction.memory, prediction.seconds, plain.memory, plain.seconds, prediction.measured),
        tuple(held_at_peak(workload, nodes)[:_LISTED]),
    )


class BlockReports(list[BlockReport]):
    """The reports on a model's tiled blocks, and on its step. Printing them gives all of that."""

    def __init__(
        self, reports: Iterable[BlockReport], step: Callable[[], StepReport | None] = lambda: None
    ) -> None:
        super().__init__(reports)
        self._step = step

    @functools.cached_property
    def step(self) -> StepReport | None:
        """The plan and its cost, or None if neither a batch nor a planned budget is at hand."""
        return self._step()

    def __str__(self) -> str:
        lines = map(str, [*self, *filter(None, [self.step])])
        return "\n".join(lines) or "No block with granularity='tiled' has trained yet."


def recomputation_report(model: keras.layers.Layer, x: Any = None, y: Any = None) -> BlockReports:
    """Says what is recomputed in a model's training step, what that costs, and what holds memory.

    The result lists what was done with each block that was to be tiled, and why. Its `step` is a
    `StepReport` with the plan, its predicted memory and time, and the largest tensors at the peak.
    Without a budget those figures are estimated from the traced graphs, and the time is rough.

    Args:
        model: The model. Its blocks and a budget's plan are known once it has trained.
        x: A batch of inputs on which to trace a step first. The model is not changed.
        y: The batch's targets. With them, or without a `call`, the step is `train_step`.

    Returns:
        A list with a report for each block that was to be tiled, each with its `name`,
        `granularity` and `reason`. Its `step` has the fields `plan`, `memory`, `seconds`,
        `plain_memory`, `plain_seconds`, `measured` and `largest`, with sizes in bytes. It is None
        if there is neither a batch nor a planned budget. Printing the list gives all of that.

    Raises:
        BudgetError: The model has a budget that nothing meets for this batch.

    Example:
        >>> model = keras.Sequential([keras.Input([4]), keras.layers.Dense(8, "gelu")])
        >>> recomputation_report(model, tf.ones([2, 4])).step.memory > 0
        True
    """
    uses_train_step = y is not None or structure.has_no_call(model)
    data = (
        None
        if x is None
        else tf.nest.map_structure(tf.convert_to_tensor, x if y is None else (x, y))
    )

    def gradients(data: Any) -> list[Any]:
        if uses_train_step:
            pairs = steps.gradients_of_step(model.train_step, data)
        else:
            pairs = steps.gradients_of_call(model, lambda: model(data, training=True))
        return [gradient for _, gradient in pairs if gradient is not None]

    def step() -> StepReport | None:
        plans = budget.plans_of(model)
        if data is not None:
            plans = {"": plans["train_step" if uses_train_step else "call"]}
        if planned := list(itertools.chain(*plans.values())):
            return _step_report(planned[-1].workload, planned[-1].prediction)
        if data is None:
            return None
        with steps.outside_the_step(model):
            workload = trace_workload(gradients, data, may_run=False)
            return _step_report(workload, predict(workload, workload.schedule, workload.schedule))

    if uses_train_step and data is not None:
        steps.make_variables(gradients, data)
    elif data is not None:
        internals.build(model, data)
        steps.make_variables(lambda x: model(x, training=True), data)
    reports = (report for owner in owners(model) for report in block_reports(owner).values())
    return BlockReports(reports, step)
