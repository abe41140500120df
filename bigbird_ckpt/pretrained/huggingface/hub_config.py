"""Reads a Hugging Face model's `config.json`, and refuses the keys that we do not understand."""

import logging
from typing import Any

from bigbird_ckpt.models.family import Family, Json
from bigbird_ckpt.pretrained.huggingface.hub_generation import GENERATION_KEYS
from bigbird_ckpt.pretrained.huggingface.known_keys import OFF, KnownKeys

_log = logging.getLogger(__name__)
# These regularize training in a way that we lack. They change no output of a given model.
_REGULARIZERS = ("encoder_layerdrop", "decoder_layerdrop", "classifier_dropout")
_OF_EVERY_FAMILY = KnownKeys(
    followed="""
        model_type tokenizer_class architectures id2label problem_type tie_word_embeddings
        sbert_ce_default_activation_function sentence_transformers
    """,
    harmless=f"""
        {" ".join(_REGULARIZERS)} *_token_id eos_token_ids label2id num_labels _num_labels
        transformers_version *_name_or_path name_or_path _commit_hash finetuning_task language
        dtype torch_dtype use_bfloat16 torchscript tf_legacy_loss use_cache output_past
        return_dict chunk_size_feed_forward gradient_checkpointing is_encoder_decoder
        attn_implementation _attn_implementation* task_specific_params prefix
        transformers.js_config unsloth_version unsloth_fixed cross_attention_hidden_size
        name total_flos xla_device save_step
    """,
    limited={
        **dict.fromkeys(("pruned_heads", "is_causal", "tie_encoder_decoder", "auto_map"), OFF),
        "adapters": (
            {"adapters": {}, "config_map": {}},
            {"adapters": {}, "config_map": {}, "fusion_config_map": {}, "fusions": {}},
            {},
        ),
    },
)


def config_keys(family: Family, params: Json) -> KnownKeys:
    """Returns the keys that the config of a family's model with these `params` may have."""
    copied = [theirs for theirs, _ in family.keys.values()]
    followed = [*copied, *family.required(params), *family.aliases, family.translated_keys]
    # Older files list the settings of generation too, which only `read_generation` judges.
    search = f"{GENERATION_KEYS.followed} {' '.join(GENERATION_KEYS.limited)}"
    own = KnownKeys(" ".join(followed), f"{family.harmless_keys} {GENERATION_KEYS.harmless}")
    return _OF_EVERY_FAMILY | own | KnownKeys(search)


def read_config(family: Family, config: Json, origin: str) -> dict[str, Any]:
    """Returns the `params` of the model that a config describes, or raises `ValueError`."""
    params = family.to_params(config, origin)
    config_keys(family, params).check(config, f"The config.json of {origin}")
    for key in _REGULARIZERS:
        if config.get(key):
            _log.warning("%s has %s=%r, which training here leaves out.", origin, key, config[key])
    return params
