"""A Hugging Face model as a source of weights, settings and a vocabulary."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from bigbird_ckpt.files.hub import ModelFiles, read_json
from bigbird_ckpt.pretrained.huggingface import hub_config, hub_names
from bigbird_ckpt.pretrained.huggingface.hub_tensors import Tensors
from bigbird_ckpt.pretrained.huggingface.hub_tokenizers import read_tokenizer
from bigbird_ckpt.pretrained.weight_source import Shapes, WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary

_TIED_WORDS = ("model.encoder.embed_tokens.weight", "encoder.embed_tokens.weight", "lm_head.weight")


def open_hub_model(files: ModelFiles) -> WeightSource:
    """Fetches what is needed and checks that the config and the tensors belong together."""
    origin, config = str(files), read_json(files.get("config.json"))
    family, params = hub_config.family_of(config, origin), hub_config.to_params(config, origin)
    tensors, offset = Tensors(files), hub_config.position_offset(family, params["pad_id"])
    body, zeros = _find(family, config, params, tensors, origin)
    if head := _classifier(family, config, tensors):
        params |= _labels(config, tensors.shapes[head["classifier/kernel"]][0])
        params["pooler_act"] = params["hidden_act"] if family == "big_bird" else "tanh"
    if (serialized := read_tokenizer(files)) is not None:
        params["pad_id"] = Vocabulary(serialized, f"The tokenizer of {origin}").special("pad")

    def read(names: hub_names.Names, path: str, shape: tuple[int, ...]) -> np.ndarray:
        if path in zeros:
            return np.zeros(shape, np.float32)
        value = hub_names.oriented(path, tensors.read(names[path]))
        if path.endswith("position_embeddings"):
            # Repeating the table keeps what it has learned about neighbours (Beltagy et al., 2020).
            return np.resize(value[offset:], (shape[0], *value.shape[1:]))
        return value

    def adapted(shapes: Shapes) -> WeightSource:
        scope, readers = hub_names.scope_of(shapes), {}
        names = body | head if f"{scope}classifier/bias" in shapes else body
        fitting = [path for path in [*names, *zeros] if hub_names.scoped(scope, path) in shapes]
        if shapes.get(f"{scope}classifier/bias") != (params.get("num_labels"),):
            fitting = [path for path in fitting if not path.startswith("classifier/")]
        for path in fitting:
            full = hub_names.scoped(scope, path)
            readers[full] = functools.partial(read, names, path, shapes[full])
        unused = sorted(tensors.shapes.keys() - {names.get(path) for path in fitting})
        return dataclasses.replace(source, names=[*readers, *unused], read=lambda n: readers[n]())

    source = WeightSource(origin, list(tensors.shapes), tensors.read, serialized, params, adapted)
    return source


def _find(
    family: str, config: Mapping[str, Any], params: Mapping[str, Any], tensors: Tensors, origin: str
) -> tuple[hub_names.Names, list[str]]:
    """Returns the tensor of each weight that has one, and the biases that the model lacks."""
    stored, prefix = tensors.shapes, hub_names.BASE_PREFIXES[family]
    prefix *= any(name.startswith(prefix) for name in stored)
    wanted = {path: prefix + name for path, name in hub_names.base_names(family, params).items()}
    words = [name for name in (wanted[hub_names.WORDS], *_TIED_WORDS) if name in stored]
    wanted[hub_names.WORDS] = words[0] if words else wanted[hub_names.WORDS]
    missing = [path for path, name in wanted.items() if name not in stored]
    has_biases = family in ("bert", "roberta") or config.get("use_bias", family == "big_bird")
    zeros = [p for p in missing if "/attention/" in p and p.endswith("/bias") and not has_biases]
    if lost := [wanted[p] for p in missing if p not in zeros and not p.startswith("pooler/")]:
        raise ValueError(
            f"{origin} lacks {len(lost)} of the tensors that its config.json calls for, such as "
            f"{lost[0]}; copy or download it again."
        )
    if config.get("tie_word_embeddings", True):  # our heads score with the word table itself
        wanted |= hub_names.language_head_names(family)
    return {path: name for path, name in wanted.items() if name in stored}, zeros


def _classifier(family: str, config: Mapping[str, Any], tensors: Tensors) -> hub_names.Names:
    """Heads for tokens or for multiple choice have the same names, and mean something else."""
    kind, head = "ForSequenceClassification", hub_names.classifier_names(family)
    is_whole = all(name in tensors.shapes for name in head.values())
    return head if is_whole and kind in str(config.get("architectures", kind)) else {}


def _labels(config: Mapping[str, Any], count: int) -> dict[str, Any]:
    named = config.get("id2label")
    names = [named.get(str(i)) for i in range(count)] if isinstance(named, dict) else [None]
    unnamed = not all(isinstance(name, str) for name in names) or names[:1] == ["LABEL_0"]
    # One output is a score, not a choice among classes.
    return {"num_labels": count, "label_names": None if unnamed else names} if count > 1 else {}
