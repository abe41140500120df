"""What BigBird's layers and models cost, for the planner."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.layers.norm_shift import Shifted, can_shift
from bigbird_ckpt.layers.transformer import TransformerLayer
from bigbird_ckpt.optimizers.registry import optimizer_entry
from bigbird_ckpt.recompute.planning import calibration, planner
from bigbird_ckpt.recompute.planning.calibration import Cost
from bigbird_ckpt.recompute.planning.cost_model import LayerCosts, Workload
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.policies.schedule import LayerPlan
from bigbird_ckpt.recompute.policies.stacks import LayerCache
from bigbird_ckpt.recompute.replay.context import is_training
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.ranks import simulated_rank
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator

# A layer is measured on at most this many tokens and attention scores, and on fewer if a plain
# one would not fit. The rest is scaled.
_LEAST_TOKENS = 256
_PROBE_TOKENS, _PROBE_SCORES = 8192, 2**26
# On a CPU, a layer with more work than this is measured on fewer tokens still, to save time.
_QUICK_TOKENS, _QUICK_WORK = 2048, 2**33
_TILED_COPIES = 7  # of its input that a tiled layer holds: keys, values, and the gradients
_CPU_SCRATCH = 4 * 2**20  # XLA's own buffers and gaps in the heap, which measure 2 to 9 MiB


@dataclasses.dataclass(frozen=True)
class Size:
    """The input of a step. `target_length` is the decoder's, if there is one."""

    batch: int
    length: int
    target_length: int = 0


def weight_bytes(weights: Sequence[keras.Variable]) -> int:
    """Returns the size of the variables."""
    return sum(math.prod(w.shape) * tf.as_dtype(w.dtype).size for w in weights)


def activation_bytes(layer: TransformerLayer, batch: int, length: int) -> int:
    """Returns the size of a layer's input."""
    return (
        batch
        * length
        * layer.projection_layer.kernel.shape[1]
        * tf.as_dtype(layer.compute_dtype).size
    )


class _Shape:
    """How one layer's work grows with the size of the input."""

    def __init__(self, layer: TransformerLayer, size: Size) -> None:
        spec, (width, inner) = layer.spec, layer.expand_layer.kernel.shape
        self.queries = size.target_length if spec.cross else size.length
        self.tokens = size.batch * self.queries
        source_tokens = size.batch * size.length if spec.cross else 0
        keys = self.queries + (size.length if spec.cross else 0)
        gathered = 0
        if spec.attention.attention_type == "block_sparse":
            blocks = layer.attn_layer.get_config()["num_rand_blocks"] + 5
            keys, gathered = (blocks + 2) * spec.attention.block_size, 2 * blocks * width
        self.keys = keys
        self.scores = self.tokens * keys * spec.attention.heads
        self.work = (self.tokens * (2 * width + inner + keys) + source_tokens * width) * width
        self.outside_attention = self.tokens * (10 * width + 2 * inner) + source_tokens * 4 * width
        self.in_attention = (
            self.scores * (4 if spec.attention.dropout_rate else 2) + self.tokens * gathered
        )
        self.tiled_bytes = _TILED_COPIES * activation_bytes(layer, 1, self.tokens + source_tokens)
        self.tile_row_bytes = 4 * 4 * keys * spec.attention.heads

    def activations(self, plan: LayerPlan) -> int:
        return self.outside_attention + ("core_attn" not in plan.modules) * self.in_attention


def _probe_size(layer: TransformerLayer, size: Size) -> Size:
    def is_small(size: Size) -> bool:
        tokens, shape = size.batch * max(size.length, size.target_length), _Shape(layer, size)
        has_room = tokens <= _LEAST_TOKENS or 4 * shape.activations(LayerPlan()) <= free / 3
        is_quick = has_accelerator() or tokens <= _QUICK_TOKENS or shape.work <= _QUICK_WORK
        return has_room and is_quick and tokens <= _PROBE_TOKENS and shape.scores <= _PROBE_SCORES

    free = planner.free_memory()
    while not is_small(size):
        if size.batch > 1:
            size = dataclasses.replace(size, batch=size.batch // 2)
        else:
            limit = 2 ** ((max(size.length, size.target_length) - 1).bit_length() - 1)
            size = Size(1, min(size.length, limit), min(size.target_length, limit))
    return size


def _measure(layer: TransformerLayer, size: Size, plan: LayerPlan) -> Cost:
    is_shifted = plan.granularity == "tiled" and can_shift(layer, layer.second_layer_norm)

    def sample(length: int) -> tf.Tensor:
        shape = [size.batch, length, layer.projection_layer.kernel.shape[1]]
        return tf.cast(tf.random.stateless_normal(shape, [0, 0]), layer.compute_dtype)

    def call(plan: LayerPlan, x: tf.Tensor, context: Any) -> tf.Tensor:
        own = Shifted(plan, layer.second_layer_norm) if is_shifted else plan
        return layer(x, *context, training=True, recompute=own)

    def run() -> Cost:
        x, real = sample(size.length), tf.ones([size.batch, 1, 1, size.length], tf.bool)
        weights = layer.trainable_weights
        if not layer.spec.cross:
            masks = [None, None, tf.transpose(real, [0, 1, 3, 2]), real]
            return calibration.measure(call, weights, plan, x, masks, masks[2:])
        causal = tf.linalg.band_part(tf.ones([1, 1, *[size.target_length] * 2]), -1, 0) > 0
        context = [x, causal, real]
        return calibration.measure(
            call, weights, plan, sample(size.target_length), context, context
        )

    def alone() -> Cost:
        with simulated_rank(layer.attn_layer.ranks.size):
            return run()

    def stored() -> Cost:
        activation: Any = getattr(layer.activation, "__qualname__", type(layer.activation).__name__)
        spec = dataclasses.replace(
            layer.spec, activation=activation, plan=plan, is_shifted=is_shifted
        )
        shapes = [tuple(w.shape) for w in layer.trainable_weights]
        key = repr([spec, size, shapes, layer.dtype_policy.name, _Shape(layer, size).keys])
        return calibration.cached_cost(key, lambda: calibration.run_isolated(alone))

    return LayerCache.of(layer).get((size, plan), stored)


def layer_costs(layer: TransformerLayer, size: Size, measured_at: Size | None = None) -> LayerCosts:
    """Measures a layer at `measured_at`, by default `size`, or at as much of it as is safe."""
    probe = measured_at or size
    probe = _probe_size(layer, probe if layer.spec.cross else Size(probe.batch, probe.length))
    small, real = _Shape(layer, probe), _Shape(layer, size)
    input_bytes, ranks = activation_bytes(layer, size.batch, real.queries), layer.attn_layer.ranks

    @functools.cache
    def under(plan: LayerPlan) -> Cost:
        cost = _measure(layer, probe, plan)
        growth = real.activations(plan) / small.activations(plan)
        kept, peak = cost.kept * growth, (cost.peak - cost.gradients) * growth + cost.gradients
        if plan.granularity in ("full", "tiled"):
            kept = max(cost.kept - activation_bytes(layer, 1, small.tokens), 0) + input_bytes
        if plan.tile_size and ranks.size == 1:  # between a split layer's parts nothing is tiled
            peak = cost.peak + real.tiled_bytes - small.tiled_bytes
            peak += plan.tile_size * (real.tile_row_bytes - small.tile_row_bytes)
        return Cost(kept, peak, cost.gradients, cost.seconds * real.work / small.work)

    return LayerCosts(input_bytes, under, ranks.size if ranks.distributes else 1)


def workload(parts: Sequence[Cost | Sequence[LayerCosts]]) -> Workload:
    """Returns the workload of BigBird's parts, on the device in use."""
    return Workload(parts, scratch=0 if has_accelerator() else _CPU_SCRATCH)


def reserved_bytes(params: Mapping[str, Any], weights: Sequence[keras.Variable]) -> int:
    """Returns what gradients and optimizer state will take besides a step's own memory."""
    state_bytes = optimizer_entry(params.get("optimizer", "Adam")).state_bytes
    copies = 2 if params.get("gradient_accumulation_steps", 1) > 1 else 1  # the sum so far
    return copies * weight_bytes(weights) + sum(state_bytes(w.shape) for w in weights)


def definite_policy(
    owner: Any, shapes: Sequence[tf.TensorShape], training: bool | None
) -> RecomputePolicy:
    """Returns the policy of a model or stack for inputs of these shapes; a budget is planned once.

    `owner` has `policy`, `params`, `config` and `workload(size)`. The shapes are those of the
    encoder's input and, if there is one, the decoder's.
    """
    policy = owner.policy
    if not policy.memory_budget:
        return policy
    if not (is_training({"training": training}) or internals.is_recording()):
        return RecomputePolicy("tiled")
    planner.warn_if_compiled()
    batch = shapes[0][0] or owner.params.get("train_batch_size")
    if not batch:
        raise ValueError(
            "recompute_memory_budget needs the batch size, which this step leaves open. Give the "
            "largest one as params['train_batch_size']."
        )
    limits = (owner.config.max_encoder_length, owner.config.max_decoder_length)
    size = Size(batch, *(shape[1] or limit for shape, limit in zip(shapes, limits, strict=False)))
    make: Callable[[Size], Workload] = owner.workload
    reserved = reserved_bytes(owner.params, owner.trainable_weights)
    return LayerCache.of(owner).get(
        (policy, size), lambda: planner.resolve(policy, make(size), reserved)
    )
