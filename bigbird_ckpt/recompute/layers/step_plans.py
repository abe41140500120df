"""Planning a Keras model's training step: trace it, find its blocks, and schedule them.

Without a budget nothing is run or timed. The plan is then the leanest in which no block is
computed more than twice. With a budget it is the fastest that fits.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.finding import Rules
from bigbird_ckpt.recompute.blocks.recording import Unbuilt, refusing_unbuilt
from bigbird_ckpt.recompute.blocks.schedule import Group, Node
from bigbird_ckpt.recompute.blocks.schedule import steps as steps_of
from bigbird_ckpt.recompute.blocks.splitting import Splitter, taken_over
from bigbird_ckpt.recompute.graphs import liveness
from bigbird_ckpt.recompute.layers import steps
from bigbird_ckpt.recompute.layers.following import CallKey, CallPlan, Follower, Marker
from bigbird_ckpt.recompute.layers.tiled_loss import LossTiling, TiledStep, tiling_loss
from bigbird_ckpt.recompute.planning import planner, trials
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
from bigbird_ckpt.recompute.planning.workloads import UNDECIDED, SecondOrder, trace_workload
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.replay.context import recomputation_switch
from bigbird_ckpt.recompute.replay.python_state import python_state_kept
from bigbird_ckpt.recompute.runtime import heap, internals
from bigbird_ckpt.recompute.runtime.capacity import MIB
from bigbird_ckpt.recompute.tiling.tile_sizes import device

_log = logging.getLogger(__name__)
_WORTHWHILE, _LITTLE = 0.97, 0.9  # of the plain step's memory
_CLEARLY = 0.8  # of one estimate, below which another is trusted to be leaner
_NEGLIGIBLE_SHARE = 0.01  # of the plain step's memory
_TINY_STEP, _SMALL_STEP = MIB // 16, 16 * MIB
_HEAVY_OUTPUTS = 12  # Under a budget, outputs are worth tiling from this fraction of it.
_LATER_SHARE = 16  # A model's later calls in one step keep this fraction of what is left.
SECOND_ORDER = (
    "its gradients are differentiated in their turn, which keeps all that a replay makes. Use "
    "smaller batches, with the optimizer's gradient_accumulation_steps."
)


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user asked of a model.

    Attributes:
        policy: It treats all layers alike, or has a budget. If it is off, the planner is free.
        members: The names of the only layers to recompute, or None for all.
    """

    policy: RecomputePolicy
    members: tuple[str, ...] | None = None

    @property
    def least_tiled(self) -> int | None:
        """The bytes of a tensor from which tiles pay, or None if there are to be none."""
        return {"full": None, "tiled": 0}.get(self.policy.granularity, 2 * device().filling_bytes)

    def rules(self, model: keras.Layer, is_eager: bool) -> Rules:
        """An eager step would have to record the user's code anew each time, which is slow."""
        inside = internals.sublayers(model)
        members = frozenset(id(x) for x in inside if x.name in (self.members or ()))
        # What would be tiled makes a good block without tiles too.
        least = (
            Request(RecomputePolicy()).least_tiled if self.least_tiled is None else self.least_tiled
        )
        return Rules(
            least, not is_eager, None if self.members is None else members, is_eager=is_eager
        )

    def loss_tiling(self, budget: int | None = None) -> LossTiling | None:
        """Says from which size the head and the loss run in tiles."""
        if self.least_tiled is None:
            return None
        least = 2 * self.least_tiled if budget is None else budget // _HEAVY_OUTPUTS
        return LossTiling(self.policy.tile_size, least)


@dataclasses.dataclass(frozen=True)
class TrainingStep:
    """A step to plan for.

    Attributes:
        gradients: Takes the sample, and returns the gradients without applying them.
        is_whole: Whether it is the model's `train_step`. If not, it is one call of the model with a
            stand-in for the loss, and the user's loop may make further calls.
        held: The bytes that earlier calls in that loop keep.
    """

    model: Any
    gradients: Callable[[list[tf.Tensor]], list[Any]]
    is_whole: bool
    is_eager: bool
    is_compiled: bool
    held: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class StepPlan:
    """How a step runs on batches up to one size. It holds nothing of the graphs that were traced.

    Attributes:
        kept: The bytes that its blocks hold between the passes, and those of its gradients.
        advice: If it saves next to nothing, the cause and the remedy.
    """

    step: TrainingStep
    sample: Sequence[tf.TensorSpec]
    calls: dict[CallKey, CallPlan]
    loss_tiling: LossTiling | None
    report: StepReport
    kept: int
    advice: str | None


@contextlib.contextmanager
def _splitting(
    model: keras.Layer, splitter: Splitter, loss_tiling: LossTiling | None
) -> Iterator[TiledStep | None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(splitter.dividing_calls())
        yield stack.enter_context(tiling_loss(model, loss_tiling)) if loss_tiling else None


def following(
    model: keras.Layer, plan: StepPlan, has_budget: bool
) -> contextlib.AbstractContextManager[Any]:
    """Has the step that runs in the block follow a plan."""
    return _splitting(model, Follower(plan.calls, has_budget), plan.loss_tiling)


@dataclasses.dataclass
class _Traced:
    """A step whose blocks have been found.

    Attributes:
        loss: What became of its head and its loss, if they were to be tiled.
        second_order: The calls whose gradients are differentiated, and which stay plain.
    """

    workload: Workload
    marker: Marker
    loss_tiling: LossTiling | None
    loss: TiledStep | None
    second_order: frozenset[CallKey]


def _trace(
    step: TrainingStep,
    sample: Sequence[Any],
    rules: Rules,
    loss_tiling: LossTiling | None,
    most_to_run: int,
    second_order: frozenset[CallKey] = frozenset(),
) -> _Traced:
    layers = [step.model, *internals.sublayers(step.model)]
    leaves_head = loss_tiling is not None or rules.least_tiled != 0
    seen: list[tuple[Marker, TiledStep | None]] = []

    def marked(tensors: list[tf.Tensor]) -> list[Any]:
        marker = Marker(
            step.model, dataclasses.replace(rules, leaves_head=leaves_head), second_order
        )
        with refusing_unbuilt(layers), _splitting(step.model, marker, loss_tiling) as loss:
            seen.append((marker, loss))
            return step.gradients(tensors)

    try:
        with python_state_kept(layers):
            workload = trace_workload(marked, sample, most_to_run, _log.debug, UNDECIDED)
    except SecondOrder as found:
        plain = second_order | {seen[-1][0].blocks[found.args[0]]}
        return _trace(step, sample, rules, loss_tiling, most_to_run, plain)
    return _Traced(workload, seen[-1][0], loss_tiling, seen[-1][1], second_order)


def _traced(
    step: TrainingStep, sample: Sequence[Any], rules: Rules, request: Request, budget: int | None
) -> _Traced:
    """Tiles the head and the loss, unless that would take more memory than it saves."""
    tiling = request.loss_tiling(budget) if step.is_whole and not step.is_eager else None
    traced = _trace(step, sample, rules, tiling, budget or 0)
    head, loss = total_size(traced.workload.head), traced.loss
    if tiling is None or loss is None or not loss.is_tiled or head <= loss.size + NEGLIGIBLE:
        return traced
    reason = loss.reason or "its tiles would take more memory than its whole outputs"
    tiling = dataclasses.replace(tiling, obstacle=reason)
    whole = _trace(step, sample, rules, tiling, budget or 0, traced.second_order)
    return whole if total_size(whole.workload.head) + NEGLIGIBLE < head else traced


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
        best = free if free.memory < _LITTLE * best.memory else best
    best = predict(workload, best.choice, best.choice)
    is_tiled = any(x.plan.granularity == "tiled" for node in best.choice for x in steps_of(node))
    is_asked_for = is_chosen or (is_tiled and policy.is_tiled)
    at_loss = kept_bytes(workload, best.choice) + total_size(workload.head) - workload.gradients
    if plain.memory < 2 * best.memory and at_loss < best.memory:
        # Adding up the blocks overstates a plain step, so its own graph decides the closer cases.
        plain = dataclasses.replace(plain, memory=min(plain.memory, plain_bytes()))
    if is_asked_for and best.memory <= plain.memory + NEGLIGIBLE:
        return best
    return best if best.memory < _WORTHWHILE * plain.memory else plain


def _plain_bytes(step: TrainingStep, sample: Sequence[Any], loss_tiling: LossTiling | None) -> int:
    """Estimates the step in which no block is recomputed, from the graph of both its passes."""

    def plainly(tensors: list[tf.Tensor]) -> list[Any]:
        with _splitting(step.model, Follower({}, False), loss_tiling):
            return step.gradients(tensors)

    with python_state_kept([step.model, *internals.sublayers(step.model)]):
        return liveness.peak_bytes(trials.isolated(lambda: trials.traced(plainly, sample)).graph)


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


def _trial(
    step: TrainingStep,
    sample: Sequence[Any],
    calls: dict[CallKey, CallPlan],
    loss_tiling: LossTiling | None,
    with_gaps: bool = True,
) -> int:
    """Runs the step's two passes without changing the model, and returns their step memory."""

    def gradients(tensors: list[tf.Tensor]) -> list[Any]:
        with _splitting(step.model, Follower(calls, True), loss_tiling):
            return step.gradients(tensors)

    return planner.trial_memory(gradients, sample, step.is_compiled, with_gaps)


def _within(
    budget: int, traced: _Traced, step: TrainingStep, sample: Sequence[Any]
) -> Prediction[Schedule]:
    def trial(schedule: Schedule) -> int:
        return _trial(step, sample, traced.marker.plans(schedule), traced.loss_tiling)

    search = functools.partial(fastest_schedule, traced.workload)
    if not step.is_whole:
        search = functools.partial(_leaving_room, traced.workload, step.held)
    try:
        return planner.choose(search, budget - step.held, trial, compiled=step.is_compiled)
    except planner.BudgetError as error:
        if not (step.held and error.smallest):
            raise
        smallest = 2 * error.smallest + step.held // MIB * MIB
        raise planner.BudgetError(
            f"No plan fits in {budget / MIB:,.0f} MiB of step memory, because the step calls the "
            f"model again while earlier calls keep {step.held / MIB:,.0f} MiB. Raise memory_budget "
            f"to {smallest // MIB}MiB, or make the calls in a train_step, which is planned whole.",
            smallest,
        ) from None


def _advice(
    traced: _Traced, report: StepReport, step: TrainingStep, request: Request
) -> str | None:
    """Names the cause and a remedy, if the step saves next to nothing."""
    loss = traced.loss
    if report.estimate <= _LITTLE * report.plain_memory or (loss and loss.is_tiled):
        return None
    if traced.second_order:
        return SECOND_ORDER
    if request.members is not None or total_size(report.largest) < _TINY_STEP:
        return None
    for name, obstacle in traced.marker.obstacles[:1]:
        remedy = (
            "Run the step in a tf.function" if step.is_eager else "Move that into a small layer"
        )
        return f"no region can hold the code of {name}, because {obstacle}. {remedy}."
    if traced.workload.gradients > report.plain_memory:
        return "its gradients take more than its activations. Freeze layers, or use LoRA."
    if 2 * total_size(traced.workload.head) < report.plain_memory:
        return (
            f"most of its step's memory is held by {report.largest[0].layer}, whose replay would "
            "hold as much. Use smaller batches, with the optimizer's gradient_accumulation_steps."
        )
    if request.least_tiled is None:
        remedy = "Leave out granularity, so that they can run in tiles."
    elif step.is_whole:
        remedy = (
            "They run in tiles if the loss is given to compile, treats each position by itself, "
            "and is the only reader of the outputs. Otherwise use smaller batches."
        )
    else:
        remedy = (
            "Train with fit, or wrap a function that computes both in "
            "recompute_grad(..., granularity='tiled')."
        )
    return f"its head and its loss hold most of the step's memory. {remedy}"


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
    traced: _Traced, step: TrainingStep, sample: Sequence[Any], rules: Rules, request: Request
) -> tuple[_Traced, Prediction[Schedule]]:
    """Tries finer blocks where the first ones may be too coarse, and keeps the leaner."""
    plain_bytes = functools.cache(lambda: _plain_bytes(step, sample, traced.loss_tiling))
    best = traced, _leanest(traced.workload, request, plain_bytes)

    def leaner(rules: Rules) -> tuple[_Traced, Prediction[Schedule]]:
        finer = _trace(step, sample, rules, traced.loss_tiling, 0, traced.second_order)
        other = _leanest(finer.workload, request, plain_bytes)
        return (finer, other) if other.memory < _CLEARLY * best[1].memory else best

    if not rules.may_copy_code and traced.marker.obstacles:
        best = leaner(rules := dataclasses.replace(rules, may_copy_code=True))
    if not request.policy.is_tiled and _has_idle_tiles(best[0].workload, best[1]):
        best = leaner(dataclasses.replace(rules, least_tiled=None))
    return best


def _plan(step: TrainingStep, sample: Sequence[Any], request: Request) -> StepPlan:
    model, budget, rules = step.model, None, request.rules(step.model, step.is_eager)
    if request.policy.memory_budget:
        has_state = getattr(getattr(model, "optimizer", None), "built", False)
        reserved = planner.reserved_bytes(model.trainable_weights, has_optimizer_state=has_state)
        budget = planner.budget_bytes(request.policy.memory_budget, reserved)
    traced = _traced(step, sample, rules, request, budget)
    if budget is not None:
        best = _within(budget, traced, step, sample)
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
        loss_tiling if step.is_whole else None,
        report,
        kept_bytes(traced.workload, best.choice) + traced.workload.gradients,
        None if budget else _advice(traced, report, step, request),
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


def examined(plan: StepPlan) -> StepReport:
    """Returns a plan's report, with a measurement if its step can be run for trial.

    The plain step that it is compared with is traced whole, with an untiled loss.
    """
    step, report = plan.step, plan.report
    with steps.outside_the_step(step.model):
        report = dataclasses.replace(report, plain_memory=_plain_bytes(step, plan.sample, None))
        trial = functools.partial(_trial, step, plan.sample, plan.calls, plan.loss_tiling, False)
        measured = report.measured or planner.measured_if_safe(trial, report.estimate)
    return dataclasses.replace(report, measured=measured)
