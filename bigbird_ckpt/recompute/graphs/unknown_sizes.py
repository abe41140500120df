"""Bounding the size of a tensor whose shape depends on the data, as after `tf.boolean_mask`.

An op that selects from a tensor of known shape is taken to select all of it. That gives a *length*,
which stands in for each unknown size in what follows.
"""

import math
from typing import NamedTuple

import tensorflow as tf

_SLICES = ("Slice", "StridedSlice")
_PAIRING = ("MatMul", "Einsum")  # in the names of ops that may pair two lengths, as attention does
_BOUNDS = "_bigbird_ckpt_bounds"


class Bound(NamedTuple):
    """The most entries of a tensor, and its length. A shape has the bound of its own tensor."""

    entries: int = 0
    length: int = 0


def known_entries(x: tf.Tensor) -> int:
    """Multiplies those of a tensor's sizes that are known."""
    return math.prod(filter(None, x.shape)) if x.shape.rank is not None else 1


def _selected_length(y: tf.Tensor, most: int) -> int:
    source = y.op.inputs[0].shape if y.op.type in _SLICES else tf.TensorShape(None)
    if y.shape.rank is not None and source.rank == y.shape.rank:
        return max(size or 0 for size, own in zip(source, y.shape, strict=True) if own is None)
    return most if y.op.type == "Where" else most // known_entries(y)


def _bound(y: tf.Tensor, given: list[Bound]) -> Bound | None:
    most = max((x.entries for x in given), default=0)
    length = max((x.length for x in given), default=0)
    if y.shape.is_fully_defined():
        is_size = y.dtype.is_integer and y.shape.rank < 2 and length
        return Bound(most, length) if is_size else None
    unknown = 0 if y.shape.rank is None else y.shape.as_list().count(None)
    if y.op.type == "Reshape" and unknown == 1:
        return Bound(given[0].entries, given[0].entries // known_entries(y))
    length = length or _selected_length(y, most)
    if unknown == 1 or (unknown and any(word in y.op.type for word in _PAIRING)):
        return Bound(known_entries(y) * length ** min(unknown, 2), length)
    return Bound(most, length)


def bound_of(x: tf.Tensor) -> Bound:
    """Returns a symbolic tensor's bound. One of known shape has its own entries, and no length."""
    if x.shape.is_fully_defined():
        return Bound(x.shape.num_elements())
    if not hasattr(x, _BOUNDS):
        for op in x.graph.get_operations():
            for y in (y for y in op.outputs if not hasattr(y, _BOUNDS)):
                given = [getattr(z, _BOUNDS, None) or Bound(known_entries(z)) for z in op.inputs]
                setattr(y, _BOUNDS, _bound(y, given))
    return getattr(x, _BOUNDS)


def largest_shape(x: tf.Tensor) -> list[int]:
    """Fills in a tensor's unknown sizes so that it has about as many entries as its bound."""
    unknown = x.shape.as_list().count(None)
    size = round((bound_of(x).entries / known_entries(x)) ** (1 / unknown)) if unknown else 0
    return [max(size, 1) if n is None else n for n in x.shape]
