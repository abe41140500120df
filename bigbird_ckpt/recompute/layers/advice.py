"""Telling the user why a step saves next to nothing, and what to do about it."""

from bigbird_ckpt.recompute.blocks.finding import EAGER
from bigbird_ckpt.recompute.layers.requests import Request
from bigbird_ckpt.recompute.layers.step_traces import TracedStep, TrainingStep
from bigbird_ckpt.recompute.planning.cost_model import total_size
from bigbird_ckpt.recompute.planning.step_reports import StepReport

_LITTLE = 0.9  # of the plain step's memory
_TINY_STEP = 2**16  # bytes
SECOND_ORDER = (
    "its gradients are differentiated in their turn, which keeps all that a replay makes. Use "
    "smaller batches, with the optimizer's gradient_accumulation_steps."
)


def advice_on(
    traced: TracedStep, report: StepReport, step: TrainingStep, request: Request
) -> str | None:
    """Names the cause and a remedy, if the step saves next to nothing."""
    loss = traced.loss
    if report.estimate <= _LITTLE * report.plain_memory or loss.is_tiled:
        return None
    if traced.second_order:
        return SECOND_ORDER
    if request.members is not None or total_size(report.largest) < _TINY_STEP:
        return None
    for name, obstacle in (x for x in traced.marker.obstacles if x[1] != EAGER):
        cause = f"no region can hold the code of {name}, because {obstacle}"
        return f"{cause}. Move that into a small layer."
    if traced.workload.notes:
        return f"a block is as large in tiles. {traced.workload.notes[0]}"
    if traced.workload.gradients > report.plain_memory:
        return "its gradients take more than its activations. Freeze layers, or use LoRA."
    if 2 * total_size(traced.workload.head) < report.plain_memory:
        return (
            f"most of its step's memory is held by {report.largest[0].layer}, whose replay would "
            "hold as much. Use smaller batches, with the optimizer's gradient_accumulation_steps."
        )
    if request.least_tiled is None:
        remedy = "Leave out granularity, so that they can run in tiles."
    elif step.is_train_step and step.is_eager:
        remedy = "Compile without run_eagerly, so that they can run in tiles."
    elif step.is_train_step:
        remedy = (
            "They run in tiles if the step treats each position's outputs by themselves. "
            "Otherwise use smaller batches."
        )
    else:
        remedy = (
            "Train with fit, or wrap a function that computes both in "
            "recompute_grad(..., granularity='tiled')."
        )
    return f"its head and its loss hold most of the step's memory. {remedy}"
