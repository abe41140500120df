"""The layers between a cross-encoder's encoder and its last dense layer."""

import json
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.config.model import ModelConfig
from bigbird_ckpt.functional.primitives import Activation, get_activation, widened
from bigbird_ckpt.layers.base import Dense, LayerNorm, ScopedLayer
from bigbird_ckpt.pretrained.huggingface.cross_encoders import module_path
from bigbird_ckpt.pretrained.huggingface.sentence_modules import ACTIVATIONS
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout
from bigbird_ckpt.recompute.runtime.internals import unconverted

_EPSILON, _USUAL_DROPOUT = 1e-5, 0.2  # of sentence-transformers' modules


class ModuleHead(ScopedLayer):
    """Pools the encoder's output, and runs the modules that the setting `head_modules` lists.

    Attributes:
        width: The size of the result, which the last module takes. That one is not run here.
        last_activation: The activation of that last module.
    """

    def __init__(self, head_modules: str, config: ModelConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        pooling, *modules, last = json.loads(head_modules)
        self._modes = tuple(pooling["pooling_mode"])
        self.width = len(self._modes) * config.hidden_size
        self.last_activation = _activation(last)
        self.steps = [self._layer(index, x, config) for index, x in enumerate(modules, 1)]

    def _layer(self, index: int, module: dict[str, Any], config: ModelConfig) -> keras.layers.Layer:
        kind, dtype = module["type"], self.dtype_policy
        name = f"{config.scope}/{module_path(index, kind)}"
        if kind == "Dense":
            sizes = self.width, module["out_features"], config.initializer_range
            self.width = module["out_features"]
            return Dense(
                *sizes, module.get("bias", True), _activation(module), name=name, dtype=dtype
            )
        if kind == "LayerNorm":
            return LayerNorm(self.width, _EPSILON, name=name, dtype=dtype)
        if kind == "Dropout":
            return RecomputingDropout(module.get("dropout", _USUAL_DROPOUT), dtype=dtype)
        return keras.layers.UnitNormalization(dtype=dtype)

    @unconverted
    def call(self, sequence: tf.Tensor, real: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        """`real` is false at padding. The `sequence` may go on to fill a block."""
        x, real = widened(sequence[:, : keras.ops.shape(real)[1]]), real[..., None]
        count = tf.maximum(tf.reduce_sum(tf.cast(real, x.dtype), 1), 1)
        total = tf.reduce_sum(tf.where(real, x, 0), 1)
        poolings = {
            "cls": lambda: x[:, 0],
            "max": lambda: tf.reduce_max(tf.where(real, x, x.dtype.min), 1),
            "mean": lambda: total / count,
            "mean_sqrt_len_tokens": lambda: total / tf.sqrt(count),
        }
        vector = tf.cast(tf.concat([poolings[mode]() for mode in self._modes], 1), sequence.dtype)
        for step in self.steps:
            vector = step(
                vector, **{"training": training} if isinstance(step, RecomputingDropout) else {}
            )
        return vector


def _activation(module: dict[str, Any]) -> Activation:
    return get_activation(ACTIVATIONS[module.get("activation_function") or "torch.nn.Tanh"])
