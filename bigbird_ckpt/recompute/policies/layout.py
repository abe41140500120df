"""Laying a policy's options out over a stack, as a schedule."""

from collections.abc import Sequence

from bigbird_ckpt.recompute.blocks.schedule import Group, LayerPlan, Node, Step
from bigbird_ckpt.recompute.policies.policy_options import Options


def lay_out(options: Options, count: int, scatters: bool) -> tuple[Node, ...]:
    """Returns the nodes of a stack of `count` layers, in order.

    Only outermost regions offload: inner ones save their inputs just before they need them. With
    `scatters`, those that save a layer's whole input spread it over the ranks instead.
    """
    granularity, method = options.get("granularity"), options.get("method")
    offloads = options.get("offload", False)
    uniform = options["num_layers"] if method == "uniform" else 1
    # Megatron's groups of full layers hold plain ones. Tiled layers stay tiled inside theirs.
    plain_inside = uniform > 1 and granularity == "full"
    sizes = [*options.get("nested_groups", ()), *([uniform] if uniform > 1 else [])]

    def step(index: int, offload: bool) -> Step:
        chosen = granularity[index] if isinstance(granularity, tuple) else granularity
        if chosen is None or (method == "block" and index >= options["num_layers"]):
            return Step(index, LayerPlan())
        tile_size = options.get("tile_size") if chosen == "tiled" else None
        modules = tuple(options["modules"]) if chosen == "selective" else ()
        offload = offload and (offloads or chosen != "selective")
        return Step(index, LayerPlan(chosen, tile_size, modules, offload))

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

    return tuple(divide(range(count), sizes, offloads or scatters))
