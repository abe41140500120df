"""One call of a recomputed function: its forward pass, its replay and its gradient."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorflow as tf

from bigbird_ckpt.recompute.replay.batch_norms import lean_batch_norms
from bigbird_ckpt.recompute.replay.context import RecomputeContext, may_recompute, new_context
from bigbird_ckpt.recompute.replay.journal import Handler, Journal, Replay, read_variable
from bigbird_ckpt.recompute.replay.logits import logits_of, with_logits
from bigbird_ckpt.recompute.replay.offload import offload_marked
from bigbird_ckpt.recompute.replay.surroundings import Surroundings
from bigbird_ckpt.recompute.replay.watching import Watcher, is_watching
from bigbird_ckpt.recompute.replay.watching_eager import EagerWatcher
from bigbird_ckpt.recompute.replay.watching_graph import GraphWatcher
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.gradients import (
    INNER_SOURCE,
    RecomputeError,
    attach_gradient,
    awaiting_turn,
    delayed_until,
    end_turn,
    is_differentiable,
    volume_gradients_in_turn,
)
from bigbird_ckpt.recompute.runtime.internals import get_keras_mask, set_keras_mask, tensor_id
from bigbird_ckpt.recompute.runtime.sizes import may_be_shape
from bigbird_ckpt.recompute.runtime.structures import by_id, map_tensors, tensors_in
from bigbird_ckpt.recompute.runtime.tensor_types import Gradient, Index

_Convert = Callable[[Callable[..., Any]], Callable[..., Any]]
_DIFFERENT = (
    "its second run computed something else than its first. The usual causes are Python or NumPy "
    "random numbers, and an attribute, list or cache that changed in between. Pass such values in "
    "as arguments, hold them in variables, or draw them with keras.random or tf.random."
)
_ESCAPED = (
    "a tensor that it stored outside itself, in an attribute, a list or a TensorArray, needs a "
    "gradient. Return that tensor, alone or in a tuple, dict or dataclass, give it to add_loss, or "
    "store tf.stop_gradient of it. If it runs inside tf.vectorized_map, wrap that whole call."
)


def _watcher(handler: Handler) -> Watcher:
    return EagerWatcher(handler) if tf.executing_eagerly() else GraphWatcher(handler)


def _refuse(name: str, cause: str) -> NoReturn:
    raise RecomputeError(f"Cannot recompute {name}: {cause}")


class Region:
    """Runs a function once, unrecorded, and keeps just enough to run it again."""

    def __init__(
        self, function: Callable[..., Any], name: str, context: RecomputeContext, convert: _Convert
    ) -> None:
        self._function, self._name, self._context, self._convert = function, name, context, convert
        self._surroundings = Surroundings(function)
        self._journal = Journal()
        self._size_setters: set[int] = set()
        self._is_eager = tf.executing_eagerly()

    def forward(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        frozen: frozenset[int],
        takes_turns: bool,
    ) -> Any:
        """Returns the function's result, with a gradient that comes from a replay."""
        self._takes_turns = takes_turns and not self._is_eager
        self._arguments = map_tensors(lambda x: x, (args, kwargs))
        given = by_id(tensors_in(self._arguments))
        self._masks = {key: get_keras_mask(x) for key, x in given.items()}
        self._offloaded = offload_marked(list(given.values()))
        watcher = _watcher(self._journal)
        seen = internals.VariableWatcher()
        with internals.stop_recording(), seen, self._context, watcher.watching():
            result = self._convert(self._function)(*args, **kwargs)
        self._surroundings.forget_own_changes()
        outputs = self._outputs(result, watcher)
        for variable in seen.watched_variables():
            internals.watch_variable(variable)

        self._inputs = given | watcher.external
        if isinstance(watcher, GraphWatcher) and internals.in_xla_context():
            self._size_setters = watcher.size_setters()
        captured = (watcher.masks.keys() & watcher.external.keys()) - given.keys()
        self._surroundings.masks = [(self._inputs[key], watcher.masks[key]) for key in captured]
        self._sources = [
            x for key, x in self._inputs.items() if is_differentiable(x) and key not in frozen
        ]
        watched = [x for x in self._sources if internals.is_watched([x])]
        self._needed = by_id(watched).keys() & watcher.external.keys()
        # The gradient of a loop or branch can capture only what its forward graph has.
        capture = tf.compat.v1.get_default_graph().capture if internals.in_control_flow() else None
        self._local = {key: capture(x) for key, x in self._inputs.items()} if capture else {}
        self._fingerprint = watcher.fingerprint(outputs)
        # An input that is returned as it came keeps its own gradient.
        computed = by_id(y for y in outputs if tensor_id(y) not in self._inputs)
        places = {tensor_id(y): index for index, y in enumerate(outputs)}
        self._places = [places[key] for key in computed]
        derived = by_id(watcher.dependents(watched))
        self._inner = derived.keys() | computed.keys()  # whose uses in here no outer tape sees
        self._guard([y for key, y in derived.items() if key not in computed], watched)
        if not computed or not self._sources:
            return result
        result = self._connect(result, computed)
        if self._offloaded and self._is_eager:
            self._release_device_inputs()
        return result

    def _release_device_inputs(self) -> None:
        """Holds the host's copies in place of the inputs, which a graph would free by itself."""

        def held(x: tf.Tensor) -> tf.Tensor:
            return offloaded[tensor_id(x)].tensor if tensor_id(x) in offloaded else x

        offloaded = self._offloaded
        keys = {key: tensor_id(held(x)) for key, x in self._inputs.items()}
        self._arguments = map_tensors(held, self._arguments)
        self._sources = [held(x) for x in self._sources]
        self._inputs = by_id(map(held, self._inputs.values()))
        self._masks = {keys[key]: mask for key, mask in self._masks.items()}
        self._needed = {keys[key] for key in self._needed}
        self._offloaded = {keys[key]: copy for key, copy in offloaded.items()}

    def _outputs(self, result: Any, watcher: Watcher) -> list[tf.Tensor]:
        outputs = [y for y in tensors_in(result) + watcher.losses if is_differentiable(y)]
        outputs = [y for y in outputs if y.dtype != tf.resource]
        for y in outputs:
            watcher.use(y)
        made = [y for y in outputs if tensor_id(y) not in watcher.external]
        hidden = [logits for y in made if (logits := logits_of(y)) is not None]
        for y in hidden:
            watcher.use(y)
        outputs += hidden
        return outputs

    def _guard(self, inner: list[tf.Tensor], watched: list[tf.Tensor]) -> None:
        """No tape saw how the inner tensors were made, so asking for their gradient must raise."""
        name = self._name
        if inner:
            internals.record_operation(
                "Escaped", inner, watched, lambda *_: _refuse(name, _ESCAPED)
            )

    def _connect(self, result: Any, computed: dict[int, tf.Tensor]) -> Any:
        with internals.stop_recording():
            detached = [tf.identity(y) for y in computed.values()]
        sources = self._sources
        if not tf.executing_eagerly():  # loops and XLA cannot pass a handle through a gradient op
            sources = [read_variable(x) if x.dtype == tf.resource else x for x in sources]
        attached = attach_gradient(detached, sources, self._backward)
        stand_ins, replaced = dict(zip(computed, attached, strict=True)), {}
        given_back = by_id(tensors_in(result))
        for key, old in computed.items():
            # Losses and attributes still hold the old tensor.
            internals.record_operation("Alias", [old], [stand_ins[key]], lambda grad: [grad])
            returned = key in given_back
            replaced[key] = (
                with_logits(old, lambda y: stand_ins.get(tensor_id(y), y))
                if returned
                else stand_ins[key]
            )
            if (mask := get_keras_mask(old)) is not None:
                set_keras_mask(replaced[key], mask)
        self._returned = dict(zip(map(tensor_id, replaced.values()), self._places, strict=True))
        return map_tensors(lambda y: replaced.get(tensor_id(y), y), result)

    def _copies(self, grads: list[Gradient]) -> dict[int, tf.Tensor]:
        """Copies the inputs for the replay. In a graph the copies wait for the gradients."""
        back = {key: copy.fetch(grads) for key, copy in self._offloaded.items()}
        late, inputs = {}, self._inputs | self._local | back
        if not tf.executing_eagerly():
            late = {k: x for k, x in inputs.items() if _may_wait(x) and k not in self._size_setters}
            # Seeds wait too, or XLA would keep each dropout mask from the forward pass.
            kept = (x for x in self._journal.tensors() if x.dtype.is_integer and x.shape.rank)
            seeds = (x for x in self._context.drawn_seeds() if tf.is_symbolic_tensor(x))
            late |= by_id([*kept, *seeds])
            late = dict(zip(late, delayed_until(grads, list(late.values())), strict=True))
        for key, mask in self._masks.items():
            if mask is None and not (tf.executing_eagerly() or tf.is_symbolic_tensor(inputs[key])):
                continue  # a branch or loop must hold it as a constant, as in the forward pass
            if key not in late and self._inputs[key].dtype != tf.resource:
                late[key] = back[key] if key in back else tf.identity(inputs[key])
            if mask is not None:
                set_keras_mask(late[key], mask)
        for key, copy in late.items():
            if (logits := internals.get_keras_logits(self._inputs.get(key))) is not None:
                internals.set_keras_logits(copy, logits)
        return late

    def _backward(self, grads: list[Gradient]) -> list[Gradient]:
        if self._journal.obstacle:
            _refuse(self._name, self._journal.obstacle)
        asked = internals.gradient_sources()
        if asked & self._inner:
            _refuse(self._name, INNER_SOURCE)
        grads = awaiting_turn(grads) if self._takes_turns else grads
        asked_places = [place for key, place in self._returned.items() if key in asked]
        # `tape.jacobian` traces the gradient of an eager pass, which must be replayed eagerly.
        with tf.init_scope() if self._is_eager else contextlib.nullcontext(), internals.recording():
            tape, twins, outputs, last_writes = self._replay(grads, bool(asked_places))
        used = [(outputs[i], g) for i, g in zip(self._places, grads, strict=True) if g is not None]
        if not used:
            return [None] * len(twins)
        for place in asked_places:
            others = [y for y, _ in used if y is not outputs[place]]
            if others and tape.gradient(others, outputs[place]) is not None:
                _refuse(self._name, INNER_SOURCE)
        used = [
            _keeping_sparse(tape, y, g) if isinstance(g, tf.IndexedSlices) else (y, g)
            for y, g in used
        ]
        # Waiting for a gradient has it computed, which is wasted if no weight is trained.
        is_trained = self._takes_turns and not asked.isdisjoint(by_id(self._sources))
        with volume_gradients_in_turn() if is_trained else contextlib.nullcontext():
            by_source = tape.gradient([y for y, _ in used], twins, [g for _, g in used])
        totals = [_total(parts, last_writes) for parts in by_source]
        if self._takes_turns:
            end_turn(
                [g for x, g in zip(self._sources, totals, strict=True) if tensor_id(x) in asked]
            )
        return totals

    def _replay(
        self, grads: list[Gradient], persistent: bool
    ) -> tuple[tf.GradientTape, list[Any], list[Any], list[Any]]:
        """Returns a tape, each source with its copy, the outputs, and the ops that must run."""
        copies = self._copies(grads)
        args, kwargs = map_tensors(lambda x: copies.get(tensor_id(x), x), self._arguments)
        twins = [
            [x, copies[key]] if (key := tensor_id(x)) in copies else [x] for x in self._sources
        ]
        replay = Replay(self._journal)
        watcher = _watcher(replay)
        with contextlib.ExitStack() as stack:
            function = self._convert(stack.enter_context(self._surroundings.restored()))
            if isinstance(watcher, GraphWatcher):
                watcher.substitute(copies, self._local)
                stack.enter_context(internals.unchanged_op_seeds(tf.compat.v1.get_default_graph()))
            tape = stack.enter_context(tf.GradientTape(persistent, watch_accessed_variables=False))
            tape.watch(twins)
            if isinstance(watcher, GraphWatcher) and not is_watching():
                stack.enter_context(lean_batch_norms())
            with self._context.replay(), watcher.watching():
                result = function(*args, **kwargs)
        outputs = self._outputs(result, watcher)
        touched = {tensor_id(x[0]) for x in twins if by_id(x).keys() & watcher.external.keys()}
        lost = tf.executing_eagerly() and not self._needed <= touched
        if lost or not self._fingerprint.is_repeated_by(watcher.fingerprint(outputs)):
            _refuse(self._name, _DIFFERENT)
        return tape, twins, outputs, replay.last_writes


def _may_wait(x: tf.Tensor) -> bool:
    """XLA must know shapes and axes as it compiles, so what may be one stays as it is."""
    if not tf.is_symbolic_tensor(x) or x.dtype in (tf.resource, tf.variant):
        return False
    if may_be_shape(x) and not is_differentiable(x):
        return False
    return tf.get_static_value(x) is None


def _keeping_sparse(
    tape: tf.GradientTape, y: tf.Tensor, grad: tf.IndexedSlices
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a target and its gradient that send `grad` to `y`. A tape would make it dense."""
    target = tf.zeros([], y.dtype)
    with internals.recording(), tape:
        internals.record_operation("Sparse", [target], [y], lambda _: [grad])
    return target, tf.ones([], y.dtype)


def _total(parts: list[Gradient], first: list[tf.Operation]) -> Gradient:
    present = [part for part in parts if part is not None]
    if not present:
        return None
    total = present[0] if len(present) == 1 else tf.add_n(present)
    if not first:
        return total
    with tf.control_dependencies(first):
        return map_tensors(tf.identity, total)


@internals.unconverted
@hooks.hookable
def run_region(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    name: str,
    seed: Index | None = None,
    convert: _Convert = lambda function: function,
    training: bool = True,
    frozen: frozenset[int] = frozenset(),
    takes_turns: bool = False,
) -> Any:
    """Calls a function as a region, or plainly where no backward pass can follow.

    A graph can be differentiated after it is traced, so there only `training` False, with no tape
    in sight, counts as inference. Forward mode keeps no activations and needs no region.
    `convert` rewrites the function before each pass, as AutoGraph does. The variables whose handles
    have an id in `frozen` get no gradient. With `takes_turns`, the replay waits until the previous
    one of that kind has ended.
    """
    context = new_context(seed)
    may_follow = internals.is_recording() or (training and not tf.executing_eagerly())
    # Inside a region, both of its passes must run the same ops.
    if (may_follow or is_watching()) and may_recompute():
        return Region(function, name, context, convert).forward(args, kwargs, frozen, takes_turns)
    with context:
        return convert(function)(*args, **kwargs)
