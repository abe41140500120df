"""Policies for a user's own list of Keras layers."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import Layer

from bigbird_ckpt.recompute.layers.layer_classes import (
    FORMAT_VERSION,
    check_version,
    recomputed_class,
    set_class,
)
from bigbird_ckpt.recompute.layers.tiled_layer import Tiled
from bigbird_ckpt.recompute.planning import calibration, planner
from bigbird_ckpt.recompute.planning.cost_model import LayerCosts, Workload
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.policies.schedule import LayerPlan, schedule
from bigbird_ckpt.recompute.policies.stacks import LayerCache, run_stack
from bigbird_ckpt.recompute.replay.context import is_training
from bigbird_ckpt.recompute.replay.offload import offloading
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.gradients import RecomputeError
from bigbird_ckpt.recompute.runtime.memory import tensor_bytes

# Searched for in the names of sublayers and of their classes.
_MODULE_NAMES = {
    "core_attn": "attention|attn",
    "mlp": "mlp|ffn|feed_?forward",
    "layernorm": "layer_?norm|rms_?norm",
}
_OWN_MASK = "mask_for_layers"
_USE_FULL = "Use RecomputePolicy('full'), which takes any layer."


@RecomputePolicy.carried_out_by
def apply_policy(
    policy: RecomputePolicy,
    layers: list[Layer],
    x: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Does the work of `RecomputePolicy.apply`."""
    if not layers or not all(isinstance(layer, Layer) for layer in layers):
        raise TypeError(f"A policy applies to a list of one or more Keras layers, not {layers!r}.")
    (own,) = policy.for_stacks([len(layers)])
    if any(isinstance(value, keras.KerasTensor) for value in tf.nest.flatten(x)):
        named = {_OWN_MASK if name == "mask" else name: value for name, value in kwargs.items()}
        return RecomputedLayers(layers, policy)(x, *args, **named)
    training = is_training(kwargs)
    if own.memory_budget:
        may_follow = training or internals.is_recording()
        own = _planned(own, layers, x, (args, kwargs)) if may_follow else RecomputePolicy()

    def call(index: int, plan: LayerPlan, x: Any, context: Any) -> Any:
        return _call(layers[index], plan, x, context)

    return run_stack(schedule(own, len(layers)), call, x, (args, kwargs), training)


def _call(layer: Layer, plan: LayerPlan, x: Any, context: Any) -> Any:
    args, kwargs = context
    if getattr(layer, "takes_layer_plan", False):
        return layer(x, *args, **kwargs, recompute=plan)
    if plan.granularity == "tiled":
        if args or kwargs.keys() - {"training"}:
            raise RecomputeError(
                f"Cannot tile layer {layer.name!r}: it is given more than one input. {_USE_FULL}"
            )
        tiled = LayerCache.of(layer).get(plan.tile_size, lambda: Tiled(layer, plan.tile_size))
        try:
            with offloading([x] if plan.offload else []):
                return tiled(x, **kwargs)
        except RecomputeError as error:
            cause = re.search(r"Cannot tile .*?\.(?= Use)", str(error))
            raise RecomputeError(f"{cause[0] if cause else error} {_USE_FULL}") from None
    if plan.offload:
        raise ValueError(
            f"Selective recomputation of layer {layer.name!r} cannot offload. {_USE_FULL}"
        )
    with _recomputing(layer, plan.modules):
        return layer(x, *args, **kwargs)


@contextlib.contextmanager
def _recomputing(layer: Layer, modules: Sequence[str]) -> Iterator[None]:
    """Makes regions of the layer's modules during the block."""
    if modules and not layer.built:  # it may make its sublayers as it builds
        yield
        return
    chosen: dict[int, Layer] = {}
    for module in modules:
        pattern = _MODULE_NAMES[module]
        found = [
            inner
            for inner in internals.sublayers(layer)
            if re.search(pattern, f"{inner.name} {type(inner).__name__}", re.IGNORECASE)
        ]
        if not found:
            raise ValueError(
                f"Layer {layer.name!r} has no {module} to recompute: no sublayer's name or class "
                f"matches {pattern!r}. Name that sublayer so, or use enable_recomputation."
            )
        chosen |= {id(inner): inner for inner in found}
    with contextlib.ExitStack() as stack:
        for inner in chosen.values():
            stack.callback(set_class, inner, type(inner))
            set_class(inner, recomputed_class(type(inner)))
        yield


def _planned(policy: RecomputePolicy, layers: list[Layer], x: Any, context: Any) -> RecomputePolicy:
    tensors = [t for t in tf.nest.flatten([x, context]) if keras.ops.is_tensor(t)]
    if not isinstance(x, tf.Tensor) or not all(t.shape.is_fully_defined() for t in tensors):
        raise ValueError(
            "A memory budget needs one input tensor and known shapes, not "
            f"{[t.shape for t in tensors]}. Give batches of one size, as drop_remainder=True does."
        )
    planner.warn_if_compiled()

    def like(make: Any, structure: Any) -> Any:
        return tf.nest.map_structure(
            lambda t: make(t.shape, t.dtype.name) if isinstance(t, tf.Tensor) else t, structure
        )

    def plan() -> RecomputePolicy:
        shapes, (args, kwargs) = [like(keras.KerasTensor, x)], like(keras.KerasTensor, context)
        with tf.init_scope():  # builds the layers
            for layer in layers:
                inputs = [keras.KerasTensor(shapes[-1].shape, shapes[-1].dtype), *args]
                shapes.append(internals.unrecorded_symbolic_call(layer, inputs, kwargs))
        return calibration.run_isolated(lambda: choose(shapes))

    def choose(shapes: list[Any]) -> RecomputePolicy:
        args, kwargs = like(tf.ones, context)
        measured: dict[Any, LayerCosts] = {}
        stack = []
        for layer, shape in zip(layers, shapes, strict=False):
            sample = tf.cast(tf.random.stateless_uniform(shape.shape, [0, 0]), shape.dtype)
            under = functools.partial(
                calibration.measure,
                functools.partial(_call, layer),
                layer.trainable_weights,
                x=sample,
                context=(args, kwargs | {"training": True}),
            )
            kinds = [type(inner) for inner in (layer, *internals.sublayers(layer))]
            key = (*kinds, shape.shape, *(tuple(w.shape) for w in layer.trainable_weights))
            stack.append(
                measured.setdefault(key, LayerCosts(tensor_bytes(sample), functools.cache(under)))
            )
        weights = sum(
            tensor_bytes(tf.convert_to_tensor(w.value))
            for layer in layers
            for w in layer.trainable_weights
        )
        return planner.resolve(policy, Workload([stack], ["full"]), 3 * weights)

    key = (policy, *map(id, layers), *((tuple(t.shape), t.dtype) for t in tensors))
    return LayerCache.of(layers[0]).get(key, plan)


@keras.saving.register_keras_serializable("bigbird_ckpt")
class RecomputedLayers(Layer):
    """Layers that run in a row under a policy: what `RecomputePolicy.apply` adds to a model."""

    def __init__(self, layers: Sequence[Layer], policy: RecomputePolicy, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.layers = list(layers)
        self.policy = policy
        self.supports_masking = True
        self.built = True

    def _open_name_scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @internals.unconverted
    def call(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return self.policy.apply(self.layers, x, *args, **_given(kwargs))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # the last layer has set it

    def compute_output_spec(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        for layer in self.layers:
            x = internals.unrecorded_symbolic_call(layer, [x, *args], _given(kwargs))
        return x

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "layers": [keras.saving.serialize_keras_object(layer) for layer in self.layers],
            "policy": self.policy.to_params(),
            "version": FORMAT_VERSION,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "RecomputedLayers":
        check_version(config.get("version"))
        layers = [keras.saving.deserialize_keras_object(layer) for layer in config["layers"]]
        return cls(layers, RecomputePolicy.from_params(config["policy"]), name=config["name"])


def _given(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Restores the user's `mask`. One that Keras adds is dropped: the input carries it too."""
    return {"mask" if n == _OWN_MASK else n: value for n, value in kwargs.items() if n != "mask"}
