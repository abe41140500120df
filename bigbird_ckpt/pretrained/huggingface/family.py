"""What loading and exporting need to know of one kind of Hugging Face model."""

import abc
import logging
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from bigbird_ckpt.config.model import ModelConfig
from bigbird_ckpt.functional import primitives
from bigbird_ckpt.text.tokenization import SentencePieceModel

Json = Mapping[str, Any]
Names = dict[str, str]  # from our weight's path, without the model's scope, to their tensor's name
Readers = dict[str, Callable[[], np.ndarray]]

# A head is known by the end of its class's name in `transformers`.
NO_HEAD = "Model"
CLASSIFIER, TAGGER = "ForSequenceClassification", "ForTokenClassification"
ANSWERER, GENERATOR = "ForQuestionAnswering", "ForConditionalGeneration"
MASKED_LM, PRETRAINING = "ForMaskedLM", "ForPreTraining"

WORDS = "embeddings/word_embeddings"
# What a tokenizer makes of one text and of two, with the special tokens' roles in braces.
BERT_TEMPLATES = ("{cls} $A {sep}", "{cls} $A {sep} $B:1 {sep}:1")
ROBERTA_TEMPLATES = ("{cls} $A {sep}", "{cls} $A {sep} {sep} $B {sep}")

_log = logging.getLogger(__name__)
# Their names and ours. An export takes the first of theirs that fits.
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), "gelu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu_erf"),
    **{name: name for name in ("relu", "tanh", "linear")},
}


class Family(abc.ABC):
    """One `model_type`: its config, tensor names, tokenizer and export.

    Attributes:
        model_type: As in `config.json`.
        class_name: The start of its classes' names in `transformers`.
        prefix: What a model with a head puts before the names of `body_names`.
        keys: For each of our keys, their key and its value where a config leaves it out.
        implied: Our keys that have one value in every model of the family.
        has_decoder: Whether it is a `TransformerModel`.
        tied_words: The other names under which a file may hold the word table.
        tokenizer_classes: The tokenizers that can be built from older files, less `Tokenizer`.
        sentencepiece_file: The name of its SentencePiece model, if it has one.
        special_tokens: The special tokens of that model by role, unless the folder names others.
        templates: Those of the tokenizer that is made of that model.
    """

    model_type: str
    class_name: str
    prefix: str
    keys: Mapping[str, tuple[str, Any]]
    implied: Json
    has_decoder = False
    tied_words: tuple[str, ...] = ()
    tokenizer_classes: tuple[str, ...] = ("Bert", "DistilBert", "Electra", "Roberta", "Bart")
    sentencepiece_file: str | None = None
    special_tokens: Mapping[str, str] = {}
    templates = BERT_TEMPLATES

    # The config

    def position_offset(self, pad_id: int) -> int:
        """Returns the number of rows that come before the first token's in a position table."""
        return 0

    def required(self, params: Json) -> dict[str, tuple[Any, Any]]:
        """Returns what a config must say for our layers to agree, and what it says if silent."""
        return {
            "position_embedding_type": ("absolute", "absolute"),
            "is_decoder": (False, False),
            "add_cross_attention": (False, False),
            "quantization_config": (None, None),
        }

    def to_params(self, config: Json, origin: str) -> dict[str, Any]:
        """Returns the `params` of the model that a config describes, or raises `ValueError`."""
        params = {
            ours: default if config.get(theirs) is None else config[theirs]
            for ours, (theirs, default) in self.keys.items()
        }
        for key, (value, default) in self.required(params).items():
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
        params |= {**self.implied, "attention_rules": "huggingface"}
        params["hidden_act"] = _ACTIVATIONS[params["hidden_act"]]
        try:
            ModelConfig.from_params(params)
        except ValueError as error:
            raise ValueError(f"The config.json of {origin} is not valid: {error}") from error
        for key in ("auto_map", "encoder_layerdrop", "decoder_layerdrop", "classifier_dropout"):
            if config.get(key):
                _log.warning("%s has %s=%r, which is not followed.", origin, key, config[key])
        return params

    def to_config(self, config: ModelConfig, head: str) -> dict[str, Any]:
        """Returns the `config.json` of a model that `takes` accepted, or raises `ValueError`."""
        name = primitives.activation_config(config.hidden_act)
        spellings = [theirs for theirs, ours in _ACTIVATIONS.items() if ours == name]
        if not spellings:
            refuse_export(f"which has no name for the activation {config.hidden_act!r}")
        ours = vars(config) | {
            "num_decoder_layers": config.decoder_layers,
            "hidden_act": spellings[0],
            "attention_type": config.attention_type.replace("simulated", "block"),
            "type_vocab_size": config.type_vocab_size or 2,  # with a table of zeros
        }
        return {key: ours[own] for own, (key, _) in self.keys.items()} | {
            "model_type": self.model_type,
            "architectures": [self.class_name + head],
            "tie_word_embeddings": True,
        }

    # The tensors

    @abc.abstractmethod
    def body_names(self, config: ModelConfig) -> Names:
        """Returns the weights of the model without a head. Their names lack `prefix`."""

    @abc.abstractmethod
    def head_names(self, config: ModelConfig) -> dict[str, Names]:
        """Returns the weights of each head that the family has and that our layers can compute."""

    def names(self, config: ModelConfig, head: str) -> list[tuple[str, str]]:
        """Returns the path and the name of each tensor that a class of `transformers` has."""
        if head == NO_HEAD:
            return list(self.body_names(config).items())
        own = self.head_names(config)[head]
        body = {
            path: self.prefix + name
            for path, name in self.body_names(config).items()
            if not path.startswith("pooler/")  # which belongs to the heads that read it
        }
        return [*body.items(), *own.items()]

    def absent_biases(self, config: Json) -> tuple[str, ...]:
        """Returns the ends of the paths of the biases that a model with this config lacks."""
        return ()

    def pooler_activation(self, config: ModelConfig, head: str) -> str | primitives.Activation:
        """Returns the activation between the first token's output and the head."""
        return "tanh"

    # The tokenizer

    def arrange_pieces(self, model: SentencePieceModel, options: Json) -> None:  # noqa: B027
        """Changes a SentencePiece model so that each piece has the id that `transformers` gives."""

    def sees_token_types(self, options: Json, head: str) -> bool:
        """Tells whether the model gets token types from the tokenizer with these options."""
        return "token_type_ids" in options.get("model_input_names", ["token_type_ids"])

    # The export

    @abc.abstractmethod
    def takes(self, config: ModelConfig, head: str) -> bool:
        """Tells whether one of our models is to be exported as this family's."""

    def with_stand_ins(self, readers: Readers, config: ModelConfig, head: str) -> Readers:
        """Adds weights that their class has and our model lacks, such that they change nothing."""
        return readers


def refuse_export(cause: str) -> NoReturn:
    """Raises `ValueError`. `cause` continues a sentence that ends in the library's name."""
    raise ValueError(f"This model cannot be exported for transformers, {cause}.")


def module_names(modules: Mapping[str, str]) -> Names:
    """Turns the names of dense layers and layer norms into those of their two weights."""
    names: Names = {}
    for ours, theirs in modules.items():
        scale, shift = ("gamma", "beta") if ours.endswith("LayerNorm") else ("kernel", "bias")
        names |= {f"{ours}/{scale}": f"{theirs}.weight", f"{ours}/{shift}": f"{theirs}.bias"}
    return names


def layer_names(stack: str, their_stack: str, count: int, modules: Mapping[str, str]) -> Names:
    """Returns `module_names` for these modules in each of a stack's layers."""
    return module_names(
        {
            f"{stack}/layer_{index}/{ours}": f"{their_stack}.{index}.{theirs}"
            for index in range(count)
            for ours, theirs in modules.items()
        }
    )


def oriented(path: str, value: np.ndarray) -> np.ndarray:
    """Turns their layout of a weight into ours, or ours into theirs."""
    if path == "logits_bias":
        return value[None] if value.ndim == 1 else value.reshape(-1)
    return value.T if path.endswith("/kernel") else value


def scope_of(paths: Mapping[str, object]) -> str:
    """Returns what comes before the paths of a model's own weights, slash included."""
    scopes = [path.removesuffix(WORDS) for path in paths if path.endswith(WORDS)]
    if len(scopes) != 1:
        raise ValueError(
            f"The model holds {len(scopes)} BertModels or TransformerModels; give exactly one."
        )
    return scopes[0]


def scoped(scope: str, path: str) -> str:
    """Returns a weight's whole path. The pre-training heads lie outside the model's scope."""
    return path if path.startswith("cls/") else scope + path
