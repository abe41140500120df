"""Finding the loops of a convolutional or recurrent network, given the tensors that exist whole.

Each such *held* tensor gets a loop over examples and over one or two axes of positions, which
reaches back through any number of layers to earlier held ones. A total, such as a batch's mean,
needs all tiles and so ends a loop. Small tensors, and ops that are not described, run whole.
"""

import collections
import contextlib
import enum
import graphlib
import heapq
from collections.abc import Callable, Collection, Iterator, Sequence

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.axes import REDUCTIONS
from bigbird_ckpt.recompute.graphs.computation import ONE, Computation, Node, Value, product
from bigbird_ckpt.recompute.graphs.cuts import (
    Blocked,
    Cut,
    Dimension,
    Loop,
    Piece,
    follow,
    inputs_of,
)
from bigbird_ckpt.recompute.graphs.margins import is_mirrored, scale_of
from bigbird_ckpt.recompute.graphs.reaches import CONVOLUTIONS, POOLS, TRANSPOSED
from bigbird_ckpt.recompute.graphs.stages import Stages
from bigbird_ckpt.recompute.graphs.totals import is_partial_total

PRODUCTS = (*CONVOLUTIONS, *TRANSPOSED, "Contraction", "Recurrence")
_LAYOUTS = ("Cast", "MirrorPad", "Pad", "PadV2", "Reshaped", "Transpose")


class Movement(enum.Enum):
    """What an op needs of the way in which tiles move along positions. A loop has only one."""

    OVERLAPPING = "Its tiles have margins."
    IN_ORDER = "Each tile starts where the one before it has ended."


def _movements(piece: Piece, inputs: list[Piece]) -> Iterator[Movement]:
    """Yields what the op that makes a piece from these inputs needs."""
    node = piece.value.node
    for cut in (cut for cut in piece.cuts if cut.dimension.has_neighbours):
        if node.type == "Reshaped":
            if len({scale_of(x, cut.dimension.unscaled) for x in (piece, inputs[0])}) > 1:
                yield Movement.OVERLAPPING
        elif node.links[cut.axis] is None:
            is_ordered = node.type == "Recurrence" or node.reaches[cut.axis].mirrors
            yield Movement.IN_ORDER if is_ordered else Movement.OVERLAPPING


def movements_in(loop: Loop) -> set[Movement]:
    """Returns what a loop's ops need, which is one movement at most."""
    return {m for x in loop.steps for m in _movements(Piece(x.node.outputs[0], x.cuts), x.inputs)}


def is_total_of_examples(node: Node) -> bool:
    """Tells whether an op reduces the first axis of its input."""
    is_kept = any(0 in (link or {}).values() for link in node.links)
    return node.type in REDUCTIONS and not is_kept and node.inputs[0].shape[:1] != (ONE,)


def holdable(computation: Computation) -> set[Value]:
    """Returns the tensors that may be worth holding: those that products and totals read."""
    found = set()
    for node in computation.nodes:
        is_total = node.type in ("Mean", "Sum") and any(
            is_partial_total(reader) for reader in computation.readers[node.outputs[0]]
        )
        if is_total or node.type in (*PRODUCTS, *POOLS):
            for x in (x for x in node.inputs if x.is_activation and x.dtype.is_floating):
                while x.node.type in _LAYOUTS and x.node.inputs[0].dtype.is_floating:
                    x = x.node.inputs[0]
                found.add(x)
    return found


class _Builder:
    def __init__(
        self,
        computation: Computation,
        held: Collection[Value],
        is_large: Callable[[Value], bool],
        axes: Sequence[int],
    ) -> None:
        self._computation, self._is_large, self._axes = computation, is_large, axes
        self.stages = Stages(computation)
        self._stops = {*held, *computation.inputs, *computation.outputs}
        self._stops.update(x for x, _ in (*computation.sources.values(), *computation.assumed))
        self._stops.update(x.outputs[0] for x in computation.nodes if is_partial_total(x))
        arguments = (x for x in computation.inputs if x.is_activation)
        self._batches = {size for x in arguments for size in x.shape[:1] if size != ONE}
        self._makers: dict[Value, Loop] = {}
        self._finals: dict[Value, list[Value]] = collections.defaultdict(list)
        for node in (node for node in computation.nodes if node.type == "Final"):
            self._finals[node.inputs[0]].append(node.outputs[0])
        for outputs, finals in self._finals.items():
            readers = (x for x in computation.readers[outputs] if x.type != "Final")
            later = computation.descendants(y for reader in readers for y in reader.outputs)
            if not later.isdisjoint(computation.descendants(finals)):
                self._stops.add(outputs)  # or one loop might need its own last states

    def _is_read(self, outputs: Value) -> bool:
        readers = self._computation.readers[outputs]
        return outputs in self._computation.outputs or any(x.type != "Final" for x in readers)

    def build(self) -> None:
        """Makes the loops from the last tensor backwards, and then orders them."""
        pending: list[tuple[float, int, Value]] = []
        seen = set(self._computation.inputs)

        def want(values: Collection[Value]) -> None:
            for x in (x for x in values if x not in seen):
                seen.add(x)
                heapq.heappush(pending, (-x.node.index, len(seen), x))

        want(self._computation.outputs)
        while pending:
            if (y := heapq.heappop(pending)[-1]) not in self._makers:
                loop = self._loop_for(y)
                loop.results = [x for x in loop.results if x.value not in self._makers]
                self._makers |= {x.value: loop for x in loop.results}
                want(self.stages.needs(loop))
        firsts = {x: loop.results[0].value for x, loop in self._makers.items()}
        earlier = {
            first: [firsts[x] for x in self.stages.needs(self._makers[first]) if x in firsts]
            for first in reversed(firsts.values())
        }
        order = graphlib.TopologicalSorter(earlier).static_order()
        self.stages.loops = [self._makers[first] for first in order]

    def _loop_for(self, y: Value) -> Loop:
        if y.node.type in ("Final", "Recurrence"):
            outputs = y.node.inputs[0] if y.node.type == "Final" else y
            loop = self._tiled(outputs, [Cut(Dimension(outputs.shape[1], True, True), 1)])
            loop.results = loop.results if self._is_needed_whole(outputs, y) else []
            return self._with_finals(loop)
        is_whole = y.node.runs_whole or y.sets_size or y.dtype == tf.string
        may_tile = y.is_activation and not is_whole
        loops = [self._tiled(y, cuts) for cuts in self._ways_to_cut(y)] if may_tile else []
        loops = [loop for loop in loops if loop.steps and self._has_large(loop)]
        if not loops:
            return follow([], [Piece(x) for x in y.node.outputs], self._among_small)
        return self._with_finals(min(loops, key=self._drawbacks))

    def _is_needed_whole(self, outputs: Value, asked: Value) -> bool:
        return outputs is asked or (outputs in self._stops and self._is_read(outputs))

    def _ways_to_cut(self, y: Value) -> Iterator[list[Cut]]:
        """Yields the best first. A loss often merges all positions into the first axis."""
        merged = y.merged_sizes()
        axes = [(size, 0, product(merged[at + 1 :])) for at, size in enumerate(merged)]
        axes = axes or [(size, axis, ONE) for axis, size in enumerate(y.shape)]
        examples = [
            Cut(Dimension(n, False), 0, step) for n, _, step in axes[:1] if n in self._batches
        ]
        chosen = [axes[n] for n in self._axes if n < len(axes) and axes[n][0] != ONE]
        inner = [*chosen, *axes[1 : max(len(axes) - 1, 2)]] if self._axes else []
        ways = [chosen] if len(chosen) > 1 and not merged else []
        for way in ways + [[x] for x in dict.fromkeys(inner) if x[0] != ONE][:2]:
            positions = [Cut(Dimension(size, True, True), axis, step) for size, axis, step in way]
            yield from [examples + positions, positions] if examples else [positions]
        if examples:
            yield examples

    def _drawbacks(self, loop: Loop) -> int:
        """Counts the large tensors that a loop would make whole, or would read whole."""
        large = (x for x in loop.reads if x.value.is_activation and self._is_large(x.value))
        return sum((x.value not in self._stops) + (not x.cuts) for x in large)

    def _has_large(self, loop: Loop) -> bool:
        values = (x.value for x in (*loop.results, *(x for s in loop.steps for x in s.inputs)))
        return any(x.is_activation and self._is_large(x) for x in values)

    def _tiled(self, y: Value, cuts: list[Cut]) -> Loop:
        movements: set[Movement] = set()

        def expand(piece: Piece, reader: Node | None) -> list[Piece] | None:
            is_stop = reader is not None and piece.value in self._stops
            node = piece.value.node
            if is_stop or not piece.cuts or node.runs_whole or is_total_of_examples(node):
                return None
            with contextlib.suppress(Blocked):
                inputs = inputs_of(piece)
                needed = movements | set(_movements(piece, inputs))
                if len(needed) < 2 and not (node.type == "Recurrence" and is_mirrored(piece)):
                    movements.update(needed)
                    return inputs
            return None

        return follow([cut.dimension for cut in cuts], [Piece(y, frozenset(cuts))], expand)

    def _with_finals(self, loop: Loop) -> Loop:
        """A loop gives the last states of its recurrent layers too."""
        for step in [step for step in loop.steps if step.node.type == "Recurrence"]:
            outputs = Piece(step.node.outputs[0], step.cuts)
            for final in self._finals[outputs.value]:
                if final not in self._makers and outputs.value not in (x.value for x in loop.reads):
                    loop.steps.append(
                        step._replace(node=final.node, cuts=frozenset(), inputs=[outputs])
                    )
                    loop.results.append(Piece(final))
        return loop

    def _among_small(self, piece: Piece, reader: Node | None) -> list[Piece] | None:
        """Small ops share a loop without dimensions, unless another op reads their results too."""
        x, node = piece.value, piece.value.node
        if reader is not None:
            is_apart = any(n.runs_whole or n.keeps_sparse for n in (node, reader))
            is_shared = len(self._computation.readers[x]) > 1 or len(node.outputs) > 1
            is_own = x in self._stops or node.type in ("Final", *PRODUCTS) or x.feeds_threshold
            if is_apart or is_shared or is_own or self._is_large(x) or x.sets_size:
                return None
            if any(y.is_activation and self._is_large(y) for y in node.inputs):
                return None
        return inputs_of(piece)


def loops_between(
    computation: Computation,
    held: Collection[Value],
    is_large: Callable[[Value], bool],
    axes: Sequence[int],
) -> Stages:
    """Returns the stages in which these tensors exist whole, and as few other large ones as can be.

    The loops divide these axes of positions where they can. With none, they divide only examples.
    """
    builder = _Builder(computation, held, is_large, axes)
    builder.build()
    return builder.stages
