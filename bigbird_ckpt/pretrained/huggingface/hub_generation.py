"""Hugging Face's `generation_config.json` as `params`, and back."""

import logging
from typing import Any

from bigbird_ckpt.config.model import BigBirdConfig
from bigbird_ckpt.files.hub import ModelFiles, read_json
from bigbird_ckpt.functional.search_rules import SearchRules
from bigbird_ckpt.models.family import Json
from bigbird_ckpt.pretrained.huggingface.known_keys import OFF, KnownKeys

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
_NO_SEARCH_OF_OURS = """
    bad_words_ids force_words_ids constraints sequence_bias suppress_tokens begin_suppress_tokens
    forced_decoder_ids exponential_decay_length_penalty stop_strings max_time watermarking_config
    dola_layers penalty_alpha token_healing do_sample renormalize_logits
    encoder_no_repeat_ngram_size assistant_ensemble_weight
"""
_FACTORS = "num_beam_groups num_return_sequences encoder_repetition_penalty guidance_scale"
GENERATION_KEYS = KnownKeys(
    followed=f"""
        {" ".join(key for key, _ in _KEYS.values())} decoder_start_token_id eos_token_id
        max_length max_new_tokens min_new_tokens
    """,
    # Most of these act only in sampling or in beam groups, or only on the speed.
    harmless="""
        temperature top_k top_p top_h min_p typical_p epsilon_cutoff eta_cutoff diversity_penalty
        bos_token_id pad_token_id force_bos_token_to_be_generated remove_invalid_values
        output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
        use_cache cache_implementation cache_config max_cache_len return_legacy_cache low_memory
        compile_config disable_compile continuous_batching_config prefill_chunk_size use_mtp
        is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
        assistant_confidence_threshold assistant_early_exit assistant_lookbehind target_lookbehind
        prompt_lookup_num_tokens max_matching_ngram_size _from_model_config transformers_version
    """,
    limited=dict.fromkeys(_NO_SEARCH_OF_OURS.split(), OFF) | dict.fromkeys(_FACTORS.split(), (1,)),
)


def read_generation(
    files: ModelFiles, config: Json, params: Json
) -> tuple[dict[str, Any], str | None]:
    """Returns the `params` of a model's search, and any setting of it that is not followed.

    As in `transformers`, `config.json` holds them where there is no file of their own.
    """
    path = files.find(GENERATION_FILE)
    stated = read_json(path) if path else {k: x for k, x in config.items() if k in GENERATION_KEYS}
    theirs = {key: value for key, value in stated.items() if value is not None}
    unfollowed = GENERATION_KEYS.unfollowed(theirs)
    for key in ("eos_token_id", "forced_eos_token_id"):
        if isinstance(ids := theirs.get(key), list) and ids:
            if len(ids) > 1:
                unfollowed = f"{key}={ids!r}"
            theirs[key] = ids[0]
    search = {ours: theirs.get(key, default) for ours, (key, default) in _KEYS.items()}
    search["early_stopping"] = str(search["early_stopping"]).lower()
    search["search_rules"] = "huggingface"
    model = BigBirdConfig.from_params(params)
    search["start_id"] = theirs.get("decoder_start_token_id", model.start_id)
    search["end_id"] = theirs.get("eos_token_id", model.end_id)
    try:
        # Their lengths count the start id. Our least counts the end id, so it comes to the same.
        if "min_new_tokens" in theirs:
            search["min_decoder_length"] = theirs["min_new_tokens"] + 1
        if "max_new_tokens" in theirs or "max_length" in theirs:
            most = theirs.get("max_new_tokens") or theirs["max_length"] - 1
            search["max_decoder_length"] = min(most, model.max_position_embeddings)
        BigBirdConfig.from_params({**params, **search})
        SearchRules.from_params({**params, **search})
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"The generation settings of {files} are not valid: {error}") from error
    return search, unfollowed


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
