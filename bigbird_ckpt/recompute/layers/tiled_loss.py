"""Running a step's heads in tiles, together with whatever the step does with their wide tensors.

The user's code is traced as it is, and two things then change in its graph. When a tape is asked
for a gradient, it is told that each head's exits come straight from that head's entries, through a
backward pass in tiles. When the step ends, the readers of the exits get them from a forward pass in
tiles. Nothing reads the wide tensors after that, so TensorFlow never computes them.

Either change is left out if it cannot be made. The plain ops are still there, and stay right.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.reports import BlockReport, block_reports
from bigbird_ckpt.recompute.blocks.running import run_block
from bigbird_ckpt.recompute.graphs.computation import Computation, NotTileable
from bigbird_ckpt.recompute.graphs.equivalents import dense_layers_at_once
from bigbird_ckpt.recompute.graphs.heads import (
    MANY_CLASSES,
    Head,
    WideTensors,
    ancestors,
    sources_of,
    wide_tensors,
    width_of,
)
from bigbird_ckpt.recompute.graphs.origins import origin_of
from bigbird_ckpt.recompute.graphs.stages import Stages, divide
from bigbird_ckpt.recompute.graphs.tracing import Trace, trace
from bigbird_ckpt.recompute.replay.context import may_recompute
from bigbird_ckpt.recompute.replay.effects import Effect, effect_of
from bigbird_ckpt.recompute.replay.region import run_region
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.context_variables import holding
from bigbird_ckpt.recompute.runtime.gradients import delayed_until, is_differentiable
from bigbird_ckpt.recompute.runtime.internals import tensor_id
from bigbird_ckpt.recompute.runtime.memory import tensor_bytes
from bigbird_ckpt.recompute.runtime.structures import map_tensors, tensors_in
from bigbird_ckpt.recompute.tiling.program_cache import program_for
from bigbird_ckpt.recompute.tiling.programs import TiledProgram
from bigbird_ckpt.recompute.tiling.spatial_stages import Kept, SpatialTiling

NAME = "the head and the loss"
_REMEDY = "Reduce each position's outputs to a few numbers first, and go on with those"
_T = TypeVar("_T")
_IS_FOLLOWED = contextvars.ContextVar("is_followed", default=False)


def tiles_heads() -> bool:
    """Tells whether the caller is inside a step whose heads are to run in tiles."""
    return _IS_FOLLOWED.get()


@dataclasses.dataclass(frozen=True)
class LossTiling:
    """When a head and its loss run in tiles.

    Attributes:
        least: The bytes of outputs below which they run plainly, with no report.
        obstacle: If they are known to gain nothing, the reason that is reported.
    """

    tile_size: int | None = None
    least: int = 0
    obstacle: str = ""


def _divide_alone(computation: Computation) -> Stages:
    """The two passes of a head are different calls, and share nothing but its entries."""
    return dataclasses.replace(divide(computation), keeps_results=False)


def _divide_head(computation: Computation) -> Stages:
    stages = _divide_alone(computation)
    if stages.held_wide:
        raise NotTileable(f"its {stages.held_wide[0]} needs all the outputs at once. {_REMEDY}")
    return stages


class _StepGraph:
    """What a step has done in one graph: its own, or that of a loop, a branch or a function."""

    def __init__(self) -> None:
        self.graph, self._device = tf.compat.v1.get_default_graph(), internals.current_device()
        self._earlier = set(self.graph.get_operations())
        self.backward: set[tf.Operation] = set()
        self.in_blocks: set[tf.Operation] = set()  # These follow a plan of their own.

    @contextlib.contextmanager
    def noting(self, ops: set[tf.Operation]) -> Iterator[None]:
        """Adds the ops that the block makes to a set."""
        before = len(self.graph.get_operations())
        yield
        ops.update(self.graph.get_operations()[before:])

    def is_forward(self, x: tf.Tensor) -> bool:
        """Tells whether this replica's forward pass has made a tensor, in this graph."""
        is_here = tf.is_symbolic_tensor(x) and x.graph is self.graph and x.op.device == self._device
        return is_here and x.op not in self._earlier and x.op not in self.backward

    def is_free(self, x: tf.Tensor) -> bool:
        """Tells whether a tensor may be made in a head's tiles."""
        return self.is_forward(x) and (x.op not in self.in_blocks or origin_of(x) is not None)

    def needed(self, result: Any) -> list[tf.Tensor]:
        """Lists the tensors that the graph will compute whatever reads them."""
        ops = (op for op in self.graph.get_operations() if op.device in ("", self._device))
        acting = (op for op in ops if effect_of(op.type) is not Effect.PURE and _has_state(op))
        scope = internals.copy_keras_scopes()[2]
        kept = [result, list(getattr(scope, "state_mapping", {}).values())]
        return [*(x for op in acting for x in op.inputs), *tensors_in(kept)]


def _has_state(op: tf.Operation) -> bool:
    definition = internals.op_definition(op.type)
    return definition is None or definition.is_stateful


class TiledStep:
    """Follows one call of a step, such as `train_step`. Without `tiling` it changes nothing.

    Attributes:
        reason: Why a head's outputs are held whole, or "" if none are. It is None for a step
            without a head.
        stages: The loops of the first head that runs in tiles, if any does.
        width, size: The most entries of a head at one position, and the bytes of all heads. Those
            are infinite if a size is unknown.
    """

    def __init__(self, model: keras.Layer, tiling: LossTiling | None) -> None:
        self._model, self._tiling, self._is_on = model, tiling or LossTiling(), tiling is not None
        self._graphs: dict[tf.Graph, _StepGraph] = {}
        self._is_busy = False
        self.stages: Stages | None = None
        self.reason: str | None = None
        self.width, self.size = 0, 0.0

    @property
    def is_tiled(self) -> bool:
        """Whether any head was computed in tiles."""
        return self.stages is not None

    def run(self, step: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
        """Returns `step(*args, **kwargs)` with its heads in tiles, and reports on them."""
        if tf.executing_eagerly() or not (self._is_on and may_recompute()):
            return step(*args, **kwargs)
        with (
            hooks.hooked(*internals.TAPE_GRADIENT, self._gradient),
            hooks.hooked(*internals.TRACE_FUNCTION, self._trace_function),
            hooks.hooked(run_block, hooks.BODY, self._block),
            hooks.hooked(run_region, hooks.BODY, self._region),
            dense_layers_at_once(),
            holding(_IS_FOLLOWED, True),
        ):
            result = self._in_this_graph(step, *args, **kwargs)
        self._report()
        return result

    def _block(self, proceed: hooks.Hook, block: Any, plan: Any, *args: Any) -> Any:
        run = functools.partial(self._region, proceed) if plan.granularity else proceed
        return run(block, plan, *args)

    def _region(self, proceed: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
        here = None if self._is_busy else self._graphs.get(tf.compat.v1.get_default_graph())
        with self._busy(), here.noting(here.in_blocks) if here else contextlib.nullcontext():
            return proceed(*args, **kwargs)

    def _trace_function(
        self, proceed: hooks.Hook, name: str, python_func: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_busy:
            return proceed(name, python_func, *args, **kwargs)
        body = functools.partial(self._in_this_graph, python_func, is_outermost=False)
        return proceed(name, body, *args, **kwargs)

    def _in_this_graph(
        self, function: Callable[..., _T], /, *args: Any, is_outermost: bool = True, **kwargs: Any
    ) -> _T:
        here = self._graphs[tf.compat.v1.get_default_graph()] = _StepGraph()
        try:
            result = function(*args, **kwargs)
        finally:
            del self._graphs[here.graph]
        if internals.is_recording() or not (is_outermost or here.backward):
            return result
        with self._busy():
            return self._forward_in_tiles(here, result)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """Our own tapes and functions are left alone."""
        before, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = before

    def _heads(
        self, here: _StepGraph, roots: Callable[[], Sequence[tf.Tensor]], done: dict[int, Any]
    ) -> Iterator[tuple[WideTensors, Head]]:
        """`done` gives, for each exit of an earlier head, the tensors that it now comes from."""
        for wide in wide_tensors(ancestors(roots()), here.is_forward):
            is_known = all(x.shape.is_fully_defined() for x in wide.products)
            is_large = tensor_bytes(wide.products) >= self._tiling.least or not is_known
            if is_large and any(map(here.is_free, wide.products)):
                yield wide, Head(wide, roots(), here.is_free, done)

    def _program(self, head: Head, constants: Sequence[int] = ()) -> tuple[Trace, TiledProgram]:
        if self._tiling.obstacle:
            raise NotTileable(self._tiling.obstacle)
        if head.blocker is not None:
            raise NotTileable(f"the step's op {head.blocker.name!r} needs all the outputs at once")
        with trace(lambda _: head.copy(constants), [head.activations()], {}, []) as traced:
            options = self._tiling.tile_size, self._model, NAME
            if not head.is_spatial:
                return traced, program_for(traced, _divide_head, *options, _divide_alone)
            tiling = SpatialTiling(repeats=2, keeps=Kept.NOTHING).for_trace(traced)
            return traced, program_for(traced, tiling, *options, tiling)

    def _gradient(
        self, proceed: hooks.Hook, tape: Any, targets: Any, sources: Any, **options: Any
    ) -> Any:
        here = self._graphs.get(tf.compat.v1.get_default_graph())
        if here is None or self._is_busy:
            return proceed(tape, targets, sources, **options)
        replaced = []
        with self._busy(), here.noting(here.backward):
            if not (internals.is_recording() or internals.is_paused()):  # by no second tape
                with internals.recording_on(tape):
                    replaced = self._backward_in_tiles(here, targets, sources)
            try:
                return proceed(tape, targets, sources, **options)
            finally:
                for x in replaced:  # The tape may be asked for another gradient.
                    with internals.recording_on(tape):
                        internals.record_again(x.op)

    def _backward_in_tiles(
        self, here: _StepGraph, targets: Sequence[tf.Tensor], sources: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Records the tiles on the tape. Returns the exits whose records it has replaced."""
        inner = [internals.captured_as(here.graph, x) for x in sources]
        asked, reached = set(map(tensor_id, inner)), _leading_to(inner, targets, here.graph)
        done: dict[int, Any] = {}
        replaced: list[tf.Tensor] = []
        for _, head in self._heads(here, lambda: targets, done):
            constants = [key for key, x in head.made.items() if _was_left_off_the_tape(x)]
            exits = [x for x in head.exits if is_differentiable(x) and internals.is_watched([x])]
            if not asked.isdisjoint(head.made):
                self.reason = "the step takes a gradient by the outputs"
            elif exits and not reached.isdisjoint(head.made):
                try:
                    _record(*self._program(head, constants), head, exits, reached)
                except NotTileable as obstacle:
                    self.reason = self.reason or str(obstacle)
                else:
                    done |= dict.fromkeys(map(tensor_id, exits), head.entries)
                    replaced += exits
        return replaced

    def _forward_in_tiles(self, here: _StepGraph, result: _T) -> _T:
        latest = [result]
        for wide, head in self._heads(here, lambda: here.needed(latest), {}):
            self.size += tensor_bytes(wide.products) or math.inf
            self.width = max(self.width, *map(width_of, wide.products))
            try:
                traced, program = self._program(head)
            except NotTileable as obstacle:
                self.reason = self.reason or str(obstacle)
                continue
            computed = program(traced.values, (), program.forward_only(traced.values))
            new = dict(zip(map(tensor_id, head.exits), traced.finish(computed), strict=True))
            for old in head.exits:
                internals.replace_readers(old, new[tensor_id(old)])
            latest[0] = _replaced(latest[0], new)
            self.stages, self.reason = self.stages or program.stages, self.reason or ""
        return latest[0]

    def _report(self) -> None:
        if self.reason is None:
            return
        reports, way = block_reports(self._model), None if self.reason else "tiled"
        report = BlockReport(NAME, way, 0, self.reason, self.stages)
        if self.reason and self.width >= MANY_CLASSES and report not in reports.values():
            warnings.warn(f"Tiled recomputation of {report}", stacklevel=4)
        reports[NAME] = report


def _was_left_off_the_tape(x: tf.Tensor) -> bool:
    is_watched = internals.is_watched
    return is_differentiable(x) and is_watched(list(sources_of(x))) and not is_watched([x])


def _replaced(structure: _T, new: dict[int, tf.Tensor]) -> _T:
    return map_tensors(lambda x: new.get(tensor_id(x), x), structure)


def _leading_to(
    sources: Sequence[tf.Tensor], targets: Sequence[tf.Tensor], graph: tf.Graph
) -> set[int]:
    """Returns the ids of the tensors through which the targets' gradient may reach a source."""
    tensors = ancestors(targets, _inputs_of)
    if not all(tf.is_symbolic_tensor(x) and x.graph is graph for x in sources):
        return set(tensors)  # The graph does not show where that source enters it.
    reached = set(map(tensor_id, sources))
    for key, x in tensors.items():
        if reached.intersection(map(tensor_id, _inputs_of(x))):
            reached.add(key)
    return reached


def _inputs_of(x: tf.Tensor) -> Sequence[tf.Tensor]:
    return x.op.inputs if tf.is_symbolic_tensor(x) else ()


def _record(
    traced: Trace, program: TiledProgram, head: Head, exits: list[tf.Tensor], reached: set[int]
) -> None:
    """Tells the tape that these exits come from a program. `reached` may lead to a source."""
    places = {tensor_id(y): place for place, y in enumerate(traced.outputs)}
    copies = dict(zip(map(tensor_id, head.exits), map(tensor_id, traced.result), strict=True))
    by_place = {places[copies[tensor_id(x)]]: x for x in head.exits}
    with internals.stop_recording():
        values = [tf.identity(by_place[place]) for place in range(len(places))]
    idle = [
        number
        for number, x in enumerate(traced.values)
        if tensor_id(x) not in reached or not internals.is_watched([x])
    ]
    attached = program(traced.values, idle, values)

    def backward(*grads: Any) -> list[Any]:
        """A loss's gradient does not depend on the loss, so both passes could run at once."""
        return [delayed_until(exits, [g])[0] if isinstance(g, tf.Tensor) else g for g in grads]

    sources = [attached[places[copies[tensor_id(x)]]] for x in exits]
    internals.record_operation("TiledHead", exits, sources, backward)
