"""`plan_memory`: a run's peak memory and a step's time under each policy."""

import bisect
import dataclasses
import functools
from collections.abc import Callable

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.model import FULL_ATTENTION_UP_TO
from bigbird_ckpt.config.settings import Params
from bigbird_ckpt.layers.costs import Size
from bigbird_ckpt.plan.report import MemoryPlan, PlanRow
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.recompute.planning import planner
from bigbird_ckpt.recompute.planning.cost_model import predict
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.policies.policy_options import as_flags
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import flag_checks, inheritance
from bigbird_ckpt.training.sizing import limit
from bigbird_ckpt.training.sizing.peak import COMPILER, Specimen
from bigbird_ckpt.training.task import Task, task_class

_LONGEST, _LARGEST_BATCH = 2**27, 2**20


def _most(fits: Callable[[int], bool], unit: int, most: int) -> int:
    return unit * bisect.bisect_left(range(unit, most + 1, unit), True, key=lambda n: not fits(n))


def _resolved(params: Params, name: str) -> Task:
    """Resolves the flags as a new run does, as far as that needs no data."""
    kind, params = task_class(name), flag_table.completed(name, as_flags(params))
    flag_table.check_finite(params)
    source = open_source(params["init_checkpoint"]) if params["init_checkpoint"] else None
    if source:
        params = inheritance.from_source(kind, params, source)
    elif params["vocab_model_file"]:
        params["vocab_size"] = len(Vocabulary.from_file(params["vocab_model_file"]))
    params = inheritance.for_fine_tuning(name, params, source)
    flag_checks.check_ranks(params)
    flag_checks.check_training(kind, params)
    return kind(params)


def plan_memory(params: Params, task: str = "classifier") -> MemoryPlan:
    """Predicts a run's peak memory and a step's time under each policy, without the whole model.

    One layer is measured on this machine the first time. `params` are flags, over `task`'s
    defaults. A policy fits if the peak is within `memory_limit`, or else within the free memory,
    and if its step is within any `recompute_memory_budget`. All sizes are those of one device.
    """
    own = Specimen(_resolved(params, task))
    settings, size = own.task.settings, own.size
    config, given = settings.model, settings.policy
    room = limit.limit_bytes(settings) or planner.free_memory() + planner.held_memory()
    budget = given.memory_budget if isinstance(given.memory_budget, int) else None

    @functools.cache
    def sparse() -> Specimen:
        length = max(2 * FULL_ATTENTION_UP_TO, (2 * config.num_rand_blocks + 6) * config.block_size)
        positions = max(length, config.max_position_embeddings)
        return Specimen(
            own.task.updated(max_encoder_length=length, max_position_embeddings=positions)
        )

    def fits(policy: RecomputePolicy, size: Size) -> bool:
        turns_sparse = own.size.length <= FULL_ATTENTION_UP_TO < size.length
        specimen = sparse() if turns_sparse and config.attention_type == "block_sparse" else own
        step = predict(specimen.workload(size), policy)
        is_in_budget = budget is None or planner.needed(step) <= budget
        return is_in_budget and specimen.peak(policy, size).total * limit.MARGIN <= room

    def row(name: str, policy: RecomputePolicy) -> PlanRow:
        found = predict(own.workload(size), policy)
        longest = _most(
            lambda n: fits(policy, dataclasses.replace(size, length=n)), config.block_size, _LONGEST
        )
        batch = _most(lambda n: fits(policy, dataclasses.replace(size, batch=n)), 1, _LARGEST_BATCH)
        verdict, parts = fits(policy, size), own.peak(policy, size)
        return PlanRow(name, policy, found.memory, found.seconds, verdict, longest, batch, parts)

    policies = {"off": RecomputePolicy()}
    policies |= {kind: RecomputePolicy(kind) for kind in ("selective", "full", "tiled")}
    if (most := max(own.counts)) > 2:
        groups = [RecomputePolicy(method="uniform", num_layers=n) for n in range(2, most)]
        policies["tiled, in groups"] = min(
            groups, key=lambda p: predict(own.workload(size), p).memory
        )
    if given.is_on and not given.memory_budget:
        policies["as given"] = given
    for_step = min(limit.room_for_step(own, room, own.task), budget or room)
    chosen, refusal, advice = None, None, None
    try:
        if not fits(planner.choose(own.workload(size), for_step).policy, size):
            for_step = max(for_step - COMPILER, 0)  # which the planner does not count
        chosen = policies["fastest that fits"] = planner.choose(own.workload(size), for_step).policy
    except planner.BudgetError as error:
        refusal = str(error)
    if refusal and for_step != budget:  # the whole process is too large, not only the step
        try:
            leaner = limit.choose(own, room)[0].settings
            advice = f"This fits: {leaner.policy} --micro_batch_size={leaner.micro_batch_size}"
            refusal = None
        except planner.BudgetError as error:
            refusal = str(error)
    rows = tuple(row(name, policy) for name, policy in policies.items())
    parts = rows[0].parts
    fixed = parts.weights, parts.gradients, parts.optimizer
    return MemoryPlan(*fixed, for_step, rows, chosen, refusal, room, advice)
