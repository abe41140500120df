"""Choosing the fastest policy whose step fits a memory budget."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import os
import pathlib
import warnings
from collections.abc import Iterator

import psutil
import tensorflow as tf

from bigbird_ckpt.recompute.planning.cost_model import Prediction, Workload, predict
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.policies.schedule import LayerPlan
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.recompute.tiling.tiles import default_tile_size

MIB = 2**20
_MARGIN = 1.15  # for the model's error, and for the order in which TensorFlow happens to run ops
_LEAST_MARGIN = 9 * MIB  # from step to step, resident memory strays this far on a busy machine
_QUICK = 1.0  # seconds for a layer, below which trying one more tile size costs little
_CAP = contextvars.ContextVar("cap", default=math.inf)
_CGROUPS = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "rss"),
)


class BudgetError(ValueError):
    """No policy fits. `smallest` is the least budget, in bytes, that one would."""

    ag_pass_through = True  # or AutoGraph would change its type

    def __init__(self, message: str, smallest: int = 0) -> None:
        super().__init__(message)
        self.smallest = smallest


def needed(prediction: Prediction) -> int:
    """Returns the smallest budget under which the planner accepts a prediction."""
    size = prediction.memory
    return math.ceil(max(size * _MARGIN, size + min(_LEAST_MARGIN, size / 2)) / MIB) * MIB


def _mixes(
    counts: list[int], lean: str, tile: int | None, selective: bool
) -> Iterator[RecomputePolicy]:
    """The leanest layers come first: what the later ones keep is gone when their turn comes."""
    total = sum(counts)
    yield RecomputePolicy(lean, tile)
    for first in range(total):
        for second in range(total - first + 1 if selective else 1):
            own_tile = tile if first else None
            if first and not second and len(counts) == 1:
                yield RecomputePolicy(lean, tile, method="block", num_layers=first)
            elif second == total:
                yield RecomputePolicy("selective")
            elif first or second:
                each = [lean] * first + ["selective"] * second + [None] * (total - first - second)
                yield RecomputePolicy(each, own_tile)


def _groupings(most: int, lean: str, tile: int | None) -> Iterator[RecomputePolicy]:
    for size in range(2, most):
        yield RecomputePolicy(lean, tile, method="uniform", num_layers=size)
        if lean == "full":
            yield RecomputePolicy(lean, nested_groups=[size])
        for inner in range(2, size // 2 + 1):
            if size % inner == 0:
                yield RecomputePolicy(lean, tile, nested_groups=[size, inner])
                if inner >= 4:
                    yield RecomputePolicy(lean, tile, nested_groups=[size, inner, 2])


def candidates(workload: Workload, lean: str, tile: int | None = None) -> list[Prediction]:
    """Predicts the policies whose leanest layers have this granularity and tile size."""
    counts = [len(stack) for stack in workload.stacks]
    policies = [
        *_mixes(counts, lean, tile, "selective" in workload.granularities),
        *_groupings(max(counts), lean, tile),
    ]
    return [predict(workload, policy) for policy in policies]


def choose(workload: Workload, budget: int) -> Prediction:
    """Returns the fastest policy that fits in `budget` bytes, or raises `BudgetError`."""
    found = [predict(workload, RecomputePolicy())]
    if needed(found[0]) <= budget:
        return found[0]

    def best() -> Prediction | None:
        fitting = [prediction for prediction in found if needed(prediction) <= budget]
        return min(fitting, key=lambda p: (p.seconds, p.memory), default=None)

    found += candidates(workload, "full")
    if "tiled" in workload.granularities:
        size = default_tile_size()
        found += candidates(workload, "tiled")
        first = workload.stacks[0][0].under(LayerPlan("tiled", size))
        if has_accelerator() or first.seconds < _QUICK:
            found += candidates(workload, "tiled", size * 4)
        # Smaller tiles are slower, so they can only win against groups.
        chosen = best()
        if not chosen or chosen.policy.nested_groups or chosen.policy.method == "uniform":
            found += candidates(workload, "tiled", size // 4)
    if chosen := best():
        return chosen
    leanest = min(found, key=lambda p: (needed(p), p.seconds))
    raise BudgetError(
        f"No recompute policy fits in {max(budget, 0) / MIB:,.0f} MiB of step memory. The smallest "
        f"budget that would is {needed(leanest) // MIB}MiB, with {leanest.policy}. Raise "
        "recompute_memory_budget, or lower the batch size or the length.",
        needed(leanest),
    )


def resolve(policy: RecomputePolicy, workload: Workload, reserved: int) -> RecomputePolicy:
    """Turns a policy with a budget into a definite one. `auto` leaves `reserved` bytes free."""
    budget = policy.memory_budget
    size = budget if isinstance(budget, int) else free_memory() - reserved
    return with_offload(choose(workload, size).policy, policy.offload)


def with_offload(policy: RecomputePolicy, offload: bool) -> RecomputePolicy:
    """Adds offloading to a policy, if that saves any input."""
    return dataclasses.replace(policy, offload=offload and policy.is_on)


def warn_if_compiled(will_be: bool = False) -> None:
    """XLA lays out a compiled step's memory by itself, which the cost model does not follow."""
    if will_be or internals.in_xla_context() or "auto_jit" in os.environ.get("TF_XLA_FLAGS", ""):
        warnings.warn(
            "recompute_memory_budget is planned for a plain tf.function, and this step may exceed "
            "it because XLA compiles it whole. Set jit_compile=False and leave auto_jit off.",
            stacklevel=1,
        )


@functools.cache
def _gpu_limit() -> int:
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        return next(d.memory_limit_bytes for d in session.list_devices() if d.device_type == "GPU")


def held_memory() -> int:
    """Returns the bytes that this process holds on the first GPU, or else on the host."""
    if tf.config.get_visible_devices("GPU"):
        return int(tf.config.experimental.get_memory_info("GPU:0")["current"])
    return int(psutil.Process().memory_info().rss)


@contextlib.contextmanager
def capped(limit: int) -> Iterator[None]:
    """During the block, `free_memory` offers no more than would take this process to `limit`."""
    token = _CAP.set(limit)
    try:
        yield
    finally:
        _CAP.reset(token)


def free_memory() -> int:
    """Returns the bytes that the first GPU has free, or else the host or its container."""
    if tf.config.get_visible_devices("GPU"):
        return _gpu_limit() - held_memory()
    free = min(psutil.virtual_memory().available, _CAP.get() - held_memory())
    for limit_file, stat_file, field in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):  # no container, or no limit
            used = dict(line.split() for line in pathlib.Path(stat_file).read_text().splitlines())
            free = min(free, int(pathlib.Path(limit_file).read_text()) - int(used[field]))
    return int(free)
