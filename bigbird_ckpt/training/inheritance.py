"""What a run takes over: from its checkpoint, its starting weights and the tuned defaults.

A flag that the user gave always stays. The names of those that were filled in are kept under
`DERIVED`, so that a resumed run has the same values without its starting weights or a network.
"""

import logging
from pathlib import Path
from typing import Any

from bigbird_ckpt.config import flag_table, model_flags, task_table
from bigbird_ckpt.config.flag_table import GIVEN, names_in
from bigbird_ckpt.config.settings import Params
from bigbird_ckpt.pretrained.archive import Archive
from bigbird_ckpt.pretrained.inheritance import inherited
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.training.task import Task

DERIVED = "derived_flags"

_log = logging.getLogger(__name__)
_READING = ("max_encoder_length", "max_decoder_length", "substitute_newline", "text_pair_column")
_LORA_RATE = 10  # times the usual one, since adapters start at zero and are few
_WIDTH_EXPONENT, _HIGHEST_RATE = 1.5, 1e-3  # narrower models take higher rates
_LEANEST = ("recompute_memory_budget", "memory_limit")


def with_derived(params: Params, found: Params) -> dict[str, Any]:
    """Adds flags that the user left open, and notes that a resumed run needs them too."""
    return {**params, **found, DERIVED: sorted({*params.get(DERIVED, ()), *found})}


def _not_given(params: Params, values: Params) -> dict[str, Any]:
    return {n: x for n, x in values.items() if n in params and n not in params[GIVEN]}


def from_source(kind: type[Task], params: Params, source: WeightSource) -> dict[str, Any]:
    """Gives the flags that were not set the values that the starting weights need.

    Where a run is only evaluated or exported under another name, it reads text as it did.
    """
    if not params["do_train"] and source.length:
        saved = Archive(Path(source.path)).params
        params = {**params, **_not_given(params, {n: saved[n] for n in _READING if n in saved})}
    given = {name: params[name] for name in params[GIVEN]}
    found = inherited(source, given, params["max_encoder_length"])
    found = {name: value for name, value in found.items() if name in params}
    return with_derived(params, found | kind.adapt(source, {**params, **found}))


def from_checkpoint(task: str, params: Params, checkpoint: Archive) -> dict[str, Any]:
    """Gives the flags that were not set the values of the stored run.

    A command that goes on training and sets any flag of optimization describes the training
    itself. It takes only what the weights need, and what the run filled in at its start.
    """
    saved, entry = checkpoint.params, flag_table.TASKS[task]
    if checkpoint.manifest["task"] != task:
        check_same_run(checkpoint, task, params)
    names = list(saved.get(DERIVED, ()))
    if params["do_train"] and params["init_checkpoint"] not in (None, saved["init_checkpoint"]):
        names = [name for name in names if name == "start_id"]  # the rest were another model's
    names += [*names_in("Architecture", "Attention", "LoRA"), *_READING, *entry.architecture]
    given = set(params[GIVEN])
    if not (params["do_train"] and given & {*names_in("Optimization")} - {"eval_batch_size"}):
        names += names_in("Optimization", "Dropout and initialization", entry.group)
        names += ["seed", "init_checkpoint", "text_column", "validation_share", "precision"]
        memory = names_in("Memory and speed")
        if not given & set(memory):
            names += [name for name in memory if name not in _LEANEST]
    stored = _not_given(params, {name: saved[name] for name in names if name in saved})
    derived = {name: stored[name] for name in saved.get(DERIVED, ()) if name in stored}
    return with_derived({**params, **stored}, derived)


def for_fine_tuning(task: str, params: Params, source: WeightSource | None) -> dict[str, Any]:
    """With `num_train_epochs`, gives the flags that are still open their fine-tuning defaults."""
    if not params["num_train_epochs"]:
        return dict(params)
    chosen = task_table.FINE_TUNING | dict(flag_table.TASKS[task].fine_tuning)
    rate = chosen["learning_rate"] * (768 / params["hidden_size"]) ** _WIDTH_EXPONENT
    rate = min(rate * (_LORA_RATE if params["lora_rank"] else 1), _HIGHEST_RATE)
    chosen["learning_rate"] = float(f"{rate:.2g}")
    own = source.params if source else {}
    if own.get("attention_type") == "original_full" != params["attention_type"]:
        chosen["num_rand_blocks"] = 1  # it never learned to use them, and `transformers` needs one
    if "num_warmup_steps" in params[GIVEN]:
        del chosen["warmup_ratio"]
    still_open = {n: x for n, x in chosen.items() if n not in params.get(DERIVED, ())}
    return with_derived(params, _not_given(params, still_open))


def check_same_run(checkpoint: Archive, task: str, params: Params) -> None:
    """Refuses a checkpoint of another model, and warns of other changes that alter the results."""
    saved = {**checkpoint.params, "task": checkpoint.manifest["task"]}
    now = {**params, "task": task}

    def changed(names: list[str]) -> str:
        return ", ".join(
            f"{name}={saved[name]} (now {now[name]})"
            for name in names
            if name in saved and saved[name] != now[name]
        )

    own = flag_table.TASKS[task]
    fixed = ["task", *names_in("Architecture", "LoRA"), *own.architecture]
    fixed.remove("layer_norm_epsilon")
    free = [*names_in("Attention"), "max_encoder_length", "substitute_newline"]
    free += ["layer_norm_epsilon"]
    if params["do_train"]:
        fixed += ["optimizer", "num_frozen_layers"]
        free += [*names_in("Optimization", "Dropout and initialization", own.group), "seed"]
        free += ["precision", "init_checkpoint", "replicas"]
        harmless = ["eval_batch_size", *(flag.name for flag in model_flags.SEARCH)]
        free = [name for name in free if name not in harmless]
    if conflicts := changed(fixed if saved["task"] == task else ["task"]):
        raise ValueError(
            f"{checkpoint.path} was trained with {conflicts}; "
            "give the same flags, or another --output_dir."
        )
    if changes := changed(free):
        _log.warning("%s was trained with %s.", checkpoint.path, changes)
