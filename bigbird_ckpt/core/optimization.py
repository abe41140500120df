"""Google's module name for the optimizers and learning-rate schedules."""

import keras

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.run import OptimizerSettings
from bigbird_ckpt.optimizers.adafactor import Adafactor
from bigbird_ckpt.optimizers.adam import AdamW, AdamWeightDecay
from bigbird_ckpt.optimizers.adam_8bit import AdamW8bit
from bigbird_ckpt.optimizers.registry import LearningRate, make_optimizer
from bigbird_ckpt.optimizers.schedules import LinearWarmupLinearDecay, LinearWarmupRsqrtDecay

__all__ = [
    "Adafactor",
    "AdamW",
    "AdamW8bit",
    "AdamWeightDecay",
    "LinearWarmupLinearDecay",
    "LinearWarmupRsqrtDecay",
    "get_linear_warmup_linear_decay_lr",
    "get_linear_warmup_rsqrt_decay_lr",
    "get_optimizer",
]


def get_optimizer(params: Params, learning_rate: LearningRate) -> keras.optimizers.Optimizer:
    """Returns the optimizer that the flags describe.

    Args:
        params: The flags by name. `optimizer` names the optimizer, and `weight_decay_rate` and
            those that start with `optimizer_` adjust it. Missing ones get their defaults.
        learning_rate: A number or a schedule.

    Raises:
        ValueError: If there is no optimizer of that name.

    Example:
        >>> optimizer = get_optimizer({"optimizer": "AdamW"}, 3e-5)
    """
    return make_optimizer(OptimizerSettings.from_params(params), learning_rate)


def get_linear_warmup_linear_decay_lr(
    init_lr: float, num_train_steps: int, num_warmup_steps: int
) -> LinearWarmupLinearDecay:
    """Returns the linear schedule under Google's name. Pass it to `get_optimizer`."""
    return LinearWarmupLinearDecay(init_lr, num_train_steps, num_warmup_steps)


def get_linear_warmup_rsqrt_decay_lr(
    init_lr: float, hidden_size: int, num_warmup_steps: int
) -> LinearWarmupRsqrtDecay:
    """Returns the inverse square root schedule under Google's name."""
    return LinearWarmupRsqrtDecay(init_lr, hidden_size, num_warmup_steps)
