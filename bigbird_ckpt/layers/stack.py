"""What the encoder and decoder stacks have in common: a policy, and one more LayerNorm."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from bigbird_ckpt.config.model import ModelConfig, saved_params
from bigbird_ckpt.layers import costs, norm_shift
from bigbird_ckpt.layers.base import LayerNorm, ScopedLayer
from bigbird_ckpt.recompute.planning.calibration import Cost
from bigbird_ckpt.recompute.planning.cost_model import LayerCosts
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.policies.schedule import (
    LayerPlan,
    Node,
    indices,
    leading_tiled,
    schedule,
)
from bigbird_ckpt.recompute.policies.stacks import LayerCall, run_stack
from bigbird_ckpt.recompute.replay.context import may_recompute
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout
from bigbird_ckpt.recompute.replay.offload import offloading
from bigbird_ckpt.recompute.replay.region import run_region
from bigbird_ckpt.recompute.runtime.ranks import current_ranks

Context = TypeVar("Context")  # the tensors that every layer of a stack reads

_NORM_COPIES, _FUSED_NORM_COPIES = 6, 4  # of its input, that a recomputed LayerNorm holds at once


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
        """Applies the stack's norm, recomputed or else it would keep as much as several layers."""

        def normalized(x: tf.Tensor) -> tf.Tensor:
            x = self.layer_norm(x)
            return x if self.input_dropout is None else self.input_dropout(x, training=training)

        if not policy.is_on:
            return normalized(x)
        with offloading([x] if current_ranks().distributes else []):
            return run_region(normalized, [x], {}, "the stack's LayerNorm", training=training)

    def _can_shift(self, layers: Sequence[keras.layers.Layer]) -> bool:
        return all(norm_shift.can_shift(layer, self.layer_norm) for layer in layers)

    def _run(
        self,
        layers: Sequence[keras.layers.Layer],
        call: Callable[[int, LayerPlan | norm_shift.Shifted, tf.Tensor, Context], tf.Tensor],
        x: tf.Tensor,
        context: Context,
        policy: RecomputePolicy,
        training: bool,
        real: tf.Tensor | None = None,
        relay: Callable[[Context], Context] = lambda context: context,
    ) -> tf.Tensor:
        """Passes `x` through the layers and the stack's norm. Most arguments are `run_stack`'s."""

        def run(nodes: Sequence[Node], call: LayerCall, x: tf.Tensor) -> tf.Tensor:
            return run_stack(nodes, call, x, context, training, relay)

        nodes = schedule(policy, len(layers), current_ranks().distributes)
        if self.config.norm_type == "prenorm":
            x = self._own_norm(run(nodes, call, x), policy, training)
            if self.config.skip_padding and real is not None:
                x = tf.where(real[..., None], x, tf.zeros([], x.dtype))
            return x
        count = leading_tiled(nodes)
        if not (count and may_recompute() and self._can_shift(layers)):
            return run(nodes, call, self._own_norm(x, policy, training))
        norms = [self.layer_norm, *(layer.second_layer_norm for layer in layers)]
        is_taken_in = self.input_dropout is None  # a layer cannot begin with dropout

        def shifted(index: int, plan: LayerPlan, x: tf.Tensor, context: Context) -> tf.Tensor:
            own = norm_shift.Shifted(plan, norms[index], is_taken_in or index > 0)
            return call(index, own, x, context)

        x = run(nodes[:count], shifted, x if is_taken_in else self._own_norm(x, policy, training))
        x = norm_shift.apply_last_norm(layers[indices(nodes[count - 1])[-1]], x, real)
        return run(nodes[count:], call, x)

    def _parts(
        self, layers: Sequence[keras.layers.Layer], size: costs.Size, measured_at: costs.Size | None
    ) -> list[Cost | list[LayerCosts]]:
        """Returns the parts of this stack's `Workload`."""
        layer = costs.layer_costs(layers[0], size, measured_at)
        wide = layer.input_bytes * max(4 // tf.as_dtype(self.compute_dtype).size, 1)
        norm = Cost(layer.input_bytes / layer.sharers, _NORM_COPIES * wide)
        if self.config.norm_type == "prenorm":
            return [[layer] * len(layers), norm]
        closing = Cost(layer.input_bytes, _FUSED_NORM_COPIES * wide)
        around = (Cost() if self.input_dropout is None else norm, closing)
        layer = dataclasses.replace(
            layer, opening=norm, around_tiled=around if self._can_shift(layers) else None
        )
        return [[layer] * len(layers)]

    @staticmethod
    def _real_tokens(name: str, mask: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        if not mask.shape.is_compatible_with(x.shape[:2]):
            raise ValueError(
                f"{name} has shape {mask.shape}, but the input {x.shape} needs {x.shape[:2]}."
            )
        return tf.cast(mask, tf.bool)

    def compute_output_spec(
        self, inputs: keras.KerasTensor, *_: object, **__: object
    ) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"params": saved_params(self.params)}
