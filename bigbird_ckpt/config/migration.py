"""Brings the settings in a stored checkpoint or `.keras` file up to date."""

import warnings
from typing import Any

from bigbird_ckpt.config.fields import Params


def migrated(stored: Params, task: str | None = None) -> dict[str, Any]:
    """Returns stored settings as they would be stored today. `task` is what they were trained for.

    Those that name no architecture are BigBird's, and record neither their family nor whether they
    have a decoder. Their sparse pattern may also have followed the padded length of a batch. A
    classifier that does not say how it reads long documents was trained on their starts.
    """
    params = dict(stored)
    if task == "classifier":
        params.setdefault("cut_documents", True)
    if "architecture" in params:
        return params
    is_sparse = params.get("attention_type") != "original_full"
    follows_padding = params.pop("pattern_length", "input") == "input"
    if follows_padding and is_sparse and params.get("attention_rules") == "huggingface":
        warnings.warn(
            "This model was trained with the sparse pattern of its padded input. Each document "
            "now gets the pattern of its own length, so the results for short ones may change.",
            stacklevel=1,
        )
    params |= {"architecture": "bigbird", "has_decoder": task == "summarization"}
    if params.get("separate_decoder_positions"):
        params["family"] = "bigbird_pegasus" if params.get("norm_type") == "prenorm" else "bart"
    elif (params.get("pad_id"), params.get("type_vocab_size")) == (1, 1):
        params["family"] = "roberta"
    return params
