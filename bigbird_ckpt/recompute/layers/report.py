"""Saying what is recomputed in a model, and what holds the memory that remains."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.reports import BlockReport, block_reports
from bigbird_ckpt.recompute.graphs.printing import describe_loops
from bigbird_ckpt.recompute.layers import planned_methods, steps, structure
from bigbird_ckpt.recompute.layers.enable import owners
from bigbird_ckpt.recompute.layers.step_plans import StepPlan, examined
from bigbird_ckpt.recompute.planning import planner
from bigbird_ckpt.recompute.planning.cost_model import predict
from bigbird_ckpt.recompute.planning.step_reports import StepReport, step_report
from bigbird_ckpt.recompute.planning.workloads import UNDECIDED, SecondOrder, trace_workload
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.structures import tensors_in


class BlockReports(list[BlockReport]):
    """The reports on a model's tiled blocks, and on its step. Printing them gives all of that."""

    def __init__(
        self, reports: Iterable[BlockReport], step: Callable[[], StepReport | None] = lambda: None
    ) -> None:
        super().__init__(reports)
        self._step = step

    @functools.cached_property
    def step(self) -> StepReport | None:
        """The plan and its cost, or None if neither a batch nor a plan is at hand."""
        return self._step()

    def loops(self) -> str:
        """Describes the loops of each tiled block: what each one reads, keeps and repeats."""
        blocks = ([f"{x.name}:", *describe_loops(x.stages)] for x in self if x.stages)
        return "\n".join(map("\n  ".join, blocks))

    def __str__(self) -> str:
        lines = map(str, [*self, *filter(None, [self.step])])
        return "\n".join(lines) or "No block with granularity='tiled' has trained yet."


def recomputation_report(model: Any, x: Any = None, y: Any = None) -> BlockReports:
    """Says what is recomputed in a model's training step, what that costs, and what holds memory.

    The result lists what was done with each block that was to be tiled, and why. Its `step` has the
    plan, the step's memory and the largest tensors at the peak. When `step` is first read, the two
    passes run once for trial, on made-up data if no batch is given, and change nothing. If they
    might not fit, have an effect that cannot be undone, or were planned for lengths that the trace
    left open, the memory is estimated from the graphs.

    Args:
        model: The model, or a function from `recompute_grad`. It has a plan once it has trained.
        x: A batch of inputs on which to trace a step first. The model is not changed.
        y: The batch's targets. With them, or without a `call`, the step is `train_step`.

    Returns:
        A list with a report for each block that was to be tiled, each with its `name`,
        `granularity` and `reason`. Its `step` has the fields `plan`, `memory`, `measured`,
        `estimate`, `seconds`, `plain_memory`, `plain_seconds` and `largest`, with sizes in bytes.
        It is None if there is neither a batch nor a plan. Printing the list gives all of that, and
        its method `loops()` describes what each loop over tiles reads, keeps and repeats.

    Raises:
        BudgetError: The model has a budget that nothing meets for this batch.

    Example:
        >>> model = keras.Sequential([keras.Input([4]), keras.layers.Dense(8, "gelu")])
        >>> recomputation_report(model, tf.ones([2, 4])).step.memory > 0
        True
    """
    if not isinstance(model, keras.Layer):
        return BlockReports(block_reports(model).values())
    uses_train_step = y is not None or structure.has_no_call(type(model))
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
        methods = planned_methods.METHODS
        for method in methods if data is None else [methods[not uses_train_step]]:
            store = planned_methods.plans_of(model, method)
            if isinstance(store.latest, StepPlan):
                return dataclasses.replace(
                    examined(store.latest, tensors_in(data)), held=store.held
                )
        if data is None:
            return None
        with steps.outside_the_step(model):
            try:
                workload = trace_workload(gradients, data, 0)
            except SecondOrder:  # Its blocks then count as the rest of the step.
                workload = trace_workload(gradients, data, 0, only=UNDECIDED)
            report = step_report(workload, predict(workload, workload.schedule, workload.schedule))
            trial = functools.partial(planner.trial_memory, gradients, data, with_gaps=False)
            measured = planner.measured_if_safe(trial, report.estimate)
        return dataclasses.replace(report, measured=measured)

    if uses_train_step and data is not None:
        steps.make_variables(gradients, data)
    elif data is not None:
        internals.build(model, data)
        steps.make_variables(lambda x: model(x, training=True), data)
    reports = (report for owner in owners(model) for report in block_reports(owner).values())
    return BlockReports(reports, step)
