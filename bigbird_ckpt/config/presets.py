"""Presets: flags that a launcher or `FLAGS` supplies, and that yield to what the user gives."""

import shlex
from collections.abc import Collection
from typing import Any

from absl import flags as absl_flags

from bigbird_ckpt.config import flag_parsing, flag_table
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.flag_table import GIVEN
from bigbird_ckpt.recompute.policies.policy_options import POLICY_FLAGS

PRESET = "presets_taken"  # the key of `params` that lists the given settings which are presets
# For each flag, the presets that were chosen to go with its former value.
_DISPLACED = {
    **dict.fromkeys(POLICY_FLAGS, POLICY_FLAGS),
    **dict.fromkeys(("window_overlap", "window_pooling"), ("cut_documents",)),
    **dict.fromkeys(("max_encoder_length", "masked_lm_prob"), ("max_predictions_per_seq",)),
    "warmup_ratio": ("num_warmup_steps",),
    "num_warmup_steps": ("warmup_ratio",),
    "num_train_epochs": (
        *("num_train_steps", "num_warmup_steps", "optimizer", "learning_rate", "lr_schedule"),
    ),
}


def still_open(presets: Params, given: Collection[str]) -> dict[str, Any]:
    """Returns the presets that the `given` settings neither replace nor make unfit."""
    displaced = {name for flag in given for name in (flag, *_DISPLACED.get(flag, ()))}
    return {name: value for name, value in presets.items() if name not in displaced}


def with_presets(task: str, params: Params) -> dict[str, Any]:
    """Adds the flags in the setting `presets` that are still open, as if they had been given."""
    words = shlex.split(params["presets"] or "")
    values = flag_parsing.parse(flag_table.groups_of(task), words)
    listed = {name: values[name].value for name in values if values[name].present}
    taken = still_open(listed, params[GIVEN])
    return {**params, **taken, GIVEN: sorted({*params[GIVEN], *taken}), PRESET: sorted(taken)}


def flags_that_are_set(values: absl_flags.FlagValues = absl_flags.FLAGS) -> dict[str, Any]:
    """Returns those of our flags that were set on `values`, or none if it lacks our flags.

    A script that redefines a flag sets it through its default.
    """
    shared = {flag.name: flag.default for flag in flag_table.flags_of(None)}
    if "use_gradient_checkpointing" not in values or "recompute_granularity" not in values:
        return {}
    flags = {name: values[name] for name in shared if name in values}
    return {
        name: flag.value
        for name, flag in flags.items()
        if not flag.using_default_value or flag.default != shared[name]
    }
