"""Turning a traced graph into a `Computation`, with every size known or named by a symbol."""

import collections
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.axes import (
    CROSS_ENTROPIES,
    INDEXING,
    REDUCTIONS,
    axes_of,
    is_described,
)
from bigbird_ckpt.recompute.graphs.computation import (
    ONE,
    Computation,
    Node,
    NotTileable,
    Reach,
    Size,
    Value,
    length_after,
    product,
)
from bigbird_ckpt.recompute.graphs.entries import SMALL, can_fold, entries_of
from bigbird_ckpt.recompute.graphs.fingerprints import attributes_of
from bigbird_ckpt.recompute.graphs.reaches import RESIZINGS, TRANSPOSED, reaches_of
from bigbird_ckpt.recompute.graphs.recurrences import recognize
from bigbird_ckpt.recompute.graphs.simplifying import simplify
from bigbird_ckpt.recompute.graphs.surrogates import is_redirection
from bigbird_ckpt.recompute.runtime.sizes import size_setters

_IDENTITIES = ("Identity", "IdentityN", "Snapshot", "EnsureShape")


def compared_shapes(op: tf.Operation) -> list[tf.Tensor]:
    """If an op asserts that two shapes, or slices of shapes, are equal, returns those."""
    for op_type in ("Assert", "All", "Equal"):
        if op.type != op_type:
            return []
        op = op if op_type == "Equal" else op.inputs[0].op
    makers = (x.op.inputs[0].op if x.op.type == "StridedSlice" else x.op for x in op.inputs)
    return list(op.inputs) if all(maker.type in ("Shape", "Const") for maker in makers) else []


def read_graph(
    graph: tf.Graph,
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    activations: Collection[int],
    may_broadcast: bool = False,
) -> Computation:
    """Reads the pure ops of a graph.

    Args:
        activations: The numbers of the inputs that are not weights.
        may_broadcast: Whether an unknown size may be 1 where it meets another, and not equal to it.
    """
    reader = _Reader(outputs, may_broadcast)
    for number, x in enumerate(inputs):
        node = Node(number - len(inputs), "Input", x.op.name, [], {})
        reader.add_result(node, x, [None] * _rank(x)).is_activation = number in activations
    given = [reader.values[x.name] for x in inputs]
    for index, op in enumerate(graph.get_operations()):
        if op.outputs and op.outputs[0].name not in reader.values:
            reader.add_op(index, op)
        elif shapes := compared_shapes(op):
            reader.take_as_equal(op, *shapes)
    wanted = [reader.values[y.name] for y in outputs]
    reader.settle_sizes()
    for x in size_setters(op for op in graph.get_operations() if op.outputs).values():
        reader.values[x.name].sets_size = True
    needed = {y.node for y in [*wanted, *(value for value, _ in reader.sources.values())]}
    for node in reversed(reader.nodes):
        if node in needed:
            needed.update(x.node for x in node.inputs)
    nodes = [node for node in reader.nodes if node in needed]
    return Computation(nodes, given, wanted, reader.sources, reader.assumed, reader.formulas)


def _rank(tensor: tf.Tensor) -> int:
    if tensor.shape.rank is None:
        raise NotTileable(f"the rank of {tensor.name!r} is unknown while tracing")
    return int(tensor.shape.rank)


def _may_slice_one(op: tf.Operation, inputs: Sequence[Value]) -> bool:
    """Tells whether a slice may be meant to leave one entry, and not only to drop a few."""
    begin, end, *_ = bounds = [x.integers() for x in inputs[1:]]
    if op.type == "Slice" or not (begin and end and all(bounds)):
        return all(bounds)
    open_ends = op.get_attr("end_mask") | op.get_attr("ellipsis_mask")
    return min(begin) < 0 or any(n >= 0 and not open_ends >> at & 1 for at, n in enumerate(end))


def _broadcasts_sizes(op: tf.Operation) -> bool:
    """Recognizes the larger of two sizes as Keras' `take_along_axis` uses it."""
    if op.type != "Maximum" or op.outputs[0].shape.rank != 0:
        return False
    readers = op.outputs[0].consumers()
    later = {x.type for reader in readers for y in reader.outputs for x in y.consumers()}
    return {reader.type for reader in readers} == {"Pack"} and later == {"BroadcastTo"}


def contracted_scores(node: Node) -> int | None:
    """If a node weighs values by attention's scores, returns which of its inputs holds those."""
    if node.type != "Contraction" or not all(x.is_activation for x in node.inputs):
        return None
    return next((number for number, x in enumerate(node.inputs) if x.is_scores), None)


def _makes_scores(node: Node) -> bool:
    """Scores start at a product of two activations, and last until an axis is summed away."""
    if any(x.is_scores for x in node.inputs):
        return node.type not in REDUCTIONS and contracted_scores(node) is None
    if node.type != "Contraction" or not all(x.is_activation for x in node.inputs):
        return False
    a, b, c = node.labels
    summed = [size for label, size in zip(a, node.inputs[0].shape, strict=True) if label not in c]
    return bool(set(a) - set(b) and set(b) - set(a)) and not product(summed).symbols


def _followed_by(formula: tuple[Reach, ...], step: Reach) -> tuple[Reach, ...]:
    """Joins steps where it can, so that equal lengths mostly get equal formulas."""
    if formula and ((last := formula[-1]).stride == 1 or step.factor == 1):
        growth = step.factor * (last.growth or 0) + last.stride * (step.growth or 0)
        joined = Reach(last.stride * step.stride, last.factor * step.factor, growth=growth)
        formula, step = formula[:-1], joined
    return formula if step == Reach(growth=0) else (*formula, step)


class _Reader:
    """Sizes that meet in one op are taken to be equal. A run checks that as it cuts its tiles."""

    def __init__(self, outputs: Sequence[tf.Tensor], may_broadcast: bool) -> None:
        self._any_may_broadcast = may_broadcast
        self._wanted = {y.name for y in outputs}
        self.nodes: list[Node] = []
        self.values: dict[str, Value] = {}
        self.sources: dict[int, tuple[Value, int]] = {}
        self.assumed: list[tuple[Value, int]] = []
        self.formulas: dict[int, tuple[Reach, ...]] = {}
        self._equal_to: dict[int, Size] = {}
        self._sliced: set[int] = set()  # such as the length of x[:, :1], which may broadcast

    def _settled(self, size: Size) -> Size:
        if self._equal_to.keys().isdisjoint(size.symbols):
            return size
        parts = (self._equal_to.get(symbol, Size(1, (symbol,))) for symbol in size.symbols)
        return self._settled(Size(size.factor) * product(parts))

    def _unite(self, a: Size, b: Size) -> None:
        """Records that two sizes are equal, by replacing a lone symbol, the newer if both are."""
        a, b = self._settled(a), self._settled(b)
        shared = collections.Counter(a.symbols) & collections.Counter(b.symbols)
        common = Size(math.gcd(a.factor, b.factor), tuple(sorted(shared.elements())))
        if (rest := a.divided_by(common)) and (other := b.divided_by(common)):
            a, b = (rest, other) if rest.symbols and other.symbols else (a, b)
        earlier, later = sorted((a, b), key=lambda s: s.symbols[-1:])
        for old, new in ((later, earlier), (earlier, later)):
            is_alone = old.factor == 1 and len(old.symbols) == 1
            if is_alone and new != ONE and self._is_known_by(new, old.symbols[0]):
                self._equal_to[old.symbols[0]] = new
                return

    def _is_known_by(self, size: Size, symbol: int) -> bool:
        """Tells whether a size can be read without a symbol, and as early in a run."""
        places = (self.sources[number][0].node.index for number in size.symbols)
        latest = max(self.sources[symbol][0].node.index, 0)
        return symbol not in size.symbols and all(place <= latest for place in places)

    def _unite_merged(self, values: Sequence[Value]) -> None:
        """Tensors whose first axes were merged from equally many are taken to agree in each."""
        for first, second in itertools.pairwise(filter(None, (x.merged_sizes() for x in values))):
            for pair in zip(first, second, strict=True) if len(first) == len(second) else ():
                self._unite(*pair)

    def take_as_equal(self, assertion: tf.Operation, first: tf.Tensor, second: tf.Tensor) -> None:
        """Replaces an assertion that two shapes are equal by the check of a run."""
        a, b = (self.values[x.name].entries for x in (first, second))
        if a is not None and b is not None and a.shape == b.shape:
            for pair in zip(a.flat, b.flat, strict=True):
                self._unite(*pair)
            if list(map(self._settled, a.flat)) == list(map(self._settled, b.flat)):
                return
        raise NotTileable(f"its op {assertion.name!r} checks sizes that are unknown while tracing")

    def _may_broadcast(self, node: Node, size: Size, linked: Sequence[Size]) -> bool:
        is_free = self._any_may_broadcast and node.type not in INDEXING
        may_be_one = bool(size.symbols) if is_free else not self._sliced.isdisjoint(size.symbols)
        may_be_one &= size.factor == 1 and node.type != "ConcatV2"
        return may_be_one and bool({*map(self._settled, linked)} - {self._settled(size), ONE})

    def _settle(self, value: Value) -> None:
        value.shape = tuple(map(self._settled, value.shape))
        if value.entries is not None:
            settled = [self._settled(size) for size in value.entries.flat]
            value.entries = np.array(settled, object).reshape(value.entries.shape)

    def add_result(self, node: Node, tensor: tf.Tensor, sizes: Sequence[Size | None]) -> Value:
        value, shape = Value(node, tensor.dtype, ()), []
        for axis, (static, size) in enumerate(zip(tensor.shape, sizes, strict=True)):
            if static is None and size is None:
                size = Size(1, (len(self.sources),))
                self.sources[len(self.sources)] = value, axis
            shape.append(size if static is None and size else Size(static))
        value.shape = tuple(shape)
        node.outputs.append(value)
        self.values[tensor.name] = value
        return value

    def _sum(self, node: Node, sizes: list[Size]) -> Size:
        """Names the size of a concatenation by a small tensor, so that it need not exist whole."""
        terms = Node(node.index - 0.2, "Entries", node.name, [], {}, is_constant=True)
        terms.outputs = [Value(terms, tf.int32, (Size(len(sizes)),), np.array(sizes, object))]
        ruler = Node(node.index - 0.1, "Ruler", node.name, terms.outputs, {}, links=[None])
        size = Size(1, (len(self.sources),))
        ruler.outputs = [Value(ruler, tf.bool, (size,))]
        self.sources[len(self.sources)] = ruler.outputs[0], 0
        self.values |= {f"{node.name}:{x.type}": x.outputs[0] for x in (terms, ruler)}
        self.nodes += [terms, ruler]
        return size

    def _length_after(self, reach: Reach, size: Size) -> Size | None:
        """Names a length by a formula, so that its tensor need not exist whole."""
        if reach.growth is None or (reach.stride, reach.growth) == (1, 0):
            return None if reach.growth is None else size * Size(reach.factor)
        if size.known is not None:
            return Size(length_after([reach], size.known))
        if len(size.symbols) > 1:
            return None
        (symbol,) = size.symbols
        step = Reach(reach.stride, reach.factor * size.factor, growth=reach.growth)
        formula, source = _followed_by(self.formulas.get(symbol, ()), step), self.sources[symbol]
        if not formula:
            return self._settled(source[0].shape[source[1]])
        equal = (s for s, x in self.formulas.items() if (x, self.sources[s]) == (formula, source))
        symbol = next(equal, len(self.sources))
        self.sources[symbol], self.formulas[symbol] = source, formula
        self._sliced.update([symbol] if length_after(formula, 1) <= 1 else [])
        return self._settled(Size(1, (symbol,)))

    def _lengths(self, node: Node) -> dict[int, Size | None]:
        """Returns the sizes of a result that follow from how its op reads its neighbours."""
        x = node.inputs
        if node.type == "Final":
            recurrence = x[0].node
            carry = recurrence.inputs[recurrence.attrs["kernel"].carry]
            return dict(enumerate(carry[node.attrs["number"]].shape))
        if node.type in ("Recurrence", "ReverseV2"):
            return dict(enumerate(x[0].shape[: 2 if node.type == "Recurrence" else None]))
        if node.type in (*TRANSPOSED, *RESIZINGS):
            named = x[0].entries if node.type in TRANSPOSED else x[1].entries
            return dict(enumerate(() if named is None else named.flat, node.type in RESIZINGS))
        return {a: self._length_after(reach, x[0].shape[a]) for a, reach in node.reaches.items()}

    def add_op(self, index: int, op: tf.Operation) -> None:
        inputs = [self.values[x.name] for x in op.inputs]
        if op.type in _IDENTITIES and not is_redirection(op):
            self.values.update((y.name, x) for y, x in zip(op.outputs, inputs, strict=True))
            return
        is_assumed = _broadcasts_sizes(op) and not self._any_may_broadcast
        if is_assumed and all(x.entries is not None for x in inputs):
            self._unite(*(x.entries.item() for x in inputs))  # type: ignore[union-attr]
        for x in inputs:
            self._settle(x)
        node, rank = Node(index, op.type, op.name, inputs, attributes_of(op)), _rank(op.outputs[0])
        if is_redirection(op):
            node.type = "Redirected"
        recognize(node)
        results = op.outputs[:1] if node.type in (*CROSS_ENTROPIES, "Redirected") else op.outputs
        if any(y.consumers() or y.name in self._wanted for y in op.outputs[len(results) :]):
            raise NotTileable(f"it uses the second result of its {node}")
        entries = [entries_of(node, y) for y in results]
        if entries[0] is not None and can_fold(node):
            node.type, node.inputs = "Entries", []
        sizes: list[Size | None] = list(simplify(node, op.outputs[0]) or [None] * rank)
        axes = axes_of(node, rank)
        node.reaches = {a: x for a, x in reaches_of(node, rank).items() if a in axes.mixed}
        for axis, size in self._lengths(node).items():
            sizes[axis] = sizes[axis] or size
        for axis, link in enumerate(axes.links):
            static = op.outputs[0].shape[axis]
            linked = [node.inputs[number].shape[input_axis] for number, input_axis in link.items()]
            if link and static is None and (node.type in INDEXING or not self._any_may_broadcast):
                self._unite_merged([node.inputs[number] for number, a in link.items() if a == 0])
            if link and static is not None:
                sizes[axis] = Size(static)
            for size in (
                s for s in linked if s != ONE and not self._may_broadcast(node, s, linked)
            ):
                sizes[axis] = first = sizes[axis] or size
                self._unite(first, size)
        if contracted_scores(node) is not None:  # The weights may be a slice of a wider softmax.
            (a, b, c), (x, y) = node.labels, node.inputs
            for label in sorted(set(a) - set(c)):
                self._unite(x.shape[a.index(label)], y.shape[b.index(label)])
        if node.type == "ConcatV2" and len(axes.mixed) == 1:
            (axis,) = axes.mixed
            if op.outputs[0].shape[axis] is None:
                sizes[axis] = self._sum(node, [x.shape[axis] for x in inputs[:-1]])
        node.links = [None if a in axes.mixed else link for a, link in enumerate(axes.links)]
        symbols = len(self.sources)
        for y, known in zip(results, entries, strict=True):
            value = self.add_result(node, y, sizes if _rank(y) == rank else [None] * _rank(y))
            value.entries, value.is_scores = known, _makes_scores(node)
            value.is_activation = any(x.is_activation for x in node.inputs)
        if op.type in ("Slice", "StridedSlice") and _may_slice_one(op, inputs):
            self._sliced.update(range(symbols, len(self.sources)))
        counts = [y.shape.num_elements() for y in results]
        is_small = all(count is not None and count <= SMALL for count in counts)
        node.is_constant = (
            is_small and is_described(node) and all(x.node.is_constant for x in node.inputs)
        )
        self.nodes.append(node)

    def settle_sizes(self) -> None:
        """Applies all that was learned, and unlinks the axes whose sizes are not seen to agree."""
        for value in self.values.values():
            self._settle(value)
        replaced = (s for s in self.sources if s in self._equal_to and s not in self.formulas)
        self.assumed = [self.sources[symbol] for symbol in replaced]
        self.sources = {s: at for s, at in self.sources.items() if s not in self._equal_to}
        measured = {value.node for value, _ in self.sources.values()}
        for node in self.nodes:
            node.reaches = {} if node in measured else node.reaches
            for axis, link in enumerate(node.links):
                sizes = {number: node.inputs[number].shape[a] for number, a in (link or {}).items()}
                agree = {*sizes.values()} <= {ONE, node.outputs[0].shape[axis]}
                if link is not None and agree and node not in measured:
                    node.links[axis] = {n: a for n, a in link.items() if sizes[n] != ONE}
                else:
                    node.links[axis] = None
