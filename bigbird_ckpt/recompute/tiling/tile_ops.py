"""Running the ops of a traced computation on one tile."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import ONE, Computation, Size, Value, product
from bigbird_ckpt.recompute.graphs.cuts import Cut, Dimension, Loop, Part, Step
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.recompute.tiling.dropout_runs import Mask
from bigbird_ckpt.recompute.tiling.tiles import at_least_float32


def multiply(numbers: Iterable[Index]) -> Index:
    """Returns the product, with no more ops than it needs."""
    numbers = list(numbers)
    known = math.prod(n for n in numbers if isinstance(n, int))
    factors = [n for n in numbers if not isinstance(n, int)] + [known] * (known != 1)
    return functools.reduce(operator.mul, factors) if factors else 1


def size_reader(
    computation: Computation, whole: Mapping[Value, tf.Tensor]
) -> Callable[[Size], Index]:
    """Returns a function that reads sizes off the tensors that their symbols stand for."""

    @functools.cache
    def symbol(number: int) -> tf.Tensor:
        value, axis = computation.sources[number]
        return tf.shape(whole[value])[axis]

    return functools.cache(lambda size: multiply([size.factor, *map(symbol, size.symbols)]))


def _reshaped(x: tf.Tensor, shape: Sequence[Index]) -> tf.Tensor:
    is_known = all(isinstance(size, int) for size in shape)
    return x if is_known and x.shape == shape else tf.reshape(x, shape)


def _scatter_dtype(dtype: tf.DType) -> tf.DType:
    """Outside XLA, a GPU scatters neither 16-bit floats, booleans nor short integers."""
    if not has_accelerator() or internals.in_xla_context() or dtype.is_complex:
        return dtype
    return at_least_float32(dtype) if dtype.is_floating else tf.int64


class Window:
    """One tile of a loop: where it lies in each tensor, and how to compute it.

    Args:
        size: What `size_reader` returns for the tensors that the loop takes.
        spans: The tile's first place and its size along each dimension that it does not cover.
        like_xla: Whether the plain computation would draw its random numbers under XLA.
    """

    def __init__(
        self,
        size: Callable[[Size], Index],
        spans: Mapping[Dimension, tuple[Index, Index]],
        like_xla: bool,
    ) -> None:
        self._size, self._spans, self._like_xla = size, spans, like_xla
        self._places = functools.cache(self._number_places)
        self._length = functools.cache(self._axis_length)

    def cuts(self, part: Part) -> list[Cut]:
        """Lists the cuts that leave something out, the outermost first."""
        cuts = (cut for cut in part.cuts if cut.dimension in self._spans)
        return sorted(cuts, key=lambda c: (c.axis, -len(c.step.symbols), -c.step.factor))

    def _axis_length(self, size: Size, dimensions: tuple[Dimension, ...]) -> Index:
        rest = size.divided_by(product(d.size for d in dimensions)) or ONE
        return multiply([self._size(rest), *(self._spans[d][1] for d in dimensions)])

    def shape(self, part: Part) -> list[Index]:
        """Returns the shape that a part has in this tile."""
        cuts = self.cuts(part)
        return [
            self._length(size, tuple(cut.dimension for cut in cuts if cut.axis == axis))
            for axis, size in enumerate(part.value.shape)
        ]

    def _number_places(self, total: Size, cuts: tuple[tuple[Dimension, Size], ...]) -> tf.Tensor:
        """Numbers the tile's entries among `total`, where each dimension has the given stride.

        The result has two axes for each cut, the second for its dimension, and one more at the end.
        """
        axes: list[tuple[Index, Size]] = []  # the count and the stride of each
        for dimension, stride in cuts:
            block = dimension.size * stride
            axes.append((self._size(total.divided_by(block) or ONE), block))
            axes.append((self._spans[dimension][1], total := stride))
        axes.append((self._size(total), ONE))
        known = np.zeros([1] * len(axes), np.int32)
        terms: list[Index] = []
        for place, (count, stride) in enumerate(axes):
            shape, step = [-1 if a == place else 1 for a in range(len(axes))], self._size(stride)
            if isinstance(count, int) and (count == 1 or isinstance(step, int)):
                known = known + np.arange(count, dtype=np.int32).reshape(shape) * (
                    count > 1 and step
                )
            else:
                terms.append(multiply([tf.reshape(tf.range(count), shape), step]))
        starts = [multiply([self._spans[d][0], self._size(stride)]) for d, stride in cuts]
        return functools.reduce(operator.add, [*starts, *terms, tf.constant(known)])

    def positions(self, part: Part, axis: int) -> tf.Tensor:
        """Returns where the tile's entries lie along an axis, shaped to broadcast against it."""
        axis %= len(part.value.shape)
        cuts = tuple((cut.dimension, cut.step) for cut in self.cuts(part) if cut.axis == axis)
        places = self._places(part.value.shape[axis], cuts)
        return tf.reshape(places, [-1] + [1] * (len(part.value.shape) - axis - 1))

    def _rows(self, part: Part) -> tuple[list[Index], tf.Tensor]:
        """Views a tensor as rows that no cut divides. Returns that shape, and the tile's rows."""
        row = part.stride(self.cuts(part)[-1])
        count = product(part.value.shape).divided_by(row) or ONE
        cuts = tuple((c.dimension, part.stride(c).divided_by(row) or ONE) for c in self.cuts(part))
        return [self._size(count), self._size(row)], self._places(count, cuts)

    def take(
        self, part: Part, x: tf.Tensor, first_visit: Mapping[Dimension, tf.Tensor] | None = None
    ) -> tf.Tensor:
        """Cuts the part out of a whole tensor, with zeros where `first_visit` is False."""
        if not (cuts := self.cuts(part)):
            return tf.identity(x)
        shape, numbers = self._rows(part)  # The reshape fails unless the sizes are as assumed.
        rows = tf.gather_nd(_reshaped(x, shape), numbers)
        sizes = keras.ops.shape(rows)
        for number, cut in enumerate(reversed(cuts)):
            if first_visit and cut.dimension in first_visit:  # Kernels broadcast only a few axes.
                span, *inner = sizes[-2 * number - 2 :]
                rows = tf.reshape(rows, [-1, span, multiply(inner)])
                rows = tf.where(first_visit[cut.dimension][:, None], rows, tf.zeros([], x.dtype))
        return _reshaped(rows, self.shape(part))

    def put(self, part: Part, x: tf.Tensor, tile: tf.Tensor, add: bool = False) -> tf.Tensor:
        """Writes or adds a part that has cuts to a whole tensor."""
        scatter = tf.tensor_scatter_nd_add if add else tf.tensor_scatter_nd_update
        shape, numbers = self._rows(part)
        rows = tf.reshape(tile, [-1, shape[1]])
        wide = _scatter_dtype(x.dtype)
        whole, rows = tf.cast(_reshaped(x, shape), wide), tf.cast(rows, wide)
        changed = tf.cast(scatter(whole, tf.reshape(numbers, [-1, 1]), rows), x.dtype)
        return _reshaped(changed, self.shape(Part(part.value)))

    def compute(self, loop: Loop, reads: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the tile of each of a loop's results, from the tiles of what it reads."""
        tiles = dict(zip(loop.reads, reads, strict=True))
        for step in loop.steps:
            results = self._run(step, [tiles[part] for part in step.inputs])
            cut = {cut.axis for cut in step.cuts}
            for value, y in zip(step.node.outputs, results, strict=True):
                y.set_shape([None if a in cut else n for a, n in enumerate(value.static_shape)])
                tiles[Part(value, step.cuts)] = y
        return [tiles[part] for part in loop.results]

    def _run(self, step: Step, x: list[tf.Tensor]) -> list[tf.Tensor]:
        node = step.node
        part = Part(node.outputs[0], step.cuts)
        dtype = part.value.dtype
        match node.type:
            case "Entries":
                return [self._entries(value) for value in node.outputs]
            case "Reshaped":
                return [_reshaped(x[0], self.shape(part))]
            case "Broadcast":
                source = x[0] if x else tf.cast(node.attrs["number"], dtype)
                return [tf.broadcast_to(source, self.shape(part))]
            case "Contraction":
                return [self._contract(step, x)]
            case "Counting":
                counts = self.positions(part, node.attrs["axis"]) + node.attrs["first"]
                return [tf.broadcast_to(tf.cast(counts, dtype) * x[0], self.shape(part))]
            case "Mask":
                mask = Mask(x[0], x[1], x[2], node.attrs["is_strict"], self._like_xla)
                reached = _reshaped(self._draw(part, mask), self.shape(part))
                return [~reached if node.attrs["is_inverted"] else reached]
            case "MatrixBandPart":
                below = self.positions(part, -2) - self.positions(part, -1)
                lower, upper = (tf.cast(width, tf.int32) for width in x[1:])
                inside = ((lower < 0) | (below <= lower)) & ((upper < 0) | (-below <= upper))
                return [tf.where(inside, x[0], tf.zeros([], dtype))]
        dtypes = [value.dtype for value in node.outputs]
        graph = tf.compat.v1.get_default_graph()
        return list(graph.create_op(node.type, x, dtypes, attrs=node.attrs).outputs)

    def _entries(self, value: Value) -> tf.Tensor:
        assert value.entries is not None
        sizes = [self._size(size) for size in value.entries.flat]
        if value.integers() is not None:
            return tf.constant(sizes, value.dtype, value.entries.shape)
        return tf.cast(tf.reshape(tf.stack(sizes), value.entries.shape), value.dtype)

    def _draw(self, part: Part, mask: Mask) -> tf.Tensor:
        if not (cuts := self.cuts(part)):
            starts, count, is_aligned = tf.zeros([1], tf.int64), multiply(self.shape(part)), True
        else:  # Along the innermost cut the tile's rows adjoin.
            (_, row), numbers = self._rows(part)
            rows = self._spans[cuts[-1].dimension][1]
            firsts = tf.reshape(numbers, [-1, rows])[:, 0]
            starts, count = (
                tf.cast(firsts, tf.int64) * tf.cast(row, tf.int64),
                multiply([rows, row]),
            )
            is_aligned = part.stride(cuts[-1]).factor % 4 == 0

        def run(start: tf.Tensor) -> tf.Tensor:
            return mask.run(start, count, is_aligned)

        starts = tf.reshape(starts, [-1])
        if starts.shape == [1]:
            return run(starts[0])
        return tf.map_fn(run, starts, fn_output_signature=tf.bool)

    def _contract(self, step: Step, x: list[tf.Tensor]) -> tf.Tensor:
        """Computes an einsum as one matrix product, in the order that needs no transposition."""
        sizes: dict[str, Index] = {}
        operands = []
        for labels, part, tensor in zip(step.node.labels, step.inputs, x, strict=False):
            own = dict(zip(labels, self.shape(part), strict=True))
            own = {label: n for label, n in own.items() if not (isinstance(n, int) and n == 1)}
            operands.append((_reshaped(tensor, list(own.values())), "".join(own)))
            sizes |= own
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
            groups = [batch] * bool(batch) + ([second, first] if is_flipped else [first, second])
            y = _ordered(y, have, "".join(groups))
            return _reshaped(y, [multiply(sizes[c] for c in own) for own in groups]), is_flipped

        (a, flip_a), (b, flip_b) = matrix(a, of_a, rows, summed), matrix(b, of_b, summed, columns)
        made = batch + rows + columns
        y = _reshaped(tf.matmul(a, b, flip_a, flip_b), [sizes[label] for label in made])
        return _reshaped(
            _ordered(y, made, result), self.shape(Part(step.node.outputs[0], step.cuts))
        )


def _ordered(x: tf.Tensor, have: str, wanted: str) -> tf.Tensor:
    return x if have == wanted else tf.transpose(x, [have.index(label) for label in wanted])
