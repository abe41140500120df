"""How much of each tensor in a tile is wrong, because ops took the tile's ends for the input's."""

import dataclasses
import math
from fractions import Fraction

from bigbird_ckpt.recompute.graphs.cuts import Cut, Dimension, Loop, Piece, Scaled, Step

Margin = tuple[int, int]  # the wrong positions at a tile's start, and at its end


def cut_of(piece: Piece, along: Dimension) -> Cut | None:
    """Returns a piece's cut along one of its loop's dimensions, at whatever scale."""
    return next((cut for cut in piece.cuts if cut.dimension.unscaled is along), None)


def scale_of(piece: Piece, along: Dimension) -> Fraction:
    """Returns how many of a piece's positions there are for each of its loop's."""
    cut = cut_of(piece, along)
    return cut.dimension.scale if cut and isinstance(cut.dimension, Scaled) else Fraction(1)


def is_mirrored(piece: Piece) -> bool:
    """Tells whether a piece runs the other way than its loop's results."""
    return any(scale_of(piece, x.unscaled) < 0 for x in piece.dimensions)


@dataclasses.dataclass
class Margins:
    """The margins in a loop's tile, along one of its dimensions.

    Attributes:
        of_pieces: For each piece that has one, its margin.
        of_results: The widest margins among the loop's results.
        unit: A tile must start at a multiple of this, so that every stride keeps its phase.
        dimensions: The lengths that the dimension has in the loop's other tensors.
    """

    of_pieces: dict[Piece, Margin]
    of_results: Margin
    unit: int
    dimensions: list[Scaled]


def _widest(margins: list[Margin]) -> Margin:
    return max((x[0] for x in margins), default=0), max((x[1] for x in margins), default=0)


def margin_of_inputs(step: Step, margins: dict[Piece, Margin]) -> Margin:
    """Returns the positions at which any input of an op is wrong."""
    return _widest([margins[x] for x in step.inputs if x in margins])


def _margin_after(step: Step, along: Dimension, margins: dict[Piece, Margin]) -> Margin:
    piece, (start, end) = Piece(step.node.outputs[0], step.cuts), margin_of_inputs(step, margins)
    if (cut := cut_of(piece, along)) is None:
        return 0, 0
    if step.node.type == "Reshaped":
        ratio = scale_of(piece, along) / scale_of(step.inputs[0], along)
        return math.ceil(start * ratio), math.ceil(end * ratio)
    if step.node.type == "Final" or step.node.links[cut.axis] is not None:
        return start, end
    reach = step.node.reaches[cut.axis]
    start, end = (
        max(((wrong - 1) * reach.factor + beyond) // reach.stride + 1, 0)
        for wrong, beyond in ((start, reach.before), (end, reach.after))
    )
    return start, end


def margins_of(loop: Loop) -> dict[Dimension, Margins]:
    """Returns the margins along each dimension whose neighbours ops may read, outermost first."""
    return {x: _margins_along(loop, x) for x in loop.dimensions if x.has_neighbours}


def _margins_along(loop: Loop, along: Dimension) -> Margins:
    """Follows the margins from what a loop reads, which is all right, to its results."""
    margins: dict[Piece, Margin] = {}
    for step in loop.steps:
        if any(margin := _margin_after(step, along, margins)):
            margins |= {Piece(y, step.cuts): margin for y in step.node.outputs}
    others = (d for step in loop.steps for x in step.inputs for d in x.dimensions)
    scaled = list(dict.fromkeys(d for d in others if isinstance(d, Scaled) and d.root is along))
    unit = math.lcm(*(dimension.scale.denominator for dimension in scaled))
    return Margins(margins, _widest([margins.get(y, (0, 0)) for y in loop.results]), unit, scaled)
