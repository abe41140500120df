"""Finding a step's blocks, and the memory of all that is around them, without running the step.

The step is traced once. Each block is traced plainly, and gets a stand-in for its backward pass
that only makes gradients of the right sizes. The graph then shows what the rest holds, and when.
"""

import bisect
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.running import run_block
from bigbird_ckpt.recompute.blocks.schedule import Group, LayerPlan, Node, Step, indices, renumbered
from bigbird_ckpt.recompute.blocks.stacks import run_stack
from bigbird_ckpt.recompute.graphs import liveness
from bigbird_ckpt.recompute.graphs.fingerprints import fingerprint
from bigbird_ckpt.recompute.planning import calibration, trials
from bigbird_ckpt.recompute.planning.calibration import BlockCall, Cost
from bigbird_ckpt.recompute.planning.cost_model import (
    IMPOSSIBLE,
    BlockCosts,
    HeldTensor,
    SavedInput,
    Workload,
    total_size,
)
from bigbird_ckpt.recompute.replay.batch_norms import is_batch_statistic
from bigbird_ckpt.recompute.replay.logits import logits_of
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.gradients import attach_gradient
from bigbird_ckpt.recompute.runtime.internals import get_keras_mask, tensor_id
from bigbird_ckpt.recompute.runtime.memory import tensor_bytes, weight_bytes
from bigbird_ckpt.recompute.runtime.ranks import current_ranks, simulated_rank
from bigbird_ckpt.recompute.runtime.structures import by_id, map_tensors, tensors_in

Progress = Callable[[str], None]
UNDECIDED = LayerPlan("undecided")  # marks a block for which the planner is to choose


class SecondOrder(Exception):
    """The step differentiates the gradient of the block whose number is the argument."""

    ag_pass_through = True


@dataclasses.dataclass
class _Visit:
    """Where one call of a block lies in the traced step.

    Attributes:
        start, end: The number of ops in the graph before and after the call.
        in_stack: The number of the call of `run_stack` that made it, or None.
        follows: Whether its first argument is the previous block's result.
        backward: The number of ops before each of its backward passes, and the gradients it got.
        handed_out: The ids of its results, their logits, its losses and the values that it assigns.
    """

    call: BlockCall
    start: int
    end: int
    ops: list[tf.Operation]
    result: Any
    in_stack: int | None
    follows: bool
    backward: list[tuple[int, list[tf.Tensor]]]
    handed_out: set[int]

    @property
    def is_read_inside(self) -> bool:
        """Whether a later op may need the gradient of a tensor that it left in an attribute."""
        inside = set(self.ops)
        floats = (y for op in self.ops if op.inputs for y in op.outputs if y.dtype.is_floating)
        inner = (y for y in floats if tensor_id(y) not in self.handed_out)
        readers = (op for y in inner if y.op.type != "StopGradient" for op in y.consumers())
        return any(op not in inside and op.type != "StopGradient" for op in readers)


class _Recorder:
    """Hooks into the running of blocks and stacks while a step is traced."""

    def __init__(self, only: LayerPlan | None) -> None:
        self._only = only
        self.visits: list[_Visit] = []
        self.notes: list[str] = []
        self._graph = tf.compat.v1.get_default_graph()
        self._stack: int | None = None
        self._stacks = 0
        self.schedule: list[Node] = []
        self._is_inside = False

    def stack(self, proceed: hooks.Hook, nodes: Sequence[Node], *args: Any, **kwargs: Any) -> Any:
        """Notes the groups, and runs their blocks one by one."""
        is_other = self._only and any(getattr(x, "plan", None) != self._only for x in nodes)
        if self._is_inside or is_other:
            return proceed(nodes, *args, **kwargs)
        blocks, x, *rest = args
        self._stacks += 1
        outer, self._stack = self._stack, self._stacks
        try:
            for node in nodes:
                first, members = len(self.schedule), indices(node)
                marked = [Step(index, LayerPlan("full")) for index in members]
                x = proceed(
                    marked if isinstance(node, Group) else [node], blocks, x, *rest, **kwargs
                )
                if isinstance(node, Group) and len(self.schedule) == first + len(members):
                    self.schedule[first:] = [renumbered(node, len(self.visits) - 1 - members[-1])]
            return x
        finally:
            self._stack = outer

    def block(
        self,
        proceed: hooks.Hook,
        block: Block,
        plan: LayerPlan,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        training: bool,
    ) -> Any:
        graph = self._graph
        is_elsewhere = tf.compat.v1.get_default_graph() is not graph
        is_other = plan.granularity is None or plan != (self._only or plan)
        if is_other or self._is_inside or is_elsewhere:
            outer, self._stack = self._stack, None  # The blocks that it calls are not the stack's.
            try:
                return proceed(block, plan, args, kwargs, training)
            finally:
                self._stack = outer
        given = by_id(filter(tf.is_symbolic_tensor, tensors_in([args, kwargs])))
        masks = {key: get_keras_mask(x) for key, x in given.items()}
        arguments, scopes = map_tensors(lambda x: x, (args, kwargs)), internals.copy_keras_scopes()
        handed_out: list[tf.Tensor] = []

        def add_loss(proceed: hooks.Hook, layer: keras.Layer, loss: Any) -> None:
            handed_out.extend(tensors_in(loss))
            proceed(layer, loss)

        start, self._is_inside = len(graph.get_operations()), True
        try:
            with internals.stop_recording(), hooks.hooked(keras.Layer, "add_loss", add_loss):
                result = proceed(block, LayerPlan(), args, kwargs, training)
        finally:
            self._is_inside = False
        ops = graph.get_operations()[start:]
        read = by_id(x for op in ops for x in op.inputs)
        candidates = given | by_id(tensors_in(list(masks.values())))
        inputs = [x for key, x in candidates.items() if key in read and tf.is_symbolic_tensor(x)]
        watched = [x for x in inputs if x.dtype.is_floating and internals.is_watched([x])]
        weights = [w for w in block.weights if w.trainable] if internals.is_recording() else []
        roles = [tensor_id(x) in by_id(watched) for x in inputs], [w.shape for w in weights]
        # The ops show what a number or a text does, but not whether the code can be replayed.
        code = [(name, [x for x in rest if isinstance(x, tuple)]) for name, *rest in block.code]
        sizes, shapes = list(map(liveness.size_of, inputs)), [x.shape for x in inputs]
        call = BlockCall(
            *(block, arguments, inputs, masks, set(by_id(watched)), weights, scopes),
            liveness.work(ops),
            repr([fingerprint(ops, with_values=False), roles, sizes, shapes, code]),
            any(is_batch_statistic(op.type, op.inputs) for op in ops),
            self.notes,
        )
        backward: list[tuple[int, list[tf.Tensor]]] = []
        handed_out += tensors_in([result, list(map(logits_of, tensors_in(result)))])
        stateless = internals.copy_keras_scopes()[2]
        handed_out += tensors_in(list(getattr(stateless, "state_mapping", {}).values()))
        result = self._with_stand_in(result, given, watched, weights, backward)
        follows = bool(self.visits and args) and args[0] is self.visits[-1].result
        end = len(graph.get_operations())
        self.schedule.append(Step(len(self.visits), plan))
        self.visits.append(
            _Visit(
                call,
                start,
                end,
                ops,
                result,
                self._stack,
                follows,
                backward,
                set(by_id(handed_out)),
            )
        )
        return result

    def _with_stand_in(
        self,
        result: Any,
        given: dict[int, tf.Tensor],
        watched: list[tf.Tensor],
        weights: list[keras.Variable],
        backward: list[tuple[int, list[tf.Tensor]]],
    ) -> Any:
        floats = (y for y in tensors_in(result) if y.dtype.is_floating)
        made = by_id(y for y in floats if tensor_id(y) not in given)
        sources = watched + [internals.stored_value(weight) for weight in weights]
        if not (made and sources):
            return result

        def gradients(grads: list[Any]) -> list[tf.Tensor]:
            present = [tf.convert_to_tensor(g) for g in grads if g is not None]
            backward.append((len(self._graph.get_operations()), present))
            first = sum(tf.cast(tf.reshape(g, [-1])[0], tf.float32) for g in present)
            results = [tf.fill(tf.shape(x), tf.cast(first, x.dtype)) for x in sources]
            return attach_gradient(results, [*sources, *present], differentiated_again, False)

        def differentiated_again(_: list[Any]) -> list[Any]:
            raise SecondOrder(number)

        number = len(self.visits)
        attached = attach_gradient(list(made.values()), sources, gradients)
        for old, new in zip(made.values(), attached, strict=True):
            if (mask := get_keras_mask(old)) is not None:
                internals.set_keras_mask(new, mask)
        replaced = dict(zip(made, attached, strict=True))
        return map_tensors(lambda y: replaced.get(tensor_id(y), y), result)


def _described(graph: tf.Graph, name: str, size: int) -> HeldTensor:
    tensor = graph.get_tensor_by_name(name)
    *scopes, _ = re.sub(r"_1(?=/)", "", tensor.op.name).split("/")
    is_gradient = scopes[:1] == ["gradient_tape"] or tensor.op.type == "Fill"
    layer = "/".join(scope for scope in scopes if scope != "gradient_tape") or "the step"
    shape = "x".join(str(n or "?") for n in tensor.shape or ())
    what = "a gradient" if is_gradient else f"the result of {tensor.op.type}"
    return HeldTensor(layer, f"{what}, {shape} {tensor.dtype.name}", size)


class _Analysis:
    """Follows the traced step op by op. The blocks' own tensors and saved inputs are left out."""

    def __init__(self, graph: tf.Graph, visits: list[_Visit]) -> None:
        self.visits, self._graph = visits, graph
        self._describe = functools.cache(functools.partial(_described, graph))
        self._inner = {op.name: number for number, v in enumerate(visits) for op in v.ops}
        self._ops = liveness.needed_ops(graph)
        # An op that runs before older ones, as a head's tiles do, takes the place of the next.
        numbers = {op: number for number, op in enumerate(graph.get_operations())}
        places = itertools.accumulate((numbers[op] for op in reversed(self._ops)), min)
        self._places = {op.name: at for op, at in zip(reversed(self._ops), places, strict=True)}
        self.inputs = self._saved_inputs()
        self.around: list[list[HeldTensor]] = [[] for _ in visits]
        self.before: list[list[HeldTensor]] = [[] for _ in range(len(visits) + 1)]
        self.work = liveness.work(op for op in self._ops if op.name not in self._inner)
        self._follow()

    def _buffer(self, x: tf.Tensor) -> tf.Tensor:
        return liveness.buffer_of(x, self._inner)

    def _saved_inputs(self) -> list[dict[str, SavedInput]]:
        ends = [visit.end for visit in self.visits]
        last_reader: dict[str, int] = {}
        for op in self._ops:
            if op.type not in ("IdentityN", "Shape"):
                reader = bisect.bisect_right(ends, self._places[op.name])
                last_reader.update((self._buffer(x).name, reader) for x in op.inputs)
        saved: list[dict[str, SavedInput]] = [{} for _ in self.visits]
        seen: set[str] = set()
        for visit, inputs in zip(self.visits, saved, strict=True):
            for x in map(self._buffer, visit.call.inputs if visit.backward else ()):
                if x.name not in seen and (size := liveness.allocated_bytes(x)):
                    producer, last = self._inner.get(x.op.name, -1), last_reader.get(x.name, 0)
                    inputs[x.name] = SavedInput(self._describe(x.name, size), producer, last)
                    seen.add(x.name)
        return saved

    def _follow(self) -> None:
        events = [(visit.start, n, None) for n, visit in enumerate(self.visits)]
        events += [(at, n, got) for n, v in enumerate(self.visits) for at, got in v.backward]  # type: ignore[misc]
        events.sort(key=lambda event: -event[0])
        holding, most = 0, [0] * len(self.before)
        for op, total, live in liveness.timeline(self._ops, self._graph.outputs, self._inner):
            while events and events[-1][0] <= self._places[op.name]:
                _, number, gradients = events.pop()
                for name in self.inputs[number]:
                    total -= live.pop(name, 0)
                counted = {self._buffer(x).name for x in [*(gradients or ()), *op.outputs]}
                held = [self._describe(*item) for item in live.items() if item[0] not in counted]
                self.around[number] = max(self.around[number], held, key=total_size)
                holding = number + (gradients is None)
            if total > most[holding] and op.name not in self._inner:
                most[holding] = total
                self.before[holding] = [self._describe(*item) for item in live.items()]
                if (working := total - sum(live.values())) > 0:
                    self.before[holding].append(HeldTensor(op.name, "its working memory", working))

    def joins(self, number: int) -> bool:
        """Tells whether one region may hold a block together with the one before it."""
        visit, previous = self.visits[number], self.visits[number - 1]
        is_trained = bool(number and visit.backward and previous.backward)
        return is_trained and visit.in_stack is not None and visit.in_stack == previous.in_stack


def _stack_numbers(visits: list[_Visit]) -> list[int]:
    """Numbers the stacks as they first run. A stack that runs twice keeps its number."""
    by_layer: dict[object, int] = {}
    numbers: list[int] = []
    for place, visit in enumerate(visits):
        previous, block = visits[place - 1], visit.call.block
        is_alike = type(block.owner) is type(previous.call.block.owner) or visit.follows
        goes_on = place and visit.in_stack == previous.in_stack and (visit.in_stack or is_alike)
        fresh = numbers[-1] if goes_on else max(numbers, default=-1) + 1
        numbers.append(by_layer.setdefault((id(block.owner), block.name), fresh))
    return numbers


def _costs(call: BlockCall, ops: list[tf.Operation], most_to_run: float, progress: Progress) -> Any:
    ranks = current_ranks().size

    @functools.cache
    def under(plan: LayerPlan) -> Cost:
        plain = under(LayerPlan()) if plan.granularity else None
        progress(f"Measuring {call.block.name}: {plan}.")
        with simulated_rank(ranks):
            cost = trials.isolated(lambda: calibration.cost_of(call, plan, most_to_run, plain))
        if cost is None and plan.granularity is None:  # It cannot run alone, and may keep all.
            size = sum(liveness.allocated_bytes(y) for op in ops for y in op.outputs)
            return Cost(size, size, 3 * call.work / calibration.flops_per_second())
        return cost or IMPOSSIBLE

    return under


def _only_plain(under: Callable[[LayerPlan], Cost], plan: LayerPlan) -> Cost:
    return under(plan) if plan.granularity is None else IMPOSSIBLE


def trace_workload(
    step: Callable[[Any], Any],
    sample: Any,
    most_to_run: float = math.inf,
    progress: Progress = lambda _: None,
    only: LayerPlan | None = None,
) -> Workload:
    """Describes a training step for the planner. The step is traced, and not run.

    Args:
        step: Takes the sample and returns the gradients. Its blocks are those that it runs through
            `run_block` with any plan but the plain one.
        sample: Tensors or `tf.TensorSpec`s of known shapes, in any structure.
        most_to_run: A block that takes fewer bytes is run and measured. The others are
            estimated from their graphs.
        progress: Is told of each measurement as it starts.
        only: If given, a block with any other plan follows it, and counts as the rest of the step.

    Raises:
        SecondOrder: The step differentiates a block's gradient.
    """
    recorders: list[_Recorder] = []

    def recorded(sample: Any) -> Any:
        recorders.append(recorder := _Recorder(only))
        with (
            hooks.hooked(run_block, hooks.BODY, recorder.block),
            hooks.hooked(run_stack, hooks.BODY, recorder.stack),
        ):
            return step(sample)

    progress("Tracing the step.")
    graph = trials.isolated(lambda: trials.traced(recorded, sample)).graph
    visits = recorders[-1].visits
    analysis, stacks = _Analysis(graph, visits), _stack_numbers(visits)
    distinct: dict[str, Any] = {}
    blocks = []
    for number, visit in enumerate(visits):
        call = visit.call
        if not visit.backward:
            signature = f"{call.signature} forward"
            call = dataclasses.replace(call, differentiated=set(), weights=[], signature=signature)
        under = distinct.setdefault(call.signature, _costs(call, visit.ops, most_to_run, progress))
        if only and visit.backward and visit.is_read_inside:
            under = functools.partial(_only_plain, under)
        shapes = tuple(tuple(call.spec_of(x).shape) for x in call.inputs)
        first = next((shape[0] for shape in shapes if shape), 1)
        blocks.append(
            BlockCosts(
                *(call.block.name, under, list(analysis.inputs[number].values()), stacks[number]),
                *(analysis.joins(number), analysis.around[number], analysis.before[number]),
                weight_bytes(call.weights),
                first,
                max((tensor_bytes(got) for _, got in visit.backward), default=0),
                call.block.may_tile,
                call.normalizes,
                shapes if call.block.is_spatial else None,
            )
        )
    seconds = analysis.work / trials.isolated(calibration.flops_per_second)
    ranks = current_ranks().size if current_ranks().distributes else 1
    head, gradients = analysis.before[-1], tensor_bytes(graph.outputs)
    schedule, notes = recorders[-1].schedule, recorders[-1].notes
    made = (y for visit in visits for op in visit.ops for y in op.outputs if y.dtype.is_floating)
    unknown = sum(liveness.allocated_bytes(y) for y in made if not y.shape.is_fully_defined())
    return Workload(
        blocks, head, gradients, seconds, ranks, schedule=schedule, notes=notes, varying=unknown
    )
