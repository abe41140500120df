"""The three tasks by name, and pretrained models with or without their heads."""

import logging
from typing import Any

import keras

from bigbird_ckpt.classifier.task import ClassifierTask
from bigbird_ckpt.config import flag_table
from bigbird_ckpt.core.modeling import BertModel, TransformerModel
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.pretrain.task import PretrainingTask
from bigbird_ckpt.pretrained.inheritance import inherited
from bigbird_ckpt.pretrained.loading import load_source
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.recompute.policies.policy_options import as_flags
from bigbird_ckpt.summarization.task import SummarizationTask
from bigbird_ckpt.training.task import Task

TASKS: dict[str, Task] = {
    task.name: task for task in (ClassifierTask(), SummarizationTask(), PretrainingTask())
}

_log = logging.getLogger(__name__)


def from_pretrained(
    name_or_folder: PathLike, task: str | None = None, **params: Any
) -> keras.layers.Layer:
    """Returns a `BertModel`, or a `TransformerModel` if it has a decoder, with its weights.

    Args:
        name_or_folder: A BigBird, BigBirdPegasus, BERT or RoBERTa on the Hugging Face hub or in a
            folder, as safetensors; or one of our runs.
        task: "classifier", "pretraining" or "summarization" for that task's model, with the file's
            head if it has one that fits.
        **params: Any flags, over the model's own settings. `max_encoder_length` is by default the
            model's. A greater one repeats the positions and makes attention block-sparse.

    Raises:
        ValueError: If the model cannot be had, is of another kind, or conflicts with `params`.
    """
    params, known = as_flags(params), {*flag_table.defaults(), "skip_padding", "pad_id", "end_id"}
    if unknown := sorted(params.keys() - known):
        raise ValueError(f"There is no setting {unknown[0]!r}; see the list of flags.")
    defaults = flag_table.defaults(task)
    source = open_source(name_or_folder)
    if not source.params:
        raise ValueError(
            f"{source.path} does not record its sizes; build the model and call load_weights."
        )
    length = params.get("max_encoder_length") or source.length
    length = length or source.params["max_position_embeddings"]
    own = {"max_encoder_length": length} | inherited(source, params, length)
    if source.adapted and task != "classifier":
        own.pop("pooler_act", None)  # which is that of the file's classifier
    own |= params
    if "num_decoder_layers" in own:
        own.setdefault("max_decoder_length", min(256, own["max_position_embeddings"]))
    skipped = []
    if task is None:
        model = (TransformerModel if "num_decoder_layers" in source.params else BertModel)(own)
    else:
        own = defaults | own | {flag_table.GIVEN: list(params)}
        model = TASKS[task].build_model(own | TASKS[task].adapt(source, own))
        skipped = TASKS[task].unfit(source, own)
    report = load_source(model, source, skipped)
    _log.log(logging.WARNING if report.new else logging.INFO, "%s: %s.", source.path, report)
    return model
