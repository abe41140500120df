"""Carrying out a policy on a stack of layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.policies.schedule import Group, LayerPlan, Node, Step, indices
from bigbird_ckpt.recompute.replay.offload import offloading
from bigbird_ckpt.recompute.replay.region import run_region
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.gradients import attach_gradient, delayed_until

# call(index, plan, x, context) runs one layer. It gets plain, selective and tiled plans.
LayerCall = Callable[[int, LayerPlan, Any, Any], Any]


def run_stack(
    nodes: Sequence[Node],
    call: LayerCall,
    x: Any,
    context: Any,
    training: bool,
    relay: Callable[[Any], Any] = lambda context: context,
) -> Any:
    """Passes `x` through the nodes of a schedule.

    `context` holds the tensors that every layer reads; `relay` hands it from node to node.
    """
    for node in nodes:
        if isinstance(node, Step) and node.plan.granularity == "full":
            node = Group((Step(node.index, LayerPlan()),), node.plan.offload)
        context = relay(context)
        if isinstance(node, Step):
            x = call(node.index, node.plan, x, context)
            continue
        first, last = indices(node)[0], indices(node)[-1]
        name = f"layer {first}" if first == last else f"layers {first} to {last}"
        inside = functools.partial(run_stack, node.nodes, call, training=training, relay=relay)
        with offloading([x] if node.offload else []):
            x = run_region(inside, (x, context), {}, f"{name} of the stack", training=training)
    return x


def accumulating_gradient(tensor: tf.Tensor) -> tf.Tensor:
    """A `relay` for a tensor that all layers read: its gradients are added up as they come.

    Otherwise TensorFlow would hold every layer's share until the last one.
    """
    if not internals.is_watched([tensor]) or internals.in_forward_mode():
        return tensor
    return attach_gradient([tensor], [tensor], lambda grads: delayed_until(grads, grads))[0]


class LayerCache:
    """Values made for a layer, kept on it out of sight of Keras' attribute tracking."""

    def __init__(self) -> None:
        self._values: dict[Any, Any] = {}

    @classmethod
    def of(cls, layer: Any) -> "LayerCache":
        return vars(layer).setdefault("_bigbird_ckpt_memo", cls())

    def get(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._values:
            self._values[key] = make()
        return self._values[key]
