"""Every flag as data: its default, its limits, its help and the tasks that take it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from bigbird_ckpt.config import model_flags
from bigbird_ckpt.config.flag import Flag
from bigbird_ckpt.config.task_table import TASKS

CONFIG_VERSION = 1
GIVEN = "given_flags"


# fmt: off
GROUPS: dict[str, tuple[Flag, ...]] = {
    "Run": (
        Flag("output_dir", None, "Folder of the run. Using it again resumes the run."),
        Flag("init_checkpoint", None,
             "Starting weights: a Hugging Face model's name or folder, a run's folder or "
             "checkpoint, or a name-based TF checkpoint."),
        Flag("do_train", True, "Train."),
        Flag("do_eval", False, "Score the evaluation examples and write eval_results.json."),
        Flag("do_export", False, "Write the model into the run's folder."),
        Flag("export_format", "saved_model", "What do_export writes: export, huggingface or peft.",
             choices=("saved_model", "huggingface", "peft")),
        Flag("max_eval_steps", None, "Most batches to score. Unset or 0, all.", int, low=0),
        Flag("seed", 0, "Seed of the weights, dropout and data order.", low=0, high=2**31 - 1),
        Flag("save_checkpoints_steps", 1000, "Updates between checkpoints.", low=1),
        Flag("keep_checkpoint_max", 5, "How many of the newest checkpoints to keep.", low=1),
    ),
    "Data": (
        Flag("data_dir", None,
             "One file, a folder with train.* and the evaluation's files, or tfds://NAME."),
        Flag("encoding", None, "The encoding of text files. Unset, UTF-8 or what is detected."),
        Flag("validation_share", 0.1, "Share of the examples held out if there is no validation.*.",
             low=0, high=0.5),
        Flag("text_column", None,
             "The column or field of the documents. Unset, text; in summarization, document."),
        Flag("vocab_model_file", None,
             "A SentencePiece model, a tokenizer.json, gpt2 or pegasus. Unset, init_checkpoint's, "
             "or else one is trained on the data."),
        Flag("vocab_size", 50358, "Most pieces in a vocabulary that is trained.", low=1),
        Flag("max_encoder_length", 512, "Tokens kept of each document.", low=3),
        Flag("substitute_newline", None, "Text that replaces each newline."),
    ),
    **{task.group: task.flags for task in TASKS.values()},
    "Memory and speed": (
        Flag("use_gradient_checkpointing", False,
             "Recompute activations in the backward pass instead of keeping them."),
        Flag("recompute_granularity", None,
             "tiled (what use_gradient_checkpointing picks), full, selective, or one for each "
             "layer, as in selective*4,full*8."),
        Flag("recompute_modules", None,
             "What selective recomputes: any of core_attn (the default), mlp and layernorm."),
        Flag("recompute_activations", False, "Short for recompute_granularity=selective."),
        Flag("recompute_method", None,
             "Groups of recompute_num_layers layers (uniform), or only that many (block).",
             choices=("uniform", "block")),
        Flag("recompute_num_layers", None, "The number that recompute_method needs.", int),
        Flag("recompute_nested_groups", None,
             "Layers in groups that are recomputed around all that, outermost first, as in 16,4."),
        Flag("recompute_tile_size", None, "Tokens recomputed at a time when tiled.", int, low=1),
        Flag("offload_saved_activations", False, "Keep the saved inputs in host memory."),
        Flag("recompute_memory_budget", None,
             "Pick the fastest policy whose step fits in this, as in 700MiB, 6GB or auto."),
        Flag("memory_limit", None,
             "Keep the whole process below this, as in 2300MiB, with the same results."),
        Flag("micro_batch_size", None,
             "Examples in one pass, with the results of the whole batch. Unset, all of it.",
             int, low=1),
        Flag("precision", "float32", "Keras dtype policy. Weights stay in float32.",
             choices=("float32", "mixed_bfloat16", "mixed_float16")),
        Flag("jit_compile", None,
             "Compile whole steps with XLA. Unset, on without tiling, offloading or a budget.",
             bool),
    ),
    "Optimization": (
        Flag("train_batch_size", 8, "Examples in one pass of each data-parallel replica.", low=1),
        Flag("gradient_accumulation_steps", 1, "Batches averaged into one update.", low=1),
        Flag("eval_batch_size", 8, "Examples that each device scores at a time.", low=1),
        Flag("num_train_epochs", None,
             "Passes over the examples. Turns on validation and the defaults for fine-tuning.",
             float, low=0),
        Flag("early_stopping_patience", None,
             "Stop after this many epochs in a row with no better validation score.", int, low=1),
        Flag("num_train_steps", 16000, "Updates in the whole run.", low=1),
        Flag("num_warmup_steps", 1000, "Updates over which the rate rises from 0.", low=0),
        Flag("warmup_ratio", None, "The warm-up as a share of the run.", float, low=0, high=1),
        Flag("lr_schedule", "linear", "How the rate falls after the warm-up.",
             choices=("linear", "rsqrt", "constant")),
        Flag("max_grad_norm", 0.0, "Clip the gradients to this global norm. 0 does not.", low=0),
        Flag("num_frozen_layers", None,
             "Leave the embeddings and this many first encoder layers untrained.", int, low=0),
        Flag("optimizer", "AdamWeightDecay",
             "AdamWeightDecay, AdamW, AdamW8bit, Adafactor, Adam or SGD."),
        Flag("learning_rate", 1e-5, "Learning rate before warm-up and decay.", low=0),
        Flag("weight_decay_rate", 0.01, "Weight decay of the AdamW kinds.", low=0),
        Flag("optimizer_beta1", 0.9, "Decay of Adam's mean gradient.", low=0, high=1),
        Flag("optimizer_beta2", 0.999, "Decay of Adam's mean squared gradient.", low=0, high=1),
        Flag("optimizer_epsilon", 1e-6, "Added to Adam's denominator.", low=0),
    ),
    "LoRA": (
        Flag("lora_rank", None, "Freeze the model and train adapters of this rank.", int, low=1),
        Flag("lora_alpha", None, "Adapters count alpha / rank times. Unset, twice the rank.", float,
             low=0),
        Flag("lora_targets", None,
             "Any of query, key, value, projection, expand and contract, or all. Unset, query and "
             "value.", list),
    ),
    "Attention": model_flags.ATTENTION,
    "Dropout and initialization": model_flags.DROPOUT,
    "Architecture": model_flags.ARCHITECTURE,
    "Devices": (
        Flag("num_cpu_devices", None, "Split the CPU into this many devices, and train on them.",
             int, low=1, high=1024),
        Flag("tensor_parallel_size", 1, "Devices that share a layer's heads and columns.", low=1),
        Flag("distribute_saved_activations", False,
             "Let each of those keep only its share of the saved inputs."),
        Flag("worker_timeout", 1800, "Seconds to wait for another worker of TF_CONFIG.", low=1),
    ),
    "TPU": (
        Flag("use_tpu", False, "Train with TPUStrategy."),
        Flag("tpu_name", None, "The TPU's name or address. Unset, this machine's own."),
        Flag("tpu_zone", None, "The TPU's zone."),
        Flag("gcp_project", None, "The TPU's project."),
        Flag("tpu_job_name", None, "The name of the TPU's job. Unset, worker."),
        Flag("master", None, "The TPU's address, in place of tpu_name."),
        Flag("num_tpu_cores", 8, "If given, it is checked against the TPU.", low=1),
        Flag("iterations_per_loop", "1000", "Accepted for upstream's scripts; it has no effect."),
    ),
}
# fmt: on


def groups_of(task: str | None) -> dict[str, tuple[Flag, ...]]:
    """Returns the flags that `task` takes, by group, with its defaults. None means all flags."""
    if task is None:
        return dict(GROUPS)
    if task not in TASKS:
        raise ValueError(f"There is no task {task!r}; choose one of {', '.join(TASKS)}.")
    own = TASKS[task]
    foreign = {other.group for other in TASKS.values()} - {own.group}
    return {
        title: tuple(
            dataclasses.replace(
                flag, kind=flag.value_type, default=own.defaults.get(flag.name, flag.default)
            )
            for flag in group
        )
        for title, group in GROUPS.items()
        if title not in foreign
    }


def names_in(*titles: str) -> list[str]:
    """Returns the names of the flags in these groups."""
    return [flag.name for title in titles for flag in GROUPS[title]]


def flags_of(task: str | None) -> list[Flag]:
    """Returns the flags of `groups_of(task)` in one list."""
    return [flag for group in groups_of(task).values() for flag in group]


def check_finite(params: Mapping[str, Any]) -> None:
    """Refuses NaN and infinity, which pass every comparison with a flag's limits."""
    for name, value in params.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{name} is {value}; give a finite number.")


def defaults(task: str | None = None) -> dict[str, Any]:
    """Returns the default of every flag that `task` takes, whatever `FLAGS` holds."""
    table = {flag.name: flag.default for flag in flags_of(task)}
    return {**table, "config_version": CONFIG_VERSION, GIVEN: []}


def completed(task: str | None, params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `params` over the defaults, with the names of those that were chosen under `GIVEN`.

    A pretrained model brings its own values for the others. Where `params` started from `defaults`
    or `as_dictionary`, a value that equals its default was not chosen unless its flag was set.
    """
    usual = defaults(task)
    changed = {name for name, value in params.items() if name in usual and value != usual[name]}
    given = {*params.get(GIVEN, params), *changed} - {GIVEN}
    return usual | dict(params) | {GIVEN: sorted(given)}
