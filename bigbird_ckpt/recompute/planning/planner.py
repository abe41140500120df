"""Choosing the fastest way to run a step within a memory budget."""

import contextlib
import dataclasses
import gc
import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs import liveness
from bigbird_ckpt.recompute.planning import trials
from bigbird_ckpt.recompute.planning.cost_model import Choice, Prediction
from bigbird_ckpt.recompute.replay.undo import Irreversible
from bigbird_ckpt.recompute.runtime import capacity, device_errors, internals
from bigbird_ckpt.recompute.runtime.capacity import MIB
from bigbird_ckpt.recompute.runtime.gradients import RecomputeError
from bigbird_ckpt.recompute.runtime.memory import can_measure, step_memory, weight_bytes

# Given bytes of step memory, a search returns the fastest choice predicted to stay within them, or
# else the leanest of all.
Search = Callable[[float], Prediction[Choice]]

_log = logging.getLogger(__name__)
_MARGIN = 1.15  # for a prediction's error, and for the order in which TensorFlow happens to run ops
_MEASURED_MARGIN = 1.08  # for that order alone
_TRIAL_MARGIN = 1.1  # for the first choice that is to be measured
_LEAST_MARGIN = 9 * MIB  # from step to step, resident memory strays this far on a busy machine
_GAPS = 0.2  # of the bytes in small tensors
_CLEARLY = 1.6  # a prediction this far below the budget needs no trial
FAR = 1.25  # of a budget, above which a prediction is trusted not to fit
_LONGEST_TRIAL, _MOST_TRIALS = 6.0, 3  # seconds for a step, and trials before the leanest one's


class BudgetError(ValueError):
    """No way to run a step fits its memory budget.

    The planner raises it before any weight is updated. Catch it to try again with `smallest`.

    Args:
        message: The cause and the remedy.
        smallest: The least budget, in bytes, that would do. It is kept as an attribute.

    Example:
        >>> BudgetError("Nothing fits.", smallest=2**20).smallest
        1048576
    """

    ag_pass_through = True  # or AutoGraph would change its type

    def __init__(self, message: str, smallest: int = 0) -> None:
        super().__init__(message)
        # Keras raises an error in a layer's call anew, from its message alone.
        named = re.search(r" (\d+)MiB", message)
        self.smallest = smallest or (int(named[1]) * MIB if named else 0)


def needed(prediction: Prediction[Any]) -> int:
    """Returns the smallest budget under which the planner accepts a prediction."""
    size, margin = prediction.memory, _MARGIN
    if prediction.measured is not None:
        size, margin = prediction.measured, _MEASURED_MARGIN
    return math.ceil(max(size * margin, size + min(_LEAST_MARGIN, size / 2)) / MIB) * MIB


def as_if_measured(predicted: int) -> int:
    """Returns the measurement that needs the same budget as a prediction, whose margin is wider."""
    return math.ceil(predicted * _MARGIN / _MEASURED_MARGIN)


def reserved_bytes(
    weights: Sequence[keras.Variable], gradient_copies: int = 1, has_optimizer_state: bool = False
) -> int:
    """Returns what training these weights will still allocate besides a step's own memory.

    That is their gradients, and Adam's two moments unless the optimizer's state exists already.
    """
    return (gradient_copies + 2 * (not has_optimizer_state)) * weight_bytes(weights)


def budget_bytes(budget: int | str | None, reserved: int) -> int:
    """Returns a budget as a number: "auto" is the free memory, less the `reserved` bytes."""
    return budget if isinstance(budget, int) else capacity.free_memory() - reserved


def trial_memory(
    step: Callable[[Any], Any], sample: Any, compiled: bool = False, with_gaps: bool = True
) -> int:
    """Runs `step(sample)` in a `tf.function`, and returns its step memory.

    No state changes: a step whose effects could not be undone raises `Irreversible` instead.
    `with_gaps` adds what the heap loses between the many small tensors that loops save.
    """

    def run() -> int:
        batch = tf.nest.map_structure(
            lambda x: trials.sample_like(x) if isinstance(x, tf.TensorSpec) else x, sample
        )
        function = trials.traced(step, batch, compiled=compiled)
        with trials.variables_kept(function):
            may_profile = not liveness.has_lists(function.graph)
            size = step_memory(lambda: function(batch), may_profile=may_profile)
        small = liveness.small_list_bytes(function.graph) if with_gaps and not compiled else 0
        return size + round(_GAPS * min(small, size))

    try:
        return trials.isolated(run)
    finally:
        gc.collect()  # the trial's graph


def choose(
    search: Search[Choice],
    budget: int,
    trial: Callable[[Choice], int] | None = None,
    setting: str = "memory_budget",
    compiled: bool = False,
) -> Prediction[Choice]:
    """Returns the fastest choice that fits in `budget` bytes of step memory.

    Args:
        search: Finds the choices, by their predicted costs.
        trial: Measures the whole step under a choice. One that then takes too much is passed over,
            and the search goes on with the prediction's error taken into account.
        setting: The name under which the user gave the budget.
        compiled: Whether XLA compiles the step. Its memory cannot be predicted then, so a choice
            fits only if its trial does.

    Raises:
        BudgetError: Nothing fits.
    """
    target = max((budget // MIB * MIB - 1) / (_TRIAL_MARGIN if trial else _MARGIN), 0)
    target = min(target, max(budget // MIB * MIB - _LEAST_MARGIN, budget // MIB * MIB / 1.5))
    tried: dict[Any, Prediction[Choice]] = {}
    for attempt in range(_MOST_TRIALS + 1):
        best = search(target if attempt < _MOST_TRIALS else 0)
        is_leanest = best.memory > target or attempt == _MOST_TRIALS
        if best.choice not in tried:
            tried[best.choice] = _tried(best, budget, trial, compiled, is_leanest)
            _log.debug("For %d MiB, the search gave %s.", budget // MIB, tried[best.choice])
            if compiled and tried[best.choice].measured is None and needed(best) <= budget:
                raise BudgetError(
                    f"Cannot keep {setting} in a step that XLA compiles, because that step cannot "
                    "be measured here. Set jit_compile=False and leave auto_jit off."
                )
        if needed(best := tried[best.choice]) <= budget:
            return best
        if is_leanest:
            break
        target = best.memory * budget / needed(best) * 0.97
    leanest = min(tried.values(), key=needed)
    # Another trial of the same choice may measure a little more, or catch a peak that this missed.
    if leanest.measured is not None:
        leanest = dataclasses.replace(leanest, measured=max(leanest.measured, leanest.memory))
    smallest = math.ceil(needed(leanest) * (1.0 if leanest.measured is None else 1.05) / MIB)
    raise BudgetError(
        f"No plan fits in {max(budget, 0) / MIB:,.0f} MiB of step memory. The smallest budget that "
        f"would is {smallest}MiB. Raise {setting}, or lower the batch size or the length.",
        smallest * MIB,
    )


def _tried(
    prediction: Prediction[Choice],
    budget: int,
    trial: Callable[[Choice], int] | None,
    compiled: bool,
    is_leanest: bool,
) -> Prediction[Choice]:
    """A long step runs for trial only if the budget would otherwise be refused, and narrowly."""
    size = prediction.memory * _CLEARLY
    is_needed = size + _LEAST_MARGIN >= budget and prediction.seconds < _LONGEST_TRIAL
    is_needed |= is_leanest and needed(prediction) > budget > prediction.memory / FAR
    if trial is None or not (compiled or is_needed):
        return prediction
    try:
        measured = _measured(lambda: trial(prediction.choice), prediction.memory)
    except (tf.errors.OpError, RecomputeError) as error:
        if not (isinstance(error, RecomputeError) or device_errors.is_out_of_memory(error)):
            raise
        measured = round(max(size, budget * _MARGIN))
    return dataclasses.replace(prediction, measured=measured)


def _measured(trial: Callable[[], int], predicted: int) -> int | None:
    if predicted * _CLEARLY < capacity.free_memory() and can_measure():
        # A made-up sample may be invalid, and an effect may be one that cannot be undone.
        with contextlib.suppress(tf.errors.InvalidArgumentError, Irreversible):
            return trial()
    return None


def measured_if_safe(trial: Callable[[], int], predicted: int) -> int | None:
    """Returns what a trial measures, or None if it might not fit or cannot be run."""
    with contextlib.suppress(tf.errors.OpError, BudgetError):
        return _measured(trial, predicted)
    return None


def is_compiled() -> bool:
    """Tells whether XLA compiles the graph that is being traced, and so lays out its memory."""
    return internals.in_xla_context() or "auto_jit" in os.environ.get("TF_XLA_FLAGS", "")
