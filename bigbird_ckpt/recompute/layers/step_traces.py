"""Tracing a model's training step for the planner, and running it for trial."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.blocks.finding import Rules
from bigbird_ckpt.recompute.blocks.recording import refusing_unbuilt
from bigbird_ckpt.recompute.graphs import liveness
from bigbird_ckpt.recompute.layers.following import CallKey, CallPlan, Follower, Marker
from bigbird_ckpt.recompute.layers.requests import Request
from bigbird_ckpt.recompute.layers.tiled_loss import LossTiling, TiledStep, tiles_heads
from bigbird_ckpt.recompute.planning import planner, trials
from bigbird_ckpt.recompute.planning.cost_model import Workload, total_size
from bigbird_ckpt.recompute.planning.schedules import NEGLIGIBLE
from bigbird_ckpt.recompute.planning.workloads import UNDECIDED, SecondOrder, trace_workload
from bigbird_ckpt.recompute.replay.python_state import python_state_kept
from bigbird_ckpt.recompute.runtime import internals

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainingStep:
    """A step to plan for.

    Attributes:
        gradients: Takes the sample, and returns the gradients without applying them.
        is_train_step: Whether it is the model's `train_step`. If not, it is one call of the model
            with a stand-in for the loss, and the user's loop may make further calls.
        held: The bytes that earlier calls in that loop keep.
    """

    model: Any
    gradients: Callable[[list[tf.Tensor]], list[Any]]
    is_train_step: bool
    is_eager: bool
    is_compiled: bool
    held: int = 0


@dataclasses.dataclass
class TracedStep:
    """A step whose blocks have been found.

    Attributes:
        loss: What became of its head and its loss, if they were to be tiled.
        second_order: The calls whose gradients are differentiated, and which stay plain.
    """

    workload: Workload
    marker: Marker
    loss_tiling: LossTiling | None
    loss: TiledStep
    second_order: frozenset[CallKey]


def trace_blocks(
    step: TrainingStep,
    sample: Sequence[Any],
    rules: Rules,
    loss_tiling: LossTiling | None,
    most_to_run: int,
    second_order: frozenset[CallKey] = frozenset(),
) -> TracedStep:
    """Finds a step's blocks under these rules. `most_to_run` is that of `trace_workload`."""
    layers = [step.model, *internals.sublayers(step.model)]
    leaves_head = loss_tiling is not None or rules.least_tiled != 0 or tiles_heads()
    tiles_loss = loss_tiling is not None and not loss_tiling.obstacle
    rules = dataclasses.replace(rules, leaves_head=leaves_head, tiles_loss=tiles_loss)
    seen: list[tuple[Marker, TiledStep]] = []

    def marked(tensors: list[tf.Tensor]) -> list[Any]:
        marker, loss = Marker(step.model, rules, second_order), TiledStep(step.model, loss_tiling)
        seen.append((marker, loss))
        with refusing_unbuilt(layers), marker.dividing_calls():
            return loss.run(step.gradients, tensors)

    try:
        with python_state_kept(layers):
            workload = trace_workload(marked, sample, most_to_run, _log.debug, UNDECIDED)
    except SecondOrder as found:
        plain = second_order | {seen[-1][0].blocks[found.args[0]]}
        return trace_blocks(step, sample, rules, loss_tiling, most_to_run, plain)
    return TracedStep(workload, seen[-1][0], loss_tiling, seen[-1][1], second_order)


def traced_step(
    step: TrainingStep, sample: Sequence[Any], rules: Rules, request: Request, budget: int | None
) -> TracedStep:
    """Tiles the head and the loss, unless that would take more memory than it saves."""
    tiling = request.loss_tiling(budget) if step.is_train_step and not step.is_eager else None
    traced = trace_blocks(step, sample, rules, tiling, budget or 0)
    head, loss = total_size(traced.workload.head), traced.loss
    if tiling is None or not loss.is_tiled or head <= loss.size + NEGLIGIBLE:
        return traced
    reason = loss.reason or "its tiles would take more memory than its whole outputs"
    tiling = dataclasses.replace(tiling, obstacle=reason)
    whole = trace_blocks(step, sample, rules, tiling, budget or 0, traced.second_order)
    return whole if total_size(whole.workload.head) + NEGLIGIBLE < head else traced


def _following(
    step: TrainingStep, calls: dict[CallKey, CallPlan], loss_tiling: LossTiling | None
) -> Callable[[list[tf.Tensor]], list[Any]]:
    def gradients(tensors: list[tf.Tensor]) -> list[Any]:
        with (
            python_state_kept([step.model, *internals.sublayers(step.model)]),
            Follower(calls, True).dividing_calls(),
        ):
            return TiledStep(step.model, loss_tiling).run(step.gradients, tensors)

    return gradients


def plain_step_bytes(
    step: TrainingStep, sample: Sequence[Any], loss_tiling: LossTiling | None
) -> int:
    """Estimates the step in which no block is recomputed, from the graph of both its passes."""
    plainly = _following(step, {}, loss_tiling)
    return liveness.peak_bytes(trials.isolated(lambda: trials.traced(plainly, sample)).graph)


def measure_step(
    step: TrainingStep,
    sample: Sequence[Any],
    calls: dict[CallKey, CallPlan],
    loss_tiling: LossTiling | None,
    with_gaps: bool = True,
) -> int:
    """Runs the step's two passes without changing the model, and returns their step memory."""
    gradients = _following(step, calls, loss_tiling)
    return planner.trial_memory(gradients, sample, step.is_compiled, with_gaps)
