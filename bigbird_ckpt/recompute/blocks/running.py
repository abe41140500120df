"""Running one block plainly, with some modules recomputed, recomputed whole, or in tiles."""

import dataclasses
import logging
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.blocks import parts
from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.finding import Partition, Role, Rules
from bigbird_ckpt.recompute.blocks.reports import BlockReport, block_reports
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.blocks.selective import recomputing_modules
from bigbird_ckpt.recompute.blocks.splitting import ENTERED, Splitter, taking_over
from bigbird_ckpt.recompute.graphs.computation import NotTileable
from bigbird_ckpt.recompute.graphs.examples import divide_examples
from bigbird_ckpt.recompute.graphs.origins import divide_block, note_origins
from bigbird_ckpt.recompute.graphs.totals import has_totals_over_examples
from bigbird_ckpt.recompute.graphs.tracing import NEW_VARIABLES, Trace, trace
from bigbird_ckpt.recompute.graphs.twins import shared_trace
from bigbird_ckpt.recompute.replay.context import may_recompute
from bigbird_ckpt.recompute.replay.offload import offloading
from bigbird_ckpt.recompute.replay.region import run_region
from bigbird_ckpt.recompute.replay.watching import expects_gradient
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.frozen import handle_ids
from bigbird_ckpt.recompute.runtime.gradients import RecomputeError
from bigbird_ckpt.recompute.runtime.structures import tensors_in
from bigbird_ckpt.recompute.tiling.program_cache import program_for
from bigbird_ckpt.recompute.tiling.programs import TiledProgram
from bigbird_ckpt.recompute.tiling.spatial_stages import SpatialTiling, has_neighbours

_log = logging.getLogger(__name__)
# By a block's class and its code, why it cannot be replayed.
_OBSTACLES: weakref.WeakKeyDictionary[type, dict[object, str | None]] = weakref.WeakKeyDictionary()
_MANY_PAIRS = 2**22
_NO_PRODUCT = "it has no attention, and no matrix product over positions"
_UNREMARKABLE = (_NO_PRODUCT, NEW_VARIABLES)


def saved_activations(x: Any) -> list[tf.Tensor]:
    """Lists what is worth offloading of the first argument of a block or group."""
    return [tensor for tensor in tensors_in(x) if tensor.dtype.is_floating and tensor.shape.rank]


@internals.unconverted
@hooks.hookable
def run_block(
    block: Block, plan: LayerPlan, args: Sequence[Any], kwargs: dict[str, Any], training: bool
) -> Any:
    """Calls a block as the plan says.

    One that cannot be tiled is recomputed whole, and what can be tiled inside it is.
    """
    if block.adapter:
        inner = dataclasses.replace(block, adapter=None)
        return block.adapter(lambda *a, **k: run_block(inner, plan, a, k, training), *args)
    if plan.granularity is None:
        return block.function(*args, **kwargs)
    needs_gradient = expects_gradient(training)
    if plan.micro_batch_size and not internals.in_symbolic_call():
        return _run_in_micro_batches(block, plan, args, kwargs)
    if block.falls_back and needs_gradient and (obstacle := _replay_obstacle(block, args, kwargs)):
        _report(block, BlockReport(block.name, "parts", reason=obstacle))
        return by_inner_blocks(block, plan, training)(*args, **kwargs)
    if block.takes_plan and plan.granularity != "full":
        if kwargs.get("recompute") in (None, LayerPlan()):  # else its own stack has a policy
            kwargs = kwargs | {"recompute": plan}
        if needs_gradient and plan.granularity == "tiled":
            attentions = sum(hasattr(layer, "query_layer") for layer in block.all_layers)
            block_reports(block.owner)[block.name] = BlockReport(block.name, "tiled", attentions)
        return block.function(*args, **kwargs)
    if plan.granularity == "selective":
        return _run_selectively(block, plan, args, kwargs, needs_gradient)
    with offloading(saved_activations(args[:1]) if plan.offload else []):
        if plan.granularity == "tiled" and not internals.in_symbolic_call():
            is_worth_it = needs_gradient or any(map(_is_long, tensors_in([args, kwargs])))
            if is_worth_it and may_recompute():
                return _run_in_tiles(block, plan, args, kwargs, training)
        return _run_whole(block, args, kwargs, training)


def _run_whole(block: Block, args: Sequence[Any], kwargs: dict[str, Any], training: bool) -> Any:
    frozen = handle_ids(weight for weight in block.weights if not weight.trainable)
    options: dict[str, Any] = {"training": training, "frozen": frozen, "takes_turns": True}
    return run_region(block.function, args, kwargs, block.name, **options)


def _report(block: Block, report: BlockReport) -> None:
    reports = block_reports(block.owner)
    if report.reason not in ("", *_UNREMARKABLE) and reports.get(block.name) != report:
        start = "Recomputation" if report.granularity == "parts" else "Tiled recomputation"
        warnings.warn(f"{start} of {report}", stacklevel=3)
    _log.debug("%s", report)
    reports[block.name] = report


def by_inner_blocks(block: Block, plan: LayerPlan, training: bool) -> Callable[..., Any]:
    """Returns the block's function, in which each block inside it runs under the plan."""

    def run(layer: keras.Layer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inner = Block.of(layer, taking_over(function))
        inner = dataclasses.replace(inner, falls_back=block.falls_back)
        return run_block(inner, dataclasses.replace(plan, offload=False), args, kwargs, training)

    return parts.with_inner_blocks(block.function, parts.inner_blocks(block.layers), run)


def _replay_obstacle(block: Block, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """Returns why a block cannot be replayed, or None. Equal blocks are tested only once.

    A block is not tested unless it has other blocks inside it, to which it could fall back.
    """
    if internals.in_symbolic_call() or not parts.inner_blocks(block.layers):
        return None
    obstacles, code = _OBSTACLES.setdefault(type(block.owner), {}), block.code
    if code not in obstacles:
        obstacles[code] = parts.replay_obstacle(block.function, args, kwargs, block.name)
    return obstacles[code]


def _run_in_micro_batches(
    block: Block, plan: LayerPlan, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if not may_recompute():
        return _run_whole(block, args, kwargs, False)
    if (
        getattr(type(block.owner), "takes_micro_batch_size", False)
        and block.function is block.owner
    ):
        return block.function(*args, **kwargs, micro_batch_size=plan.micro_batch_size)
    args, kwargs = tf.nest.map_structure(
        lambda x: tf.constant(x) if isinstance(x, np.ndarray) else x, (args, kwargs)
    )
    try:
        with trace(block.function, args, kwargs, block.layers) as traced:
            options = plan.micro_batch_size, block.owner, block.name
            if has_totals_over_examples(traced):
                tiling = SpatialTiling(axes=(), must_divide=True).for_trace(traced)
                program = program_for(traced, tiling, *options)
            else:
                program = program_for(traced, divide_examples, *options)
    except NotTileable as obstacle:
        raise RecomputeError(
            f"Cannot run {block.name} on a few examples at a time: {obstacle}. Leave out "
            "micro_batch_size, or give it to the layers around that op."
        ) from None
    return traced.finish(program(traced.values, traced.frozen))


def _run_selectively(
    block: Block, plan: LayerPlan, args: Sequence[Any], kwargs: dict[str, Any], needs_gradient: bool
) -> Any:
    if plan.offload:
        raise ValueError(
            f"Selective recomputation of {block.name} cannot offload. Use granularity='full'."
        )
    if not needs_gradient:
        return block.function(*args, **kwargs)
    with recomputing_modules(plan.modules, block.owner, block.name):
        return block.function(*args, **kwargs)


def _is_long(x: tf.Tensor) -> bool:
    """Tells whether the scores for this input may be large, even without a backward pass."""
    batch, *rest = (x.shape.as_list() if x.shape.rank else []) + [1]
    length = tf.TensorShape(rest[:-2] or rest[:1]).num_elements()
    return length is None or (batch or 1) * length**2 >= _MANY_PAIRS


@hooks.hookable
def block_program(traced: Trace, block: Block, plan: LayerPlan) -> TiledProgram:
    """Returns the program that runs a block's trace in tiles, or raises `NotTileable`."""
    options = plan.tile_size, block.owner, block.name
    if plan.space or has_neighbours(traced):
        tiling = (plan.space or SpatialTiling()).for_trace(traced)
        program = program_for(traced, tiling, *options)
    else:
        program = program_for(traced, divide_block, *options)
    if not program.stages.attended and not any(loop.dimensions for loop in program.stages.loops):
        raise NotTileable(_NO_PRODUCT)
    return program


def _run_in_tiles(
    block: Block, plan: LayerPlan, args: Sequence[Any], kwargs: dict[str, Any], training: bool
) -> Any:
    name, program, looked_up = block.name, None, []
    if block.is_layer:
        tracing = shared_trace(block.function, args, kwargs, block.owner)
    else:
        tracing = trace(block.function, args, kwargs, block.layers, over_time=True)
    try:
        with tracing as traced:
            program = block_program(traced, block, plan)
            stages = program.stages
    except NotTileable as obstacle:
        report = BlockReport(name, "full", reason=str(obstacle))
    else:
        report = BlockReport(name, "tiled", len(stages.attended), " ".join(stages.notes), stages)
    if program and report.granularity == "tiled":
        computed, count = program(traced.values, traced.frozen), len(traced.outputs)
        result, looked_up = traced.finish(computed[:count]), computed[count:]
    elif report.reason in _UNREMARKABLE:
        result = _run_whole(block, args, kwargs, training)
    else:
        tiler = PartTiler(plan, Rules(least_tiled=1, may_copy_code=True), training, block)
        in_parts = dataclasses.replace(block, function=lambda *a, **k: tiler.run(block, a, k))
        result = _run_whole(in_parts, args, kwargs, training)
        report = tiler.report(block) or report
    if expects_gradient(training):
        _report(block, report)
    if program and not program.stages.tile_rule:
        note_origins(traced, program.stages.computation, result, looked_up)
    return result


class PartTiler(Splitter):
    """Runs in tiles each part of a call that is worth it, and all else plainly.

    Args:
        untileable: A block that is known not to run in tiles as a whole.
    """

    def __init__(
        self, plan: LayerPlan, rules: Rules, training: bool, untileable: Block | None = None
    ) -> None:
        super().__init__(rules)
        self._untileable, self._is_cut = untileable, False
        self._plan, self._training = dataclasses.replace(plan, offload=False), training
        self._tiled: dict[str, Block] = {}

    def accepted(self, root: Block, partition: Partition) -> Partition:
        if root is not self._untileable:
            return partition
        self._is_cut = sum(span.role is not Role.PLAIN for span in partition.spans) > 1
        return partition if self._is_cut else ENTERED

    def run_blocks(self, blocks: Sequence[Block], x: Any, training: bool) -> Any:
        for block in blocks:
            plan = self._plan if block.may_tile else LayerPlan()
            x = run_block(block, plan, [x], {}, self._training)
            self._tiled |= {block.name: block} if block.may_tile else {}
        return x

    def report(self, whole: Block) -> BlockReport | None:
        """Reports a block as tiled if it was only divided around a layer with its own tiles."""
        reports = [block_reports(x.owner).get(name) for name, x in self._tiled.items()]
        if not (self._is_cut and any(x.takes_plan for x in self._tiled.values())):
            return None
        if not all(report and report.granularity == "tiled" for report in reports):
            return None
        return BlockReport(
            whole.name, "tiled", sum(report.attentions for report in reports if report)
        )
