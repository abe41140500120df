"""Upstream's `params` dictionary, as a frozen and validated value."""

import dataclasses
import difflib
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.model_defaults import get_default_config
from bigbird_ckpt.functional import primitives
from bigbird_ckpt.text.tokenization import END_ID, PAD_ID, START_ID

ATTENTION_TYPES = ("original_full", "simulated_sparse", "block_sparse")
FULL_ATTENTION_UP_TO = 512

_MAY_BE_ZERO = ("num_rand_blocks", "type_vocab_size", "pad_id", "start_id", "end_id")
# Keys that upstream's scripts or our trainer add to `params`, and that are no flags.
_RUN_KEYS = ("batch_size", "predict_batch_size", "derived_flags")
_CHOICES = {
    "attention_type": ATTENTION_TYPES,
    "attention_rules": ("upstream", "huggingface"),
    "pattern_length": ("document", "input"),
    "norm_type": ("postnorm", "prenorm"),
    "pooling": ("first", "mean"),
}


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The keys of `params` that shape a model. Missing ones come from `get_default_config`."""

    attention_probs_dropout_prob: float
    attention_type: str
    block_size: int
    hidden_act: str | primitives.Activation
    hidden_dropout_prob: float
    hidden_size: int
    initializer_range: float
    intermediate_size: int
    max_encoder_length: int
    max_position_embeddings: int
    norm_type: str
    num_attention_heads: int
    num_hidden_layers: int
    num_rand_blocks: int
    rescale_embedding: bool
    scope: str
    type_vocab_size: int
    use_bias: bool
    vocab_size: int
    max_decoder_length: int
    couple_encoder_decoder: bool
    num_decoder_layers: int | None = None
    layer_norm_epsilon: float = 1e-12
    skip_padding: bool = False
    attention_rules: str = "upstream"
    pattern_length: str = "document"
    norm_before_dropout: bool = False
    positions_skip_padding: bool = False
    activation_dropout_prob: float = 0.0
    pooler_act: str = "tanh"
    pooling: str = "first"
    separate_decoder_positions: bool = False
    use_logits_bias: bool = False
    pad_id: int = PAD_ID
    start_id: int = START_ID
    end_id: int = END_ID

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> "ModelConfig":
        """Picks the model's keys out of `params` and ignores the rest."""
        merged = get_default_config() | dict(params)
        names = [
            field.name
            for field in dataclasses.fields(cls)
            if field.default is dataclasses.MISSING or merged.get(field.name) is not None
        ]
        return cls(**{name: merged[name] for name in names})

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, least = getattr(self, field.name), int(field.name not in _MAY_BE_ZERO)
            is_count = field.type is int or (field.type == int | None and value is not None)
            if is_count and not (isinstance(value, numbers.Integral) and int(value) >= least):
                raise ValueError(
                    f"{field.name} must be a whole number from {least}, not {value!r}."
                )
            if field.type is float and not (
                isinstance(value, numbers.Real) and 0 <= float(value) < 1
            ):
                raise ValueError(f"{field.name} must be at least 0 and below 1, not {value!r}.")
        for name in _CHOICES:
            check_choice(name, getattr(self, name))
        head_size(self.hidden_size, self.num_attention_heads)
        primitives.get_activation(self.hidden_act)
        primitives.get_activation(self.pooler_act)

    @property
    def drops_after_norm(self) -> bool:
        """Whether the embeddings' dropout follows the LayerNorm that starts a postnorm stack."""
        return self.norm_before_dropout and self.norm_type == "postnorm"

    @property
    def decoder_layers(self) -> int:
        """The number of layers in a decoder."""
        return self.num_decoder_layers or self.num_hidden_layers


def check_choice(name: str, value: object) -> None:
    """Raises `ValueError` unless `value` is one of the choices of the setting `name`."""
    if value not in _CHOICES[name]:
        raise ValueError(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r}.")


def warn_of_near_misses(params: Mapping[str, object]) -> None:
    """Warns of each key that is neither a flag nor a model's key, but is spelled almost like one.

    Other unknown keys pass in silence, since upstream's users keep their own in `params`.
    """
    fields = [field.name for field in dataclasses.fields(ModelConfig)]
    known = {*flag_table.defaults(), *get_default_config(), *fields, *_RUN_KEYS}
    for name in params:
        if name in known:
            continue
        spelling = str(name).lower().replace("-", "_")
        if near := difflib.get_close_matches(spelling, sorted(known), 1, 0.85):
            # Python shows a warning from one place once, however many models get these params.
            warnings.warn(f"There is no setting {name!r}; did you mean {near[0]!r}?", stacklevel=1)


def head_size(hidden_size: int, num_attention_heads: int) -> int:
    """Returns the width of one attention head."""
    if num_attention_heads < 1 or hidden_size % num_attention_heads:
        raise ValueError(
            f"hidden_size ({hidden_size}) must be a multiple of num_attention_heads "
            f"({num_attention_heads})."
        )
    return hidden_size // num_attention_heads


def apply_length_rules(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a model's own copy of `params`: short models attend fully, long ones fill blocks."""
    own = get_default_config() | dict(params)
    config = ModelConfig.from_params(own)
    length = config.max_encoder_length
    if length > config.max_position_embeddings:
        raise ValueError(
            f"max_encoder_length ({length}) is more than max_position_embeddings "
            f"({config.max_position_embeddings}). Raise max_position_embeddings to {length}."
        )
    if length <= FULL_ATTENTION_UP_TO and config.attention_rules == "upstream":
        own["attention_type"] = "original_full"
    if own["attention_type"] != "original_full":
        own["max_encoder_length"] = length + -length % config.block_size
    return own


def saved_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `params` in a form that Keras can write to a file."""
    saved = dict(params)
    if callable(saved.get("hidden_act")):
        saved["hidden_act"] = primitives.activation_config(saved["hidden_act"])
    return saved
