"""AdamW with its two moments in one byte each, in blocks as in Dettmers et al. (2022).

Each block of 128 values has a float32 scale for each moment, and the codes are not linear, so
small values keep their precision. Two further choices protect rarely used embeddings. The mean is
stored relative to the root of the mean square, so that no rounding can make an update large. And
rounding is dithered, or the slow changes of the mean square would always be rounded away.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from bigbird_ckpt.optimizers.adam import AdamW, adam_rule
from bigbird_ckpt.optimizers.in_place import update_in_place
from bigbird_ckpt.recompute.runtime.xla_tuning import materialized

BLOCK = 128
QUANTIZED_FROM = 4096  # values. Smaller weights, such as biases and norms, keep float32 state.

_BLOCKS_AT_A_TIME = 1024
_TINY = 1e-30
# Multiples of 2**32 over the golden ratio, and over the plastic number, spread evenly.
_STRIDES = 0x9E3779B9, 0xC13FA9A9


def state_bytes(shape: Sequence[int]) -> int:
    """Returns the size of the state for a float32 weight."""
    size = math.prod(shape)
    return 8 * size if size < QUANTIZED_FROM else -(-size // BLOCK) * (2 * BLOCK + 8)


@keras.saving.register_keras_serializable("bigbird_ckpt")
class AdamW8bit(AdamW):
    """Keras' AdamW with a state of 2.06 bytes for each weight, in place of 8.

    It suits any Keras model, and has the arguments, defaults and methods of
    `keras.optimizers.AdamW`. Its rounding depends only on the step and on each value's place, so a
    resumed run repeats an unbroken one exactly.

    Args:
        amsgrad: As in Keras. The greatest mean square is kept whole, in 4 more bytes.
        exclude_from_decay: A variable is not decayed if its path contains any of these strings.
        epsilon_after_correction: Add `epsilon` after the bias correction, as PyTorch does.
        **kwargs: Keras' other arguments, or `weight_decay_rate`, which is Google's name for
            `weight_decay`.

    Raises:
        ValueError: For an argument that `keras.optimizers.AdamW` refuses.

    Example:
        >>> model = keras.Sequential([keras.Input([64]), keras.layers.Dense(64)])
        >>> model.compile(AdamW8bit(1e-3, weight_decay=0.01), "mse")
    """

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *,
        exclude_from_decay: Sequence[str] = (),
        epsilon_after_correction: bool = False,
        **kwargs: Any,
    ) -> None:
        weight_decay = kwargs.pop("weight_decay_rate", weight_decay)
        if weight_decay is None:
            raise ValueError("weight_decay is None; give a number, or 0 for no decay.")
        super().__init__(
            learning_rate, weight_decay, beta_1, beta_2, epsilon, exclude_from_decay, **kwargs
        )
        self.amsgrad, self.epsilon_after_correction = amsgrad, epsilon_after_correction

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "amsgrad": self.amsgrad,
            "epsilon_after_correction": self.epsilon_after_correction,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        """A config that does not say where `epsilon` goes is from when it went last."""
        return super().from_config({"epsilon_after_correction": True, **config}, custom_objects)

    def _add_state(self, variables: Sequence[keras.Variable]) -> None:
        self._state = [self._new_state(variable) for variable in variables]

    def _new_state(self, variable: keras.Variable) -> list[keras.Variable]:
        size = math.prod(variable.shape)
        if size < QUANTIZED_FROM:
            names = ["momentum", "velocity", *["velocity_hat"] * self.amsgrad]
            return [self.add_variable_from_reference(variable, name) for name in names]
        stem = getattr(variable, "path", variable.name).replace("/", "_").replace(":", "_")
        blocks = -(-size // BLOCK)
        return [
            self.add_variable((blocks, width), dtype=dtype, name=f"{stem}_{name}")
            for name, width, dtype in (
                ("momentum_codes", BLOCK, "int8"),
                ("momentum_scales", 1, "float32"),
                ("velocity_codes", BLOCK, "uint8"),
                ("velocity_scales", 1, "float32"),
                *[("velocity_hat", BLOCK, variable.dtype)] * self.amsgrad,
            )
        ]

    def _update(
        self, index: int, variable: tf.Variable, gradient: tf.Tensor, numbers: dict[str, tf.Tensor]
    ) -> None:
        variables = [variable, *self._state[index]]
        if math.prod(variable.shape) < QUANTIZED_FROM:
            update_in_place(adam_rule, variables, gradient, numbers)
        else:
            step = {"step": tf.cast(self.iterations, tf.uint32)}
            update_in_place(_rule, variables, gradient, numbers | step)


def _rule(
    values: list[tf.Tensor], gradient: tf.Tensor, numbers: dict[str, tf.Tensor]
) -> list[tf.Tensor]:
    """Goes through a weight in parts, so that only a part's moments ever exist as floats."""
    weight, *state = values
    blocks, size = state[0].shape[0], math.prod(weight.shape)
    part = next(n for n in range(min(blocks, _BLOCKS_AT_A_TIME), 0, -1) if blocks % n == 0)
    count = blocks // part

    def in_blocks(x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.pad(tf.reshape(x, [-1]), [[0, -size % BLOCK]]), [count, part, BLOCK])

    gradient = in_blocks(gradient)

    def step(index: tf.Tensor, wholes: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        # Were the parts not stored, XLA would copy the whole state at each turn.
        gathered_gradient, *gathered = (
            materialized(tf.gather(x, index)) for x in (gradient, *wholes)
        )
        pairs = zip(wholes, _update_blocks(gathered, gathered_gradient, numbers), strict=True)
        return index + 1, [tf.tensor_scatter_nd_update(x, [[index]], y[None]) for x, y in pairs]

    start = [in_blocks(weight), *(tf.reshape(x, [count, part, -1]) for x in state)]
    _, (blocked, *state) = tf.while_loop(lambda index, _: index < count, step, (0, start))
    state = [tf.reshape(x, [blocks, -1]) for x in state]
    return [tf.reshape(tf.reshape(blocked, [-1])[:size], weight.shape), *state]


def _update_blocks(
    values: list[tf.Tensor], gradient: tf.Tensor, numbers: dict[str, tf.Tensor]
) -> list[tf.Tensor]:
    weight, mean_codes, mean_scales, root_codes, root_scales, *greatest = values
    root = _decoded_root(root_codes, root_scales)
    ratio = tf.cast(mean_codes, tf.float32) / 127
    moments = [ratio * tf.abs(ratio) * mean_scales * root, tf.square(root)]
    weight, mean, square, *greatest = adam_rule(
        [weight, *(tf.cast(x, weight.dtype) for x in moments), *greatest], gradient, numbers
    )
    mean, square = tf.cast(mean, tf.float32), tf.cast(square, tf.float32)

    root = tf.sqrt(square)
    root_scales = tf.reduce_max(root, 1, keepdims=True)
    level = 255 * tf.sqrt(tf.sqrt(root / tf.maximum(root_scales, _TINY)))
    root_codes = tf.cast(_dithered(level, numbers["step"], _STRIDES, 1, 255), tf.uint8)
    ratio = mean / tf.maximum(_decoded_root(root_codes, root_scales), _TINY)
    mean_scales = tf.reduce_max(tf.abs(ratio), 1, keepdims=True)
    level = 127 * tf.sign(ratio) * tf.sqrt(tf.abs(ratio) / tf.maximum(mean_scales, _TINY))
    mean_codes = tf.cast(_dithered(level, numbers["step"], _STRIDES[::-1], -127, 127), tf.int8)
    return [weight, mean_codes, mean_scales, root_codes, root_scales, *greatest]


def _decoded_root(codes: tf.Tensor, scales: tf.Tensor) -> tf.Tensor:
    return tf.square(tf.square(tf.cast(codes, tf.float32) / 255)) * scales


def _dithered(
    level: tf.Tensor, step: tf.Tensor, strides: Sequence[int], low: int, high: int
) -> tf.Tensor:
    """Rounds up or down so that, over the steps, the result is right on average."""
    bits = step * strides[0] + tf.cast(tf.range(BLOCK), tf.uint32) * strides[1]
    offset = tf.cast(tf.bitwise.right_shift(bits, 8), tf.float32) / 2**24
    return tf.clip_by_value(tf.floor(level + offset), low, high)
