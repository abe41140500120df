"""What encoder and decoder layers have in common: their weights, and how they are run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from bigbird_ckpt.functional import primitives
from bigbird_ckpt.functional.layer_math import FEED_FORWARD, LayerSpec, prefixed, transformer_layer
from bigbird_ckpt.functional.split_layer import split_layer
from bigbird_ckpt.layers.base import Dense, LayerNorm, ScopedLayer, short_name
from bigbird_ckpt.models.bigbird.attention import MultiHeadedAttentionLayer
from bigbird_ckpt.models.bigbird.length_buckets import LengthBuckets
from bigbird_ckpt.models.bigbird.norm_shift import Shifted
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.replay.context import may_recompute
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout
from bigbird_ckpt.recompute.replay.offload import offloading
from bigbird_ckpt.recompute.replay.region import run_region
from bigbird_ckpt.recompute.runtime.ranks import current_ranks
from bigbird_ckpt.recompute.tiling.buckets import cropped_like
from bigbird_ckpt.recompute.tiling.compiled import compiled_region
from bigbird_ckpt.recompute.tiling.tiles import Tensors, check_tile_size

_Sublayer = TypeVar("_Sublayer", Dense, LayerNorm)


def _tiled_layer(
    spec: LayerSpec, inputs: Tensors, weights: Tensors, constants: Tensors
) -> tf.Tensor:
    """Takes the frozen kernels back from among the constants."""
    kernels = {name: x for name, x in constants.items() if name.endswith("/kernel")}
    others = {name: x for name, x in constants.items() if name not in kernels}
    return transformer_layer(spec, inputs, weights | kernels, others)


class TransformerLayer(ScopedLayer):
    """Self-attention and a feed-forward, each with dropout, a residual and a LayerNorm.

    A call takes the keyword `recompute`, by which a stack says how this layer is to run.
    """

    prenorm: bool
    takes_layer_plan = True

    def __init__(
        self, arguments: tuple[tuple[str, Any], ...], name: str | None, **kwargs: Any
    ) -> None:
        """`arguments` are those of the subclass's constructor."""
        super().__init__(name=name, **kwargs)
        self._arguments, self.supports_masking = arguments, True
        given = dict(arguments)
        check_tile_size("tile_size", given["tile_size"])
        self.tile_size = given["tile_size"]
        self.skip_padding = given.get("skip_padding", False)
        self.activation = primitives.get_activation(given["intermediate_act_fn"])
        self.length_buckets = LengthBuckets(given.get("seq_length"))

    def _dense(self, path: str, inputs: int, units: int, bias: bool = True, axis: int = 0) -> Dense:
        deviation = dict(self._arguments)["initializer_range"]
        return Dense(
            inputs,
            units,
            deviation,
            bias,
            split_axis=axis,
            name=f"{path}/dense",
            dtype=self.dtype_policy,
        )

    def _norm(self, before: str, after: str) -> LayerNorm:
        given, path = dict(self._arguments), f"{before if self.prenorm else after}/LayerNorm"
        size, epsilon = given["hidden_size"], given["layer_norm_epsilon"]
        return LayerNorm(size, epsilon, name=path, dtype=self.dtype_policy)

    def _dropout(self, name: str) -> RecomputingDropout:
        rate = dict(self._arguments)["hidden_dropout_prob"]
        return RecomputingDropout(rate, name=name, dtype=self.dtype_policy)

    def _add_parts(
        self, attention: MultiHeadedAttentionLayer, twin: "TransformerLayer | None" = None
    ) -> None:
        """Makes the parts after self-attention, or takes those of the layer `twin`."""
        given = dict(self._arguments)
        width, inner = given["hidden_size"], given["intermediate_size"]

        def part(name: str, make: Callable[..., _Sublayer], *args: str | int) -> _Sublayer:
            return make(*args) if twin is None else getattr(twin, name)

        self.attn_layer = attention
        self.projection_layer = part(
            "projection_layer", self._dense, "attention/output", width, width, given["use_bias"]
        )
        self.first_layer_norm = part(
            "first_layer_norm", self._norm, "attention/self", "attention/output"
        )
        self.expand_layer = part("expand_layer", self._dense, "intermediate", width, inner, True, 1)
        self.contract_layer = part("contract_layer", self._dense, "output", inner, width)
        self.second_layer_norm = part("second_layer_norm", self._norm, "intermediate", "output")
        self.attention_dropout = self._dropout("attention_dropout")
        self.output_dropout = self._dropout("output_dropout")
        self.activation_dropout = None  # so that a model without it has no state for it
        if rate := given["activation_dropout_prob"]:
            self.activation_dropout = RecomputingDropout(
                rate, name="activation_dropout", dtype=self.dtype_policy
            )

    @property
    def spec(self) -> LayerSpec:
        """The settings that `layer_math` needs."""
        return LayerSpec(
            self.attn_layer.spec,
            self.prenorm,
            self.activation,
            self.first_layer_norm.epsilon,
            tuple((part, dropout.rate) for part, dropout in self._dropouts().items()),
            self.skip_padding,
            self.activation_dropout.rate if self.activation_dropout else 0.0,
        )

    def tensors(self) -> Tensors:
        """Returns the weights under the names that `layer_math` reads."""
        feed_forward = (
            self.expand_layer.tensors("expand")
            | self.contract_layer.tensors("contract")
            | self.second_layer_norm.tensors("norm")
        )
        return (
            self.attn_layer.tensors()
            | self.projection_layer.tensors("projection")
            | self.first_layer_norm.tensors("norm")
            | prefixed(FEED_FORWARD, feed_forward)
        )

    def _dropouts(self) -> dict[str, RecomputingDropout]:
        return {"": self.attention_dropout, FEED_FORWARD: self.output_dropout}

    def _seeds(self, training: bool | None) -> Tensors:
        seeds = {f"{part}seed": d.next_seed(training) for part, d in self._dropouts().items()}
        if self.activation_dropout and training:
            columns = dict(self._arguments)["intermediate_size"] // self.attn_layer.ranks.size
            seeds[f"{FEED_FORWARD}activation_seed"] = self.activation_dropout.next_seed(training)
            seeds[f"{FEED_FORWARD}first_column"] = tf.constant(current_ranks().rank * columns)
        return {name: seed for name, seed in seeds.items() if seed is not None}

    def _check_input(self, name: str, x: tf.Tensor) -> None:
        width = self.projection_layer.kernel.shape[1]
        if x.shape.rank != 3 or x.shape[2] != width:
            raise ValueError(f"{name} must have shape (batch, length, {width}), not {x.shape}.")

    def _run(
        self, inputs: Tensors, constants: Tensors, plan: LayerPlan | Shifted | None
    ) -> tf.Tensor:
        weights, is_shifted = self.tensors(), isinstance(plan, Shifted)
        if isinstance(plan, Shifted):
            (weights, constants), plan = plan.arguments(weights, constants), plan.plan
        if plan is None:
            plan = LayerPlan("tiled", self.tile_size) if self.tile_size else LayerPlan()
        if plan.granularity and not may_recompute():
            plan = LayerPlan()
        attention = self.attn_layer.spec_for(constants)
        spec = dataclasses.replace(self.spec, attention=attention, plan=plan, is_shifted=is_shifted)
        if padded := self.length_buckets.pad(spec, inputs, constants):
            return cropped_like(self._run_as(spec, padded[0], weights, padded[1]), inputs["x"], 1)
        return self._run_as(spec, inputs, weights, constants)

    def _run_as(
        self, spec: LayerSpec, inputs: Tensors, weights: Tensors, constants: Tensors
    ) -> tf.Tensor:
        plan = spec.plan
        if self.attn_layer.ranks.size > 1:
            return self._run_split(spec, (inputs, weights, constants))
        if plan.granularity != "tiled":
            return transformer_layer(spec, inputs, weights, constants)
        if not any(w.trainable for w in self.weights if short_name(w) == "kernel"):
            kernels = {name: w for name, w in weights.items() if name.endswith("/kernel")}
            weights = {name: w for name, w in weights.items() if name not in kernels}
            constants = constants | kernels  # which get no gradient
        with offloading([inputs["x"]] if plan.offload else []):
            return compiled_region(_tiled_layer, spec)(inputs, weights, constants)

    def _run_split(self, spec: LayerSpec, tensors: tuple[Tensors, ...]) -> tf.Tensor:
        if current_ranks().size != self.attn_layer.ranks.size:
            raise ValueError(f"{self.name} is split over ranks, and can run only on all of them.")
        run = functools.partial(split_layer, spec)
        if spec.plan.granularity != "tiled":
            return run(*tensors)
        # Without a region around them, the tiled parts would each keep their input.
        with offloading([tensors[0]["x"]] if spec.plan.offload else []):
            return run_region(run, tensors, {}, self.name)

    def compute_output_spec(
        self, layer_input: keras.KerasTensor, *_: object, **__: object
    ) -> keras.KerasTensor:
        return keras.KerasTensor(layer_input.shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        activation = primitives.activation_config(self.activation)
        changed = {"intermediate_act_fn": activation, "tile_size": self.tile_size}
        return super().get_config() | dict(self._arguments) | changed
