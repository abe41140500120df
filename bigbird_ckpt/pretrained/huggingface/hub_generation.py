"""Hugging Face's `generation_config.json` as `params`, and back."""

import logging
from typing import Any

from bigbird_ckpt.config.model import BigBirdConfig
from bigbird_ckpt.files.hub import ModelFiles, read_json
from bigbird_ckpt.functional.search_rules import SearchRules
from bigbird_ckpt.models.family import Json

GENERATION_FILE = "generation_config.json"

_log = logging.getLogger(__name__)
# For each of our keys, their key and its value where the file leaves it out.
_KEYS: dict[str, tuple[str, Any]] = {
    "beam_size": ("num_beams", 1),
    "alpha": ("length_penalty", 1.0),
    "min_decoder_length": ("min_length", 0),
    "no_repeat_ngram_size": ("no_repeat_ngram_size", 0),
    "repetition_penalty": ("repetition_penalty", 1.0),
    "forced_first_id": ("forced_bos_token_id", None),
    "forced_last_id": ("forced_eos_token_id", None),
    "early_stopping": ("early_stopping", False),
}
# Settings that change a summary and that our search lacks, each with the value that does nothing.
_NOT_FOLLOWED = {
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids")),
    **dict.fromkeys(("exponential_decay_length_penalty", "stop_strings", "max_time")),
    **dict.fromkeys(("watermarking_config", "dola_layers", "penalty_alpha", "token_healing")),
    **dict.fromkeys(("do_sample", "renormalize_logits", "encoder_no_repeat_ngram_size")),
    **dict.fromkeys(("num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
}


def read_generation(files: ModelFiles, config: Json, params: Json) -> dict[str, Any]:
    """Returns the `params` of a model's search, and warns of settings that are not followed.

    As in `transformers`, `config.json` holds them where there is no file of their own.
    """
    path = files.find(GENERATION_FILE)
    theirs = {k: x for k, x in (read_json(path) if path else config).items() if x is not None}
    for key, neutral in _NOT_FOLLOWED.items():
        if theirs.get(key) and theirs[key] != neutral:
            _log.warning("%s has %s=%r, which is not followed.", files, key, theirs[key])
    for key in ("eos_token_id", "forced_eos_token_id"):
        if isinstance(ids := theirs.get(key), list) and ids:
            if len(ids) > 1:
                _log.warning("%s has %s=%r, of which only the first is followed.", files, key, ids)
            theirs[key] = ids[0]
    search = {ours: theirs.get(key, default) for ours, (key, default) in _KEYS.items()}
    search["early_stopping"] = str(search["early_stopping"]).lower()
    search["search_rules"] = "huggingface"
    search["start_id"] = theirs.get("decoder_start_token_id", params["start_id"])
    search["end_id"] = theirs.get("eos_token_id", params["end_id"])
    try:
        # Their lengths count the start id. Our least counts the end id, so it comes to the same.
        if "min_new_tokens" in theirs:
            search["min_decoder_length"] = theirs["min_new_tokens"] + 1
        if "max_new_tokens" in theirs or "max_length" in theirs:
            most = theirs.get("max_new_tokens") or theirs["max_length"] - 1
            search["max_decoder_length"] = min(most, params["max_position_embeddings"])
        BigBirdConfig.from_params({**params, **search})
        SearchRules.from_params({**params, **search})
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"The generation settings of {files} are not valid: {error}") from error
    return search


def generation_config(params: Json) -> dict[str, Any]:
    """Returns the `generation_config.json` with which `transformers` searches as a model does."""
    config, rules = BigBirdConfig.from_params(params), SearchRules.from_params(params)
    if rules.beam_size > 1 and rules.search_rules != "huggingface":
        _log.warning(
            "The beam search of transformers weighs lengths in another way, so its summaries can "
            "differ. Evaluate with --search_rules=huggingface to see the ones that it writes."
        )
    theirs = {key: getattr(rules, ours) for ours, (key, _) in _KEYS.items()}
    theirs["early_stopping"] = {"true": True, "false": False}.get(rules.early_stopping, "never")
    if rules.beam_size == 1:  # where `transformers` objects to these
        del theirs["length_penalty"], theirs["early_stopping"]
    return {key: value for key, value in theirs.items() if value is not None} | {
        "max_length": config.max_decoder_length + 1,
        "decoder_start_token_id": config.start_id,
        "eos_token_id": config.end_id,
        "pad_token_id": config.pad_id,
    }
