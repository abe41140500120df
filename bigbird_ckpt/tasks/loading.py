"""Pretrained models, with or without a task's head."""

import logging
from typing import Any

import keras

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.architecture_table import model_config
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.model import FULL_ATTENTION_UP_TO, InputSizes
from bigbird_ckpt.config.run import LoraSettings
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.config.task_table import TRAINED_TASKS
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.models.architecture import backbone_class, make_backbone
from bigbird_ckpt.pretrained.inheritance import inherited, reading_flags
from bigbird_ckpt.pretrained.loading import LoadReport, load_source
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.policies.policy_options import as_flags
from bigbird_ckpt.tasks.chosen_flags import chosen_flags
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import allocator
from bigbird_ckpt.training.inheritance import no_longer_than, trained_length
from bigbird_ckpt.training.setting_effects import check_effects
from bigbird_ckpt.training.task import Task, global_precision, task_class

_log = logging.getLogger(__name__)
_FOR_INFERENCE = {
    **dict.fromkeys(LoraSettings.declared()),  # since loading merges the adapters
    "tensor_parallel_size": 1,
    "distribute_saved_activations": False,
}


def from_pretrained(
    name_or_folder: PathLike, task: str | None = None, **params: Any
) -> keras.layers.Layer:
    """Returns a pretrained model that takes ids, with its weights.

    With no `task` that is the backbone: a `BertModel`, or a `TransformerModel` if it has a decoder.

    Args:
        name_or_folder: A model on the Hugging Face hub or in a folder, with any PEFT adapter merged
            in, one of our runs, or the `.keras` file of a model on strings.
        task: "classifier", "summarization", "pretraining", "answering" or "tagging" for that
            task's model, with the file's head if it has one that fits.
        **params: Flags of the model, of recomputation and of LoRA, over those that are set on
            `FLAGS` and over the model's own settings. `max_encoder_length` is by default the
            model's. A greater one repeats the positions and makes attention block-sparse. Train
            such a model before you use it, because it has not learned those positions.

    Raises:
        ValueError: If the model cannot be had, is of another kind, or conflicts with `params`, or
            if one of those would have no effect on it.

    Example:
        This makes RoBERTa read 4096 tokens, and gives it a new head for three classes::

            model = bigbird_ckpt.from_pretrained(
                "FacebookAI/roberta-base", "classifier", max_encoder_length=4096, num_labels=3
            )
            loss, log_probs = model(ids, labels, training=True)
    """
    source = open_source(name_or_folder)
    params = chosen_flags(source, task, params, takes_strings=False)
    merged = pretrained_params(source, task, params)
    check_effects(task, merged, params)
    with global_precision(params.get("precision")):
        if task is None:
            model = make_backbone(merged, source.has_decoder)
            report = load_source(model, source, is_new=True)
        else:
            chosen_task = task_class(task)(merged)
            report = chosen_task.load(model := chosen_task.make_model(), source)
    log_loading(source, report)
    return model


def log_loading(source: WeightSource, report: LoadReport) -> None:
    """Says what was loaded, as a warning if some weights start new."""
    _log.log(logging.WARNING if report.new else logging.INFO, "%s: %s.", source.path, report)


def pretrained_params(source: WeightSource, task: str | None, given: Params) -> dict[str, Any]:
    """Returns the flags of the model that `source` holds, with those that are `given` over them."""
    given, known = (
        as_flags(given),
        {*flag_table.defaults(), *flag_table.settings_of(None, source.params)},
    )
    if unknown := sorted(given.keys() - known):
        raise ValueError(f"There is no setting {unknown[0]!r}; see the list of flags.")
    defaults = flag_table.defaults(task)
    if not source.params:
        raise ValueError(
            f"{source.path} does not record its sizes; build the model and call load_weights."
        )
    length = given.get("max_encoder_length") or source.length
    length = length or model_config(source.params).max_position_embeddings
    merged = reading_flags(source, task, same_columns=True) | {"max_encoder_length": length}
    merged |= inherited(source, given, length)
    is_classifiers = not backbone_class(merged, source.has_decoder).pooler_starts_every_head
    if source.adapted and task != "classifier" and is_classifiers:
        merged.pop("pooler_act", None)  # which is that of the file's classifier
    merged |= given
    if source.has_decoder:
        merged.setdefault("max_decoder_length", min(256, merged["max_position_embeddings"]))
    if task is None:
        return merged
    merged = defaults | merged | {flag_table.GIVEN: list(given)}
    return merged | task_class(task).adapt(source, Settings.from_params(merged, task))


def load_trained(
    name_or_folder: PathLike, given: Params
) -> tuple[Task, keras.layers.Layer, Vocabulary]:
    """Returns the task, the model and the vocabulary of a run or of a model with a trained head."""
    source = open_source(name_or_folder)
    name, params = task_of(source)
    if name is None or name not in TRAINED_TASKS or not task_class(name).answers_documents:
        raise ValueError(
            f"{source.path} has no head that answers documents; first give it to classify, "
            "summarize, answer or tag as --init_checkpoint, or use embed."
        )
    if foreign := sorted(given.keys() - flag_table.defaults(name).keys()):
        raise ValueError(f"--{foreign[0]} has no effect on the task {name}; leave it out.")
    given = within_trained_length(source, given)
    params = {**params, **given} if params else pretrained_params(source, name, given)
    check_effects(name, params, given)
    if source.vocabulary is None:
        raise ValueError(f"{source.path} holds no vocabulary; copy its tokenizer's files too.")
    task = task_class(name)(for_inference(params))
    with allocator.unpooled():
        model = task.build_model()
        if new := task.load(model, source).new:
            raise ValueError(f"{source.path} has no {new[0]}; train it first.")
    _log.info("Answering with %s.", source.path)
    return task, model, Vocabulary(source.vocabulary)


def within_trained_length(source: WeightSource, given: Params) -> dict[str, Any]:
    """Returns the `given` flags of a model that only predicts, with a length that it learned."""
    if not (wanted := given.get("max_encoder_length")):
        return dict(given)
    return {**given, "max_encoder_length": no_longer_than(trained_length(source), wanted)}


def as_trained(source: WeightSource, task: str, given: Params) -> dict[str, Any]:
    """Returns the settings that undo a `given` length beyond the one of `source`'s training."""
    length = trained_length(source)
    if not length or (given.get("max_encoder_length") or 0) <= length:
        return {}
    longer = pretrained_params(source, task, given)
    usual = pretrained_params(source, task, {**given, "max_encoder_length": length})
    return {name: value for name, value in usual.items() if value != longer.get(name)}


def for_inference(params: Params) -> dict[str, Any]:
    """Drops what only training needs. Tiles remain, to bound the memory and skip the padding."""
    is_long = InputSizes.from_params(params).max_encoder_length > FULL_ATTENTION_UP_TO
    return {**params, **RecomputePolicy("tiled" if is_long else None).to_params(), **_FOR_INFERENCE}


def task_of(source: WeightSource) -> tuple[str | None, Params]:
    """Returns the task whose head a source has, if any, and the flags of a run that trained it."""
    if source.flags and not source.adapted:
        return source.task, source.flags
    fitting = (name for name in TRAINED_TASKS if task_class(name).has_head(source))
    return next(fitting, None), {}
