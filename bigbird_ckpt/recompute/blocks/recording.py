"""The first stage, tracing: a call's ops, each with the layer that made it.

The call is traced into a graph that never runs, and leaves no mark on its layers. The recording
also notes whose own code could be made again op by op, so that a block may end in the middle of it.
"""

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.block import Block, plain_class, takes_plan
from bigbird_ckpt.recompute.graphs.fingerprints import fingerprint
from bigbird_ckpt.recompute.graphs.tracing import first_line, refusing_variables
from bigbird_ckpt.recompute.replay import effects
from bigbird_ckpt.recompute.replay.bindings import closure_values
from bigbird_ckpt.recompute.replay.context import get_recompute_context, recomputation_switch
from bigbird_ckpt.recompute.replay.logits import logits_of
from bigbird_ckpt.recompute.replay.python_state import python_state_kept
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.frozen import handle_ids
from bigbird_ckpt.recompute.runtime.gradients import let_go_of
from bigbird_ckpt.recompute.runtime.internals import get_keras_mask, tensor_id
from bigbird_ckpt.recompute.runtime.structures import by_id, map_tensors, tensors_in

_KERAS_OWN = (internals.Functional.call, keras.Sequential.call)
_LEAVES = (numbers.Number, str, type(None))
# These depend on their arguments alone, but their ops cannot be made again one by one.
_FUNCTIONS = [
    *((tf.nn, "silu"), (tf, "print")),
    *((tf.debugging, name) for name in dir(tf.debugging) if name.startswith("assert_")),
]
_READS = ("ReadVariableOp", "ResourceGather")


class Unbuilt(BaseException):
    """A layer has no weights yet, and must not make them in a trace that is thrown away.

    It is no `Exception`, so that neither Keras nor the user's code catches it.
    """


class NotTraceable(Exception):
    """A call fails in a graph, as one does that reads its tensors' values in Python."""


def refusing_unbuilt(layers: Sequence[keras.Layer]) -> contextlib.AbstractContextManager[None]:
    """Raises `Unbuilt` in place of building one of these layers during the block.

    Others may be built, such as an `Add` that a call makes for a single use.
    """
    lasting = set(map(id, layers))

    def check(proceed: hooks.Hook, layer: keras.Layer, *args: Any) -> None:
        if not layer.built and id(layer) in lasting:
            raise Unbuilt
        proceed(layer, *args)

    return hooks.hooked(*internals.MAYBE_BUILD, check)


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for a tensor in some arguments or results. A *key* is a recorded tensor's id.

    Attributes:
        keys: The tensor's, or those of the parts of a ragged or sparse one that `spec` describes.
        mask: The slots of its Keras mask, or None.
        logits: The key of what Keras' losses find behind its softmax or sigmoid, or None.
    """

    keys: tuple[int, ...]
    spec: tf.TypeSpec | None = None
    mask: Any = None
    logits: int | None = None


def keys_in(slots: Any) -> list[int]:
    """Lists the keys in a structure of slots, with those of the masks and the logits."""
    keys: list[int] = []
    for slot in (x for x in tf.nest.flatten(slots) if isinstance(x, Slot)):
        keys += [*slot.keys, *keys_in(slot.mask), *filter(None, [slot.logits])]
    return keys


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a layer in a recording.

    Attributes:
        layer: The layer. It may also be another of Keras' operations, or a function.
        arguments: The slots of its positional and keyword arguments.
        inherited: What it got from its callers, such as `training`.
        ops: The places of its ops in the graph, those of the calls inside it included.
        events: Its start and its end, numbered among those of all calls.
        obstacle: Why its own ops cannot be made again without its code, or "" if they can.
        leaks: Whether it hands tensors on through a Python object, such as a global list.
        is_random: Whether an op of its own has a random stream, whose seed suits only a graph.
    """

    layer: Any
    arguments: Any
    inherited: dict[str, Any]
    ops: range
    events: range
    result: Any = None
    children: list["Call"] = dataclasses.field(default_factory=list)
    obstacle: str = ""
    leaks: bool = False
    is_random: bool = False

    def descendants(self) -> Iterator["Call"]:
        """Yields the calls inside it, at any depth, in the order in which they start."""
        for child in self.children:
            yield child
            yield from child.descendants()

    def parts(self) -> Iterator["int | Call"]:
        """Yields the places of its own ops, and between them the calls that it makes itself."""
        start = self.ops.start
        for child in self.children:
            yield from range(start, child.ops.start)
            yield child
            start = child.ops.stop
        yield from range(start, self.ops.stop)


def runs_only_keras(layer: object) -> bool:
    """Tells whether a layer is a functional or sequential model, with no `call` of the user's."""
    return getattr(plain_class(type(layer)), "call", None) in _KERAS_OWN


class Recording:
    """Traces `block.function(*args, **kwargs)` on placeholders.

    Attributes:
        root: That call, with the calls inside it. It lists no call from inside a region.
        ops: All ops, in order.
        tensors: The graph's tensors, by their keys.
        outside: By key, the tensors from outside the graph that it uses besides its arguments.
        actions: By the name of an op that reads a weight or marks an effect, what does the same.
        variables: By the name of an op that reads a weight, that weight.
        seeds: By the place of each random op, the number of seeds that were made up until then.
        custom_gradients: The places of the ops that have a gradient of the user's own.
        made_variables: Whether the call made a variable, so that the next one may differ.

    Raises:
        NotTraceable: The call raised.
        Unbuilt: It would have built a layer.
    """

    def __init__(self, block: Block, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.block, self._graph = block, internals.FuncGraph("recording")
        self.ops: list[tf.Operation] = []
        self.actions: dict[str, Callable[..., Any]] = {}
        self.variables: dict[str, keras.Variable] = {}
        self.outside: dict[int, tf.Tensor] = {}
        self.seeds: dict[int, int] = {}
        self.custom_gradients: set[int] = set()
        self._read: dict[int, keras.Variable] = {}
        self._open: list[Call] = []
        self._events, self._context = 0, get_recompute_context()
        self.made_variables = False
        counts = internals.op_seed_counts()
        counts[self._graph] = counts.get(tf.compat.v1.get_default_graph(), 0)
        with python_state_kept(block.all_layers) as changes:
            self._changes = changes
            try:
                self._trace(args, kwargs)
            except Exception as error:
                raise NotTraceable(first_line(error)) from error
            finally:
                let_go_of(self._graph)
        self.tensors = by_id(y for op in self.ops for y in op.outputs)
        self.outside |= {tensor_id(inner): x for x, inner in self._graph.captures}
        self._find_weights()
        for call in (self.root, *self.root.descendants()):
            inside = (call, *call.descendants())
            call.leaks = any(x.leaks or id(x.layer) in changes.leaking for x in inside)
            if id(call.layer) in changes.layers:
                call.obstacle = "it changes Python objects"
            call.obstacle = call.obstacle or self._obstacle(call)

    def _trace(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        graph = self._graph
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.suspended())
            stack.enter_context(internals.stop_recording())
            stack.enter_context(internals.keras_scopes(internals.copy_keras_scopes()))
            stack.enter_context(internals.VariablesFollowed(self._on_read, self._on_assign))
            stack.enter_context(refusing_unbuilt(self.block.all_layers))
            stack.enter_context(graph.as_default())
            stack.enter_context(refusing_variables(Unbuilt()))
            self._switch = stack.enter_context(recomputation_switch(False))
            tape_uses = (internals.NEW_TAPE, internals.WATCH_ON_TAPE, internals.REMOVE_TAPE)
            wanted: tuple[tuple[Any, str, Any], ...] = (
                (graph, internals.CREATE_OP, self._on_op),
                (keras.Layer, "__call__", self._on_call),
                (keras.Operation, "__call__", self._on_operation),
                *((*place, functools.partial(self._on_function, *place)) for place in _FUNCTIONS),
                (keras.Layer, "add_loss", self._on_loss),
                (*internals.READ_LOSSES, self._on_reading_losses),
                (*internals.GRAPH_CUSTOM_GRADIENT, self._on_custom_gradient),
                *((*place, self._on_tape) for place in tape_uses),
            )
            for owner, name, hook in wanted:
                stack.enter_context(hooks.hooked(owner, name, hook))
            args, kwargs = _placeholders((args, kwargs), {})
            self._device = internals.current_device()
            block = self.block
            self._noted(
                block.owner if block.is_layer else block.function, block.function, args, kwargs
            )

    def _noted(self, layer: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._open:
            if tf.compat.v1.get_default_graph() is not self._graph or self._is_in_region():
                return function(*args, **kwargs)
            tf.no_op()  # It shows any device or control input that the caller gives its ops.
        start, asked, draws = len(self.ops), self._switch.asked, self._changes.draws
        call = Call(
            *(layer, self._slots((args, kwargs)), internals.inherited_arguments()),
            *(range(start, start), range(self._events, self._events)),
        )
        if self._open:
            self._open[-1].children.append(call)
            self._check_inside_model(call)
        else:
            self.root = call
        self._open.append(call)
        self._events += 1
        try:
            result = function(*args, **kwargs)
        finally:
            self._open.pop()
        call.ops, call.events = range(start, len(self.ops)), range(call.events.start, self._events)
        call.result, self._events = self._slots(result), self._events + 1
        if self._switch.asked > asked:
            call.obstacle, self._switch.asked = "it makes regions of its own", asked
        if self._changes.draws > draws:
            call.obstacle, self._changes.draws = "it draws from Python's or NumPy's stream", draws
        return result

    @staticmethod
    def _check_inside_model(call: Call) -> None:
        if internals.model_call() is None:  # Keras then clears losses and hands on `training`.
            call.obstacle = "it is called outside any model"

    def _slots(self, structure: Any) -> Any:
        def key(x: tf.Tensor) -> int:
            if not (tf.is_symbolic_tensor(x) and x.graph is self._graph):
                self.outside[tensor_id(x)] = x
            return tensor_id(x)

        def slot(x: Any) -> Any:
            if not isinstance(x, tf.Tensor | tf.RaggedTensor | tf.SparseTensor):
                return x
            keys, mask = tuple(map(key, tensors_in(x))), self._slots(get_keras_mask(x))
            if not isinstance(x, tf.Tensor):
                return Slot(keys, tf.type_spec_from_value(x), mask)
            return Slot(keys, None, mask, None if (y := logits_of(x)) is None else key(y))

        return tf.nest.map_structure(slot, structure)

    def _is_in_region(self) -> bool:
        return get_recompute_context() is not self._context or internals.in_symbolic_call()

    def _on_op(self, proceed: hooks.Hook, *args: Any, **kwargs: Any) -> tf.Operation:
        op = proceed(*args, **kwargs)
        if "seed2" in op.node_def.attr:
            self._open[-1].is_random = True
            self.seeds[len(self.ops)] = internals.op_seed_counts()[self._graph]
        self.ops.append(op)
        return op

    def _on_call(self, proceed: hooks.Hook, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if len(self._open) == 1 and layer is self.root.layer and not self.root.children:
            self._check_inside_model(self.root)
            return proceed(layer, *args, **kwargs)
        return self._noted(layer, functools.partial(proceed, layer), args, kwargs)

    def _on_operation(self, proceed: hooks.Hook, op: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(op, keras.Layer) or not runs_only_keras(self._open[-1].layer):
            return proceed(op, *args, **kwargs)
        return self._noted(op, functools.partial(proceed, op), args, kwargs)

    def _on_function(
        self, module: Any, name: str, proceed: hooks.Hook, /, *args: Any, **kwargs: Any
    ) -> Any:
        def call_again(*args: Any, **kwargs: Any) -> Any:
            return getattr(module, name)(*args, **kwargs)

        return self._noted(call_again, proceed, args, kwargs)

    def _on_read(self, variable: keras.Variable) -> None:
        self._read[id(variable)] = variable
        if not internals.has_value(variable):  # Keras makes its global seeds when first asked.
            self.made_variables = True
            with tf.init_scope(), internals.keras_scopes([None] * 3), keras.StatelessScope():
                pass

    def _on_assign(self, variable: keras.Variable, value: tf.Tensor) -> None:
        self._mark(value, variable.assign)

    def _on_loss(self, _: hooks.Hook, layer: keras.Layer, losses: Any) -> None:
        for loss in tf.nest.flatten(losses):
            self._mark(loss, lambda x: layer.add_loss(x))

    def _on_reading_losses(self, proceed: hooks.Hook, layer: keras.Layer) -> Any:
        self._open[-1].obstacle = "it reads the losses that layers have added"
        self._open[-1].leaks = True
        return proceed(layer)

    def _mark(self, x: tf.Tensor, action: Callable[[tf.Tensor], object]) -> None:
        if tf.compat.v1.get_default_graph() is self._graph:
            self.actions[tf.identity(x).op.name] = action

    def _on_tape(self, proceed: hooks.Hook, *args: Any) -> Any:
        self._open[-1].obstacle = "it uses a gradient tape"
        return proceed(*args)

    def _on_custom_gradient(
        self, proceed: hooks.Hook, function: Any, args: Any, kwargs: Any
    ) -> Any:
        """A function with a gradient of its own is called again, like a layer."""
        start = len(self.ops)
        if any(map(tf.is_symbolic_tensor, closure_values(function))):
            result = proceed(function, args, kwargs)
        else:
            again = tf.custom_gradient(function)
            result = self._noted(again, lambda *a, **k: proceed(function, a, k), args, kwargs)
        if not getattr(function, "__module__", "").startswith(("keras.", "tensorflow.")):
            self.custom_gradients.update(range(start, len(self.ops)))
        return result

    def _find_weights(self) -> None:
        owners = {key: v for v in self._read.values() for key in handle_ids([v])}
        for op in (op for op in self.ops if op.type in _READS):
            handle = self.outside.get(tensor_id(op.inputs[0]), op.inputs[0])
            if (variable := owners.get(tensor_id(handle))) is not None:
                batch_dims = op.get_attr("batch_dims") if op.type == "ResourceGather" else 0
                self.variables[op.name] = variable
                self.actions[op.name] = functools.partial(_read, variable, batch_dims)

    def reads(self, part: int | Call) -> list[int]:
        """Lists the keys of the tensors that an op or a call takes from earlier ones."""
        if isinstance(part, int):
            inputs = self.ops[part].inputs
            return [tensor_id(x) for x in inputs if x.dtype != tf.resource]
        ops = self.ops[part.ops.start : part.ops.stop]
        made = {tensor_id(y) for op in ops for y in op.outputs}
        return [key for place in part.ops for key in self.reads(place) if key not in made]

    def fingerprint(self, call: Call) -> str:
        """Returns a digest of what a call computes, which leaves out how its inputs got there."""
        return fingerprint(self.ops[call.ops.start : call.ops.stop])

    def _obstacle(self, call: Call) -> str:
        """Allows only what is known to come out the same when the ops are made again."""
        if takes_plan(call.layer):
            return "it has tiles of its own"
        if not all(isinstance(x, (Slot, *_LEAVES)) for x in tf.nest.flatten(call.result)):
            return "it returns an object that may hold tensors"
        known = {*keys_in(call.arguments), *self.outside}
        for part in call.parts():
            if isinstance(part, Call):
                given = {*keys_in(part.arguments), *self.outside}
                if not given.issuperset(self.reads(part)) or tensors_in(part.inherited):
                    return "a layer inside it gets a tensor that is not among its arguments"
                reads, made = keys_in(part.arguments), keys_in(part.result)
            elif not self._can_be_made_again(op := self.ops[part]):
                return f"it has the op {op.name!r}, which cannot be made again apart from its code"
            else:
                reads, made = self.reads(part), list(map(tensor_id, op.outputs))
            if not known.issuperset(key for key in reads if key in self.tensors):
                return "it uses a tensor that a layer inside it does not return"
            known.update(made)
        if not known.issuperset(key for key in keys_in(call.result) if key in self.tensors):
            return "it returns a tensor that a layer inside it does not return"
        return ""

    def _can_be_made_again(self, op: tf.Operation) -> bool:
        if op.name in self.actions or (op.outputs and tensor_id(op.outputs[0]) in self.outside):
            return True
        is_plain = not (op.control_inputs or any(name[0] == "_" for name in op.node_def.attr))
        is_known = "seed2" in op.node_def.attr or effects.effect_of(op.type) is effects.Effect.PURE
        return is_plain and is_known and op.device == self._device and op.type != "PyFuncStateless"


def _read(variable: keras.Variable, batch_dims: int, *indices: tf.Tensor) -> tf.Tensor:
    value = internals.stored_value(variable)
    return tf.gather(value, *indices, batch_dims=batch_dims) if indices else value


def _placeholders(structure: Any, made: dict[int, tf.Tensor]) -> Any:
    """Replaces each tensor by a placeholder that has the same mask and logits."""

    def placeholder(x: tf.Tensor) -> tf.Tensor:
        if tensor_id(x) not in made:
            new = made[tensor_id(x)] = tf.compat.v1.placeholder(x.dtype, x.shape)
            internals.set_keras_mask(new, _placeholders(get_keras_mask(x), made))
            if (logits := logits_of(x)) is not None:
                internals.set_keras_logits(new, placeholder(logits))
        return made[tensor_id(x)]

    return map_tensors(placeholder, structure)
