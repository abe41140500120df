"""What sentence-transformers adds to a classifier: a head of modules, and a last activation."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from bigbird_ckpt.files.hub import ModelFiles
from bigbird_ckpt.files.writing import write_json
from bigbird_ckpt.models.family import Json, Names, Readers, module_names, oriented
from bigbird_ckpt.pretrained.huggingface import sentence_modules as modules
from bigbird_ckpt.pretrained.huggingface.hub_tensors import (
    TORCH_FILE,
    WEIGHTS_FILE,
    list_tensors,
    write_safetensors,
)
from bigbird_ckpt.pretrained.huggingface.known_keys import KnownKeys, refuse_entry
from bigbird_ckpt.pretrained.huggingface.torch_files import StoredTensor

# What may stand between a head's pooling and its last layer.
_BETWEEN = ("Dense", "LayerNorm", "Normalize", "Dropout")
_OLDER_KEY, _NEWER_KEY = "sbert_ce_default_activation_function", "sentence_transformers"
_IN_CONFIG = KnownKeys(harmless="version", limited={"activation_fn": [*modules.ACTIVATIONS]})
_CLASSIFIER = "classifier"  # the path of the last layer


@dataclasses.dataclass(frozen=True)
class CrossEncoder:
    """What a model's folder says to sentence-transformers' class of this name.

    Attributes:
        params: The settings `score_activation` and, for a head of modules, `head_modules`.
        length: The tokens that the model was trained to read, if the folder says.
        names: The tensor of each weight of such a head.
        tensors: Those tensors.
    """

    params: Json
    length: int | None = None
    names: Names = dataclasses.field(default_factory=dict)
    tensors: dict[str, StoredTensor] = dataclasses.field(default_factory=dict)


def has_head_of_modules(files: ModelFiles, listed: list[modules.Module]) -> bool:
    """Tells whether the modules end in scores, and not in a text's vector."""
    dense = (modules.module_config(files, x) for x in listed[1:] if x.class_name == "Dense")
    is_stated = len(listed) > 1 and modules.model_options(files).get("model_type") == "CrossEncoder"
    return is_stated or any(config.get("module_output_name") == "scores" for config in dense)


def read_cross_encoder(
    files: ModelFiles, config: Json, listed: list[modules.Module], has_head: bool
) -> CrossEncoder:
    """Reads a classifier's files, or raises `ValueError` for what is not followed.

    `has_head` says that the `listed` modules are its head.
    """
    if not isinstance(newer := config.get(_NEWER_KEY) or {}, dict):
        refuse_entry(f"{_NEWER_KEY}={newer!r}", f"The config.json of {files}")
    stated = {"activation_fn": config.get(_OLDER_KEY), **newer}
    _IN_CONFIG.check(stated, f"The config.json of {files}")
    activation, length = stated["activation_fn"], None
    if has_head or len(listed) == 1:
        task = "feature-extraction" if has_head else "sequence-classification"
        options = modules.read_options(files, listed, task)
        if options.prompt or options.lower_case:
            entry = f"the default prompt {options.prompt!r}" if options.prompt else "do_lower_case"
            refuse_entry(entry, f"The cross-encoder {files}")
        activation = modules.model_options(files).get("activation_fn") or activation
        length = options.length
    found = CrossEncoder(
        {"score_activation": modules.ACTIVATIONS[activation or modules.IDENTITY]}, length
    )
    return _with_head(found, files, listed) if has_head else found


def _with_head(
    encoder: CrossEncoder, files: ModelFiles, listed: list[modules.Module]
) -> CrossEncoder:
    classes = [module.class_name for module in listed]
    is_known = classes[:2] == ["Transformer", "Pooling"] and set(classes[2:]) <= {*_BETWEEN}
    if not (is_known and classes[-1] == "Dense"):
        raise ValueError(
            f"{files} has the modules {', '.join(classes)}, but a cross-encoder may have only "
            f"Transformer, Pooling, any of {', '.join(_BETWEEN)}, and a last Dense; use another "
            "model."
        )
    modes, _ = modules.read_pooling(files, listed[1])
    head: list[dict[str, Any]] = [{"type": "Pooling", "pooling_mode": modes}]
    for module in listed[2:]:
        config = modules.checked_config(files, module, gives_scores=module is listed[-1])
        if module.class_name == "Dense" and type(units := config.get("out_features")) is not int:
            refuse_entry(f"out_features={units!r}", f"The module {module.path} of {files}")
        head.append({"type": module.class_name, **config})
    names = _head_names(head, [module.path for module in listed[1:]])
    tensors: dict[str, StoredTensor] = {}
    for path in dict.fromkeys(name.rpartition("/")[0] for name in names.values()):
        found = list_tensors(files, (f"{path}/{WEIGHTS_FILE}", f"{path}/{TORCH_FILE}"))
        tensors |= {f"{path}/{name}": tensor for name, tensor in found.items()}
    if not head[-1].get("bias", True):  # our last layer always has one
        bias, shape = names[f"{_CLASSIFIER}/bias"], (head[-1]["out_features"],)
        tensors[bias] = StoredTensor(shape, lambda: np.zeros(shape, np.float32), (str(files), bias))
    if odd := sorted(tensors.keys() ^ set(names.values())):
        raise ValueError(
            f"{files} and its modules disagree on {odd[0]}; copy or download it again."
        )
    params = {**encoder.params, "head_modules": json.dumps(head)}
    return CrossEncoder(params, encoder.length, names, tensors)


def module_path(index: int, class_name: str) -> str:
    """Returns our path for the weights of the module at this place in `head_modules`."""
    return f"head_{index}/{class_name}"


def _head_names(head: list[dict[str, Any]], folders: list[str]) -> Names:
    names: Names = {}
    for index, (module, folder) in enumerate(zip(head, folders, strict=True)):
        is_last, path = index == len(head) - 1, module_path(index, module["type"])
        if module["type"] == "Dense":
            layer = {_CLASSIFIER if is_last else path: f"{folder}/linear"}
            names |= module_names(layer, is_last or module.get("bias", True))
        elif module["type"] == "LayerNorm":
            names |= module_names({path: f"{folder}/norm"})
    return names


def head_paths(head_modules: str) -> list[str]:
    """Returns the paths of such a head's weights, without the model's scope."""
    head = json.loads(head_modules)
    return list(_head_names(head, [""] * len(head)))


def activation_config(score_activation: str) -> dict[str, Any]:
    """Returns the entries of `config.json` with which a `CrossEncoder` gives our scores."""
    theirs = next(name for name, ours in modules.ACTIVATIONS.items() if ours == score_activation)
    return {_OLDER_KEY: theirs, _NEWER_KEY: {"activation_fn": theirs}}


def write_head(
    head_modules: str, readers: Readers, folder: Path, width: int, length: int
) -> list[str]:
    """Writes a head beside an encoder of this `width`, and returns the names of the new files."""
    head = json.loads(head_modules)
    head[0]["embedding_dimension"] = width
    head[-1] |= {"bias": True, "out_features": len(readers[f"{_CLASSIFIER}/bias"]())}
    paths = modules.write_module_list(folder, [module["type"] for module in head])
    names = _head_names(head, paths)
    write_json(folder / modules.ENCODER_FILE, {"max_seq_length": length})
    write_json(folder / modules.MODEL_FILE, {"model_type": "CrossEncoder"})
    written = [modules.MODULES_FILE, modules.ENCODER_FILE, modules.MODEL_FILE]
    for module, path in zip(head, paths, strict=True):
        write_json(folder / path / "config.json", {k: x for k, x in module.items() if k != "type"})
        tensors: Readers = {
            name.removeprefix(f"{path}/"): functools.partial(_read, readers, ours)
            for ours, name in names.items()
            if name.startswith(f"{path}/")
        }
        if tensors:
            write_safetensors(folder / path / WEIGHTS_FILE, tensors)
        written += [f"{path}/config.json", f"{path}/{WEIGHTS_FILE}"]
    return written


def _read(readers: Readers, path: str) -> np.ndarray:
    return oriented(path, readers[path]())
