"""Every private TensorFlow and Keras name that the package relies on.

A new release of either library can break only this module. Each name has a test, and is listed
in `versions`.
"""

# ruff: noqa: E402
from bigbird_ckpt.recompute.runtime.versions import check_versions

check_versions()  # before an import below can fail with no word of the cause

import contextlib
import copy
import functools
import inspect
import io
import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf
from keras.src import ops as keras_ops
from keras.src.backend.common import AutocastScope, global_state, masking, symbolic_scope
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.name_scope import current_path
from keras.src.layers.layer import CallSpec
from keras.src.models import cloning
from keras.src.models.functional import Functional
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random import seed_generator
from keras.src.saving import serialization_lib
from keras.src.utils.naming import auto_name
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python import pywrap_tfe
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context, core, execute, imperative_grad, record, tape
from tensorflow.python.eager.polymorphic_function import (
    concrete_function,
    function_context,
    polymorphic_function,
)
from tensorflow.python.framework import func_graph, op_def_registry, ops, random_seed
from tensorflow.python.ops import (
    control_flow_util,
    control_flow_v2_func_graphs,
    custom_gradient,
    gradients_util,
    handle_data_util,
)
from tensorflow.python.saved_model import save_context
from tensorflow.python.util import _pywrap_util_port
from tensorflow.tsl.profiler.protobuf import xplane_pb2

__all__ = [
    "BaseOptimizer",
    "Functional",
    "auto_name",
    "current_path",
    "get_keras_mask",
    "set_keras_mask",
]

# The functions through which all ops and gradient records pass, as (owner, attribute).
EAGER_FAST_PATH = (pywrap_tfe, "TFE_Py_FastPathExecute")
EAGER_EXECUTE = (pywrap_tfe, "TFE_Py_Execute")
RECORD_OPERATION = (pywrap_tfe, "TFE_Py_TapeSetRecordOperation")
NEW_TAPE = (pywrap_tfe, "TFE_Py_TapeSetNew")
WATCH_ON_TAPE = (pywrap_tfe, "TFE_Py_TapeWatch")
REMOVE_TAPE = (pywrap_tfe, "TFE_Py_TapeSetRemove")
NEW_ACCUMULATOR = (pywrap_tfe, "TFE_Py_ForwardAccumulatorSetAdd")
EAGER_OP_SEED = (context, "internal_operation_seed")
# What a function under `tf.custom_gradient` is called through, with (function, args, kwargs).
EAGER_CUSTOM_GRADIENT = (custom_gradient, "_eager_mode_decorator")
GRAPH_CUSTOM_GRADIENT = (custom_gradient, "_graph_mode_decorator")
TAPE_GRADIENT = (imperative_grad, "imperative_grad")  # with (a tape's state, targets, sources)
TRACE_FUNCTION = (func_graph, "func_graph_from_py_func")  # a loop's or a branch's body too
CREATE_OP = "_create_op_internal"  # an attribute of each graph
MERGE_CALL = "_merge_call"  # an attribute of each replica context
CALL_FUNCTION = (concrete_function.ConcreteFunction, "_call_flat")
CALL_TF_FUNCTION = (polymorphic_function.Function, "__call__")
READ_MASK = (masking, "get_tensor_attr")
MAYBE_BUILD = (keras.layers.Layer, "_maybe_build")
_LAYER_LISTS = ("_layers", "_self_tracked_trackables")  # where a layer lists all its sublayers
READ_LOSSES = (keras.layers.Layer, "_get_own_losses")
RECURRENT_LOOP = "inner_loop"  # the method of a recurrent layer that runs all its steps
CLEAR_LOSSES = (keras.layers.Layer, "_clear_losses")
# What Keras' own layers multiply with.
KERAS_MATMUL = (keras_ops, "matmul")
KERAS_EINSUM = (keras_ops, "einsum")
KERAS_CONVOLUTIONS = [
    (keras_ops, name) for name in ("conv", "conv_transpose", "depthwise_conv", "separable_conv")
]

# Raised in the fast path, this sends an op to EAGER_EXECUTE with its inputs made tensors.
TakeSlowPath = core._FallbackException
EagerTensor = ops.EagerTensor
FuncGraph = tf.__internal__.FuncGraph
Profile = xplane_pb2.XSpace  # the message in a profiler's file
VariableWatcher = record.VariableWatcher
pause_recording = pywrap_tfe.TFE_Py_TapeSetStopOnThread
resume_recording = pywrap_tfe.TFE_Py_TapeSetRestartOnThread
is_paused = pywrap_tfe.TFE_Py_TapeSetIsStopped
record_operation = record.record_operation_backprop_only
is_recording = record.could_possibly_record
is_watched = record.should_record_backprop
watch_variable = tape.variable_accessed
next_tensor_id = ops.uid
uses_onednn = _pywrap_util_port.IsMklEnabled
op_definition = op_def_registry.get
in_symbolic_call = symbolic_scope.in_symbolic_scope

_F = TypeVar("_F", bound=Callable[..., Any])


def is_watched_twice(tensors: Sequence[tf.Tensor]) -> bool:
    """Tells whether a gradient through these tensors may be differentiated in its turn."""
    return bool(pywrap_tfe.TFE_Py_TapeSetPossibleGradientTypes(list(tensors)) > 1)


# The functions that run the backward pass of a tape and of `tf.gradients`, each with its argument
# that lists the tensors by which it differentiates.
_SOURCE_ARGUMENTS = {
    imperative_grad.imperative_grad.__code__: "sources",
    gradients_util._GradientsHelper.__code__: "xs",
}


def gradient_sources() -> set[int]:
    """Inside a gradient function, returns the ids of the tensors whose gradients were asked for."""
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_code not in _SOURCE_ARGUMENTS:
        frame = frame.f_back
    sources = tf.nest.flatten(frame.f_locals.get(_SOURCE_ARGUMENTS.get(frame.f_code, "")))
    return {tensor_id(x) for x in sources if isinstance(x, tf.Tensor)}


def unconverted(function: _F) -> _F:
    """Marks a function, in place, so that AutoGraph rewrites neither it nor what it calls."""
    vars(function)["autograph_info__"] = None
    return function


@contextlib.contextmanager
def recording(on: bool = True) -> Iterator[None]:
    """Lets this thread's tapes record the block, or keeps all of them from it."""
    was_paused = is_paused()
    (resume_recording if on else pause_recording)()
    try:
        yield
    finally:
        (pause_recording if was_paused else resume_recording)()


stop_recording = functools.partial(recording, False)


def get_keras_logits(tensor: tf.Tensor) -> tf.Tensor | None:
    """Returns what Keras' softmax or sigmoid notes on its result, for its losses to use instead."""
    logits = getattr(tensor, "_keras_logits", None)
    return logits if isinstance(logits, tf.Tensor) else None


def set_keras_logits(tensor: tf.Tensor, logits: tf.Tensor) -> None:
    """Makes such a note."""
    tensor._keras_logits = logits


def tensor_id(tensor: tf.Tensor) -> int:
    """Returns a number that no other tensor of this process has or will have."""
    return int(tensor._id)


def in_forward_mode() -> bool:
    """Tells whether a `tf.autodiff.ForwardAccumulator` is recording."""
    return bool(pywrap_tfe.TFE_Py_PackJVPs([])[0])


def untraced_copy(function: Any) -> Any:
    """Returns a `tf.function` with the same code and options, which shares none of its traces."""
    return function._clone(function.python_function)


def register_function(definition: Any) -> None:
    """Lets any graph of this process call the function that a `FunctionDef` defines."""
    context.context().add_function_def(definition)


def updated_replica() -> int:
    """Inside a strategy's `update`, returns which of this process's replicas it is for."""
    return int(distribute_lib.get_update_replica_id())


def leave_gradients_unreduced(optimizer: keras.optimizers.Optimizer) -> None:
    """Makes an optimizer apply each replica's gradients as they come, without adding them up."""
    optimizer._all_reduce_sum_gradients = lambda pairs: pairs


def allow_retracing(function: Any) -> None:
    """Keeps TensorFlow from warning that this `tf.function` is traced for many shapes."""
    function._omit_frequent_tracing_warning = True


def slot_index(optimizer: keras.optimizers.Optimizer, variable: keras.Variable) -> int:
    """Returns a weight's place among those that an optimizer was built for."""
    return int(optimizer._get_variable_index(variable))


def optimized_variables(optimizer: keras.optimizers.Optimizer) -> list[keras.Variable]:
    """Lists the weights that an optimizer was built for."""
    return list(optimizer._trainable_variables)


def adam_moments(adam: keras.optimizers.Adam, variable: keras.Variable) -> tuple[Any, Any]:
    """Returns the running means of a weight's gradient and of its square."""
    index = slot_index(adam, variable)
    return adam._momentums[index], adam._velocities[index]


def current_device() -> str:
    """Returns the device that the enclosing `tf.device` blocks ask for, or ''."""
    return str(context.context().device_name if tf.executing_eagerly() else tf.no_op().device)


def autograph_like_caller() -> Callable[[_F], _F]:
    """Returns what converts a function with AutoGraph if the calling code is converted."""
    status = tf.__internal__.autograph.control_status_ctx()
    if tf.executing_eagerly() or status.status.name != "ENABLED":
        return lambda function: function
    return lambda function: tf.__internal__.autograph.tf_convert(function, status)


class VariablesAsTensors(keras.StatelessScope):
    """Gives each Keras variable a placeholder when it is first used, and notes what is assigned.

    Attributes:
        read: Each variable that was read, with its placeholder in `graph`.
        reread: The trained variables that were read after an assignment.
    """

    def __init__(self, graph: tf.Graph) -> None:
        super().__init__()
        self._graph = graph
        self._assigned: dict[int, keras.Variable] = {}
        self.read: list[tuple[keras.Variable, tf.Tensor]] = []
        self.reread: list[keras.Variable] = []

    @property
    def updates(self) -> list[tuple[keras.Variable, tf.Tensor]]:
        """Each variable that was assigned, with its last value."""
        return [(variable, self.state_mapping[key]) for key, variable in self._assigned.items()]

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor:
        if id(variable) not in self.state_mapping:
            with self._graph.as_default(), keras_scopes([None] * 3):  # no autocast
                stand_in = tf.compat.v1.placeholder(variable.dtype, variable.shape)
            self.read.append((variable, stand_in))
            self.state_mapping[id(variable)] = stand_in
        if id(variable) not in self._assigned:
            return self.state_mapping[id(variable)]
        self.reread += [variable] if variable.trainable else []
        value = self.state_mapping[id(variable)]  # No gradient passes through an assignment.
        return tf.stop_gradient(value) if tf.as_dtype(variable.dtype).is_floating else value

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        self._assigned[id(update[0])] = update[0]
        super().add_update(update)


class VariablesUnchanged(keras.StatelessScope):
    """Drops all assignments. Unlike Keras' own scope, it always gives a trained weight itself."""

    def get_current_value(self, variable: keras.Variable) -> Any:
        value = None if variable.trainable else self.state_mapping.get(id(variable))
        if value is None or (tf.is_symbolic_tensor(value) and value.graph not in _graphs()):
            return variable._value  # What a loop's body has assigned cannot be read after it.
        return value


class VariablesFollowed(keras.StatelessScope):
    """Hands each Keras variable that is read, and each assignment, to a function. None is made."""

    def __init__(
        self,
        on_read: Callable[[keras.Variable], object],
        on_assign: Callable[[keras.Variable, tf.Tensor], object],
    ) -> None:
        super().__init__(initialize_variables=False)
        self.on_read, self.on_assign = on_read, on_assign

    def get_current_value(self, variable: keras.Variable) -> Any:
        self.on_read(variable)
        return variable._value

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        self.on_assign(*update)


def _flat_attributes(op: tf.Operation) -> tuple[Any, ...]:
    flat: list[Any] = []
    for key, value in op.node_def.attr.items():
        x = op.get_attr(key)
        flat += [key, tf.TensorShape(x) if value.HasField("shape") else x]
    return tuple(flat)


def record_again(op: tf.Operation) -> None:
    """Has the tapes take an op's own gradient, whatever they were told of its results since."""
    tf.__internal__.record_gradient(op.type, list(op.inputs), _flat_attributes(op), op.outputs)


@contextlib.contextmanager
def recording_on(state: Any) -> Iterator[None]:
    """Lets the tape whose state `TAPE_GRADIENT` was given record the block."""
    tape.push_tape(state)
    try:
        yield
    finally:
        tape.pop_tape(state)


def replace_readers(old: tf.Tensor, new: tf.Tensor) -> None:
    """Has all ops that read one tensor read another, even though that was made after them."""
    new.set_shape(old.shape)
    for op in old.consumers():
        for place in [place for place, x in enumerate(op.inputs) if x is old]:
            op._update_input(place, new)


def captured_as(graph: tf.Graph, x: tf.Tensor) -> tf.Tensor:
    """Returns the tensor that stands for `x` in a function's graph, or `x` if there is none."""
    if graph.building_function and not (tf.is_symbolic_tensor(x) and x.graph is graph):
        candidates = x, captured_as(graph.outer_graph, x)
        for outer, inner in graph.captures:
            if any(outer is candidate for candidate in candidates):
                return inner
    return x


def op_maker(op: tf.Operation) -> Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]:
    """Returns a function that runs an op again on other inputs, eagerly or in the current graph.

    Tapes record the new op. The function holds no reference to the old one's graph.
    """
    op_type, name, attrs = op.type, op.name.rpartition("/")[2], dict(op.node_def.attr)
    dtypes, shapes = [y.dtype for y in op.outputs], [y.shape for y in op.outputs]
    flat = _flat_attributes(op)

    def make(inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        inputs = list(inputs)
        if tf.executing_eagerly():
            outputs = execute.execute(
                op_type.encode(), len(dtypes), inputs, flat, context.context()
            )
        else:
            create = getattr(tf.compat.v1.get_default_graph(), CREATE_OP)
            new = create(op_type, inputs, dtypes, name=name, attrs=attrs)
            inputs, outputs = list(new.inputs), list(new.outputs)
            for y, shape in zip(outputs, shapes, strict=True):
                y.set_shape(shape)
        tf.__internal__.record_gradient(op_type, inputs, flat, outputs)
        return outputs

    return make


def op_seed_counts() -> MutableMapping[tf.Graph, int]:
    """Gives, for each graph, the number of its random ops that have had a seed made up for them."""
    return random_seed._graph_to_seed_dict


def in_xla_context() -> bool:
    """Tells whether the graph being built will be compiled whole, by `jit_compile` or for a TPU."""
    graph = tf.compat.v1.get_default_graph()
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(graph)


def optimization_barrier(x: tf.Tensor) -> tf.Tensor:
    """An identity, without a gradient, that XLA does not rewrite across. It needs XLA."""
    return tf.stop_gradient(gen_xla_ops.xla_optimization_barrier([tf.stop_gradient(x)])[0])


def dynamic_slice(x: tf.Tensor, corner: tf.Tensor, sizes: Sequence[Any]) -> tf.Tensor:
    """A slice whose place XLA need not know as it compiles. It needs XLA, and has no gradient."""
    return gen_xla_ops.xla_dynamic_slice(x, corner, tf.stack(sizes))


def dynamic_update_slice(x: tf.Tensor, update: tf.Tensor, corner: tf.Tensor) -> tf.Tensor:
    """Replaces such a slice, in place where XLA can."""
    return gen_xla_ops.xla_dynamic_update_slice(x, update, corner)


def function_definition(name: str) -> Any:
    """Returns the `FunctionDef` that an op of the current graph or eager context names."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None:
        function = graph._get_function(name)
        if function is not None:
            return function.cached_definition
        graph = getattr(graph, "outer_graph", None)
    return context.context().get_function_def(name)


def function_graph(graph: tf.Graph, name: str) -> tf.Graph | None:
    """Returns the traced body of a function that an op of `graph` calls, if that is still known."""
    return getattr(graph._get_function(name), "_cached_graph", None)


def _variable_description(handle: tf.Tensor) -> Any:
    if isinstance(handle, EagerTensor):
        data = getattr(handle, "_handle_data", None)
    else:
        data = handle_data_util.get_resource_handle_data(handle)
    if data is None or not data.is_set or len(data.shape_and_type) != 1:
        return None
    return data.shape_and_type[0]


def variable_dtype(handle: tf.Tensor) -> tf.DType | None:
    """Returns the dtype of the variable behind a resource handle; None for other resources."""
    description = _variable_description(handle)
    return None if description is None else tf.as_dtype(description.dtype)


def variable_shape(handle: tf.Tensor) -> tf.TensorShape:
    """Returns the shape of the variable behind a resource handle."""
    return tf.TensorShape(_variable_description(handle).shape)


@contextlib.contextmanager
def unchanged_op_seeds(graph: tf.Graph) -> Iterator[None]:
    """Keeps random ops that are traced inside from shifting the seeds of later ones."""
    counters = op_seed_counts()
    before = counters.get(graph, 0)
    try:
        yield
    finally:
        counters[graph] = before


def in_control_flow() -> bool:
    """Tells whether a branch or loop body is being traced, or the gradient of one."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    return bool(getattr(graph, "is_control_flow_graph", False))


def _graphs() -> Iterator[tf.Graph]:
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        yield graph
        graph = graph.outer_graph


def loop_bodies() -> list[tf.Graph]:
    """Lists the bodies of the loops inside which the caller is being traced."""
    return [x for x in _graphs() if isinstance(x, control_flow_v2_func_graphs.WhileBodyFuncGraph)]


def in_gradient_of(bodies: Sequence[tf.Graph]) -> bool:
    """Inside a gradient function, tells whether one of these loops is differentiated as a whole."""
    return not set(bodies) <= set(_graphs())


def hand_gradient_to_graph(op: tf.Operation) -> None:
    """Makes the graphs around a `tf.custom_gradient` op the owners of its gradient function.

    TensorFlow's registry would keep the function, and so the graph, for ever. What stays there
    instead also answers SavedModel export, with the plain gradient of the forward ops.
    """
    entry = ops._gradient_registry._registry[op.get_attr("_gradient_op_type").decode()]
    graph = op.graph
    if not graph.building_function:
        return
    while graph.building_function:
        if not hasattr(graph, "_bigbird_ckpt_gradients"):
            graph._bigbird_ckpt_gradients = []
        graph._bigbird_ckpt_gradients.append(entry["type"])
        graph = graph.outer_graph
    entry["type"] = _weak_gradient(weakref.ref(entry["type"]))


def _weak_gradient(reference: Callable[[], Any]) -> Callable[..., Any]:
    def gradient(op: tf.Operation, *grads: Any) -> Any:
        function = reference()
        if function is None or save_context.in_save_context():
            return list(grads)
        return function(op, *grads)

    return gradient


_KERAS_SCOPES = ("autocast_scope", "current_call_ctx", "stateless_scope")


def copy_keras_scopes(scopes: Sequence[Any] | None = None) -> list[Any]:
    """Copies this thread's autocast scope, call context and stateless scope, or a former copy."""
    if scopes is None:
        scopes = [global_state.get_global_attribute(name) for name in _KERAS_SCOPES]
    autocast, call, stateless = scopes
    if stateless is not None:
        stateless = copy.copy(stateless)
        stateless.state_mapping = dict(stateless.state_mapping)
        stateless.losses = list(stateless.losses)
    return [autocast, copy.copy(call), stateless]


@contextlib.contextmanager
def keras_scopes(scopes: Sequence[Any]) -> Iterator[None]:
    """Runs the block under a fresh copy of what `copy_keras_scopes` returned."""
    before = [global_state.get_global_attribute(name) for name in _KERAS_SCOPES]
    for name, scope in zip(_KERAS_SCOPES, copy_keras_scopes(scopes), strict=True):
        global_state.set_global_attribute(name, scope)
    try:
        yield
    finally:
        for name, scope in zip(_KERAS_SCOPES, before, strict=True):
            global_state.set_global_attribute(name, scope)


def model_call() -> object | None:
    """Returns an object that stands for the outermost call of a layer that this thread is in."""
    return global_state.get_global_attribute("current_call_ctx")


def inherited_arguments() -> dict[str, Any]:
    """Returns what a layer called here gets from its callers, such as `training`."""
    autocast, call, _ = (global_state.get_global_attribute(name) for name in _KERAS_SCOPES)
    passed_on = {
        name: x for name, x in getattr(call, "__dict__", {}).items() if name != "entry_layer"
    }
    return passed_on | {"autocast": [] if autocast is None else [autocast.dtype]}


@contextlib.contextmanager
def inheriting(arguments: dict[str, Any]) -> Iterator[None]:
    """Lets the layers called in the block inherit what `inherited_arguments` once returned."""
    if (call := model_call()) is not None:
        for name in (vars(call).keys() | arguments.keys()) - {"entry_layer", "autocast"}:
            setattr(call, name, arguments.get(name))
    before = global_state.get_global_attribute("autocast_scope")
    scope = next(map(AutocastScope, arguments["autocast"]), None)
    global_state.set_global_attribute("autocast_scope", scope)
    try:
        yield
    finally:
        global_state.set_global_attribute("autocast_scope", before)


@functools.cache
def _bookkeeping() -> frozenset[str]:
    bare = keras.layers.Layer(name="bare")
    bare._maybe_initialize_trackable()
    return frozenset(
        [*vars(bare), *_LAYER_LISTS, "_self_setattr_tracking", "_tracked", "_auto_config"]
    )


def is_bookkeeping(name: str) -> bool:
    """Tells whether Keras or TensorFlow keeps an attribute of this name on any layer."""
    return name in _bookkeeping() or name.startswith("_bigbird_ckpt_")


def layer_attributes(layer: keras.layers.Layer) -> dict[str, Any]:
    """Returns the attributes that a layer's call can depend on, without Keras' bookkeeping."""
    common = ("trainable", "autocast", "supports_masking", "dtype_policy", "activity_regularizer")
    return {name: getattr(layer, name) for name in common} | {
        name: value for name, value in vars(layer).items() if not is_bookkeeping(name)
    }


def has_value(variable: keras.Variable) -> bool:
    """Is False for a variable that was made in a stateless scope, until such a scope ends."""
    return variable._value is not None


def stored_value(variable: keras.Variable) -> tf.Tensor:
    """Reads a Keras variable in its own dtype, whatever the autocast scope."""
    _, call, stateless = copy_keras_scopes()
    with keras_scopes([None, call, stateless]):
        return tf.convert_to_tensor(variable.value)


def save_losses(layer: keras.layers.Layer) -> Callable[[], None]:
    """Returns a function that puts a layer's added losses back as they are now."""
    losses, ids = list(layer._losses), set(layer._loss_ids)

    def restore() -> None:
        layer._losses[:] = losses
        layer._loss_ids.clear()
        layer._loss_ids.update(ids)

    return restore


def compiled_loss(model: keras.Model) -> Any:
    """Returns the object that `compile` made of its `loss`, or None."""
    return getattr(model, "_compile_loss", None)


def graph_operations(model: Functional) -> list[keras.Operation]:
    """Lists the layers and other operations that a functional model calls, once for each call."""
    nodes = (node for level in model._nodes_by_depth.values() for node in level)
    return [node.operation for node in nodes if node.operation is not None and not node.is_input]


def connected_operations(layer: keras.layers.Layer) -> list[Any]:
    """Lists the other operations behind the symbolic tensors that a layer's outputs flow into."""
    nodes, seen = list(layer._inbound_nodes), set(layer._inbound_nodes)

    def children(node: Any) -> list[Any]:
        return [n for n in node.operation._outbound_nodes if node in n.parent_nodes]

    for neighbours in (children, lambda node: node.parent_nodes):
        for node in nodes:
            fresh = set(neighbours(node)) - seen
            seen |= fresh
            nodes += fresh
    return [node.operation for node in nodes if node.operation is not layer]


def sublayers(layer: keras.layers.Layer, recursive: bool = True) -> list[keras.layers.Layer]:
    """Lists the layers inside a layer, each once."""
    return layer._flatten_layers(include_self=False, recursive=recursive)


def rename_variable(variable: keras.Variable, name: str) -> None:
    """Changes a variable's `name`, and leaves its `path` as it is."""
    variable._name = name


@contextlib.contextmanager
def accepting_weights(layer: keras.layers.Layer) -> Iterator[None]:
    """Lets a layer that is already built get further weights."""
    layer._tracker.unlock()
    try:
        yield
    finally:
        layer._tracker.lock()


class SelfDecayingOptimizer(keras.optimizers.Optimizer):
    """An optimizer whose `update_step` applies `weight_decay`, so that Keras must not."""

    def is_decayed(self, variable: keras.Variable) -> bool:
        """Tells, after `build`, whether `exclude_from_weight_decay` leaves a variable to decay."""
        return self._use_weight_decay(variable)

    def _apply_weight_decay(self, variables: Sequence[keras.Variable]) -> None:
        pass


def graph_of(model: keras.Sequential) -> Functional | None:
    """Returns the functional model that runs a sequential one, once that is built."""
    return model._functional


def after_cloning(finish: Callable[[keras.Model, keras.Model, dict[str, str]], None]) -> None:
    """From now on, calls `finish(model, clone, new_names)` for each graph that Keras clones.

    `clone_model` assembles sequential and functional models anew, and asks the model nothing.
    """

    def followed(clone: Callable[..., keras.Model]) -> Callable[..., keras.Model]:
        def run(model: keras.Model, clone_function: Any, **options: Any) -> keras.Model:
            new_names = {}

            def clone_layer(layer: keras.layers.Layer) -> keras.layers.Layer:
                twin = clone_function(layer)
                new_names[layer.name] = twin.name
                return twin

            result = clone(model, clone_function=clone_layer, **options)
            finish(model, result, new_names)
            return result

        return run

    cloning._clone_sequential_model = followed(cloning._clone_sequential_model)
    cloning._clone_functional_model = followed(cloning._clone_functional_model)


def unpickle(archive: io.BytesIO) -> keras.layers.Layer:
    """Restores a pickled layer as Keras does, without needing to import its class by name."""
    return keras.layers.Layer._unpickle_model(archive)


def stand_in_methods(plain: type) -> dict[str, Callable[..., Any]]:
    """Returns the methods by which a class that is made at run time passes for `plain`.

    With them its layers can be pickled, and quantized if those of `plain` can.
    """

    def reduce(self: keras.layers.Layer) -> tuple[Any, ...]:
        return unpickle, keras.layers.Layer.__reduce__(self)[1]

    def type_owner(self: keras.layers.Layer) -> type:
        owner = plain._quantization_type_owner(self)  # type: ignore[attr-defined]
        return type(self) if owner is plain is type(self).__base__ else owner

    def quantize(self: Any, mode: Any = None, type_check: bool = True, **options: Any) -> Any:
        is_plain = "quantize" in vars(plain) and type(self).__base__ is plain
        method = plain.quantize  # type: ignore[attr-defined]
        return method(self, mode, type_check=type_check and not is_plain, **options)

    if hasattr(plain, "_quantization_type_owner"):
        return {"__reduce__": reduce, "_quantization_type_owner": type_owner}
    # In earlier versions of Keras, each layer's own `quantize` refuses a subclass.
    return {"__reduce__": reduce} | (
        {} if issubclass(plain, keras.Model) else {"quantize": quantize}
    )


def build(layer: keras.layers.Layer, inputs: Any) -> None:
    """Builds a layer as its first call with these inputs would, but does not run it."""
    layer._maybe_build(CallSpec(layer._call_signature, layer._call_context_args, (inputs,), {}))


def class_config(layer_class: type) -> dict[str, Any]:
    """Returns the keys by which a saved config names a class."""
    config = serialization_lib.serialize_with_public_class(layer_class)
    return {key: config[key] for key in ("module", "class_name", "registered_name")}


def unrecorded_symbolic_call(layer: keras.layers.Layer, args: Any, kwargs: Any) -> Any:
    """Builds a layer and gives its symbolic outputs and masks, but adds it to no model's graph."""
    outputs = layer(*args, **kwargs)
    node = layer._inbound_nodes.pop()
    for tensor in node.input_tensors:
        if (parent := tensor._keras_history.operation) is not None:
            parent._outbound_nodes[:] = [n for n in parent._outbound_nodes if n is not node]
    for output in node.outputs:
        del output._keras_history
    return outputs


class _Unchecked(inspect.Signature):
    """Hides arguments from Keras, which refuses `**kwargs` that hold tensors and other values."""

    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        return self.bind_partial()


def _applied_by_wrapped(name: str, own: Any = None) -> property:
    """Like `_of_wrapped`, for what Keras applies around a call. It must not do so twice.

    So during a call, the wrapper has the value `own`.
    """

    def read(self: keras.layers.Layer) -> Any:
        is_visible = "wrapped" in vars(self) and model_call() is None
        return getattr(self.wrapped, name) if is_visible else own

    def write(self: keras.layers.Layer, value: Any) -> None:
        if "wrapped" in vars(self):
            setattr(self.wrapped, name, value)

    return property(read, write)


def _of_wrapped(name: str) -> property:
    """Makes a property of `Layer` read and write the wrapped layer's, once there is one."""

    def read(self: keras.layers.Layer) -> Any:
        if "wrapped" in vars(self):
            return getattr(self.wrapped, name)
        return getattr(keras.layers.Layer, name).fget(self)

    return property(read, lambda self, value: setattr(self.wrapped, name, value))


class LayerWithoutScope(keras.layers.Layer):
    """A layer that adds nothing to the paths of the weights that are made inside it."""

    def _open_name_scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class UnscopedLayer(LayerWithoutScope):
    """A base for wrappers: it adds nothing to weight paths and passes arguments on untouched.

    It is built and trainable exactly if its layer `wrapped` is, and has that layer's dtypes.
    """

    trainable, input_spec = _of_wrapped("trainable"), _of_wrapped("input_spec")
    lora_enabled = _of_wrapped("lora_enabled")
    dtype_policy, input_dtype = _of_wrapped("dtype_policy"), _of_wrapped("input_dtype")
    compute_dtype, variable_dtype = _of_wrapped("compute_dtype"), _of_wrapped("variable_dtype")
    activity_regularizer = _applied_by_wrapped("activity_regularizer")
    autocast = _applied_by_wrapped("autocast", False)
    supports_masking = _applied_by_wrapped("supports_masking", True)
    # `Model.quantize` then passes over the wrapper, and applies its filters to the layers inside.
    _is_quantized = property(lambda self: True, lambda self, value: None)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        if inspect.getfullargspec(self.call).varargs:
            self._call_signature = _Unchecked.from_callable(self.call)

    @property
    def built(self) -> bool:
        return "wrapped" not in vars(self) or bool(self.wrapped.built)

    @built.setter
    def built(self, _: bool) -> None:
        pass

    def _assert_input_compatibility(self, first: Any) -> None:
        pass  # the wrapped layer checks its inputs

    def _check_quantize_args(self, *args: Any, **kwargs: Any) -> None:
        pass  # and also whether it can be quantized

    def _maybe_build(self, call_spec: Any) -> None:
        pass  # the wrapped layer builds itself when it is called

    def _obj_type(self) -> str:
        return str(self.wrapped._obj_type())


@contextlib.contextmanager
def fixed_randomness() -> Iterator[None]:
    """Seeds the global streams of TensorFlow and Keras for the block, then puts them back."""
    eager, name = context.context(), "global_seed_generator"
    seed, rng = eager._seed, getattr(eager, "_rng", None)
    generator = global_state.get_global_attribute(name)
    tf.random.set_seed(0)
    global_state.set_global_attribute(name, seed_generator.SeedGenerator(0))
    try:
        yield
    finally:
        tf.random.set_seed(seed)
        eager._rng = rng or eager._rng
        global_state.set_global_attribute(name, generator)


@contextlib.contextmanager
def separate_traces(label: str) -> Iterator[None]:
    """Has every `tf.function`, in all threads, use only traces that were made under this label."""
    usual = function_context.make_function_context

    def labelled(*args: Any, **kwargs: Any) -> Any:
        key = usual(*args, **kwargs)
        return type(key)((key.context, label), *key[1:])

    function_context.make_function_context = labelled
    try:
        yield
    finally:
        function_context.make_function_context = usual
