"""Running a stack of blocks under a schedule."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.running import run_block, saved_activations
from bigbird_ckpt.recompute.blocks.schedule import Node, Step, indices
from bigbird_ckpt.recompute.replay.offload import offloading
from bigbird_ckpt.recompute.replay.region import run_region
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.gradients import attach_gradient, delayed_until


@hooks.hookable
def run_stack(
    nodes: Sequence[Node],
    blocks: Sequence[Block] | Mapping[int, Block],
    x: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    training: bool,
    relay: Callable[[Any], Any] = lambda args: args,
) -> Any:
    """Runs `x = block(x, *args, **kwargs)` for the blocks that the nodes of a schedule number.

    `relay` hands `args` on from node to node.
    """
    for node in nodes:
        args = relay(args)
        if node is not nodes[0]:
            x = blocks[indices(node)[0]].handover(x)
        if isinstance(node, Step):
            x = run_block(blocks[node.index], node.plan, (x, *args), kwargs, training)
            continue
        first, last = blocks[indices(node)[0]], blocks[indices(node)[-1]]
        name = first.name if first is last else f"the group from {first.name} to {last.name}"
        inside = functools.partial(run_stack, node.nodes, blocks, training=training, relay=relay)
        with offloading(saved_activations(x) if node.offload else []):
            x = run_region(inside, (x, args, kwargs), {}, name, training=training, takes_turns=True)
    return x


def accumulating_gradient(tensor: tf.Tensor) -> tf.Tensor:
    """A `relay` for a tensor that all layers read: its gradients are added up as they come.

    Otherwise TensorFlow would hold every layer's share until the last one.
    """
    if not internals.is_watched([tensor]) or internals.in_forward_mode():
        return tensor
    return attach_gradient([tensor], [tensor], lambda grads: delayed_until(grads, grads))[0]
