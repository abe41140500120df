"""Running a model's head, its compiled loss and its compiled metrics a few positions at a time.

During a step, the call of the compiled loss is traced together with the head's ops. The compiled
metrics are traced along with it, and their updates wait until the step asks for them. A gradient by
a tensor of the head, such as the logits, goes through the plain loss, and so has them made whole.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.reports import BlockReport, block_reports
from bigbird_ckpt.recompute.graphs.computation import NotTileable
from bigbird_ckpt.recompute.graphs.heads import Head, copied_trace
from bigbird_ckpt.recompute.graphs.stages import Stages, divide
from bigbird_ckpt.recompute.graphs.tracing import Trace, trace
from bigbird_ckpt.recompute.replay.context import may_recompute
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.frozen import frozen_reads
from bigbird_ckpt.recompute.runtime.gradients import RecomputeError
from bigbird_ckpt.recompute.runtime.internals import tensor_id
from bigbird_ckpt.recompute.runtime.memory import tensor_bytes
from bigbird_ckpt.recompute.runtime.structures import map_tensors, tensors_in
from bigbird_ckpt.recompute.tiling.program_cache import program_for

NAME = "the head and the loss"
_WORTH_A_WARNING = 1024  # entries for each position


def _is_by_position(y: tf.Tensor) -> bool:
    return bool((y.shape.rank or 0) > 2 and y.dtype.is_floating and y.shape[-1])


def _check_never_whole(stages: Stages, widths: set[int]) -> None:
    for loop in stages.loops:
        for x in (piece.value for piece in loop.results):
            is_wide = len(x.shape) > 1 and x.shape[-1].known in widths
            if is_wide and x.is_activation and not x.is_scores:
                readers = (node for node in stages.computation.nodes if x in node.inputs)
                raise NotTileable(f"its {next(readers, x.node)} needs all the outputs at once")


@dataclasses.dataclass(frozen=True)
class LossTiling:
    """When the head and the loss run in tiles.

    Attributes:
        least: The bytes of outputs below which they run plainly, with no report.
        obstacle: If they are known to gain nothing, the reason that is reported.
    """

    tile_size: int | None = None
    least: int = 0
    obstacle: str = ""


class TiledStep:
    """Follows one call of `train_step` or `test_step`.

    Attributes:
        reason: Why the outputs are held whole, or "" if they are not. It is None for a model
            without a head that widens each position.
        stages: The loops of the head and the loss, if they run in tiles.
        width, size: The most entries of an output at one position, and the outputs' bytes.
    """

    def __init__(self, model: keras.Model, tiling: LossTiling) -> None:
        self._model, self._tiling = model, tiling
        self.stages: Stages | None = None
        self._heads: list[Head] = []
        self._bypassed: set[int] = set()  # the ids of the tensors that no tiled loss reads
        self._metric_arguments: list[Any] = []
        self._metric_updates: list[tuple[keras.Variable, tf.Tensor]] = []
        self.reason: str | None = (
            None if tiling.least else "its step does not call the compiled loss"
        )
        self.width = self.size = 0

    @property
    def is_tiled(self) -> bool:
        """Whether the loss was computed in tiles."""
        return self.stages is not None

    def loss(self, proceed: Any, loss: Any, y: Any, outputs: Any, weights: Any = None) -> Any:
        if loss is not internals.compiled_loss_and_metrics(self._model)[0]:
            return proceed(loss, y, outputs, weights)
        by_position = list(filter(_is_by_position, tensors_in(outputs)))
        self.width = max((x.shape[-1] for x in by_position), default=0)
        self.size, self.reason = tensor_bytes(by_position), self._tiling.obstacle or None
        is_small = self.size < self._tiling.least and all(
            x.shape.is_fully_defined() for x in by_position
        )
        if by_position and not (is_small or self.reason) and may_recompute():
            try:
                return self._tiled_loss(lambda *a: proceed(loss, *a), y, outputs, weights)
            except NotTileable as obstacle:
                self.reason = str(obstacle) if self._heads or tf.executing_eagerly() else None
        return proceed(loss, y, outputs, weights)

    def _tiled_loss(self, call_loss: Callable[..., Any], y: Any, outputs: Any, weights: Any) -> Any:
        if tf.executing_eagerly():
            raise NotTileable("the step runs eagerly, so it has made the outputs already")
        heads = (Head(x) for x in tensors_in(outputs) if _is_by_position(x))
        self._heads = [head for head in heads if head.widens]
        if not self._heads:
            raise NotTileable("no matrix product widens its outputs")
        loss, metrics = internals.compiled_loss_and_metrics(self._model)
        for compiled in (loss, metrics):
            if compiled is not None and not compiled.built:
                compiled.build(y, outputs)

        def call(*_: Any) -> Any:
            copies = {id(head.output): head.copy() for head in self._heads}
            copied = map_tensors(lambda x: copies.get(id(x), x), outputs)
            value = call_loss(y, copied, weights)
            if metrics is not None:
                metrics.update_state(y, copied, weights)
            return value

        activations = [x for head in self._heads for x in head.activations()]
        with trace(call, [activations, y, weights], {}, []) as traced:
            program = program_for(traced, divide, self._tiling.tile_size, self._model, NAME)
            _check_never_whole(program.stages, {head.output.shape[-1] for head in self._heads})
        self.stages = program.stages
        self._bypassed.update(key for head in self._heads for key in head.made)
        frozen = frozen_reads(traced.values, self._model.non_trainable_weights)
        computed = program(traced.values, traced.frozen | frozen)
        self._hold_back(traced, computed, [] if metrics is None else metrics.variables)
        self._metric_arguments, self.reason = tf.nest.flatten([y, outputs, weights]), ""
        return self._with_plain_gradient(traced.finish(computed), traced)

    def _with_plain_gradient(self, loss: tf.Tensor, traced: Trace) -> tf.Tensor:
        """Lets a tape reach the outputs. The graph gets no such edge, or it would compute them."""
        originals = {key: x for head in self._heads for key, x in head.originals.items()}
        given, count = [*traced.values, *originals.values()], len(traced.values)
        sources = [x for x in given if x.dtype.is_floating]

        @tf.function(autograph=False)  # A tape sees its call, but would not see copied ops.
        def plain_loss(values: list[tf.Tensor]) -> tf.Tensor:
            outputs = dict(zip(originals, values[count:], strict=True))
            return copied_trace(traced, values[:count], outputs)[tensor_id(traced.result)]

        def backward(grad: tf.Tensor) -> list[Any]:
            if self._bypassed.isdisjoint(internals.gradient_sources()):
                return [grad, *(None for _ in sources)]
            self.reason = "the step takes a gradient by the outputs"
            with tf.GradientTape() as tape:
                values = list(map(tf.identity, given))
                floats = [x for x in values if x.dtype.is_floating]
                tape.watch(floats)
                value = plain_loss(values)
            return [None, *tape.gradient(value, floats, grad)]

        with internals.stop_recording():
            result = tf.identity(loss)
        internals.record_operation("TiledLoss", [result], [loss, *sources], backward)
        return result

    def graph_gradient(self, proceed: Any, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._bypassed.isdisjoint(map(tensor_id, tensors_in(xs))):
            raise RecomputeError(
                "Cannot take tf.gradients by the model's outputs, because its head and its loss "
                "run in tiles. Use a tf.GradientTape, or granularity='full'."
            )
        return proceed(ys, xs, *args, **kwargs)

    def _hold_back(
        self, traced: Trace, computed: list[tf.Tensor], variables: list[keras.Variable]
    ) -> None:
        values, held = (
            dict(zip(map(id, traced.outputs), computed, strict=True)),
            set(map(id, variables)),
        )
        self._metric_updates = [(v, values[id(x)]) for v, x in traced.updates if id(v) in held]
        traced.updates = [(v, x) for v, x in traced.updates if id(v) not in held]

    def metrics(
        self, proceed: Any, metrics: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
    ) -> None:
        expected, self._metric_arguments = self._metric_arguments, []
        given = tf.nest.flatten([y_true, y_pred, sample_weight])
        is_ours = metrics is internals.compiled_loss_and_metrics(self._model)[1]
        graph = tf.compat.v1.get_default_graph()  # The loss may have been in a branch or a loop.
        is_ours &= all(value.graph is graph for _, value in self._metric_updates)
        if not is_ours or list(map(id, given)) != list(map(id, expected)):
            return proceed(metrics, y_true, y_pred, sample_weight=sample_weight)
        for variable, value in self._metric_updates:
            variable.assign(value)

    def finish(self) -> None:
        """Looks for ops of the step that use the outputs, and so have them computed after all."""
        readers = [op.name for head in self._heads for op in head.other_readers()]
        if self.reason == "" and readers:
            self.reason = f"the step's op {min(readers)!r} reads the outputs too"


@contextlib.contextmanager
def tiling_loss(model: keras.Model, tiling: LossTiling) -> Iterator[TiledStep]:
    """Tiles the head and the loss of the step that runs in the block, and reports on that."""
    step = TiledStep(model, tiling)

    with (
        hooks.hooked(*internals.COMPILED_LOSS, step.loss),
        hooks.hooked(*internals.COMPILED_METRICS, step.metrics),
        hooks.hooked(*internals.GRAPH_GRADIENTS, step.graph_gradient),
    ):
        yield step
    step.finish()
    if step.reason is not None:
        report = BlockReport(NAME, None if step.reason else "tiled", 0, step.reason, step.stages)
        if (
            step.reason
            and step.width >= _WORTH_A_WARNING
            and report not in block_reports(model).values()
        ):
            warnings.warn(f"Tiled recomputation of {report}", stacklevel=3)
        block_reports(model)[NAME] = report
