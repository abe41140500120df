"""Settles a run's settings: from its flags, its starting weights and what its folder holds."""

import difflib
import logging
import os
from pathlib import Path
from typing import Any

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.flag_table import GIVEN, names_in
from bigbird_ckpt.config.model import apply_length_rules
from bigbird_ckpt.pretrained.archive import Archive
from bigbird_ckpt.pretrained.inheritance import inherited
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import Params, Task

_log = logging.getLogger(__name__)
_DERIVED = "derived_flags"  # those that came from the starting weights or from the data
_SHAPING = ("max_encoder_length", "max_decoder_length", "substitute_newline")


def plain(params: Params) -> dict[str, Any]:
    """Returns the settings with paths as text, and warns of names that look mistyped."""
    known = flag_table.defaults()
    for name in params.keys() - known.keys():
        if near := difflib.get_close_matches(name, list(known), 1, 0.85):
            _log.warning("There is no setting %r; did you mean %r?", name, near[0])
    return {n: os.fspath(x) if isinstance(x, os.PathLike) else x for n, x in params.items()}


def check_folder(folder: Path) -> None:
    """Refuses a folder that holds a model in another format, whose files a run could replace."""
    for path in (*folder.glob("*.index"), *folder.glob("*.safetensors")):
        raise ValueError(
            f"{folder} holds another model ({path.name}); give it as --init_checkpoint, with "
            "another --output_dir."
        )


def check_request(params: Params) -> None:
    """Refuses a run that lacks a folder or has nothing to do."""
    reads_data = params["do_train"] or params["do_eval"]
    if not reads_data and not params["do_export"]:
        raise ValueError("There is nothing to do; give --do_train, --do_eval or --do_export.")
    for name in ("data_dir", "output_dir") if reads_data else ("output_dir",):
        if not params[name]:
            raise ValueError(f"--{name} is missing; give a folder.")
    if params["export_format"] != "saved_model" and not params["do_export"]:
        raise ValueError("--export_format has no effect without --do_export; give both.")


def check_model(task: Task, params: Params) -> None:
    """Refuses flags that make no sense together. Needs no data."""
    apply_length_rules(params)
    RecomputePolicy.from_params(params, task.layer_counts(params))
    if (params["num_frozen_layers"] or 0) > params["num_hidden_layers"]:
        raise ValueError(
            f"--num_frozen_layers is {params['num_frozen_layers']}, but the encoder has "
            f"{params['num_hidden_layers']} layers."
        )
    task.check(params)


def with_derived(params: Params, found: Params) -> dict[str, Any]:
    """Adds settings that the user left open, and notes that a resumed run needs them too."""
    return {**params, **found, _DERIVED: sorted({*params.get(_DERIVED, ()), *found})}


def from_source(task: Task, params: Params, source: WeightSource) -> dict[str, Any]:
    """Gives the flags that were not set the values that the starting weights need."""
    given = {name: params[name] for name in params[GIVEN]}
    found = inherited(source, given, params["max_encoder_length"])
    found = {name: value for name, value in found.items() if name in params}
    return with_derived(params, found | task.adapt(source, {**params, **found}))


def from_checkpoint(task: Task, params: Params, checkpoint: Archive) -> dict[str, Any]:
    """Gives the flags that were not set the values that the run found for them at its start.

    So resuming needs neither the starting weights nor a network. A run that only evaluates or
    exports also takes the model's sizes and lengths from its checkpoint.
    """
    saved = checkpoint.manifest["params"]
    if checkpoint.manifest["task"] != task.name:
        check_same_run(checkpoint, task.name, params)
    names = list(saved.get(_DERIVED, ()))
    if params["init_checkpoint"] != saved["init_checkpoint"] and params["do_train"]:
        names = [name for name in names if name == "start_id"]  # the rest were another model's
    if not params["do_train"]:
        names += [*names_in("Architecture", "Attention"), *_SHAPING]
        names += flag_table.TASKS[task.name].architecture
    kept = [name for name in names if name in saved and name in params]
    return with_derived(params, {name: saved[name] for name in kept if name not in params[GIVEN]})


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
    fixed = ["task", *names_in("Architecture"), *own.architecture]
    fixed.remove("layer_norm_epsilon")
    free = [*names_in("Attention"), "max_encoder_length", "substitute_newline"]
    free += ["layer_norm_epsilon"]
    if params["do_train"]:
        fixed += ["optimizer", "num_frozen_layers"]
        free += [*names_in("Optimization", "Dropout and initialization", own.group), "seed"]
        free += ["precision", "init_checkpoint", "replicas"]
        free = [name for name in free if name not in ("eval_batch_size", "beam_size", "alpha")]
    if conflicts := changed(fixed if saved["task"] == task else ["task"]):
        raise ValueError(
            f"{checkpoint.path} was trained with {conflicts}; "
            "give the same flags, or another --output_dir."
        )
    if changes := changed(free):
        _log.warning("%s was trained with %s.", checkpoint.path, changes)


def existing_vocabulary(source: Archive | WeightSource | None, params: Params) -> Vocabulary | None:
    """Returns the vocabulary that the flags or the weights dictate, or None to train one."""
    given = Vocabulary.from_file(params["vocab_model_file"]) if params["vocab_model_file"] else None
    if source is None:
        return given
    if source.vocabulary is None:
        if given is None:
            raise ValueError(
                f"{source.path} holds no vocabulary; give the --vocab_model_file that it was "
                "trained with."
            )
        return given
    own = Vocabulary(source.vocabulary)
    if given is not None and not given.has_pieces_of(own):
        raise ValueError(
            f"{source.path} was trained with another vocabulary than {params['vocab_model_file']}; "
            "leave --vocab_model_file out to use the checkpoint's."
        )
    return given or own


def with_vocabulary(params: Params, vocabulary: Vocabulary, rows: int | None) -> dict[str, Any]:
    """Sets the size and the special ids. `rows` is the size of the word table to be loaded."""
    if rows is not None and len(vocabulary) > rows:
        raise ValueError(
            f"The vocabulary has {len(vocabulary)} pieces, but the weights only {rows}; give the "
            "--vocab_model_file that they were trained with."
        )
    found = {"vocab_size": rows or len(vocabulary), "pad_id": vocabulary.special("pad")}
    if "start_id" not in params:
        return {**params, **found}
    found["end_id"] = vocabulary.special("end")
    start = {"start_id": vocabulary.special("start")} if params["start_id"] is None else {}
    return with_derived({**params, **found}, start)
