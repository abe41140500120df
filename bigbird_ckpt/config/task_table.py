"""The registry of tasks."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

from bigbird_ckpt.config import tasks
from bigbird_ckpt.config.fields import SettingGroup


@dataclasses.dataclass(frozen=True)
class TaskEntry:
    """What is known of a task before TensorFlow is imported.

    Attributes:
        package: Its folder in `bigbird_ckpt.tasks`, which has the modules `task` and `text_model`.
        task_class: The name of its `training.task.Task`.
        text_model: The name of its Keras model on strings.
        settings: The settings that only this task has.
        command: The word after `bigbird-ckpt` that trains it, or None if it has no loss to train.
        summary: That command's line in the help.
        title: The title of `settings` in the help.
        defaults: Its own defaults for shared settings, which are those of Google's script.
        adds_head: Whether it trains a small head on an encoder, which pre-training leaves out.
        has_decoder: Whether its model is an encoder and a decoder.
    """

    package: str
    task_class: str
    text_model: str
    settings: type[SettingGroup]
    command: str | None = None
    summary: str = ""
    title: str = ""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    adds_head: bool = False
    has_decoder: bool = False

    def imported(self, module: str, name: str) -> Any:
        """Returns a class from one of the modules in the task's folder."""
        return getattr(importlib.import_module(f"bigbird_ckpt.tasks.{self.package}.{module}"), name)


TASKS = {
    "classifier": TaskEntry(
        "classification",
        "ClassifierTask",
        "TextClassifier",
        settings=tasks.ClassificationSettings,
        command="classify",
        summary="Train, evaluate and export a document classifier.",
        title="Classifier",
        adds_head=True,
    ),
    "summarization": TaskEntry(
        "summarization",
        "SummarizationTask",
        "Summarizer",
        settings=tasks.SummarizationSettings,
        command="summarize",
        summary="Train, evaluate and export a summarizer.",
        title="Summarization",
        defaults={
            "max_encoder_length": 128,
            "optimizer": "Adafactor",
            "learning_rate": 0.32,
            "lr_schedule": "rsqrt",
            "num_train_steps": 1000,
            "num_warmup_steps": 100,
            "save_checkpoints_steps": 2000,
            "max_eval_steps": 100,
        },
        has_decoder=True,
    ),
    "pretraining": TaskEntry(
        "pretraining",
        "PretrainingTask",
        "MaskedLanguageModel",
        settings=tasks.PretrainingSettings,
        command="pretrain",
        summary="Pre-train an encoder by masked language modelling.",
        title="Pre-training",
        defaults={
            "substitute_newline": " ",
            "train_batch_size": 4,
            "eval_batch_size": 4,
            "learning_rate": 1e-4,
            "num_train_steps": 100000,
            "num_warmup_steps": 10000,
            "max_eval_steps": 100,
        },
    ),
    "answering": TaskEntry(
        "answering",
        "AnsweringTask",
        "QuestionAnswerer",
        settings=tasks.AnsweringSettings,
        command="answer",
        summary="Train, evaluate and export a model that finds answers in documents.",
        title="Question answering",
        adds_head=True,
    ),
    "tagging": TaskEntry(
        "tagging",
        "TaggingTask",
        "TextTagger",
        settings=tasks.TaggingSettings,
        command="tag",
        summary="Train, evaluate and export a model that tags words, such as names.",
        title="Tagging",
        adds_head=True,
    ),
    "embedding": TaskEntry(
        "embedding", "EmbeddingTask", "TextEmbedder", settings=tasks.CuttingSettings
    ),
}
TRAINED_TASKS = {name: entry for name, entry in TASKS.items() if entry.command}


def task_entry(name: str) -> TaskEntry:
    """Raises `ValueError`, with the known names, for another name."""
    if name not in TASKS:
        raise ValueError(f"There is no task {name!r}; choose one of {', '.join(TASKS)}.")
    return TASKS[name]
