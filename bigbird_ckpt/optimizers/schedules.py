"""Learning-rate schedules."""

from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.run import OptimizerSettings


@keras.saving.register_keras_serializable("bigbird_ckpt")
class LinearWarmupLinearDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Rises from 0 during the warm-up, then falls to 0 at `num_train_steps`.

    The fall is counted from step 0, so the rate drops a little where the warm-up ends.
    """

    def __init__(self, learning_rate: float, num_train_steps: int, num_warmup_steps: int) -> None:
        if num_train_steps < 1 or num_warmup_steps < 0:
            raise ValueError(
                f"num_train_steps is {num_train_steps} and num_warmup_steps {num_warmup_steps}; "
                "the first must be at least 1 and the second at least 0."
            )
        self.learning_rate = learning_rate
        self.num_train_steps = num_train_steps
        self.num_warmup_steps = num_warmup_steps

    def __call__(self, step: Any) -> tf.Tensor:
        step = keras.ops.cast(step, "float32")
        rising = step / max(self.num_warmup_steps, 1)
        falling = tf.maximum(1.0 - step / self.num_train_steps, 0.0)
        return self.learning_rate * tf.where(step < self.num_warmup_steps, rising, falling)

    def get_config(self) -> dict[str, Any]:
        return {
            "learning_rate": self.learning_rate,
            "num_train_steps": self.num_train_steps,
            "num_warmup_steps": self.num_warmup_steps,
        }


@keras.saving.register_keras_serializable("bigbird_ckpt")
class LinearWarmupRsqrtDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Rises from 0 during the warm-up, then is `learning_rate / sqrt(hidden_size * step)`."""

    def __init__(self, learning_rate: float, hidden_size: int, num_warmup_steps: int) -> None:
        if hidden_size < 1 or num_warmup_steps < 0:
            raise ValueError(
                f"hidden_size is {hidden_size} and num_warmup_steps {num_warmup_steps}; "
                "the first must be at least 1 and the second at least 0."
            )
        self.learning_rate = learning_rate
        self.hidden_size = hidden_size
        self.num_warmup_steps = num_warmup_steps

    def __call__(self, step: Any) -> tf.Tensor:
        step, warmup = keras.ops.cast(step, "float32"), self.num_warmup_steps
        rising = tf.minimum(step / warmup, 1.0) if warmup else 1.0
        falling = tf.math.rsqrt(self.hidden_size * tf.maximum(step, max(warmup, 1)))
        return self.learning_rate * rising * falling

    def get_config(self) -> dict[str, Any]:
        return {
            "learning_rate": self.learning_rate,
            "hidden_size": self.hidden_size,
            "num_warmup_steps": self.num_warmup_steps,
        }


@keras.saving.register_keras_serializable("bigbird_ckpt")
class LinearWarmupConstant(LinearWarmupLinearDecay):
    """Rises from 0 during the warm-up, and then stays."""

    def __call__(self, step: Any) -> tf.Tensor:
        warmup = self.num_warmup_steps
        rising = keras.ops.cast(step, "float32") / warmup if warmup else 1.0
        return self.learning_rate * tf.minimum(rising, 1.0)


def get_schedule(
    settings: OptimizerSettings, hidden_size: int
) -> keras.optimizers.schedules.LearningRateSchedule:
    """Returns the schedule that `lr_schedule` names."""
    rate, warmup = settings.learning_rate, settings.num_warmup_steps
    if settings.lr_schedule == "rsqrt":
        return LinearWarmupRsqrtDecay(rate, hidden_size, warmup)
    is_linear = settings.lr_schedule == "linear"
    schedule = LinearWarmupLinearDecay if is_linear else LinearWarmupConstant
    return schedule(rate, settings.num_train_steps, warmup)
