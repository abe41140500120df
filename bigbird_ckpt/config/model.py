"""The settings that shape a model: those of every architecture, and BigBird's."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

from bigbird_ckpt.config.fields import Inherit, Params, Resume, SettingGroup, setting
from bigbird_ckpt.text.tokenization import END_ID, PAD_ID, START_ID

ATTENTION_TYPES = ("original_full", "simulated_sparse", "block_sparse")
RULES = ("upstream", "huggingface")
FULL_ATTENTION_UP_TO = 512

# The two rules of a setting that decides which weights there are, and of one that may be changed.
SHAPES_WEIGHTS: dict[str, Any] = {"resume": Resume.FIXED, "inherit": Inherit.REQUIRED}
OF_THE_MODEL: dict[str, Any] = {"resume": Resume.FIXED, "inherit": Inherit.ALWAYS}
ADJUSTABLE: dict[str, Any] = {"resume": Resume.KEPT, "inherit": Inherit.ALWAYS}


# fmt: off
class InputSizes(SettingGroup):
    """What the data and the model must agree on."""

    vocab_size: int = setting(
        50358, "Most pieces in a vocabulary that is trained.", inherit=Inherit.ALWAYS, low=1)
    max_encoder_length: int = setting(
        512, "Tokens that the model reads at a time.", Resume.KEPT, low=1, model_default=1024)


class DropoutSettings(SettingGroup):
    """What is random in a model."""

    hidden_dropout_prob: float = setting(
        0.1, "Dropout of hidden states.", Resume.TRAINING, low=0, high=1)
    attention_probs_dropout_prob: float = setting(
        0.1, "Dropout of full attention.", Resume.TRAINING, low=0, high=1)
    activation_dropout_prob: float = setting(
        0.0, "Dropout inside the feed-forwards.", Resume.TRAINING, low=0, high=1)
    initializer_range: float = setting(
        0.02, "Standard deviation of new weights.", Resume.TRAINING, low=0)


class ModelConfig(InputSizes, DropoutSettings):
    """The settings that every architecture has. An architecture's config adds its own to them."""

    architecture: str = setting(
        "bigbird", "bigbird, which also runs BERT, RoBERTa and BART, or modernbert.",
        **SHAPES_WEIGHTS)
    hidden_size: int = setting(768, "Width of the hidden states.", **SHAPES_WEIGHTS, low=1)
    num_hidden_layers: int = setting(12, "Number of layers.", **OF_THE_MODEL, low=1)
    num_attention_heads: int = setting(
        12, "Number of heads; must divide hidden_size.", **SHAPES_WEIGHTS, low=1)
    intermediate_size: int = setting(
        3072, "Width of the feed-forward layers.", **SHAPES_WEIGHTS, low=1)
    hidden_act: str | Callable[..., Any] = setting(
        "gelu", "gelu (its tanh form), gelu_erf, relu, silu, tanh or linear.", **OF_THE_MODEL)
    pooling: str = setting(
        "first", "The pooler reads the first token, or the mean of the real ones.", **OF_THE_MODEL,
        choices=("first", "mean"))
    pooler_act: str = setting("tanh", "The pooler's activation.", **OF_THE_MODEL)
    layer_norm_epsilon: float = setting(
        1e-12, "Added to the variance in layer norms.", **ADJUSTABLE, low=0)
    max_position_embeddings: int = setting(
        4096, "Rows of the position table.", **OF_THE_MODEL, low=1)
    type_vocab_size: int = setting(
        2, "Number of token types. With 0 they are ignored.", **SHAPES_WEIGHTS, low=0)
    scope: str = setting("bert", "First part of every weight's name.", **OF_THE_MODEL)
    family: str | None = setting(
        None, "The model_type of the Hugging Face model that the weights descend from.",
        **OF_THE_MODEL, is_flag=False)
    has_decoder: bool = setting(
        False, "Whether a decoder follows the encoder.", inherit=Inherit.ALWAYS, is_flag=False)
    pad_id: int = setting(
        PAD_ID, "The id of padding.", inherit=Inherit.ALWAYS, is_flag=False, low=0)
    skip_padding: bool = setting(
        False, "The output at padded positions is never read.", is_flag=False)
    # fmt: on

    @classmethod
    def from_params(cls, params: Params) -> Self:
        """Picks the model's settings out of `params`. None stands for a setting's default."""
        defaults = {n: x.model_default for n, x in cls.declared().items() if x.model_default}
        return super().from_params(defaults | {n: x for n, x in params.items() if x is not None})

    def __post_init__(self) -> None:
        self.check_values()
        for name in (*DropoutSettings.declared(), "layer_norm_epsilon"):
            if (value := getattr(self, name)) >= 1:
                raise ValueError(f"{name} must be at least 0 and below 1, not {value!r}.")
        head_size(self.hidden_size, self.num_attention_heads)

    @property
    def layer_counts(self) -> list[int]:
        """The number of blocks in the encoder, and in the decoder if there is one."""
        return [self.num_hidden_layers]

    @property
    def distinct_layers(self) -> int:
        """How many layers, from the first on, it takes to have one of each design."""
        return 1

    @property
    def run_defaults(self) -> dict[str, Any]:
        """The defaults of a task that starts from weights of this config, over the usual ones."""
        return {}

    @property
    def new_classifier_activation(self) -> Any:
        """The `pooler_act` with which a new classifier can be exported, if it needs another."""
        return None

    def with_length_rules(self) -> Self:
        """Returns the config of the model that is built. Raises `ValueError` if it is too long."""
        if (length := self.max_encoder_length) > self.max_position_embeddings:
            raise ValueError(
                f"max_encoder_length ({length}) is more than max_position_embeddings "
                f"({self.max_position_embeddings}). Raise max_position_embeddings to {length}."
            )
        return self

    def stretched(self, length: int, given: Params) -> dict[str, Any]:
        """Returns the settings with which a pretrained model of this config reads `length` tokens.

        `given` has the user's own settings. By default a model cannot be made longer.
        """
        return {}


# fmt: off
class AttentionSettings(SettingGroup):
    """BigBird's sparse attention."""

    attention_type: str = setting(
        "block_sparse", "Short inputs always use original_full.", **ADJUSTABLE,
        choices=ATTENTION_TYPES)
    attention_rules: str = setting(
        "upstream", "Whose random blocks and rules for lengths to follow.", **ADJUSTABLE,
        choices=RULES)
    block_size: int = setting(16, "Tokens in a block of sparse attention.", **ADJUSTABLE, low=1)
    num_rand_blocks: int = setting(
        3, "Random blocks that each query block sees.", **ADJUSTABLE, low=0)


class DecoderSettings(SettingGroup):
    """BigBird's decoder. Only summarization has these as flags."""

    max_decoder_length: int = setting(
        128, "Tokens kept of each summary, and most written.", Resume.KEPT, Inherit.SAME_TASK,
        low=1, model_default=64)
    num_decoder_layers: int | None = setting(
        None, "Unset, num_hidden_layers.", **OF_THE_MODEL, low=1)
    separate_decoder_positions: bool = setting(
        False, "Give the decoder a position table of its own.", **OF_THE_MODEL)
    use_logits_bias: bool = setting(
        False, "Add a fixed bias to the logits, as BigBirdPegasus does.", **OF_THE_MODEL)
    start_id: int = setting(
        None, "The decoder's first input. Unset, the vocabulary's.", **OF_THE_MODEL, low=0,
        model_default=START_ID)
    couple_encoder_decoder: bool = setting(
        False, "Let the decoder share the encoder's weights.", **OF_THE_MODEL)


class BigBirdConfig(DecoderSettings, AttentionSettings, ModelConfig):
    """The config of `BertModel` and `TransformerModel`. It is here because it has flags."""

    norm_type: str = setting(
        "postnorm", "Place of the layer norms.", **SHAPES_WEIGHTS, choices=("postnorm", "prenorm"))
    norm_before_dropout: bool = setting(
        False, "Normalize the embeddings first, as BERT does.", Resume.TRAINING, Inherit.ALWAYS)
    positions_skip_padding: bool = setting(
        False, "Count only real tokens as positions, as RoBERTa does.", **OF_THE_MODEL)
    use_bias: bool = setting(True, "Give the attention projections biases.", **SHAPES_WEIGHTS)
    rescale_embedding: bool = setting(
        False, "Multiply word embeddings by sqrt(hidden_size).", **SHAPES_WEIGHTS)
    end_id: int = setting(
        END_ID, "The id that ends a summary.", inherit=Inherit.ALWAYS, is_flag=False, low=0)
    # fmt: on

    @property
    def drops_after_norm(self) -> bool:
        """Whether the embeddings' dropout follows the LayerNorm that starts a postnorm stack."""
        return self.norm_before_dropout and self.norm_type == "postnorm"

    @property
    def decoder_layers(self) -> int:
        """The number of layers in a decoder."""
        return self.num_decoder_layers or self.num_hidden_layers

    @property
    def layer_counts(self) -> list[int]:
        return [self.num_hidden_layers, *[self.decoder_layers] * self.has_decoder]

    @property
    def new_classifier_activation(self) -> Any:
        """`transformers` has a sparse encoder only as BigBird, whose head uses `hidden_act`."""
        is_sparse = self.attention_type != "original_full"
        return self.hidden_act if is_sparse and self.attention_rules == "huggingface" else None

    def with_length_rules(self) -> Self:
        """Short models attend fully, and long ones fill their last block."""
        length = super().with_length_rules().max_encoder_length
        is_short = length <= FULL_ATTENTION_UP_TO and self.attention_rules == "upstream"
        if is_short or self.attention_type == "original_full":
            return dataclasses.replace(self, attention_type="original_full")
        return dataclasses.replace(self, max_encoder_length=length + -length % self.block_size)

    def stretched(self, length: int, given: Params) -> dict[str, Any]:
        """A model that is too short gets more positions, and sparse attention."""
        changes: dict[str, Any] = {}
        if length > self.max_position_embeddings:
            changes["attention_type"] = "block_sparse"
        needed = max(length, given.get("max_decoder_length", 0))
        if needed > self.max_position_embeddings:
            changes["max_position_embeddings"] = needed + -needed % (given.get("block_size") or 64)
        return changes


def head_size(hidden_size: int, num_attention_heads: int) -> int:
    """Returns the width of one attention head."""
    if num_attention_heads < 1 or hidden_size % num_attention_heads:
        raise ValueError(
            f"hidden_size ({hidden_size}) must be a multiple of num_attention_heads "
            f"({num_attention_heads})."
        )
    return hidden_size // num_attention_heads
