"""Putting the layers of a stack into groups of given sizes, as a schedule."""

import dataclasses
from collections.abc import Sequence

from bigbird_ckpt.recompute.blocks.schedule import Group, LayerPlan, Node, Step


def lay_out(
    plans: Sequence[LayerPlan],
    sizes: Sequence[int],
    plain_inside: bool,
    offloads: bool,
    scatters: bool,
) -> tuple[Node, ...]:
    """Returns the nodes of a stack whose layers have these plans, in order.

    Args:
        sizes: The numbers of layers in the groups of each level, the outermost first.
        plain_inside: Whether the layers of the innermost groups run plainly instead.
        offloads: Whether the outermost regions offload. Inner ones save their inputs just before
            they need them.
        scatters: Whether those that save a layer's whole input spread it over the ranks instead.
    """

    def step(index: int, offload: bool) -> Step:
        granularity = plans[index].granularity
        offload &= granularity is not None and (offloads or granularity != "selective")
        return Step(index, dataclasses.replace(plans[index], offload=offload))

    def divide(layers: range, sizes: Sequence[int], offload: bool) -> list[Node]:
        if not sizes:
            return [step(index, offload) for index in layers]
        nodes: list[Node] = []
        for start in range(0, len(layers), sizes[0]):
            members = layers[start : start + sizes[0]]
            if plain_inside and len(sizes) == 1:
                nodes.append(Group(tuple(Step(index, LayerPlan()) for index in members), offload))
            elif members.stop == layers.stop:  # it would be replayed right after its first run
                nodes += divide(members, sizes[1:], offload)
            else:
                nodes.append(Group(tuple(divide(members, sizes[1:], False)), offload))
        return nodes

    return tuple(divide(range(len(plans)), sizes, offloads or scatters))
