"""BART, from which the other encoder-decoder derives."""

from collections.abc import Mapping
from typing import Any

from bigbird_ckpt.config.model import BigBirdConfig
from bigbird_ckpt.models.bigbird.families.base import LOGITS_BIAS, BigBirdFamily
from bigbird_ckpt.models.family import (
    GENERATOR,
    WORDS,
    Json,
    Names,
    layer_names,
    module_names,
    refuse_export,
)

_EPSILON = 1e-5
_FEED_FORWARD = {"intermediate/dense": "fc1", "output/dense": "fc2"}


def _attention(ours: str, output: str, theirs: str) -> dict[str, str]:
    inputs = {f"attention/{ours}/{x}": f"{theirs}.{x[0]}_proj" for x in ("query", "key", "value")}
    return inputs | {f"attention/{output}/dense": f"{theirs}.out_proj"}


class Bart(BigBirdFamily):
    """A post-norm encoder and decoder with full attention.

    Attributes:
        norms: The paths of the norms of self-attention, the feed-forward and cross-attention.
        older_keys: What older configs say of the design, with the values that describe this one.
        encoder_attention: The modules of the encoder's attention.
    """

    model_type, class_name, prefix = "bart", "Bart", "model."
    keys: Mapping[str, tuple[str, Any]] = {
        "vocab_size": ("vocab_size", 50265),
        "hidden_size": ("d_model", 1024),
        "num_hidden_layers": ("encoder_layers", 12),
        "num_decoder_layers": ("decoder_layers", 12),
        "num_attention_heads": ("encoder_attention_heads", 16),
        "intermediate_size": ("encoder_ffn_dim", 4096),
        "hidden_act": ("activation_function", "gelu"),
        "hidden_dropout_prob": ("dropout", 0.1),
        "attention_probs_dropout_prob": ("attention_dropout", 0.0),
        "activation_dropout_prob": ("activation_dropout", 0.0),
        "max_position_embeddings": ("max_position_embeddings", 1024),
        "initializer_range": ("init_std", 0.02),
        "rescale_embedding": ("scale_embedding", False),
        "pad_id": ("pad_token_id", 1),
        "start_id": ("decoder_start_token_id", 2),
        "end_id": ("eos_token_id", 2),
    }
    aliases: Mapping[str, str] = {
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    }
    harmless_keys = """
        classif_dropout initializer_range replacing_rate student_decoder_layers
        student_encoder_layers
    """
    implied: Json = {
        "scope": "bart",
        "norm_type": "postnorm",
        "norm_before_dropout": True,
        "use_bias": True,
        "attention_type": "original_full",
        "block_size": 64,  # for when the model is made longer
        "layer_norm_epsilon": _EPSILON,
        "separate_decoder_positions": True,
        "use_logits_bias": True,
        "text_rules": "huggingface",
    }
    has_decoder = True
    tied_words = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
    norms = ("attention/output", "output", "attention/encdec_output")
    older_keys: Json = {
        **dict.fromkeys(("normalize_before", "add_final_layer_norm", "add_bias_logits"), False),
        **dict.fromkeys(("static_position_embeddings", "do_blenderbot_90_layernorm"), False),
        "normalize_embedding": True,
        "extra_pos_embeddings": 2,
    }
    encoder_attention = _attention("self", "output", "self_attn")

    def position_offset(self, pad_id: int) -> int:
        return 2

    def required(self, params: Json) -> dict[str, tuple[Any, Any]]:
        return super().required(params) | {
            "decoder_attention_heads": (params["num_attention_heads"], 16),
            "decoder_ffn_dim": (params["intermediate_size"], 4096),
            "tie_word_embeddings": (True, True),
            **{key: (value, value) for key, value in self.older_keys.items()},
        }

    def to_config(self, config: BigBirdConfig, head: str) -> dict[str, Any]:
        if config.attention_type != "original_full" and "attention_type" not in self.keys:
            refuse_export(
                "which has no post-norm encoder-decoder with sparse attention. Give "
                "--export_format=saved_model, or train with --attention_type=original_full"
            )
        if config.layer_norm_epsilon != _EPSILON:
            refuse_export(f"whose {self.class_name} needs --layer_norm_epsilon={_EPSILON}")
        return super().to_config(config, head) | {
            "decoder_attention_heads": config.num_attention_heads,
            "decoder_ffn_dim": config.intermediate_size,
            "is_encoder_decoder": True,
        }

    def body_names(self, config: BigBirdConfig) -> Names:
        first, final, cross = (f"{path}/LayerNorm" for path in self.norms)
        both = _FEED_FORWARD | {first: "self_attn_layer_norm", final: "final_layer_norm"}
        encoder = both | self.encoder_attention
        decoder = both | _attention("self", "output", "self_attn")
        decoder |= _attention("encdec", "encdec_output", "encoder_attn")
        decoder[cross] = "encoder_attn_layer_norm"
        stacks = ("encoder", "decoder")
        return {
            WORDS: "shared.weight",
            "embeddings/position_embeddings": "encoder.embed_positions.weight",
            "embeddings/decoder_position_embeddings": "decoder.embed_positions.weight",
            **module_names({f"{x}/LayerNorm": f"{x}.layernorm_embedding" for x in stacks}),
            **layer_names("encoder", "encoder.layers", config.num_hidden_layers, encoder),
            **layer_names("decoder", "decoder.layers", config.decoder_layers, decoder),
        }

    def head_names(self, config: BigBirdConfig) -> dict[str, Names]:
        return {GENERATOR: {LOGITS_BIAS: "final_logits_bias"}}

    def takes(self, config: BigBirdConfig, head: str) -> bool:
        return head == GENERATOR and config.norm_type == self.implied["norm_type"]
