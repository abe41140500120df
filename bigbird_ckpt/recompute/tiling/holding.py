"""Choosing the tensors that a convolutional or recurrent network holds whole.

A tensor that is not held is made again, a tile at a time, by every loop that needs it. That costs
work, and widens those loops' margins. The search starts from holding all that may be worth it, and
lets go of one after another, in the order of what they save for their work. A second search starts
from holding nothing, because a tensor may save little until others have gone too.
"""

import dataclasses
import heapq
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from bigbird_ckpt.recompute.graphs.computation import Node, Size, Value, product
from bigbird_ckpt.recompute.graphs.cuts import Loop, Piece
from bigbird_ckpt.recompute.graphs.liveness import FLOPS_PER_BYTE
from bigbird_ckpt.recompute.graphs.margins import margins_of, scale_of
from bigbird_ckpt.recompute.graphs.neighbourhoods import PRODUCTS, Movement, movements_in
from bigbird_ckpt.recompute.graphs.reaches import TRANSPOSED
from bigbird_ckpt.recompute.graphs.stages import Footprint, Stages, TileRule
from bigbird_ckpt.recompute.tiling.tile_sizes import steps_in_a_tile

_VIEWS = ("Reshaped", "StopGradient")
# For their gradients these keep no tensor of their own, or they write into their input's.
_UNSAVED = ("AddV2", "AddN", "BiasAdd", "Mul", "Relu", "Sub", "Sigmoid", "Tanh", *_VIEWS)
_BESIDE = 3  # tensors of the widest size that a tile's backward pass holds besides the saved ones
_SAVED_STATES = 10  # what a recurrent step takes for its gradient, over the size of its states
_SHARPNESS = 6  # of the norm that stands in for the peak, which few single choices would lower
_SLACK = 1.15  # of the work, for margins
_GRAIN = 1000  # A change counts as at least this fraction of the work or of the memory.
_MOST_TO_ADD = 64  # tensors; with more, the search from nothing would take too long

Length = Callable[[Size], int]


@dataclasses.dataclass(eq=False)
class _Part:
    """What the search needs to know of one loop, while all tensors are held.

    Attributes:
        reads: The parts whose results it reads.
        size: The bytes of its results.
        saved, widest: The bytes that its backward pass would save, and those of its largest tensor,
            if it had a single tile.
        work, last_work: The operations of its forward pass, and of the product that ends it.
        margin: The share of an example's positions that its margins take.
        examples, length: The sizes of its dimensions, or 1.
        weights: The bytes of the trained weights that it reads.
        carried: The bytes of the states that go from tile to tile.
    """

    reads: list["_Part"]
    size: int
    saved: int
    widest: int
    work: float
    last_work: float
    margin: float
    movements: set[Movement]
    examples: int
    length: int
    weights: int
    carried: int
    is_tiled: bool


class _Choice(NamedTuple):
    """The parts whose results are not held, with what `Search.estimate` gives for that."""

    gone: frozenset[_Part]
    step: Footprint
    norm: float


def bytes_of(x: Value, length: Length) -> int:
    """Returns a tensor's size."""
    return length(product(x.shape)) * int(x.dtype.size)


def _carried_bytes(node: Node, length: Length) -> int:
    states = node.inputs[node.attrs["kernel"].carry][1:] if node.type == "Recurrence" else []
    return sum(bytes_of(x, length) for x in states)


def _saved_bytes(node: Node, length: Length) -> int:
    if node.type == "Recurrence":
        return _SAVED_STATES * _carried_bytes(node, length) * length(node.outputs[0].shape[1])
    return 0 if node.type in _UNSAVED else sum(bytes_of(y, length) for y in node.outputs)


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
        return FLOPS_PER_BYTE * _saved_bytes(node, length)
    if node.type in PRODUCTS:
        positions = (node.inputs[2] if node.type in TRANSPOSED else y).shape[:-1]
        return work + 2 * length(product([*positions, *node.inputs[1].shape]))
    return work


def _part(loop: Loop, reads: list[_Part], length: Length, trained: Collection[Value]) -> _Part:
    nodes = list(dict.fromkeys(x.node for x in loop.steps if x.cuts or not loop.dimensions))
    values = [y for node in nodes for y in node.outputs] + [x.value for x in loop.reads if x.cuts]
    sizes = {d.is_position: length(d.size) for d in loop.dimensions}
    last = [node for node in nodes if node.type not in ("BiasAdd", *_VIEWS)][-1:]
    return _Part(
        reads,
        sum(bytes_of(y.value, length) for y in loop.results if y.value.is_activation),
        sum(_saved_bytes(node, length) for node in nodes)
        + sum(bytes_of(x.value, length) for x in loop.reads if x.cuts) // 2,
        max((bytes_of(x, length) for x in values), default=0),
        sum(_work(node, length) for node in nodes),
        sum(_work(node, length) for node in last if node.type != "Recurrence"),
        sum(margins_of(loop).of_results) / max(sizes.get(True, 1), 1),
        movements_in(loop),
        *(sizes.get(False, 1), sizes.get(True, 1)),
        sum(bytes_of(x.value, length) for x in loop.reads if x.value in trained),
        sum(_carried_bytes(node, length) for node in nodes),
        bool(loop.dimensions),
    )


class Search:
    """Estimates a computation's step for any choice among the tensors that some stages hold.

    Args:
        length: Gives the expected value of a size that may be unknown.
        trained: The weights that get a gradient, and what is made of weights with them.
    """

    def __init__(
        self, stages: Stages, length: Length, rule: TileRule, trained: Collection[Value]
    ) -> None:
        self._rule, self._parts = rule, list[_Part]()
        self._makers: dict[Value, _Part] = {}
        self._uses: dict[Value, list[tuple[Loop, Piece]]] = {}
        for loop in stages.loops:
            reads = (self._makers.get(x.value) for x in loop.reads)
            part = _part(loop, [x for x in dict.fromkeys(reads) if x and x.size], length, trained)
            self._parts.append(part)
            self._makers |= {y.value: part for y in loop.results if y.value.node.type != "Final"}
            for piece in loop.reads:
                self._uses.setdefault(piece.value, []).append((loop, piece))
        computation = stages.computation
        self._outputs = {self._makers[y] for y in computation.outputs if y in self._makers}
        self._output_values = computation.outputs
        self._plain_work = 3 * sum(part.work for part in self._parts)

    def _may_go(self, x: Value) -> bool:
        part, uses = self._makers.get(x), self._uses.get(x, [])
        if part is None or not part.is_tiled or x in self._output_values or not uses:
            return False
        is_ordered = Movement.IN_ORDER in part.movements
        return all(
            loop.dimensions and piece.cuts and not (is_ordered and scale_of(piece) < 0)
            for loop, piece in uses
        )

    def _tile(self, part: _Part, inside: Collection[_Part], margin: float) -> tuple[float, float]:
        """Returns the share of all positions in a tile, and its size over what it adds."""
        if not part.is_tiled:
            return 1, 1
        if any(x.carried for x in inside):
            length = max(x.length for x in inside if x.carried)
            return steps_in_a_tile(length) / max(length, 1), 1
        share = self._rule.widest / max(*(x.widest for x in inside), 1)
        share = max(
            share, self._rule.spread * margin / part.examples, 1 / (part.examples * part.length)
        )
        if (share + margin / part.examples) * part.examples >= 1:
            return min(max(share, 1 / part.examples), 1), 1
        return share + margin / part.examples, 1 + margin / part.examples / share

    def estimate(self, gone: Collection[_Part]) -> tuple[Footprint, float]:
        """Returns the step without some parts' results, and the norm of its sizes over time."""
        held = [part for part in self._parts if part not in gone]
        places = {part: place for place, part in enumerate(held)}
        inside: dict[_Part, dict[_Part, None]] = {}
        margins: dict[_Part, float] = {}
        for part in self._parts:
            earlier = [x for x in part.reads if x in gone]
            inside[part] = {part: None} | {y: None for x in earlier for y in inside[x]}
            margins[part] = part.margin + max((margins[x] for x in earlier), default=0)
        first, last = dict[_Part, int](), dict.fromkeys(self._outputs, len(held) - 1)
        changes, working, work, kept = [0.0] * (len(held) + 1), [], 0.0, 0.0
        summed: dict[_Part, int] = {}  # the first loop to add to each part's weight gradients
        for place, part in enumerate(held):
            parts = inside[part]
            if len(set().union(*(x.movements for x in parts))) > 1:
                return Footprint(0, math.inf, math.inf), math.inf
            for x in (x for y in parts for x in y.reads if x not in gone):
                first.setdefault(x, place)
                last[x] = max(last.get(x, 0), place)
            share, overhead = self._tile(part, parts, margins[part])
            size = sum(x.saved for x in parts) + _BESIDE * max(x.widest for x in parts)
            of_a_tile = size * share + sum(x.weights for x in parts) / 2
            working.append(of_a_tile if part.is_tiled else part.saved)
            summed |= dict.fromkeys(parts, place)
            work += overhead * (4 * sum(x.work for x in parts) - part.last_work)
            states = sum(x.carried for x in parts) / share
            changes[place], kept = changes[place] + states, kept + states
        # The backward pass goes from the last loop to the first. A tensor is alive until its first
        # reader is done, and its gradient from its last reader until its own loop is done.
        for part, place in first.items():
            changes[place], kept = changes[place] + part.size, kept + part.size
        for part, place in last.items():
            changes[places[part]] += part.size
            changes[place + 1] -= part.size
        for part, place in summed.items():
            changes[0] += part.weights if part.size else 0
            changes[place + 1] -= part.weights if part.size else 0
        sizes = list(map(operator.add, itertools.accumulate(changes), working))
        norm = sum(size**_SHARPNESS for size in sizes) ** (1 / _SHARPNESS)
        return Footprint(kept, max(sizes, default=0), work), norm

    def leanest(self, candidates: Collection[Value], repeats: int) -> tuple[float, set[Value]]:
        """Returns the least peak with `repeats` more forward passes, and what to hold for it."""
        free = [self._makers[x] for x in self._makers if x in candidates and self._may_go(x)]
        start = self._choice(())
        most_work = max(_SLACK * self._plain_work * (3 + repeats) / 3, start.step.work)

        def saved_for_work(before: _Choice, after: _Choice) -> float:
            more = max(after.step.work - before.step.work, 0) + self._plain_work / _GRAIN
            return (before.norm - after.norm) / more if after.step.work <= most_work else 0

        def spared_for_memory(before: _Choice, after: _Choice) -> float:
            more = max(after.norm - before.norm, 0) + start.norm / _GRAIN
            return (before.step.work - after.step.work) / more

        choices = [*self._path(start, free, saved_for_work), nothing := self._choice(free)]
        if len(free) <= _MOST_TO_ADD and math.isfinite(nothing.norm):
            choices += self._path(nothing, free, spared_for_memory)
        allowed = (x for x in choices if x.step.work <= most_work)
        best = min(allowed, key=lambda x: (x.step.peak, x.step.work))
        return best.step.peak, {x for x in candidates if self._makers.get(x) not in best.gone}

    def _choice(self, gone: Iterable[_Part]) -> _Choice:
        return _Choice(gone := frozenset(gone), *self.estimate(gone))

    def _path(
        self, now: _Choice, free: list[_Part], gain: Callable[[_Choice, _Choice], float]
    ) -> Iterator[_Choice]:
        """Changes its mind on the part with the most gain, again and again, while one gains.

        A gain seldom grows as others change, so each is worked out again only when it leads.
        """
        yield now
        left, has_changed = list(free), True
        while has_changed:
            pending = [(-gain(now, self._choice(now.gone ^ {x})), n, x) for n, x in enumerate(left)]
            heapq.heapify(pending)
            has_changed = False
            while pending and pending[0][0] < 0:
                _, number, part = heapq.heappop(pending)
                ratio = gain(now, after := self._choice(now.gone ^ {part}))
                if ratio > 0 and (not pending or ratio >= -pending[0][0]):
                    left.remove(part)
                    yield (now := after)
                    has_changed = True
                else:
                    heapq.heappush(pending, (-ratio, number, part))
