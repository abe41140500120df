"""Rewriting the sums, means and variances over a batch or its positions, so that tiles make them.

Each is taken in two steps. The first gives a *partial total* for each row of each example, and so
is an ordinary op for a tile. The second merges those few numbers, and runs whole. A variance is
merged from the rows' own variances and means, so a large mean does not cancel.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Computation, Node
from bigbird_ckpt.recompute.graphs.copying import Copies, copied_op, new_graph_for, read_copy
from bigbird_ckpt.recompute.graphs.heads import ancestors
from bigbird_ckpt.recompute.graphs.tracing import Trace
from bigbird_ckpt.recompute.runtime.internals import tensor_id

_PARTIAL = "partial_totals"
SUMS: dict[str, Callable[..., tf.Tensor]] = {"Sum": tf.reduce_sum, "Mean": tf.reduce_mean}
_FEW, _MOST_IN_A_RUN = 16, 64  # entries behind one partial total


def is_partial_total(node: Node) -> bool:
    """Tells whether an op makes the result of a first step."""
    return _PARTIAL in node.name.rpartition("/")[2]


def has_totals_over_examples(traced: Trace) -> bool:
    """Tells whether a trace adds up floats along their first axis, as a batch norm does."""
    totals = (op for op in traced.graph.get_operations() if op.type in SUMS)
    arguments = {tensor_id(traced.inputs[number]) for number in traced.activations}
    over_first = (op for op in totals if op.outputs[0].dtype.is_floating and 0 in reduced_axes(op))
    return not arguments.isdisjoint(ancestors(op.inputs[0] for op in over_first))


def read_with_totals(traced: Trace, may_broadcast: bool, axes: Sequence[int]) -> Computation:
    """Reads a trace, in which each total over the batch or over these axes takes two steps."""
    with new_graph_for(traced, copies := Copies()) as ops:
        for op in ops:
            if not (op.outputs and tensor_id(op.outputs[0]) in copies):
                inputs = [copies[tensor_id(x)] for x in op.inputs]
                with tf.name_scope(f"{op.name}/"):
                    totals = _in_two_steps(op, inputs, axes) if op.type in SUMS else {}
                copies |= totals or copied_op(op, inputs)
        return read_copy(traced, copies, may_broadcast)


def reduced_axes(op: tf.Operation) -> list[int]:
    """Lists the axes of one of the `SUMS`, or none if they are unknown."""
    named, rank = tf.get_static_value(op.inputs[1]), op.inputs[0].shape.rank
    return [] if named is None or not rank else sorted({int(axis) % rank for axis in named.flat})


def _centred_means(mean: tf.Operation) -> dict[tf.Operation, int]:
    """Finds the means of `x - stop_gradient(mean)` and of its square, each with its power.

    `tf.nn.moments` makes its variance of those.
    """
    if mean.type != "Mean" or not mean.get_attr("keep_dims"):
        return {}

    def readers(ops: Iterable[tf.Operation], kind: str) -> list[tf.Operation]:
        return [x for op in ops for x in op.outputs[0].consumers() if x.type == kind]

    stopped = readers([mean], "StopGradient")
    differences, squares = (
        [op for op in readers(stopped, kind) if op.inputs[0] is mean.inputs[0]]
        for kind in ("Sub", "SquaredDifference")
    )
    by_power = {1: differences, 2: squares + readers(differences, "Square")}
    found = {op: power for power, ops in by_power.items() for op in readers(ops, "Mean")}
    return {op: power for op, power in found.items() if reduced_axes(op) == reduced_axes(mean)}


def _in_runs(x: tf.Tensor, axis: int) -> tf.Tensor | None:
    """Divides an axis into two, if its length has a divisor that is worth it."""
    divisors = (n for n in range(_MOST_IN_A_RUN, 1, -1) if (x.shape[axis] or 1) % n == 0)
    if (size := next((n for n in divisors if n < x.shape[axis]), None)) is None:
        return None
    shape = keras.ops.shape(x)
    return tf.reshape(x, [*shape[:axis], shape[axis] // size, size, *shape[axis + 1 :]])


def _in_two_steps(op: tf.Operation, inputs: list[tf.Tensor], tiled: Sequence[int]) -> Copies:
    """Returns the copy of a reduction's result, with those of the means around it, or none."""
    x, reduced, dtype = inputs[0], reduced_axes(op), op.outputs[0].dtype
    inner = [axis for axis in reduced if axis not in (0, *tiled)]
    if not dtype.is_floating or len(inner) == len(reduced):
        return {}
    kept, outer = keras.ops.shape(x), [axis for axis in reduced if axis not in inner]
    is_few = math.prod(x.shape[axis] or _FEW for axis in inner) < _FEW
    if is_few and (along := outer[-1]) and (runs := _in_runs(x, along)) is not None:
        x, inner = runs, sorted([along + 1, *(axis + (axis > along) for axis in inner)])
    if all(x.shape[axis] == 1 for axis in inner):
        return {}
    x, centred = tf.cast(x, tf.float32) if dtype.size < 4 else x, _centred_means(op)
    rows = [SUMS[op.type](x, inner, keepdims=True)]
    if centred:
        squares = tf.math.squared_difference(x, tf.stop_gradient(rows[0]))
        rows.append(tf.reduce_mean(squares, inner, keepdims=True))
    rows = tf.unstack(tf.stack(rows, -1, name=_PARTIAL), axis=-1)
    totals = {op: SUMS[op.type](rows[0], outer, keepdims=True)}
    for mean, power in centred.items():
        if power == 1:
            totals[mean] = totals[op] - tf.stop_gradient(totals[op])
        else:  # `moved` is zero, but gives the sum the right derivatives of every order.
            shift, moved = (
                tf.stop_gradient(rows[0] - totals[op]),
                rows[0] - tf.stop_gradient(rows[0]),
            )
            totals[mean] = tf.reduce_mean(rows[1] + shift * (shift + 2 * moved), outer, True)
    copies = Copies()
    for old, total in totals.items():
        shape = [1 if axis in reduced else n for axis, n in enumerate(kept)]
        if not old.get_attr("keep_dims"):
            shape = [n for axis, n in enumerate(kept) if axis not in reduced]
        copies[tensor_id(old.outputs[0])] = y = tf.cast(tf.reshape(total, shape), dtype)
        y.set_shape(old.outputs[0].shape)
    return copies
