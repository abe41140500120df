"""A policy laid out over a stack: the tree of regions that is run, and whose cost is predicted."""

import dataclasses
from collections.abc import Sequence

from bigbird_ckpt.recompute.tiling.spatial_stages import SpatialTiling


@dataclasses.dataclass(frozen=True)
class LayerPlan:
    """How one layer runs. The fields mean what those of `RecomputePolicy` do.

    Attributes:
        space: How the planner has chosen to tile a convolutional or recurrent block, if it has.
    """

    granularity: str | None = None
    tile_size: int | None = None
    modules: tuple[str, ...] = ()
    offload: bool = False
    micro_batch_size: int | None = None
    space: SpatialTiling | None = None

    def __str__(self) -> str:
        if self.micro_batch_size:
            return f"recomputed {self.micro_batch_size} example(s) at a time"
        if self.granularity == "selective":
            return f"with {' and '.join(self.modules)} recomputed"
        if self.granularity == "tiled":
            return f"in tiles of {self.tile_size}" if self.tile_size else "in tiles"
        return "recomputed whole" if self.granularity else "not recomputed"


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


def renumbered(node: Node, offset: int) -> Node:
    """Returns the node with `offset` added to the place of each of its layers."""
    if isinstance(node, Step):
        return Step(node.index + offset, node.plan)
    return Group(tuple(renumbered(inner, offset) for inner in node.nodes), node.offload)


def spread(nodes: Sequence[Node], places: Sequence[int], span: range) -> tuple[Node, ...]:
    """Moves layer i of a schedule to `places[i]`, and fills the rest of `span` with plain steps."""
    moved: list[Node] = []
    start = span.start
    for node in nodes:
        first, last = places[indices(node)[0]], places[indices(node)[-1]]
        moved += [Step(index, LayerPlan()) for index in range(start, first)]
        if isinstance(node, Step):
            moved.append(Step(first, node.plan))
        else:
            moved.append(Group(spread(node.nodes, places, range(first, last + 1)), node.offload))
        start = last + 1
    return (*moved, *(Step(index, LayerPlan()) for index in range(start, span.stop)))
