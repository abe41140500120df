"""Both passes of one loop of a traced computation.

The backward pass recomputes each tile and adds up its gradients, so TensorFlow never
differentiates the loop. The last tile along a dimension is moved back to end where the dimension
does, so nothing is padded; the places that it shares with the one before get no second gradient.
"""

import functools
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Size, Value
from bigbird_ckpt.recompute.graphs.cuts import Dimension, Loop, Part
from bigbird_ckpt.recompute.graphs.stages import Stages
from bigbird_ckpt.recompute.runtime.tensor_types import Index
from bigbird_ckpt.recompute.runtime.xla_tuning import compiled_once, untransposed_products
from bigbird_ckpt.recompute.tiling.tile_ops import Window, multiply, size_reader
from bigbird_ckpt.recompute.tiling.tiles import (
    add_gradient,
    at_least_float32,
    default_tile_size,
    zeros_after,
)

Gradients = list[tf.Tensor | None]
Whole = dict[Value, tf.Tensor]
_Body = Callable[[Window, dict[Dimension, tf.Tensor], list[tf.Tensor]], list[tf.Tensor]]
# For each dimension that needs several tiles: its length, the size of a tile, and their number.
_Plan = dict[Dimension, tuple[Index, Index, Index]]
_ROW = 1024  # entries; by default a tile of shorter rows takes more of them


def _most(a: Index, b: Index) -> Index:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tf.maximum(a, b)


class LoopPasses:
    """Runs a loop forward and backward inside a graph.

    Args:
        tile_size: The rows of a tile, counted over all dimensions. None suits the device.
        like_xla: Whether the graph around the loop is compiled as a whole.
        may_compile: Whether XLA may compile the loop by itself. It does so only if the length is
            known, since it would compile again for each new one.

    Attributes:
        needs: The tensors that both passes take, in order.
    """

    def __init__(
        self, stages: Stages, loop: Loop, tile_size: int | None, like_xla: bool, may_compile: bool
    ) -> None:
        self.loop, self.needs = loop, stages.needs(loop)
        self._computation, self._tile_size, self._like_xla = stages.computation, tile_size, like_xla
        made = [Part(y, step.cuts) for step in loop.steps for y in step.node.outputs]
        self._row_sizes = list(dict.fromkeys(x.row_size for x in made if x.has_positions))
        lengths = [d.size for d in loop.dimensions if d.is_position]
        is_known = not any(size.symbols for size in (*lengths[-1:], *self._row_sizes))
        is_compiled = lengths and is_known and may_compile and not like_xla
        self.forward = compiled_once(self._forward) if is_compiled else self._forward
        self.backward = compiled_once(self._backward) if is_compiled else self._backward

    def _tile_sizes(self, size_of: Callable[[Size], Index]) -> _Plan:
        """Fills a tile with rows from the innermost dimension outwards."""
        if self._tile_size is None:
            longest = functools.reduce(_most, map(size_of, self._row_sizes), 1)
            rows = default_tile_size() * _most(_ROW // longest, 1)
        else:
            rows = self._tile_size
        plan: _Plan = {}
        for dimension in reversed(self.loop.dimensions):
            length = size_of(dimension.size)
            if isinstance(rows, int) and rows == 1:
                plan[dimension] = length, 1, length
                continue
            count = (length + (rows - 1)) // rows
            if not (isinstance(count, int) and count == 1):
                plan[dimension] = length, (length + count - 1) // _most(count, 1), count
            rows = _most(rows // _most(length, 1), 1)
        return plan

    def _each_tile(
        self, whole: Whole, plan: _Plan, body: _Body, state: list[tf.Tensor]
    ) -> list[tf.Tensor]:
        def step(index: tf.Tensor, carried: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            # XLA must see the sizes of a tile follow from shapes in this very graph.
            size_of = size_reader(self._computation, whole)
            rest, spans, first_visit = index, {}, {}
            for dimension, (length, size, count) in self._tile_sizes(size_of).items():
                start, rest = multiply([rest % count, size]), rest // count
                spans[dimension] = start, size
                if not (
                    isinstance(size, int)
                    and (size == 1 or (isinstance(length, int) and length % size == 0))
                ):
                    spans[dimension] = tf.minimum(start, length - size), size
                    first_visit[dimension] = spans[dimension][0] + tf.range(size) >= start
            results = body(Window(size_of, spans, self._like_xla), first_visit, carried)
            for before, after in zip(carried, results, strict=True):
                after.set_shape(before.shape)
            return index + 1, results

        total = multiply(count for *_, count in plan.values())
        return tf.while_loop(lambda i, _: i < total, step, (0, state), parallel_iterations=1)[1]

    def _forward(self, tensors: Sequence[tf.Tensor], ready: tf.Tensor) -> list[tf.Tensor]:
        """Returns the loop's results. It cannot start before `ready`, which is True, exists."""
        whole, loop = dict(zip(self.needs, tensors, strict=True)), self.loop

        def tiles(window: Window) -> list[tf.Tensor]:
            return window.compute(loop, [window.take(x, whole[x.value]) for x in loop.reads])

        def body(window: Window, _: object, results: list[tf.Tensor]) -> list[tf.Tensor]:
            return list(map(window.put, loop.results, results, tiles(window)))

        size_of = size_reader(self._computation, whole)
        everything = Window(size_of, {}, self._like_xla)
        if not (plan := self._tile_sizes(size_of)):
            return tiles(everything)
        zeros = zeros_after([x for x in tensors if x.dtype.is_floating][:1], ready)
        empty = [zeros(everything.shape(y), y.value.dtype) for y in loop.results]
        return self._each_tile(whole, plan, body, empty)

    def _backward(
        self,
        tensors: Sequence[tf.Tensor],
        grads: Gradients,
        wanted: Sequence[bool],
        sums: Gradients,
    ) -> Gradients:
        """Adds the gradients of the wanted tensors to `sums`, given those of the results."""
        whole, loop = dict(zip(self.needs, tensors, strict=True)), self.loop
        sources = [x for x, is_wanted in zip(self.needs, wanted, strict=True) if is_wanted]
        used = [number for number, grad in enumerate(grads) if grad is not None]
        reached: set[Value] = set()

        def tile_gradients(window: Window, first_visit: dict) -> list[tuple[Part, tf.Tensor]]:
            reads = {x: window.take(x, whole[x.value]) for x in loop.reads}
            results = window.compute(loop, list(reads.values()))
            incoming = [window.take(loop.results[n], grads[n], first_visit) for n in used]
            parts = [x for x in loop.reads if x.value in sources]
            with untransposed_products():
                found = tf.gradients(
                    [results[n] for n in used], [reads[x] for x in parts], incoming
                )
            return [(x, grad) for x, grad in zip(parts, found, strict=True) if grad is not None]

        def body(window: Window, first_visit: dict, carried: list[tf.Tensor]) -> list[tf.Tensor]:
            totals = dict(zip(sources, carried, strict=True))
            for part, grad in tile_gradients(window, first_visit):
                reached.add(x := part.value)
                if window.cuts(part):
                    grad = tf.cast(tf.convert_to_tensor(grad), totals[x].dtype)
                    totals[x] = window.put(part, totals[x], grad, add=True)
                else:
                    totals[x] = add_gradient(totals[x], grad)
            return list(totals.values())

        before = dict(zip(self.needs, sums, strict=True))
        size_of = size_reader(self._computation, whole)
        if not (plan := self._tile_sizes(size_of)):
            for (x, _), grad in tile_gradients(Window(size_of, {}, self._like_xla), {}):
                grad = tf.convert_to_tensor(grad)
                before[x] = grad if before[x] is None else before[x] + grad
            return list(before.values())
        zeros, start = zeros_after([grads[n] for n in used]), []
        for x in sources:  # A tensor that many tiles read gets many small terms.
            is_shared = any(p.value is x and len(p.cuts) < len(loop.dimensions) for p in loop.reads)
            dtype = at_least_float32(x.dtype) if is_shared else x.dtype
            shape = keras.ops.shape(whole[x])
            start.append(zeros(shape, dtype) if before[x] is None else tf.cast(before[x], dtype))
        totals = dict(zip(sources, self._each_tile(whole, plan, body, start), strict=True))
        return [tf.cast(totals[x], x.dtype) if x in reached else before[x] for x in self.needs]
