"""Hugging Face's `config.json` as `params`, and back."""

from collections.abc import Mapping
from typing import Any

from bigbird_ckpt.config.model import ModelConfig
from bigbird_ckpt.functional import primitives

PEGASUS = "bigbird_pegasus"
PEGASUS_EPSILON = 1e-5
# Each `model_type`, and the family whose weights it has.
FAMILIES = {
    "big_bird": "big_bird",
    PEGASUS: PEGASUS,
    "bert": "bert",
    "roberta": "roberta",
    "xlm-roberta": "roberta",
}

_ACTIVATIONS = {"gelu_new": "gelu", "gelu": "gelu_erf", "relu": "relu", "tanh": "tanh"}
_ACTIVATIONS |= {"linear": "linear", "gelu_pytorch_tanh": "gelu", "gelu_fast": "gelu"}
# Our key: their key, and what they assume where a config leaves it out.
_SPARSE = {
    "attention_type": ("attention_type", "block_sparse"),
    "block_size": ("block_size", 64),
    "num_rand_blocks": ("num_random_blocks", 3),
}
_BERT: dict[str, tuple[str, Any]] = {
    name: (name, default)
    for name, default in {
        "vocab_size": 30522,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "initializer_range": 0.02,
    }.items()
} | {"pad_id": ("pad_token_id", 0), "layer_norm_epsilon": ("layer_norm_eps", 1e-12)}
_KEYS: dict[str, Mapping[str, tuple[str, Any]]] = {
    "bert": _BERT,
    "roberta": _BERT | {"vocab_size": ("vocab_size", 50265), "pad_id": ("pad_token_id", 1)},
    "big_bird": {
        **_BERT,
        **_SPARSE,
        "vocab_size": ("vocab_size", 50358),
        "hidden_act": ("hidden_act", "gelu_new"),
        "max_position_embeddings": ("max_position_embeddings", 4096),
        "rescale_embedding": ("rescale_embeddings", False),
    },
    PEGASUS: {
        **_SPARSE,
        "vocab_size": ("vocab_size", 96103),
        "hidden_size": ("d_model", 1024),
        "num_hidden_layers": ("encoder_layers", 16),
        "num_decoder_layers": ("decoder_layers", 16),
        "num_attention_heads": ("encoder_attention_heads", 16),
        "intermediate_size": ("encoder_ffn_dim", 4096),
        "hidden_act": ("activation_function", "gelu_new"),
        "hidden_dropout_prob": ("dropout", 0.1),
        "attention_probs_dropout_prob": ("attention_dropout", 0.0),
        "max_position_embeddings": ("max_position_embeddings", 4096),
        "initializer_range": ("init_std", 0.02),
        "rescale_embedding": ("scale_embedding", True),
        "use_bias": ("use_bias", False),
        "pad_id": ("pad_token_id", 0),
        "start_id": ("decoder_start_token_id", 2),
        "end_id": ("eos_token_id", 1),
    },
}
_ENCODER = {"norm_type": "postnorm", "use_bias": True}
_FULL = _ENCODER | {"norm_before_dropout": True, "attention_type": "original_full"}
_IMPLIED: dict[str, dict[str, Any]] = {
    "bert": _FULL | {"block_size": 64, "rescale_embedding": False},
    "roberta": _FULL | {"block_size": 64, "rescale_embedding": False},
    "big_bird": _ENCODER,
    PEGASUS: {
        "scope": "pegasus",
        "norm_type": "prenorm",
        "layer_norm_epsilon": PEGASUS_EPSILON,
        "separate_decoder_positions": True,
        "use_logits_bias": True,
    },
}


def family_of(config: Mapping[str, Any], origin: str) -> str:
    """Returns "big_bird", "bigbird_pegasus", "bert" or "roberta"."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ValueError(
            f"{origin} has the model_type {kind!r}, which cannot be loaded; use a model of type "
            f"{', '.join(FAMILIES)}."
        )
    return FAMILIES[kind]


def position_offset(family: str, pad_id: int) -> int:
    """Returns the rows of the position table that no real token uses."""
    return pad_id + 1 if family == "roberta" else 0


def to_params(config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Returns the `params` of the model that a config describes."""
    family = family_of(config, origin)
    params = {
        ours: default if config.get(theirs) is None else config[theirs]
        for ours, (theirs, default) in _KEYS[family].items()
    }
    # What the config must say for our layers to compute the same, and what it says if silent.
    needed = {"position_embedding_type": ("absolute", "absolute"), "is_decoder": (False, False)}
    if family == PEGASUS:
        needed["decoder_attention_heads"] = (params["num_attention_heads"], 16)
        needed["decoder_ffn_dim"] = (params["intermediate_size"], 4096)
        needed["tie_word_embeddings"] = (True, True)
    for key, (value, default) in needed.items():
        if config.get(key, default) != value:
            raise ValueError(
                f"{origin} has {key}={config.get(key, default)!r}, but only {value!r} can be "
                "loaded; use another model."
            )
    if str(params["hidden_act"]) not in _ACTIVATIONS:
        raise ValueError(
            f"{origin} has the activation {params['hidden_act']!r}; use a model with one of "
            f"{', '.join(_ACTIVATIONS)}."
        )
    params |= _IMPLIED[family] | {"attention_rules": "huggingface"}
    params["hidden_act"] = _ACTIVATIONS[params["hidden_act"]]
    try:
        ModelConfig.from_params(params)
    except ValueError as error:
        raise ValueError(f"The config.json of {origin} is not valid: {error}") from error
    params["max_position_embeddings"] -= position_offset(family, params["pad_id"])
    return params


def from_config(config: ModelConfig, family: str) -> dict[str, Any]:
    """Returns what `config.json` says of a model that belongs to `family`."""
    ours = vars(config) | {"num_decoder_layers": config.decoder_layers}
    name = primitives.activation_config(config.hidden_act)
    spellings = [theirs for theirs, own in _ACTIVATIONS.items() if own == name]
    if not spellings:
        raise ValueError(f"transformers has no name for the activation {config.hidden_act!r}.")
    ours["hidden_act"] = spellings[0]
    ours["max_position_embeddings"] += position_offset(family, config.pad_id)
    if config.attention_type == "simulated_sparse":
        ours["attention_type"] = "block_sparse"
    theirs = {key: ours[own] for own, (key, _) in _KEYS[family].items()}
    if family == PEGASUS:
        theirs["decoder_attention_heads"] = config.num_attention_heads
        theirs["decoder_ffn_dim"] = config.intermediate_size
        theirs["is_encoder_decoder"] = True
    return theirs | {"model_type": family, "tie_word_embeddings": True}
