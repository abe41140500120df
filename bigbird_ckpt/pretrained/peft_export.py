"""Writes LoRA's adapters in the format of Hugging Face's PEFT."""

import functools

import keras
import numpy as np

from bigbird_ckpt.files.paths import PathLike, local_path
from bigbird_ckpt.files.writing import check_replaceable, write_folder, write_json
from bigbird_ckpt.layers.lora import adapted_layers
from bigbird_ckpt.models import family
from bigbird_ckpt.pretrained import hub_export
from bigbird_ckpt.pretrained.hub_export import Export
from bigbird_ckpt.pretrained.huggingface.export_mark import FORMAT_VERSION, MARK
from bigbird_ckpt.pretrained.huggingface.hub_tensors import WEIGHTS_FILE, write_safetensors
from bigbird_ckpt.pretrained.huggingface.peft_adapters import (
    ADAPTER_FILE,
    BASE_FOLDER,
    CONFIG_FILE,
    PREFIX,
    TASK_TYPES,
)
from bigbird_ckpt.text.vocabulary import Vocabulary


def check(model: keras.layers.Layer, folder: PathLike) -> None:
    """Raises `ValueError` unless `save_adapter` would take these."""
    if not adapted_layers(model):
        raise ValueError(f"{model.name} has no adapters to write; build it with lora_rank.")
    target = local_path(folder, "folder")
    check_replaceable(target, MARK)
    if (target / WEIGHTS_FILE).exists():
        raise ValueError(
            f"{target} holds a whole model, to which the new adapter would be applied; choose "
            "another folder."
        )
    hub_export.check(model, target / BASE_FOLDER)
    if Export.of(model).head_modules:
        raise ValueError(
            "PEFT cannot run a head of sentence-transformers' modules; export the model in "
            "Hugging Face's format, which merges the adapters in."
        )


def save_adapter(
    model: keras.layers.Layer, folder: PathLike, vocabulary: Vocabulary | None = None
) -> None:
    """Writes a model's adapters and its trained head for PEFT, and the frozen model into `base`.

    The adapter names that folder as its base, because PEFT cannot download a model whose position
    table we extended. The adapter of a model that was not made longer also fits the pretrained one.

    Args:
        model: A model that was built with `lora_rank`, in any form that `save_pretrained` takes.
        folder: New, empty or an earlier export, which is replaced. Files that you added stay.
        vocabulary: To be written as the tokenizer. A model on strings brings its own.

    Raises:
        ValueError: If the model has no adapters, or `save_pretrained` would refuse it.

    Example:
        `peft.AutoPeftModelForSequenceClassification.from_pretrained("adapter")` loads this::

            model = bigbird_ckpt.TextClassifier.from_pretrained(name, lora_rank=8)
            model.fit(texts, labels)
            bigbird_ckpt.save_adapter(model, "adapter")
    """
    vocabulary = vocabulary or getattr(model, "vocabulary", None)
    check(model := hub_export.as_it_predicts(model), folder)
    target, export = local_path(folder, "folder").absolute(), Export.of(model, merges_lora=False)
    layers = {layer.kernel.path: layer for layer in adapted_layers(model)}
    trained = {weight.path for weight in model.trainable_weights}
    whole, tensors, adapted, saved = export.tensors(), family.Readers(), [], set()
    for path, name in export.names:
        our_path, module = (
            family.scoped(export.scope, export.model_path(path)),
            name.rpartition(".")[0],
        )
        if our_path in layers:
            adapted.append(module)
            for end, weight in (("A", layers[our_path].lora_a), ("B", layers[our_path].lora_b)):
                tensors[f"{PREFIX}{module}.lora_{end}.weight"] = functools.partial(_read, weight)
        elif our_path in trained and export.head in TASK_TYPES:  # other heads are only in `base`
            # PEFT itself keeps the whole module `classifier`, and of other heads the last layer.
            saved.add("classifier" if name.startswith("classifier.") else module)
            tensors[PREFIX + name] = whole[name]
    lora = export.backbone.lora
    assert lora is not None
    config = {
        "peft_type": "LORA",
        "task_type": TASK_TYPES.get(export.head),
        "base_model_name_or_path": str(target / BASE_FOLDER),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": adapted,
        "modules_to_save": sorted(saved) or None,
        "inference_mode": True,
    }
    outdated = [f"{BASE_FOLDER}/{name}" for name in hub_export.optional_files(target / BASE_FOLDER)]
    with write_folder(target, outdated) as partial:
        export.write(partial / BASE_FOLDER, vocabulary)
        write_safetensors(partial / ADAPTER_FILE, tensors)
        write_json(partial / CONFIG_FILE, config)
        write_json(partial / MARK, {"format_version": FORMAT_VERSION})


def _read(weight: keras.Variable) -> np.ndarray:
    return weight.numpy().T
