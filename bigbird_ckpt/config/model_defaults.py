"""Google's dictionary of a model's settings, made of the declared defaults."""

from typing import Any

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.run import TpuSettings

_KEYS = (
    *("attention_probs_dropout_prob", "attention_type", "block_size", "hidden_act"),
    *("hidden_dropout_prob", "hidden_size", "initializer_range", "intermediate_size"),
    *("max_encoder_length", "max_position_embeddings", "norm_type", "num_attention_heads"),
    *("num_hidden_layers", "num_rand_blocks", "rescale_embedding", "scope", "type_vocab_size"),
    *("use_bias", "use_gradient_checkpointing", "vocab_size"),
    *("alpha", "beam_size", "couple_encoder_decoder", "label_smoothing", "max_decoder_length"),
    *("optimizer_beta1", "optimizer_beta2", "optimizer_epsilon", "weight_decay_rate"),
    *TpuSettings.declared(),
)


def get_default_config() -> dict[str, Any]:
    """Returns the `params` of a base-size model, ready for `BertModel` or `TransformerModel`."""
    flags = {flag.name: flag for flag in flag_table.flags_of(None)}
    return {name: flags[name].model_default or flags[name].default for name in _KEYS}
