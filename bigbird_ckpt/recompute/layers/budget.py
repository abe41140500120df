"""A memory budget for the whole training step of any Keras model.

The model's layers stay as they are. During a step, each call of a block takes its turn in one
schedule, which the planner has made for batches of that size.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.schedule import LayerPlan, Node, Step, indices, renumbered
from bigbird_ckpt.recompute.blocks.stacks import LayerCache, run_stack
from bigbird_ckpt.recompute.layers import segments, steps, structure
from bigbird_ckpt.recompute.layers.looped_stacks import run_looped_blocks
from bigbird_ckpt.recompute.layers.tiled_loss import tiling_loss
from bigbird_ckpt.recompute.planning import planner, trials
from bigbird_ckpt.recompute.planning.cost_model import Prediction, Workload, total_size
from bigbird_ckpt.recompute.planning.schedules import (
    Schedule,
    fastest_schedule,
    with_possible_groups,
)
from bigbird_ckpt.recompute.planning.workloads import trace_workload, weight_bytes
from bigbird_ckpt.recompute.policies.budgets import covers
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.replay.context import is_training, may_recompute
from bigbird_ckpt.recompute.runtime import hooks, internals

_WIDE = 1024  # outputs, from which a last layer is taken for a head
_SMALL_GRAPH = 12  # layers, up to which an inner functional model is one block
_HEAVY_HEAD = 4  # a head is worth tiling if it takes this fraction of the budget


class _Local(threading.local):
    is_following = False


_LOCAL = _Local()


@dataclasses.dataclass(frozen=True, eq=False)
class StepPlan:
    """How a step runs on batches up to one size.

    Attributes:
        shapes: Those of the tensors in the largest batch.
        tiles_loss: Whether the head and the compiled loss run in tiles.
    """

    shapes: tuple[tuple[int, ...], ...]
    budget: int
    workload: Workload
    prediction: Prediction[Schedule]
    tiles_loss: bool


def _holds_blocks(layer: keras.Layer) -> bool:
    is_large_graph = structure.is_graph(layer) and len(structure.children_of(layer)) > _SMALL_GRAPH
    return is_large_graph or structure.holds_stack(layer)


def _looks_up(layer: keras.Layer) -> bool:
    """Goes by most of the weights, since a block may hold rotary positions or a table of biases."""
    embeddings = (
        x for x in (layer, *internals.sublayers(layer)) if "Embedding" in type(x).__name__
    )
    tables = {id(weight): weight for x in embeddings for weight in x.weights}
    return 2 * weight_bytes(list(tables.values())) > weight_bytes(layer.weights)


def _is_head(layer: keras.Layer) -> bool:
    widths = (weight.shape[-1] for weight in layer.weights if len(weight.shape) > 1)
    return not structure.children_of(layer) and max(widths, default=0) >= _WIDE


class _Blocks:
    """The blocks of a model. Embeddings and heads belong to none.

    Attributes:
        graphs: The ids of the functional models whose layers are cut into blocks.
        looped: The ids of the blocks that some layer's own `call` or step runs.
        outside: The ids of the layers that are in no block.
    """

    def __init__(self, model: keras.Layer) -> None:
        self.graphs: set[int] = set()
        self.looped: set[int] = set()
        self.outside: set[int] = set()
        self._inside: set[int] = set()
        self._visit(model)
        self.graphs -= self._inside
        self.looped -= self._inside

    def _visit(self, parent: keras.Layer) -> None:
        graph = internals.graph_of(parent) if isinstance(parent, keras.Sequential) else parent
        is_graph = isinstance(graph, internals.Functional)
        self.graphs.update([id(graph)] * is_graph)
        children = structure.children_of(parent)
        for child in children:
            is_network = structure.is_graph(child) and structure.has_no_call(parent)
            if _holds_blocks(child) or is_network:
                self.outside.add(id(child))
                self._visit(child)
            elif _looks_up(child) or (child is children[-1] and _is_head(child)):
                self.outside.add(id(child))
            else:
                self._inside.update(map(id, internals.sublayers(child)))
                (self._inside if is_graph else self.looped).add(id(child))


class _Turns:
    """Hands out a schedule in the order of the calls. Without one, each block is marked."""

    def __init__(self, schedule: Schedule | None) -> None:
        self._nodes = {place: node for node in schedule or () for place in indices(node)}
        self._default = LayerPlan("full" if schedule is None else None)
        self._graph, self._place = tf.compat.v1.get_default_graph(), 0

    @property
    def apply_here(self) -> bool:
        """Blocks inside a branch, a loop or an inner function run as they are."""
        return tf.compat.v1.get_default_graph() is self._graph and not internals.in_symbolic_call()

    def take(self) -> tuple[int, Node]:
        """Returns the next call's place, and the node that it is in."""
        place, self._place = self._place, self._place + 1
        return place, self._nodes.get(place) or Step(place, self._default)

    def take_stack(self, count: int) -> list[Node]:
        """Returns the nodes of the next calls, numbered from 0."""
        first = self._place
        return [renumbered(node, -first) for node in {self.take()[1]: 0 for _ in range(count)}]


def _following(
    model: keras.Layer, schedule: Schedule | None, tiles_loss: bool, step: Callable[[], Any]
) -> Any:
    """Returns `step()`, in which the model's blocks follow the schedule."""
    blocks, turns = _Blocks(model), _Turns(schedule)

    def run_graph(proceed: hooks.Hook, graph: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        flat = keras.tree.flatten(inputs)
        is_symbolic = any(isinstance(x, keras.KerasTensor) for x in flat)
        if args or options or is_symbolic or id(graph) not in blocks.graphs or not turns.apply_here:
            return proceed(graph, inputs, *args, **options)
        values = dict(zip(map(id, graph.inputs), flat, strict=False))
        fine = segments.fine_segments(graph, blocks.outside)
        for is_chosen, run in itertools.groupby(fine, lambda segment: segment.is_chosen):
            stack = [segments.block_of(graph, segment) for segment in run]
            plain = [Step(index, LayerPlan()) for index in range(len(stack))]
            nodes = turns.take_stack(len(stack)) if is_chosen else plain
            values = run_stack(nodes, stack, values, (), {}, True)
        return internals.pack_outputs(graph, [values[id(y)] for y in graph.outputs])

    def is_block(layer: keras.Layer) -> bool:
        return id(layer) in blocks.looped and turns.apply_here

    with contextlib.ExitStack() as stack:
        stack.enter_context(_no_other_planning())
        stack.enter_context(hooks.hooked(keras.Function, internals.RUN_GRAPH, run_graph))
        if tiles_loss:
            stack.enter_context(tiling_loss(model, None))
        return run_looped_blocks(step, is_block, lambda _: turns.take(), True)


@contextlib.contextmanager
def _no_other_planning() -> Iterator[None]:
    """Keeps the model's `call`, and inner models with budgets, from planning for themselves."""
    before, _LOCAL.is_following = _LOCAL.is_following, True
    try:
        yield
    finally:
        _LOCAL.is_following = before


def plans_of(model: keras.Layer) -> dict[str, list[StepPlan]]:
    """Returns the plans made so far for a model's "train_step" and for its "call"."""
    return LayerCache.of(model).get(StepPlan, lambda: {"train_step": [], "call": []})


def _plan(
    model: Any, budget: int | str, method: str, arguments: Any, step: Callable[[Any], Any]
) -> StepPlan:
    """Returns a plan that covers these arguments. `step(arguments)` gives the gradients."""
    tensors = [x for x in tf.nest.flatten(arguments) if isinstance(x, tf.Tensor)]
    shapes, plans = tuple(tuple(x.shape) for x in tensors), plans_of(model)[method]
    is_known = all(x.shape.is_fully_defined() for x in tensors)
    if covering := [plan for plan in plans if covers(plan.shapes, shapes)]:
        return (min if is_known else max)(covering, key=lambda plan: plan.shapes)
    if not is_known:
        raise ValueError(
            f"memory_budget needs the sizes of a batch, which this step leaves open: {list(shapes)}"
            ". Give enable_recomputation your largest batch as sample=..."
        )
    sample = [tf.TensorSpec(x.shape, x.dtype) if tf.is_symbolic_tensor(x) else x for x in tensors]

    def gradients(tensors: list[tf.Tensor]) -> list[Any]:
        each = iter(tensors)
        given = tf.nest.map_structure(
            lambda x: next(each) if isinstance(x, tf.Tensor) else x, arguments
        )
        return [gradient for _, gradient in step(given) if gradient is not None]

    def under(schedule: Schedule | None, tiles_loss: bool) -> Callable[[Any], Any]:
        return lambda x: _following(model, schedule, tiles_loss, lambda: gradients(x))

    is_compiled = method == "train_step" and bool(getattr(model, "jit_compile", False))
    planner.warn_if_compiled(is_compiled)
    with steps.outside_the_step(model):
        if method == "train_step" or not all(x.built for x in internals.sublayers(model)):
            with _no_other_planning():
                steps.make_variables(gradients, sample)
        has_state = getattr(getattr(model, "optimizer", None), "built", False)
        reserved = planner.reserved_bytes(model.trainable_weights, has_optimizer_state=has_state)
        size = planner.budget_bytes(budget, reserved)
        workload, tiles_loss = trace_workload(under(None, False), sample), False
        if method == "train_step" and _HEAVY_HEAD * total_size(workload.head) > size:
            tiled = trace_workload(under(None, True), sample)
            if total_size(tiled.head) < total_size(workload.head):
                workload, tiles_loss = tiled, True

        def trial(schedule: Schedule) -> int:
            return planner.trial_memory(under(schedule, tiles_loss), sample)

        def trace(schedule: Schedule) -> None:
            trials.isolated(lambda: trials.traced(under(schedule, tiles_loss), sample))

        possible = functools.cache(lambda: with_possible_groups(workload, trace))

        def search(target: float) -> Prediction[Schedule]:
            best = fastest_schedule(workload, target)
            if all(isinstance(node, Step) for node in best.choice) or possible() is workload:
                return best
            return fastest_schedule(possible(), target)

        prediction = planner.choose(search, size, trial)
    plans.append(StepPlan(shapes, size, workload, prediction, tiles_loss))
    return plans[-1]


def plan_train_step(model: Any, budget: int | str, data: Any) -> StepPlan:
    """Returns the plan for `model.train_step(data)`, which is made if there is none yet."""
    plain = structure.plain_class(type(model))
    train_step = functools.partial(plain.train_step, model)
    step = functools.partial(steps.gradients_of_step, train_step)
    return _plan(model, budget, "train_step", data, step)


def plan_call(model: Any, budget: int | str, args: Any, kwargs: dict[str, Any]) -> StepPlan:
    """Returns the plan for a call in training, which is made if there is none yet."""

    def step(arguments: Any) -> steps.Gradients:
        args, kwargs = arguments
        return steps.gradients_of_call(model, lambda: model(*args, **kwargs | {"training": True}))

    return _plan(model, budget, "call", (args, kwargs), step)


def budgeted_methods(plain: Any, policy: RecomputePolicy) -> dict[str, Callable[..., Any]]:
    """Returns the methods by which a variant of the class `plain` keeps the policy's budget."""
    budget: Any = policy.memory_budget

    def is_idle() -> bool:
        return _LOCAL.is_following or internals.in_symbolic_call() or not may_recompute()

    @internals.unconverted
    @functools.wraps(plain.call)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(convert(plain.call), self, *args, **kwargs)
        if not (is_training(kwargs) or internals.is_recording()) or is_idle():
            return run()
        return _following(self, plan_call(self, budget, args, kwargs).prediction.choice, False, run)

    @internals.unconverted
    def train_step(self: Any, data: Any) -> Any:
        run = functools.partial(convert(plain.train_step), self, data)
        if is_idle():
            return run()
        pinned = LayerCache.of(self).get("pinned", list)
        plan = pinned[-1] if pinned else plan_train_step(self, budget, data)
        return _following(self, plan.prediction.choice, plan.tiles_loss, run)

    def make_train_function(self: Any, force: bool = False) -> None:
        """Keras' function would leave a batch's sizes open, so each batch is looked at first."""
        functions: dict[StepPlan, Any] = {}

        def train_on(data: Any) -> Any:
            local = self.distribute_strategy.experimental_local_results(data)[0]
            local = tf.nest.map_structure(_as_tensor, local)
            plan, pinned = (
                plan_train_step(self, budget, local),
                LayerCache.of(self).get("pinned", list),
            )
            if plan not in functions:
                plain.make_train_function(self, force=True)
                functions[plan], self.train_function = self.train_function, train_function
            pinned.append(plan)
            try:
                return functions[plan](iter([data]))
            finally:
                pinned.pop()

        def train_function(iterator: Any) -> Any:
            logs = list(map(train_on, itertools.islice(iterator, self.steps_per_execution)))
            if not logs:
                raise StopIteration
            return logs[-1]

        if force or self.train_function is None:
            self.train_function = train_function

    def convert(function: Callable[..., Any]) -> Callable[..., Any]:
        return internals.autograph_like_caller()(function)

    methods: dict[str, Any] = (
        {} if plain.call in (keras.Model.call, keras.Layer.call) else {"call": call}
    )
    if issubclass(plain, keras.Model):
        methods |= {"train_step": train_step, "make_train_function": make_train_function}
    return methods


def _as_tensor(x: Any) -> Any:
    is_absent = x is None or isinstance(x, tf.experimental.Optional)
    return None if is_absent else x if tf.is_tensor(x) else tf.convert_to_tensor(x)
