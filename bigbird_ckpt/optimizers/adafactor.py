"""Adafactor (Shazeer and Stern, 2018), as tensor2tensor runs it by default."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.runtime.internals import slot_index
from bigbird_ckpt.recompute.runtime.shards import sharding_of


@keras.saving.register_keras_serializable("bigbird_ckpt")
class Adafactor(keras.optimizers.Optimizer):
    """An optimizer that keeps one number for each row and each column of a matrix.

    An update is the gradient over the root of its mean square so far, clipped to a root mean square
    of `clip_threshold`, times the rate, times the variable's own root mean square or `min_scale` if
    that is more. There is no momentum.

    `keras.optimizers.Adafactor` differs in two ways: it caps the rate at `1 / sqrt(step)`, and it
    also stores each matrix's whole estimate, which takes as much memory as the weights.

    Args:
        learning_rate: A number or a schedule.
        decay_exponent: Update number t gives the past the weight `1 - t ** -decay_exponent`.
        epsilon: Added to each squared gradient.
    """

    def __init__(
        self,
        learning_rate: Any = 1e-2,
        decay_exponent: float = 0.8,
        clip_threshold: float = 1.0,
        epsilon: float = 1e-30,
        min_scale: float = 1e-3,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.decay_exponent = decay_exponent
        self.clip_threshold = clip_threshold
        self.epsilon = epsilon
        self.min_scale = min_scale

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._squares = [self._add_slots(variable) for variable in variables]
        self._shardings = {index: sharding_of(v) for index, v in enumerate(variables)}

    def _add_slots(self, variable: keras.Variable) -> list[keras.Variable]:
        shape = tuple(variable.shape)
        if len(shape) < 2:
            return [self.add_variable_from_reference(variable, "velocity")]
        stem = getattr(variable, "path", variable.name).replace("/", "_").replace(":", "_")
        return [
            self.add_variable(shape[:-1], dtype=variable.dtype, name=f"{stem}_rows"),
            self.add_variable(
                shape[:-2] + shape[-1:], dtype=variable.dtype, name=f"{stem}_columns"
            ),
        ]

    def update_step(
        self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor
    ) -> None:
        index = slot_index(self, variable)
        slots, sharding = self._squares[index], self._shardings[index]
        gradient = tf.cast(tf.convert_to_tensor(gradient), variable.dtype)
        fresh = (keras.ops.cast(self.iterations, variable.dtype) + 1) ** -self.decay_exponent

        def average(slot: keras.Variable, square: tf.Tensor) -> tf.Tensor:
            value = (1 - fresh) * slot + fresh * (square + self.epsilon)
            self.assign(slot, value)
            return value

        def whole(mean: tf.Tensor, axis: int | None = None) -> tf.Tensor:
            """Turns a rank's mean along `axis`, or along all axes, into the whole variable's."""
            if sharding is None or axis not in (None, sharding.axis):
                return mean
            return sharding.ranks.all_reduce(mean) / sharding.ranks.size

        square = tf.square(gradient)
        if len(slots) == 1:
            update = gradient * tf.math.rsqrt(average(slots[0], square))
        else:
            rows = average(slots[0], whole(tf.reduce_mean(square, -1), 1))
            columns = average(slots[1], whole(tf.reduce_mean(square, -2), 0))
            # Two roots, because the ratio itself can underflow for a row that has no gradient.
            by_row = tf.math.rsqrt(rows) * tf.sqrt(
                whole(tf.reduce_mean(rows, -1, keepdims=True), 0)
            )
            update = gradient * by_row[..., None] * tf.math.rsqrt(columns)[..., None, :]
        scale = tf.maximum(tf.sqrt(whole(_mean_square(variable))), self.min_scale)
        scale /= tf.maximum(tf.sqrt(whole(_mean_square(update))) / self.clip_threshold, 1)
        self.assign_sub(variable, update * (keras.ops.cast(learning_rate, variable.dtype) * scale))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "decay_exponent": self.decay_exponent,
            "clip_threshold": self.clip_threshold,
            "epsilon": self.epsilon,
            "min_scale": self.min_scale,
        }


def _mean_square(x: tf.Tensor) -> tf.Tensor:
    """`l2_loss`, half the sum of squares, needs no temporary of the size of `x`."""
    x = tf.convert_to_tensor(x)
    return tf.nn.l2_loss(x) * (2 / max(x.shape.num_elements(), 1))
