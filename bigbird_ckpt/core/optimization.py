"""Upstream's module name for the optimizers and learning-rate schedules."""

from bigbird_ckpt.optimizers.adafactor import Adafactor
from bigbird_ckpt.optimizers.adam import AdamW, AdamWeightDecay
from bigbird_ckpt.optimizers.adam_8bit import AdamW8bit
from bigbird_ckpt.optimizers.registry import get_optimizer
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


def get_linear_warmup_linear_decay_lr(
    init_lr: float, num_train_steps: int, num_warmup_steps: int
) -> LinearWarmupLinearDecay:
    """Returns the linear schedule under upstream's name. Pass it to `get_optimizer`."""
    return LinearWarmupLinearDecay(init_lr, num_train_steps, num_warmup_steps)


def get_linear_warmup_rsqrt_decay_lr(
    init_lr: float, hidden_size: int, num_warmup_steps: int
) -> LinearWarmupRsqrtDecay:
    """Returns the inverse square root schedule under upstream's name."""
    return LinearWarmupRsqrtDecay(init_lr, hidden_size, num_warmup_steps)
