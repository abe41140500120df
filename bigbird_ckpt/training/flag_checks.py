"""Refuses flags that make no sense together, before any data is read."""

import logging
from pathlib import Path

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.functional.primitives import get_activation
from bigbird_ckpt.layers.lora import LoraConfig
from bigbird_ckpt.models.architecture import backbone_class
from bigbird_ckpt.optimizers.registry import optimizer_entry
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.training.task import Task

_log = logging.getLogger(__name__)


def check_folder(folder: Path) -> None:
    """Refuses a folder that holds a model in another format, whose files a run could replace."""
    for path in (*folder.glob("*.index"), *folder.glob("*.safetensors")):
        raise ValueError(
            f"{folder} holds another model ({path.name}); give it as --init_checkpoint, with "
            "another --output_dir."
        )


def check_request(settings: Settings) -> None:
    """Refuses a run that lacks a folder or has nothing to do."""
    flag_table.check_values(settings.params)
    run, data_dir = settings.run, settings.data.data_dir
    reads_data = run.do_train or run.do_eval
    if not reads_data and not run.do_export:
        raise ValueError("There is nothing to do; give --do_train, --do_eval or --do_export.")
    if reads_data and not data_dir:
        raise ValueError("--data_dir is missing; give a folder.")
    if not run.output_dir:
        raise ValueError("--output_dir is missing; give a folder.")
    if run.export_format != "saved_model" and not run.do_export:
        raise ValueError("--export_format has no effect without --do_export; give both.")
    check_ranks(settings)


def check_ranks(settings: Settings) -> None:
    """Refuses what tensor-parallel ranks cannot do, or what needs them."""
    devices, policy = settings.devices, settings.policy
    is_split, jit_compile = devices.tensor_parallel_size > 1, settings.memory.jit_compile
    for flag, is_on in (("use_tpu", devices.use_tpu), ("jit_compile", jit_compile)):
        if is_split and is_on:
            raise ValueError(
                "Tensor-parallel ranks exchange results between compiled parts, so XLA cannot "
                f"compile their whole step; leave --{flag} out."
            )
    if not devices.distribute_saved_activations:
        return
    if not is_split:
        cause = "among tensor-parallel ranks, and there is only one; give --tensor_parallel_size"
    elif not (
        policy.granularities & {"full", "tiled"} or policy.nested_groups or policy.memory_budget
    ):
        cause = (
            "of whole layers, and no layer is recomputed whole; give --use_gradient_checkpointing"
        )
        cause += " in place of selective recomputation" * policy.is_on
    elif policy.offload:
        cause = "on the devices, which --offload_saved_activations empties; give one of the two"
    else:
        return
    raise ValueError(f"--distribute_saved_activations splits the saved inputs {cause}.")


def check_training(task: Task) -> None:
    """Refuses a model that cannot be built, or updates that cannot be made."""
    settings = task.settings
    model, updates = settings.model.with_length_rules(), settings.optimizer
    get_activation(model.hidden_act), get_activation(model.pooler_act)
    backbone = backbone_class(settings.params, model.has_decoder)
    RecomputePolicy.from_params(settings.params, model.layer_counts)
    check_updates(settings)
    is_split = settings.devices.tensor_parallel_size > 1
    if is_split and not backbone.splits_over_ranks:
        raise ValueError(
            f"The architecture {model.architecture} cannot be split over tensor-parallel ranks; "
            "use data parallelism alone."
        )
    if not optimizer_entry(updates.optimizer).may_split and is_split:
        raise ValueError(
            f"The blocks of {updates.optimizer}'s state would span tensor-parallel ranks; use "
            "AdamW, or data parallelism alone."
        )
    if updates.num_train_epochs is not None and updates.num_train_epochs <= 0:
        raise ValueError(f"--num_train_epochs is {updates.num_train_epochs}; use more than 0.")
    if updates.early_stopping_patience and not updates.num_train_epochs:
        raise ValueError("--early_stopping_patience counts epochs; give --num_train_epochs too.")
    if settings.run.export_format == "peft" and not updates.lora_rank:
        raise ValueError("--export_format=peft writes LoRA's adapters; train with --lora_rank.")
    if LoraConfig.from_params(settings.params) and not settings.run.init_checkpoint:
        _log.warning("LoRA freezes the model's random weights; give an --init_checkpoint.")
    task.check()


def check_updates(settings: Settings) -> None:
    """Refuses settings of the updates that a run and `fit` both cannot follow."""
    model, updates = settings.model, settings.optimizer
    if (updates.num_frozen_layers or 0) > model.num_hidden_layers:
        raise ValueError(
            f"--num_frozen_layers is {updates.num_frozen_layers}, but the encoder has "
            f"{model.num_hidden_layers} layers."
        )
    has_both = updates.warmup_ratio and updates.num_warmup_steps
    if has_both and {"warmup_ratio", "num_warmup_steps"} <= settings.given:
        raise ValueError("--warmup_ratio and --num_warmup_steps both set the warm-up; give one.")


def warn_of_slow_training(settings: Settings) -> None:
    """Says so if the rate never reaches the one that was asked for."""
    updates = settings.optimizer
    if updates.num_warmup_steps > updates.num_train_steps:
        _log.warning(
            "The warm-up of %d steps is longer than the run of %d, so the rate reaches only %.1f%% "
            "of its full value; lower --num_warmup_steps, or give --warmup_ratio=0.1.",
            updates.num_warmup_steps,
            updates.num_train_steps,
            100 * (updates.num_train_steps - 1) / updates.num_warmup_steps,
        )
    if not updates.learning_rate:
        _log.warning("--learning_rate is 0, so no weight will change.")
