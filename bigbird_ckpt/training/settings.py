"""Checks a run's settings against each other and against what its folder already holds."""

import logging

from bigbird_ckpt.core import flag_table
from bigbird_ckpt.core.vocabulary import Vocabulary
from bigbird_ckpt.pretrained.archive import Archive
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.recompute.policy import RecomputePolicy
from bigbird_ckpt.training.task import Params, Task

_log = logging.getLogger(__name__)


def check_settings(task: Task, params: Params) -> None:
    """Refuses what is missing, pointless or unsupported. Needs no data."""
    for flag in flag_table.GROUPS["Unsupported"]:
        if params[flag.name] != flag.default:
            raise ValueError(
                f"--{flag.name} is {params[flag.name]!r}, but {flag.help} is not supported; "
                "leave the flag out."
            )
    reads_data = params["do_train"] or params["do_eval"]
    if not reads_data and not params["do_export"]:
        raise ValueError("There is nothing to do; give --do_train, --do_eval or --do_export.")
    for name in ("data_dir", "output_dir") if reads_data else ("output_dir",):
        if not params[name]:
            raise ValueError(f"--{name} is missing; give a folder.")
    RecomputePolicy.from_params(params, task.layer_counts(params))
    task.check(params)


def check_same_run(checkpoint: Archive, task: str, params: Params) -> None:
    """Refuses a checkpoint of another model, and warns of other changes that alter the results."""
    saved = {**checkpoint.manifest["params"], "task": checkpoint.manifest["task"]}
    now = {**params, "task": task}

    def changed(names: list[str]) -> str:
        return ", ".join(
            f"{name}={saved[name]} (now {now[name]})"
            for name in names
            if name in saved and saved[name] != now[name]
        )

    own = flag_table.TASKS[task]
    fixed = ["task", *_names("Architecture"), *own.architecture]
    free = [*_names("Attention"), "max_encoder_length", "substitute_newline"]
    if params["do_train"]:
        fixed += ["optimizer"]
        free += [*_names("Optimization", "Dropout and initialization"), "seed", "precision"]
        free += _names(own.group)
        free = [name for name in free if name not in ("eval_batch_size", "beam_size", "alpha")]
    if conflicts := changed(fixed if saved["task"] == task else ["task"]):
        raise ValueError(
            f"{checkpoint.path} was trained with {conflicts}; "
            "give the same flags, or another --output_dir."
        )
    if changes := changed(free):
        _log.warning("%s was trained with %s.", checkpoint.path, changes)


def existing_vocabulary(checkpoint: Archive | None, params: Params) -> Vocabulary | None:
    """Returns the vocabulary that the flags or the weights dictate, or None to train one."""
    given = Vocabulary.from_file(params["vocab_model_file"]) if params["vocab_model_file"] else None
    if checkpoint is None and not params["init_checkpoint"]:
        return given
    source = checkpoint or open_source(params["init_checkpoint"])
    if source.vocabulary is None:
        if given is None:
            raise ValueError(
                f"{source.path} holds no vocabulary; give the --vocab_model_file that it was "
                "trained with."
            )
        return given
    if given is not None and given.serialized != source.vocabulary:
        raise ValueError(
            f"{source.path} was trained with another vocabulary than {params['vocab_model_file']}; "
            "leave --vocab_model_file out to use the checkpoint's."
        )
    return Vocabulary(source.vocabulary)


def _names(*groups: str) -> list[str]:
    return [flag.name for group in groups for flag in flag_table.GROUPS[group]]
