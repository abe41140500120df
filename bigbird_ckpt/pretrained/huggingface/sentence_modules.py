"""What a sentence-transformers folder says to do with the encoder's output."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bigbird_ckpt.files.hub import ModelFiles, read_json, read_optional_json
from bigbird_ckpt.files.writing import write_json
from bigbird_ckpt.pretrained.huggingface.known_keys import OFF, KnownKeys, refuse_entry
from bigbird_ckpt.pretrained.huggingface.tokenizer_options import OPTIONS_FILE

MODULES_FILE, _POOLING_FOLDER = "modules.json", "1_Pooling"
ENCODER_FILE, MODEL_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
SENTENCE_FILES = (MODULES_FILE, f"{_POOLING_FOLDER}/config.json", ENCODER_FILE, MODEL_FILE)
# Older folders name the encoder's file after its family.
_OLDER_NAMES = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_ENCODER_FILES = (ENCODER_FILE, *(f"sentence_{name}_config.json" for name in _OLDER_NAMES))
# The keys of that file that hold further arguments.
_ARGUMENT_KEYS = """
    model_args model_kwargs tokenizer_args processor_kwargs config_args config_kwargs
    processing_kwargs
"""
_ARGUMENTS = KnownKeys(
    "model_max_length",
    "trust_remote_code attn_implementation use_fast dtype torch_dtype add_pooling_layer",
)
# For each task of the encoder, the output that it hands on and the name that this gets.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
}
IDENTITY = "torch.nn.modules.linear.Identity"
# Their activations and ours. An export takes the first of theirs that fits.
_CLASSES = {
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu_erf",
    "SiLU": "silu",
}
ACTIVATIONS = {
    **dict.fromkeys((IDENTITY, "torch.nn.Identity"), "linear"),
    **{
        f"torch.nn.{x}{k}": ours
        for x in ("modules.activation.", "")
        for k, ours in _CLASSES.items()
    },
}
# Each mode that is followed, by its key in older files.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), ["sentence_embedding"])
MODULE_KEYS = {
    "Pooling": KnownKeys(
        f"pooling_mode include_prompt {' '.join(_MODES)}",
        "embedding_dimension word_embedding_dimension",
        dict.fromkeys(("pooling_mode_weightedmean_tokens", "pooling_mode_lasttoken"), OFF),
    ),
    "Normalize": KnownKeys(limited=_ON_THE_VECTOR),
    "Dense": KnownKeys(
        "in_features out_features bias",
        limited={**_ON_THE_VECTOR, "activation_function": [*ACTIVATIONS], "use_residual": OFF},
    ),
    "LayerNorm": KnownKeys("dimension"),
    "Dropout": KnownKeys("dropout"),
}
MODEL_KEYS = KnownKeys(
    "prompts default_prompt_name truncate_dim",
    "__version__ similarity_fn_name keep_in_fp32_modules",
    {"model_type": ["SentenceTransformer", "CrossEncoder"], "activation_fn": [*ACTIVATIONS]},
)
_LISTED_KEYS = KnownKeys("type path", "idx name", {"kwargs": OFF})


class Module(NamedTuple):
    """One entry of `modules.json`: a step from text to result, and its folder."""

    class_name: str
    path: str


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


def encoder_keys(task: str) -> KnownKeys:
    """Returns the keys that the encoder's file may have, if the encoder is to do this task."""
    output, name = _OUTPUTS[task]
    limited: dict[str, Sequence[Any]] = {
        "transformer_task": [task],
        "modality_config": [{"text": {"method": "forward", "method_output_name": output}}],
        "module_output_name": [name],
        **dict.fromkeys(("query_length", "document_length", "query_expansion"), OFF),
    }
    return KnownKeys(f"max_seq_length do_lower_case {_ARGUMENT_KEYS}", "unpad_inputs", limited)


def listed_modules(files: ModelFiles) -> list[Module]:
    """Returns the modules in order, or none if the model has no `modules.json`.

    A class of any other package keeps its whole name, so it is never taken for a known one.
    """
    if (path := files.find(MODULES_FILE)) is None:
        return []
    try:
        entries = json.loads(path.read_bytes())
        names = [
            re.sub(r"^(sentence_transformers(\.\w+)*|models)\.", "", x["type"]) for x in entries
        ]
        listed = [Module(name, str(x["path"])) for name, x in zip(names, entries, strict=True)]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is no list of modules; copy or download it again.") from error
    for entry, module in zip(entries, listed, strict=True):
        _LISTED_KEYS.check(entry, f"The {MODULES_FILE} of {files}")
        if Path(module.path).is_absolute() or ".." in Path(module.path).parts:
            raise ValueError(f"{path} names {module.path}, outside the model's folder; correct it.")
    return listed


def model_options(files: ModelFiles) -> dict[str, Any]:
    """Returns the settings of the whole model, unchecked."""
    return read_optional_json(files, MODEL_FILE)


def module_config(files: ModelFiles, module: Module) -> dict[str, Any]:
    """Returns a module's settings, unchecked. Only a `Normalize` may have no file."""
    name = f"{module.path}/config.json"
    return (
        read_optional_json(files, name)
        if module.class_name == "Normalize"
        else read_json(files.get(name))
    )


def checked_config(files: ModelFiles, module: Module, gives_scores: bool = False) -> dict[str, Any]:
    """Returns a module's settings, or raises `ValueError` for one that is not followed."""
    config, keys = module_config(files, module), MODULE_KEYS[module.class_name]
    if gives_scores:
        keys |= KnownKeys(limited={"module_output_name": ["scores"]})
    keys.check(config, f"The module {module.path} of {files}")
    return config


def read_pooling(files: ModelFiles, module: Module) -> tuple[tuple[str, ...], bool]:
    """Returns the poolings in order, and whether a prompt's tokens count in them."""
    pooling = checked_config(files, module)
    modes = pooling.get("pooling_mode") or [x for key, x in _MODES.items() if pooling.get(key)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := [mode for mode in modes if mode not in _MODES.values()]:
        raise ValueError(
            f"{files} pools with {unknown[0]}; use a model with any of "
            f"{', '.join(_MODES.values())}."
        )
    return tuple(modes), pooling.get("include_prompt", True)


def read_options(files: ModelFiles, listed: list[Module], task: str) -> SentenceModules:
    """Returns all but what the modules after the encoder say, for an encoder with this task."""
    if listed[0].class_name != "Transformer":
        refuse_entry(f"the module {listed[0].class_name}", f"The {MODULES_FILE} of {files}")
    if listed[0].path not in ("", "."):
        raise ValueError(
            f"{files} keeps its encoder in {listed[0].path}; save it again with "
            "sentence-transformers."
        )
    encoder, model = read_optional_json(files, *_ENCODER_FILES), model_options(files)
    encoder_keys(task).check(encoder, f"The {ENCODER_FILE} of {files}")
    MODEL_KEYS.check(model, f"The {MODEL_FILE} of {files}")
    length = encoder.get("max_seq_length")
    for arguments in filter(None, map(encoder.get, _ARGUMENT_KEYS.split())):
        _ARGUMENTS.check(arguments, f"The {ENCODER_FILE} of {files}")
        length = arguments.get("model_max_length") or length
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    if (default := model.get("default_prompt_name")) and default not in prompts:
        raise ValueError(f"{files} lacks its default prompt, {default!r}; correct {MODEL_FILE}.")
    return SentenceModules(
        lower_case=bool(encoder.get("do_lower_case")),
        length=length or read_optional_json(files, OPTIONS_FILE).get("model_max_length"),
        prompt=prompts.get(default, ""),
        prompts=prompts,
        truncate_dim=model.get("truncate_dim"),
    )


def read_sentence_modules(files: ModelFiles) -> SentenceModules | None:
    """Returns None if the model has no `modules.json`. Refuses a module that is not followed."""
    if not (listed := listed_modules(files)):
        return None
    class_names = [module.class_name for module in listed]
    if class_names not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ValueError(
            f"{files} has the modules {', '.join(class_names)}, but only Transformer, Pooling and "
            "Normalize are followed; use another model."
        )
    options = read_options(files, listed, "feature-extraction")
    modes, pools_prompt = read_pooling(files, listed[1])
    if normalizes := len(listed) > 2:
        checked_config(files, listed[2])
    return dataclasses.replace(
        options, modes=modes, pools_prompt=pools_prompt, normalizes=normalizes
    )


def write_module_list(folder: Path, after_encoder: list[str]) -> list[str]:
    """Writes `modules.json`, and returns the folder of each such module, as `1_Pooling`."""
    listed = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{name}" if index else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for index, name in enumerate(["Transformer", *after_encoder])
    ]
    (folder / MODULES_FILE).write_text(json.dumps(listed, indent=4))
    return [str(module["path"]) for module in listed[1:]]


def write_sentence_modules(modules: SentenceModules, folder: Path, width: int, length: int) -> None:
    """Writes `SENTENCE_FILES` beside an encoder of this `width` that reads `length` tokens."""
    write_module_list(folder, ["Pooling", "Normalize"] if modules.normalizes else ["Pooling"])
    # Every release of the library reads the older keys, but they cannot give the modes an order.
    pooling: dict[str, Any] = {key: mode in modules.modes for key, mode in _MODES.items()}
    if list(modules.modes) != [mode for mode in _MODES.values() if mode in modules.modes]:
        pooling = {"pooling_mode": list(modules.modes)}
    pooling |= {"word_embedding_dimension": width, "include_prompt": modules.pools_prompt}
    write_json(folder / _POOLING_FOLDER / "config.json", pooling)
    write_json(
        folder / ENCODER_FILE, {"max_seq_length": length, "do_lower_case": modules.lower_case}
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
    write_json(folder / MODEL_FILE, model)
