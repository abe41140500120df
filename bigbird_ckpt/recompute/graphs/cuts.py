"""Following a tile backwards from a result, to the pieces of earlier tensors that it needs."""

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from bigbird_ckpt.recompute.graphs.computation import ONE, Node, Size, Value, product


@dataclasses.dataclass(frozen=True, eq=False)
class Dimension:
    """One direction in which a loop moves from tile to tile.

    Attributes:
        is_position: True for queries and tokens, False for examples and heads.
        has_neighbours: Whether its tiles may pass through ops that read neighbouring positions.
    """

    size: Size
    is_position: bool
    has_neighbours: bool = False

    @property
    def unscaled(self) -> "Dimension":
        """This dimension as it is in the loop's results."""
        return self.root if isinstance(self, Scaled) else self

    def scaled(self, size: Size, ratio: Fraction) -> "Dimension":
        """Returns this dimension in a tensor that has `ratio` positions for each of its own."""
        root, scale = self.unscaled, self.scale * ratio if isinstance(self, Scaled) else ratio
        return root if (size, scale) == (root.size, 1) else Scaled(size, True, True, root, scale)


@dataclasses.dataclass(frozen=True)
class Scaled(Dimension):
    """A loop's positions, in a tensor of another length or resolution than its results.

    For each position that a tile leaves out of `root`, it leaves out `scale` positions here. A
    negative scale runs the other way.
    """

    root: Dimension = Dimension(ONE, True)
    scale: Fraction = Fraction(1)


class Cut(NamedTuple):
    """Where a dimension lies in a tensor: along `axis`, in steps of `step` entries of that axis.

    The step is above 1 where a reshape has merged the dimension with later axes.
    """

    dimension: Dimension
    axis: int
    step: Size = ONE


Cuts = frozenset[Cut]


class Piece(NamedTuple):
    """What a tile holds of a tensor: all of it, apart from its cuts."""

    value: Value
    cuts: Cuts = frozenset()

    @property
    def dimensions(self) -> set[Dimension]:
        """The dimensions along which the tensor is cut."""
        return {cut.dimension for cut in self.cuts}

    @property
    def has_positions(self) -> bool:
        """Whether the tensor is cut along queries or tokens."""
        return any(dimension.is_position for dimension in self.dimensions)

    @property
    def row_size(self) -> Size:
        """The number of entries for one place in each of its dimensions."""
        whole = product(self.value.shape)
        return whole.divided_by(product(d.size for d in self.dimensions)) or whole

    def stride(self, cut: Cut) -> Size:
        """Returns the distance between a dimension's neighbours in the flattened tensor."""
        return cut.step * product(self.value.shape[cut.axis + 1 :])


class Step(NamedTuple):
    """An op that a tile runs, with the cuts of its results and the pieces that it reads."""

    node: Node
    cuts: Cuts
    inputs: list[Piece]


@dataclasses.dataclass
class Blocked(Exception):
    """An op cannot be computed for a piece of a dimension.

    Attributes:
        inner: If the dimension spans two axes of the op's input, the size of its inner factor.
    """

    node: Node
    dimension: Dimension
    inner: Size | None = None


def _through_reshape(piece: Piece, cut: Cut) -> Cut:
    node, stride, size = piece.value.node, piece.stride(cut), cut.dimension.size
    shape = node.inputs[0].shape
    if product(shape) == product(piece.value.shape):
        for axis in range(len(shape)):
            step = stride.divided_by(product(shape[axis + 1 :]))
            if step and (room := shape[axis].divided_by(step)) and room != ONE:
                may_scale = cut.dimension.has_neighbours
                if may_scale and room == size and step.known:
                    return Cut(cut.dimension.scaled(shape[axis], Fraction(step.known)), axis)
                if room.divided_by(size):
                    return Cut(cut.dimension, axis, step)
                if (outer := size.divided_by(room)) and may_scale and room.known:
                    coarser = cut.dimension.scaled(outer, Fraction(1, room.known))
                    return _through_reshape(piece, Cut(coarser, cut.axis, cut.step * room))
                if outer:
                    raise Blocked(node, cut.dimension, room)
    raise Blocked(node, cut.dimension)


def inputs_of(piece: Piece) -> list[Piece]:
    """Returns the pieces of its inputs that an op needs for this piece, or raises `Blocked`."""
    node = piece.value.node
    if node.type == "Reshaped":
        moved = frozenset(_through_reshape(piece, cut) for cut in piece.cuts)
        for a, b in itertools.combinations((x for x in moved if x.dimension.has_neighbours), 2):
            if a.axis == b.axis:  # A scaled dimension must have its axis to itself.
                raise Blocked(node, a.dimension)
        return [Piece(node.inputs[0], moved)]
    cuts: list[set[Cut]] = [set() for _ in node.inputs]
    for cut in piece.cuts:
        if (link := node.links[cut.axis]) is None:
            reach, dimension = node.reaches.get(cut.axis), cut.dimension
            if (
                not (reach and dimension.has_neighbours)
                or dimension.size != piece.value.shape[cut.axis]
            ):
                raise Blocked(node, dimension)
            ratio = Fraction(-reach.stride if reach.mirrors else reach.stride, reach.factor)
            for number in reach.sources:
                scaled = dimension.scaled(node.inputs[number].shape[cut.axis], ratio)
                cuts[number].add(Cut(scaled, cut.axis))
        for number, axis in (link or {}).items():
            cuts[number].add(cut._replace(axis=axis))
    return [
        Piece(x, frozenset(input_cuts)) for x, input_cuts in zip(node.inputs, cuts, strict=True)
    ]


@dataclasses.dataclass
class Loop:
    """A computation that runs one tile at a time.

    Attributes:
        dimensions: The directions in which it moves, the outermost first.
        results: The tensors that it fills, each of which is cut along all dimensions.
        steps: The ops of one tile, in order.
        reads: The pieces that a tile takes from tensors which exist whole.
    """

    dimensions: list[Dimension]
    results: list[Piece]
    steps: list[Step]
    reads: list[Piece]


# expand(piece, the op that reads it) gives the inputs of a piece, or None to read the piece.
Expand = Callable[[Piece, Node | None], list[Piece] | None]


def follow(dimensions: Sequence[Dimension], results: Sequence[Piece], expand: Expand) -> Loop:
    """Returns the loop for these results, reaching back as far as `expand` goes."""
    order = itertools.count()
    pending: list[tuple[float, int, Piece, Node | None]] = []
    steps: dict[tuple[Node, Cuts], Step] = {}
    reads: dict[Piece, None] = {}

    def want(pieces: Sequence[Piece], reader: Node | None) -> None:
        for piece in pieces:
            heapq.heappush(pending, (-piece.value.node.index, next(order), piece, reader))

    want(results, None)
    while pending:
        *_, piece, reader = heapq.heappop(pending)
        node = piece.value.node
        if (node, piece.cuts) in steps or piece in reads:
            continue
        is_inline = node.is_constant and not piece.cuts
        if (inputs := inputs_of(piece) if is_inline else expand(piece, reader)) is None:
            reads[piece] = None
        else:
            steps[node, piece.cuts] = Step(node, piece.cuts, inputs)
            want(inputs, node)
    return Loop(list(dimensions), list(results), list(steps.values())[::-1], list(reads))


def cut_along(value: Value, axes: Mapping[Dimension, int]) -> Piece:
    """Cuts a tensor along these axes. Dimensions that share an axis come outermost first."""
    steps, cuts = dict.fromkeys(axes.values(), ONE), []
    for dimension, axis in reversed(list(axes.items())):
        cuts.append(Cut(dimension, axis, steps[axis]))
        steps[axis] *= dimension.size
    return Piece(value, frozenset(cuts))
