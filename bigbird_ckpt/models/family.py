"""What loading and exporting need to know of one kind of Hugging Face model."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np

from bigbird_ckpt.config.architecture_table import model_config
from bigbird_ckpt.config.model import ModelConfig
from bigbird_ckpt.functional import primitives
from bigbird_ckpt.text.tokenization import SentencePieceModel

Json = Mapping[str, Any]
Names = dict[str, str]  # from our weight's path, without the model's scope, to their tensor's name
Readers = dict[str, Callable[[], np.ndarray]]
Config = TypeVar("Config", bound=ModelConfig)

# A head is known by the end of its class's name in `transformers`.
NO_HEAD = "Model"
CLASSIFIER, TAGGER = "ForSequenceClassification", "ForTokenClassification"
ANSWERER, GENERATOR = "ForQuestionAnswering", "ForConditionalGeneration"
MASKED_LM, PRETRAINING = "ForMaskedLM", "ForPreTraining"

WORDS = "embeddings/word_embeddings"  # the usual `Family.word_table`
# What a tokenizer makes of one text and of two, with the special tokens' roles in braces.
BERT_TEMPLATES = ("{cls} $A {sep}", "{cls} $A {sep} $B:1 {sep}:1")
ROBERTA_TEMPLATES = ("{cls} $A {sep}", "{cls} $A {sep} {sep} $B {sep}")

# Their names and ours. An export takes the first of theirs that fits.
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), "gelu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu_erf"),
    **{name: name for name in ("relu", "silu", "tanh", "linear")},
    "swish": "silu",
}


class Family(abc.ABC, Generic[Config]):
    """One `model_type`: its config, tensor names, tokenizer and export.

    Attributes:
        architecture: The name of the architecture that runs it.
        model_type: As in `config.json`.
        class_name: The start of its classes' names in `transformers`.
        prefix: What a model with a head puts before the names of `body_names`.
        keys: For each of our keys, their key and its value where a config leaves it out.
        aliases: Other names that `transformers` takes for their keys, and that then overrule them.
        translated_keys: Their keys that the methods read, with spaces between them.
        harmless_keys: Those that change no output, in the same form. Loading refuses any key that
            is none of these, nor `required`.
        implied: Our keys that have one value in every model of the family.
        has_decoder: Whether it is an encoder and a decoder.
        word_table: The key of `body_names` that stands for the table of words.
        tied_words: The other names under which a file may hold the word table.
        tokenizer_classes: The tokenizers that can be built from older files, less `Tokenizer`.
        sentencepiece_file: The name of its SentencePiece model, if it has one.
        special_tokens: The special tokens of that model by role, unless the folder names others.
        templates: Those of the tokenizer that is made of that model.
    """

    architecture: str
    model_type: str
    class_name: str
    prefix: str
    keys: Mapping[str, tuple[str, Any]]
    aliases: Mapping[str, str] = {}
    translated_keys = harmless_keys = ""
    implied: Json
    has_decoder = False
    word_table = WORDS
    tied_words: tuple[str, ...] = ()
    tokenizer_classes: tuple[str, ...] = ("Bert", "DistilBert", "Electra", "Roberta", "Bart")
    sentencepiece_file: str | None = None
    special_tokens: Mapping[str, str] = {}
    templates = BERT_TEMPLATES

    # The config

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
        aliased = {key: config[x] for x, key in self.aliases.items() if config.get(x) is not None}
        config = {**config, **aliased}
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
        params |= {**self.implied, "architecture": self.architecture, "family": self.model_type}
        params["has_decoder"] = self.has_decoder
        params["hidden_act"] = our_activation(params["hidden_act"], origin)
        params |= self.translated(params, config, origin)
        try:
            model_config(params)
        except ValueError as error:
            raise ValueError(f"The config.json of {origin} is not valid: {error}") from error
        return params

    def translated(self, params: Json, config: Json, origin: str) -> dict[str, Any]:
        """Returns the settings that `keys` cannot simply copy from a config."""
        return {}

    def to_config(self, config: Config, head: str) -> dict[str, Any]:
        """Returns the `config.json` of a model that `takes` accepted, or raises `ValueError`."""
        values = self.exported_values(config) | {"hidden_act": their_activation(config.hidden_act)}
        return {theirs: values[ours] for ours, (theirs, _) in self.keys.items()} | {
            "model_type": self.model_type,
            "architectures": [self.class_name + head],
            "tie_word_embeddings": True,
        }

    def exported_values(self, config: Config) -> dict[str, Any]:
        """Returns the value to write for each of our `keys`."""
        return dict(vars(config))

    # The tensors

    @abc.abstractmethod
    def body_names(self, config: Config) -> Names:
        """Returns the weights besides a head's and the pooler's. Their names lack `prefix`."""

    def pooler_names(self, config: Config, prefix: str) -> Names:
        """Returns the pooler's weights beside a body with this prefix. A file may lack them."""
        return {}

    @abc.abstractmethod
    def head_names(self, config: Config) -> dict[str, Names]:
        """Returns the weights of each head that the family has and that our layers can compute."""

    def names(self, config: Config, head: str) -> list[tuple[str, str]]:
        """Returns the path and the name of each tensor that a class of `transformers` has."""
        if head == NO_HEAD:
            return [*self.body_names(config).items(), *self.pooler_names(config, "").items()]
        body = [(path, self.prefix + name) for path, name in self.body_names(config).items()]
        return [*body, *self.head_names(config)[head].items()]

    def loaded(
        self, config: Config, path: str, value: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Turns their tensor into the value of our weight, which has this path and shape."""
        return oriented(path, value)

    def exported(self, config: Config, path: str, readers: Readers) -> np.ndarray:
        """Returns their tensor for one of the paths in `names`."""
        return oriented(path, readers[self.model_path(path, readers)]())

    def model_path(self, path: str, readers: Readers) -> str:
        """Returns the weight that does the work of `path`, in a model that shares some."""
        return path

    def stated_shape(self, config: Config, path: str) -> tuple[int, ...] | None:
        """Returns the shape, in their layout, that a config gives a weight of the body.

        A file that disagrees is then called damaged. With None it is refused only when loading.
        """
        return None

    def absent_biases(self, config: Json) -> tuple[str, ...]:
        """Returns the ends of the paths of the biases that a model with this config lacks."""
        return ()

    def pooler_activation(self, config: Config, head: str) -> str | primitives.Activation:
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
    def takes(self, config: Config, head: str) -> bool:
        """Tells whether one of our models is to be exported as this family's."""

    def check_export(self, config: Config, head: str) -> None:  # noqa: B027
        """Raises `ValueError` if their class for a model that it `takes` would disagree."""

    def with_stand_ins(self, readers: Readers, config: Config, head: str) -> Readers:
        """Adds weights that their class has and our model lacks, such that they change nothing."""
        return readers


def refuse_export(cause: str) -> NoReturn:
    """Raises `ValueError`. `cause` continues a sentence that ends in the library's name."""
    raise ValueError(f"This model cannot be exported for transformers, {cause}.")


def our_activation(name: object, origin: str) -> str:
    """Returns our name for one of their activations, or raises `ValueError`."""
    if str(name) not in _ACTIVATIONS:
        raise ValueError(
            f"{origin} has the activation {name!r}; use a model with one of "
            f"{', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[str(name)]


def their_activation(activation: Any) -> str:
    """Returns their name for one of our activations, or raises `ValueError`."""
    name = primitives.activation_config(activation)
    spellings = [theirs for theirs, ours in _ACTIVATIONS.items() if ours == name]
    if not spellings:
        refuse_export(f"which has no name for the activation {activation!r}")
    return spellings[0]


def module_names(modules: Mapping[str, str], has_bias: bool = True) -> Names:
    """Turns the names of dense layers and layer norms into those of their weights."""
    names: Names = {}
    for ours, theirs in modules.items():
        scale, shift = ("gamma", "beta") if ours.endswith("LayerNorm") else ("kernel", "bias")
        names[f"{ours}/{scale}"] = f"{theirs}.weight"
        if has_bias:
            names[f"{ours}/{shift}"] = f"{theirs}.bias"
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
    return value.T if path.endswith("/kernel") else value


def scoped(scope: str, path: str) -> str:
    """Returns a weight's whole path. The pre-training heads lie outside the model's scope."""
    return path if path.startswith("cls/") else scope + path
