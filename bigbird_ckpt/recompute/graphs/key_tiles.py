"""Dividing masked attention along its keys too, so that tiles which the mask hides can be skipped.

That needs one softmax over the keys, scores that can be made for a few keys at a time, and a result
that is linear in the softmax's weights. The softmax is then computed online, as in FlashAttention.
"""

import dataclasses
from collections.abc import Collection, Sequence

from bigbird_ckpt.recompute.graphs.axes import can_fail
from bigbird_ckpt.recompute.graphs.computation import ONE, Node, Value, product
from bigbird_ckpt.recompute.graphs.cuts import (
    Blocked,
    Cut,
    Dimension,
    Expand,
    Loop,
    Piece,
    Step,
    follow,
    inputs_of,
)
from bigbird_ckpt.recompute.graphs.simplifying import scalar_of

_BY_POSITION = ("Counting", "MatrixBandPart")
_ORDERINGS = ("Less", "LessEqual", "Greater", "GreaterEqual")
_COMPARISONS = (*_ORDERINGS, "Equal", "NotEqual", "Sub")
_NARROW = 128  # keys


@dataclasses.dataclass
class KeyTiles:
    """An attention loop that also moves along the keys.

    Attributes:
        loop: The ops for some queries and some keys. Its result is those keys' share of the sum.
        softmax: The op that turns scores into weights.
        mask: The ops from the `products` and the masks to the softmax's input. If a mask also
            zeroes the weights, it has a second result: those weights.
        exact: The ops of `mask` that need neither the `products` nor the softmax.
        products: The contractions that make scores from whole tensors, such as queries and keys.
        values: The tensor that the weights are applied to.
        mask_dimensions: The dimensions of the attention along which the mask can differ.
    """

    loop: Loop
    queries: Dimension
    keys: Dimension
    softmax: Node
    mask: Loop
    exact: Loop
    products: list[Node]
    values: Value
    mask_dimensions: list[Dimension]

    @property
    def gate(self) -> Piece | None:
        """The weights after a mask has zeroed some of them, if one does."""
        return self.mask.results[1] if len(self.mask.results) > 1 else None

    def pairs(self, data: Collection[Piece]) -> bool:
        """Tells whether some of the mask's reads have a value for each pair, or are compared."""
        both = {self.queries, self.keys}
        along = {x: x.dimensions & both for x in data}
        if both in along.values():
            return True
        for node, cuts, inputs in self.exact.steps:
            sides = [along.get(x, set()) for x in inputs]
            if node.type in _COMPARISONS and {self.queries} in sides and {self.keys} in sides:
                return True
            along |= {Piece(y, cuts): set().union(*sides) for y in node.outputs}
        return False

    @property
    def window(self) -> int | None:
        """The largest whole number that the mask compares with something of each query and key.

        That is usually a sliding window's reach. It guides choices that change no result.
        """
        numbers = [
            abs(number)
            for node, cuts, _ in self.mask.steps
            if node.type in _ORDERINGS and {self.queries, self.keys} <= {c.dimension for c in cuts}
            for x in node.inputs
            for number in x.integers() or ()
        ]
        return max(numbers, default=0) or None

    @property
    def is_narrow(self) -> bool:
        """Whether each query seems to see so few keys that a tile of the usual size is wasted."""
        return self.window is not None and self.window <= _NARROW


def divide_keys(loop: Loop, number: int, expand: Expand) -> KeyTiles | None:
    """Returns None unless a loop of attention has a mask and can be divided along its keys.

    Its result must be a contraction whose input `number` holds the weights. `expand` is the
    function that the loop was followed with.
    """
    (y,), softmaxes = loop.results, [step for step in loop.steps if step.node.type == "Softmax"]
    node, positions = y.value.node, [d for d in loop.dimensions if d.is_position]
    sizes = dict(zip(node.labels[number], node.inputs[number].shape, strict=True))
    summed = [label for label, size in sizes.items() if label not in node.labels[2] and size != ONE]
    if len(softmaxes) != 1 or len(summed) != 1 or not positions:
        return None
    softmax, keys = softmaxes[0].node, Dimension(sizes[summed[0]], False)
    shape = softmax.outputs[0].shape
    if shape[-1] != keys.size or product(shape[:-1]) != product(d.size for d in loop.dimensions):
        return None
    along_keys = Cut(keys, len(shape) - 1)

    def by_keys(piece: Piece, reader: Node | None) -> list[Piece] | None:
        if reader is None:
            cuts = [Cut(keys, labels.index(summed[0])) for labels in node.labels[:2]]
            if any(x.shape[c.axis] != keys.size for x, c in zip(node.inputs, cuts, strict=True)):
                raise Blocked(node, keys)
            return [Piece(x.value, x.cuts | {c}) for x, c in zip(inputs_of(y), cuts, strict=True)]
        if piece.value.node is not softmax:
            return expand(piece, reader)
        if along_keys not in piece.cuts or len(piece.cuts) <= len(loop.dimensions):
            raise Blocked(softmax, keys)
        return [Piece(softmax.inputs[0], piece.cuts)]

    try:
        tiled = follow([*loop.dimensions, keys], [y], by_keys)
    except Blocked:
        return None
    weights = _linear_uses(tiled.steps, softmax)
    further = {x.value for x in tiled.reads} - {x.value for x in loop.reads}
    is_same = all(x.node.is_constant for x in further)
    if not (is_same and weights and [step.node for step in tiled.steps].count(softmax) == 1):
        return None
    products = [step.node for step in tiled.steps[:-1] if _is_product(step, tiled)]
    mask = _mask_loop(tiled, softmax, weights, products)
    exact = _independent_of(mask, [softmax, *products])
    varying = _varying(_needed(tiled, mask.results[:1], products))
    values = tiled.steps[-1].inputs[1 - number]
    # Only the exact ops run in a skipped tile, so no other may be able to raise an error there.
    may_fail = any(can_fail(step.node) for step in tiled.steps if step not in exact.steps)
    if keys not in varying or may_fail or values not in tiled.reads:
        return None
    varying |= _varying(mask) | {positions[-1]}
    dimensions = [dimension for dimension in loop.dimensions if dimension in varying]
    return KeyTiles(
        tiled, positions[-1], keys, softmax, mask, exact, products, values.value, dimensions
    )


def summed_axes(contraction: Node, number: int) -> list[int]:
    """Lists the axes of one input along which a contraction adds up more than one entry."""
    labels = zip(contraction.labels[number], contraction.inputs[number].shape, strict=True)
    result = contraction.labels[2]
    return [axis for axis, (a, size) in enumerate(labels) if a not in result and size != ONE]


def _is_product(step: Step, loop: Loop) -> bool:
    """Tells whether a step takes the inner products of float vectors that the loop reads."""
    node = step.node
    if node.type != "Contraction" or not node.outputs[0].dtype.is_floating:
        return False
    a, b = (product(x.shape[i] for i in summed_axes(node, n)) for n, x in enumerate(node.inputs))
    return a == b != ONE and all(x in loop.reads for x in step.inputs)


def _is_zero(value: Value) -> bool:
    node = value.node
    if node.type in ("Broadcast", "Cast", "Reshaped"):
        return _is_zero(node.inputs[0]) if node.inputs else node.attrs["number"] == 0
    return scalar_of(value) == 0


def _linear_uses(steps: Sequence[Step], softmax: Node) -> list[Value]:
    """Lists what follows from the softmax's weights; nothing unless all of it is linear in them."""
    uses = [softmax.outputs[0]]
    for node, _, _ in steps:
        if not (places := [place for place, x in enumerate(node.inputs) if x in uses]):
            continue
        match node.type, places:
            case ("Cast" | "Reshaped" | "Transpose" | "RealDiv", [0]) | ("Mul", [_]):
                is_linear = node.outputs[0].dtype.is_floating
            case ("SelectV2", [1 | 2 as place]):
                is_linear = _is_zero(node.inputs[3 - place])
            case _:
                is_linear = node is steps[-1].node and len(places) == 1
        if not is_linear:
            return []
        uses += node.outputs
    return uses if steps[-1].node.outputs[0] in uses else []


def _needed(loop: Loop, results: Sequence[Piece], given: Collection[Node]) -> Loop:
    """Keeps the steps behind these results. Those of the `given` ops then read nothing."""
    wanted, steps = set(results), []
    for step in reversed(loop.steps):
        if any(Piece(y, step.cuts) in wanted for y in step.node.outputs):
            steps.append(step._replace(inputs=[]) if step.node in given else step)
            wanted.update(steps[-1].inputs)
    return Loop(loop.dimensions, list(results), steps[::-1], [x for x in loop.reads if x in wanted])


def _independent_of(loop: Loop, nodes: Collection[Node]) -> Loop:
    """Keeps the steps that do not follow from these ops. All that they make is a result."""
    known, steps = set(loop.reads), []
    for step in loop.steps:
        if step.node not in nodes and known.issuperset(step.inputs):
            steps.append(step)
            known.update(Piece(y, step.cuts) for y in step.node.outputs)
    made = [Piece(y, step.cuts) for step in steps for y in step.node.outputs]
    return Loop(loop.dimensions, [*loop.reads, *made], steps, loop.reads)


def _mask_loop(loop: Loop, softmax: Node, weights: list[Value], products: list[Node]) -> Loop:
    (step,) = (step for step in loop.steps if step.node is softmax)
    results = list(step.inputs)
    if (gate := weights[1]).node.type == "SelectV2" and gate.shape == weights[0].shape:
        gated = _needed(loop, [Piece(gate, step.cuts)], [softmax])
        if not any(s.node.type == "Mask" or s.node in products for s in gated.steps):
            results += gated.results
    return _needed(loop, results, [softmax, *products])


def _varying(loop: Loop) -> set[Dimension]:
    """Returns the dimensions along which a tile's results can depend on its place."""
    cuts = [cut for piece in loop.reads for cut in piece.cuts]
    for node, step_cuts, _ in loop.steps:
        rank = len(node.outputs[0].shape)
        axes = [node.attrs["axis"]] if node.type == "Counting" else [rank - 2, rank - 1]
        if node.type in (*_BY_POSITION, "Mask"):
            cuts += [cut for cut in step_cuts if cut.axis in axes or node.type == "Mask"]
    return {cut.dimension for cut in cuts}
