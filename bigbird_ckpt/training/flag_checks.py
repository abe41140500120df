"""Refuses flags that make no sense together, before any data is read."""

import logging
from pathlib import Path

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.flag_table import GIVEN
from bigbird_ckpt.config.model import apply_length_rules
from bigbird_ckpt.config.settings import Params, Settings
from bigbird_ckpt.layers.lora import LoraConfig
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


def check_request(params: Params) -> None:
    """Refuses a run that lacks a folder or has nothing to do."""
    flag_table.check_finite(params)
    reads_data = params["do_train"] or params["do_eval"]
    if not reads_data and not params["do_export"]:
        raise ValueError("There is nothing to do; give --do_train, --do_eval or --do_export.")
    for name in ("data_dir", "output_dir") if reads_data else ("output_dir",):
        if not params[name]:
            raise ValueError(f"--{name} is missing; give a folder.")
    if params["export_format"] != "saved_model" and not params["do_export"]:
        raise ValueError("--export_format has no effect without --do_export; give both.")
    check_ranks(params)


def check_ranks(params: Params) -> None:
    """Refuses what tensor-parallel ranks cannot do, or what needs them."""
    policy, is_split = RecomputePolicy.from_params(params), params["tensor_parallel_size"] > 1
    for flag in ("use_tpu", "jit_compile"):
        if is_split and params[flag]:
            raise ValueError(
                "Tensor-parallel ranks exchange results between compiled parts, so XLA cannot "
                f"compile their whole step; leave --{flag} out."
            )
    if not params["distribute_saved_activations"]:
        return
    if not is_split:
        cause = "among tensor-parallel ranks, and there is only one; give --tensor_parallel_size"
    elif not (policy.kinds & {"full", "tiled"} or policy.nested_groups or policy.memory_budget):
        cause = (
            "of whole layers, and no layer is recomputed whole; give --use_gradient_checkpointing"
        )
        cause += " in place of selective recomputation" * policy.is_on
    elif policy.offload:
        cause = "on the devices, which --offload_saved_activations empties; give one of the two"
    else:
        return
    raise ValueError(f"--distribute_saved_activations splits the saved inputs {cause}.")


def check_training(kind: type[Task], params: Params) -> None:
    """Refuses a model that cannot be built, or updates that cannot be made."""
    apply_length_rules(params)
    RecomputePolicy.from_params(params, kind(params).layer_counts())
    if (params["num_frozen_layers"] or 0) > params["num_hidden_layers"]:
        raise ValueError(
            f"--num_frozen_layers is {params['num_frozen_layers']}, but the encoder has "
            f"{params['num_hidden_layers']} layers."
        )
    may_split = optimizer_entry(params["optimizer"]).may_split
    if params["tensor_parallel_size"] > 1 and not may_split:
        raise ValueError(
            f"The blocks of {params['optimizer']}'s state would span tensor-parallel ranks; use "
            "AdamW, or data parallelism alone."
        )
    if params["num_train_epochs"] is not None and params["num_train_epochs"] <= 0:
        raise ValueError(f"--num_train_epochs is {params['num_train_epochs']}; use more than 0.")
    if {"warmup_ratio", "num_warmup_steps"} <= {n for n in params[GIVEN] if params.get(n)}:
        raise ValueError("--warmup_ratio and --num_warmup_steps both set the warm-up; give one.")
    if params["early_stopping_patience"] and not params["num_train_epochs"]:
        raise ValueError("--early_stopping_patience counts epochs; give --num_train_epochs too.")
    if params["export_format"] == "peft" and not params["lora_rank"]:
        raise ValueError("--export_format=peft writes LoRA's adapters; train with --lora_rank.")
    if LoraConfig.from_params(params) and not params["init_checkpoint"]:
        _log.warning("LoRA freezes the model's random weights; give an --init_checkpoint.")
    kind.check(params)


def warn_of_slow_training(settings: Settings) -> None:
    """Says so if the rate never reaches the one that was asked for."""
    own = settings.optimizer
    if own.num_warmup_steps > own.num_train_steps:
        _log.warning(
            "The warm-up of %d steps is longer than the run of %d, so the rate reaches only %.1f%% "
            "of its full value; lower --num_warmup_steps, or give --warmup_ratio=0.1.",
            own.num_warmup_steps,
            own.num_train_steps,
            100 * (own.num_train_steps - 1) / own.num_warmup_steps,
        )
    if not own.learning_rate:
        _log.warning("--learning_rate is 0, so no weight will change.")
