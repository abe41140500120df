"""A traced computation that runs in tiles, with a backward pass that recomputes them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Value, product
from bigbird_ckpt.recompute.graphs.cuts import Loop
from bigbird_ckpt.recompute.graphs.entries import SMALL
from bigbird_ckpt.recompute.graphs.stages import Stages
from bigbird_ckpt.recompute.replay.offload import HostCopy, offload_marked
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.gradients import (
    INNER_SOURCE,
    RecomputeError,
    attach_gradient,
    awaiting_turn,
    delayed_until,
    end_turn,
    is_differentiable,
)
from bigbird_ckpt.recompute.runtime.tensor_types import Gradient
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.recompute.tiling.faults import checked
from bigbird_ckpt.recompute.tiling.higher_orders import UntiledPass, captured, differentiable_again
from bigbird_ckpt.recompute.tiling.loops import (
    Forward,
    Gradients,
    LoopPasses,
    Whole,
    dense,
    gradient_sum,
)
from bigbird_ckpt.recompute.tiling.mask_patterns import MaskPattern
from bigbird_ckpt.recompute.tiling.masked_attention import MaskedAttentionPasses
from bigbird_ckpt.recompute.tiling.planned_attention import PlannedAttentionPasses
from bigbird_ckpt.recompute.tiling.recurrent_loops import RecurrentPasses
from bigbird_ckpt.recompute.tiling.spatial_loops import SpatialPasses
from bigbird_ckpt.recompute.tiling.tile_ops import size_reader

# `Stages.kept`, and the statistics of each loop whose result is among those.
_Kept = tuple[list[tf.Tensor], list[list[tf.Tensor]]]


def _passes(stages: Stages, loop: Loop, *options: Any) -> LoopPasses:
    """A CPU skips all that a batch's mask hides. An accelerator would wait for that choice."""
    if stages.tile_rule and loop.dimensions:
        is_recurrent = any(step.node.type == "Recurrence" for step in loop.steps)
        return (RecurrentPasses if is_recurrent else SpatialPasses)(
            stages, loop, *options, rule=stages.tile_rule
        )
    if (tiles := stages.key_tiles.get(loop.results[0].value)) is None:
        return LoopPasses(stages, loop, *options)
    pattern = MaskPattern(stages.computation, tiles, stages.needs(loop))
    if not has_accelerator() or not pattern.is_known:
        return MaskedAttentionPasses(stages, loop, *options, pattern=pattern)
    if pattern.sample.hides_keys:
        return PlannedAttentionPasses(stages, loop, *options, pattern=pattern)
    return LoopPasses(stages, loop, *options)


class TiledProgram:
    """Maps a computation's inputs to its outputs. The arguments are those of `LoopPasses`.

    Between the passes it keeps its inputs and `Stages.kept`. Weights are inputs, so blocks of one
    shape share a program and its compilations. A loop that one of the `earlier` programs has too
    is not traced or compiled again.

    Attributes:
        fallback: The program that runs instead when its inputs' sizes are not as it assumes, or
            None to raise an error then. Neither may keep anything between its passes.
    """

    def __init__(
        self,
        stages: Stages,
        tile_size: int | None,
        like_xla: bool,
        may_compile: bool,
        earlier: Iterable["TiledProgram"] = (),
    ) -> None:
        self.stages, self._computation, self._kept = stages, stages.computation, stages.kept
        self._loops = [_passes(stages, x, tile_size, like_xla, may_compile) for x in stages.loops]
        compiled = {x.signature: x for program in earlier for x in program._loops if x.signature}
        for loop in self._loops:
            if loop.signature and (equal := compiled.get(loop.signature)):
                loop.forward, loop.backward = equal.forward, equal.backward
        # TensorFlow would copy both passes into the step for every layer. That pays only where it
        # can then drop the loop behind an unused result, as a head's tiles need.
        is_shared = stages.attended and not (like_xla or self._computation.wide_outputs)
        self._forward, self._backward = (
            tf.function(
                function, autograph=False, experimental_attributes={"_noinline": bool(is_shared)}
            ).get_concrete_function
            for function in (self._either_forward, self._either_backward)
        )
        self.fallback: TiledProgram | None = None
        self._like_xla, self._replay = like_xla, UntiledPass(self._untiled_backward_pass)

    def forward_only(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the outputs from a call that TensorFlow does not order among ops with state.

        It would put the call after every earlier assertion, even one that is to read its outputs.
        """
        function = self._forward(list(inputs))
        dtypes = [y.dtype for y in function.outputs]
        given = [*inputs, *function.captured_inputs]
        outputs = tf.raw_ops.PartitionedCall(args=given, Tout=dtypes, f=function)
        for y, traced in zip(outputs, function.outputs, strict=True):
            y.set_shape(traced.shape)
        return list(outputs[: len(self._computation.outputs)])

    def __call__(
        self,
        inputs: Sequence[tf.Tensor],
        frozen: Collection[int],
        outputs: Sequence[tf.Tensor] | None = None,
    ) -> list[tf.Tensor]:
        """Returns the outputs, differentiable by the inputs whose numbers are not `frozen`.

        A program that keeps nothing between its passes may be given the values of its `outputs`.
        """
        inputs = list(inputs)
        kept = self._nothing_kept()
        if outputs is None:
            with internals.stop_recording():
                outputs, kept = self._forward(inputs)(inputs)
        sources = [n for n, x in enumerate(inputs) if is_differentiable(x) and n not in frozen]
        floats = [number for number, y in enumerate(outputs) if is_differentiable(y)]
        if not sources or not floats:
            return list(outputs)
        groups = self._gradient_groups(inputs, sources)
        offloaded = offload_marked(inputs)
        saved = [offloaded.get(internals.tensor_id(x), x) for x in inputs]
        if internals.in_control_flow():
            saved = captured(saved)
        copies, count = list(offloaded.values()), len(outputs)

        def backward(given: Gradients) -> Gradients:
            given = awaiting_turn(given)
            by_output = {
                n: dense(g) if self._computation.outputs[n].is_activation else g
                for n, g in zip(floats, given, strict=True)
                if g is not None
            }
            present = [
                g.values if isinstance(g, tf.IndexedSlices) else g for g in by_output.values()
            ]
            asked = internals.gradient_sources()
            self._check_complete([n for key, n in returned.items() if key in asked], by_output)
            back = [x.fetch(present) if isinstance(x, HostCopy) else x for x in saved]
            incoming = [by_output.get(n) for n in range(count)]
            by_source: dict[int, Gradient] = {}
            with internals.stop_recording():
                for group in groups if present else ():
                    arguments = back, kept, incoming, group
                    by_source.update(
                        zip(group, self._backward(*arguments)(*arguments), strict=True)
                    )
            end_turn([by_source.get(n) for n in groups[0][-1:]])
            variable = {n: back[n] for n in sources}, incoming
            fixed = {n: x for n, x in enumerate(back) if n not in sources}
            results = [by_source.get(n) for n in sources]
            return differentiable_again(results, self._replay, variable, fixed, returned, copies)

        attached = attach_gradient(
            [outputs[n] for n in floats], [inputs[n] for n in sources], backward
        )
        returned = dict(zip(map(internals.tensor_id, attached), floats, strict=True))
        replaced = dict(zip(floats, attached, strict=True))
        return [replaced.get(number, y) for number, y in enumerate(outputs)]

    def describe_compilation(self) -> list[str]:
        """Says of each loop, numbered as in `describe_loops`, whether it is compiled or why not."""
        reasons = [x.why_uncompiled for x in self._loops if x.loop.dimensions]
        return [
            f"Loop {number} is not compiled by itself, because {reason}."
            if reason
            else f"Loop {number} is compiled by XLA."
            for number, reason in enumerate(reasons, 1)
        ]

    def _check_complete(self, asked: Iterable[int], used: Collection[int]) -> None:
        """Refuses a gradient by one output if the loss reads another that is computed from it."""
        outputs = self._computation.outputs
        for number in asked:
            others = [outputs[n] for n in used if n != number]
            if self._leading_back([outputs[number]]).intersection(others):
                raise RecomputeError(f"Cannot run a block in tiles: {INNER_SOURCE}")

    def _leading_back(self, sources: Iterable[Value]) -> set[Value]:
        """Returns these tensors, and those through which a gradient can reach them."""
        found = set(sources)
        for node in self._computation.nodes:
            if node.type != "StopGradient" and found.intersection(node.inputs):
                found.update(y for y in node.outputs if y.dtype.is_floating or y.dtype.is_complex)
        return found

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
        return [
            group for group in (watched, tuple(n for n in sources if n not in watched)) if group
        ]

    def _either(self, inputs: list[tf.Tensor], run: Callable[["TiledProgram"], Any]) -> Any:
        """XLA compiles only the branch that is chosen."""
        whole = dict(zip(self._computation.inputs, inputs, strict=True))
        size_of, computation = size_reader(self._computation, whole), self._computation
        agreements = [
            tf.shape(whole[x])[axis] == size_of(x.shape[axis])
            for x, axis in computation.assumed
            if x in whole and all(computation.sources[s][0] in whole for s in x.shape[axis].symbols)
        ]
        branches = [functools.partial(run, program) for program in (self.fallback or self, self)]
        return tf.switch_case(tf.cast(tf.reduce_all([True, *agreements]), tf.int32), branches)

    def _either_forward(self, inputs: list[tf.Tensor]) -> tuple[list[tf.Tensor], _Kept]:
        if self.fallback is None:
            return self._forward_pass(inputs)
        outputs = self._either(inputs, lambda program: program._forward_pass(inputs)[0])
        return tf.nest.flatten(outputs), self._nothing_kept()

    def _either_backward(
        self, inputs: list[tf.Tensor], kept: _Kept, grads: Gradients, numbers: Collection[int]
    ) -> Gradients:
        if self.fallback is None:
            return self._backward_pass(inputs, kept, grads, numbers)

        def run(program: TiledProgram) -> dict[int, tf.Tensor]:
            results = program._backward_pass(inputs, program._nothing_kept(), grads, numbers)
            return {n: dense(g) for n, g in zip(numbers, results, strict=True) if g is not None}

        return list(map(self._either(inputs, run).get, numbers))

    def _nothing_kept(self) -> _Kept:
        return [], [[] for _ in self._loops]

    def _forward_pass(self, inputs: list[tf.Tensor]) -> tuple[list[tf.Tensor], _Kept]:
        whole = dict(zip(self._computation.inputs, inputs, strict=True))
        checks, statistics = self._shape_checks(whole, self._computation.inputs), []
        arrived = [x for v, x in whole.items() if v.is_activation and x.dtype.is_floating][:1]
        previous: list[tf.Tensor] = []
        for loop in self._loops:
            with tf.control_dependencies(checks), _in_turn(loop, previous):
                forward = _run(loop, whole, arrived, lambda x: not x.is_activation)
            checks, previous = [], forward.results if loop.loop.dimensions else previous
            if failures := list(map(checked, loop.checked, forward.witnesses)):
                made = [y.value for y in loop.loop.results]
                results = delayed_until(failures, [whole[y] for y in made])
                whole.update(zip(made, results, strict=True))
            if not loop.loop.dimensions:
                checks += self._shape_checks(whole, [y.value for y in loop.loop.results])
            is_kept = loop.keeps_statistics or loop.loop.results[0].value in self._kept
            statistics.append(forward.statistics if is_kept else [])
        with tf.control_dependencies(checks):
            outputs = [tf.identity(whole[y]) for y in self._computation.outputs]
        return outputs, ([whole[y] for y in self._kept], statistics)

    def _shape_checks(self, whole: Whole, values: Sequence[Value]) -> list[tf.Operation]:
        """Sizes that were unknown while tracing, and met in an op, were taken to be equal."""
        size_of = size_reader(self._computation, whole)
        message = (
            "Tiled recomputation cannot broadcast an axis of size 1 whose size was unknown while "
            "tracing. Give that axis its size in the tensor's shape, or use granularity='full'."
        )
        return [
            tf.debugging.assert_equal(tf.shape(whole[value])[axis], size_of(size), message)
            for value in values
            for axis, size in enumerate(value.shape)
            if (value, axis) in self._computation.assumed
        ]

    def _backward_pass(
        self,
        inputs: list[tf.Tensor],
        kept: _Kept,
        output_grads: Gradients,
        numbers: Collection[int],
    ) -> Gradients:
        """Returns the gradients of the inputs of these numbers."""
        whole = dict(zip([*self._computation.inputs, *self._kept], inputs + kept[0], strict=True))
        # A loss's gradient does not depend on the loss, so both passes could hold a tile at once.
        losses = [whole[x] for x in self._kept if x not in self.stages.attended]
        losses = [] if self.stages.tile_rule else losses
        output_grads = [
            delayed_until(losses, [g])[0] if losses and isinstance(g, tf.Tensor) else g
            for g in output_grads
        ]
        statistics = dict(zip(self._loops, kept[1], strict=True))
        return self._through_loops(statistics, whole, output_grads, numbers)

    def _untiled_backward_pass(
        self, variable: tuple[dict[int, tf.Tensor], Gradients], fixed: dict[int, tf.Tensor]
    ) -> Gradients:
        """Takes the inputs by their numbers, and returns the gradients of those in `variable`.

        It goes through the same loops as the tiled pass, so a sparse gradient has the same rows.
        """
        sources, output_grads = variable
        whole = {self._computation.inputs[n]: x for n, x in (sources | fixed).items()}
        loops = [LoopPasses(self.stages, x, None, self._like_xla, False) for x in self.stages.loops]
        return self._through_loops({x: [] for x in loops}, whole, output_grads, sorted(sources))

    def _through_loops(
        self,
        statistics: dict[LoopPasses, list[tf.Tensor]],
        whole: Whole,
        output_grads: Gradients,
        numbers: Collection[int],
    ) -> Gradients:
        """Takes gradients back to the inputs of these numbers. `statistics` has all the loops."""
        computation, loops = self._computation, list(statistics)
        sources = [computation.inputs[number] for number in numbers]
        leads_back = self._leading_back(sources)
        grads: dict[Value, Gradient] = {}
        previous: Gradients = []
        for y, grad in zip(computation.outputs, output_grads, strict=True):
            if grad is not None and y in leads_back:
                grads[y] = gradient_sum(grads.get(y), grad)
        for place, loop in reversed(list(enumerate(loops))):
            incoming = [grads.pop(part.value, None) for part in loop.loop.results]
            wanted = tuple(x in leads_back for x in loop.needs)
            if any(g is not None for g in incoming) and any(wanted):
                if not loop.keeps_sparse:
                    incoming = [g if g is None else dense(g) for g in incoming]
                present = [g for g in incoming if g is not None]
                made = [y.value for y in loop.loop.results if loop.needs_results]
                statistics |= self._recompute(loop.needs + made, loops[: place + 1], whole, present)
                tensors, results = [whole[x] for x in loop.needs], [whole[y] for y in made]
                sparse = {
                    x: grads.pop(x)
                    for x in loop.needs
                    if isinstance(grads.get(x), tf.IndexedSlices)
                }
                so_far = [grads.get(x) for x in loop.needs]
                with _in_turn(loop, present + previous):
                    kept = results + statistics[loop]
                    sums = loop.backward(tensors, kept, incoming, wanted, so_far)
                previous = sums if loop.loop.dimensions else previous
                for x, total in zip(loop.needs, sums, strict=True):
                    grads[x] = gradient_sum(total, sparse.get(x))
        return [grads.get(x) for x in sources]

    def _recompute(
        self, values: list[Value], earlier: list[LoopPasses], whole: Whole, grads: list[tf.Tensor]
    ) -> dict[LoopPasses, list[tf.Tensor]]:
        """Makes these tensors again, but only once the gradients that they will meet exist.

        Returns the statistics of the loops that it ran.
        """
        missing, loops = set(values) - whole.keys(), []
        for loop in reversed(earlier):
            if missing.intersection(part.value for part in loop.loop.results):
                loops.append(loop)
                missing |= set(loop.needs) - whole.keys()
        return {x: _run(x, whole, grads, lambda _: True).statistics for x in reversed(loops)}


def _in_turn(loop: LoopPasses, earlier: Gradients) -> contextlib.AbstractContextManager[Any]:
    """Has a loop wait for these tensors. Unless it is compiled, it would start a tile at once."""
    waits = loop.loop.dimensions and loop.why_uncompiled
    return tf.control_dependencies([x for x in earlier if waits and isinstance(x, tf.Tensor)])


def _run(
    loop: LoopPasses, whole: Whole, after: list[tf.Tensor], waits: Callable[[Value], bool]
) -> Forward:
    """Adds a loop's results to `whole`. They are made only once the tensors `after` exist.

    An op that runs whole gets that delay through those of its inputs that `waits` chooses. Without
    it, all layers would cast or expand their weights as a step starts, and keep them to its end.
    A delay copies its tensor, so a look-up gets it through its indices and not through its table.
    """
    tensors = [whole[x] for x in loop.needs]
    if not loop.loop.dimensions:
        late = [x for x in loop.needs if waits(x) and _is_worth_a_delay(x)]
        if loop.keeps_sparse:
            late = [x for x in loop.needs if x.is_activation and x.dtype.is_integer]
        if internals.in_xla_context():
            late = [x for x in late if not x.sets_size]
        tensors = [
            delayed_until(after, [whole[x]])[0] if x in late else whole[x] for x in loop.needs
        ]
    forward = loop.forward(tensors, delayed_until(after, [tf.constant(True)])[0])
    for piece, y in zip(loop.loop.results, forward.results, strict=True):
        y.set_shape(piece.value.static_shape)
        whole.setdefault(piece.value, y)
    return forward


def _is_worth_a_delay(x: Value) -> bool:
    if x.is_activation:
        return bool(x.dtype.is_floating)
    if x.feeds_threshold:  # TensorFlow must fold it into a constant if it folds the plain one.
        return False
    # Tables that follow from positions would otherwise be folded into a constant for each layer.
    return x.node.type in ("Input", "Range") and (product(x.shape).known or 0) > SMALL
