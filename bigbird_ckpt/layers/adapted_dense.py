"""Gives Keras' own `Dense` the LoRA adapter that `layers.base.Dense` can have.

Keras' `enable_lora` does not serve. Its gradients have the size of the kernel, and a `.keras` file
merges its adapter into the kernel, so that the adapter can no longer be exported.
"""

from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.layers.base import adapter_weights
from bigbird_ckpt.recompute.runtime.internals import accepting_weights


class AdaptedDense(keras.layers.Dense):
    """What `adapt` makes of a `keras.layers.Dense`.

    Attributes:
        lora_scale: The factor of its adapter, or None once that is merged into the kernel.
    """

    lora_a: keras.Variable
    lora_b: keras.Variable
    lora_scale: float | None

    @classmethod
    def adapt(cls, layer: keras.layers.Dense, rank: int, scale: float) -> None:
        """Adds an adapter to a built layer, in place. Its results stay as they are."""
        object.__setattr__(layer, "__class__", cls)
        parent = layer.kernel.path.rpartition("/")[0].rpartition("/")[0]
        scope = keras.name_scope(layer.name, caller=layer, override_parent=parent)
        with scope, accepting_weights(layer):
            layer.lora_a, layer.lora_b = adapter_weights(layer, rank)
        layer.lora_scale = scale

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        outputs = keras.ops.matmul(inputs, self.kernel)
        if self.lora_scale is not None:
            narrow = keras.ops.matmul(inputs, self.lora_a)
            outputs += keras.ops.matmul(narrow, self.lora_b * self.lora_scale)
        return self.activation(outputs + self.bias if self.use_bias else outputs)

    # Those of `Dense` know only the kernel and the bias.

    def save_own_variables(self, store: Any) -> None:
        keras.layers.Layer.save_own_variables(self, store)

    def load_own_variables(self, store: Any) -> None:
        keras.layers.Layer.load_own_variables(self, store)
