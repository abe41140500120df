"""Adam, with and without decoupled weight decay. Each updates its weights in place."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.optimizers.in_place import update_in_place
from bigbird_ckpt.recompute.runtime.internals import SelfDecayingOptimizer, adam_moments, slot_index

NORMS_AND_BIASES = ("LayerNorm", "layer_norm", "bias")


def adam_rule(
    values: list[tf.Tensor], gradient: tf.Tensor, numbers: dict[str, tf.Tensor]
) -> list[tf.Tensor]:
    """Returns the new weight, mean and mean square. `correction` undoes the moments' bias.

    A fourth value is AMSGrad's greatest mean square so far, by which the update is then divided.
    """
    weight, mean, square, *greatest = values
    mean = numbers["beta_1"] * mean + numbers["rest_1"] * gradient
    square = numbers["beta_2"] * square + numbers["rest_2"] * tf.square(gradient)
    greatest = [tf.maximum(x, square) for x in greatest]
    root = tf.sqrt(greatest[0] if greatest else square)
    update = numbers["correction"] * mean / (root + numbers["epsilon"])
    return [
        weight - numbers["rate"] * (update + numbers["decay"] * weight),
        mean,
        square,
        *greatest,
    ]


def _numbers(
    optimizer: keras.optimizers.Optimizer, dtype: str, **more: float | tf.Tensor
) -> dict[str, tf.Tensor]:
    first, second = optimizer.beta_1, optimizer.beta_2
    betas = {"beta_1": first, "beta_2": second, "rest_1": 1 - first, "rest_2": 1 - second}
    tensors = {n: tf.convert_to_tensor(x, dtype_hint=dtype) for n, x in (betas | more).items()}
    return {name: tf.cast(x, dtype) for name, x in tensors.items()}


def _biases(optimizer: keras.optimizers.Optimizer) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the factors by which the mean, and the root of the mean square, are too small."""
    step = keras.ops.cast(optimizer.iterations + 1, "float32")
    return 1 - optimizer.beta_1**step, tf.sqrt(1 - optimizer.beta_2**step)


@keras.saving.register_keras_serializable("bigbird_ckpt")
class Adam(keras.optimizers.Adam):
    """Keras' Adam, with its results and its state, but without its temporaries."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        if self.amsgrad:
            super().update_step(gradient, variable, learning_rate)
            return
        first, second = _biases(self)
        more = {"correction": second / first, "epsilon": self.epsilon, "decay": 0.0}
        numbers = _numbers(self, variable.dtype, rate=learning_rate, **more)
        state = adam_moments(self, variable)
        update_in_place(adam_rule, [variable, *state], gradient, numbers)


@keras.saving.register_keras_serializable("bigbird_ckpt")
class AdamWeightDecay(SelfDecayingOptimizer):
    """BERT's Adam: decoupled weight decay and, unlike `keras.optimizers.AdamW`, no bias correction.

    A variable is not decayed if its path contains any string of `exclude_from_decay`, or if Keras'
    `exclude_from_weight_decay` names it. Keras' `weight_decay` takes the place of
    `weight_decay_rate` if it is given.
    """

    corrects_bias = False
    epsilon_after_correction = True

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        weight_decay_rate: float = 0.01,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        exclude_from_decay: Sequence[str] = NORMS_AND_BIASES,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("weight_decay") is None:
            kwargs["weight_decay"] = weight_decay_rate
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.exclude_from_decay = tuple(exclude_from_decay)

    @property
    def weight_decay_rate(self) -> float:
        """Google's name for `weight_decay`."""
        return self.weight_decay

    @weight_decay_rate.setter
    def weight_decay_rate(self, rate: float) -> None:
        self.weight_decay: float = rate

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._add_state(variables)
        # Decided here because `update_step` gets the backend's variables, which have no path.
        self._decayed = [
            self.is_decayed(v)
            and not any(part in getattr(v, "path", v.name) for part in self.exclude_from_decay)
            for v in variables
        ]

    def _add_state(self, variables: Sequence[keras.Variable]) -> None:
        self._means = [self.add_variable_from_reference(v, "momentum") for v in variables]
        self._squares = [self.add_variable_from_reference(v, "velocity") for v in variables]

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        index = slot_index(self, variable)
        first, second = _biases(self) if self.corrects_bias else (1.0, 1.0)
        epsilon = self.epsilon * (second if self.epsilon_after_correction else 1.0)
        more = {"correction": second / first, "epsilon": epsilon}
        more["decay"] = self.weight_decay if self._decayed[index] else 0.0
        numbers = _numbers(self, variable.dtype, rate=learning_rate, **more)
        self._update(index, variable, gradient, numbers)

    def _update(
        self, index: int, variable: tf.Variable, gradient: tf.Tensor, numbers: dict[str, tf.Tensor]
    ) -> None:
        state = self._means[index], self._squares[index]
        update_in_place(adam_rule, [variable, *state], gradient, numbers)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "beta_1": self.beta_1,
            "beta_2": self.beta_2,
            "epsilon": self.epsilon,
            "exclude_from_decay": list(self.exclude_from_decay),
        }


@keras.saving.register_keras_serializable("bigbird_ckpt")
class AdamW(AdamWeightDecay):
    """`AdamWeightDecay` with bias correction, which is PyTorch's AdamW (Loshchilov and Hutter).

    Without the correction, the first few hundred updates are up to six times as large as the rate.
    """

    corrects_bias = True
