"""A traced computation that runs in tiles, with a backward pass that recomputes them."""

from collections.abc import Collection, Sequence

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Value
from bigbird_ckpt.recompute.graphs.stages import Stages
from bigbird_ckpt.recompute.replay.offload import HostCopy, offload_marked
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.gradients import (
    attach_gradient,
    delayed_until,
    is_differentiable,
)
from bigbird_ckpt.recompute.tiling.compiled import first_order_only
from bigbird_ckpt.recompute.tiling.loops import Gradients, LoopPasses, Whole
from bigbird_ckpt.recompute.tiling.tile_ops import size_reader


class TiledProgram:
    """Maps a computation's inputs to its outputs. The arguments are those of `LoopPasses`.

    Between the passes it keeps its inputs and the results of attention, so the scores are computed
    twice in all. Weights are inputs, so blocks of one shape share a program and its compilations.
    """

    def __init__(
        self, stages: Stages, tile_size: int | None, like_xla: bool, may_compile: bool
    ) -> None:
        self.stages, self._computation = stages, stages.computation
        self._loops = [
            LoopPasses(stages, loop, tile_size, like_xla, may_compile) for loop in stages.loops
        ]
        self._forward = tf.function(self._forward_pass, autograph=False).get_concrete_function
        self._backward = tf.function(self._backward_pass, autograph=False).get_concrete_function

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the outputs, which are differentiable once."""
        inputs = list(inputs)
        with internals.stop_recording():
            outputs, attended = self._forward(inputs)(inputs)
        sources = [number for number, x in enumerate(inputs) if is_differentiable(x)]
        floats = [number for number, y in enumerate(outputs) if is_differentiable(y)]
        if not sources or not floats:
            return list(outputs)
        groups = self._gradient_groups(inputs, sources)
        offloaded = offload_marked(inputs)
        saved = [offloaded.get(internals.tensor_id(x), x) for x in inputs]
        anchors, count = [x.anchor for x in offloaded.values()], len(outputs)

        def backward(given: Gradients) -> Gradients:
            dense = [g if g is None else tf.convert_to_tensor(g) for g in given]
            present, by_output = (
                [g for g in dense if g is not None],
                dict(zip(floats, dense, strict=True)),
            )
            back = [x.fetch(present) if isinstance(x, HostCopy) else x for x in saved]
            found: dict[int, tf.Tensor | None] = {}
            with internals.stop_recording():
                for group in groups if present else ():
                    arguments = back, attended, [by_output.get(n) for n in range(count)], group
                    found.update(zip(group, self._backward(*arguments)(*arguments), strict=True))
            if all(grad is None for grad in found.values()):
                return [None] * len(sources)
            floating = [x for x in back if is_differentiable(x)]
            return first_order_only([found.get(n) for n in sources], present + floating + anchors)

        attached = attach_gradient(
            [outputs[n] for n in floats], [inputs[n] for n in sources], backward
        )
        replaced = dict(zip(floats, attached, strict=True))
        return [replaced.get(number, y) for number, y in enumerate(outputs)]

    def _gradient_groups(
        self, inputs: list[tf.Tensor], sources: list[int]
    ) -> list[tuple[int, ...]]:
        """Divides the inputs among calls of the backward pass, so that no unused gradient is made.

        A graph may be differentiated again later, with respect to anything. So there the inputs
        that no tape watches get a call of their own, which TensorFlow drops if nothing uses it.
        """
        first = next((n for n in sources if self._computation.inputs[n].is_activation), None)
        watched = tuple(n for n in sources if n == first or internals.is_watched([inputs[n]]))
        if tf.executing_eagerly():
            return [watched]
        if not internals.is_recording():
            return [tuple(sources)]
        return [own for own in (watched, tuple(n for n in sources if n not in watched)) if own]

    def _forward_pass(self, inputs: list[tf.Tensor]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        whole = dict(zip(self._computation.inputs, inputs, strict=True))
        with tf.control_dependencies(self._shape_checks(whole)):
            for loop in self._loops:
                _run(loop, whole, [whole[x] for x in loop.needs], tf.constant(True))
        outputs = [tf.identity(whole[y]) for y in self._computation.outputs]
        return outputs, [whole[y] for y in self.stages.attended]

    def _shape_checks(self, whole: Whole) -> list[tf.Operation]:
        """Sizes that were unknown while tracing, and met in an op, were taken to be equal."""
        size_of = size_reader(self._computation, whole)
        message = (
            "Tiled recomputation cannot broadcast an axis of size 1 whose size was unknown while "
            "tracing. Give that axis its size in the input's shape, or use granularity='full'."
        )
        return [
            tf.debugging.assert_equal(tf.shape(x)[axis], size_of(size), message)
            for value, x in whole.items()
            for axis, size in enumerate(value.shape)
            if x.shape[axis] is None and (value, axis) not in self._computation.sources.values()
        ]

    def _backward_pass(
        self,
        inputs: list[tf.Tensor],
        attended: list[tf.Tensor],
        output_grads: Gradients,
        numbers: Collection[int],
    ) -> Gradients:
        """Returns the gradients of the inputs of these numbers."""
        computation = self._computation
        whole = dict(
            zip([*computation.inputs, *self.stages.attended], inputs + attended, strict=True)
        )
        sources = [computation.inputs[number] for number in numbers]
        leads_back = set(sources)
        for node in computation.nodes:
            if node.type != "StopGradient" and leads_back.intersection(node.inputs):
                leads_back.update(
                    y for y in node.outputs if y.dtype.is_floating or y.dtype.is_complex
                )
        grads: dict[Value, tf.Tensor | None] = {}
        for y, grad in zip(computation.outputs, output_grads, strict=True):
            if grad is not None and y in leads_back:
                grads[y] = grad + grads[y] if y in grads else grad
        for place, loop in reversed(list(enumerate(self._loops))):
            incoming = [grads.pop(part.value, None) for part in loop.loop.results]
            wanted = tuple(x in leads_back for x in loop.needs)
            if (present := [g for g in incoming if g is not None]) and any(wanted):
                self._recompute(loop.needs, self._loops[:place], whole, present)
                tensors = [whole[x] for x in loop.needs]
                sums = loop.backward(tensors, incoming, wanted, [grads.get(x) for x in loop.needs])
                grads.update(zip(loop.needs, sums, strict=True))
        return [grads.get(x) for x in sources]

    def _recompute(
        self, values: list[Value], earlier: list[LoopPasses], whole: Whole, grads: list[tf.Tensor]
    ) -> None:
        """Makes these tensors again, but only once the gradients that they will meet exist."""
        missing, loops = set(values) - whole.keys(), []
        for loop in reversed(earlier):
            if missing.intersection(part.value for part in loop.loop.results):
                loops.append(loop)
                missing |= set(loop.needs) - whole.keys()
        ready = delayed_until(grads, [tf.constant(True)])[0]
        for loop in reversed(loops):
            tensors = [whole[x] for x in loop.needs]
            if not loop.loop.dimensions:  # or it would be merged with its twin in the forward pass
                tensors = [
                    delayed_until(grads, [x])[0] if v.is_activation and x.dtype.is_floating else x
                    for v, x in zip(loop.needs, tensors, strict=True)
                ]
            _run(loop, whole, tensors, ready)


def _run(loop: LoopPasses, whole: Whole, tensors: list[tf.Tensor], ready: tf.Tensor) -> None:
    for part, y in zip(loop.loop.results, loop.forward(tensors, ready), strict=True):
        y.set_shape(part.value.static_shape)
        whole.setdefault(part.value, y)
