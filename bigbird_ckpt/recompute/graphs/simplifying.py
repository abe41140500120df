"""Rewriting ops as a few kinds that a tile can compute from its own shape and place.

| Kind | What it stands for |
|---|---|
| Broadcast | Fill, ZerosLike, OnesLike, BroadcastTo, and a Tile that repeats axes of size 1 |
| Reshaped | Reshape, ExpandDims, Squeeze, and a Slice of everything |
| Contraction | A matrix product or einsum, together with the transpositions around it |
| Counting | The cumulative sum of a constant, from which Keras makes its causal masks |
| Redirected | A result whose gradient goes to its surrogate, from `surrogates` |
| Mask | Uniform random numbers that are compared with a rate, as in stock dropout |
"""

import string
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import ONE, Node, Size, Value, product

Shape = tuple[Size, ...]
# The ops that multiply matrices, each with the attributes that transpose its two inputs.
MATRIX_PRODUCTS = {
    "MatMul": ("transpose_a", "transpose_b"),
    "BatchMatMulV2": ("adj_x", "adj_y"),
    "BatchMatMulV3": ("adj_x", "adj_y"),
}
# Whether each is `>` rather than `>=`, and whether it is the negation of that.
_COMPARISONS = {
    "GreaterEqual": (False, False),
    "Greater": (True, False),
    "Less": (False, True),
    "LessEqual": (True, True),
}
_PHILOX = ([tf.random.Algorithm.PHILOX.value], [tf.random.Algorithm.AUTO_SELECT.value])


def simplify(node: Node, result: tf.Tensor) -> Shape | None:
    """Rewrites a node in place, if it is of these kinds. Returns its shape where it says that."""
    x, shape = node.inputs, None
    if node.type in ("Reshape", "ExpandDims", "Squeeze"):
        if (shape := _reshaped(node, result)) is not None:
            node.type, node.inputs = "Reshaped", x[:1]
    elif node.type == "Slice" and x[1].integers() == [0] * len(x[0].shape):
        if _sizes(x[2]) == x[0].shape:
            node.type, node.inputs, shape = "Reshaped", x[:1], x[0].shape
    elif node.type in ("Fill", "BroadcastTo"):
        sizes, source = x if node.type == "Fill" else x[::-1]
        if (shape := _sizes(sizes)) is not None:
            node.type, node.inputs = "Broadcast", [source]
    elif node.type in ("ZerosLike", "OnesLike"):
        node.attrs = {"number": int(node.type == "OnesLike")}
        node.type, node.inputs, shape = "Broadcast", [], x[0].shape
    elif node.type == "Tile" and (times := _sizes(x[1])) is not None:
        if all(ONE in pair for pair in zip(times, x[0].shape, strict=True)):
            node.type, node.inputs = "Broadcast", x[:1]
        shape = tuple(a * b for a, b in zip(times, x[0].shape, strict=True))
    elif node.type == "Cumsum" and x[0].node.type == "Broadcast" and x[1].integers():
        step = x[0].node.inputs
        if step and _adds_up_exactly(step[0]) and not node.attrs["reverse"].b:
            axis = x[1].entries.item().factor % len(x[0].shape)  # type: ignore[union-attr]
            node.attrs = {"axis": axis, "first": int(not node.attrs["exclusive"].b)}
            node.type, node.inputs, shape = "Counting", step, x[0].shape
    elif node.type == "StatelessRandomUniformV2":
        shape = _sizes(x[0])
    elif node.type in _COMPARISONS and not x[1].shape and (draw := _uniform_draw(x[0])):
        is_strict, is_inverted = _COMPARISONS[node.type]
        node.attrs = {"is_strict": is_strict, "is_inverted": is_inverted}
        node.type, node.inputs, shape = "Mask", [*draw.inputs[1:3], x[1]], draw.outputs[0].shape
    elif result.dtype.is_floating or result.dtype == tf.int32:
        _as_contraction(node, result)
    return shape


def _sizes(value: Value) -> Shape | None:
    return None if value.entries is None else tuple(value.entries.flat)


def scalar_of(value: Value) -> float | None:
    """Returns the value of a scalar constant, or None for any other tensor."""
    node = value.node
    if node.type == "Sub" and scalar_of(node.inputs[1]) == 0:
        return scalar_of(node.inputs[0])
    is_scalar = node.type == "Const" and not value.shape
    return float(tf.make_ndarray(node.attrs["value"].tensor)) if is_scalar else None


def _adds_up_exactly(step: Value) -> bool:
    """Tells whether repeated sums of a scalar equal its multiples. Most floats round otherwise."""
    is_float_count = step.dtype in (tf.float32, tf.float64) and scalar_of(step) == 1
    return not step.shape and (step.dtype.is_integer or is_float_count)


def _uniform_draw(value: Value) -> Node | None:
    """Returns the op behind a `tf.random.stateless_uniform` from 0 to 1 that Philox draws."""
    for op_type, neutral in (("AddV2", 0), ("Mul", 1)):
        if value.node.type == op_type and scalar_of(value.node.inputs[1]) == neutral:
            value = value.node.inputs[0]
    node = value.node
    is_philox = node.type == "StatelessRandomUniformV2" and node.inputs[3].integers() in _PHILOX
    return node if is_philox and _sizes(node.inputs[0]) is not None else None


def _reshaped(node: Node, result: tf.Tensor) -> Shape | None:
    source = node.inputs[0].shape
    if node.type == "Reshape":
        asked: Sequence[Size | None] = _sizes(node.inputs[1]) or [None] * result.shape.rank
    else:  # only axes of size 1 come and go
        unknown = [size for size in source if size.symbols]
        if len(unknown) != result.shape.as_list().count(None):
            return None
        asked = [unknown.pop(0) if size is None else None for size in result.shape]
    shape = [wish if n is None else Size(n) for n, wish in zip(result.shape, asked, strict=True)]
    settled = [size for size in shape if size is not None and size.factor >= 0]
    if len(settled) == len(shape):
        return tuple(settled)
    rest = product(source).divided_by(product(settled))
    if rest is None or len(settled) + 1 < len(shape):
        return None
    return tuple(rest if size is None or size.factor < 0 else size for size in shape)


def _labels(node: Node, rank: int) -> tuple[str, str, str] | None:
    """Names the axes of a product's inputs and result, as an einsum does."""
    if node.type in MATRIX_PRODUCTS:
        left, right = (node.attrs[flag].b for flag in MATRIX_PRODUCTS[node.type])
        terms = ["...ji" if left else "...ij", "...kj" if right else "...jk", "...ik"]
    elif node.type == "Einsum" and len(node.inputs) == 2:
        terms = node.attrs["equation"].s.decode().replace("->", ",").split(",")
    else:
        return None
    spare = "".join(c for c in string.ascii_letters if c not in "".join(terms))[:rank]
    ranks = [*(len(x.shape) for x in node.inputs), rank]
    a, b, c = (
        term.replace("...", spare[rank - (term_rank - len(term) + 3) :])
        for term, term_rank in zip(terms, ranks, strict=True)
    )
    is_plain = len(set(a)) == len(a) and len(set(b)) == len(b) and set(a) ^ set(b) <= set(c)
    return (a, b, c) if is_plain else None


def _transposition(node: Node) -> list[int] | None:
    return node.inputs[1].integers() if node.type == "Transpose" else None


def _holds_bytes(x: Value) -> bool:
    """Tells whether a tensor has int8 values, whose products float32 computes as well."""
    return bool(x.dtype == tf.int8 or (x.node.type == "Cast" and x.node.inputs[0].dtype == tf.int8))


def _as_contraction(node: Node, result: tf.Tensor) -> None:
    """Transpositions become part of the product, so that a tile of scores needs none."""
    if (order := _transposition(node)) and (inner := node.inputs[0].node).type == "Contraction":
        a, b, c = inner.labels
        node.type, node.inputs = "Contraction", list(inner.inputs)
        node.labels = a, b, "".join(c[axis] for axis in order)
    elif (labels := _labels(node, result.shape.rank)) and all(
        x.dtype == result.dtype if result.dtype.is_floating else _holds_bytes(x)
        for x in node.inputs
    ):
        terms = list(labels)
        for number in (0, 1):
            while order := _transposition(maker := node.inputs[number].node):
                places = sorted(range(len(order)), key=lambda at, o=order: o[at] % len(o))  # type: ignore[misc]
                terms[number] = "".join(terms[number][place] for place in places)
                node.inputs[number] = maker.inputs[0]
        node.type, node.labels = "Contraction", (terms[0], terms[1], terms[2])


def transpose_operand(node: Node, number: int, order: list[int]) -> Node:
    """Has a contraction read one input through a new transposition, which is returned."""
    x, labels = node.inputs[number], list(node.labels)
    axes = Node(x.node.index, "Entries", node.name, [], {}, is_constant=True)
    entries = np.array([Size(axis) for axis in order], object)
    axes.outputs = [Value(axes, tf.int32, (Size(len(order)),), entries)]
    made = Node(x.node.index + 0.5, "Transpose", node.name, [x, *axes.outputs], {})
    made.links = [{0: axis} for axis in order]
    made.outputs = [Value(made, x.dtype, tuple(x.shape[a] for a in order), is_activation=True)]
    node.inputs[number], labels[number] = made.outputs[0], "".join(labels[number][a] for a in order)
    node.labels = labels[0], labels[1], labels[2]
    for link in (link for link in node.links if link and number in link):
        link[number] = order.index(link[number])
    return made
