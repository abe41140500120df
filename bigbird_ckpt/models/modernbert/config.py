"""The settings that only ModernBERT has. None of them is a flag."""

import re
from typing import Any

from bigbird_ckpt.config.fields import setting
from bigbird_ckpt.config.model import OF_THE_MODEL, SHAPES_WEIGHTS, ModelConfig, head_size

GLOBAL, LOCAL = "G", "L"


# fmt: off
class ModernBertConfig(ModelConfig):
    """In a global layer a token attends to all others, and in a local layer to those nearby."""

    layer_pattern: str = setting(
        "GLL", "G for a global layer and L for a local one, repeated.", **OF_THE_MODEL)
    local_attention: int = setting(
        128, "Tokens that a local layer sees, half of them on each side.", **OF_THE_MODEL, low=1)
    global_rope_theta: float = setting(
        160_000.0, "Base of the rotary positions' wavelengths in global layers.", **OF_THE_MODEL)
    local_rope_theta: float = setting(10_000.0, "The same in local layers.", **OF_THE_MODEL)
    attention_bias: bool = setting(False, "Attention's dense layers have biases.", **SHAPES_WEIGHTS)
    mlp_bias: bool = setting(False, "The feed-forwards have biases.", **SHAPES_WEIGHTS)
    norm_bias: bool = setting(False, "The layer norms have biases.", **SHAPES_WEIGHTS)
    pooler_bias: bool = setting(False, "The pooler's dense layer has a bias.", **SHAPES_WEIGHTS)
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(f"[{GLOBAL}{LOCAL}]+", str(self.layer_pattern)):
            raise ValueError(
                f"layer_pattern must be made of G and L, as in GLL, not {self.layer_pattern!r}."
            )
        if (size := head_size(self.hidden_size, self.num_attention_heads)) % 2:
            raise ValueError(
                f"Rotary positions turn pairs of entries, but a head has {size}; change "
                "hidden_size or num_attention_heads."
            )
        for name in ("global_rope_theta", "local_rope_theta"):
            if not (isinstance(theta := getattr(self, name), int | float) and theta > 0):
                raise ValueError(f"{name} must be a number above 0, not {theta!r}.")

    def is_local(self, layer: int) -> bool:
        """Tells whether the layer of this index attends only to nearby tokens."""
        return self.layer_pattern[layer % len(self.layer_pattern)] == LOCAL

    @property
    def distinct_layers(self) -> int:
        """The first layer has no norm before its attention, so its like comes a period later."""
        return min(len(self.layer_pattern) + 1, self.num_hidden_layers)

    @property
    def run_defaults(self) -> dict[str, Any]:
        """It was trained on its whole length, which needs tiles, and without dropout."""
        return {
            **dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0),
            "max_encoder_length": self.max_position_embeddings,
            "use_gradient_checkpointing": True,
        }
