"""Dividing a convolutional or recurrent network into loops over space, time and the batch."""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from bigbird_ckpt.recompute.graphs.computation import Computation, Node, Size, Value
from bigbird_ckpt.recompute.graphs.convolution_forms import has_channels_first
from bigbird_ckpt.recompute.graphs.examples import mixes
from bigbird_ckpt.recompute.graphs.heads import PRODUCTS, ancestors
from bigbird_ckpt.recompute.graphs.neighbourhoods import (
    holdable,
    is_total_of_examples,
    loops_between,
)
from bigbird_ckpt.recompute.graphs.reaches import CONVOLUTIONS, TRANSPOSED
from bigbird_ckpt.recompute.graphs.recurrences import is_recurrence
from bigbird_ckpt.recompute.graphs.stages import Stages, TileRule
from bigbird_ckpt.recompute.graphs.totals import is_partial_total, read_with_totals
from bigbird_ckpt.recompute.graphs.tracing import Trace
from bigbird_ckpt.recompute.tiling.footprints import Estimator, bytes_of
from bigbird_ckpt.recompute.tiling.holding import Holding, Search
from bigbird_ckpt.recompute.tiling.tile_sizes import spatial_tile_bytes

Shapes = tuple[tuple[int | None, ...], ...]
_USUAL_BATCH, _USUAL_LENGTH = 8, 256  # stand in for unknown sizes
_SMALL_SHARE = 64  # A tensor is small if the largest is this many times larger.
_MANY_EXAMPLES, _FEW_POSITIONS = 8, 2**16
_CLEARLY, _WORTHWHILE = 0.93, 2**23  # a share of a peak, and bytes
_FAR_LONGER, LONG_SIDE = 2, 64  # a ratio of two axes, and the positions along one
_SPREADS = 8, 4  # how many times as wide as its margins a tile may be


def has_neighbours(traced: Trace) -> bool:
    """Tells whether a trace is that of a recurrent network, or of a convolutional one alone."""
    ops = traced.graph.get_operations()
    if any(map(is_recurrence, ops)):
        return True
    kernels = (op.inputs[1] for op in ops if op.type in (*CONVOLUTIONS, *TRANSPOSED))
    has_window = any(x.shape[:-2].num_elements() != 1 for x in kernels)
    products = [y for op in ops if op.type in PRODUCTS for y in op.outputs]
    return has_window and not any(x.op.type == "Softmax" for x in ancestors(products).values())


def _axes_to_divide(traced: Trace, planned: Sequence[int | None]) -> list[int]:
    """Counts among the positions of the first convolution. Earlier axes are faster to divide.

    One axis of an image or a volume stays whole, so that a norm's partial totals are small.
    """
    ops = (op for op in traced.graph.get_operations() if op.type in CONVOLUTIONS)
    x = next((op.inputs[0] for op in ops), None)
    if x is None or x.op.type == "ExpandDims":  # which a convolution over one axis starts with
        return [0]
    lengths = x.shape[1:-1].as_list()
    if None in lengths:
        lengths = [n or _USUAL_LENGTH for n in planned] if len(planned) == len(lengths) else [1]
    if len(lengths) == 3 and min(lengths) >= LONG_SIDE:
        return [0, 1]
    return [axis for axis, n in enumerate(lengths) if _FAR_LONGER * n > max(lengths)][:1]


def _reading_whole(stages: Stages, is_large: Callable[[Value], bool]) -> Iterator[Node]:
    """Yields the ops that read all the examples of a large tensor, and do not just add them up."""
    computation = stages.computation
    by_example = {x for x in computation.inputs if x.is_activation}
    for node in computation.nodes:
        if by_example.intersection(node.inputs) and not is_partial_total(node):
            by_example.update(() if is_total_of_examples(node) else node.outputs)
    for step in (step for loop in stages.loops for step in loop.steps):
        whole = (x.value for x in step.inputs if not x.cuts and x.value.dtype.is_floating)
        may_read_all = step.node.type in ("Mean", "Sum") or step.node.keeps_sparse
        if not may_read_all and any(x in by_example and is_large(x) for x in whole):
            yield step.node


class Kept(enum.Enum):
    """Which of the held tensors stay between the passes. The backward pass makes the rest again."""

    NOTHING, SMALL, CHOSEN = range(3)


@dataclasses.dataclass(frozen=True)
class SpatialTiling:
    """Reads a trace and divides it.

    Attributes:
        repeats: About how many more forward passes a step may cost.
        shapes: Those of the arguments in the batch that was planned for, if one was.
        axes: The axes of positions that tiles divide. With none, a tile has whole examples.
        frozen: The numbers of the inputs that are weights which are not trained.
        must_divide: Whether to refuse an op, other than a total, that needs all of a large tensor.
    """

    repeats: int = 1
    keeps: Kept = Kept.SMALL
    shapes: Shapes = ()
    axes: tuple[int, ...] = (1,)
    must_divide: bool = False
    frozen: frozenset[int] = frozenset()

    def for_trace(self, traced: Trace) -> "SpatialTiling":
        """Many small examples are tiles by themselves, and then need no margins."""
        shapes = tuple(tuple(traced.inputs[n].shape) for n in sorted(traced.activations))
        if [len(x) for x in self.shapes] == [len(x) for x in shapes]:
            pairs = (zip(a, b, strict=True) for a, b in zip(shapes, self.shapes, strict=True))
            shapes = tuple(tuple(given or planned for given, planned in pair) for pair in pairs)
        largest, first = max(shapes, key=len, default=()), 1 + has_channels_first(traced.graph)
        batch, positions = next(iter(largest), None), largest[first:][: len(largest) - 2]
        is_small = math.prod(n or math.inf for n in positions) <= _FEW_POSITIONS
        if any(map(is_recurrence, traced.graph.get_operations())):
            axes = self.axes
        elif not self.axes or (is_small and (batch or 0) >= _MANY_EXAMPLES):
            axes = ()
        else:
            axes = tuple(first + n for n in _axes_to_divide(traced, positions))
        return dataclasses.replace(self, shapes=shapes, frozen=traced.frozen, axes=axes)

    def read(self, traced: Trace, may_broadcast: bool) -> Computation:
        """Reads a trace, with its totals in two steps."""
        return read_with_totals(traced, may_broadcast, self.axes)

    def __call__(self, computation: Computation) -> Stages:
        """Returns the leanest stages that the search finds."""
        length = functools.cache(functools.partial(self._expected, computation))
        made = (y for node in computation.nodes for y in node.outputs if y.is_activation)
        least = max((bytes_of(y, length) for y in made), default=0) / _SMALL_SHARE

        def is_large(x: Value) -> bool:
            return bytes_of(x, length) > least

        candidates, trained = holdable(computation), self._trained(computation)
        stages = loops_between(computation, candidates, is_large, self.axes)
        best, rule = Holding(candidates, set(), math.inf), TileRule(0, 1)
        forgettable = is_large if self.keeps is Kept.CHOSEN else lambda _: False
        nests = self.repeats > 1 and any(node.type == "Recurrence" for node in computation.nodes)
        spreads = dict.fromkeys(
            max(spread // self.repeats, 1) for spread in _SPREADS[: 1 + bool(self.axes)]
        )
        for widest, spread in itertools.product(spatial_tile_bytes(), spreads):
            smaller = TileRule(widest, spread, nests)
            search = Search(Estimator(stages, length, smaller, trained), self.repeats)
            found = search.leanest(candidates, forgettable)
            # Small tiles are slow.
            if found.peak < min(_CLEARLY * best.peak, best.peak - _WORTHWHILE):
                best, rule = found, smaller
        stages = loops_between(computation, best.held, is_large, self.axes)
        for node in _reading_whole(stages, is_large) if self.must_divide else ():
            raise mixes(node)
        read = (x for loop in stages.loops for x in stages.needs(loop) if x.is_activation)
        made_whole = [x for x in dict.fromkeys(read) if x not in computation.inputs]
        small = [x for x in made_whole if not is_large(x)]
        chosen = [x for x in made_whole if x not in best.forgotten]
        stages.held = {Kept.NOTHING: [], Kept.SMALL: small, Kept.CHOSEN: chosen}[self.keeps]
        estimator = Estimator(stages, length, rule, trained)
        forgotten = {part for x, part in estimator.makers.items() if x in best.forgotten}
        stages.footprint, _ = estimator.estimate((), forgotten)
        stages.tile_rule = rule
        return stages

    def _trained(self, computation: Computation) -> set[Value]:
        found = {x for n, x in enumerate(computation.inputs) if n not in self.frozen}
        return {
            x for x in computation.descendants(found) if x.dtype.is_floating and not x.is_activation
        }

    def _expected(self, computation: Computation, size: Size) -> int:
        arguments = [x for x in computation.inputs if x.is_activation]
        shapes = dict(zip(arguments, self.shapes, strict=False))

        def symbol(number: int) -> int:
            x, axis = computation.sources[number]
            given = shapes[x][axis] if x in shapes else None
            usual = _USUAL_LENGTH if axis else _USUAL_BATCH
            return int(computation.derived(number, given or usual))

        return size.factor * math.prod(map(symbol, size.symbols))
