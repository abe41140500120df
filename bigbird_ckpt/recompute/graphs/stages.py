"""Dividing a computation into loops over tiles, and the few ops that run whole between them.

A transformer block becomes three loops: one over tokens that makes queries, keys and values, one
over examples, heads and queries for the attention, and one over tokens for all the rest.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable

from bigbird_ckpt.recompute.graphs.axes import REDUCTIONS
from bigbird_ckpt.recompute.graphs.computation import (
    ONE,
    Computation,
    Node,
    NotTileable,
    Value,
    product,
)
from bigbird_ckpt.recompute.graphs.cuts import (
    Blocked,
    Dimension,
    Loop,
    Part,
    follow,
    inputs_of,
    part_of,
)
from bigbird_ckpt.recompute.graphs.reading import contracted_scores
from bigbird_ckpt.recompute.graphs.simplifying import transpose_operand

_WORTH_A_NOTE = 2**16  # entries


@dataclasses.dataclass
class Stages:
    """How a computation runs.

    Attributes:
        loops: In order. One with no dimensions is a single op that runs whole.
        attended: The results of attention, which the forward pass keeps for the backward pass.
        notes: Sentences on the tensors that are held whole although they grow with the square of
            the length.
    """

    computation: Computation
    loops: list[Loop] = dataclasses.field(default_factory=list)
    attended: list[Value] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def needs(self, loop: Loop) -> list[Value]:
        """Lists the tensors that a loop takes, for their entries or only for their shapes."""
        values = [part.value for part in loop.reads]
        made = [y for step in loop.steps for y in step.node.outputs]
        found = [*values, *self.computation.size_sources(values + made)]
        return [x for x in dict.fromkeys(found) if x in values or x not in made]


def _mixes(node: Node) -> NotTileable:
    return NotTileable(f"its {node} needs the attention scores of all queries at once")


def divide(computation: Computation) -> Stages:
    """Finds the loops for any block. Raises `NotTileable` if its scores would exist whole."""
    divider = _Divider(computation)
    for node in list(computation.nodes):
        if (number := contracted_scores(node)) is not None:
            divider.add_attention(node, number)
    divider.provide(computation.outputs)
    return divider.stages


def divide_by_position(computation: Computation) -> Stages:
    """Makes one loop over the first two axes of the first output, or raises `NotTileable`.

    That succeeds only if each position's result follows from the inputs at that position. It is
    decided from the ops alone, so the values of the weights play no part.
    """
    divider, y = _Divider(computation), computation.outputs[0]
    axes = {Dimension(y.shape[a], True): a for a in (0, 1) if y.shape[a] != ONE}

    def expand(part: Part, reader: Node | None) -> list[Part] | None:
        node = part.value.node
        if part.value.is_activation and part.dimensions != axes.keys():
            raise NotTileable(f"at its {reader} the result depends on other positions")
        try:
            return None if node.type == "Input" or not part.cuts else inputs_of(part)
        except Blocked:
            if not part.value.is_activation:
                return None
            raise NotTileable(f"at its {node} the result may depend on other positions") from None

    if axes and y.node.type != "Input":
        divider.add(follow(list(axes), [part_of(y, axes)], expand))
    divider.provide(computation.outputs)
    return divider.stages


class _Divider:
    def __init__(self, computation: Computation) -> None:
        self.stages = Stages(computation)
        self._whole = set(computation.inputs)  # what the loops so far have made
        self._readers: dict[Value, set[Node]] = collections.defaultdict(set)
        for node in computation.nodes:
            for x in node.inputs:
                self._readers[x].add(node)

    def add(self, loop: Loop) -> None:
        """Appends a loop, after those that make what it takes."""
        self.provide(self.stages.needs(loop))
        self._append(loop)

    def _append(self, loop: Loop) -> None:
        loop.results = [part for part in loop.results if part.value not in self._whole]
        if loop.results:
            self._whole.update(part.value for part in loop.results)
            self.stages.loops.append(loop)

    def add_attention(self, node: Node, number: int) -> None:
        """Adds the loop that ends in this product of scores, which are its input `number`."""
        y, scores, values = node.outputs[0], node.labels[number], node.labels[1 - number]
        kept = [label for label in scores if label in node.labels[2]]
        places = {label: node.labels[2].index(label) for label in kept}
        axes = {
            Dimension(y.shape[places[label]], label not in values): places[label]
            for label in sorted(kept, key=lambda label: label not in values)
        }
        loop = self._scores_loop(y, axes)
        for step in (step for step in loop.steps if step.node.type == "Contraction"):
            for place, part in enumerate(step.inputs):
                if part in loop.reads and part.value.is_activation and not part.has_positions:
                    self._store_with_keys_last(step.node, place, part)
        self.add(loop := self._scores_loop(y, axes))
        self.stages.attended.append(y)
        keys = product(
            size
            for label, size in zip(scores, node.inputs[number].shape, strict=True)
            if label not in kept
        )
        returned = (Part(x, step.cuts) for step in loop.steps for x in step.node.outputs)
        held = [*loop.reads, *(x for x in returned if x.value in self.stages.computation.outputs)]
        operands = {x for s in loop.steps if s.node.type == "Contraction" for x in s.inputs}
        for part in (x for x in held if x.has_positions and x.row_size.divided_by(keys)):
            is_made = part.value.node.type not in ("Input", "Const") and part.value is not y
            if is_made and part not in operands and not part.value.is_scores:
                self._note(f"the result of its {part.value.node}", part.value)

    def _store_with_keys_last(self, node: Node, number: int, part: Part) -> None:
        """Has keys or values laid out head by head, with their longest axis last.

        A tile then reads one contiguous block, and its gradient needs no transposition.
        """
        x, cut = part.value, {cut.axis for cut in part.cuts}

        def place(axis: int) -> tuple[int, ...]:
            size = x.shape[axis]
            return (0,) if axis in cut else (1, len(size.symbols), size.factor)

        order = sorted(range(len(x.shape)), key=place)
        if order != sorted(order) and x not in self._whole:
            transposition = transpose_operand(node, number, order)
            nodes = self.stages.computation.nodes
            nodes.insert(nodes.index(node), transposition)
            self._readers[x] = self._readers[x] - {node} | {transposition}

    def _note(self, what: str, value: Value) -> None:
        note = f"It holds {what} whole, in shape {value.static_shape}."
        is_large = (product(value.shape).known or _WORTH_A_NOTE) >= _WORTH_A_NOTE
        if is_large and note not in self.stages.notes:
            self.stages.notes.append(note)

    def _scores_loop(self, y: Value, axes: dict[Dimension, int]) -> Loop:
        """Gives up each dimension that an op on the scores mixes, as long as queries remain."""

        def expand(part: Part, reader: Node | None) -> list[Part] | None:
            if reader is None or part.value.is_scores:
                inputs = inputs_of(part)
                if part.value.node.type in ("Contraction", *REDUCTIONS):
                    for x in (x for x in inputs if x.value.is_scores):
                        for dimension in part.dimensions - x.dimensions:
                            raise Blocked(part.value.node, dimension)
                return inputs
            if part.has_positions and reader.type != "Contraction" and self._is_made(part):
                with contextlib.suppress(Blocked):
                    return inputs_of(part)
            return None

        axes = {dimension: axis for dimension, axis in axes.items() if dimension.size != ONE}
        while True:
            try:
                return follow(list(axes), [part_of(y, axes)], expand)
            except Blocked as blocked:
                old, inner = blocked.dimension, blocked.inner
                mended: dict[Dimension, int] = {}
                sizes = [old.size.divided_by(inner) or ONE, inner] if inner else []
                for dimension, axis in axes.items():
                    split = [Dimension(size, old.is_position) for size in sizes]
                    mended |= dict.fromkeys(split if dimension is old else [dimension], axis)
                shares_axis = not inner and axes[old] in mended.values()
                axes = {d: a for d, a in mended.items() if not (shares_axis and a == axes[old])}
                if old.is_position and not any(dimension.is_position for dimension in axes):
                    raise _mixes(blocked.node) from None

    def _is_made(self, part: Part) -> bool:
        return part.value not in self._whole

    def provide(self, values: Iterable[Value]) -> None:
        """Appends the loops that make these tensors whole, and all that those need."""
        pending, loops = dict.fromkeys(x for x in values if x not in self._whole), []
        while pending:
            y = max(pending, key=lambda value: value.node.index)
            loop = self._loop_for(y, [x for x in pending if x is not y])
            loops.append(loop)
            for part in loop.results:
                pending.pop(part.value, None)
            pending |= dict.fromkeys(x for x in self.stages.needs(loop) if x not in self._whole)
        for loop in reversed(loops):
            self._append(loop)

    def _loop_for(self, y: Value, others: list[Value]) -> Loop:
        if y.is_scores:
            if y not in self.stages.computation.outputs:
                raise _mixes(min(self._readers[y] or [y.node], key=lambda node: node.index))
            self._note("the attention scores that it returns", y)
            rank = len(y.shape)
            return self._scores_loop(
                y, {Dimension(y.shape[a], a == rank - 2): a for a in range(rank - 1)}
            )
        if not (axes := self._token_axes(y)):
            return follow([], [Part(x) for x in y.node.outputs], _one_op)
        sizes = [y.shape[axis] for axis in axes]
        dimensions = [Dimension(s, i > 0 or len(sizes) == 1) for i, s in enumerate(sizes)]
        results = [part_of(y, dict(zip(dimensions, axes, strict=True)))]
        for x in (x for x in others if not x.is_scores):
            own = self._token_axes(x)
            if [x.shape[axis] for axis in own] == sizes:
                results.append(part_of(x, dict(zip(dimensions, own, strict=True))))
        loop = follow(dimensions, results, self._by_token)
        loop.results += self._also_needed(loop)
        return loop

    def _by_token(self, part: Part, reader: Node | None) -> list[Part] | None:
        """Reaches back through all ops that treat each token by itself.

        It stops at scores: a loop over examples or heads would hold those of all the queries.
        """
        if not part.has_positions or not self._is_made(part) or part.value.is_scores:
            return None
        try:
            inputs = inputs_of(part)
        except Blocked:
            return None
        if part.value.node.type == "Contraction" and part.value.is_activation:
            rows = set().union(*(x.dimensions for x in inputs if x.value.is_activation))
            return inputs if rows == part.dimensions else None  # else it is an axis of a weight
        return inputs

    def _token_axes(self, y: Value) -> list[int]:
        """Lists the axes along which the rows of some matrix product before `y` run."""

        def leads_to_rows(axis: int) -> bool:
            dimension = Dimension(y.shape[axis], True)
            loop = follow([dimension], [part_of(y, {dimension: axis})], self._by_token)
            return any(s.node.type in ("Contraction", "Conv2D") and s.cuts for s in loop.steps)

        axes = range(len(y.shape)) if y.is_activation and y.dtype.is_floating else ()
        return [axis for axis in axes if y.shape[axis] != ONE and leads_to_rows(axis)]

    def _also_needed(self, loop: Loop) -> list[Part]:
        """Lists what later ops read too, and would need a matrix product to make again."""
        inside, costly, found = {step.node for step in loop.steps}, set(), {}
        for node, cuts, inputs in loop.steps:
            if node.type == "Contraction" or any(x.value.node in costly for x in inputs):
                costly.add(node)
                for y in node.outputs:
                    is_read = self._readers[y] - inside or y in self.stages.computation.outputs
                    if is_read and not y.is_scores and len(cuts) == len(loop.dimensions):
                        found[y] = Part(y, cuts)
        return [part for y, part in found.items() if all(y is not x.value for x in loop.results)]


def _one_op(part: Part, reader: Node | None) -> list[Part] | None:
    return inputs_of(part) if reader is None else None
