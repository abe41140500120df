"""BigBird's optimizers and learning-rate schedules, as Keras 3 objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.core.adafactor import Adafactor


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
class AdamWeightDecay(keras.optimizers.Optimizer):
    """BERT's Adam: decoupled weight decay and, unlike `keras.optimizers.AdamW`, no bias correction.

    A variable is not decayed if its path contains any string of `exclude_from_decay`.
    """

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        weight_decay_rate: float = 0.01,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        exclude_from_decay: Sequence[str] = ("LayerNorm", "layer_norm", "bias"),
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.weight_decay_rate = weight_decay_rate
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.exclude_from_decay = tuple(exclude_from_decay)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._means = [self.add_variable_from_reference(v, "momentum") for v in variables]
        self._squares = [self.add_variable_from_reference(v, "velocity") for v in variables]
        # Decided here because `update_step` gets the backend's variables, which have no path.
        self._decayed = [
            not any(part in getattr(v, "path", v.name) for part in self.exclude_from_decay)
            for v in variables
        ]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        gradient = tf.cast(tf.convert_to_tensor(gradient), variable.dtype)
        mean = self.beta_1 * self._means[index] + (1 - self.beta_1) * gradient
        square = self.beta_2 * self._squares[index] + (1 - self.beta_2) * tf.square(gradient)
        update = mean / (tf.sqrt(square) + self.epsilon)
        if self._decayed[index]:
            update += self.weight_decay_rate * variable
        self.assign(self._means[index], mean)
        self.assign(self._squares[index], square)
        self.assign_sub(variable, keras.ops.cast(learning_rate, variable.dtype) * update)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "weight_decay_rate": self.weight_decay_rate,
            "beta_1": self.beta_1,
            "beta_2": self.beta_2,
            "epsilon": self.epsilon,
            "exclude_from_decay": list(self.exclude_from_decay),
        }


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


def get_optimizer(params: Mapping[str, Any], learning_rate: Any) -> keras.optimizers.Optimizer:
    """Returns the optimizer that `params["optimizer"]` names, for a rate or a schedule."""
    name = params["optimizer"]
    if name == "SGD":
        return keras.optimizers.SGD(learning_rate)
    if name == "Adafactor":
        return Adafactor(learning_rate)
    if name not in ("Adam", "AdamWeightDecay"):
        raise ValueError(
            f"optimizer {name!r} is not supported; use AdamWeightDecay, Adafactor, Adam or SGD."
        )
    moments = {
        "beta_1": params["optimizer_beta1"],
        "beta_2": params["optimizer_beta2"],
        "epsilon": params["optimizer_epsilon"],
    }
    if name == "Adam":
        return keras.optimizers.Adam(learning_rate, **moments)
    return AdamWeightDecay(learning_rate, params["weight_decay_rate"], **moments)
