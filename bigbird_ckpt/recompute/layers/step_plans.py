"""Planning a Keras model's training step: trace it, find its blocks, and schedule them.

Without a budget nothing is run or timed. The plan is then the leanest in which no block is
computed more than twice. With a budget it is the fastest that fits.
"""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.finding import Rules
from bigbird_ckpt.recompute.blocks.recording import Unbuilt
from bigbird_ckpt.recompute.blocks.schedule import Group, Node
from bigbird_ckpt.recompute.blocks.schedule import steps as steps_of
from bigbird_ckpt.recompute.blocks.splitting import taken_over
from bigbird_ckpt.recompute.layers import steps
from bigbird_ckpt.recompute.layers.advice import advice_on
from bigbird_ckpt.recompute.layers.following import CallKey, CallPlan, Follower
from bigbird_ckpt.recompute.layers.requests import Request
from bigbird_ckpt.recompute.layers.step_traces import (
    TracedStep,
    TrainingStep,
    measure_step,
    plain_step_bytes,
    trace_blocks,
    traced_step,
)
from bigbird_ckpt.recompute.layers.tiled_loss import LossTiling, TiledStep
from bigbird_ckpt.recompute.planning import planner
from bigbird_ckpt.recompute.planning.cost_model import (
    HeldTensor,
    Prediction,
    Workload,
    kept_bytes,
    predict,
    total_size,
)
from bigbird_ckpt.recompute.planning.schedules import (
    NEGLIGIBLE,
    Constraints,
    Schedule,
    fastest_schedule,
    leanest_schedule,
    plain_schedule,
)
from bigbird_ckpt.recompute.planning.step_reports import StepReport, step_report
from bigbird_ckpt.recompute.replay.context import recomputation_switch
from bigbird_ckpt.recompute.runtime import heap
from bigbird_ckpt.recompute.runtime.capacity import MIB

_log = logging.getLogger(__name__)
_WORTHWHILE = 0.97  # of the plain step's memory
_CLEARLY = 0.8  # of one estimate, below which another is trusted to be leaner
_NEGLIGIBLE_SHARE = 0.01  # of the plain step's memory
_LEAN, _LEAN_WITH_NORMS = 0.1, 0.3  # of the plain step's memory
_SMALL_STEP, _LARGE_STEP = 16 * MIB, 1024 * MIB
_EAGER_FACTOR = 2.2  # An eager step has held up to twice as much as the same step in a graph.
_LATER_SHARE = 16  # A model's later calls in one step keep this fraction of what is left.


@dataclasses.dataclass(frozen=True, eq=False)
class StepPlan:
    """How a step runs on batches up to one size. It holds nothing of the graphs that were traced.

    Attributes:
        kept: The bytes that its blocks hold between the passes, and those of its gradients.
        advice: If it saves next to nothing, the cause and the remedy.
        is_guessed: Whether the sample has larger sizes than any batch that was seen.
    """

    step: TrainingStep
    sample: Sequence[tf.TensorSpec]
    calls: dict[CallKey, CallPlan]
    loss_tiling: LossTiling | None
    report: StepReport
    kept: int
    advice: str | None
    is_guessed: bool = False


def follow(model: keras.Layer, plan: StepPlan, has_budget: bool, step: Callable[[], Any]) -> Any:
    """Returns `step()`, which follows a plan."""
    with Follower(plan.calls, has_budget).dividing_calls():
        return TiledStep(model, plan.loss_tiling).run(step)


def _leanest(
    workload: Workload, request: Request, plain_bytes: Callable[[], int]
) -> Prediction[Schedule]:
    """Even the last blocks are recomputed, so that their backward passes too take turns.

    What the user asked for by name is done even if it saves nothing, unless it does harm.
    """
    policy, is_chosen = request.policy, request.members is not None
    share, plain = 0 if is_chosen else _NEGLIGIBLE_SHARE, plain_schedule(workload)
    # The loss's memory is the least certain estimate, and must not hide what the blocks take.
    halved = [x._replace(size=x.size // 2) for x in workload.head]
    searched = dataclasses.replace(workload, head=halved)
    best = leanest_schedule(
        searched, Constraints(policy.granularity, policy.tile_size, True, share)
    )
    if policy.is_tiled and plain.memory > _SMALL_STEP:  # Tiles must not keep a group from forming.
        free = leanest_schedule(searched, Constraints(None, policy.tile_size, True, share))
        best = free if free.memory < _CLEARLY * best.memory else best
    best = predict(workload, best.choice, best.choice)
    is_tiled = any(x.plan.granularity == "tiled" for node in best.choice for x in steps_of(node))
    is_asked_for = is_chosen or (is_tiled and policy.is_tiled)
    at_loss = kept_bytes(workload, best.choice) + total_size(workload.head) - workload.gradients
    has_backward_pass = workload.gradients > 0  # The step may hide its gradients from the planner.
    if has_backward_pass and plain.memory < 2 * best.memory and at_loss < best.memory:
        # Adding up the blocks overstates a plain step, so its own graph decides the closer cases.
        plain = dataclasses.replace(plain, memory=min(plain.memory, plain_bytes()))
    if is_asked_for and best.memory <= plain.memory + NEGLIGIBLE:
        return best
    return best if best.memory < _WORTHWHILE * plain.memory else plain


def _leaving_room(workload: Workload, held: int, size: float) -> Prediction[Schedule]:
    """Returns a schedule for one call of a model that leaves room for further calls, if it can."""
    best = fastest_schedule(workload, size)
    is_plain = best.choice == plain_schedule(workload).choice
    if 2 * kept_bytes(workload, best.choice) <= size and (is_plain or not held):
        return best
    room = round(size - size / (_LATER_SHARE if held else 2)) + workload.gradients
    head = max(workload.head, [HeldTensor("", "later calls", room)], key=total_size)
    nodes = fastest_schedule(dataclasses.replace(workload, head=head), size).choice
    return lean if (lean := predict(workload, nodes, nodes)).memory <= size else best


def _within(
    budget: int, traced: TracedStep, step: TrainingStep, sample: Sequence[Any]
) -> Prediction[Schedule]:
    def trial(schedule: Schedule) -> int:
        """Where sizes depend on the data, another batch may take more than this one."""
        measured = measure_step(step, sample, traced.marker.plans(schedule), traced.loss_tiling)
        predicted = planner.as_if_measured(predict(traced.workload, schedule, schedule).memory)
        return max(measured, min(predicted, measured + traced.workload.varying))

    search = functools.partial(fastest_schedule, traced.workload)
    if not step.is_train_step:
        search = functools.partial(_leaving_room, traced.workload, step.held)
    factor = _EAGER_FACTOR if step.is_eager else 1
    try:
        room = int(budget / factor) - step.held
        return planner.choose(search, room, trial, compiled=step.is_compiled)
    except planner.BudgetError as error:
        if not error.smallest or (factor == 1 and not step.held):
            raise
        needed = 2 * error.smallest + step.held if step.held else error.smallest
        smallest = math.ceil(factor * needed / MIB)
        if step.held:
            cause = f"earlier calls of the model in this step keep {step.held / MIB:,.0f} MiB"
            remedy = "make the calls in a train_step, which is planned whole"
        else:
            cause, remedy = "an eager step holds more than a graph", "run the step in a tf.function"
        raise planner.BudgetError(
            f"No plan fits in {budget / MIB:,.0f} MiB of step memory, because {cause}. Raise "
            f"memory_budget to {smallest}MiB, or {remedy}.",
            smallest * MIB,
        ) from None


def _offloaded(node: Node) -> Node:
    if isinstance(node, Group):
        return dataclasses.replace(node, offload=True)
    plan = dataclasses.replace(node.plan, offload=node.plan.granularity is not None)
    return dataclasses.replace(node, plan=plan)


def _has_idle_tiles(workload: Workload, best: Prediction[Schedule]) -> bool:
    """Tells whether a block that was left uncut for its tiles is recomputed without them."""
    untiled = (x for node in best.choice for x in steps_of(node) if x.plan.granularity != "tiled")
    large = (x for x in untiled if workload.blocks[x.index].may_tile)
    peak = max((workload.cost(x.index, x.plan).peak for x in large), default=0)
    return 2 * peak > best.memory + workload.gradients


def _leanest_division(
    traced: TracedStep, step: TrainingStep, sample: Sequence[Any], rules: Rules, request: Request
) -> tuple[TracedStep, Prediction[Schedule]]:
    """Tries finer blocks where the first ones may be too coarse, and keeps the leaner."""
    plain_bytes = functools.cache(lambda: plain_step_bytes(step, sample, traced.loss_tiling))
    best = traced, _leanest(traced.workload, request, plain_bytes)

    def leaner(rules: Rules) -> tuple[TracedStep, Prediction[Schedule]]:
        finer = trace_blocks(step, sample, rules, traced.loss_tiling, 0, traced.second_order)
        other = _leanest(finer.workload, request, plain_bytes)
        _log.debug("With %s, a step should take %d MiB.", rules, other.memory // MIB)
        return (finer, other) if other.memory < _CLEARLY * best[1].memory else best

    if not rules.may_copy_code and traced.marker.obstacles:
        best = leaner(rules := dataclasses.replace(rules, may_copy_code=True))
    if not request.policy.is_tiled and _has_idle_tiles(best[0].workload, best[1]):
        best = leaner(dataclasses.replace(rules, least_tiled=None))
    is_large = _may_gain_by_space(traced.workload, best[1].memory)
    if is_large and request.least_tiled is not None and _may_tile_space(traced, step, rules):
        best = leaner(dataclasses.replace(rules, tiles_space=True))
    return best


def _may_gain_by_space(workload: Workload, memory: int) -> bool:
    """Each batch norm ends a loop, so a deep network of those takes long to trace for little."""
    is_slow = memory < _LARGE_STEP and any(block.normalizes for block in workload.blocks)
    share = _LEAN_WITH_NORMS if is_slow else _LEAN
    return memory > max(_SMALL_STEP, share * plain_schedule(workload).memory)


def _may_tile_space(traced: TracedStep, step: TrainingStep, rules: Rules) -> bool:
    """An eager step would have to trace the whole network anew each time."""
    return traced.marker.has_neighbours and not step.is_eager and rules.members is None


def _division_within(
    budget: int, traced: TracedStep, step: TrainingStep, sample: Sequence[Any], rules: Rules
) -> tuple[TracedStep, Prediction[Schedule]]:
    """Tiles of space and time take long to trace, so they come first only if little else can fit.

    A trial of a plan that is far too large would leave the process that large.
    """

    def in_space() -> TracedStep:
        spatial = dataclasses.replace(rules, tiles_space=True)
        return trace_blocks(step, sample, spatial, traced.loss_tiling, budget, traced.second_order)

    divisions, least = [lambda: traced], 0.0
    if _may_tile_space(traced, step, rules):
        least = fastest_schedule(traced.workload, budget).memory / planner.FAR
        divisions.insert(0 if least > budget else 1, in_space)
    refusals: list[planner.BudgetError] = []
    for division in divisions:
        if refusals and refusals[0].smallest < least:
            break
        try:
            return (found := division()), _within(budget, found, step, sample)
        except planner.BudgetError as error:
            if not error.smallest:
                raise
            refusals.append(error)
    raise min(refusals, key=lambda error: error.smallest)


def _plan(step: TrainingStep, sample: Sequence[Any], request: Request) -> StepPlan:
    model, budget, rules = step.model, None, request.rules(step.model, step.is_eager)
    if request.policy.memory_budget:
        has_state = getattr(getattr(model, "optimizer", None), "built", False)
        reserved = planner.reserved_bytes(model.trainable_weights, has_optimizer_state=has_state)
        budget = planner.budget_bytes(request.policy.memory_budget, reserved)
    traced = traced_step(step, sample, rules, request, budget)
    if budget is not None:
        traced, best = _division_within(budget, traced, step, sample, rules)
    else:
        traced, best = _leanest_division(traced, step, sample, rules, request)
    report = step_report(traced.workload, best)
    if best.choice == plain_schedule(traced.workload).choice:
        report = dataclasses.replace(report, plain_memory=best.memory)
    _log.debug("The plan for %r:\n%s", model.name, report)
    schedule = list(map(_offloaded, best.choice)) if request.policy.offload else best.choice
    loss_tiling = request.loss_tiling(budget) if step.is_eager else traced.loss_tiling
    return StepPlan(
        step,
        [tf.TensorSpec(x.shape, x.dtype) for x in sample],
        traced.marker.plans(schedule),
        loss_tiling if step.is_train_step else None,
        report,
        kept_bytes(traced.workload, best.choice) + traced.workload.gradients,
        None if budget else advice_on(traced, report, step, request),
    )


def plan_step(step: TrainingStep, sample: Sequence[Any], request: Request) -> StepPlan:
    """Plans a step for a sample of tensors or `tf.TensorSpec`s. The model is left as it was.

    Raises:
        BudgetError: The request has a budget, and nothing fits it.
    """

    def attempt() -> StepPlan:
        with steps.outside_the_step(step.model):
            return _plan(step, sample, request)

    def building(tensors: list[tf.Tensor]) -> None:
        with taken_over(), recomputation_switch(False):
            step.gradients(tensors)

    try:
        with contextlib.suppress(Unbuilt):
            return attempt()
        with steps.outside_the_step(step.model):
            steps.make_variables(building, sample)
        return attempt()
    except Unbuilt:
        raise ValueError("The step makes new variables each time that it runs.") from None
    finally:
        heap.release()  # the graphs that were traced


def examined(plan: StepPlan, batch: Sequence[tf.Tensor] = ()) -> StepReport:
    """Returns a plan's report, with a measurement if its step can be run for trial.

    The trial is on `batch`, if that is given, and else on the plan's sample unless that is a guess.
    The plain step that it is compared with is traced whole, with an untiled loss.
    """
    step, report, sample = plan.step, plan.report, batch or plan.sample
    trial = functools.partial(measure_step, step, sample, plan.calls, plan.loss_tiling, False)
    with steps.outside_the_step(step.model):
        plain = plain_step_bytes(step, plan.sample, None)
        measured = None if batch else report.measured
        if measured is None and (batch or not plan.is_guessed):
            measured = planner.measured_if_safe(trial, report.estimate)
    shapes = tuple(tuple(x.shape) for x in (plan.sample if measured is None else sample))
    return dataclasses.replace(report, plain_memory=plain, measured=measured, shapes=shapes)
