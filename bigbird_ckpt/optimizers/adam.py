"""Adam with decoupled weight decay."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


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
