"""Writes LoRA's adapters in the format of Hugging Face's PEFT."""

import functools

import keras
import numpy as np

from bigbird_ckpt.files.paths import PathLike, local_path
from bigbird_ckpt.files.writing import check_replaceable, write_folder, write_json
from bigbird_ckpt.layers.lora import LoraConfig, adapted_layers
from bigbird_ckpt.pretrained.hub_export import FORMAT_VERSION, MARK, Export
from bigbird_ckpt.pretrained.huggingface import family
from bigbird_ckpt.pretrained.huggingface.hub_tensors import write_safetensors
from bigbird_ckpt.text.vocabulary import Vocabulary

_PREFIX = "base_model.model."
_TASK_TYPES = {
    family.CLASSIFIER: "SEQ_CLS",
    family.TAGGER: "TOKEN_CLS",
    family.ANSWERER: "QUESTION_ANS",
    family.GENERATOR: "SEQ_2_SEQ_LM",
}


def check(model: keras.layers.Layer, folder: PathLike) -> None:
    """Raises `ValueError` unless `save_adapter` would take these."""
    if not adapted_layers(model):
        raise ValueError(f"{model.name} has no adapters to write; build it with lora_rank.")
    Export.of(model)
    check_replaceable(local_path(folder, "folder"), MARK)


def save_adapter(
    model: keras.layers.Layer, folder: PathLike, vocabulary: Vocabulary | None = None
) -> None:
    """Writes a model's adapters and its trained head for PEFT, and the frozen model into `base`.

    A model that was made longer is on no hub, so the adapter names that folder as its base. One
    that was not also fits the pretrained model itself.

    Raises:
        ValueError: If the model has no adapters, or `save_pretrained` would refuse it.
    """
    check(model, folder)
    target, export = local_path(folder, "folder").absolute(), Export.of(model, merges_lora=False)
    layers = {layer.kernel.path: layer for layer in adapted_layers(model)}
    trained = {weight.path for weight in model.trainable_weights}
    whole, tensors, adapted, saved = export.tensors(), family.Readers(), [], set()
    for path, name in export.names:
        own, module = (
            family.scoped(export.scope, export.own_path(path) or path),
            name.rpartition(".")[0],
        )
        if own in layers:
            adapted.append(module)
            for end, weight in (("A", layers[own].lora_a), ("B", layers[own].lora_b)):
                tensors[f"{_PREFIX}{module}.lora_{end}.weight"] = functools.partial(_read, weight)
        elif own in trained and export.head in _TASK_TYPES:  # other heads are only in `base`
            saved.add(module if name.startswith(export.family.prefix) else name.partition(".")[0])
            tensors[_PREFIX + name] = whole[name]
    lora = LoraConfig.from_params(export.backbone.params)
    assert lora is not None
    config = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES.get(export.head),
        "base_model_name_or_path": str(target / "base"),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": adapted,
        "modules_to_save": sorted(saved) or None,
        "inference_mode": True,
    }
    with write_folder(target, ("base",)) as partial:
        export.write(partial / "base", vocabulary)
        write_safetensors(partial / "adapter_model.safetensors", tensors)
        write_json(partial / "adapter_config.json", config)
        write_json(partial / MARK, {"format_version": FORMAT_VERSION})


def _read(weight: keras.Variable) -> np.ndarray:
    return weight.numpy().T
