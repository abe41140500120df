"""Bounding a mask over each tile of keys, without computing it for every pair of positions.

Each tensor is replaced by its least and its greatest entry in each tile, and each op by what it
does to such intervals. So finding the tiles near a sliding window costs about as much as they do.
"""

import functools
from collections.abc import Callable, Mapping

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import ONE, Node, Value
from bigbird_ckpt.recompute.graphs.cuts import Dimension, Loop, Piece, Step
from bigbird_ckpt.recompute.tiling.tile_ops import Window

# The least and the greatest entry: scalars, or one for each tile of keys. False is below True.
Bounds = tuple[tf.Tensor, tf.Tensor]


class _Unbounded(Exception):
    pass


def _least(*values: tf.Tensor) -> tf.Tensor:
    return functools.reduce(tf.logical_and if values[0].dtype.is_bool else tf.minimum, values)


def _greatest(*values: tf.Tensor) -> tf.Tensor:
    return functools.reduce(tf.logical_or if values[0].dtype.is_bool else tf.maximum, values)


def _at_corners(function: Callable[..., tf.Tensor]) -> Callable[..., Bounds]:
    """For a function that is monotonic in each argument while the other is held."""

    def rule(a: Bounds, b: Bounds) -> Bounds:
        corners = [function(x, y) for x in a for y in b]
        return _least(*corners), _greatest(*corners)

    return rule


def _equal(a: Bounds, b: Bounds) -> Bounds:
    if a[0].dtype.is_bool:
        a, b = _cast(a, tf.int32), _cast(b, tf.int32)
    return (a[0] >= b[1]) & (a[1] <= b[0]), (a[0] <= b[1]) & (b[0] <= a[1])


def _negation(a: Bounds) -> Bounds:
    return ~a[1], ~a[0]


def _select(condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    low, high = ([tf.where(c, x, y) for c in condition] for x, y in zip(a, b, strict=True))
    return _least(*low), _greatest(*high)


def _cast(a: Bounds, dtype: tf.DType) -> Bounds:
    source = a[0].dtype
    if dtype.is_bool and not source.is_bool:
        return _negation(_equal(a, (tf.zeros([], source),) * 2))
    if dtype.is_integer and not (source.is_bool or dtype.size >= max(source.size, 4)):
        raise _Unbounded
    return tf.cast(a[0], dtype), tf.cast(a[1], dtype)


def _divide(a: Bounds, b: Bounds, function: Callable[..., tf.Tensor]) -> Bounds:
    known = [tf.get_static_value(x) for x in b]
    if known[0] is None or known[1] is None or known[0].min() <= 0:
        raise _Unbounded
    return _at_corners(function)(a, b)


_RULES: dict[str, Callable[..., Bounds]] = {
    **dict.fromkeys(["Broadcast", "Reshaped", "StopGradient", "StridedSlice"], lambda a, *_: a),
    "AddV2": _at_corners(tf.add),
    "Sub": _at_corners(tf.subtract),
    "Mul": _at_corners(tf.multiply),
    "Minimum": _at_corners(tf.minimum),
    "Maximum": _at_corners(tf.maximum),
    "LogicalAnd": _at_corners(tf.logical_and),
    "LogicalOr": _at_corners(tf.logical_or),
    "Less": _at_corners(tf.less),
    "LessEqual": _at_corners(tf.less_equal),
    "Greater": _at_corners(tf.greater),
    "GreaterEqual": _at_corners(tf.greater_equal),
    "Abs": lambda a: (_greatest(a[0], -a[1], 0 * a[0]), _greatest(-a[0], a[1])),
    "Equal": _equal,
    "FloorDiv": lambda a, b: _divide(a, b, tf.math.floordiv),
    "LogicalNot": _negation,
    "Neg": lambda a: (-a[1], -a[0]),
    "NotEqual": lambda a, b: _negation(_equal(a, b)),
    "RealDiv": lambda a, b: _divide(a, b, tf.realdiv),
    "SelectV2": _select,
    "Tanh": lambda a: (tf.tanh(a[0]), tf.tanh(a[1])),
    "Transpose": lambda a, _: a,
}


class _Bounder:
    def __init__(self, window: Window, keys: Dimension, key_places: tf.Tensor) -> None:
        self._window, self._keys, self._key_places = window, keys, key_places

    def of_tensor(self, x: tf.Tensor, key_axis: int | None) -> Bounds:
        if x.shape.rank == 0:
            return x, x
        if x.dtype.is_unsigned or not (
            x.dtype.is_bool or x.dtype.is_floating or x.dtype.is_integer
        ):
            raise _Unbounded
        pair = (tf.reduce_all, tf.reduce_any) if x.dtype.is_bool else (tf.reduce_min, tf.reduce_max)
        low, high = (f(x, [a for a in range(x.shape.rank) if a != key_axis]) for f in pair)
        if key_axis is None:
            return low, high
        places = self._key_places
        return pair[0](tf.gather(low, places), 1), pair[1](tf.gather(high, places), 1)

    def key_axis(self, piece: Piece) -> int | None:
        cut = next((cut for cut in piece.cuts if cut.dimension is self._keys), None)
        if cut and (cut.step != ONE or piece.value.shape[cut.axis] != self._keys.size):
            raise _Unbounded
        return None if cut is None else cut.axis

    def _positions(self, piece: Piece, axis: int) -> Bounds:
        axis %= len(piece.value.shape)
        if not any(cut.axis == axis for cut in piece.cuts):
            raise _Unbounded
        places = tf.reshape(self._window.positions(piece, axis), [-1])
        return self.of_tensor(places, 0 if self.key_axis(piece) == axis else None)

    def of_step(self, step: Step, inputs: list[Bounds]) -> Bounds:
        node, piece = step.node, Piece(step.node.outputs[0], step.cuts)
        dtype = piece.value.dtype
        match node.type:
            case "Broadcast" if not inputs:
                return (tf.cast(node.attrs["number"], dtype),) * 2
            case "Cast":
                return _cast(inputs[0], dtype)
            case "Counting":
                first = (tf.constant(node.attrs["first"]),) * 2
                counts = _RULES["AddV2"](self._positions(piece, node.attrs["axis"]), first)
                return _RULES["Mul"](_cast(counts, dtype), inputs[0])
            case "MatrixBandPart":
                below = _RULES["Sub"](self._positions(piece, -2), self._positions(piece, -1))
                lower, upper = (tf.cast(width[0], tf.int32) for width in inputs[1:])
                low, high = (
                    ((lower < 0) | (a <= lower)) & ((upper < 0) | (-b <= upper))
                    for a, b in (below[::-1], below)
                )
                return _select((low, high), inputs[0], (tf.zeros([], dtype),) * 2)
        if node.type not in _RULES:
            raise _Unbounded
        return _RULES[node.type](*inputs)


def upper_bounds(
    window: Window,
    loop: Loop,
    whole: Mapping[Value, tf.Tensor],
    constants: Mapping[Node, int],
    keys: Dimension,
    key_places: tf.Tensor,
) -> list[tf.Tensor] | None:
    """Bounds each of a loop's results from above, or returns None if an op has no rule.

    Args:
        window: Some queries, with all the keys.
        constants: Numbers that fill the results of some ops.
        key_places: The keys of each tile, in rows.
    """
    bounder = _Bounder(window, keys, key_places)
    try:
        bounds = {
            piece: bounder.of_tensor(x, bounder.key_axis(piece))
            for piece, x in window.read(loop, whole).items()
        }
        literal = [step for step in loop.steps if step.node.is_constant and not step.cuts]
        pieces = [Piece(y) for step in literal for y in step.node.outputs]
        values = window.compute(Loop([], pieces, literal, []), {})
        bounds |= {
            piece: bounder.of_tensor(x, None) for piece, x in zip(pieces, values, strict=True)
        }
        for step in loop.steps:
            piece = Piece(step.node.outputs[0], step.cuts)
            if step.node in constants:
                bounds[piece] = (tf.cast(constants[step.node], piece.value.dtype),) * 2
            elif piece not in bounds:
                bounds[piece] = bounder.of_step(step, [bounds[x] for x in step.inputs])
    except _Unbounded:
        return None
    return [bounds[piece][1] for piece in loop.results]
