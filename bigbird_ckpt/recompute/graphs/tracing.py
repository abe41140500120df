"""Tracing one call of a layer as a pure function, with its state and its losses as tensors."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import NotTileable
from bigbird_ckpt.recompute.graphs.equivalents import equivalent_forms
from bigbird_ckpt.recompute.graphs.fingerprints import fingerprint
from bigbird_ckpt.recompute.graphs.lookups import may_be_weight
from bigbird_ckpt.recompute.graphs.reading import compared_shapes
from bigbird_ckpt.recompute.graphs.recurrences import recurrences_as_ops
from bigbird_ckpt.recompute.graphs.surrogates import is_redirection
from bigbird_ckpt.recompute.replay.context import new_context, recomputation_switch
from bigbird_ckpt.recompute.replay.effects import Effect, effect_of
from bigbird_ckpt.recompute.replay.journal import read_variable
from bigbird_ckpt.recompute.replay.logits import logits_of, with_logits
from bigbird_ckpt.recompute.replay.python_state import private_traces
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.internals import get_keras_mask, set_keras_mask, tensor_id
from bigbird_ckpt.recompute.runtime.structures import by_id, map_tensors, tensors_in

_GRAPH_NAME = "block"
NEW_VARIABLES = "this call makes its variables"


@dataclasses.dataclass
class Trace:
    """One call as a graph. Nothing has been computed or assigned yet.

    Attributes:
        inputs: The graph's placeholders, for which `values` holds the caller's tensors. The
            call's arguments come first, in their order.
        activations: The numbers of the inputs that are not weights or constants.
        variables: The Keras variables that the last inputs stand for.
        outputs: The graph's tensors behind the result, its masks, the updates and the losses.
        fingerprint: A digest that two traces share only if they compute the same.
        passed_through: By id, what to return in place of tensors from outside the graph.
    """

    graph: tf.Graph
    inputs: list[tf.Tensor]
    values: list[tf.Tensor]
    activations: frozenset[int]
    variables: list[keras.Variable]
    outputs: list[tf.Tensor]
    result: Any
    updates: list[tuple[keras.Variable, tf.Tensor]]
    losses: list[tuple[keras.layers.Layer, tf.Tensor]]
    fingerprint: str
    passed_through: dict[int, tf.Tensor] = dataclasses.field(default_factory=dict)

    @property
    def frozen(self) -> frozenset[int]:
        """The numbers of the inputs that are weights which are not trained."""
        numbered = enumerate(self.variables, len(self.inputs) - len(self.variables))
        return frozenset(number for number, variable in numbered if not variable.trainable)

    @property
    def tables(self) -> frozenset[int]:
        """The numbers of the inputs that are trained weights, or that may be."""
        first_variable = len(self.inputs) - len(self.variables)
        return frozenset(
            number
            for number, x in enumerate(self.values)
            if x.dtype.is_floating and (number >= first_variable or may_be_weight(x))
        ).difference(self.frozen)

    def finish(self, computed: Sequence[tf.Tensor]) -> Any:
        """Given the values of `outputs`, makes the call's updates and returns its result."""
        real = self.passed_through | dict(zip(map(tensor_id, self.outputs), computed, strict=True))

        def value_of(y: tf.Tensor) -> tf.Tensor:
            return real.get(tensor_id(y), y)

        def returned(y: tf.Tensor) -> tf.Tensor:
            new = with_logits(y, value_of) if _has_logits(y, self.graph) else value_of(y)
            if (mask := get_keras_mask(y)) is not None:
                set_keras_mask(new, map_tensors(value_of, mask))
            return new

        for variable, value in self.updates:
            variable.assign(value_of(value))
        for layer, loss in self.losses:
            layer.add_loss(value_of(loss))
        return map_tensors(returned, self.result)


def is_tracing_block() -> bool:
    """Tells whether `trace` is running the caller, which may then leave index checks to tiles."""
    return getattr(tf.compat.v1.get_default_graph(), "name", None) == _GRAPH_NAME


def first_line(error: BaseException) -> str:
    """Returns an error's type and cause, without the lines that Keras puts around them."""
    lines = [
        line.strip() for line in re.sub("\x1b.*?m", "", str(error)).splitlines() if line.strip()
    ]
    cause = next((x for x in lines if not x.startswith("Exception encountered")), "")
    return f"{type(error).__name__}: {cause}"


def refusing_variables(error: BaseException) -> contextlib.AbstractContextManager[None]:
    """Raises an error in place of making a variable in the current graph, which never runs."""

    def create(proceed: Callable[..., Any], **options: Any) -> Any:
        if not tf.executing_eagerly():
            raise error
        return proceed(**options)

    return tf.variable_creator_scope(create)


def _is_in(graph: tf.Graph, x: object) -> bool:
    return tf.is_symbolic_tensor(x) and x.graph is graph  # type: ignore[attr-defined]


def _is_computed(x: tf.Tensor) -> bool:
    """Tells whether a tensor from outside the arguments looks like another layer's result."""
    is_constant = not (tf.is_symbolic_tensor(x) or internals.is_watched([x]))
    return bool(x.dtype.is_floating and (x.shape.rank or 0) > 2 and not is_constant)


def _has_logits(y: tf.Tensor, graph: tf.Graph) -> bool:
    """An eager result leads to its logits only through Keras' note."""
    logits = internals.get_keras_logits(y) if tf.executing_eagerly() else logits_of(y)
    return _is_in(graph, y) and logits is not None


@contextlib.contextmanager
def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    layers: Sequence[keras.layers.Layer],
    over_time: bool = False,
) -> Iterator[Trace]:
    """Traces a call of these layers, or raises `NotTileable` if it is not a pure function.

    If the block raises, the arguments get their masks back, so that the call can be made anew.
    With `over_time`, the loop of a recurrent layer counts as one pure op.
    """
    given = tensors_in([args, kwargs])
    with contextlib.ExitStack() as undo:
        for x in given:  # attention layers remove the masks of their inputs
            undo.callback(set_keras_mask, x, get_keras_mask(x))
        yield _trace(lambda: function(*args, **kwargs), given, layers, over_time)
        undo.pop_all()


def _trace(
    call: Callable[[], Any],
    given: list[tf.Tensor],
    layers: Sequence[keras.layers.Layer],
    over_time: bool,
) -> Trace:
    graph, outside = internals.FuncGraph(_GRAPH_NAME), internals.copy_keras_scopes()
    losses: list[tuple[keras.layers.Layer, tf.Tensor]] = []

    def add_loss(_: hooks.Hook, layer: keras.layers.Layer, loss: Any) -> None:
        losses.extend((layer, x) for x in tf.nest.flatten(loss))

    def build_outside(proceed: hooks.Hook, layer: keras.layers.Layer, *args: Any) -> None:
        if not layer.built:
            scopes = [*internals.copy_keras_scopes()[:2], outside[2]]
            with hooks.suspended(), tf.init_scope(), internals.keras_scopes(scopes):
                proceed(layer, *args)

    def refuse_tape(*_: Any) -> None:
        raise NotTileable("it takes a gradient of its own")

    def refuse_losses(*_: Any) -> None:
        raise NotTileable("it reads the losses that layers have added")

    reads: dict[
        int, tuple[tf.Tensor, tf.Tensor]
    ] = {}  # a handle, and the placeholder for its value

    def read_as_input(
        proceed: hooks.Hook, op_type: str, inputs: Any, *args: Any, **options: Any
    ) -> Any:
        """Makes the value of a `tf.Variable`, which Keras does not know of, an input too."""
        if op_type not in ("ReadVariableOp", "ResourceGather"):
            return proceed(op_type, inputs, *args, **options)
        handle = next((x for x, inner in graph.captures if inner is inputs[0]), inputs[0])
        if tensor_id(handle) not in reads:
            dtype, shape = internals.variable_dtype(handle), internals.variable_shape(handle)
            stand_in = tf.compat.v1.placeholder(dtype, shape)
            reads[tensor_id(handle)] = handle, stand_in
        value = reads[tensor_id(handle)][1]
        if op_type == "ReadVariableOp":
            return tf.identity(value).op
        return tf.gather(value, inputs[1], batch_dims=options["attrs"]["batch_dims"].i).op

    with contextlib.ExitStack() as stack:
        for manager in (
            new_context(),
            hooks.suspended(),
            internals.stop_recording(),
            recomputation_switch(False),
            hooks.hooked(keras.layers.Layer, "add_loss", add_loss),
            hooks.hooked(*internals.MAYBE_BUILD, build_outside),
            hooks.hooked(*internals.NEW_TAPE, refuse_tape),
            hooks.hooked(*internals.READ_LOSSES, refuse_losses),
            equivalent_forms(graph),
            private_traces(),
            hooks.hooked(graph, internals.CREATE_OP, read_as_input),
            variables := internals.VariablesAsTensors(graph),
            raw := internals.VariableWatcher(),
            graph.as_default(),
        ):
            stack.enter_context(manager)  # type: ignore[arg-type]
        stack.enter_context(refusing_variables(NotTileable(NEW_VARIABLES)))
        try:
            with recurrences_as_ops() if over_time else contextlib.nullcontext():
                result = call()
        except NotTileable:
            raise
        except Exception as error:  # If the call itself is wrong, its plain run raises again.
            raise NotTileable(f"it cannot be traced ({first_line(error)})") from error
    _check_pure(graph, raw.watched_variables(), result, layers)

    for variable in variables.reread:
        raise NotTileable(f"it assigns the trained weight {variable.path!r} and then reads it")

    returned = tensors_in(result)
    updates = variables.updates
    escaping = [*returned, *tensors_in([get_keras_mask(y) for y in returned])]
    escaping += [logits_of(y) for y in returned if _has_logits(y, graph)]
    escaping += [x for _, x in (*updates, *losses)]
    captures = [(x, inner) for x, inner in graph.captures if x.dtype != tf.resource]
    arguments, trained = by_id(given), {tensor_id(v.handle): v for v in raw.watched_variables()}
    order = {key: place for place, key in enumerate(arguments)}
    captures.sort(key=lambda pair: order.get(tensor_id(pair[0]), len(order)))
    raw_values = [
        trained[key].read_value() if key in trained else read_variable(handle)
        for key, (handle, _) in reads.items()
    ]
    inputs = [x for _, x in (*captures, *reads.values(), *variables.read)]
    outputs = list(by_id(y for y in escaping if _is_in(graph, y)).values())
    return Trace(
        graph,
        inputs,
        [x for x, _ in captures]
        + raw_values
        + [internals.stored_value(v) for v, _ in variables.read],
        frozenset(
            number
            for number, (x, _) in enumerate(captures)
            if tensor_id(x) in arguments or _is_computed(x)
        ),
        [variable for variable, _ in variables.read],
        outputs,
        result,
        updates,
        losses,
        fingerprint(graph.get_operations(), inputs, outputs),
    )


def _check_pure(
    graph: tf.Graph,
    variables: Sequence[tf.Variable],
    result: Any,
    layers: Sequence[keras.layers.Layer],
) -> None:
    for op in graph.get_operations():
        if is_redirection(op) or compared_shapes(op):
            continue
        if effect_of(op.type) is Effect.CALL:
            raise NotTileable(f"its op {op.name!r} is a loop, a branch or an inner tf.function")
        if op.type == "IdentityN" or "_gradient_op_type" in op.node_def.attr:
            raise NotTileable(f"its op {op.name!r} has a custom gradient")
        if effect_of(op.type) is not Effect.PURE:
            names = [variable.name for variable in variables]
            what = f"{names[0]}, which is not a Keras variable" if names else f"op {op.name!r}"
            raise NotTileable(f"it has state in {what}")
    replaceable: list[tf.Tensor] = []
    map_tensors(lambda y: replaceable.append(y) or y, result)  # type: ignore[func-returns-value]
    if len(replaceable) < len(tensors_in(result)):
        raise NotTileable("it returns tensors in a dataclass")
    for layer in (inner for outer in layers for inner in (outer, *internals.sublayers(outer))):
        for name, held in vars(layer).items():
            held = list(held.values()) if isinstance(held, dict) else held
            if any(_is_in(graph, x) for x in (held if isinstance(held, list | tuple) else [held])):
                raise NotTileable(f"layer {layer.name!r} stores a tensor in its attribute {name!r}")
