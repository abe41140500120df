"""What the encoder and decoder stacks have in common: a policy, and one more LayerNorm."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from bigbird_ckpt.config.model import BigBirdConfig
from bigbird_ckpt.layers.base import LayerNorm, ScopedLayer, saved_params
from bigbird_ckpt.models.bigbird import norm_shift
from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.schedule import (
    LayerPlan,
    Node,
    indices,
    leading_tiled,
)
from bigbird_ckpt.recompute.blocks.stacks import run_stack
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.replay.context import may_recompute
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout
from bigbird_ckpt.recompute.replay.offload import offloading
from bigbird_ckpt.recompute.replay.region import run_region
from bigbird_ckpt.recompute.runtime.ranks import current_ranks

Context = TypeVar("Context")  # the tensors that every layer of a stack reads


class Stack(ScopedLayer):
    """Layers that run under a recompute policy.

    Attributes:
        policy: It may be replaced at any time; a `tf.function` follows when it is traced again.
    """

    layer_norm: LayerNorm
    policy: RecomputePolicy

    def __init__(self, params: Mapping[str, Any], name: str, **kwargs: Any) -> None:
        config = BigBirdConfig.from_params(params)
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

        def run(nodes: Sequence[Node], call: Callable[..., tf.Tensor], x: tf.Tensor) -> tf.Tensor:
            def call_layer(
                index: int, x: tf.Tensor, context: Context, recompute: LayerPlan | None = None
            ) -> tf.Tensor:
                return call(index, recompute or LayerPlan(), x, context)

            blocks = [Block.of(y, functools.partial(call_layer, i)) for i, y in enumerate(layers)]
            return run_stack(nodes, blocks, x, [context], {}, training, lambda a: [relay(a[0])])

        nodes = policy.schedule(len(layers), current_ranks().distributes)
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
            shifted_plan = norm_shift.Shifted(plan, norms[index], is_taken_in or index > 0)
            return call(index, shifted_plan, x, context)

        x = run(nodes[:count], shifted, x if is_taken_in else self._own_norm(x, policy, training))
        x = norm_shift.apply_last_norm(layers[indices(nodes[count - 1])[-1]], x, real)
        return run(nodes[count:], call, x)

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
