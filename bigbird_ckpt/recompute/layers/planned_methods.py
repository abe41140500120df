"""The methods by which a model plans its step when it first trains, and then follows that plan."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.running import PartTiler, by_inner_blocks
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.blocks.splitting import (
    is_taken_over,
    taking_over,
    warn_once,
    with_tensors,
)
from bigbird_ckpt.recompute.graphs.tracing import first_line
from bigbird_ckpt.recompute.layers import steps, structure
from bigbird_ckpt.recompute.layers.advice import SECOND_ORDER
from bigbird_ckpt.recompute.layers.following import Follower
from bigbird_ckpt.recompute.layers.requests import Request
from bigbird_ckpt.recompute.layers.step_plans import StepPlan, follow, plan_step
from bigbird_ckpt.recompute.layers.step_traces import TrainingStep
from bigbird_ckpt.recompute.layers.tiled_loss import TiledStep, tiles_heads
from bigbird_ckpt.recompute.planning import planner
from bigbird_ckpt.recompute.planning.plan_store import PlanStore, Shapes, guessed
from bigbird_ckpt.recompute.replay.context import is_training, may_recompute
from bigbird_ckpt.recompute.replay.logits import with_logits
from bigbird_ckpt.recompute.replay.python_state import switches_of
from bigbird_ckpt.recompute.replay.watching import expects_gradient, is_watching
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.gradients import attach_gradient
from bigbird_ckpt.recompute.runtime.structures import by_id, map_tensors, tensors_in

_log = logging.getLogger(__name__)
_SHORT = 64  # stands in for an unknown length, if a model does not take a long one
_SCORES_SHARE = 16  # Inference tiles only what is this many times larger than training would.
_SAMPLE = "memory_budget needs them. Give enable_recomputation your largest batch as sample=..."
METHODS = ("train_step", "call")


@dataclasses.dataclass(eq=False)
class _PendingCall:
    """A call of a model whose backward pass is still to come. Only its tape holds this."""

    model: keras.Layer
    graph: tf.Graph
    kept: int
    marker: tf.Tensor


class _Local(threading.local):
    def __init__(self) -> None:
        self.pending: weakref.WeakSet[_PendingCall] = weakref.WeakSet()
        self.is_predicting = False


_LOCAL = _Local()


def plans_of(model: keras.Layer, method: str) -> PlanStore[StepPlan | str]:
    """Returns a model's plans for one of `METHODS`. A text says why a plan could not be made."""
    return PlanStore.of(model, method)


def _stored_plan(
    step: TrainingStep, tensors: Sequence[tf.Tensor], request: Request, *state: object
) -> StepPlan | str:
    model, store = step.model, plans_of(step.model, METHODS[not step.is_train_step])

    def plan(shapes: Shapes) -> StepPlan:
        sample = [
            x
            if not tf.is_symbolic_tensor(x) and x.shape == shape
            else tf.TensorSpec(shape, x.dtype)
            for x, shape in zip(tensors, shapes, strict=True)
        ]
        is_seen = store.largest_seen(shapes) is not None
        return dataclasses.replace(plan_step(step, sample, request), is_guessed=not is_seen)

    def plan_or_cause(shapes: Shapes) -> StepPlan | str:
        """A guessed length may be one that the model does not take."""
        given = tuple(tuple(x.shape) for x in tensors)
        seen = store.largest_seen(given)
        for attempt in dict.fromkeys([shapes, seen or shapes, guessed(given, seen, _SHORT)]):
            try:
                return plan(attempt)
            except Exception as error:  # If the step itself is at fault, it raises that again.
                _log.debug("Cannot plan %r for %s.", model.name, attempt, exc_info=True)
                cause = first_line(error)
        return cause

    layers = tuple((id(x), x.trainable) for x in internals.sublayers(model))
    weights = tuple((id(w), w.trainable) for w in model.weights)
    state += request, layers, weights, step.is_eager, step.is_compiled, step.held, tiles_heads()
    state += tuple(x.dtype for x in tensors)
    state += (store.steady(switches_of([model, *internals.sublayers(model)])),)
    if request.policy.memory_budget:
        return store.get(state, tensors, plan, _SAMPLE)
    if any(x.shape.rank is None for x in tensors):
        return "the rank of one of its inputs is unknown"
    return store.get(state, tensors, plan_or_cause)


def _taking(
    arguments: Any, step: Callable[[Any], steps.Gradients]
) -> Callable[[list[tf.Tensor]], list[Any]]:
    """Returns the function that gives a step's gradients for other tensors in these arguments."""
    # A plan keeps that function, which must not keep a batch or a graph.
    arguments = tf.nest.map_structure(
        lambda x: tf.type_spec_from_value(x) if tensors_in(x) else x, arguments
    )

    def gradients(tensors: list[tf.Tensor]) -> list[Any]:
        each = iter(tensors)

        def filled(x: Any) -> Any:
            if not isinstance(x, tf.TypeSpec):
                return x
            return tf.nest.map_structure(lambda _: next(each), x, expand_composites=True)

        given = tf.nest.map_structure(filled, arguments)
        found = [gradient for _, gradient in step(given) if gradient is not None]
        if any(x.graph is not tf.compat.v1.get_default_graph() for x in tensors_in(found)):
            raise planner.BudgetError(
                "Cannot plan a train_step that applies its gradients inside a tf.function, a loop "
                "or a branch. Take that away, since Keras makes a tf.function of the step itself."
            )
        return found

    return gradients


def plan_train_step(model: Any, request: Request, data: Any) -> StepPlan | str:
    """Returns the plan for `model.train_step(data)`, which is made if there is none yet."""
    train_step = functools.partial(structure.plain_class(type(model)).train_step, model)
    gradients = _taking(data, functools.partial(steps.gradients_of_step, train_step))
    is_compiled = bool(getattr(model, "jit_compile", False)) or planner.is_compiled()
    is_eager = tf.executing_eagerly() and bool(getattr(model, "run_eagerly", False))
    step = TrainingStep(model, gradients, True, is_eager, is_compiled)
    loss = internals.compiled_loss(model)
    compiled = (weakref.ref(x) for x in (loss, getattr(model, "optimizer", None)) if x is not None)
    return _stored_plan(step, tensors_in(data), request, *compiled)


def plan_call(
    model: Any, request: Request, args: Sequence[Any], kwargs: dict[str, Any], is_eager: bool
) -> StepPlan | str:
    """Returns the plan for a call in the user's own loop, which is made if there is none yet."""
    given = {name: value for name, value in kwargs.items() if value is not None}
    given["training"] = is_training(kwargs)
    tensors = tensors_in([args, given])
    watched = [
        x.dtype.is_floating and (is_watching() or internals.is_watched([x])) for x in tensors
    ]

    def passes(arguments: Any) -> steps.Gradients:
        inputs = list(itertools.compress(tensors_in(arguments), watched))
        return steps.gradients_of_call(model, lambda: model(*arguments[0], **arguments[1]), inputs)

    held = 0
    if request.policy.memory_budget and not is_watching():
        held = sum(call.kept for call in _pending_calls(model))
    gradients = _taking((args, given), passes)
    step = TrainingStep(model, gradients, False, is_eager, planner.is_compiled(), held)
    options = (repr(x) for x in tf.nest.flatten([args, given]) if not tf.is_tensor(x))
    return _stored_plan(step, tensors, request, *watched, *options)


def _pending_calls(model: keras.Layer) -> list[_PendingCall]:
    graph = tf.compat.v1.get_default_graph()
    return [call for call in _LOCAL.pending if call.model is model and call.graph is graph]


def _note_pending(model: keras.Layer, plan: StepPlan, result: Any) -> None:
    """Counts what a call keeps for as long as a tape may ask for its gradient."""
    outputs = [y for y in tensors_in(result) if y.dtype.is_floating]
    earlier = sum(call.kept for call in _pending_calls(model))
    plans_of(model, "call").held = earlier
    if outputs and not is_watching():
        call = _PendingCall(model, tf.compat.v1.get_default_graph(), plan.kept, tf.constant(0.0))
        internals.record_operation("Pending", [call.marker], outputs[:1], lambda _, x=call: [None])
        _LOCAL.pending.add(call)


def _refusing_outer_tapes(result: Any) -> Any:
    """A loop's body is traced once, but a tape around the loop keeps all its turns at once."""
    if not (loops := internals.loop_bodies()):
        return result
    guarded: dict[int, tf.Tensor] = {}

    def backward(grads: list[Any]) -> list[Any]:
        if internals.in_gradient_of(loops):
            raise planner.BudgetError(
                "Cannot keep memory_budget, because the model is called in a tf.while_loop or over "
                "tf.range, and one tape holds all the turns. Use Python's range, or no budget."
            )
        return grads

    def guard(y: tf.Tensor) -> tf.Tensor:
        if y.dtype.is_floating and id(y) not in guarded:
            (guarded[id(y)],) = attach_gradient([y], [y], backward)
        return guarded.get(id(y), y)

    def returned(y: tf.Tensor) -> tf.Tensor:
        internals.set_keras_mask(new := with_logits(y, guard), internals.get_keras_mask(y))
        return new

    return map_tensors(returned, result)


def _watchers(tensors: Sequence[tf.Tensor]) -> int:
    return 2 if internals.is_watched_twice(tensors) else int(internals.is_watched(list(tensors)))


def _is_differentiated_twice(model: keras.Layer, inputs: Sequence[tf.Tensor]) -> bool:
    """Guesses that from two tapes, of which one was told to watch what leads to an input.

    That is how a gradient penalty or a differential equation begins. A GAN also has two tapes, but
    they watch only weights. An eager tensor does not show where it comes from.
    """
    pending = [x for x in inputs if x.dtype.is_floating and _watchers([x])]
    weights = model.trainable_weights[:1] if pending else []
    if _watchers([*pending, *map(internals.stored_value, weights)]) < 2:
        return False
    seen = set(by_id(pending))
    for x in pending:
        if not tf.is_symbolic_tensor(x) or _watchers([x]) > _watchers(list(x.op.inputs)):
            return True
        sources = by_id(y for y in x.op.inputs if y.dtype.is_floating and _watchers([y]))
        pending += [y for key, y in sources.items() if key not in seen]
        seen.update(sources)
    return False


def _saves_nothing(model: keras.Layer, advice: str | None) -> None:
    if advice:
        warn_once(model, f"Recomputation saves next to nothing in {model.name!r}: {advice}")


@contextlib.contextmanager
def _predicting() -> Iterator[None]:
    before, _LOCAL.is_predicting = _LOCAL.is_predicting, True
    try:
        yield
    finally:
        _LOCAL.is_predicting = before


def _infer(root: Block, request: Request, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Without a backward pass only tiles save memory, and only on very large tensors."""
    if request.least_tiled is None or not (request.policy.is_tiled or _LOCAL.is_predicting):
        return root.function(*args, **kwargs)
    rules = request.rules(root.owner, tf.executing_eagerly())
    least = _SCORES_SHARE * request.least_tiled
    rules = dataclasses.replace(
        rules, least_tiled=least, leaves_head=True, tiles_loss=_LOCAL.is_predicting
    )
    return PartTiler(LayerPlan("tiled", request.policy.tile_size), rules, False).run(
        root, args, kwargs
    )


def _train(root: Block, request: Request, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    model, has_budget = root.owner, bool(request.policy.memory_budget)
    if not is_watching() and _is_differentiated_twice(model, tensors_in([args, kwargs])):
        if has_budget:
            raise planner.BudgetError(
                "Cannot keep memory_budget in a loop that may differentiate the model's gradients. "
                "Move that loop's step into the model's train_step, which is planned whole."
            )
        _saves_nothing(model, SECOND_ORDER)
        return root.function(*args, **kwargs)
    plan = plan_call(model, request, args, kwargs, tf.executing_eagerly())
    if isinstance(plan, str):
        warn_once(
            model,
            f"The sizes in {model.name!r} are unknown, because it cannot be traced ({plan}). Each "
            "layer in it that holds others is recomputed whole. Choose other ones with select=...",
        )
        return by_inner_blocks(root, LayerPlan("full"), is_training(kwargs))(*args, **kwargs)
    _saves_nothing(model, plan.advice)
    result = Follower(plan.calls, has_budget).run(root, args, kwargs)
    _note_pending(model, plan, result)
    return _refusing_outer_tapes(result) if has_budget else result


def _looking_at_batches(plain: Any, request: Request) -> Callable[..., None]:
    def make_train_function(self: Any, force: bool = False) -> None:
        """Keras' function would leave a batch's sizes open, so each batch is looked at first."""
        functions: dict[object, Any] = {}
        plans: dict[object, Any] = {}

        def train_on(data: Any) -> Any:
            local = self.distribute_strategy.experimental_local_results(data)[0]
            local = tf.nest.map_structure(_as_tensor, local)
            shapes = tuple(tuple(x.shape) for x in tensors_in(local))
            plan = plans[shapes] = plans.get(shapes) or plan_train_step(self, request, local)
            if plan not in functions:
                plain.make_train_function(self, force=True)
                functions[plan], self.train_function = self.train_function, train_function
            pinned = plans_of(self, "train_step")
            pinned.latest, pinned.is_pinned = plan, True
            try:
                return functions[plan](iter([data]))
            finally:
                pinned.is_pinned = False

        def train_function(iterator: Any) -> Any:
            logs = list(map(train_on, itertools.islice(iterator, self.steps_per_execution)))
            if not logs:
                raise StopIteration
            return logs[-1]

        if force or self.train_function is None:
            self.train_function = train_function

    return make_train_function


def _as_tensor(x: Any) -> Any:
    is_absent = x is None or isinstance(x, tf.experimental.Optional)
    return None if is_absent else x if tf.is_tensor(x) else tf.convert_to_tensor(x)


def _is_idle() -> bool:
    return is_taken_over() or internals.in_symbolic_call() or not may_recompute()


def planned_methods(plain: Any, request: Request) -> dict[str, Callable[..., Any]]:
    """Returns the methods by which a variant of the class `plain` carries out a request."""
    has_budget = bool(request.policy.memory_budget)

    def bound(method: Callable[..., Any], self: Any) -> Callable[..., Any]:
        return functools.partial(internals.autograph_like_caller()(method), self)

    @internals.unconverted
    @functools.wraps(plain.call)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_idle():
            return bound(plain.call, self)(*args, **kwargs)
        root = Block.of(self, taking_over(bound(plain.call, self)))
        run = _train if expects_gradient(is_training(kwargs)) else _infer
        return run(root, request, with_tensors(root, args), kwargs)

    @internals.unconverted
    def train_step(self: Any, data: Any) -> Any:
        if _is_idle():
            return bound(plain.train_step, self)(data)
        store = plans_of(self, "train_step")
        plan = store.latest if store.is_pinned else plan_train_step(self, request, data)
        if not isinstance(plan, StepPlan):  # Each call of the model then plans for itself.
            return TiledStep(self, request.loss_tiling()).run(bound(plain.train_step, self), data)
        _saves_nothing(self, plan.advice)
        return follow(
            self, plan, has_budget, functools.partial(bound(plain.train_step, self), data)
        )

    @internals.unconverted
    def test_step(self: Any, data: Any) -> Any:
        plan = plans_of(self, "train_step").latest
        tiling = plan.loss_tiling if isinstance(plan, StepPlan) else request.loss_tiling()
        with _predicting():
            return TiledStep(self, tiling).run(bound(plain.test_step, self), data)

    @internals.unconverted
    def predict_step(self: Any, data: Any) -> Any:
        with _predicting():
            return bound(plain.predict_step, self)(data)

    methods: dict[str, Any] = {} if structure.has_no_call(plain) else {"call": call}
    if issubclass(plain, keras.Model) and request.members is None:
        methods |= {"train_step": train_step, "test_step": test_step, "predict_step": predict_step}
    if issubclass(plain, keras.Model) and has_budget:
        methods["make_train_function"] = _looking_at_batches(plain, request)
    return methods
