"""Pretrained models, with or without a task's head."""

import logging
from pathlib import Path
from typing import Any

import keras

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.model import FULL_ATTENTION_UP_TO
from bigbird_ckpt.config.settings import Params
from bigbird_ckpt.core.modeling import BertModel, TransformerModel
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.pretrained.archive import Archive
from bigbird_ckpt.pretrained.inheritance import inherited
from bigbird_ckpt.pretrained.loading import load_source
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.policies.policy_options import as_flags
from bigbird_ckpt.recompute.runtime import heap
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import PredictingTask, task_class

_log = logging.getLogger(__name__)
_FOR_INFERENCE = {
    **dict.fromkeys(flag_table.names_in("LoRA")),  # since loading merges the adapters
    "tensor_parallel_size": 1,
    "distribute_saved_activations": False,
}


def from_pretrained(
    name_or_folder: PathLike, task: str | None = None, **params: Any
) -> keras.layers.Layer:
    """Returns a `BertModel`, or a `TransformerModel` if it has a decoder, with its weights.

    Args:
        name_or_folder: A model on the Hugging Face hub or in a folder, or one of our runs.
        task: "classifier", "summarization", "pretraining", "answering" or "tagging" for that
            task's model, with the file's head if it has one that fits.
        **params: Any flags, over the model's own settings. `max_encoder_length` is by default the
            model's. A greater one repeats the positions and makes attention block-sparse.

    Raises:
        ValueError: If the model cannot be had, is of another kind, or conflicts with `params`.
    """
    source = open_source(name_or_folder)
    own = pretrained_params(source, task, params)
    if task is None:
        model = (TransformerModel if "num_decoder_layers" in source.params else BertModel)(own)
        report = load_source(model, source, is_new=True)
    else:
        made = task_class(task)(own)
        report = made.load(model := made.make_model(), source)
    _log.log(logging.WARNING if report.new else logging.INFO, "%s: %s.", source.path, report)
    return model


def pretrained_params(source: WeightSource, task: str | None, given: Params) -> dict[str, Any]:
    """Returns the flags of the model that `source` holds, with those that are `given` over them."""
    given, known = as_flags(given), {*flag_table.defaults(), "skip_padding", "pad_id", "end_id"}
    if unknown := sorted(given.keys() - known):
        raise ValueError(f"There is no setting {unknown[0]!r}; see the list of flags.")
    defaults = flag_table.defaults(task)
    if not source.params:
        raise ValueError(
            f"{source.path} does not record its sizes; build the model and call load_weights."
        )
    length = given.get("max_encoder_length") or source.length
    length = length or source.params["max_position_embeddings"]
    own = {"max_encoder_length": length} | inherited(source, given, length)
    if source.adapted and task != "classifier":
        own.pop("pooler_act", None)  # which is that of the file's classifier
    own |= given
    if "num_decoder_layers" in own:
        own.setdefault("max_decoder_length", min(256, own["max_position_embeddings"]))
    if task is None:
        return own
    own = defaults | own | {flag_table.GIVEN: list(given)}
    return own | task_class(task).adapt(source, own)


def load_trained(
    name_or_folder: PathLike, given: Params
) -> tuple[PredictingTask, keras.layers.Layer, Vocabulary]:
    """Returns the task, the model and the vocabulary of a run or of a model with a trained head."""
    source = open_source(name_or_folder)
    name, params = task_of(source)
    if name is None or not issubclass(kind := task_class(name), PredictingTask):
        raise ValueError(
            f"{source.path} has no head that answers documents; first give it to classify, "
            "summarize, answer or tag as --init_checkpoint, or use embed."
        )
    if foreign := sorted(given.keys() - flag_table.defaults(name).keys()):
        raise ValueError(f"--{foreign[0]} has no effect on the task {name}; leave it out.")
    params = {**params, **given} if params else pretrained_params(source, name, given)
    if source.vocabulary is None:
        raise ValueError(f"{source.path} holds no vocabulary; copy its tokenizer's files too.")
    task = kind(for_inference(params))
    with heap.unpooled():
        model = task.build_model()
        if new := task.load(model, source).new:
            raise ValueError(f"{source.path} has no {new[0]}; train it first.")
    _log.info("Answering with %s.", source.path)
    return task, model, Vocabulary(source.vocabulary)


def for_inference(params: Params) -> dict[str, Any]:
    """Drops what only training needs. Tiles remain, to bound the memory and skip the padding."""
    is_long = params["max_encoder_length"] > FULL_ATTENTION_UP_TO
    return {**params, **RecomputePolicy("tiled" if is_long else None).to_params(), **_FOR_INFERENCE}


def task_of(source: WeightSource) -> tuple[str | None, Params]:
    """Returns the task whose head a source has, if any, and the flags of a run that trained it."""
    if source.length:
        checkpoint = Archive(Path(source.path))
        return checkpoint.manifest["task"], checkpoint.params
    fitting = (name for name in flag_table.TASKS if task_class(name).has_head(source))
    return next(fitting, None), {}
