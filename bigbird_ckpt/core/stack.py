"""What the encoder and decoder stacks have in common: a policy, and one more LayerNorm."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.core import planning
from bigbird_ckpt.core.base import LayerNorm, ScopedLayer
from bigbird_ckpt.core.config import ModelConfig, saved_params
from bigbird_ckpt.recompute.calibration import Cost
from bigbird_ckpt.recompute.dropout import RecomputingDropout
from bigbird_ckpt.recompute.offload import offloading
from bigbird_ckpt.recompute.policy import RecomputePolicy
from bigbird_ckpt.recompute.ranks import current_ranks
from bigbird_ckpt.recompute.schedule import Node, schedule
from bigbird_ckpt.recompute.transform import run_region

_NORM_COPIES = 6  # of its input, that a recomputed LayerNorm holds at once


class Stack(ScopedLayer):
    """Layers that run under a recompute policy.

    Attributes:
        policy: It may be replaced at any time; a `tf.function` follows when it is traced again.
    """

    layer_norm: LayerNorm
    policy: RecomputePolicy

    def __init__(self, params: Mapping[str, Any], name: str, **kwargs: Any) -> None:
        config = ModelConfig.from_params(params)
        super().__init__(name=name, **kwargs)
        self.params = dict(params)
        self.config = config
        for key in ("num_attention_heads", "intermediate_size"):
            if getattr(config, key) % (ranks := current_ranks().size):
                raise ValueError(
                    f"{key} ({getattr(config, key)}) must be a multiple of tensor_parallel_size "
                    f"({ranks}), so that each rank gets an equal share."
                )
        self.input_dropout = None
        if config.drops_after_norm:
            self.input_dropout = RecomputingDropout(
                config.hidden_dropout_prob, name="input_dropout", dtype=self.dtype_policy
            )

    def _new_norm(self) -> LayerNorm:
        size, epsilon = self.config.hidden_size, self.config.layer_norm_epsilon
        return LayerNorm(size, epsilon, name="LayerNorm", dtype=self.dtype_policy)

    def _own_norm(self, x: tf.Tensor, policy: RecomputePolicy, training: bool) -> tf.Tensor:
        """Kept, its intermediates would be as large as several layers' saved inputs."""

        def normalized(x: tf.Tensor) -> tf.Tensor:
            x = self.layer_norm(x)
            return x if self.input_dropout is None else self.input_dropout(x, training=training)

        if not policy.is_on:
            return normalized(x)
        with offloading([x] if current_ranks().distributes else []):
            return run_region(normalized, [x], {}, "the stack's LayerNorm", training=training)

    @staticmethod
    def _nodes(policy: RecomputePolicy, count: int) -> tuple[Node, ...]:
        return schedule(policy, count, current_ranks().distributes)

    def _parts(
        self, layers: Sequence[Any], size: planning.Size, measured_at: planning.Size | None
    ) -> list[Any]:
        """Returns the parts of this stack's `Workload`."""
        layer = planning.layer_costs(layers[0], size, measured_at)
        wide = layer.input_bytes * max(4 // tf.as_dtype(self.compute_dtype).size, 1)
        parts = [
            Cost(layer.input_bytes / layer.sharers, _NORM_COPIES * wide),
            [layer] * len(layers),
        ]
        return parts[::-1] if self.config.norm_type == "prenorm" else parts

    @staticmethod
    def _real_tokens(name: str, mask: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        if not mask.shape.is_compatible_with(x.shape[:2]):
            raise ValueError(
                f"{name} has shape {mask.shape}, but the input {x.shape} needs {x.shape[:2]}."
            )
        return tf.cast(mask, tf.bool)

    def compute_output_spec(self, inputs: Any, *_: Any, **__: Any) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"params": saved_params(self.params)}
