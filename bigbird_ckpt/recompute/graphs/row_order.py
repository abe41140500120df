"""Rewriting a trace so that every op on a head's wide tensors treats each row by itself.

A *row* is what a tensor holds for one position, along its last axis.

Where the trace selects wide rows, as `logits[:, :-1]` does, the new one selects the narrow rows and
widens only those. Where it adds up all their entries, the new one first adds up each row.
"""

import math
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.axes import ELEMENTWISE
from bigbird_ckpt.recompute.graphs.computation import Computation, NotTileable
from bigbird_ckpt.recompute.graphs.copying import (
    Copies,
    copied_op,
    new_graph_for,
    read_copy,
    remade,
)
from bigbird_ckpt.recompute.graphs.heads import (
    ancestors,
    enlarges,
    kernel_of,
    wide_tensors,
    width_of,
)
from bigbird_ckpt.recompute.graphs.reading import read_graph
from bigbird_ckpt.recompute.graphs.simplifying import MATRIX_PRODUCTS
from bigbird_ckpt.recompute.graphs.surrogates import is_redirection
from bigbird_ckpt.recompute.graphs.totals import SUMS, reduced_axes
from bigbird_ckpt.recompute.graphs.tracing import Trace
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.internals import tensor_id

_SELECTIONS = ("GatherNd", "GatherV2", "Slice", "Split", "SplitV", "StridedSlice", "Unpack")
_RESHAPES = ("ExpandDims", "Reshape", "Squeeze")
_BY_ROW = (*ELEMENTWISE, "BiasAdd", "Identity", "LogSoftmax", "Softmax")


def read_by_rows(traced: Trace, may_broadcast: bool) -> Computation:
    """Reads a trace. Each head of which it returns only narrow results is rewritten and marked."""
    graph, inputs, outputs = traced.graph, traced.inputs, traced.outputs
    returned = set(map(tensor_id, outputs))
    heads = (
        head.tensors
        for head in wide_tensors(ancestors(outputs))
        if not any(map(enlarges, head.products))
    )
    wide = {key for tensors in heads if returned.isdisjoint(tensors) for key in tensors}
    if not wide:
        return read_graph(graph, inputs, outputs, traced.activations, may_broadcast)
    rewriter = _Rewriter(wide, internals.in_xla_context())
    with new_graph_for(traced, rewriter.copies) as ops:
        for op in ops:
            try:
                rewriter.add(op)
            except ValueError as error:  # from TensorFlow's check of the new shapes
                raise NotTileable(f"its op {op.name!r} cannot be done row by row") from error
        computation = read_copy(traced, rewriter.copies, may_broadcast)
    for node in (node for node in computation.nodes if node.name in rewriter.wide_names):
        node.outputs[0].is_wide = True
    return computation


def _constant_axes(x: tf.Tensor, rank: int) -> list[int] | None:
    axes = tf.get_static_value(x)
    return None if axes is None else [int(axis) % rank for axis in axes.flat]


def _data_input(op: tf.Operation) -> int:
    return int(op.type == "Split")


def _moves_rows(y: tf.Tensor) -> bool:
    """Tells whether each row of a tensor is a row of its op's input."""
    op, x = y.op, y.op.inputs[_data_input(y.op)]
    if not (y.shape.rank and (rank := x.shape.rank) and 0 < width_of(x) == width_of(y)):
        return False
    match op.type:
        case "GatherNd":
            return 0 < width_of(op.inputs[1]) < rank
        case "GatherV2":
            return (_constant_axes(op.inputs[2], rank) or [rank])[0] < rank - 1
        case "Transpose":
            return (_constant_axes(op.inputs[1], rank) or [0])[-1] == rank - 1
        case "Unpack":
            return bool(op.get_attr("axis") % rank < rank - 1)
        case "StridedSlice":
            strides, shrunk = tf.get_static_value(op.inputs[3]), op.get_attr("shrink_axis_mask")
            if strides is None or op.get_attr("new_axis_mask"):
                return False
            names_last = len(strides) == rank or op.get_attr("ellipsis_mask")
            return not names_last or (strides[-1] == 1 and not shrunk >> (len(strides) - 1))
    return op.type in (*_SELECTIONS, *_RESHAPES)


def _kernel_axes(y: tf.Tensor) -> str | None:
    """For a product that widens each row, names its kernel's axes: i is summed over, j is new."""
    op = y.op
    if kernel_of(y) is not op.inputs[-1]:
        return None
    if op.type in MATRIX_PRODUCTS:
        flips_rows, flips_kernel = map(op.get_attr, MATRIX_PRODUCTS[op.type])
        return None if flips_rows else "ji" if flips_kernel else "ij"
    rows, kernel, result = op.get_attr("equation").decode().replace("->", ",").split(",")
    orders = {rows[-1] + result[-1]: "ij", result[-1] + rows[-1]: "ji"}
    return orders.get(kernel) if rows[:-1] == result[:-1] else None


class _Rewriter:
    """Copies ops into the current graph.

    Args:
        wide: The ids of the wide tensors among theirs.
        like_xla: Whether XLA will compile the tiles, and so must know how many there are.
    """

    def __init__(self, wide: set[int], like_xla: bool) -> None:
        self._wide, self._like_xla = wide, like_xla
        self.copies: Copies = {}
        self.wide_names: set[str] = set()
        self._selected: dict[tuple[int, int], tf.Tensor] = {}

    def _copy(self, x: tf.Tensor) -> tf.Tensor:
        return self.copies[tensor_id(x)]

    def _leading(self, x: tf.Tensor) -> list[Any]:
        return list(keras.ops.shape(self._copy(x))[:-1])

    def _marked(self, x: tf.Tensor, copy: tf.Tensor) -> tf.Tensor:
        self.wide_names.update([copy.op.name] if tensor_id(x) in self._wide else [])
        return copy

    def add(self, op: tf.Operation) -> None:
        """Copies an op whose inputs have been copied."""
        wide = [x for x in op.inputs if tensor_id(x) in self._wide]
        with tf.name_scope("rows/"):
            results = self._rewritten(op) if wide else None
        if results is None:
            self.copies |= copied_op(op, list(map(self._copy, op.inputs)))
        for y, result in zip(op.outputs, results or (), strict=False):
            self.copies[tensor_id(y)] = result
            result.set_shape(y.shape)
        for y in (y for y in op.outputs if tensor_id(y) in self.copies):
            self._marked(y, self._copy(y))

    def _rewritten(self, op: tf.Operation) -> list[tf.Tensor] | None:
        if op.type in _SELECTIONS and all(map(_moves_rows, op.outputs)):
            may_vary = op.type.startswith("Gather") and not op.inputs[1].shape.is_fully_defined()
            if not (may_vary and self._like_xla):
                source = op.inputs[_data_input(op)]
                return [self._rows_of(source, rows) for rows in self._moved_numbers(op)]
        if op.type in SUMS and (rank := op.inputs[0].shape.rank):
            axes = reduced_axes(op)
            if rank - 1 in axes and len(axes) > 1:
                return [self._in_two_steps(op, axes)]
        return None

    def _in_two_steps(self, op: tf.Operation, axes: list[int]) -> tf.Tensor:
        """Sums of 16-bit rows are not rounded before they are added up."""
        x, reduce = op.inputs[0], SUMS[op.type]
        is_short = x.dtype in (tf.float16, tf.bfloat16)
        entries = self._marked(x, tf.cast(self._copy(x), tf.float32 if is_short else x.dtype))
        by_row = reduce(entries, -1, keepdims=True)
        return tf.cast(reduce(by_row, axes, keepdims=op.get_attr("keep_dims")), x.dtype)

    def _moved_numbers(self, op: tf.Operation) -> list[tf.Tensor]:
        """For each result of an op that moves rows, says which of its input's rows it has."""
        inputs, leading = (
            list(map(self._copy, op.inputs)),
            self._leading(op.inputs[_data_input(op)]),
        )
        numbers = tf.reshape(tf.range(math.prod(leading)), [*leading, 1])
        if op.type == "Slice":
            return [tf.slice(numbers[..., 0], inputs[1][:-1], inputs[2][:-1])]
        inputs[_data_input(op)] = numbers
        return [tf.squeeze(y, -1) for y in remade(op, inputs, tf.int32)]

    def _rows_of(self, x: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """Returns the rows of `x` that have these numbers, made from no more than they need."""
        if (key := (tensor_id(x), tensor_id(rows))) not in self._selected:
            self._selected[key] = self._marked(x, self._select(x, rows))
        return self._selected[key]

    def _select(self, x: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        op = x.op
        if tensor_id(x) in self._wide:
            if op.type in _BY_ROW or is_redirection(op):
                return remade(op, [self._operand(y, x, rows) for y in op.inputs])[0]
            if axes := _kernel_axes(x):
                narrow, kernel = self._rows_of(op.inputs[0], rows), self._copy(op.inputs[1])
                narrow.set_shape([*narrow.shape[:-1], min(kernel.shape)])
                return tf.einsum(f"...i,{axes}->...j", narrow, kernel)
            if _moves_rows(x):
                if op.type not in _RESHAPES:
                    rows = tf.gather(tf.reshape(self._moved_numbers(op)[x.value_index], [-1]), rows)
                return self._rows_of(op.inputs[_data_input(op)], rows)
        return _gathered(self._copy(x), rows)

    def _operand(self, x: tf.Tensor, result: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """Returns what these rows of an element-wise op's result need of one of its inputs."""
        if x.shape.rank is not None and all(size == 1 for size in x.shape[:-1]):
            return self._copy(x) if x.shape.rank < 2 else tf.reshape(self._copy(x), [-1])
        leading, own = self._leading(result), self._leading(x)
        if tensor_id(x) not in self._wide or x.shape[:-1].as_list() != result.shape[:-1].as_list():
            numbers = tf.broadcast_to(tf.reshape(tf.range(math.prod(own)), own), leading)
            rows = tf.gather(tf.reshape(numbers, [-1]), rows)
        return self._rows_of(x, rows)


def _gathered(x: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.reshape(x, [-1, keras.ops.shape(x)[-1]]), rows)
