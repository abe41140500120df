"""What a sentence-transformers folder says to do with the encoder's output."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bigbird_ckpt.files.hub import ModelFiles, read_json
from bigbird_ckpt.files.writing import write_json

_MODULES_FILE, _POOLING_FOLDER = "modules.json", "1_Pooling"
_ENCODER_FILE, _MODEL_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
SENTENCE_FILES = (_MODULES_FILE, f"{_POOLING_FOLDER}/config.json", _ENCODER_FILE, _MODEL_FILE)

# Older folders name the encoder's file after its family.
_ENCODER_FILES = (
    _ENCODER_FILE,
    *(f"sentence_{name}_config.json" for name in ("roberta", "distilbert", "xlm-roberta")),
)
# The keys of that file that hold further arguments, and those arguments that change no vector.
_ARGUMENT_KEYS = (
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args"),
    *("config_kwargs", "processing_kwargs"),
)
_HARMLESS_ARGUMENTS = (
    *("model_max_length", "trust_remote_code", "attn_implementation", "use_fast", "dtype"),
    *("torch_dtype", "add_pooling_layer"),
)
# Each mode that is followed, by its key in older files.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}


@dataclasses.dataclass(frozen=True)
class SentenceModules:
    """How a text becomes one vector.

    Attributes:
        modes: The poolings whose results are joined.
        length: The tokens that the model was trained to read, if the folder says.
        prompt: What goes before every text.
        prompts: The model's prompts by name.
        pools_prompt: Whether the prompt's tokens count in the pooling.
        truncate_dim: The number of entries to keep of each vector, after normalizing it.
    """

    modes: tuple[str, ...] = ("mean",)
    normalizes: bool = False
    lower_case: bool = False
    length: int | None = None
    prompt: str = ""
    prompts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    pools_prompt: bool = True
    truncate_dim: int | None = None

    def __post_init__(self) -> None:
        if self.prompt and not self.pools_prompt and "cls" in self.modes:
            raise ValueError(
                "The model pools its first token but has include_prompt off, which releases of "
                "sentence-transformers read in different ways; give an empty prompt."
            )

    def with_prompt(self, prompt: str | None, prompt_name: str | None) -> "SentenceModules":
        """Returns the modules with another prompt, given as text or by its name, if either is."""
        if prompt is not None and prompt_name is not None:
            raise ValueError("prompt and prompt_name both choose the prompt; give one.")
        if prompt_name is not None:
            if prompt_name not in self.prompts:
                names = f"only {', '.join(self.prompts)}" if self.prompts else "nor any other"
                raise ValueError(
                    f"The model has no prompt named {prompt_name!r}, {names}; give the text "
                    "itself as prompt, such as 'query: ' or 'passage: ' for an E5 model."
                )
            prompt = self.prompts[prompt_name]
        return self if prompt is None else dataclasses.replace(self, prompt=prompt)


def read_sentence_modules(files: ModelFiles) -> SentenceModules | None:
    """Returns None if the model has no `modules.json`. Refuses a module that is not followed."""
    if (path := files.find(_MODULES_FILE)) is None:
        return None
    try:
        listed = [(x["type"].rpartition(".")[2], x["path"]) for x in json.loads(path.read_bytes())]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is no list of modules; copy or download it again.") from error
    class_names = [class_name for class_name, _ in listed]
    if class_names not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ValueError(
            f"{files} has the modules {', '.join(class_names)}, but only Transformer, Pooling and "
            "Normalize are followed; use another model."
        )
    if listed[0][1] not in ("", "."):
        raise ValueError(
            f"{files} keeps its encoder in {listed[0][1]}; save it again with "
            "sentence-transformers."
        )
    pooling = read_json(files.get(f"{listed[1][1]}/config.json"))
    older = [_MODES.get(key, key) for key in sorted(pooling, key=_place) if pooling[key] is True]
    modes = pooling.get("pooling_mode") or [mode for mode in older if mode != "include_prompt"]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]

    if unknown := [mode for mode in modes if mode not in _MODES.values()]:
        raise ValueError(
            f"{files} pools with {unknown[0]}; use a model with any of "
            f"{', '.join(_MODES.values())}."
        )

    def options(*names: str) -> dict[str, Any]:
        file = next(filter(None, map(files.find, names)), None)
        return read_json(file) if file else {}

    encoder, model = options(*_ENCODER_FILES), options(_MODEL_FILE)
    arguments = {k: x for key in _ARGUMENT_KEYS for k, x in (encoder.get(key) or {}).items()}
    unfollowed = {name: x for name, x in arguments.items() if name not in _HARMLESS_ARGUMENTS}
    if encoder.get("transformer_task", "feature-extraction") != "feature-extraction":
        unfollowed["transformer_task"] = encoder["transformer_task"]
    for name, value in unfollowed.items():
        raise ValueError(f"{files} has {name}={value!r}, which is not followed; use another model.")
    length = arguments.get("model_max_length") or encoder.get("max_seq_length")
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    return SentenceModules(
        tuple(modes),
        normalizes="Normalize" in class_names,
        lower_case=bool(encoder.get("do_lower_case")),
        length=length or options("tokenizer_config.json").get("model_max_length"),
        prompt=prompts.get(model.get("default_prompt_name"), ""),
        prompts=prompts,
        pools_prompt=pooling.get("include_prompt", True),
        truncate_dim=model.get("truncate_dim"),
    )


def write_sentence_modules(modules: SentenceModules, folder: Path, width: int, length: int) -> None:
    """Writes `SENTENCE_FILES` beside an encoder of this `width` that reads `length` tokens."""
    paths = {"Transformer": "", "Pooling": _POOLING_FOLDER}
    paths |= {"Normalize": "2_Normalize"} if modules.normalizes else {}
    listed = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{name}",
        }
        for index, (name, path) in enumerate(paths.items())
    ]
    (folder / _MODULES_FILE).write_text(json.dumps(listed, indent=4))
    # Every release of the library reads the older keys, but they cannot give the modes an order.
    pooling: dict[str, Any] = {key: mode in modules.modes for key, mode in _MODES.items()}
    if list(modules.modes) != [mode for mode in _MODES.values() if mode in modules.modes]:
        pooling = {"pooling_mode": list(modules.modes)}
    pooling |= {"word_embedding_dimension": width, "include_prompt": modules.pools_prompt}
    write_json(folder / _POOLING_FOLDER / "config.json", pooling)
    write_json(
        folder / _ENCODER_FILE, {"max_seq_length": length, "do_lower_case": modules.lower_case}
    )
    prompts, default = dict(modules.prompts), None
    if modules.prompt:
        default = next((name for name in prompts if prompts[name] == modules.prompt), "default")
        prompts[default] = modules.prompt
    model = {
        "prompts": prompts,
        "default_prompt_name": default,
        "truncate_dim": modules.truncate_dim,
    }
    write_json(folder / _MODEL_FILE, model)


def _place(key: str) -> int:
    return [*_MODES, key].index(key)
