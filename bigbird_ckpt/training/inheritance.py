"""What a run takes over: from its checkpoint, its starting weights and the tuned defaults.

A flag that the user gave always stays. Those that were filled in count as `Settings.derived`, so
that a resumed run has the same values without its starting weights or a network.
"""

import dataclasses
import functools
import logging

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.architecture_table import model_config
from bigbird_ckpt.config.fields import Inherit, Params, Resume
from bigbird_ckpt.config.flag_table import settings_of
from bigbird_ckpt.config.model import AttentionSettings, DecoderSettings, ModelConfig
from bigbird_ckpt.config.run import OptimizerSettings
from bigbird_ckpt.config.settings import Settings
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


def names_marked(task: str, params: Params, *rules: Resume) -> list[str]:
    """Returns the names of a run's settings that follow any of these rules on resuming."""
    return [name for name, x in settings_of(task, params).items() if x.resume in rules]


def from_source(task_class: type[Task], settings: Settings, source: WeightSource) -> Settings:
    """Gives the flags that were not set the values that the starting weights need.

    A model that this package trained goes on reading text as it did, at the same length.
    """
    if source.params:
        settings = _without_model_presets(settings, source)
    reading = reading_flags(source, settings.task, same_columns=not settings.run.do_train)
    length = trained_length(source)
    # A summarizer cuts what does not fit, so it takes all the length that it has learned.
    if length and (source.has_decoder or length < settings.data.max_encoder_length):
        reading = {"max_encoder_length": length} | reading
    settings = settings.with_defaults(**reading)
    given = {name: settings.params[name] for name in settings.given}
    needed = inherited(source, given, settings.data.max_encoder_length)
    declared = settings_of(settings.task, {**settings.params, **needed})
    settings = settings.with_derived(**{name: needed[name] for name in needed if name in declared})
    positions = ModelConfig.from_params(settings.params).max_position_embeddings
    if settings.decoder and settings.decoder.max_decoder_length > positions:
        settings = settings.with_defaults(max_decoder_length=positions)
    return settings.with_derived(**task_class.adapt(source, settings))


def _without_model_presets(settings: Settings, source: WeightSource) -> Settings:
    """Drops what a launcher says of the model, and a length that the weights cannot be given."""
    declared = settings_of(settings.task, source.params).values()
    names = {x.name for x in declared if x.inherit in (Inherit.ALWAYS, Inherit.REQUIRED)}
    names.add("substitute_newline")  # which goes with a vocabulary
    if source.task and source.length:  # a model that this package trained keeps its length
        names.add("max_encoder_length")
    if not source.has_decoder:  # so the decoder is still the launcher's to describe
        names -= DecoderSettings.declared().keys()
    config = model_config(source.params)
    for name, length in (
        ("max_encoder_length", settings.data.max_encoder_length),
        ("max_decoder_length", settings.decoder.max_decoder_length if settings.decoder else 0),
    ):
        can_stretch = source.adapted and config.stretched(length, {})
        if length > config.max_position_embeddings and not can_stretch:
            names.add(name)
    return settings.without_presets(names)


def from_checkpoint(settings: Settings, checkpoint: Archive) -> Settings:
    """Gives the flags that were not set the values of the stored run, as `Resume` describes.

    The stored run overrules a launcher's presets.
    """
    task, saved = settings.task, checkpoint.params
    marked, declared = functools.partial(names_marked, task, saved), settings_of(task, saved)
    former, unstored = Settings.from_params(saved, task), marked(Resume.UNSTORED, Resume.BUDGET)
    names = (declared.keys() - {*unstored}) | (declared.keys() & former.derived)
    if settings.chosen & {*marked(Resume.MEMORY, Resume.BUDGET)}:
        names -= {*marked(Resume.MEMORY)}
    names -= {name for flag in settings.chosen for name in _REPLACED.get(flag, ())}
    names -= {"replicas"}  # which the devices decide
    settings = settings.without_presets(names & saved.keys())
    stored = {name: saved[name] for name in names - settings.given if name in saved}
    settled = former.derived | {x.name for x in declared.values() if x.is_fitted}
    # These act otherwise if they were given, as names for numbered tags do.
    lasting = {*head_settings(task), "num_train_steps", "num_warmup_steps"}
    return (
        settings.replace(**stored, start_fingerprint=former.run.start_fingerprint)
        .with_derived(**{name: stored[name] for name in stored if name in settled})
        .with_given(settings.given | (lasting & former.given & names))
    )


def head_settings(task: str) -> list[str]:
    """Returns the names of a task's own settings that decide what its weights are and mean."""
    return [name for name, x in TASKS[task].settings.declared().items() if x.resume is Resume.FIXED]


def for_fine_tuning(settings: Settings, source: WeightSource | None) -> Settings:
    """Gives the flags that are still open their fine-tuning defaults.

    `num_train_epochs` turns all of them on. A run of some steps that puts a head on a pretrained
    model gets those without which the head would not learn. Google's own checkpoints, which
    record no settings, keep Google's defaults.
    """
    updates = settings.optimizer
    adds_head = TASKS[settings.task].adds_head and source and source.params
    if not (updates.num_train_epochs or (adds_head and settings.run.do_train)):
        return settings
    flags = flag_table.flags_of(settings.task)
    defaults = {x.name: x.fine_tuning_default for x in flags if x.fine_tuning_default is not None}
    tuned = OptimizerSettings.from_params(defaults)
    rate = tuned.learning_rate * (768 / settings.model.hidden_size) ** _WIDTH_EXPONENT
    rate = float(f"{min(rate * (_LORA_RATE if updates.lora_rank else 1), _HIGHEST_RATE):.2g}")
    if not updates.num_train_epochs:
        return _for_steps(settings, dataclasses.replace(tuned, learning_rate=rate))
    defaults |= {"learning_rate": rate}
    was, now = map(
        AttentionSettings.from_params, (source.params if source else {}, settings.params)
    )
    if was.attention_type == "original_full" != now.attention_type:
        defaults["num_rand_blocks"] = 1  # it never learned them, and `transformers` needs one
    if "num_warmup_steps" in settings.given:
        del defaults["warmup_ratio"]
    return settings.with_defaults(
        **{n: x for n, x in defaults.items() if n not in settings.derived}
    )


def _for_steps(settings: Settings, tuned: OptimizerSettings) -> Settings:
    """Takes the warm-up, and the rate with the optimizer that it was chosen for."""
    updates = settings.optimizer
    if updates.warmup_ratio is None:
        share = int((tuned.warmup_ratio or 0) * updates.num_train_steps)
        settings = settings.with_defaults(num_warmup_steps=min(share, updates.num_warmup_steps))
    if "learning_rate" in settings.given:
        return settings
    return settings.with_defaults(learning_rate=tuned.learning_rate, optimizer=tuned.optimizer)


def trained_length(source: WeightSource) -> int | None:
    """Returns the most tokens that a model was trained to read at once, if its files say so."""
    if source.length or not source.params:
        return source.length
    return model_config(source.params).max_position_embeddings


def no_longer_than(length: int | None, wanted: int, is_given: bool = True) -> int:
    """Lowers a `max_encoder_length` to the `length` of training, for a model that only predicts.

    Beyond that length a model meets positions that it has never learned, and answers badly.
    """
    if not length or wanted <= length:
        return wanted
    if is_given:
        _log.warning(
            "The model was trained on at most %d tokens at a time, so it reads that many, not %d. "
            "To make it longer, train it with the greater max_encoder_length.",
            *(length, wanted),
        )
    return length
