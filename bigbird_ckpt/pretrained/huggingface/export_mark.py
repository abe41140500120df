"""The file by which our Hugging Face exports are known. It says how the model reads documents."""

import dataclasses
import json
from typing import Any

from bigbird_ckpt.config.architecture_table import model_config
from bigbird_ckpt.config.fields import Inherit, Params
from bigbird_ckpt.config.split_records import SPLITS
from bigbird_ckpt.config.task_table import TASKS
from bigbird_ckpt.config.tasks import PoolingSettings, WindowSettings
from bigbird_ckpt.files.hub import ModelFiles, read_json
from bigbird_ckpt.models import family
from bigbird_ckpt.pretrained.huggingface.tokenizer_options import OPTIONS_FILE
from bigbird_ckpt.pretrained.weight_source import WeightSource

MARK, FORMAT_VERSION = "bigbird_ckpt.json", 1
TASK_OF_HEAD = {
    family.CLASSIFIER: "classifier",
    family.TAGGER: "tagging",
    family.ANSWERER: "answering",
}


def mark_of(task: str | None, params: Params, length: int, window_length: int) -> dict[str, Any]:
    """Returns the file's content for a model that takes `length` tokens.

    A sparse model's `length` is rounded up to whole blocks, and its `window_length` is not.
    `task` is None unless the model reads windows. The entry `windows` is for those who use the
    model elsewhere, and `settings` is what loading it here takes.
    """
    mark: dict[str, Any] = {"format_version": FORMAT_VERSION, "max_encoder_length": length}
    if SPLITS in params:
        mark[SPLITS] = json.loads(params[SPLITS])
    if task is None:
        return mark
    options = TASKS[task].settings.from_params(params)
    assert isinstance(options, WindowSettings)
    names = [x.name for x in options.declared().values() if x.inherit is Inherit.SAME_TASK]
    names += ["text_pair_column", "allow_no_answer"]
    settings = {name: x for name in names if (x := getattr(options, name, None)) is not None}
    rules = options.window_rules(window_length)
    return mark | {"task": task, "settings": settings, "windows": rules}


def with_mark(source: WeightSource, files: ModelFiles, head: str) -> WeightSource:
    """Adds what one of our exports says of itself. Any other model stays as it is."""
    if (path := files.find(MARK)) is None:
        return source
    mark = read_json(path)
    if mark.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(f"{path} has format {mark['format_version']!r}; upgrade bigbird-ckpt.")
    length = mark.get("max_encoder_length")
    if length is None and (options := files.find(OPTIONS_FILE)):  # only there in older exports
        length = read_json(options).get("model_max_length")
    if isinstance(length, int):
        positions = model_config(source.params).max_position_embeddings
        source = dataclasses.replace(source, length=min(length, positions))
    task, settings = mark.get("task"), mark.get("settings", {})
    if task is None and head == family.CLASSIFIER:
        task, settings = TASK_OF_HEAD[head], _older_settings(mark)
        mark.setdefault(SPLITS, {task: {}})  # since it does not say what it held out
    params = dict(source.params)
    params |= {SPLITS: json.dumps(mark[SPLITS])} if SPLITS in mark else {}
    params |= {"allow_no_answer": True} if settings.get("allow_no_answer") else {}
    return dataclasses.replace(source, params=params, task=task, flags=settings)


def _older_settings(mark: Params) -> dict[str, Any]:
    """Exports that name no task have only `windows`, and the first ones cut their documents."""
    rules = dict(mark.get("windows", {"cut_documents": True}))
    if rules.get("window_pooling") == "mean" and not rules.get("reads_pairs"):
        del rules["window_pooling"]  # which is the default, and says nothing about pairs
    return {name: rules[name] for name in PoolingSettings.declared() if rules.get(name) is not None}
