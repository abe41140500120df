"""Running one block plainly, with some modules recomputed, recomputed whole, or in tiles."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.blocks import parts
from bigbird_ckpt.recompute.blocks.reports import BlockReport, block_reports
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.blocks.selective import recomputing_modules
from bigbird_ckpt.recompute.graphs.computation import NotTileable
from bigbird_ckpt.recompute.graphs.examples import divide_examples
from bigbird_ckpt.recompute.graphs.heads import divide_block, note_origins
from bigbird_ckpt.recompute.graphs.tracing import trace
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

# By a block's class and its make-up, why it cannot be replayed.
_OBSTACLES: weakref.WeakKeyDictionary[type, dict[object, str | None]] = weakref.WeakKeyDictionary()
_MANY_PAIRS = 2**22
_NO_PRODUCT = "it has no attention, and no matrix product over positions"


@dataclasses.dataclass(frozen=True)
class Block:
    """A call of one or more Keras layers that is recomputed as a unit.

    Attributes:
        name: How errors and reports refer to it, such as "layer 'encoder_0'".
        function: Makes the call.
        owner: The layer that it calls, or else the model whose layers it calls. Its report is
            filed there.
        layers: The layers that it calls, if that is not just `owner`.
        falls_back: Whether the blocks inside it are recomputed if it cannot be replayed itself.
        adapter: For a block whose stack hands on something else than its arguments and result,
            `adapter(call, x)` takes the former from `x`, calls, and returns what to hand on.
        handover: If another block of its stack comes before it, `handover(x)` is what it gets. This
            runs outside any region that starts with the block.
    """

    name: str
    function: Callable[..., Any]
    owner: keras.layers.Layer
    layers: Sequence[keras.layers.Layer] = ()
    falls_back: bool = False
    adapter: Callable[[Callable[..., Any], Any], Any] | None = None
    handover: Callable[[Any], Any] = lambda x: x

    @classmethod
    def of(cls, layer: keras.layers.Layer, function: Callable[..., Any] | None = None) -> "Block":
        """Returns the block that calls one layer, by default in the usual way."""
        return cls(f"layer {layer.name!r}", function or layer, layer)

    @property
    def called_layers(self) -> Sequence[keras.layers.Layer]:
        """Its `layers`, or else its owner."""
        return self.layers or [self.owner]

    @property
    def inner_blocks(self) -> list[keras.layers.Layer]:
        """The layers inside it that hold other layers."""
        return parts.inner_blocks(self.called_layers)

    @property
    def weights(self) -> list[keras.Variable]:
        """The weights of the layers that it calls."""
        return [weight for layer in self.called_layers for weight in layer.weights]

    @property
    def takes_plan(self) -> bool:
        """Whether the layer carries out a tiled or selective plan itself, given as `recompute`."""
        return not self.layers and getattr(type(self.owner), "takes_layer_plan", False)


def saved_activations(x: Any) -> list[tf.Tensor]:
    """Lists what is worth offloading of the first argument of a block or group."""
    return [tensor for tensor in tensors_in(x) if tensor.dtype.is_floating and tensor.shape.rank]


@internals.unconverted
@hooks.hookable
def run_block(
    block: Block, plan: LayerPlan, args: Sequence[Any], kwargs: dict[str, Any], training: bool
) -> Any:
    """Calls a block as the plan says.

    One that cannot be tiled is recomputed whole, and the blocks inside it are tiled.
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
        return _by_inner_blocks(block, plan, training)(*args, **kwargs)
    if block.takes_plan and plan.granularity != "full":
        if kwargs.get("recompute") in (None, LayerPlan()):  # else its own stack has a policy
            kwargs = kwargs | {"recompute": plan}
        if needs_gradient and plan.granularity == "tiled":
            inside = [block.owner, *internals.sublayers(block.owner, recursive=False)]
            attentions = sum("Attention" in type(layer).__name__ for layer in inside)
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
    return run_region(block.function, args, kwargs, block.name, training=training, frozen=frozen)


def _report(block: Block, report: BlockReport) -> None:
    reports = block_reports(block.owner)
    if report.reason not in ("", _NO_PRODUCT) and reports.get(block.name) != report:
        start = "Recomputation" if report.granularity == "parts" else "Tiled recomputation"
        warnings.warn(f"{start} of {report}", stacklevel=3)
    reports[block.name] = report


def _by_inner_blocks(block: Block, plan: LayerPlan, training: bool) -> Callable[..., Any]:
    """Returns the block's function, in which each block inside it runs under the plan."""

    def run(layer: keras.Layer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inner = dataclasses.replace(Block.of(layer, function), falls_back=block.falls_back)
        return run_block(inner, dataclasses.replace(plan, offload=False), args, kwargs, training)

    return parts.with_inner_blocks(block.function, block.inner_blocks, run)


def _replay_obstacle(block: Block, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """Tries the first call among alike blocks that have other blocks inside them."""
    if internals.in_symbolic_call() or not block.inner_blocks:
        return None
    obstacles, make_up = _OBSTACLES.setdefault(type(block.owner), {}), parts.make_up(block.owner)
    if make_up not in obstacles:
        obstacles[make_up] = parts.replay_obstacle(block.function, args, kwargs, block.name)
    return obstacles[make_up]


def _run_in_micro_batches(
    block: Block, plan: LayerPlan, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if not may_recompute():
        return block.function(*args, **kwargs)
    if (
        getattr(type(block.owner), "takes_micro_batch_size", False)
        and block.function is block.owner
    ):
        return block.function(*args, **kwargs, micro_batch_size=plan.micro_batch_size)
    args, kwargs = tf.nest.map_structure(
        lambda x: tf.constant(x) if isinstance(x, np.ndarray) else x, (args, kwargs)
    )
    try:
        with trace(block.function, args, kwargs, block.called_layers) as traced:
            size = plan.micro_batch_size
            program = program_for(traced, divide_examples, size, block.owner, block.name)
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


def _run_in_tiles(
    block: Block, plan: LayerPlan, args: Sequence[Any], kwargs: dict[str, Any], training: bool
) -> Any:
    name, program, looked_up = block.name, None, []
    if block.layers:
        tracing = trace(block.function, args, kwargs, block.layers)
    else:
        tracing = shared_trace(block.function, args, kwargs, block.owner)
    try:
        with tracing as traced:
            program = program_for(traced, divide_block, plan.tile_size, block.owner, name)
            stages = program.stages
            if not stages.attended and not any(loop.dimensions for loop in stages.loops):
                raise NotTileable(_NO_PRODUCT)
    except NotTileable as obstacle:
        report = BlockReport(name, "full", reason=str(obstacle))
    else:
        report = BlockReport(name, "tiled", len(stages.attended), " ".join(stages.notes))
    if expects_gradient(training):
        _report(block, report)
    if program and report.granularity == "tiled":
        computed, count = program(traced.values, traced.frozen), len(traced.outputs)
        result, looked_up = traced.finish(computed[:count]), computed[count:]
    else:
        if report.reason != _NO_PRODUCT and block.inner_blocks:
            block = dataclasses.replace(block, function=_by_inner_blocks(block, plan, training))
        result = _run_whole(block, args, kwargs, training)
    if program:
        note_origins(traced, program.stages.computation, result, looked_up)
    return result
