"""The declared settings as tables: the flags of each task, and their defaults."""

import dataclasses
import difflib
import warnings
from typing import Any

from bigbird_ckpt.config import model, run
from bigbird_ckpt.config.architecture_table import config_class
from bigbird_ckpt.config.fields import Params, Setting, SettingGroup
from bigbird_ckpt.config.task_table import TRAINED_TASKS, task_entry
from bigbird_ckpt.recompute.policies.policy_options import POLICY_FLAGS

CONFIG_VERSION = 1
# Keys of `params` that list the settings which the user chose, and those which a run filled in.
GIVEN, DERIVED = "given_flags", "derived_flags"

_GOOGLES_KEYS = ("batch_size", "predict_batch_size")  # which its scripts add to `params`


def _flags(group: type[SettingGroup], *listed_elsewhere: type[SettingGroup]) -> tuple[Setting, ...]:
    others = {name for other in listed_elsewhere for name in other.declared()}
    return tuple(x for x in group.declared().values() if x.is_flag and x.name not in others)


# The flags under their titles in the help. No behaviour depends on a title.
GROUPS: dict[str, tuple[Setting, ...]] = {
    "Run": _flags(run.RunSettings),
    "Data": _flags(run.DataSettings),
    **{entry.title: _flags(entry.settings) for entry in TRAINED_TASKS.values()},
    "Memory and speed": _flags(run.MemorySettings),
    "Optimization": _flags(run.OptimizerSettings, run.LoraSettings),
    "LoRA": _flags(run.LoraSettings),
    "Attention": _flags(model.AttentionSettings),
    "Dropout and initialization": _flags(model.DropoutSettings),
    "Architecture": _flags(
        model.BigBirdConfig,
        *(model.InputSizes, model.AttentionSettings, model.DropoutSettings, model.DecoderSettings),
    ),
    "Devices": _flags(run.DeviceSettings, run.TpuSettings),
    "TPU": _flags(run.TpuSettings),
}


def groups_of(task: str | None) -> dict[str, tuple[Setting, ...]]:
    """Returns the flags that `task` takes, by title, with its defaults. None means all flags."""
    if task is None:
        return dict(GROUPS)
    entry = task_entry(task)
    foreign = {other.title for other in TRAINED_TASKS.values() if other is not entry}
    return {
        title: tuple(
            dataclasses.replace(flag, default=entry.defaults.get(flag.name, flag.default))
            for flag in group
        )
        for title, group in (GROUPS | {entry.title: _flags(entry.settings)}).items()
        if title not in foreign
    }


def flags_of(task: str | None) -> list[Setting]:
    """Returns the flags of `groups_of(task)` in one list."""
    return [flag for group in groups_of(task).values() for flag in group]


def settings_of(task: str | None, params: Params) -> dict[str, Setting]:
    """Returns by name the flags of `task`, and its and its architecture's other settings."""
    entries = [task_entry(task)] if task else TRAINED_TASKS.values()
    groups: list[type[SettingGroup]] = [config_class(params), run.OptimizerSettings]
    groups += [entry.settings for entry in entries]
    declared = [x for group in groups for x in group.declared().values()]
    known_flags = {flag.name for flag in flags_of(None)}
    others = [x for x in declared if x.name not in known_flags]
    return {x.name: x for x in (*flags_of(task), *others)}


def defaults(task: str | None = None) -> dict[str, Any]:
    """Returns the default of every flag that `task` takes, whatever `FLAGS` holds."""
    table = {flag.name: flag.default for flag in flags_of(task)}
    return {**table, "config_version": CONFIG_VERSION, GIVEN: []}


def completed(task: str | None, params: Params) -> dict[str, Any]:
    """Returns `params` over the defaults, with the names of those that were chosen under `GIVEN`.

    A pretrained model brings its own values for the others. Where `params` started from `defaults`
    or `as_dictionary`, a value that equals its default was not chosen unless its flag was set.
    """
    usual = defaults(task)
    changed = {name for name, value in params.items() if name in usual and value != usual[name]}
    given = {*params.get(GIVEN, params), *changed} - {GIVEN}
    return usual | dict(params) | {GIVEN: sorted(given)}


def check_values(params: Params) -> None:
    """Refuses values from Python that a command line would, and NaN, which passes any limits.

    None stands for a default. A policy checks its own options.
    """
    declared = settings_of(None, params)
    for name, value in params.items():
        if value is not None and name in declared and name not in POLICY_FLAGS:
            declared[name].check(value)


def warn_of_near_misses(params: Params) -> None:
    """Warns of each key that is no setting, but is spelled almost like one.

    Other unknown keys pass in silence, since users of Google's BigBird keep their own in `params`.
    """
    known = {*settings_of(None, params), *defaults(), DERIVED, *_GOOGLES_KEYS}
    for name in params:
        if name in known:
            continue
        spelling = str(name).lower().replace("-", "_")
        if near := difflib.get_close_matches(spelling, sorted(known), 1, 0.85):
            # Python shows a warning from one place once, however many models get these params.
            warnings.warn(f"There is no setting {name!r}; did you mean {near[0]!r}?", stacklevel=1)
