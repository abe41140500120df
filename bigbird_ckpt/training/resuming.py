"""Compares a command with the stored run that it opens, so that no flag is ignored."""

import logging
import os
from pathlib import Path
from typing import NoReturn

from bigbird_ckpt.config.fields import Params, Resume
from bigbird_ckpt.config.run import RunSettings
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.files.hub import is_hub_name
from bigbird_ckpt.pretrained.archive import Archive
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.training.inheritance import names_marked

_log = logging.getLogger(__name__)
_ELSEWHERE = "give another --output_dir"


def _changes(saved: Params, now: Params, names: list[str]) -> str:
    return ", ".join(
        f"{name}={saved[name]} (now {now[name]})"
        for name in names
        if name in saved and name in now and saved[name] != now[name]
    )


def _shaping_the_training(task: str, params: Params) -> list[str]:
    """Leaves out `init_checkpoint`, which `check_same_start` compares by its weights."""
    names = names_marked(task, params, Resume.SCHEDULE, Resume.TRAINING)
    return [name for name in names if name != "init_checkpoint"]


def _refuse(checkpoint: Archive, conflicts: str) -> NoReturn:
    raise ValueError(
        f"{checkpoint.path} was trained with {conflicts}; "
        "give the same flags, or another --output_dir."
    )


def check_same_task(checkpoint: Archive, task: str) -> None:
    """Refuses a checkpoint that was trained for another task."""
    if (stored := checkpoint.manifest["task"]) != task:
        _refuse(checkpoint, f"task={stored} (now {task})")


def check_same_run(checkpoint: Archive, settings: Settings) -> None:
    """Refuses a checkpoint of another model, and warns of other changes that alter the results."""
    task, saved = settings.task, checkpoint.params
    refused, warned = (names_marked(task, saved, rule) for rule in (Resume.FIXED, Resume.KEPT))
    if settings.run.do_train:
        refused += names_marked(task, saved, Resume.OPTIMIZER)
        warned += _shaping_the_training(task, saved)
    if conflicts := _changes(saved, settings.params, refused):
        _refuse(checkpoint, conflicts)
    if changes := _changes(saved, settings.params, warned):
        _log.warning("%s was trained with %s.", checkpoint.path, changes)


def check_ended_alike(checkpoint: Archive, settings: Settings) -> None:
    """Refuses flags that ask for other training than a run had, when it has no step left."""
    task, saved = settings.task, checkpoint.params
    names = {*_shaping_the_training(task, saved), *names_marked(task, saved, Resume.KEPT)}
    names |= {"validation_share", "scale_new_head"}
    if checkpoint.manifest["step"] <= settings.optimizer.num_train_steps:  # so it may end there
        names -= {"num_train_steps", "num_train_epochs", "early_stopping_patience"}
    if changes := _changes(saved, settings.params, sorted(names & settings.chosen)):
        raise ValueError(
            f"The run in {settings.run.output_dir} has ended, and was trained with {changes}. To "
            f"train with these flags, {_ELSEWHERE} or make the run longer; to only score or export "
            "it, give --nodo_train."
        )


def _place(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def check_same_start(checkpoint: Archive, run: RunSettings, has_ended: bool) -> None:
    """Refuses an `init_checkpoint` with other weights than the run started from.

    The same place is trusted while the run goes on, so that resuming needs neither it nor a
    network. So is a place in the run's own folder, which is how Google's users resume.
    """
    saved = RunSettings.from_params(checkpoint.params)
    given, former, stored = run.init_checkpoint, saved.init_checkpoint, saved.start_fingerprint
    if not given or _place(given).is_relative_to(_place(str(run.output_dir))):
        return
    if former and _place(former) == _place(given):
        can_compare = stored and not is_hub_name(given) and _place(given).exists()
        if not (has_ended and can_compare):
            return
    if stored and open_source(given).fingerprint == stored:
        return
    start = f"{checkpoint.path} started from {former or 'other weights'}"
    if stored or has_ended:
        raise ValueError(
            f"{start}, and not from those that {given} holds now. To start from these, "
            f"{_ELSEWHERE}; to go on with the stored run, leave --init_checkpoint out."
        )
    _log.warning("%s, and goes on from its own weights, not from %s.", start, given)
