"""Estimating the step of a convolutional or recurrent network, by the tensors that it holds whole.

A tensor that is not held is made again, a tile at a time, by every loop that needs it. That costs
work, and widens those loops' margins. A held tensor may also be *forgotten* after the forward pass.
The backward pass then makes it once more, whole, when it first needs it.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator

from bigbird_ckpt.recompute.graphs.computation import Node, Size, Value, product
from bigbird_ckpt.recompute.graphs.cuts import Loop, Piece
from bigbird_ckpt.recompute.graphs.liveness import FLOPS_PER_BYTE
from bigbird_ckpt.recompute.graphs.margins import is_mirrored, margins_of
from bigbird_ckpt.recompute.graphs.neighbourhoods import PRODUCTS, Movement, movements_in
from bigbird_ckpt.recompute.graphs.reaches import TRANSPOSED
from bigbird_ckpt.recompute.graphs.stages import Footprint, Stages, TileRule
from bigbird_ckpt.recompute.runtime.unfolding import unfolded_bytes
from bigbird_ckpt.recompute.tiling.tile_sizes import owned_by_a_tile, steps_in_a_tile

_VIEWS = ("Reshaped", "StopGradient")
# What the gradients of ops need. That of any other op needs its inputs.
_NEED_NOTHING = """
    AddN AddV2 AvgPool AvgPool3D BiasAdd Broadcast Cast ConcatV2 DepthToSpace Final Mean MirrorPad
    Neg Pack Pad PadV2 Recurrence Reshaped ResizeBilinear ResizeNearestNeighbor ReverseV2
    SpaceToDepth Split SplitV StopGradient StridedSlice Sub Sum Tile Transpose Unpack
""".split()  # noqa: SIM905
_NEED_RESULT = ("Elu", "Exp", "Relu", "Relu6", "Selu", "Sigmoid", "Softmax", "Sqrt", "Tanh")
_BESIDE = 3  # tensors of the widest size that a tile's backward pass holds besides the saved ones
_SAVED_STATES = 10  # what a recurrent step takes for its gradient, over the size of its states
_SHARPNESS = 6  # of the norm that stands in for the peak, which few single choices would lower
_SMALL_SHARE = 128  # Ops that run whole on tensors this much smaller than the largest are left out.

Length = Callable[[Size], int]


@dataclasses.dataclass(eq=False)
class Part:
    """What an estimate needs to know of one loop, while all tensors are held.

    Attributes:
        reads: The parts whose results it reads.
        size: The bytes of its results.
        saved, widest: The bytes that its backward pass would save, and those of its largest tensor,
            if it had a single tile.
        work, last_work: The operations of its forward pass, and of the product that ends it.
        examples, lengths: The sizes of its dimensions.
        margins: The share of each of those lengths that its margins take.
        weights: The bytes of the trained weights that it reads.
        carried: The bytes of the states that go from tile to tile.
        scratch, most_scratch: The bytes that its kernels would take for themselves if it had a
            single tile, and a limit that holds for any tile.
    """

    reads: list["Part"]
    size: int
    saved: int
    widest: int
    work: float
    last_work: float
    movements: set[Movement]
    examples: int
    lengths: list[int]
    margins: list[float]
    weights: int
    carried: int
    is_tiled: bool
    scratch: int
    most_scratch: int


@dataclasses.dataclass(eq=False)
class _Chain:
    """The loop of a part that has taken in some earlier parts, and its cost.

    Attributes:
        reads: The held parts that it reads.
        working, states: The bytes of a tile's backward pass, and those kept between its tiles.
        work, forward: The operations of both its passes, and of one more forward pass.
    """

    parts: dict[Part, None]
    margins: list[float]
    reads: list[Part]
    working: float
    states: float
    work: float
    forward: float


def bytes_of(x: Value, length: Length) -> int:
    """Returns a tensor's size."""
    return length(product(x.shape)) * int(x.dtype.size)


def _carried_bytes(node: Node, length: Length) -> int:
    states = node.inputs[node.attrs["kernel"].carry][1:] if node.type == "Recurrence" else []
    return sum(bytes_of(x, length) for x in states)


def _saved_states(node: Node, length: Length) -> int:
    steps = length(node.outputs[0].shape[1]) if node.type == "Recurrence" else 0
    return _SAVED_STATES * _carried_bytes(node, length) * steps


def _saved_by(node: Node) -> Iterator[Value]:
    """Yields the tensors that an op's gradient reads, each as the first with its buffer."""
    is_scaling = node.type in ("Mul", "RealDiv") and any(x.node.is_constant for x in node.inputs)
    if node.type not in _NEED_NOTHING and not is_scaling:
        for x in node.outputs if node.type in _NEED_RESULT else node.inputs:
            while x.node.type in _VIEWS:
                x = x.node.inputs[0]
            yield x


def _work(node: Node, length: Length) -> float:
    y = node.outputs[0]
    work = 0.0 if node.type in _VIEWS else FLOPS_PER_BYTE * bytes_of(y, length)
    if node.type == "Contraction":
        sizes = {
            k: n
            for x, ks in zip(node.inputs, node.labels, strict=False)
            for k, n in zip(ks, x.shape, strict=True)
        }
        return work + 2 * length(product(sizes.values()))
    if node.type == "Recurrence":
        return FLOPS_PER_BYTE * _saved_states(node, length)
    if node.type in PRODUCTS:
        positions = (node.inputs[2] if node.type in TRANSPOSED else y).shape[:-1]
        return work + 2 * length(product([*positions, *node.inputs[1].shape]))
    return work


def _scratch(node: Node, length: Length) -> tuple[int, int]:
    """The kernels of both gradients may run at once. A tile takes a volume plane by plane."""
    if node.type not in ("Conv2D", "Conv3D", *TRANSPOSED) or not node.reaches:
        return 0, 0
    y = node.inputs[2] if node.type in TRANSPOSED else node.outputs[0]
    shape, kernel = ([*map(length, x.shape)] for x in (y, node.inputs[1]))
    as_one = unfolded_bytes([1, *shape], kernel[-4:], y.dtype)
    by_plane = unfolded_bytes([math.prod(shape[:-3]), *shape[-3:]], kernel[-4:], y.dtype)
    return 2 * as_one, 2 * by_plane


def _part(loop: Loop, reads: list[Part], length: Length, trained: Collection[Value]) -> Part:
    nodes = list(dict.fromkeys(x.node for x in loop.steps if x.cuts or not loop.dimensions))
    values = [y for node in nodes for y in node.outputs] + [x.value for x in loop.reads if x.cuts]
    margins = margins_of(loop)
    saved = {x for node in nodes for x in _saved_by(node)}.intersection(values)
    last = [node for node in nodes if node.type not in ("BiasAdd", *_VIEWS)][-1:]
    return Part(
        reads,
        sum(bytes_of(y.value, length) for y in loop.results if y.value.is_activation),
        sum(bytes_of(x, length) for x in saved) + sum(_saved_states(x, length) for x in nodes),
        max((bytes_of(x, length) for x in values), default=0),
        sum(_work(node, length) for node in nodes),
        sum(_work(node, length) for node in last if node.type != "Recurrence"),
        movements_in(loop),
        length(product(d.size for d in loop.dimensions if d not in margins)),
        [max(length(d.size), 1) for d in margins],
        [sum(x.of_results) / max(length(d.size), 1) for d, x in margins.items()],
        sum(bytes_of(x.value, length) for x in loop.reads if x.value in trained),
        sum(_carried_bytes(node, length) for node in nodes),
        bool(loop.dimensions),
        *max((_scratch(node, length) for node in nodes), default=(0, 0)),
    )


class Estimator:
    """Estimates a computation's step for any choice among the tensors that some stages hold.

    Args:
        length: Gives the expected value of a size that may be unknown.
        trained: The weights that get a gradient, and what is made of weights with them.

    Attributes:
        makers: The part that makes each tensor.
        plain_work: The operations of the plain step.
    """

    def __init__(
        self, stages: Stages, length: Length, rule: TileRule, trained: Collection[Value]
    ) -> None:
        self._rule, self._chain = rule, functools.cache(self._joined)
        self.makers: dict[Value, Part] = {}
        self._uses: dict[Value, list[tuple[Loop, Piece]]] = {}
        parts = []
        for loop in stages.loops:
            reads = (self.makers.get(x.value) for x in loop.reads)
            part = _part(loop, [x for x in dict.fromkeys(reads) if x and x.size], length, trained)
            parts.append(part)
            self.makers |= {y.value: part for y in loop.results if y.value.node.type != "Final"}
            for piece in loop.reads:
                self._uses.setdefault(piece.value, []).append((loop, piece))
        self._output_values = stages.computation.outputs
        self.plain_work = 3 * sum(part.work for part in parts)
        least = max((part.size for part in parts), default=0) / _SMALL_SHARE
        sizes = {x: [x.widest, x.weights, *(y.size for y in x.reads)] for x in parts}
        small = {x for x in parts if not x.is_tiled and max(sizes[x]) <= least}
        read = {x for part in parts for x in part.reads}
        self._small_bytes = sum(x.size for x in small & read)
        self._parts = [part for part in parts if part not in small]
        for part in self._parts:
            part.reads = [x for x in part.reads if x not in small]
        self._outputs = {self.makers[y] for y in self._output_values if y in self.makers} - small
        self._totals = {y for x in small for y in x.reads}

    def may_forget(self, x: Value) -> bool:
        """Tells whether tiles make a tensor only for later loops."""
        is_tiled = x in self.makers and self.makers[x].is_tiled
        return is_tiled and x in self._uses and x not in self._output_values

    def may_go(self, x: Value) -> bool:
        """Tells whether each of those loops could make its own tiles of it."""
        if not self.may_forget(x):
            return False
        is_ordered = Movement.IN_ORDER in self.makers[x].movements
        return all(
            loop.dimensions and piece.cuts and not (is_ordered and is_mirrored(piece))
            for loop, piece in self._uses[x]
        )

    def _tile(
        self, part: Part, inside: Collection[Part], shares: list[float]
    ) -> tuple[float, float]:
        """Returns the share of all positions in a tile, and its size over what it adds."""
        if not part.is_tiled:
            return 1, 1
        if any(x.carried for x in inside):
            length = max(x.lengths[0] for x in inside if x.carried)
            return steps_in_a_tile(length, self._rule.nests) / length, 1
        lengths, places = part.lengths, part.examples * math.prod(part.lengths)
        fitting = max(self._rule.widest * places // max(*(x.widest for x in inside), 1), 1)
        margins = [round(n * share) for n, share in zip(lengths, shares, strict=False)]
        owned = owned_by_a_tile(fitting, lengths, margins, self._rule.spread)
        examples = owned[0] // lengths[0] if owned else fitting
        share, overhead = min(max(examples, 1) / max(part.examples, 1), 1), 1.0
        for length, most, margin in zip(lengths, owned, margins, strict=True):
            tiles = math.ceil(max(length - margin, 1) / most)
            size = ((length - margin) / tiles + margin) / length
            share, overhead = share * size, overhead * size * tiles
        return share, overhead

    def _joined(self, part: Part, *earlier: _Chain) -> _Chain:
        parts = {part: None} | {x: None for chain in earlier for x in chain.parts}
        before = itertools.zip_longest([], *(x.margins for x in earlier), fillvalue=0.0)
        pairs = itertools.zip_longest(part.margins, map(max, before), fillvalue=0.0)
        margins = [own + theirs for own, theirs in pairs]
        share, overhead = self._tile(part, parts, margins)
        size = sum(x.saved for x in parts) + _BESIDE * max(x.widest for x in parts)
        working = size * share + sum(x.weights for x in parts) / 2 if part.is_tiled else part.size
        working += max(min(x.scratch * share, x.most_scratch) for x in parts)
        carried, forward = sum(x.carried for x in parts), overhead * sum(x.work for x in parts)
        states, work = carried / share, 4 * forward - overhead * part.last_work
        if carried and self._rule.nests:
            states, work = carried * (math.sqrt(1 / share) + 1), work + forward
            working += states
        if len(set().union(*(x.movements for x in parts))) > 1:
            working = work = math.inf
        reads = [x for y in parts for x in y.reads if x not in parts]
        return _Chain(parts, margins, reads, working, states, work, forward)

    def estimate(
        self, gone: Collection[Part], forgotten: Collection[Part]
    ) -> tuple[Footprint, float]:
        """Returns the step without some parts' results, and the norm of its sizes over time."""
        chains: dict[Part, _Chain] = {}
        for part in self._parts:
            chains[part] = self._chain(part, *(chains[x] for x in part.reads if x in gone))
        held = {part: chain for part, chain in chains.items() if part not in gone}
        places, end = {part: place for place, part in enumerate(held)}, len(held) - 1
        first: dict[Part, int] = {x: places[x] for x in self._totals if x in held}
        last = dict.fromkeys(self._outputs, end)
        changes = [float(self._small_bytes)] + [0.0] * len(held)
        summed: dict[Part, int] = {}  # the first loop to add to each part's weight gradients
        for place, chain in enumerate(held.values()):
            for x in chain.reads:
                first.setdefault(x, place)
                last[x] = max(last.get(x, 0), place)
            summed |= dict.fromkeys(chain.parts, place)
            changes[place] += chain.states
        # The backward pass goes from the last loop to the first. A tensor is alive until its first
        # reader is done, and its gradient from its last reader until its own loop is done.
        remade = {x: last[x] for x in forgotten if x in last}  # the loop that has it made again
        for part in (x for x in reversed(held) if x in remade):
            remade |= {x: max(remade[x], remade[part]) for x in held[part].reads if x in remade}
        for part, place in first.items():
            changes[place] += part.size
            changes[remade.get(part, end) + 1] -= part.size
        for part, place in last.items():
            changes[places[part]] += part.size
            changes[place + 1] -= part.size
        for part, place in summed.items():
            changes[0] += part.weights if part.size else 0
            changes[place + 1] -= part.weights if part.size else 0
        working = (chain.working for chain in held.values())
        sizes = list(map(operator.add, itertools.accumulate(changes), working))
        norm = sum(size**_SHARPNESS for size in sizes) ** (1 / _SHARPNESS)
        kept = sum(x.states for x in held.values()) + sum(x.size for x in first.keys() - remade)
        work = sum(x.work for x in held.values()) + sum(held[x].forward for x in remade)
        return Footprint(kept + self._small_bytes, max(sizes, default=0), work), norm
