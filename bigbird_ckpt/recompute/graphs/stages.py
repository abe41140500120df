"""Dividing a computation into loops over tiles, and the few ops that run whole between them.

A transformer block becomes three loops: one over tokens that makes queries, keys and values, one
over examples, heads and queries for the attention, and one over tokens for all the rest.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from bigbird_ckpt.recompute.graphs.axes import REDUCTIONS
from bigbird_ckpt.recompute.graphs.computation import (
    ONE,
    Computation,
    Node,
    NotTileable,
    Size,
    Value,
    product,
)
from bigbird_ckpt.recompute.graphs.cuts import (
    Blocked,
    Dimension,
    Loop,
    Piece,
    cut_along,
    follow,
    inputs_of,
)
from bigbird_ckpt.recompute.graphs.key_tiles import KeyTiles, divide_keys
from bigbird_ckpt.recompute.graphs.reading import contracted_scores
from bigbird_ckpt.recompute.graphs.simplifying import transpose_operand
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator

_WORTH_A_NOTE = 2**16  # entries
_SPARSE = (
    ", because the table's gradient has a row for each index. Freeze the table, or look up in "
    "`1.0 * table` to train with a summed gradient, which tiles can make"
)


class Footprint(NamedTuple):
    """An estimate of both passes: the bytes between them and at their peak, and the operations."""

    kept: float
    peak: float
    work: float


class TileRule(NamedTuple):
    """How large the tiles of space and time are.

    Attributes:
        widest: The bytes of the widest tensor in a tile of space.
        spread: How many times as wide as its margins such a tile is at least.
        nests: Whether tiles of time form groups, and only the state before each group is kept.
    """

    widest: int
    spread: int
    nests: bool = False


@dataclasses.dataclass
class Stages:
    """How a computation runs.

    Attributes:
        loops: In order. One with no dimensions is a single op that runs whole.
        attended: The results of attention.
        key_tiles: For those whose mask may hide whole tiles of scores, the loop over these.
        notes: Sentences on the tensors that are held whole although they grow with the square of
            the length.
        keeps_results: False if the backward pass must need nothing from the forward pass.
        tile_rule: For loops over space and time, the size of their tiles. None for other loops.
        held: What the forward pass of such loops keeps.
        footprint: The estimate by which such loops were chosen.
    """

    computation: Computation
    loops: list[Loop] = dataclasses.field(default_factory=list)
    attended: list[Value] = dataclasses.field(default_factory=list)
    key_tiles: dict[Value, KeyTiles] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    keeps_results: bool = True
    tile_rule: TileRule | None = None
    held: list[Value] = dataclasses.field(default_factory=list)
    footprint: Footprint | None = None

    @property
    def held_wide(self) -> list[Node]:
        """The ops for which a head's wide tensor is made whole."""
        whole = {x.value for loop in self.loops for x in loop.results if x.value.is_wide}
        readers = (step.node for loop in self.loops for step in loop.steps)
        return list(dict.fromkeys(node for node in readers if whole.intersection(node.inputs)))

    @property
    def kept(self) -> list[Value]:
        """What the forward pass keeps: the results of attention, and a loop's single numbers.

        Attention that takes little time to compute again is left out. That is attention in a narrow
        window, and any on an accelerator, where its results would be a third of a step's memory.
        """
        if self.tile_rule or not self.keeps_results:
            return self.held
        results = (x for loop in self.loops if loop.dimensions for x in loop.results)
        narrow = [y for y, tiles in self.key_tiles.items() if tiles.is_narrow]
        costly = [y for y in self.attended if not (y in narrow or has_accelerator())]
        numbers = [x.value for x in results if x.row_size == ONE and x.value.dtype.is_floating]
        return list(dict.fromkeys(costly + numbers))

    def needs(self, loop: Loop) -> list[Value]:
        """Lists the tensors that a loop takes, for their entries or only for their shapes."""
        by_keys = self.key_tiles.get(loop.results[0].value) if loop.results else None
        values = [piece.value for piece in loop.reads + (by_keys.loop.reads if by_keys else [])]
        made = [y for step in loop.steps for y in step.node.outputs]
        with_sizes = [*values, *self.computation.size_sources(values + made)]
        return [x for x in dict.fromkeys(with_sizes) if x in values or x not in made]


def _mixes(node: Node) -> NotTileable:
    return NotTileable(f"its {node} needs the attention scores of all queries at once")


def divide(computation: Computation) -> Stages:
    """Finds the loops for any block. Raises `NotTileable` if its scores would exist whole."""
    divider = _Divider(computation)
    for node in list(computation.nodes):
        if (number := contracted_scores(node)) is not None:
            divider.add_attention(node, number)
    divider.provide(computation.outputs)
    for node in divider.stages.held_wide[:1]:
        divider.stages.notes.append(f"It holds a head's outputs whole, for its {node}.")
    return divider.stages


def around_loops(computation: Computation, loops: Iterable[Loop]) -> Stages:
    """Returns the stages in which these loops run, with all else that is needed around them."""
    divider = _Divider(computation)
    for loop in loops:
        divider.add(loop)
    divider.provide(computation.outputs)
    return divider.stages


class _Divider:
    def __init__(self, computation: Computation) -> None:
        self.stages = Stages(computation)
        self._whole = set(computation.inputs)  # what the loops so far have made
        self._token_sums: dict[tuple[Node, int], bool] = {}
        self._readers: dict[Value, set[Node]] = collections.defaultdict(set)
        for node in computation.nodes:
            for x in node.inputs:
                self._readers[x].add(node)

    def add(self, loop: Loop) -> None:
        """Appends a loop, after those that make what it takes."""
        self.provide(self.stages.needs(loop))
        self._append(loop)

    def _append(self, loop: Loop) -> None:
        loop.results = [piece for piece in loop.results if piece.value not in self._whole]
        if loop.results:
            self._whole.update(piece.value for piece in loop.results)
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
        if key_tiles := divide_keys(loop, number, self._by_query):
            self.stages.key_tiles[y] = key_tiles
        else:
            for step in (step for step in loop.steps if step.node.type == "Contraction"):
                for place, piece in enumerate(step.inputs):
                    if (
                        piece in loop.reads
                        and piece.value.is_activation
                        and not piece.has_positions
                    ):
                        self._store_with_keys_last(step.node, place, piece)
            loop = self._scores_loop(y, axes)
        self.add(loop)
        self.stages.attended.append(y)
        keys = product(
            size
            for label, size in zip(scores, node.inputs[number].shape, strict=True)
            if label not in kept
        )
        returned = (Piece(x, step.cuts) for step in loop.steps for x in step.node.outputs)
        held = [*loop.reads, *(x for x in returned if x.value in self.stages.computation.outputs)]
        operands = {x for s in loop.steps if s.node.type == "Contraction" for x in s.inputs}
        for piece in (x for x in held if x.has_positions and x.row_size.divided_by(keys)):
            is_made = piece.value.node.type not in ("Input", "Const") and piece.value is not y
            if is_made and piece not in operands and not piece.value.is_scores:
                why = _SPARSE if piece.value.node.keeps_sparse else ""
                self._note(f"the result of its {piece.value.node}", piece.value, why)

    def _store_with_keys_last(self, node: Node, number: int, piece: Piece) -> None:
        """Has keys or values laid out head by head, with their longest axis last.

        A tile then reads one contiguous block, and its gradient needs no transposition.
        """
        x, cut = piece.value, {cut.axis for cut in piece.cuts}

        def place(axis: int) -> tuple[int, ...]:
            size = x.shape[axis]
            return (0,) if axis in cut else (1, len(size.symbols), size.factor)

        order = sorted(range(len(x.shape)), key=place)
        if order != sorted(order) and x not in self._whole:
            transposition = transpose_operand(node, number, order)
            nodes = self.stages.computation.nodes
            nodes.insert(nodes.index(node), transposition)
            self._readers[x] = self._readers[x] - {node} | {transposition}

    def _note(self, what: str, value: Value, why: str = "") -> None:
        note = f"It holds {what} whole, in shape {value.static_shape}{why}."
        is_large = (product(value.shape).known or _WORTH_A_NOTE) >= _WORTH_A_NOTE
        if is_large and note not in self.stages.notes:
            self.stages.notes.append(note)

    def _by_query(self, piece: Piece, reader: Node | None) -> list[Piece] | None:
        """Reaches back through the scores, and through the masks and biases that they meet."""
        if reader is None or piece.value.is_scores:
            if piece.value.node.runs_whole:
                raise _mixes(piece.value.node)
            inputs = inputs_of(piece)
            if piece.value.node.type in ("Contraction", *REDUCTIONS):
                for x in (x for x in inputs if x.value.is_scores):
                    for dimension in piece.dimensions - x.dimensions:
                        raise Blocked(piece.value.node, dimension)
            return inputs
        if piece.has_positions and reader.type != "Contraction" and self._is_made(piece):
            with contextlib.suppress(Blocked):
                return inputs_of(piece)
        return None

    def _scores_loop(self, y: Value, axes: dict[Dimension, int]) -> Loop:
        """Gives up each dimension that an op on the scores mixes, as long as queries remain."""
        axes = {dimension: axis for dimension, axis in axes.items() if dimension.size != ONE}
        while True:
            try:
                return follow(list(axes), [cut_along(y, axes)], self._by_query)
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

    def _is_made(self, piece: Piece) -> bool:
        return piece.value not in self._whole and not piece.value.node.runs_whole

    def provide(self, values: Iterable[Value]) -> None:
        """Appends the loops that make these tensors whole, and all that those need."""
        pending, loops = dict.fromkeys(x for x in values if x not in self._whole), []
        while pending:
            # Totals go first, so that the losses and metrics behind them can share a loop.
            y = max(pending, key=lambda x: (x.is_activation and len(x.shape) < 2, x.node.index))
            loop = self._loop_for(y, [x for x in pending if x is not y])
            loops.append(loop)
            for piece in loop.results:
                pending.pop(piece.value, None)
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
        if not (tokens := self._token_sizes(y)):
            return follow([], [Piece(x) for x in y.node.outputs], _one_op)
        sizes = [size for size, _ in tokens]
        dimensions = [Dimension(s, i > 0 or len(sizes) == 1) for i, s in enumerate(sizes)]
        results = []
        for x in (x for x in (y, *others) if not x.is_scores):
            own = self._token_sizes(x)
            if [size for size, _ in own] == sizes:
                axes = (axis for _, axis in own)
                results.append(cut_along(x, dict(zip(dimensions, axes, strict=True))))
        loop = follow(dimensions, results, self._by_token)
        loop.results += self._also_needed(loop)
        return loop

    def _by_token(self, piece: Piece, reader: Node | None) -> list[Piece] | None:
        """Reaches back through all ops that treat each token by itself.

        It stops at scores: a loop over examples or heads would hold those of all the queries.
        """
        if not piece.has_positions or not self._is_made(piece) or piece.value.is_scores:
            return None
        try:
            inputs = inputs_of(piece)
        except Blocked:
            return None
        if piece.value.node.type in REDUCTIONS and self._adds_up_tokens(piece.value.node):
            return None
        if piece.value.node.type == "Contraction" and piece.value.is_activation:
            rows = set().union(*(x.dimensions for x in inputs if x.value.is_activation))
            return inputs if rows == piece.dimensions else None  # else it is an axis of a weight
        return inputs

    def _adds_up_tokens(self, node: Node) -> bool:
        """A loop over the examples of such a reduction would hold all the tokens of each."""
        key = node, len(self._whole)
        if key not in self._token_sums:
            x = node.inputs[0]
            reduced = [axis % len(x.shape) for axis in node.inputs[1].integers() or ()]
            self._token_sums[key] = bool(self._token_axes(x, reduced))
        return self._token_sums[key]

    def _token_sizes(self, y: Value) -> list[tuple[Size, int]]:
        """Lists the size and the axis of each dimension in which a loop for `y` can move.

        A loss often flattens a head's outputs. Its one axis then stands for several.
        """
        merged = y.merged_sizes() if any(x.is_wide for x in y.node.inputs) else ()
        flattened = [(size, 0) for size in merged if size != ONE]
        return flattened or [(y.shape[axis], axis) for axis in self._token_axes(y)]

    def _token_axes(self, y: Value, among: Iterable[int] | None = None) -> list[int]:
        """Lists the axes along which the rows of some matrix product before `y` run.

        An axis of heads is left out where the tokens' own axis leads back to further products.
        """

        def products_along(axis: int) -> set[Node]:
            dimension = Dimension(y.shape[axis], True)
            loop = follow([dimension], [cut_along(y, {dimension: axis})], self._by_token)
            return {
                s.node for s in loop.steps if s.node.type in ("Contraction", "Conv2D") and s.cuts
            }

        narrows_head = any(x.is_wide for x in y.node.inputs)
        if not (y.is_activation and (y.dtype.is_floating or narrows_head)):
            return []
        axes = range(len(y.shape)) if among is None else among
        reached = {axis: products_along(axis) for axis in axes if y.shape[axis] != ONE}
        after_batch = [products for axis, products in reached.items() if axis > 0]
        return [
            axis
            for axis, products in reached.items()
            if products and not (axis > 1 and any(products < other for other in after_batch))
        ]

    def _also_needed(self, loop: Loop) -> list[Piece]:
        """Lists what later ops read too, and would need a matrix product to make again."""
        inside, costly, shared = {step.node for step in loop.steps}, set(), {}
        for node, cuts, inputs in loop.steps:
            if node.type == "Contraction" or any(x.value.node in costly for x in inputs):
                costly.add(node)
                for y in node.outputs:
                    is_read = self._readers[y] - inside or y in self.stages.computation.outputs
                    is_large = y.is_scores or y.is_wide
                    if is_read and not is_large and len(cuts) == len(loop.dimensions):
                        shared[y] = Piece(y, cuts)
        return [piece for y, piece in shared.items() if all(y is not x.value for x in loop.results)]


def _one_op(piece: Piece, reader: Node | None) -> list[Piece] | None:
    return inputs_of(piece) if reader is None else None
