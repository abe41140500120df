"""Following the arithmetic on shapes, so that a reshape of unknown sizes can be understood."""

import operator
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Node, Size, product

SMALL = 64  # entries; no shape or list of axes is longer

_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    "AddV2": operator.add,
    "FloorMod": operator.mod,
    "Maximum": max,
    "Minimum": min,
    "Sub": operator.sub,
}


class _Unknown(Exception):
    pass


def entries_of(node: Node, result: tf.Tensor) -> np.ndarray | None:
    """Returns the `Size`s in an op's result, or None if they depend on more than shapes.

    It is None too where the op's integers would wrap around, or where the op would fail.
    """
    count = result.shape.num_elements()
    if result.dtype not in (tf.int32, tf.int64) or count is None or count > SMALL:
        return None
    try:
        entries = np.array(_evaluate(node, result), object).reshape(result.shape)
    except (_Unknown, IndexError, ZeroDivisionError):
        return None
    fits = all(result.dtype.min <= size.factor <= result.dtype.max for size in entries.flat)
    return entries if fits else None


def can_fold(node: Node) -> bool:
    """Tells whether the entries of an op's result are sure to be the values that it computes.

    A product of unknown sizes may wrap around. Its entries still describe a shape, because an op
    would fail on one that has wrapped, but its values are left to the op.
    """
    if node.type in ("Const", "Shape", "Size"):
        return True
    is_arithmetic = node.type in ("Cast", "FloorDiv", "Mul", "Prod")
    return all(
        x.node.type == "Entries" and not (is_arithmetic and x.integers() is None)
        for x in node.inputs
    )


def _number(size: Size) -> int:
    if size.known is None:
        raise _Unknown
    return size.known


def _combined(op_type: str, a: Size, b: Size) -> Size:
    if op_type == "FloorDiv":
        return a.divided_by(b) or Size(_number(a) // _number(b))
    if (op_type in ("Maximum", "Minimum") and a == b) or (op_type == "AddV2" and b.factor == 0):
        return a
    return Size(_ON_NUMBERS[op_type](_number(a), _number(b)))


def _evaluate(node: Node, result: tf.Tensor) -> object:
    if node.type == "Const":
        return [Size(int(entry)) for entry in tf.make_ndarray(node.attrs["value"].tensor).flat]
    if node.type == "Shape":
        return node.inputs[0].shape
    if node.type == "Size":
        return product(node.inputs[0].shape)
    given = [x.entries for x in node.inputs if x.entries is not None]
    if len(given) < len(node.inputs) or any(x.ndim > 1 for x in given):
        raise _Unknown
    match node.type:
        case "Cast" | "ExpandDims" | "Reshape" | "Squeeze":
            return given[0]
        case "Pack" if result.shape.rank == 1:
            return [x.item() for x in given]
        case "ConcatV2":
            return np.concatenate(given[:-1])
        case "Unpack":
            return given[0][result.value_index]
        case "GatherV2" if all(_number(place) >= 0 for place in given[1].flat):
            return [given[0][_number(place)] for place in given[1].flat]
        case "Prod" if result.shape.num_elements() == 1:
            return product(given[0].flat)
        case "Mul":
            return given[0] * given[1]
        case "Slice":
            begin, size = (_number(x[0]) for x in given[1:])
            return given[0][begin : None if size < 0 else begin + size]
        case "Range":
            return [Size(entry) for entry in range(*(_number(x.item()) for x in given))]
        case "StridedSlice" if len(given[1]) == 1 and not (
            node.attrs["new_axis_mask"].i or node.attrs["ellipsis_mask"].i
        ):
            begin, end, stride = (_number(x[0]) for x in given[1:])
            if node.attrs["shrink_axis_mask"].i:
                return given[0][begin]
            first = None if node.attrs["begin_mask"].i else begin
            return given[0][first : None if node.attrs["end_mask"].i else end : stride]
        case op_type if op_type in ("FloorDiv", *_ON_NUMBERS):
            return [_combined(op_type, a, b) for a, b in np.broadcast(*given)]  # type: ignore[arg-type]
    raise _Unknown
