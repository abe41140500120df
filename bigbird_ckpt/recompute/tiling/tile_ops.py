"""Running the ops of a traced computation on one tile."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.axes import CROSS_ENTROPIES, can_fail
from bigbird_ckpt.recompute.graphs.computation import ONE, Computation, Node, Size, Value, product
from bigbird_ckpt.recompute.graphs.cuts import Cut, Dimension, Loop, Piece, Step
from bigbird_ckpt.recompute.graphs.surrogates import redirected
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.placement import uses_gpu_kernels
from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.recompute.tiling import device_integers, neighbour_ops
from bigbird_ckpt.recompute.tiling.dropout_runs import Mask
from bigbird_ckpt.recompute.tiling.faults import (
    indexed_axis,
    invalid_entries,
    valid_witness,
    witness_after,
)
from bigbird_ckpt.recompute.tiling.tiles import at_least_float32

_WIDEST_ENTRY = tf.complex128


def multiply(numbers: Iterable[Index]) -> Index:
    """Returns the product, with no more ops than it needs."""
    numbers = list(numbers)
    known = math.prod(n for n in numbers if isinstance(n, int))
    factors = [n for n in numbers if not isinstance(n, int)] + ([] if known == 1 else [known])
    return functools.reduce(operator.mul, factors) if factors else 1


def size_reader(
    computation: Computation, whole: Mapping[Value, tf.Tensor]
) -> Callable[[Size], Index]:
    """Returns a function that reads sizes off the tensors that their symbols stand for."""

    @functools.cache
    def symbol(number: int) -> tf.Tensor:
        value, axis = computation.sources[number]
        return computation.derived(number, tf.shape(whole[value])[axis])

    return functools.cache(lambda size: multiply([size.factor, *map(symbol, size.symbols)]))


def _reshaped(x: tf.Tensor, shape: Sequence[Index]) -> tf.Tensor:
    is_known = all(isinstance(size, int) for size in shape)
    return x if is_known and x.shape == shape else tf.reshape(x, shape)


def with_slice(x: tf.Tensor, corner: Any, part: tf.Tensor) -> tf.Tensor:
    """Writes a part into a tensor, in place if nothing else reads that.

    TensorFlow's scatter ops would copy the whole tensor on a CPU.
    """
    if internals.in_xla_context():
        return internals.dynamic_update_slice(x, part, tf.convert_to_tensor(corner))
    row, together = x.shape[-1], _WIDEST_ENTRY.size // x.dtype.size
    is_whole_row = row and row == part.shape[-1] and x.dtype.is_floating and not has_accelerator()
    if is_whole_row and together > 1 and row % together == 0:
        # The kernel takes its time for each entry, whatever that entry's size.
        fewer = ([*keras.ops.shape(y)[:-1], row // together, together] for y in (x, part))
        wide = [tf.bitcast(y, _WIDEST_ENTRY) for y in map(tf.reshape, (x, part), fewer)]
        changed = tf.bitcast(with_slice(wide[0], corner, wide[1]), x.dtype)
        return tf.reshape(changed, keras.ops.shape(x))
    end, strides = corner + tf.shape(part), [1] * part.shape.rank
    return tf.raw_ops.TensorStridedSliceUpdate(
        input=x, begin=corner, end=end, strides=strides, value=part
    )


def _scatter_dtype(dtype: tf.DType) -> tf.DType:
    """Outside XLA, a GPU scatters neither 16-bit floats, booleans nor short integers."""
    if dtype.is_complex:
        return dtype
    return at_least_float32(dtype) if dtype.is_floating else tf.int64


class Window:
    """One tile of a loop: where it lies in each tensor, and how to compute it.

    On a GPU's own kernels, an int32 piece that has cuts is carried as int64 from `take` or `read`,
    through `compute`, to `put`. A window without spans computes whole results, in their own dtypes.

    Args:
        size_of: What `size_reader` returns for the tensors that the loop takes.
        spans: The tile's first place and its size along each dimension that it does not cover.
        like_xla: Whether the plain computation would draw its random numbers under XLA.

    Attributes:
        faults: The witness of each op that was computed so far and may have met an invalid input.
        handed, carried: For each recurrent op, what the tile before has given it, and its carry.
        is_first: If the window is a tile of time, whether the ops start from their own inputs.
    """

    def __init__(
        self,
        size_of: Callable[[Size], Index],
        spans: Mapping[Dimension, tuple[Index, Index]],
        like_xla: bool,
    ) -> None:
        self.size_of, self._spans, self._like_xla = size_of, spans, like_xla
        self.faults: dict[Node, tf.Tensor] = {}
        self.handed: dict[Node, list[tf.Tensor]] = {}
        self.carried: dict[Node, list[tf.Tensor]] = {}
        self.is_first: tf.Tensor | None = None
        self._is_on_gpu = uses_gpu_kernels()
        self._places = functools.cache(self._number_places)
        self._length = functools.cache(self._axis_length)

    def cuts(self, piece: Piece) -> list[Cut]:
        """Lists the cuts that leave something out, the outermost first."""
        cuts = (cut for cut in piece.cuts if cut.dimension in self._spans)
        return sorted(cuts, key=lambda c: (c.axis, -len(c.step.symbols), -c.step.factor))

    def _axis_length(self, size: Size, dimensions: tuple[Dimension, ...]) -> Index:
        rest = size.divided_by(product(d.size for d in dimensions)) or ONE
        return multiply([self.size_of(rest), *(self._spans[d][1] for d in dimensions)])

    def shape(self, piece: Piece) -> list[Index]:
        """Returns the shape that a piece has in this tile."""
        cuts = self.cuts(piece)
        return [
            self._length(size, tuple(cut.dimension for cut in cuts if cut.axis == axis))
            for axis, size in enumerate(piece.value.shape)
        ]

    def _split_axes(
        self, total: Size, cuts: Iterable[tuple[Dimension, Size]]
    ) -> list[tuple[Size, Size, Dimension | None]]:
        """Views `total` entries as axes, given each dimension's stride from the outermost on.

        Each axis has a size, a stride, and the dimension that cuts it, if any. Every second does.
        """
        axes: list[tuple[Size, Size, Dimension | None]] = []
        for dimension, stride in cuts:
            block = dimension.size * stride
            axes += [
                (total.divided_by(block) or ONE, block, None),
                (dimension.size, stride, dimension),
            ]
            total = stride
        return [*axes, (total, ONE, None)]

    def _number_places(
        self, total: Size, cuts: tuple[tuple[Dimension, Size], ...], is_wide: bool
    ) -> tf.Tensor:
        """Numbers the tile's entries among `total`, in the shape that `_split_axes` gives."""

        def typed(x: Index) -> Index:
            return tf.cast(x, tf.int64) if is_wide and not isinstance(x, int) else x

        axes = [
            (self._spans[dimension][1] if dimension else self.size_of(size), stride)
            for size, stride, dimension in self._split_axes(total, cuts)
        ]
        known = np.zeros([1] * len(axes), np.int64 if is_wide else np.int32)
        terms: list[Index] = []
        for place, (count, stride) in enumerate(axes):
            shape, step = [-1 if a == place else 1 for a in range(len(axes))], self.size_of(stride)
            if isinstance(count, int) and (count == 1 or isinstance(step, int)):
                known = known + np.arange(count, dtype=np.int32).reshape(shape) * (
                    count > 1 and step
                )
            else:
                places = tf.range(typed(count), dtype=known.dtype)
                terms.append(multiply([tf.reshape(places, shape), typed(step)]))
        starts = [
            multiply([typed(self._spans[d][0]), typed(self.size_of(stride))]) for d, stride in cuts
        ]
        return functools.reduce(operator.add, [*starts, *terms, tf.constant(known)])

    def positions(self, piece: Piece, axis: int) -> tf.Tensor:
        """Returns where the tile's entries lie along an axis, shaped to broadcast against it."""
        return self._positions(piece, axis, is_wide=False)

    def _positions(self, piece: Piece, axis: int, is_wide: bool) -> tf.Tensor:
        axis %= len(piece.value.shape)
        cuts = tuple((cut.dimension, cut.step) for cut in self.cuts(piece) if cut.axis == axis)
        places = self._places(piece.value.shape[axis], cuts, is_wide)
        return tf.reshape(places, [-1] + [1] * (len(piece.value.shape) - axis - 1))

    def _rows(self, piece: Piece) -> tuple[list[Index], tf.Tensor]:
        """Views a tensor as rows that no cut divides. Returns that shape, and the tile's rows."""
        row = piece.stride(self.cuts(piece)[-1])
        count = product(piece.value.shape).divided_by(row) or ONE
        cuts = tuple(
            (c.dimension, piece.stride(c).divided_by(row) or ONE) for c in self.cuts(piece)
        )
        return [self.size_of(count), self.size_of(row)], self._places(count, cuts, self._is_on_gpu)

    def _box(self, piece: Piece) -> tuple[list[Index], tf.Tensor, list[Index]]:
        """Returns a shape in which the tile is one slice, and that slice's corner and size."""
        cuts = [(cut.dimension, piece.stride(cut)) for cut in self.cuts(piece)]
        axes = self._split_axes(product(piece.value.shape), cuts)
        axes = [x for x in axes if x[0] != ONE or x[2] or internals.in_xla_context()]
        shape = [self.size_of(size) for size, _, _ in axes]
        spans = [self._spans[d] if d else (0, n) for (_, _, d), n in zip(axes, shape, strict=True)]
        return shape, tf.stack([start for start, _ in spans]), [size for _, size in spans]

    def grouped(self, piece: Piece, dimensions: Sequence[Dimension]) -> list[Index | Dimension]:
        """Views a piece's tile as the given dimensions that cut it, and the sizes around them."""
        cuts = [(cut.dimension, piece.stride(cut)) for cut in self.cuts(piece)]
        view: list[Any] = [1]
        for size, _, d in self._split_axes(product(piece.value.shape), cuts):
            if d in dimensions:
                view += [d, 1]
            else:
                view[-1] = multiply([view[-1], self._spans[d][1] if d else self.size_of(size)])
        return view

    def span(self, dimension: Dimension) -> Index:
        """Returns the tile's size along a dimension that it does not cover."""
        return self._spans[dimension][1]

    def read(self, loop: Loop, whole: Mapping[Value, tf.Tensor]) -> dict[Piece, tf.Tensor]:
        """Cuts out all that a loop's tile reads."""
        return {piece: self.take(piece, whole[piece.value]) for piece in loop.reads}

    def take(
        self, piece: Piece, x: tf.Tensor, first_visit: Mapping[Dimension, tf.Tensor] | None = None
    ) -> tf.Tensor:
        """Cuts the piece out of a whole tensor, with zeros where `first_visit` is False.

        The reshape fails unless the sizes are as assumed.
        """
        if not self.cuts(piece):
            is_carried = self._is_on_gpu and piece.cuts and x.dtype == tf.int32
            return device_integers.carried(x) if is_carried else tf.identity(x)
        if internals.in_xla_context():
            shape, corner, box = self._box(piece)
            rows = tf.reshape(internals.dynamic_slice(_reshaped(x, shape), corner, box), box)
        elif self._is_on_gpu:
            rows = device_integers.gathered_rows(x, *self._rows(piece))
        else:
            shape, numbers = self._rows(piece)
            rows = tf.gather_nd(_reshaped(x, shape), numbers)
        return self.only(piece, _reshaped(rows, self.shape(piece)), first_visit or {})

    def only(
        self,
        piece: Piece,
        tile: tf.Tensor,
        wanted: Mapping[Dimension, tf.Tensor],
        otherwise: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Returns a tile with zeros, or another's entries, where `wanted` is False along a cut."""
        for dimension in (cut.dimension for cut in self.cuts(piece) if cut.dimension in wanted):
            before, _, after = self.grouped(
                piece, [dimension]
            )  # Kernels broadcast only a few axes.
            shape = [before, self.span(dimension), after]
            rest = tf.zeros([], tile.dtype) if otherwise is None else tf.reshape(otherwise, shape)
            tile = tf.where(wanted[dimension][:, None], tf.reshape(tile, shape), rest)
        return _reshaped(tile, self.shape(piece))

    def put(self, piece: Piece, x: tf.Tensor, tile: tf.Tensor, add: bool = False) -> tf.Tensor:
        """Writes or adds a piece that has cuts to a whole tensor."""
        if internals.in_xla_context() or not has_accelerator():
            shape, corner, box = self._box(piece)
            tile = _reshaped(tile + self.take(piece, x) if add else tile, box)
            changed = with_slice(_reshaped(x, shape), corner, tile)
            return _reshaped(changed, self.shape(Piece(piece.value)))
        scatter = tf.tensor_scatter_nd_add if add else tf.tensor_scatter_nd_update
        shape, numbers = self._rows(piece)
        rows = tf.reshape(tile, [-1, shape[1]])
        wide = _scatter_dtype(x.dtype)
        whole, rows = tf.cast(_reshaped(x, shape), wide), tf.cast(rows, wide)
        changed = tf.cast(scatter(whole, tf.reshape(numbers, [-1, 1]), rows), x.dtype)
        return _reshaped(changed, self.shape(Piece(piece.value)))

    def compute(
        self,
        loop: Loop,
        reads: Mapping[Piece, tf.Tensor],
        replaced: Mapping[Node, Callable[[tf.Tensor], tf.Tensor]] | None = None,
    ) -> list[tf.Tensor]:
        """Returns the tile of each of a loop's results, from the tiles of what it reads.

        Args:
            replaced: Functions that compute the entries of some ops' results in their place.
        """
        tiles = dict(reads)
        for step in loop.steps:
            node, inputs = step.node, [tiles[piece] for piece in step.inputs]
            first = Piece(node.outputs[0], step.cuts)
            if replaced and node in replaced:
                entries = tf.cast(replaced[node](*inputs), first.value.dtype)
                results = [_reshaped(entries, self.shape(first))]
            else:
                results = self._run(step, inputs)
            if self._is_on_gpu and step.cuts:
                results = [device_integers.carried(y) for y in results]
            cut = {cut.axis for cut in step.cuts}
            for value, y in zip(step.node.outputs, results, strict=True):
                y.set_shape([None if a in cut else n for a, n in enumerate(value.static_shape)])
                tiles[Piece(value, step.cuts)] = y
        if not self._spans:
            return [device_integers.restored(tiles[y], y.value.dtype) for y in loop.results]
        return [tiles[piece] for piece in loop.results]

    def _run(self, step: Step, x: list[tf.Tensor]) -> list[tf.Tensor]:
        node = step.node
        piece = Piece(node.outputs[0], step.cuts)
        dtype, carries = piece.value.dtype, self._is_on_gpu and bool(step.cuts)
        broadcast = device_integers.broadcast if carries else tf.broadcast_to
        match node.type:
            case "Entries":
                return [self._entries(value) for value in node.outputs]
            case "Ruler":
                return [tf.zeros([tf.reduce_sum(x[0])], tf.bool)]
            case "Reshaped":
                return [_reshaped(x[0], self.shape(piece))]
            case "Broadcast":
                source = x[0] if x else tf.cast(node.attrs["number"], dtype)
                return [broadcast(source, self.shape(piece))]
            case "Contraction" if dtype.is_integer:  # of int8, which has no fast kernels
                return [tf.cast(self._contract(step, [tf.cast(a, tf.float32) for a in x]), dtype)]
            case "Contraction":
                return [self._contract(step, x)]
            case "Redirected":
                return [redirected(*x)]
            case "Counting":
                counts = self._positions(piece, node.attrs["axis"], carries) + node.attrs["first"]
                if carries and dtype == tf.int32:
                    counts = device_integers.wrapped(counts * tf.cast(x[0], tf.int64))
                    return [broadcast(counts, self.shape(piece))]
                return [broadcast(tf.cast(counts, dtype) * x[0], self.shape(piece))]
            case "Mask":
                mask = Mask(x[0], x[1], x[2], node.attrs["is_strict"], self._like_xla)
                reached = _reshaped(self._draw(piece, mask), self.shape(piece))
                return [~reached if node.attrs["is_inverted"] else reached]
            case "Recurrence":
                kernel = node.attrs["kernel"]
                if self.is_first is not None:
                    pairs = zip(x[kernel.handed_on], self.handed[node], strict=True)
                    x[kernel.handed_on] = [tf.where(self.is_first, *pair) for pair in pairs]
                outputs, self.carried[node] = kernel.run(x)
                return [outputs]
            case "Final":
                return [tf.identity(self.carried[node.inputs[0].node][node.attrs["number"]])]
            case "MatrixBandPart":
                below = self._positions(piece, -2, carries) - self._positions(piece, -1, carries)
                lower, upper = (tf.cast(width, below.dtype) for width in x[1:])
                inside = ((lower < 0) | (below <= lower)) & ((upper < 0) | (-below <= upper))
                return [tf.where(inside, x[0], tf.zeros([], x[0].dtype))]
        if self.cuts(piece) and neighbour_ops.names_sizes(node):
            x = neighbour_ops.resized_inputs(node, x, self.shape(step.inputs[0]), self.shape(piece))
        if (result := neighbour_ops.convolved(node, x)) is not None:
            return [result]
        if carries:
            if wide := device_integers.run_carried(node, x):
                return wide
            x = [device_integers.restored(a, b.dtype) for a, b in zip(x, node.inputs, strict=True)]
        dtypes = [y.dtype for y in node.outputs] * (2 if node.type in CROSS_ENTROPIES else 1)
        graph = tf.compat.v1.get_default_graph()
        results = list(graph.create_op(node.type, x, dtypes, attrs=node.attrs).outputs)
        del results[len(node.outputs) :]
        is_compiled_by_us = internals.in_xla_context() and not self._like_xla
        if is_compiled_by_us and can_fail(node):
            if not has_accelerator():
                self.faults[node] = witness_after(self.faults.get(node, valid_witness()), node, x)
            elif node.type == "GatherV2":  # A GPU's own kernel gives zeros.
                return [_zero_where_invalid(node, invalid_entries(node, x), results[0])]
        return results

    def _entries(self, value: Value) -> tf.Tensor:
        assert value.entries is not None
        if (known := value.integers()) is not None:
            return tf.constant(known, value.dtype, value.entries.shape)

        def symbol(number: int) -> tf.Tensor:
            return tf.cast(self.size_of(Size(1, (number,))), value.dtype)

        sizes = [multiply([x.factor, *map(symbol, x.symbols)]) for x in value.entries.flat]
        return tf.reshape(tf.stack(sizes), value.entries.shape)

    def _draw(self, piece: Piece, mask: Mask) -> tf.Tensor:
        if not (cuts := self.cuts(piece)):
            starts, count, is_aligned = tf.zeros([1], tf.int64), multiply(self.shape(piece)), True
        else:  # Along the innermost cut the tile's rows adjoin.
            (_, row), numbers = self._rows(piece)
            rows = self._spans[cuts[-1].dimension][1]
            firsts = tf.reshape(numbers, [-1, rows])[:, 0]
            starts, count = (
                tf.cast(firsts, tf.int64) * tf.cast(row, tf.int64),
                multiply([rows, row]),
            )
            stride, size = piece.stride(cuts[-1]), cuts[-1].dimension.size
            steps = [stride.factor * n for n in (rows, size.known) if isinstance(n, int)]
            is_even = [n % 4 for n in steps] == [0, 0] and not cuts[-1].dimension.has_neighbours
            is_aligned = stride.factor % 4 == 0 or is_even
        return mask.runs(tf.reshape(starts, [-1]), count, is_aligned)

    def _contract(self, step: Step, x: list[tf.Tensor]) -> tf.Tensor:
        """Computes an einsum as one matrix product, in the order that needs no transposition."""
        sizes: dict[str, Index] = {}
        operands = []
        for labels, piece, tensor in zip(step.node.labels, step.inputs, x, strict=False):
            by_label = dict(zip(labels, self.shape(piece), strict=True))
            by_label = {
                label: n for label, n in by_label.items() if not (isinstance(n, int) and n == 1)
            }
            operands.append((_reshaped(tensor, list(by_label.values())), "".join(by_label)))
            sizes |= by_label
        result = "".join(label for label in step.node.labels[2] if label in sizes)
        if result and result[-1] not in operands[1][1]:
            operands.reverse()
        (a, of_a), (b, of_b) = operands
        for label in (set(of_a) ^ set(of_b)) - set(result):  # the other operand is broadcast
            if label in of_a:
                a, of_a = tf.reduce_sum(a, of_a.index(label)), of_a.replace(label, "")
            else:
                b, of_b = tf.reduce_sum(b, of_b.index(label)), of_b.replace(label, "")
        batch = "".join(label for label in result if label in of_a and label in of_b)
        rows = "".join(label for label in result if label not in of_b)
        columns = "".join(label for label in result if label not in of_a)
        summed = "".join(label for label in of_a if label not in result)

        def matrix(y: tf.Tensor, have: str, first: str, second: str) -> tuple[tf.Tensor, bool]:
            is_flipped = have != batch + first + second and have == batch + second + first
            groups = ([batch] if batch else []) + (
                [second, first] if is_flipped else [first, second]
            )
            y = _ordered(y, have, "".join(groups))
            return _reshaped(y, [multiply(sizes[c] for c in group) for group in groups]), is_flipped

        (a, flip_a), (b, flip_b) = matrix(a, of_a, rows, summed), matrix(b, of_b, summed, columns)
        made = batch + rows + columns
        # A CPU's matrix product cuts off the last bits of bfloat16, where an einsum rounds them.
        y = _reshaped(
            tf.matmul(a, b, flip_a, flip_b) if summed else a * b, [sizes[label] for label in made]
        )
        return _reshaped(
            _ordered(y, made, result), self.shape(Piece(step.node.outputs[0], step.cuts))
        )


def _zero_where_invalid(node: Node, invalid: tf.Tensor, gathered: tf.Tensor) -> tf.Tensor:
    axis, batch = indexed_axis(node), node.attrs["batch_dims"].i
    sizes, after = list(keras.ops.shape(invalid)), len(node.inputs[0].shape) - axis - 1
    shape = [*sizes[:batch], *[1] * (axis - batch), *sizes[batch:], *[1] * after]
    return tf.where(tf.reshape(invalid, shape), tf.zeros([], gathered.dtype), gathered)


def _ordered(x: tf.Tensor, have: str, wanted: str) -> tf.Tensor:
    return x if have == wanted else tf.transpose(x, [have.index(label) for label in wanted])
