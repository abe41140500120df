"""`memory_limit`: the fastest settings that keep the process within it and training the same.

Measuring a layer leaves compiled programs behind, so a process of its own does the choosing.
"""

import bisect
import json
import logging
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.recompute.planning.cost_model import Prediction
from bigbird_ckpt.recompute.planning.planner import BudgetError
from bigbird_ckpt.recompute.policies import policy_options
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime import capacity
from bigbird_ckpt.recompute.runtime.capacity import MIB
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.training.sizing.peak import Forecast, Peak, caveat
from bigbird_ckpt.training.stepping.guard import TIGHT, Guard, Setting
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.task import Task, task_class

MARGIN = 1.05  # on a predicted peak, for the prediction's error

_log = logging.getLogger(__name__)
_TILED = RecomputePolicy("tiled")
_LEAN = (_TILED, RecomputePolicy("full"))  # tiles may free gradients, and `full` compiles nothing


def limit_bytes(settings: Settings) -> int | None:
    """Returns `memory_limit` in bytes, or None if there is none."""
    given = settings.memory.memory_limit
    if given is None:
        return None
    size = policy_options.read({"memory_budget": given}).get("memory_budget")
    if not isinstance(size, int) or size < 1:
        raise ValueError(
            f"memory_limit must be a size with a unit, such as 2300MiB, not {given!r}."
        )
    for flag, clashes in (
        ("recompute_memory_budget", settings.policy.memory_budget),
        ("jit_compile", settings.memory.jit_compile),
    ):
        if clashes:
            raise ValueError(f"--memory_limit cannot foresee what --{flag} does; give one of them.")
    return size


def within_limit(task: Task, layout: Layout) -> tuple[Task, Guard | None]:
    """Returns the task with the chosen settings, and the guard that is to watch its run.

    Raises:
        BudgetError: Nothing fits. The message says what would.
    """
    limit = limit_bytes(task.settings)
    if limit is None or not task.settings.run.do_train:
        return task, None
    if layout.strategy:
        raise ValueError(
            "--memory_limit bounds a process with one device, and this run has more; give "
            "--recompute_memory_budget, which bounds each device's step."
        )
    _log.info("Planning for --memory_limit, which measures the layers and may take minutes.")
    # On an accelerator this process holds the device, and programs take none of its memory.
    answer = _answer(task, limit) if has_accelerator() else _answer_of_child(task, limit)
    if "refusal" in answer:
        raise BudgetError(answer["refusal"], answer["smallest"])
    _log.info("%s", answer["report"])
    if doubt := caveat():
        _log.warning("%s", doubt)
    settings = [Setting(*setting) for setting in answer["settings"]]
    return task.updated(**settings[0].flags), Guard(limit, settings)


def _answer_of_child(task: Task, limit: int) -> dict[str, Any]:
    script = (
        f"from bigbird_ckpt import cli; cli.import_tensorflow(); import {__name__} as m; m._serve()"
    )
    question = json.dumps([task.name, dict(task.settings.params), limit, capacity.held_memory()])
    command = [sys.executable, "-c", f"import bigbird_ckpt_launcher; {script}"]
    child = subprocess.run(command, input=question, capture_output=True, text=True)
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2]
        raise OSError(f"Planning for --memory_limit failed with status {child.returncode}: {cause}")
    return json.loads(child.stdout.splitlines()[-1])


def _serve() -> None:
    name, params, limit, parent = json.load(sys.stdin)
    with capacity.capped(limit - parent):
        print(json.dumps(_answer(task_class(name)(params), limit)))


def _answer(task: Task, limit: int) -> dict[str, Any]:
    forecast = Forecast(task)
    try:
        chosen, peak = choose(forecast, limit)
    except BudgetError as error:
        return {"refusal": str(error), "smallest": error.smallest}
    size, policy = chosen.settings.micro_batch_size, chosen.settings.policy
    report = (
        f"To stay within {limit / MIB:,.0f} MiB: {policy}, and {size} example(s) in a pass. The "
        f"predicted peak is {peak.total / MIB:,.0f} MiB."
    )
    return {"settings": list(_ever_leaner(forecast, chosen)), "report": report}


def _ever_leaner(forecast: Forecast, chosen: Task) -> Iterator[Setting]:
    """Yields the chosen setting, and then those to which the run can retreat."""
    *_, smallest = _batch_sizes(chosen)
    offload, previous = chosen.settings.policy.offload, None
    options = [(chosen, chosen.settings.policy)]
    options += [(task, lean.with_offload(offload)) for task in (chosen, smallest) for lean in _LEAN]
    peaks = [(forecast.peak(policy, task), task, policy) for task, policy in options]
    for peak, task, policy in [peaks[0], *sorted(peaks[1:], key=lambda x: -x[0].total)]:
        if previous is None or peak.total < previous:
            flags = policy.to_params() | {"jit_compile": False}
            flags |= {"micro_batch_size": task.settings.memory.micro_batch_size}
            yield Setting(flags, peak.activations + peak.gradients)
            previous = peak.total


def _batch_sizes(task: Task) -> Iterator[Task]:
    """Yields the task with each micro-batch size that may be chosen, the largest first."""
    yield task
    whole = task.settings.optimizer.train_batch_size
    for size in range(task.settings.micro_batch_size - 1, 0, -1):
        if whole % size == 0:  # or the last part would need a compilation of its own
            yield task.updated(micro_batch_size=size)


def choose(forecast: Forecast, limit: int) -> tuple[Task, Peak]:
    """Keeps a policy that the user gave if it fits. Otherwise takes the fastest that does.

    Near the limit, the guard has freed memory leave the process at once. On a CPU that slows all
    but tiled layers several times, so those count as the fastest unless another plan stays clear.

    Raises:
        BudgetError: Nothing fits.
    """
    given = forecast.task.settings.policy

    def fits(policy: RecomputePolicy, task: Task) -> bool:
        return forecast.peak(policy, task).total * MARGIN <= limit

    for task in _batch_sizes(forecast.task) if given.is_on and not given.memory_budget else ():
        if fits(given, task):
            return task, forecast.peak(given, task)
    tiled = ((task, _TILED) for task in _batch_sizes(forecast.task) if fits(_TILED, task))
    found = None
    if not has_accelerator():
        found = _fastest(forecast, int(TIGHT * limit)) or next(tiled, None)
    if not (found := found or _fastest(forecast, limit)):
        raise refusal(forecast, limit)
    task, policy = found
    chosen = task.updated(**policy.with_offload(given.offload).to_params())
    return chosen, forecast.peak(policy, task)


def _fastest(forecast: Forecast, limit: int) -> tuple[Task, RecomputePolicy] | None:
    options: list[tuple[float, Task, RecomputePolicy]] = []
    for task in _batch_sizes(forecast.task):

        def is_within(prediction: Prediction[RecomputePolicy], task: Task = task) -> bool:
            return forecast.peak(prediction.choice, task).total * MARGIN <= limit

        # Once something fits, smaller passes can only be faster if they recompute nothing.
        search = forecast.search(task)
        best = search.predict(RecomputePolicy()) if options else search.fastest(is_within)
        if is_within(best):
            options.append((best.seconds / task.settings.micro_batch_size, task, best.choice))
            if not best.choice.is_on:
                break
    fastest = min((seconds for seconds, *_ in options), default=0)
    return next(((task, x) for seconds, task, x in options if seconds <= 1.05 * fastest), None)


def refusal(forecast: Forecast, limit: int) -> BudgetError:
    """Names the smallest limit, and remedies that are predicted with tiled layers."""
    # The smallest passes need not be the leanest, because several hold all the gradients.
    tasks = list(_batch_sizes(forecast.task))
    task = min(tasks, key=lambda task: forecast.peak(_TILED, task).total)
    settings, tiled = task.settings, forecast.peak(_TILED, task).total
    growth = forecast.growth(_TILED, task)

    def needs(total: float) -> int:
        return -int(-total * MARGIN // MIB)

    def is_too_long(length: int) -> bool:
        return needs(tiled + growth.added_to_peak(length)) * MIB > limit

    remedies, lengths = {}, range(64, settings.data.max_encoder_length, 64)
    if count := bisect.bisect_left(lengths, True, key=is_too_long):
        shorter = lengths[count - 1]
        remedies[f"--max_encoder_length={shorter}"] = tiled + growth.added_to_peak(shorter)
    if not settings.optimizer.lora_rank:
        leaner = task.updated(optimizer="AdamW8bit")
        remedies["--optimizer=AdamW8bit"] = forecast.peak(_TILED, leaner).total
        remedies["--lora_rank=8"] = Forecast(task.updated(lora_rank=8)).peak(_TILED).total
    smallest = min(needs(forecast.peak(policy, x).total) for policy in _LEAN for x in tasks)
    fitting = [
        f"{flag} ({needs(x):,} MiB)" for flag, x in remedies.items() if needs(x) * MIB <= limit
    ]
    least = min(map(needs, remedies.values()), default=smallest)
    advice = f"These would fit, but change the training: {'; '.join(fitting)}."
    if not fitting:
        advice = (
            "Neither a shorter length, the 8-bit optimizer nor LoRA would fit by itself; the "
            f"leanest takes {min(least, smallest):,} MiB. Use a smaller model."
        )
    return BudgetError(
        f"No setting that leaves training the same fits in {limit / MIB:,.0f} MiB; "
        f"--memory_limit={smallest}MiB would. {advice}",
        smallest * MIB,
    )
