"""What a run takes over: from its checkpoint, its starting weights and the tuned defaults.

A flag that the user gave always stays. The names of those that were filled in are kept under
`DERIVED`, so that a resumed run has the same values without its starting weights or a network.
"""

import functools
import logging
from typing import Any

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.architecture_table import model_config
from bigbird_ckpt.config.fields import Inherit, Params, Resume
from bigbird_ckpt.config.flag_table import DERIVED, GIVEN, settings_of
from bigbird_ckpt.config.model import DecoderSettings
from bigbird_ckpt.config.presets import chosen_by_user, without_presets
from bigbird_ckpt.config.task_table import TASKS
from bigbird_ckpt.pretrained.archive import Archive
from bigbird_ckpt.pretrained.inheritance import inherited, reading_flags
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.training.task import Task

_log = logging.getLogger(__name__)
# For a flag that a resuming command gives, the stored settings that it takes the place of.
_REPLACED = {
    "num_train_epochs": ("num_train_steps",),
    "num_train_steps": ("num_train_epochs", "early_stopping_patience"),
    "warmup_ratio": ("num_warmup_steps",),
    "num_warmup_steps": ("warmup_ratio",),
}
_LORA_RATE = 10  # times the usual one, since adapters start at zero and are few
_WIDTH_EXPONENT, _HIGHEST_RATE = 1.5, 1e-3  # narrower models take higher rates


def with_derived(params: Params, derived: Params) -> dict[str, Any]:
    """Adds flags that the user left open, and notes that a resumed run needs them too."""
    return {**params, **derived, DERIVED: sorted({*params.get(DERIVED, ()), *derived})}


def with_defaults(params: Params, defaults: Params) -> dict[str, Any]:
    """Does `with_derived` for those of `defaults` that the user did not give."""
    return with_derived(params, _not_given(params, defaults))


def _not_given(params: Params, values: Params) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in params[GIVEN]}


def names_marked(task: str, params: Params, *rules: Resume) -> list[str]:
    """Returns the names of a run's settings that follow any of these rules on resuming."""
    return [name for name, x in settings_of(task, params).items() if x.resume in rules]


def from_source(task_class: type[Task], params: Params, source: WeightSource) -> dict[str, Any]:
    """Gives the flags that were not set the values that the starting weights need.

    A model that this package trained goes on reading text as it did, at the same length.
    """
    if source.params:
        params = _without_model_presets(task_class, params, source)
    reading = reading_flags(source, task_class.name, same_columns=not params["do_train"])
    if (length := trained_length(source)) and "max_encoder_length" not in reading:
        # A summarizer cuts what does not fit, so it takes all the length that it has learned.
        is_whole = source.has_decoder or length < params["max_encoder_length"]
        reading |= {"max_encoder_length": length} if is_whole else {}
    params = with_defaults(params, reading)
    given = {name: params[name] for name in params[GIVEN]}
    needed = inherited(source, given, params["max_encoder_length"])
    declared = settings_of(task_class.name, {**params, **needed})
    needed = {name: value for name, value in needed.items() if name in declared}
    positions = {**params, **needed}["max_position_embeddings"]
    if {**params, **needed}.get("max_decoder_length", 0) > positions:
        needed |= _not_given(params, {"max_decoder_length": positions})
    return with_derived(params, needed | task_class.adapt(source, {**params, **needed}))


def _without_model_presets(
    task_class: type[Task], params: Params, source: WeightSource
) -> dict[str, Any]:
    """Drops what a launcher says of the model, and a length that the weights cannot be given."""
    declared = settings_of(task_class.name, source.params).values()
    names = {x.name for x in declared if x.inherit in (Inherit.ALWAYS, Inherit.REQUIRED)}
    names.add("substitute_newline")  # which goes with a vocabulary
    if source.task and source.length:  # a model that this package trained keeps its length
        names.add("max_encoder_length")
    if not source.has_decoder:  # so the decoder is still the launcher's to describe
        names -= DecoderSettings.declared().keys()
    config = model_config(source.params)
    for name in ("max_encoder_length", "max_decoder_length"):
        length = params.get(name, 0)
        can_stretch = source.adapted and config.stretched(length, {})
        if length > config.max_position_embeddings and not can_stretch:
            names.add(name)
    return without_presets(task_class.name, params, names)


def from_checkpoint(task: str, params: Params, checkpoint: Archive) -> dict[str, Any]:
    """Gives the flags that were not set the values of the stored run, as `Resume` describes.

    The stored run overrules a launcher's presets.
    """
    saved = checkpoint.params
    marked, declared = functools.partial(names_marked, task, saved), settings_of(task, saved)
    unstored = marked(Resume.UNSTORED, Resume.BUDGET)
    chosen = chosen_by_user(params)
    names = {*(declared.keys() - {*unstored}), *(declared.keys() & {*saved.get(DERIVED, ())})}
    if chosen & {*marked(Resume.MEMORY, Resume.BUDGET)}:
        names -= {*marked(Resume.MEMORY)}
    names -= {name for flag in chosen for name in _REPLACED.get(flag, ())}
    params = without_presets(task, params, names & saved.keys())
    given = set(params[GIVEN])
    stored = _not_given(params, {name: saved[name] for name in names if name in saved})
    stored.pop("replicas", None)  # which the devices decide
    stored["start_fingerprint"] = saved.get("start_fingerprint")
    settled = [*saved.get(DERIVED, ()), *(x.name for x in declared.values() if x.is_fitted)]
    derived = {name: stored[name] for name in settled if name in stored}
    # These act otherwise if they were given, as names for numbered tags do.
    lasting = {*head_settings(task), "num_train_steps", "num_warmup_steps"}
    given |= lasting & {*saved.get(GIVEN, ())} & names
    return with_derived({**params, **stored, GIVEN: sorted(given)}, derived)


def head_settings(task: str) -> list[str]:
    """Returns the names of a task's own settings that decide what its weights are and mean."""
    return [name for name, x in TASKS[task].settings.declared().items() if x.resume is Resume.FIXED]


def for_fine_tuning(task: str, params: Params, source: WeightSource | None) -> dict[str, Any]:
    """Gives the flags that are still open their fine-tuning defaults.

    `num_train_epochs` turns all of them on. A run of some steps that puts a head on a pretrained
    model gets those without which the head would not learn. Google's own checkpoints, which
    record no settings, keep Google's defaults.
    """
    adds_head = TASKS[task].adds_head and source and source.params
    if not (params["num_train_epochs"] or (adds_head and params["do_train"])):
        return dict(params)
    tuned = (x for x in flag_table.flags_of(task) if x.fine_tuning_default is not None)
    chosen = {flag.name: flag.fine_tuning_default for flag in tuned}
    rate = chosen["learning_rate"] * (768 / params["hidden_size"]) ** _WIDTH_EXPONENT
    rate = min(rate * (_LORA_RATE if params["lora_rank"] else 1), _HIGHEST_RATE)
    chosen["learning_rate"] = float(f"{rate:.2g}")
    if not params["num_train_epochs"]:
        return with_defaults(params, _for_steps(params, chosen))
    pretrained = source.params if source else {}
    if pretrained.get("attention_type") == "original_full" != params["attention_type"]:
        chosen["num_rand_blocks"] = 1  # it never learned to use them, and `transformers` needs one
    if "num_warmup_steps" in params[GIVEN]:
        del chosen["warmup_ratio"]
    still_open = {n: x for n, x in chosen.items() if n not in params.get(DERIVED, ())}
    return with_defaults(params, still_open)


def _for_steps(params: Params, defaults: Params) -> dict[str, Any]:
    """Returns the warm-up, and the rate with the optimizer that it was chosen for."""
    chosen = {}
    if params["warmup_ratio"] is None:
        share = int(defaults["warmup_ratio"] * params["num_train_steps"])
        chosen["num_warmup_steps"] = min(share, params["num_warmup_steps"])
    if "learning_rate" not in params[GIVEN]:
        chosen |= {name: defaults[name] for name in ("learning_rate", "optimizer")}
    return chosen


def trained_length(source: WeightSource) -> int | None:
    """Returns the most tokens that a model was trained to read at once, if its files say so."""
    if source.length or not source.params:
        return source.length
    return model_config(source.params).max_position_embeddings


def no_longer_than(length: int | None, params: Params) -> dict[str, Any]:
    """Lowers any `max_encoder_length` to the `length` of training, for a model that only predicts.

    Beyond that length a model meets positions that it has never learned, and answers badly.
    """
    wanted = params.get("max_encoder_length")
    if not (length and wanted and wanted > length):
        return dict(params)
    if "max_encoder_length" in params.get(GIVEN, params):
        _log.warning(
            "The model was trained on at most %d tokens at a time, so it reads that many, not %d. "
            "To make it longer, train it with the greater max_encoder_length.",
            *(length, wanted),
        )
    return {**params, "max_encoder_length": length}
