"""The optimizers by name, with the size of each one's state."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import keras

from bigbird_ckpt.config.run import OptimizerSettings
from bigbird_ckpt.optimizers import adam_8bit
from bigbird_ckpt.optimizers.adafactor import Adafactor
from bigbird_ckpt.optimizers.adam import NORMS_AND_BIASES, Adam, AdamW, AdamWeightDecay

LearningRate: TypeAlias = float | keras.optimizers.schedules.LearningRateSchedule

_MOMENTS = {
    "beta_1": "optimizer_beta1",
    "beta_2": "optimizer_beta2",
    "epsilon": "optimizer_epsilon",
}
_DECAYED = _MOMENTS | {"weight_decay_rate": "weight_decay_rate"}
# In a run, the two kinds of AdamW differ only in their state.
_ADAMW_IN_8_BITS = functools.partial(
    adam_8bit.AdamW8bit, exclude_from_decay=NORMS_AND_BIASES, epsilon_after_correction=True
)


@dataclasses.dataclass(frozen=True)
class OptimizerEntry:
    """One value of the `optimizer` flag.

    Attributes:
        make: Takes the learning rate and the keywords of `arguments`.
        arguments: The flag behind each keyword.
        state_bytes: Gives the size of the state for a float32 weight of some shape.
        may_split: Whether tensor-parallel ranks can each hold a slice of the state.
    """

    make: Callable[..., keras.optimizers.Optimizer]
    arguments: Mapping[str, str]
    state_bytes: Callable[[Sequence[int]], int] = lambda shape: 8 * math.prod(shape)
    may_split: bool = True


OPTIMIZERS = {
    "AdamWeightDecay": OptimizerEntry(AdamWeightDecay, _DECAYED),
    "AdamW": OptimizerEntry(AdamW, _DECAYED),
    "AdamW8bit": OptimizerEntry(_ADAMW_IN_8_BITS, _DECAYED, adam_8bit.state_bytes, False),
    "Adafactor": OptimizerEntry(Adafactor, {}, lambda shape: 4 * sum(shape)),
    "Adam": OptimizerEntry(Adam, _MOMENTS),
    "SGD": OptimizerEntry(keras.optimizers.SGD, {}, lambda shape: 0),
}


def optimizer_entry(name: str) -> OptimizerEntry:
    """Raises `ValueError`, with the known names, for another name."""
    if name not in OPTIMIZERS:
        raise ValueError(f"optimizer {name!r} is not supported; use {', '.join(OPTIMIZERS)}.")
    return OPTIMIZERS[name]


def make_optimizer(
    settings: OptimizerSettings, learning_rate: LearningRate
) -> keras.optimizers.Optimizer:
    """Returns the optimizer that the settings name, for a rate or a schedule."""
    entry = optimizer_entry(settings.optimizer)
    arguments = {key: getattr(settings, flag) for key, flag in entry.arguments.items()}
    return entry.make(learning_rate, **arguments)
