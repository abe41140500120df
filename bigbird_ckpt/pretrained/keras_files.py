"""The `.keras` file of one of our models on strings, as a source of weights."""

import dataclasses
import json
import zipfile
from pathlib import Path

from bigbird_ckpt.config.task_table import TASKS
from bigbird_ckpt.layers import lora
from bigbird_ckpt.pretrained.weight_source import WeightSource

# The task of each model on strings, by the name under which Keras has registered its class.
_TASKS = {f"bigbird_ckpt>{entry.text_model}": name for name, entry in TASKS.items()}


def open_keras_file(path: Path) -> WeightSource:
    """Loads the model, with LoRA merged in. No class but one of this package's is ever made.

    Raises:
        ValueError: If the file is damaged, or holds another kind of model.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            saved = json.loads(archive.read("config.json"))
        name, config = str(saved.get("registered_name")), saved["config"]
    except (zipfile.BadZipFile, KeyError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error}); copy or save it again.") from error
    if not name.startswith("bigbird_ckpt>") or "vocabulary" not in config:
        raise ValueError(
            f"{path} holds a {saved.get('class_name')} with no vocabulary. Give the file of a "
            "model on strings, such as a TextClassifier, or use keras.saving.load_model."
        )
    if name not in _TASKS:
        raise ValueError(f"{path} holds a {name}, which is unknown; upgrade bigbird-ckpt.")
    entry = TASKS[_TASKS[name]]
    model = entry.imported("text_model", entry.text_model).from_config(config)
    try:
        model.load_weights(path)
    except (zipfile.BadZipFile, KeyError, ValueError, OSError) as error:
        raise ValueError(f"{path} is damaged ({error}); copy or save it again.") from error
    predicting = model._as_it_predicts()
    lora.merge_lora(predicting)
    network = getattr(predicting, "network", predicting)
    weights = {weight.path: weight for weight in lora.base_weights(network)}
    modules = getattr(model, "sentence_modules", None)
    return WeightSource(
        path,
        list(weights),
        lambda name: weights[name].numpy(),
        model.vocabulary.serialized,
        task=_TASKS[name],
        flags=model.get_config()["params"] | model._as_trained,
        sentence_modules=modules and dataclasses.asdict(modules),
    )
