"""Bounding attention's scores without computing them, by interval arithmetic.

The scores are divided into *cells*, such as tiles of keys or single pairs of positions. Each tensor
is replaced by its least and its greatest entry in each cell, and each op by what it does to those.
A bound that is NaN says that nothing is known, and that is the result of any op without a rule.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Node, Size, Value
from bigbird_ckpt.recompute.graphs.cuts import Dimension, Loop, Piece, Step
from bigbird_ckpt.recompute.graphs.key_tiles import KeyTiles, summed_axes
from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.tiling.tile_ops import Window
from bigbird_ckpt.recompute.tiling.tiles import at_least_float32

# The least and the greatest entry in each cell. False is below True. Integers are held as float64,
# which shows where they would wrap around.
Bounds = tuple[tf.Tensor, tf.Tensor]
MASKED = 5000.0  # Masks lower a score by 10,000 or more. This guides work, and changes no result.
_UNDERFLOW = 800.0  # exp(-750) is zero in every dtype
ROUNDING = 1 / 32  # of a value; more than a sum or a function is off by in any dtype
_EXACT_INTEGERS = 2**48  # float64 computes with these, and with their halves, to well below 1


def _carrier(dtype: tf.DType) -> tf.DType:
    return dtype if dtype.is_bool or dtype.is_floating else tf.float64


def _unknown(dtype: tf.DType) -> Bounds:
    if dtype.is_bool:
        return tf.constant(False), tf.constant(True)
    return (tf.constant(math.nan, _carrier(dtype)),) * 2


def _minimum(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Passes NaN on. XLA's own minima and maxima, and its reductions, may drop it."""
    return tf.where((a < b) | tf.math.is_nan(a), a, b)


def _maximum(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.where((a > b) | tf.math.is_nan(a), a, b)


def _hull(*values: tf.Tensor) -> Bounds:
    pair = (tf.logical_and, tf.logical_or) if values[0].dtype.is_bool else (_minimum, _maximum)
    return functools.reduce(pair[0], values), functools.reduce(pair[1], values)


def _reduced(a: Bounds, axes: list[int]) -> Bounds:
    if a[0].dtype.is_bool:
        return tf.reduce_all(a[0], axes), tf.reduce_any(a[1], axes)
    has_nan = tf.reduce_any(tf.math.is_nan(a[0]), axes)
    return _forgotten(has_nan, (tf.reduce_min(a[0], axes), tf.reduce_max(a[1], axes)))


def _forgotten(where: tf.Tensor, a: Bounds) -> Bounds:
    nan, _ = _unknown(a[0].dtype)
    return tf.where(where, nan, a[0]), tf.where(where, nan, a[1])


def _within(a: Bounds, dtype: tf.DType) -> Bounds:
    """Forgets the bounds of integers that may have wrapped around."""
    least, most = max(dtype.min, -_EXACT_INTEGERS), min(dtype.max, _EXACT_INTEGERS)
    low, high = (tf.cast(x, tf.float64) for x in a)
    return _forgotten(~((low >= float(least)) & (high <= float(most))), (low, high))


def _rising(function: Callable[..., tf.Tensor]) -> Callable[..., Bounds]:
    """For a function that never falls as one of its arguments rises."""
    return lambda *a: (function(*(x[0] for x in a)), function(*(x[1] for x in a)))


def _widened(a: Bounds) -> Bounds:
    return a[0] - tf.abs(a[0]) * ROUNDING, a[1] + tf.abs(a[1]) * ROUNDING


def _approximated(function: Callable[..., tf.Tensor]) -> Callable[..., Bounds]:
    """For a rising function whose kernels are only nearly right."""
    return lambda a: _widened(_rising(function)(a))


def _at_corners(function: Callable[..., tf.Tensor]) -> Callable[..., Bounds]:
    """For a function that is monotonic in each argument while the other is held."""
    return lambda a, b: _hull(*(function(x, y) for x in a for y in b))


def _dividing(function: Callable[..., tf.Tensor]) -> Callable[..., Bounds]:
    return lambda a, b: _forgotten(~((b[0] > 0) | (b[1] < 0)), _at_corners(function)(a, b))


def _whole_quotient(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """The half keeps a quotient that is whole from being rounded to just below itself."""
    return tf.floor((x + 0.5 * tf.sign(y)) / y)


def _not(a: Bounds) -> Bounds:
    return ~a[1], ~a[0]


def _ordering(compare: Callable[..., tf.Tensor]) -> Callable[[Bounds, Bounds], Bounds]:
    """It must ask for NaN, because TensorFlow rewrites `not x >= y` as `x < y`."""

    def rule(a: Bounds, b: Bounds) -> Bounds:
        return compare(a[1], b[0]), compare(a[0], b[1]) | tf.math.is_nan(a[0]) | tf.math.is_nan(
            b[1]
        )

    return rule


_less, _less_equal = _ordering(tf.less), _ordering(tf.less_equal)


def _equal(a: Bounds, b: Bounds) -> Bounds:
    if a[0].dtype.is_bool:
        a, b = _cast(a, tf.float32), _cast(b, tf.float32)
    return _rising(tf.logical_and)(_less_equal(a, b), _less_equal(b, a))


def _absolute(a: Bounds) -> Bounds:
    return _hull(a[0], -a[1], tf.zeros([], a[0].dtype))[1], _maximum(-a[0], a[1])


def _square(a: Bounds) -> Bounds:
    return _rising(tf.square)(_absolute(a))


def _remainder(_: Bounds, b: Bounds) -> Bounds:
    return _forgotten(~(b[0] > 0), (tf.zeros_like(b[1]), b[1] - 1))


def _looked_up(table: Bounds, *_: Bounds) -> Bounds:
    """A GPU gives zero for an index that is out of range."""
    return _hull(*table, tf.zeros([], table[0].dtype))


def _select(condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    low, high = ([tf.where(c, x, y) for c in condition] for x, y in zip(a, b, strict=True))
    return _hull(*low)[0], _hull(*high)[1]


def _cast(a: Bounds, dtype: tf.DType) -> Bounds:
    source = a[0].dtype
    if dtype.is_bool and not source.is_bool:
        return _not(_equal(a, (tf.zeros([], source),) * 2))
    low, high = (tf.cast(x, _carrier(dtype)) for x in a)
    return (tf.floor(low), tf.math.ceil(high)) if dtype.is_integer else (low, high)


_MOVES = ("Broadcast", "Reshaped", "StopGradient", "StridedSlice", "Transpose")
_RULES: dict[str, Callable[..., Bounds]] = {
    **dict.fromkeys(_MOVES, lambda a: a),
    "Abs": _absolute,
    "AddV2": _rising(tf.add),
    "ClipByValue": _rising(lambda x, least, most: _maximum(_minimum(x, most), least)),
    "Equal": _equal,
    "Exp": _approximated(tf.exp),
    "FloorDiv": _dividing(_whole_quotient),
    "FloorMod": _remainder,
    "GatherV2": _looked_up,
    "Greater": lambda a, b: _less(b, a),
    "GreaterEqual": lambda a, b: _less_equal(b, a),
    "Less": _less,
    "LessEqual": _less_equal,
    "LogicalAnd": _rising(tf.logical_and),
    "LogicalNot": _not,
    "LogicalOr": _rising(tf.logical_or),
    "Maximum": _rising(_maximum),
    "Minimum": _rising(_minimum),
    "Mul": _at_corners(tf.multiply),
    "Neg": lambda a: (-a[1], -a[0]),
    "NotEqual": lambda a, b: _not(_equal(a, b)),
    "RealDiv": _dividing(tf.realdiv),
    "Relu": _rising(lambda x: _maximum(x, tf.zeros([], x.dtype))),
    "SelectV2": _select,
    "Sigmoid": _approximated(tf.sigmoid),
    "Square": _square,
    "Sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "Tanh": _approximated(tf.tanh),
}
_ARITHMETIC = ("Abs", "AddV2", "FloorDiv", "Mul", "Neg", "Square", "Sub")
_MAY_WRAP = (*_ARITHMETIC, "Cast", "Contraction", "Counting")


def has_bounds(node: Node) -> bool:
    """Tells whether the bounds of an op's result follow from those of its inputs."""
    is_float = node.outputs[0].dtype.is_floating
    if any(x.dtype.is_complex for x in (*node.outputs, *node.inputs)):
        return False
    match node.type:
        case "Contraction":
            return not (summed_axes(node, 0) or summed_axes(node, 1))
        case "FloorDiv" | "FloorMod":  # whose kernels round floats in different ways
            return not is_float
        case "GatherV2":  # A table of constants or integers may be the mask, and not just a bias.
            return is_float and not node.inputs[0].node.is_constant
    return node.type in _RULES or node.type in _RULES_IN_CELLS


def largest_norm(x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    """Bounds the length of the vectors that lie along these axes. It is NaN if an entry is."""
    squares = tf.reduce_sum(tf.square(tf.cast(x, at_least_float32(x.dtype))), axes)
    _, largest = _reduced((squares, squares), list(range(squares.shape.rank)))
    return tf.sqrt(largest + 1e-30)  # more than the squares can have lost by underflow


def _product_bounds(node: Node, whole: Mapping[Value, tf.Tensor]) -> Bounds:
    """Bounds all entries of a contraction: no inner product exceeds the product of two lengths."""
    a, b = (largest_norm(whole[x], summed_axes(node, n)) for n, x in enumerate(node.inputs))
    limit = tf.cast(a * b * (1 + ROUNDING), node.outputs[0].dtype)
    return _forgotten(~tf.math.is_finite(limit), (-limit, limit))


def products_of(tiles: KeyTiles, whole: Mapping[Value, tf.Tensor]) -> dict[Piece, Bounds]:
    """Bounds the products of queries and keys, for `limits`."""
    return {Piece(node.outputs[0]): _product_bounds(node, whole) for node in tiles.products}


def zero_to_one(piece: Piece) -> Bounds:
    """Returns the bounds of a mask's entries. A single integer is rather a size, and has none."""
    dtype = piece.value.dtype
    if dtype.is_floating or (dtype.is_integer and piece.cuts):
        return tf.zeros([], _carrier(dtype)), tf.ones([], _carrier(dtype))
    return _unknown(dtype)


def has_finite_values(tiles: KeyTiles, whole: Mapping[Value, tf.Tensor]) -> tf.Tensor:
    """Zero times infinity is not zero, so even a hidden value counts unless it is finite."""
    values = whole[tiles.values]
    return tf.math.is_finite(tf.reduce_sum(tf.cast(values, at_least_float32(values.dtype))))


def may_count(ceiling: tf.Tensor, best: tf.Tensor) -> tf.Tensor:
    """Tells whether a score up to `ceiling` may get a weight in a row that has the score `best`."""
    best = tf.minimum(best, best.dtype.max)
    return ceiling >= best - tf.abs(best) * ROUNDING - _UNDERFLOW


def limits(
    tiles: KeyTiles, cells: "Cells", known: Mapping[Piece, tf.Tensor], given: Mapping[Piece, Bounds]
) -> list[tf.Tensor]:
    """Returns a floor and a ceiling of each cell's scores, and any ceiling of its gated weights."""
    weights = tiles.softmax.outputs[0]
    shares = {Piece(weights): (tf.zeros([], weights.dtype), tf.ones([], weights.dtype))}
    (low, high), *gates = cells.bounds(tiles.mask, known, {**given, **shares})
    ends = [(low, -math.inf), *((x, math.inf) for x in (high, *(g for _, g in gates)))]
    return [
        tf.cast(
            tf.where(tf.math.is_nan(x), tf.constant(end, x.dtype), x),
            at_least_float32(weights.dtype),
        )
        for x, end in ends
    ]


class Cells:
    """The cells of a tile of scores. Their bounds broadcast to (queries, cells along the keys).

    Args:
        window: The tile.
        key_places: The keys of each cell, in rows. Such a cell has all the tile's queries. Without
            them, each pair of a query and a key is a cell.
    """

    def __init__(
        self,
        window: Window,
        queries: Dimension,
        keys: Dimension,
        key_places: tf.Tensor | None = None,
    ) -> None:
        self._window, self._keys, self._key_places = window, keys, key_places
        self._apart = [queries, keys] if key_places is None else [keys]

    def bounds(
        self, loop: Loop, tiles: Mapping[Piece, tf.Tensor], given: Mapping[Piece, Bounds]
    ) -> list[Bounds]:
        """Bounds a loop's results, from the tiles of some pieces and the bounds of others.

        A given piece without cuts stands for all pieces of its tensor.
        """
        literal = [step for step in loop.steps if step.node.is_constant and not step.cuts]
        constants = [Piece(y) for step in literal for y in step.node.outputs]
        made = self._window.compute(Loop([], constants, literal, []), {})
        tiles = dict(zip(constants, made, strict=True)) | dict(tiles)
        steps = {Piece(y, step.cuts): step for step in loop.steps for y in step.node.outputs}
        found = dict(given)
        for piece, step in steps.items():
            if piece not in tiles:
                data = step.inputs[:1] if step.node.type in _MOVES else step.inputs
                found |= {x: self._of_tile(x, tiles[x]) for x in data if x not in found}
                inputs = [found[x] for x in data]
                found[piece] = given.get(Piece(piece.value)) or self._of_step(step, piece, inputs)
        return [found.get(y) or self._of_tile(y, tiles[y]) for y in loop.results]

    def _of_tile(self, piece: Piece, x: tf.Tensor) -> Bounds:
        dtype = x.dtype
        if not (dtype.is_bool or dtype.is_floating or dtype.is_integer):
            return _unknown(dtype)
        x = tf.cast(x, tf.float64) if dtype.is_integer else x
        bounds = (
            self._by_cell(x, self._window.grouped(piece, self._apart)) if x.shape.rank else (x, x)
        )
        return _within(bounds, dtype) if dtype in (tf.int64, tf.uint64) else bounds

    def _by_cell(self, x: tf.Tensor, view: list[Any]) -> Bounds:
        kept, others = view[1::2], view[::2]
        x = tf.reshape(x, [self._window.span(a) if isinstance(a, Dimension) else a for a in view])
        bounds = x, x
        if not all(isinstance(size, int) and size == 1 for size in others):
            bounds = _reduced(bounds, list(range(0, len(view), 2)))
        shape = [self._window.span(d) if d in kept else 1 for d in self._apart]

        def arranged(y: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.transpose(y) if kept == self._apart[::-1] else y, shape)

        low = arranged(bounds[0])
        bounds = low, low if bounds[1] is bounds[0] else arranged(bounds[1])
        if self._key_places is None or not kept:
            return bounds
        return _reduced(_rising(lambda y: tf.gather(y, self._key_places))(bounds), [1])

    def positions(self, piece: Piece, axis: int) -> Bounds:
        """Bounds where each cell's entries lie along one axis of a piece."""
        axis %= len(piece.value.shape)
        line = Value(piece.value.node, tf.int32, piece.value.shape[axis : axis + 1])
        cuts = frozenset(cut._replace(axis=0) for cut in piece.cuts if cut.axis == axis)
        return self._of_tile(Piece(line, cuts), self._window.positions(piece, axis))

    def _of_step(self, step: Step, piece: Piece, inputs: list[Bounds]) -> Bounds:
        node, dtype = step.node, piece.value.dtype
        if not has_bounds(node):
            return _unknown(dtype)
        if rule := _RULES_IN_CELLS.get(node.type):
            bounds = rule(self, piece, inputs)
        else:
            bounds = _RULES[node.type](*inputs)
        return _within(bounds, dtype) if dtype.is_integer and node.type in _MAY_WRAP else bounds


def _broadcast(_: Cells, piece: Piece, inputs: list[Bounds]) -> Bounds:
    y = piece.value
    return inputs[0] if inputs else (tf.cast(y.node.attrs["number"], _carrier(y.dtype)),) * 2


def _outer_product(_: Cells, piece: Piece, inputs: list[Bounds]) -> Bounds:
    return _RULES["Mul"](*(_cast(x, piece.value.dtype) for x in inputs))


def _counting(cells: Cells, piece: Piece, inputs: list[Bounds]) -> Bounds:
    attrs = piece.value.node.attrs
    low, high = cells.positions(piece, attrs["axis"])
    counts = low + attrs["first"], high + attrs["first"]
    return _RULES["Mul"](_cast(counts, piece.value.dtype), inputs[0])


def _band_part(cells: Cells, piece: Piece, inputs: list[Bounds]) -> Bounds:
    below = _RULES["Sub"](cells.positions(piece, -2), cells.positions(piece, -1))
    zero = (tf.zeros([], tf.float64),) * 2
    sides = (
        _RULES["LogicalOr"](_less(width, zero), _less_equal(distance, width))
        for distance, width in zip((below, _RULES["Neg"](below)), inputs[1:], strict=True)
    )
    outside = (tf.zeros([], _carrier(piece.value.dtype)),) * 2
    return _select(_RULES["LogicalAnd"](*sides), inputs[0], outside)


# These rules come before `_RULES`. They also need the op's result, or where the cells lie in it.
_RULES_IN_CELLS: dict[str, Callable[[Cells, Piece, list[Bounds]], Bounds]] = {
    "Broadcast": _broadcast,
    "Cast": lambda _, piece, inputs: _cast(inputs[0], piece.value.dtype),
    "Contraction": _outer_product,
    "Counting": _counting,
    "MatrixBandPart": _band_part,
}


class Range(NamedTuple):
    """The first and the last position of each cell along one dimension."""

    first: tf.Tensor
    last: tf.Tensor


class RangeCells(Cells):
    """Cells that are ranges of queries and of keys, over all heads and examples of whole tensors.

    Their bounds broadcast as the ranges do. They are tight for what only rises or only falls along
    one of the two, as positions do, and take no more work for a long range than for a short one.
    """

    def __init__(self, size_of: Callable[[Size], Index], ranges: Mapping[Dimension, Range]) -> None:
        """`ranges` has the queries first. An empty range gets bounds that mean nothing."""
        queries, keys = self._ranges = dict(ranges)
        spans: dict[Dimension, tuple[Index, Index]] = {d: (0, size_of(d.size)) for d in ranges}
        super().__init__(Window(size_of, spans, like_xla=False), queries, keys)

    def _by_cell(self, x: tf.Tensor, view: list[Any]) -> Bounds:
        if x.dtype.is_bool:
            return _cast(self._by_cell(tf.cast(x, tf.float32), view), tf.bool)
        low, high = (tf.reshape(y, [-1]) for y in super()._by_cell(x, view))
        least, most = _reduced((low, high), [0])
        if len(kept := view[1::2]) != 1:
            return least, most
        places = [tf.clip_by_value(at, 0, tf.size(low) - 1) for at in self._ranges[kept[0]]]

        def at_ends(line: tf.Tensor, pick: Callable[..., tf.Tensor], otherwise: tf.Tensor) -> Any:
            is_sorted = tf.reduce_all(line[1:] >= line[:-1]) | tf.reduce_all(line[1:] <= line[:-1])
            return tf.where(is_sorted, pick(*(tf.gather(line, at) for at in places)), otherwise)

        return at_ends(low, _minimum, least), at_ends(high, _maximum, most)
