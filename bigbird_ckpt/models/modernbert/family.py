"""How Hugging Face stores a ModernBERT, and every model that descends from one."""

import re
from typing import Any

from bigbird_ckpt.functional.primitives import Activation
from bigbird_ckpt.models.family import (
    ANSWERER,
    CLASSIFIER,
    MASKED_LM,
    NO_HEAD,
    TAGGER,
    WORDS,
    Family,
    Json,
    Names,
    module_names,
    our_activation,
    their_activation,
)
from bigbird_ckpt.models.modernbert.config import GLOBAL, LOCAL, ModernBertConfig

_LAYER_TYPES = {GLOBAL: "full_attention", LOCAL: "sliding_attention"}
_THETAS = {GLOBAL: "global_rope_theta", LOCAL: "local_rope_theta"}
_POOLINGS = {"first": "cls", "mean": "mean"}
_SAME_KEYS = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "intermediate_size": 1152,
    "max_position_embeddings": 8192,
    "initializer_range": 0.02,
    "local_attention": 128,
    "global_rope_theta": 160_000.0,
    "local_rope_theta": 10_000.0,
    "attention_bias": False,
    "mlp_bias": False,
    "norm_bias": False,
}


class ModernBertFamily(Family[ModernBertConfig]):
    """All its classes with a head share the module `head`, which is our pooler."""

    architecture = model_type = "modernbert"
    class_name, prefix = "ModernBert", "model."
    keys = {
        **{name: (name, default) for name, default in _SAME_KEYS.items()},
        "hidden_act": ("hidden_activation", "gelu"),
        "layer_norm_epsilon": ("norm_eps", 1e-5),
        "pad_id": ("pad_token_id", 50283),
        "hidden_dropout_prob": ("embedding_dropout", 0.0),
        "attention_probs_dropout_prob": ("attention_dropout", 0.0),
        "activation_dropout_prob": ("mlp_dropout", 0.0),
        "pooling": ("classifier_pooling", "cls"),
        "pooler_act": ("classifier_activation", "gelu"),
        "pooler_bias": ("classifier_bias", False),
    }
    translated_keys = "layer_types global_attn_every_n_layers rope_parameters sliding_window"
    # The tensors show whether there is a `decoder_bias`, and nothing reads `layer_norm_eps`.
    harmless_keys = """
        decoder_bias layer_norm_eps position_embedding_type initializer_cutoff_factor
        deterministic_flash_attn reference_compile sparse_prediction sparse_pred_ignore_index
        repad_logits_with_grad
    """
    implied = {"type_vocab_size": 0}
    tied_words = ("decoder.weight",)
    tokenizer_classes = ()

    def required(self, params: Json) -> dict[str, tuple[Any, Any]]:
        unusual = dict.fromkeys(("quantization_config", "rope_scaling"), (None, None))
        causal = ("is_causal", "causal_mask", "is_decoder", "add_cross_attention")
        return unusual | dict.fromkeys(causal, (False, False))

    def translated(self, params: Json, config: Json, origin: str) -> dict[str, Any]:
        """Version 5 of `transformers` writes the layers' types and positions in another form."""
        poolings = {theirs: ours for ours, theirs in _POOLINGS.items()}
        values = {
            "pooling": poolings.get(str(params["pooling"]), params["pooling"]),
            "pooler_act": our_activation(params["pooler_act"], origin),
            "layer_pattern": _layer_pattern(config, params["num_hidden_layers"], origin),
        }
        if config.get("local_rope_theta", 0) is None:
            values["local_rope_theta"] = params["global_rope_theta"]
        if (reach := config.get("sliding_window")) is not None:
            values["local_attention"] = 2 * reach
        return values | _rope_thetas(config, origin)

    def exported_values(self, config: ModernBertConfig) -> dict[str, Any]:
        return vars(config) | {
            "pooling": _POOLINGS[config.pooling],
            "pooler_act": their_activation(config.pooler_act),
        }

    def to_config(self, config: ModernBertConfig, head: str) -> dict[str, Any]:
        """Writes the pattern in both forms, so that version 4 of `transformers` reads it too."""
        layers = range(config.num_hidden_layers)
        letters = [LOCAL if config.is_local(index) else GLOBAL for index in layers]
        theirs = super().to_config(config, head) | {
            "layer_types": [*map(_LAYER_TYPES.get, letters)]
        }
        if re.fullmatch(f"{GLOBAL}{LOCAL}*", config.layer_pattern):
            theirs["global_attn_every_n_layers"] = len(config.layer_pattern)
        return theirs

    def body_names(self, config: ModernBertConfig) -> Names:
        norms = {"embeddings/LayerNorm": "embeddings.norm", "final/LayerNorm": "final_norm"}
        attentions, feed_forwards = {}, {}
        for index in range(config.num_hidden_layers):
            ours, theirs = f"layer_{index}", f"layers.{index}"
            norms[f"{ours}/mlp/LayerNorm"] = f"{theirs}.mlp_norm"
            if index:
                norms[f"{ours}/attention/LayerNorm"] = f"{theirs}.attn_norm"
            attentions[f"{ours}/attention/qkv"] = f"{theirs}.attn.Wqkv"
            attentions[f"{ours}/attention/output"] = f"{theirs}.attn.Wo"
            feed_forwards[f"{ours}/mlp/expand"] = f"{theirs}.mlp.Wi"
            feed_forwards[f"{ours}/mlp/contract"] = f"{theirs}.mlp.Wo"
        return {
            WORDS: "embeddings.tok_embeddings.weight",
            **module_names(norms, config.norm_bias),
            **module_names(attentions, config.attention_bias),
            **module_names(feed_forwards, config.mlp_bias),
        }

    def pooler_names(self, config: ModernBertConfig, prefix: str) -> Names:
        """The class without a head, whose names have no prefix, has no pooler."""
        dense = module_names({"pooler/dense": "head.dense"}, config.pooler_bias)
        norm = module_names({"pooler/LayerNorm": "head.norm"}, config.norm_bias)
        return dense | norm if prefix else {}

    def head_names(self, config: ModernBertConfig) -> dict[str, Names]:
        pooler = self.pooler_names(config, self.prefix)
        return {
            CLASSIFIER: pooler | module_names({"classifier": "classifier"}),
            TAGGER: pooler | module_names({"tagger": "classifier"}),
            ANSWERER: pooler | module_names({"qa_outputs": "classifier"}),
            MASKED_LM: pooler | {"cls/predictions/output_bias": "decoder.bias"},
        }

    def pooler_activation(self, config: ModernBertConfig, head: str) -> str | Activation:
        return config.pooler_act

    def sees_token_types(self, options: Json, head: str) -> bool:
        return False

    def takes(self, config: ModernBertConfig, head: str) -> bool:
        return head in (NO_HEAD, *self.head_names(config))


def _rope_thetas(config: Json, origin: str) -> dict[str, Any]:
    """Returns the settings in `rope_parameters`, which may give each type of layer only a base."""
    thetas, names = {}, {_LAYER_TYPES[letter]: name for letter, name in _THETAS.items()}
    for layer_type, rope in (config.get("rope_parameters") or {}).items():
        is_of_layers = layer_type in names and isinstance(rope or {}, dict)
        for key, value in ((rope or {}) if is_of_layers else {layer_type: rope}).items():
            if is_of_layers and key == "rope_theta":
                thetas[names[layer_type]] = value
            elif (key, value) not in (("rope_type", "default"), ("type", "default")):
                raise ValueError(
                    f"{origin} has {key}={value!r} in rope_parameters, but only the default "
                    "rope_type with a rope_theta for each type of layer can be loaded; use another "
                    "model."
                )
    return thetas


def _layer_pattern(config: Json, layers: Any, origin: str) -> str:
    """Returns the shortest pattern that gives the layers their types."""
    if (types := config.get("layer_types")) is None:
        period = config.get("global_attn_every_n_layers", 3)
        if not (isinstance(period, int) and period > 0):
            raise ValueError(f"{origin} has global_attn_every_n_layers={period!r}; correct it.")
        return GLOBAL + LOCAL * (period - 1)
    letters = {name: letter for letter, name in _LAYER_TYPES.items()}
    whole = "".join(letters.get(str(name), "?") for name in types)
    if "?" in whole or len(whole) != layers:
        raise ValueError(
            f"The layer_types of {origin} must have {' or '.join(letters)} for each of its "
            f"{layers} layers; correct them, or use another model."
        )
    periods = (whole[:size] for size in range(1, len(whole) + 1))
    return next(period for period in periods if (period * len(whole)).startswith(whole))
