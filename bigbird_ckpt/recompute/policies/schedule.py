"""A policy laid out over a stack: the tree of regions that is run, and whose cost is predicted."""

import dataclasses
from collections.abc import Sequence

from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.tiling.tiles import default_tile_size


@dataclasses.dataclass(frozen=True)
class LayerPlan:
    """How one layer runs. The fields mean what those of `RecomputePolicy` do."""

    granularity: str | None = None
    tile_size: int | None = None
    modules: tuple[str, ...] = ()
    offload: bool = False


@dataclasses.dataclass(frozen=True)
class Step:
    """One layer of a stack."""

    index: int
    plan: LayerPlan


@dataclasses.dataclass(frozen=True)
class Group:
    """Consecutive layers of which only the first one's input is kept."""

    nodes: tuple["Step | Group", ...]
    offload: bool = False


Node = Step | Group


def schedule(policy: RecomputePolicy, count: int, scatters: bool = False) -> tuple[Node, ...]:
    """Returns the nodes of a stack of `count` layers, in order.

    Only outermost regions offload: inner ones save their inputs just before they need them. With
    `scatters`, those that save a layer's whole input spread it over the ranks instead.
    """
    tile_size = policy.tile_size or (default_tile_size() if policy.is_tiled else None)
    uniform = (policy.num_layers or 1) if policy.method == "uniform" else 1
    # Megatron's groups of full layers hold plain ones. Tiled layers stay tiled inside theirs.
    plain_inside = uniform > 1 and policy.granularity == "full"
    sizes = [*policy.nested_groups, *([uniform] if uniform > 1 else [])]

    def step(index: int, offload: bool) -> Step:
        kind = policy.granularity
        kind = kind[index] if isinstance(kind, tuple) else kind
        if kind is None or (policy.method == "block" and index >= (policy.num_layers or 0)):
            return Step(index, LayerPlan())
        modules = tuple(policy.modules) if kind == "selective" else ()
        offload = offload and (policy.offload or kind != "selective")
        return Step(
            index, LayerPlan(kind, tile_size if kind == "tiled" else None, modules, offload)
        )

    def divide(layers: range, sizes: Sequence[int], offload: bool) -> list[Node]:
        if not sizes:
            return [step(index, offload) for index in layers]
        nodes: list[Node] = []
        for start in range(0, len(layers), sizes[0]):
            part = layers[start : start + sizes[0]]
            if plain_inside and len(sizes) == 1:
                nodes.append(Group(tuple(Step(index, LayerPlan()) for index in part), offload))
            elif part.stop == layers.stop:  # it would be replayed right after its first run
                nodes += divide(part, sizes[1:], offload)
            else:
                nodes.append(Group(tuple(divide(part, sizes[1:], False)), offload))
        return nodes

    return tuple(divide(range(count), sizes, policy.offload or scatters))


def steps(node: Node) -> list[Step]:
    """Lists the layers of a node."""
    return [node] if isinstance(node, Step) else [step for n in node.nodes for step in steps(n)]


def indices(node: Node) -> list[int]:
    """Lists the places of a node's layers in their stack."""
    return [step.index for step in steps(node)]


def leading_tiled(nodes: Sequence[Node]) -> int:
    """Counts the nodes before the first that has a layer which is not tiled."""
    is_tiled = [all(step.plan.granularity == "tiled" for step in steps(node)) for node in nodes]
    return [*is_tiled, False].index(False)
