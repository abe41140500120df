"""A schedule in words, with what it costs and what holds the memory."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bigbird_ckpt.recompute.blocks.schedule import Group, LayerPlan, Node, Step, indices
from bigbird_ckpt.recompute.planning.cost_model import (
    HeldTensor,
    Prediction,
    Workload,
    held_at_peak,
)
from bigbird_ckpt.recompute.planning.schedules import plain_schedule
from bigbird_ckpt.recompute.runtime.capacity import MIB

_LISTED = 8  # tensors
_LITTLE = 0.9  # of the plain step's memory


@dataclasses.dataclass(frozen=True)
class StepReport:
    """The plan of a training step, and its predicted cost. Printing it gives a summary.

    Attributes:
        plan: A line for each run of blocks that are treated alike. Groups indent their blocks.
        estimate, seconds: The step memory in bytes and the time of both passes, as the graphs show.
        plain_memory, plain_seconds: The same without recomputation.
        measured: The step memory that a trial took, if there was one.
        held: What earlier calls of the model kept, where the user's loop makes several in a step.
        shapes: Those of the batch's tensors for which `memory` holds.
        largest: What is alive at the peak, the largest first, each with its `layer` and `size`.
    """

    plan: tuple[str, ...]
    estimate: int
    seconds: float
    plain_memory: int
    plain_seconds: float
    measured: int | None
    largest: tuple[HeldTensor, ...]
    held: int = 0
    shapes: tuple[tuple[int, ...], ...] = ()

    @property
    def memory(self) -> int:
        """The step memory in bytes: as it was measured, or else as it is estimated."""
        return (self.estimate if self.measured is None else self.measured) + self.held

    def __str__(self) -> str:
        source = "estimated" if self.measured is None else "measured in a trial"
        if shapes := [" x ".join(map(str, shape)) for shape in self.shapes if shape]:
            source += f", for a batch of shape {', '.join(dict.fromkeys(shapes))}"
        lines = [
            *self.plan,
            f"Step memory: {self.memory / MIB:,.1f} MiB, {source}.",
            f"The graphs show {self.estimate / MIB:,.1f} MiB and {self.seconds:.2f} s, against "
            f"{self.plain_memory / MIB:,.1f} MiB and {self.plain_seconds:.2f} s without "
            "recomputation.",
        ]
        if self.largest and self.estimate > _LITTLE * self.plain_memory:
            lines.append(f"Next to nothing is saved. Most is held by {self.largest[0].layer}.")
        return "\n".join([*lines, "Largest at the peak:", *(f"  {x}" for x in self.largest)])


def _span(workload: Workload, nodes: Iterable[Node]) -> str:
    names = [workload.blocks[index].name for node in nodes for index in indices(node)]
    layers = [x for name in names if name.startswith("layer") for x in re.findall("'.*?'", name)]
    first, last = (layers[0], layers[-1]) if layers else (None, None)
    span = f"layers {first} to {last}" if first != last else f"layer {first}" if first else names[0]
    return f"{span}, in {len(names)} blocks" if names[1:] else names[0]


def plan_lines(workload: Workload, nodes: Sequence[Node], indent: str = "") -> Iterator[str]:
    """Describes a schedule. Under a group stand only the members that are recomputed once more."""

    def as_run(node: Node) -> LayerPlan | Group:
        if not isinstance(node, Step):
            return node
        is_tiled = node.plan.granularity == "tiled"
        falls_back = is_tiled and not workload.cost(node.index, node.plan).follows_plan
        return LayerPlan("full") if falls_back else node.plan

    for plan, run in itertools.groupby(nodes, as_run):
        if isinstance(plan, Group):
            yield f"{indent}{_span(workload, run)}: recomputed together"
            yield from plan_lines(workload, plan.nodes, indent + "  ")
        elif plan.granularity or not indent:
            yield f"{indent}{_span(workload, run)}: {plan}"


def step_report(workload: Workload, prediction: Prediction[Any]) -> StepReport:
    """Describes a step under the schedule that a prediction is for."""
    nodes, plain = prediction.choice, plain_schedule(workload)
    return StepReport(
        tuple(plan_lines(workload, nodes)),
        *(prediction.memory, prediction.seconds, plain.memory, plain.seconds, prediction.measured),
        tuple(held_at_peak(workload, nodes)[:_LISTED]),
    )
