"""`plan_memory`: a run's peak memory and a step's time under each policy."""

import bisect
import dataclasses
from collections.abc import Callable

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.plan.report import MemoryPlan, PlanRow
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.recompute.planning import planner
from bigbird_ckpt.recompute.planning.cost_model import Prediction
from bigbird_ckpt.recompute.planning.workloads import Progress
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime import capacity
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import flag_checks, inheritance
from bigbird_ckpt.training.sizing import limit
from bigbird_ckpt.training.sizing.peak import Forecast
from bigbird_ckpt.training.task import Task, task_class

_LONGEST, _LARGEST_BATCH, _LENGTH_UNIT = 2**27, 2**20, 64


def _most(fits: Callable[[int], bool], unit: int, most: int) -> int:
    return unit * bisect.bisect_left(range(unit, most + 1, unit), True, key=lambda n: not fits(n))


def _resolved(params: Params, name: str) -> Task:
    """Resolves the flags as a new run does, as far as that needs no data."""
    task_type, settings = task_class(name), Settings.from_flags(params, name)
    flag_table.check_values(settings.params)
    source = open_source(start) if (start := settings.run.init_checkpoint) else None
    if source:
        settings = inheritance.from_source(task_type, settings, source)
    elif file := settings.data.vocab_model_file:
        settings = settings.replace(vocab_size=len(Vocabulary.from_file(file)))
    settings = inheritance.for_fine_tuning(settings, source)
    flag_checks.check_ranks(settings)
    flag_checks.check_training(task := task_type(settings))
    return task


def plan_memory(
    params: Params, task: str = "classifier", progress: Progress = lambda _: None
) -> MemoryPlan:
    """Predicts a run's peak memory and a step's time under each policy, without training.

    Each distinct layer is measured on this machine the first time, and the whole model need not
    fit. A policy fits if the peak is within `memory_limit`, or else within the free memory, and if
    its step is within any `recompute_memory_budget`. All sizes are those of one device.

    Args:
        params: The run's flags, by their names without dashes. The others keep their defaults.
        task: The name of the task whose command would be run.
        progress: Is called with a sentence as each measurement starts.

    Returns:
        A `MemoryPlan`, which prints as the table of `bigbird-ckpt plan`.

    Raises:
        ValueError: The training command would refuse these flags.

    Example:
        >>> flags = {"max_encoder_length": 4096, "train_batch_size": 1}
        >>> plan = plan_memory(flags)  # doctest: +SKIP
        >>> print(plan.chosen)  # doctest: +SKIP
    """
    run = _resolved(params, task)
    settings, given = run.settings, run.settings.policy
    room = limit.limit_bytes(settings) or capacity.free_memory() + capacity.held_memory()
    budget = given.memory_budget if isinstance(given.memory_budget, int) else None
    forecast = Forecast(run, progress=progress)
    search, length = forecast.search(), settings.data.max_encoder_length

    def is_in_budget(step: Prediction[RecomputePolicy], added: float = 0) -> bool:
        scaled = dataclasses.replace(step, memory=max(round(step.memory + added), 0))
        return budget is None or planner.needed(scaled) <= budget

    def fits(step: Prediction[RecomputePolicy]) -> bool:
        return is_in_budget(step) and forecast.peak(step.choice).total * limit.MARGIN <= room

    def row(name: str, step: Prediction[RecomputePolicy]) -> PlanRow:
        parts, growth = forecast.peak(step.choice), forecast.growth(step.choice)

        def fits_at(length: int, batch: int = settings.micro_batch_size) -> bool:
            size = length, batch / settings.micro_batch_size
            is_within = (parts.total + growth.added_to_peak(*size)) * limit.MARGIN <= room
            return is_within and is_in_budget(step, growth.added_to_step(*size))

        longest = _most(fits_at, _LENGTH_UNIT, _LONGEST)
        batch = _most(lambda n: fits_at(length, n), 1, _LARGEST_BATCH)
        verdict = fits(step)
        return PlanRow(name, step.choice, step.memory, step.seconds, verdict, longest, batch, parts)

    steps = {"off": search.predict(RecomputePolicy())}
    steps |= {x: search.predict(RecomputePolicy(x)) for x in ("selective", "full", "tiled")}
    if (most := max(search.layer_counts, default=0)) > 2:
        groups = (RecomputePolicy(method="uniform", num_layers=n) for n in range(2, most))
        steps["tiled, in groups"] = min(map(search.predict, groups), key=lambda p: p.memory)
    if given.is_on and not given.memory_budget:
        steps["as given"] = search.predict(given)
    fitting = list(filter(fits, [*steps.values(), search.fastest(fits)]))
    chosen, refusal, advice = None, None, None
    if fitting:
        steps["fastest that fits"] = min(fitting, key=lambda step: step.seconds)
        chosen = steps["fastest that fits"].choice
    else:
        try:
            if budget is not None:
                planner.choose(search, budget, setting="recompute_memory_budget")
            leaner = limit.choose(forecast, room)[0].settings  # the whole process is too large
            advice = f"This fits: {leaner.policy} --micro_batch_size={leaner.micro_batch_size}"
        except planner.BudgetError as error:
            refusal = str(error)
    rows = tuple(row(name, step) for name, step in steps.items())
    parts = rows[0].parts
    for_step = min(
        max(int(room / limit.MARGIN) - parts.total + parts.activations, 0), budget or room
    )
    fixed = parts.weights, parts.gradients, parts.optimizer
    return MemoryPlan(*fixed, for_step, rows, chosen, refusal, room, advice)
