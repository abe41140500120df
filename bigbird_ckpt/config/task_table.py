"""The registry of tasks: each one's command, class, own flags and defaults."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bigbird_ckpt.config import model_flags
from bigbird_ckpt.config.flag import Flag

SINGLE_LABEL, MULTI_LABEL = "single_label_classification", "multi_label_classification"
REGRESSION = "regression"

# What `num_train_epochs` gives the flags that were not set.
FINE_TUNING: dict[str, Any] = {
    "optimizer": "AdamW",
    "learning_rate": 3e-5,  # at a width of 768, and without LoRA
    "lr_schedule": "linear",
    "warmup_ratio": 0.1,
    "weight_decay_rate": 0.01,
    "max_grad_norm": 1.0,
    "train_batch_size": 8,
    "max_eval_steps": 0,
    "keep_checkpoint_max": 2,
}


@dataclasses.dataclass(frozen=True)
class TaskEntry:
    """What is known of a task before TensorFlow is imported.

    Attributes:
        command: The word after `bigbird-ckpt`.
        summary: The command's line in the help.
        location: The module and the name of its `training.task.Task`, with a colon between.
        group: The title of `flags`.
        flags: The flags that only this task takes.
        defaults: Its own defaults for the shared flags.
        architecture: Those of its flags that decide which weights there are and what they mean.
        fine_tuning: Its changes to `FINE_TUNING`.
    """

    command: str
    summary: str
    location: str
    group: str
    flags: tuple[Flag, ...]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    architecture: tuple[str, ...] = ()
    fine_tuning: Mapping[str, Any] = dataclasses.field(default_factory=dict)


# fmt: off
_CLASSIFIER = (
    Flag("num_labels", 2, "Number of classes. With named labels, as many as there are.", low=1),
    Flag("label_column", "label", "The column or field that holds each label."),
    Flag("label_names", None, "The classes in order, with commas. Unset, the data's.", list),
    Flag("problem_type", SINGLE_LABEL, "One class, any number of classes, or a number.",
         choices=(SINGLE_LABEL, MULTI_LABEL, REGRESSION)),
    Flag("text_pair_column", None, "The column or field of a second text to read with the first."),
    Flag("class_weights", None, "balanced, or each class's weight in the loss, with commas.", list),
    Flag("scale_new_head", False, "Scale a new head so that it passes on all of the signal."),
)
_PRETRAINING = (
    Flag("masked_lm_prob", 0.15, "Share of the tokens to predict.", low=0, high=1),
    Flag("max_predictions_per_seq", 75, "Most tokens to predict in one example.", low=1),
    Flag("preprocessed_data", False, "Read examples that are already tokenized and masked."),
    Flag("use_nsp", False, "Also predict whether the second segment follows the first."),
)
WINDOW_OVERLAP = Flag(
    "window_overlap", None,
    "Tokens that a long document's windows share. Unset, 128, or a quarter of a smaller window.",
    int, low=0)
ANSWER_SEARCH = (
    Flag("max_answer_length", 30, "Most tokens in an answer.", low=1),
    Flag("allow_no_answer", False, "Let the model find none. Training on such questions sets it."),
    WINDOW_OVERLAP,
)
_ANSWERING = (
    *ANSWER_SEARCH,
    Flag("qa_feed_forward", False, "Give the head one more feed-forward, as BigBird's has."),
)
_TAGGING = (
    Flag("tag_names", None, "The tags in order, with commas. Unset, the data's.", list),
    WINDOW_OVERLAP,
)
# fmt: on

TASKS = {
    "classifier": TaskEntry(
        "classify",
        "Train, evaluate and export a document classifier.",
        "bigbird_ckpt.classifier.task:ClassifierTask",
        "Classifier",
        _CLASSIFIER,
        architecture=("num_labels", "label_names", "problem_type"),
        fine_tuning={"scale_new_head": True},
    ),
    "summarization": TaskEntry(
        "summarize",
        "Train, evaluate and export a summarizer.",
        "bigbird_ckpt.summarization.task:SummarizationTask",
        "Summarization",
        model_flags.SUMMARIZATION,
        {
            "max_encoder_length": 128,
            "optimizer": "Adafactor",
            "learning_rate": 0.32,
            "lr_schedule": "rsqrt",
            "num_train_steps": 1000,
            "num_warmup_steps": 100,
            "save_checkpoints_steps": 2000,
            "max_eval_steps": 100,
        },
        (
            "couple_encoder_decoder",
            "num_decoder_layers",
            "separate_decoder_positions",
            "use_logits_bias",
            "start_id",
            "text_rules",
        ),
    ),
    "pretraining": TaskEntry(
        "pretrain",
        "Pre-train an encoder by masked language modelling.",
        "bigbird_ckpt.pretrain.task:PretrainingTask",
        "Pre-training",
        _PRETRAINING,
        {
            "substitute_newline": " ",
            "train_batch_size": 4,
            "eval_batch_size": 4,
            "learning_rate": 1e-4,
            "num_train_steps": 100000,
            "num_warmup_steps": 10000,
            "max_eval_steps": 100,
        },
        ("use_nsp",),
    ),
    "answering": TaskEntry(
        "answer",
        "Train, evaluate and export a model that finds answers in documents.",
        "bigbird_ckpt.answering.task:AnsweringTask",
        "Question answering",
        _ANSWERING,
        architecture=("qa_feed_forward",),
    ),
    "tagging": TaskEntry(
        "tag",
        "Train, evaluate and export a model that tags words, such as names.",
        "bigbird_ckpt.tagging.task:TaggingTask",
        "Tagging",
        _TAGGING,
        architecture=("tag_names",),
    ),
}
