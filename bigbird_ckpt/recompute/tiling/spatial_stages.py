"""Dividing a convolutional or recurrent network into loops over space, time and the batch."""

import dataclasses
import functools
import math

from bigbird_ckpt.recompute.graphs.computation import Computation, Size, Value
from bigbird_ckpt.recompute.graphs.neighbourhoods import holdable, loops_between
from bigbird_ckpt.recompute.graphs.reaches import CONVOLUTIONS, TRANSPOSED
from bigbird_ckpt.recompute.graphs.recurrences import is_recurrence
from bigbird_ckpt.recompute.graphs.stages import Stages
from bigbird_ckpt.recompute.graphs.totals import read_with_totals
from bigbird_ckpt.recompute.graphs.tracing import Trace
from bigbird_ckpt.recompute.tiling.holding import Search, bytes_of

Shapes = tuple[tuple[int | None, ...], ...]
_USUAL_BATCH, _USUAL_LENGTH = 8, 256  # stand in for unknown sizes
_SMALL_SHARE = 64  # A tensor is small if the largest is this many times larger.
_MANY_EXAMPLES, _FEW_POSITIONS = 8, 2**16
_SPREADS = 8, 4  # how many times as wide as its margins a tile may be


def has_neighbours(traced: Trace) -> bool:
    """Tells whether a trace is that of a recurrent network, or of a convolutional one alone."""
    ops = traced.graph.get_operations()
    if any(map(is_recurrence, ops)):
        return True
    kernels = (op.inputs[1] for op in ops if op.type in (*CONVOLUTIONS, *TRANSPOSED))
    attends = any(
        op.type == "Softmax" and op.outputs[0].consumers()[:1] and _weighs(op) for op in ops
    )
    return any(x.shape[:-2].num_elements() != 1 for x in kernels) and not attends


def _weighs(softmax: object) -> bool:
    """Tells whether a matrix product reads a softmax's result, at any distance."""
    later = [softmax]
    for op in later:
        later += {x for y in op.outputs for x in y.consumers()}.difference(later)  # type: ignore[attr-defined]
    return any("MatMul" in op.type or op.type == "Einsum" for op in later)  # type: ignore[attr-defined]


@dataclasses.dataclass(frozen=True)
class SpatialTiling:
    """Reads a trace and divides it.

    Attributes:
        repeats: About how many more forward passes a step may cost.
        keeps: Whether the held tensors are kept between the passes, or made again.
        shapes: Those of the arguments in the batch that was planned for, if one was.
        along_positions: False if a tile has whole examples.
    """

    repeats: int = 1
    keeps: bool = False
    shapes: Shapes = ()
    along_positions: bool = True

    def for_trace(self, traced: Trace) -> "SpatialTiling":
        """Many small examples are tiles by themselves, and then need no margins."""
        shapes = tuple(tuple(traced.inputs[n].shape) for n in sorted(traced.activations))
        if [len(x) for x in self.shapes] == [len(x) for x in shapes]:
            pairs = (zip(a, b, strict=True) for a, b in zip(shapes, self.shapes, strict=True))
            shapes = tuple(tuple(given or planned for given, planned in pair) for pair in pairs)
        batch, *positions, _ = (
            max(shapes, key=len, default=()) + (None,) * (max(map(len, shapes), default=0) < 2) * 2
        )
        is_small = math.prod(n or math.inf for n in positions) <= _FEW_POSITIONS
        is_recurrent = any(map(is_recurrence, traced.graph.get_operations()))
        by_example = is_small and (batch or 0) >= _MANY_EXAMPLES and not is_recurrent
        return dataclasses.replace(
            self, shapes=shapes, along_positions=self.along_positions and not by_example
        )

    def read(self, traced: Trace, may_broadcast: bool) -> Computation:
        """Reads a trace, with its totals in two steps."""
        return read_with_totals(traced, may_broadcast, (0, 1) if self.along_positions else (0,))

    def __call__(self, computation: Computation) -> Stages:
        """Returns the leanest stages that the search finds."""
        length = functools.cache(functools.partial(self._expected, computation))
        made = (y for node in computation.nodes for y in node.outputs if y.is_activation)
        least = max((bytes_of(y, length) for y in made), default=0) / _SMALL_SHARE

        def is_large(x: Value) -> bool:
            return bytes_of(x, length) > least

        candidates = holdable(computation)
        stages = loops_between(computation, candidates, is_large, self.along_positions)
        spreads = {max(spread // self.repeats, 1) for spread in _SPREADS}
        choices = {n: Search(stages, length, n).leanest(candidates, self.repeats) for n in spreads}
        spread, (_, held) = min(choices.items(), key=lambda choice: (choice[1][0], -choice[0]))
        stages = loops_between(computation, held, is_large, self.along_positions)
        read = (x for loop in stages.loops for x in stages.needs(loop) if x.is_activation)
        made_whole = [x for x in dict.fromkeys(read) if x not in computation.inputs]
        stages.held = [x for x in made_whole if self.keeps or not is_large(x)]
        stages.spread, (stages.footprint, _) = spread, Search(stages, length, spread).estimate(())
        return stages

    def _expected(self, computation: Computation, size: Size) -> int:
        arguments = [x for x in computation.inputs if x.is_activation]
        shapes = dict(zip(arguments, self.shapes, strict=False))

        def symbol(number: int) -> int:
            x, axis = computation.sources[number]
            given = shapes[x][axis] if x in shapes else None
            return int(
                computation.derived(number, given or (_USUAL_LENGTH if axis else _USUAL_BATCH))
            )

        return size.factor * math.prod(map(symbol, size.symbols))
