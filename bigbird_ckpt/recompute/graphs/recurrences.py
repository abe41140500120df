"""Tracing a recurrent layer's loop over time as one op, which can run on any stretch of steps.

Keras' own loop is traced into a function of a stretch and of the states before it, its *kernel*. In
the block's trace, ops that never run mark where the kernel's results are needed.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Node, NotTileable, Reach
from bigbird_ckpt.recompute.graphs.fingerprints import fingerprint
from bigbird_ckpt.recompute.replay import effects
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator

_MARK, _FINAL = "PyFuncStateless", "bigbird_ckpt final state "
_WITH_A_LOOP = (keras.layers.RNN, keras.layers.LSTM, keras.layers.GRU)
_KERNELS: weakref.WeakValueDictionary[str, "Kernel"] = weakref.WeakValueDictionary()


@dataclasses.dataclass(eq=False)
class Kernel:
    """A layer's loop. It takes the sequences, its *carry*, and the tensors that it has captured.

    The carry is the last output so far, followed by the cell's states.

    Attributes:
        sequences: 1, or 2 if there is a mask.
        carried: The number of tensors in the carry.
        repeats_output: Whether a masked step gives the output of the step before it.
    """

    function: Any
    sequences: int
    carried: int
    goes_backwards: bool
    repeats_output: bool

    @property
    def reach(self) -> Reach:
        """Says which stretch of the sequences a stretch of the outputs needs."""
        return Reach(sources=tuple(range(self.sequences)), mirrors=self.goes_backwards)

    @property
    def carry(self) -> slice:
        """The places of the carry among the inputs."""
        return slice(self.sequences, self.sequences + self.carried)

    @property
    def handed_on(self) -> slice:
        """The places among the inputs of what a stretch needs from the one before it."""
        return slice(self.carry.start + (not self.repeats_output), self.carry.stop)

    def run(self, inputs: Sequence[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the outputs of the steps, and the carry after them."""
        sequences, (before, *states) = inputs[: self.sequences], inputs[self.carry]
        last, outputs, *states = self._inlined([*sequences, *states, *inputs[self.carry.stop :]])
        if self.repeats_output:  # Keras' loop gives zeros until its first unmasked step.
            mask = sequences[1][:, ::-1] if self.goes_backwards else sequences[1]
            has_begun = tf.cumsum(tf.cast(tf.cast(mask, tf.bool), tf.float32), 1) > 0
            has_begun = has_begun[(..., *[None] * (last.shape.rank - 1))]
            last = tf.where(has_begun[:, -1], last, before)
            if outputs.shape[-1] != 0:
                outputs = tf.where(has_begun, outputs, before[:, None])
        return outputs, [last, *states]

    def _inlined(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        """Copies the function's ops into the current graph.

        The gradient of a call would take shapes from that call. XLA would then treat all its inputs
        as constants, and compile the step again for each batch.
        """
        body = self.function.graph
        given = {x.name: tf.identity(y) for x, y in zip(body.inputs, inputs, strict=True)}
        names = [y.name for y in body.outputs]
        definition = _with_new_names(body.as_graph_def())
        for node in (node for node in definition.node if node.op == "Placeholder"):
            unread = tf.make_tensor_proto([], tf.as_dtype(node.attr["dtype"].type))
            attrs = {"dtype": node.attr["dtype"], "value": tf.compat.v1.AttrValue(tensor=unread)}
            # XLA may refuse a placeholder even if nothing reads it.
            node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="Const", attr=attrs))
        results = tf.import_graph_def(definition, given, names, "steps")
        for y, traced in zip(results, body.outputs, strict=True):
            y.set_shape(traced.shape)
        return list(results)


def _nodes_of(definition: Any) -> list[Any]:
    return [*definition.node, *(x for f in definition.library.function for x in f.node_def)]


def _with_new_names(definition: Any) -> Any:
    """Renames a graph's functions, since a gradient names a loop's new body after the old one."""
    suffix = f"_{internals.next_tensor_id()}"
    for function in definition.library.function:
        function.signature.name += suffix
    for value in (x for node in _nodes_of(definition) for x in node.attr.values()):
        for called in [value.func] if value.HasField("func") else value.list.func:
            called.name += suffix
    for function in definition.library.function:
        internals.register_function(function)
    return definition


def recognize(node: Node) -> None:
    """Gives a node that marks a kernel's results its kind: "Recurrence", or "Final" for a carry."""
    token = node.attrs["token"].s.decode() if node.type == _MARK else ""
    if token.startswith(_FINAL):
        node.type, node.attrs = "Final", {"number": int(token.removeprefix(_FINAL))}
    elif token in _KERNELS:
        node.type, node.attrs = "Recurrence", {"kernel": _KERNELS[token]}


def is_recurrence(op: tf.Operation) -> bool:
    """Tells whether an op marks a kernel's outputs."""
    return bool(op.type == _MARK and op.get_attr("token").decode() in _KERNELS)


@contextlib.contextmanager
def recurrences_as_ops() -> Iterator[None]:
    """Marks the loops that this thread traces in the block.

    Raises:
        NotTileable: A loop cannot run in stretches. That is raised as the block ends, because Keras
            must first take the masks of dropout off the layer's cell.
    """
    obstacles: list[str] = []
    graph = tf.compat.v1.get_default_graph()

    def inner_loop(proceed: hooks.Hook, layer: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("sequences", "initial_state", "mask", "training"), args, strict=False))
        given |= kwargs
        mask, is_here = given["mask"], tf.compat.v1.get_default_graph() is graph
        has_plain_mask = mask is None or (tf.is_tensor(mask) and mask.shape.rank == 2)
        if layer.unroll or not (is_here and has_plain_mask):
            return proceed(layer, *args, **kwargs)
        if mask is not None and has_accelerator() and getattr(layer, "use_cudnn", False):
            obstacles.append(f"cuDNN takes no stretch of the mask of {layer.name!r} by itself")
        return _marked(functools.partial(proceed, layer), layer, given, obstacles)

    with contextlib.ExitStack() as stack:
        for layer_class in _WITH_A_LOOP:
            stack.enter_context(hooks.hooked(layer_class, internals.RECURRENT_LOOP, inner_loop))
        yield
    for obstacle in obstacles:
        raise NotTileable(obstacle)


def _mark(token: str, inputs: Sequence[tf.Tensor], dtype: tf.DType, shape: Any) -> tf.Tensor:
    (y,) = tf.raw_ops.PyFuncStateless(input=inputs, token=token, Tout=[dtype], name="steps")
    y.set_shape(shape)
    return y


def _marked(loop: Any, layer: Any, given: dict[str, Any], obstacles: list[str]) -> Any:
    """Returns what the loop does: the last output, all outputs, and the last states."""
    sequences = [x for x in (given["sequences"], given["mask"]) if x is not None]
    states, structures = (
        [tf.convert_to_tensor(x) for x in tf.nest.flatten(given["initial_state"])],
        [],
    )
    has_state = f"the cell of {layer.name!r} draws random numbers or has an effect at each step"

    def on_stretch(*tensors: tf.Tensor) -> list[tf.Tensor]:
        x, *mask = tensors[: len(sequences)]
        start = tf.nest.pack_sequence_as(given["initial_state"], tensors[len(sequences) :])
        stretch = {"sequences": x, "initial_state": start, "mask": next(iter(mask), None)}
        last, outputs, ends = loop(**given | stretch)
        structures.append(ends)
        if not layer.return_sequences:
            outputs = tf.zeros([*keras.ops.shape(x)[:2], 0], last.dtype)
        return [last, outputs, *tf.nest.flatten(ends)]

    specs = [tf.TensorSpec([x.shape[0], None, *x.shape[2:]], x.dtype) for x in sequences]
    with (
        hooks.hooked(keras.Variable, "assign", lambda *_: obstacles.append(has_state)),
        hooks.hooked(keras.Layer, "add_loss", lambda *_: obstacles.append(has_state)),
    ):
        function = tf.function(on_stretch, autograph=False).get_concrete_function(
            *specs, *map(tf.TensorSpec.from_tensor, states)
        )
    obstacles += [has_state] if effects.impure_ops(tf.compat.as_str(function.name)) else []
    if any("_gradient_op_type" in x.attr for x in _nodes_of(function.graph.as_graph_def())):
        obstacles.append(f"the cell of {layer.name!r} has a custom gradient or a tf.function")
    last, outputs, *ends = function.structured_outputs
    batch = keras.ops.shape(sequences[0])[0]
    if not last.shape[1:].is_fully_defined():
        obstacles.append(f"the size of the output of {layer.name!r} is unknown while tracing")
    carry = [tf.zeros([batch, *(n or 0 for n in last.shape[1:])], last.dtype), *states]
    repeats_output = len(sequences) > 1 and not layer.zero_output_for_mask
    kernel = Kernel(function, len(sequences), len(carry), layer.go_backwards, repeats_output)
    body = function.graph
    token = fingerprint(body.get_operations(), body.inputs, body.outputs)
    token += repr(dataclasses.astuple(dataclasses.replace(kernel, function=None)))
    token += repr(internals.in_xla_context())  # in which a loop is traced differently
    tf.compat.v1.add_to_collection(_FINAL, _KERNELS.setdefault(token, kernel))  # which keeps it
    inputs = [*sequences, *carry, *function.captured_inputs]
    shape = sequences[0].shape[:2] + outputs.shape[2:]
    outputs = _mark(token, inputs, outputs.dtype, shape)
    last, *ends = (_mark(f"{_FINAL}{n}", [outputs], x.dtype, x.shape) for n, x in enumerate(carry))
    outputs = outputs if layer.return_sequences else last[:, None]
    return last, outputs, tf.nest.pack_sequence_as(structures[0], ends)
