"""`memory_limit`: the fastest settings that keep the process within it and training the same.

Measuring a layer leaves compiled programs behind, so a process of its own does the choosing.
"""

import bisect
import contextlib
import dataclasses
import itertools
import json
import logging
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.recompute.planning import planner
from bigbird_ckpt.recompute.planning.planner import MIB, BudgetError
from bigbird_ckpt.recompute.policies import policy_options
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.training.sizing.peak import COMPILER, Peak, Specimen, caveat
from bigbird_ckpt.training.stepping import pressure
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.task import Task, task_class

MARGIN = 1.05  # on a predicted peak, for the prediction's error

_log = logging.getLogger(__name__)
_TILED = RecomputePolicy("tiled")
_LEAN = (_TILED, RecomputePolicy("full"))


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


def within_limit(task: Task, layout: Layout) -> Task:
    """Returns the task with the chosen settings, or raises `BudgetError` with what would fit."""
    limit = limit_bytes(task.settings)
    if limit is None or not task.settings.run.do_train:
        return task
    if layout.strategy:
        raise ValueError(
            "--memory_limit bounds a process with one device, and this run has more; give "
            "--recompute_memory_budget, which bounds each device's step."
        )
    # On an accelerator this process holds the device, and programs take none of its memory.
    answer = _answer(task, limit) if has_accelerator() else _answer_of_child(task, limit)
    if "refusal" in answer:
        raise BudgetError(answer["refusal"], answer["smallest"])
    _log.info("%s", answer["report"])
    if doubt := caveat():
        _log.warning("%s", doubt)
    return task.updated(**answer["flags"])


def _answer_of_child(task: Task, limit: int) -> dict[str, Any]:
    script = (
        f"from bigbird_ckpt import cli; cli.import_tensorflow(); import {__name__} as m; m._serve()"
    )
    question = json.dumps([task.name, dict(task.settings.params), limit, planner.held_memory()])
    command = [sys.executable, "-c", f"import bigbird_ckpt_launcher; {script}"]
    child = subprocess.run(command, input=question, capture_output=True, text=True)
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2]
        raise OSError(f"Planning for --memory_limit failed with status {child.returncode}: {cause}")
    return json.loads(child.stdout.splitlines()[-1])


def _serve() -> None:
    name, params, limit, parent = json.load(sys.stdin)
    with planner.capped(limit - parent):
        print(json.dumps(_answer(task_class(name)(params), limit)))


def _answer(task: Task, limit: int) -> dict[str, Any]:
    try:
        chosen, peak = choose(Specimen(task), limit)
    except BudgetError as error:
        return {"refusal": str(error), "smallest": error.smallest}
    size, policy = chosen.settings.micro_batch_size, chosen.settings.policy
    flags = policy.to_params() | {"jit_compile": False}
    flags |= {"micro_batch_size": chosen.settings.memory.micro_batch_size}
    report = (
        f"To stay within {limit / MIB:,.0f} MiB: {policy}, and {size} example(s) in a pass. The "
        f"predicted peak is {peak.total / MIB:,.0f} MiB."
    )
    return {"flags": flags, "report": report}


def _batch_sizes(task: Task) -> Iterator[Task]:
    """Yields the task with each micro-batch size that may be chosen, the largest first."""
    yield task
    whole = task.settings.optimizer.train_batch_size
    for size in range(task.settings.micro_batch_size - 1, 0, -1):
        if whole % size == 0:  # or the last part would need a compilation of its own
            yield task.updated(micro_batch_size=size)


def choose(specimen: Specimen, limit: int) -> tuple[Task, Peak]:
    """Keeps a policy that the user gave if it fits. Otherwise takes the fastest that does."""
    given = specimen.task.settings.policy

    def fits(peak: Peak) -> bool:
        return peak.total * MARGIN <= limit

    for task in _batch_sizes(specimen.task) if given.is_on else ():
        if fits(peak := specimen.peak(given, pressure.step_size(task.settings), task)):
            return task, peak
    found: list[tuple[float, Task, Peak]] = []
    for task in _batch_sizes(specimen.task):
        size = pressure.step_size(task.settings)
        room = room_for_step(specimen, limit, task)
        for budget in (room, room - COMPILER):  # a compiled policy needs room for that too
            with contextlib.suppress(BudgetError):
                best = planner.choose(specimen.workload(size), budget) if budget > 0 else None
                if best and fits(peak := specimen.peak(best.policy, size, task)):
                    policy = planner.with_offload(best.policy, given.offload).to_params()
                    found.append((best.seconds / size.batch, task.updated(**policy), peak))
                    break
    if (
        not found
    ):  # the planner knows only steps: tiles may free gradients, and `full` compiles none
        for own, lean in itertools.product(_batch_sizes(specimen.task), _LEAN):
            if fits(peak := specimen.peak(lean, pressure.step_size(own.settings), own)):
                return own.updated(**lean.to_params()), peak
        raise _refusal(specimen, task, limit)
    fastest = min(seconds for seconds, *_ in found)
    return next((task, peak) for seconds, task, peak in found if seconds <= 1.05 * fastest)


def room_for_step(specimen: Specimen, limit: int, task: Task) -> int:
    """Returns the step memory that the other parts leave, to the MiB."""
    size = pressure.step_size(task.settings)

    def is_over(mib: int) -> bool:
        return specimen.around(mib * MIB, size, task).total * MARGIN > limit

    return max(bisect.bisect_left(range(limit // MIB + 1), True, key=is_over) - 1, 0) * MIB


def _refusal(specimen: Specimen, task: Task, limit: int) -> BudgetError:
    """`task` has the smallest micro-batches. The remedies are predicted with tiled layers."""
    settings, size = task.settings, pressure.step_size(task.settings)

    def needs(peak: Peak) -> int:
        return -int(-peak.total * MARGIN // MIB)

    def is_too_long(length: int) -> bool:
        return (
            needs(specimen.peak(_TILED, dataclasses.replace(size, length=length), task)) * MIB
            > limit
        )

    remedies, lengths = {}, range(64, size.length, 64)
    if count := bisect.bisect_left(lengths, True, key=is_too_long):
        shorter = dataclasses.replace(size, length=lengths[count - 1])
        remedies[f"--max_encoder_length={shorter.length}"] = specimen.peak(_TILED, shorter, task)
    if not settings.optimizer.lora_rank:
        leaner = task.updated(optimizer="AdamW8bit")
        remedies["--optimizer=AdamW8bit"] = specimen.peak(_TILED, size, leaner)
        remedies["--lora_rank=8"] = Specimen(task.updated(lora_rank=8)).peak(_TILED, size)
    smallest = min(needs(specimen.peak(policy, size, task)) for policy in _LEAN)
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
