"""Measuring what one block costs under a plan, and remembering it between runs."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import math
import os
import pathlib
import platform
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.reports import block_reports
from bigbird_ckpt.recompute.blocks.running import block_program, run_block
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.graphs import liveness
from bigbird_ckpt.recompute.graphs.unknown_sizes import largest_shape
from bigbird_ckpt.recompute.planning import trials
from bigbird_ckpt.recompute.replay.batch_norms import lean_batch_norms
from bigbird_ckpt.recompute.replay.undo import Irreversible
from bigbird_ckpt.recompute.runtime import capacity, hooks, internals
from bigbird_ckpt.recompute.runtime.cache_folder import cache_folder
from bigbird_ckpt.recompute.runtime.internals import tensor_id
from bigbird_ckpt.recompute.runtime.memory import can_measure, step_memory, tensor_bytes
from bigbird_ckpt.recompute.runtime.structures import by_id, map_tensors, tensors_in

_log = logging.getLogger(__name__)
FORMAT_VERSION = 12  # raise it whenever a layer's program changes what it costs
_LONGEST_RUN, _ENOUGH, _MOST_RUNS = 6.0, 0.1, 4  # seconds, seconds, runs
_TILED_PASSES = 5  # plain forward passes, in the time of which a tiled block takes both of its own
# A plain block inside a group, whose replay gives batch normalizations leaner gradients.
IN_GROUP = LayerPlan("in a group")
_ALLOCATOR = ("TF_ENABLE_ONEDNN_OPTS", "TF_CPU_ALLOCATOR_USE_BFC", "TF_ONEDNN_USE_SYSTEM_ALLOCATOR")
_SETTINGS = ("TF_XLA_FLAGS", "XLA_FLAGS", *_ALLOCATOR)


@dataclasses.dataclass(frozen=True)
class Cost:
    """What a block takes in a step, besides its inputs. Sizes are in bytes.

    Attributes:
        kept: Held from its forward to its backward pass.
        peak: The most it holds at once: that, its working memory and its gradients.
        seconds: Both passes together.
        follows_plan: False if it was to be tiled, and is recomputed whole.
        reads_inputs, reads_outputs: Whether its backward pass needs any of those tensors.
    """

    kept: float = 0
    peak: float = 0
    seconds: float = 0
    follows_plan: bool = True
    reads_inputs: bool = True
    reads_outputs: bool = True


@dataclasses.dataclass
class BlockCall:
    """One call of a block in a traced step, with all that is needed to make it again alone.

    Attributes:
        arguments: Its positional and keyword arguments, with the step's symbolic tensors.
        inputs: Those of the tensors, and of their Keras masks, that it reads.
        masks: By tensor id, the Keras mask that each argument had.
        differentiated: The ids of the inputs that get a gradient.
        weights: The weights that get a gradient.
        scopes: Keras' scopes at the call.
        work: The floating-point operations of its plain forward pass.
        signature: The same for calls that cost the same.
        normalizes: Whether it takes statistics of the batch.
        notes: Gets the sentences on what its tiles would hold whole. A step's calls share it.
        plain_estimate: What its plain graph shows, once that has been traced.
        by_footprint: The costs of tiles of space by their estimates, which several plans may share.
    """

    block: Block
    arguments: tuple[Sequence[Any], dict[str, Any]]
    inputs: list[tf.Tensor]
    masks: dict[int, Any]
    differentiated: set[int]
    weights: list[keras.Variable]
    scopes: list[Any]
    work: float
    signature: str
    normalizes: bool
    notes: list[str]
    plain_estimate: Cost | None = None
    by_footprint: dict[Cost | None, Cost | None] = dataclasses.field(default_factory=dict)

    def spec_of(self, x: tf.Tensor) -> tf.TensorSpec:
        """Returns the shape and dtype with which an input is measured."""
        return tf.TensorSpec(largest_shape(x), x.dtype)


@functools.cache
def flops_per_second() -> float:
    """Times a matrix product. A whole step reaches about half of that rate."""
    x, times = tf.ones([768, 768]), []
    for _ in range(4):
        start = time.perf_counter()
        float(tf.matmul(x, x)[0, 0])
        times.append(time.perf_counter() - start)
    return 768**3 / min(times)


def _trace(call: BlockCall, plan: LayerPlan) -> tuple[Any, list[tf.Tensor], list[tf.Tensor]]:
    """Returns both passes as a concrete function, the block's outputs and their gradients."""
    outputs: list[tf.Tensor] = []
    seeds: list[tf.Tensor] = []

    def passes(*samples: tf.Tensor) -> Any:
        stand_ins = dict(zip(map(tensor_id, call.inputs), samples, strict=True))

        def stand_in(x: tf.Tensor) -> tf.Tensor:
            if not tf.is_symbolic_tensor(x):
                return x
            key = tensor_id(x)
            if not x.dtype.is_floating and (known := tf.get_static_value(x)) is not None:
                stand_ins[key] = tf.constant(known)
            elif key not in stand_ins:  # It is only handed on.
                stand_ins[key] = tf.zeros(call.spec_of(x).shape, x.dtype)
            if call.masks.get(key) is not None:
                internals.set_keras_mask(stand_ins[key], map_tensors(stand_in, call.masks[key]))
            return stand_ins[key]

        args, kwargs = map_tensors(stand_in, call.arguments)
        sources = [x for key, x in stand_ins.items() if key in call.differentiated]
        scopes = [*call.scopes[:2], internals.copy_keras_scopes()[2]]
        with tf.GradientTape() as tape, internals.keras_scopes(scopes):
            tape.watch(sources)
            with lean_batch_norms() if plan == IN_GROUP else contextlib.nullcontext():
                result = run_block(
                    call.block, LayerPlan() if plan == IN_GROUP else plan, args, kwargs, True
                )
        given = by_id(stand_ins.values())
        made = by_id(y for y in tensors_in(result) if tensor_id(y) not in given)
        outputs[:] = [y for y in made.values() if y.dtype.is_floating]
        if not (outputs and (sources or call.weights)):
            return list(made.values())
        seeds[:] = [tf.negative(y) for y in outputs]
        return [g for g in tape.gradient(outputs, sources + call.weights, seeds) if g is not None]

    return trials.traced(passes, *map(call.spec_of, call.inputs)), outputs, seeds


def _estimate(function: Any, outputs: list[tf.Tensor], seeds: list[tf.Tensor]) -> Cost:
    """TensorFlow runs an op as soon as it can, so only those that follow a gradient run late."""
    graph = function.graph
    seed_ops = {seed.op.name for seed in seeds}
    ops, late = liveness.needed_ops(graph), set(seed_ops)
    for op in ops:
        if any(
            earlier.name in late for earlier in (*(x.op for x in op.inputs), *op.control_inputs)
        ):
            late.add(op.name)
    ops.sort(key=lambda op: op.name in late)
    left_out = {liveness.buffer_of(y).name for y in outputs} | {seed.name for seed in seeds}
    kept, peak = None, 0
    for op, total, live in liveness.timeline(ops, graph.outputs):
        if kept is None and op.name in late:
            kept = sum(size for name, size in live.items() if name not in left_out)
        peak = max(peak, total)
    backward = (op for op in ops if op.name in late and op.name not in seed_ops)
    read = {x.name for op in backward for x in liveness.buffers_read_by(op)}
    return Cost(
        *(kept or 0, peak, liveness.work(ops) / flops_per_second(), True),
        any(x.name in read for x in graph.inputs if x.dtype != tf.resource),
        any(liveness.buffer_of(y).name in read for y in outputs),
    )


class _Divided(BaseException):
    """Ends a trace once a block's loops are known, and has their `Footprint` as its argument."""


def _footprint(call: BlockCall, plan: LayerPlan) -> Cost | None:
    """Loops over space and time estimate themselves, since tracing them all would take long."""

    def divide(proceed: hooks.Hook, *args: Any) -> None:
        raise _Divided(proceed(*args).stages.footprint)

    try:
        with hooks.hooked(block_program, hooks.BODY, divide):
            _trace(call, plan)
    except _Divided as found:
        kept, peak, work = found.args[0]
        return Cost(kept, peak, work / flops_per_second())
    except Exception:
        _log.debug("Cannot trace %s %s.", call.block.name, plan, exc_info=True)
    if report := block_reports(call.block.owner).get(call.block.name):
        call.notes += [f"It cannot run in tiles, because {report.reason}."]
    return None


def _run(call: BlockCall, function: Any, estimate: Cost) -> Cost:
    samples = [trials.sample_like(call.spec_of(x)) for x in call.inputs]
    times: list[float] = []

    def run() -> Any:
        start = time.perf_counter()
        result = function(*samples)
        tf.test.experimental.sync_devices()
        times.append(time.perf_counter() - start)
        return result

    with trials.variables_kept(function):
        returned = tensor_bytes(run())
        may_profile = not liveness.has_lists(function.graph)
        peak = step_memory(run, False, _MOST_RUNS, may_profile) + returned
        del times[1:]  # measuring memory slows a run
        while sum(times[1:]) < _ENOUGH and len(times) <= _MOST_RUNS:
            run()
    # Sampling can miss a short peak that the graph shows, but XLA needs less than its graph.
    least = estimate.kept if _has_calls(function.graph) else estimate.peak
    return dataclasses.replace(estimate, peak=max(peak, least), seconds=min(times))


def _has_calls(graph: tf.Graph) -> bool:
    return any("Call" in op.type or "While" in op.type for op in liveness.needed_ops(graph))


def cost_of(
    call: BlockCall, plan: LayerPlan, most_to_run: float, plain: Cost | None = None
) -> Cost | None:
    """Returns what a block costs under a plan, or None if it cannot run under that plan.

    The block is traced alone. It is then run and measured, unless its graph shows that it would
    take more than `most_to_run` bytes, more than is free, or too long, or that it has an effect
    that cannot be undone. In that case the graph's figures stand.

    A plan that only repeats plain ops is not run either, if their cost `plain` is given.
    Its graph says how much it adds to that, more exactly than a clock would. A replay that
    holds less than the plain passes has other ops, as for a batch normalization, and is run.
    """
    if plan == IN_GROUP and not call.normalizes:
        return plain
    key = repr([call.signature, plan])
    if most_to_run and (stored := stored_cost(key)):
        return stored
    if plan.space:
        cost = _footprint(call, plan)
        if same := call.by_footprint.get(cost):
            return same
        measured = cost and _measured(call, lambda: _trace(call, plan)[0], cost, key, most_to_run)
        call.by_footprint[cost] = measured
        return measured
    try:
        function, outputs, seeds = _trace(call, plan)
    except Exception:  # If the block itself is at fault, the real step raises that again.
        _log.debug("Cannot trace %s %s.", call.block.name, plan, exc_info=True)
        return None
    cost = _estimate(function, outputs, seeds)
    report = block_reports(call.block.owner).get(call.block.name)
    if plan.granularity == "tiled" and report:
        if report.granularity == "full":
            return dataclasses.replace(cost, follows_plan=False)
        call.notes += [report.reason] if report.reason else []
    if plan.granularity is None:
        call.plain_estimate = cost
    elif plain and not _has_calls(function.graph):
        base = call.plain_estimate = call.plain_estimate or _estimate(*_trace(call, LayerPlan()))
        if plan.granularity != "full" or cost.peak >= base.peak:
            seconds = plain.seconds * cost.seconds / base.seconds if base.seconds else plain.seconds
            peak = cost.peak + max(plain.peak - base.peak, 0)
            return dataclasses.replace(cost, peak=peak, seconds=seconds)
    if plan.granularity == "tiled" or plan.micro_batch_size:  # whose graphs hide their work
        cost = dataclasses.replace(cost, seconds=_TILED_PASSES * call.work / flops_per_second())
    return _measured(call, lambda: function, cost, key, most_to_run)


def _measured(
    call: BlockCall, traced: Callable[[], Any], cost: Cost, key: str, most_to_run: float
) -> Cost:
    """Returns a measurement in place of an estimate, if the block can be run."""
    needed = 1.5 * cost.peak + tensor_bytes(call.inputs)
    is_too_large = cost.peak >= most_to_run or needed > capacity.free_memory()
    if is_too_large or cost.seconds > _LONGEST_RUN or not can_measure():
        return cost
    try:
        cost = _run(call, traced(), cost)
    except (tf.errors.OpError, Irreversible):  # Made-up inputs may be invalid, or too large.
        return cost
    store_cost(key, cost)
    return cost


def _cache_file(key: str) -> pathlib.Path:
    gpus = tf.config.get_visible_devices("GPU")
    machine = [
        platform.node(),
        os.cpu_count(),
        tf.config.threading.get_intra_op_parallelism_threads(),
        [tf.config.experimental.get_device_details(gpu).get("device_name") for gpu in gpus],
        tf.config.experimental.tensor_float_32_execution_enabled(),
        tf.__version__,
        keras.__version__,
        [os.environ.get(name) for name in _SETTINGS],
    ]
    digest = hashlib.sha256(repr([FORMAT_VERSION, machine, key]).encode()).hexdigest()[:32]
    return cache_folder() / f"{digest}.json"


def stored_cost(key: str) -> Cost | None:
    """Returns this machine's stored cost for `key`, or None if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        stored = json.loads(_cache_file(key).read_bytes())
        values: list[Any] = [stored[field.name] for field in dataclasses.fields(Cost)]
        if stored["version"] == FORMAT_VERSION and all(0 <= x < math.inf for x in values):
            return Cost(*values)
    return None


def store_cost(key: str, cost: Cost) -> None:
    """Keeps a cost for later runs. Where that fails, planning only takes longer."""
    with contextlib.suppress(OSError):
        (path := _cache_file(key)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(cost)}))
