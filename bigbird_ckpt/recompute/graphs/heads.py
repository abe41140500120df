"""Finding the ops that turn a model's narrow hidden states into its wide outputs, such as logits.

They are copied into a new trace together with the loss. The originals are then left unused, so
TensorFlow never runs them. A look-up is never copied: if the original is used after all, the
table's sparse gradient would get two rows in place of their sum.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Computation, Value
from bigbird_ckpt.recompute.graphs.entries import SMALL
from bigbird_ckpt.recompute.graphs.lookups import LOOKUPS, may_be_weight
from bigbird_ckpt.recompute.graphs.simplifying import MATRIX_PRODUCTS
from bigbird_ckpt.recompute.graphs.stages import Stages, divide
from bigbird_ckpt.recompute.graphs.surrogates import is_redirection, redirected
from bigbird_ckpt.recompute.graphs.tracing import Trace
from bigbird_ckpt.recompute.replay.effects import WITHOUT_GRADIENT, Effect, effect_of
from bigbird_ckpt.recompute.replay.logits import logits_of
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.internals import tensor_id
from bigbird_ckpt.recompute.runtime.structures import by_id, tensors_in

_PRODUCTS = (*MATRIX_PRODUCTS, "Einsum")
_ORIGIN = "_bigbird_ckpt_origin"


@dataclasses.dataclass
class _Origin:
    """The trace of the block that gave a tensor, that tensor inside it, and whether it is wide.

    Attributes:
        looked_up: The results of the block's look-ups, by the ids that they have in the trace.
    """

    traced: Trace
    inner: tf.Tensor
    widens: bool
    looked_up: dict[int, tf.Tensor]


def _width(x: tf.Tensor) -> int | None:
    return x.shape[-1] if x.shape.rank else None


def _lookups(computation: Computation) -> list[Value]:
    nodes = (node for node in computation.nodes if node.keeps_sparse)
    return [node.outputs[0] for node in nodes if node.type.startswith(LOOKUPS)]


def divide_block(computation: Computation) -> Stages:
    """Like `divide`, but a block that may be part of a head also returns what it looks up."""
    if computation.wide_outputs:
        computation.outputs += _lookups(computation)
    return divide(computation)


def note_origins(
    traced: Trace, computation: Computation, result: Any, looked_up: Sequence[tf.Tensor]
) -> None:
    """Lets `Head` look into a block that widens its input, or that passes a wide one on."""
    if len(lookups := _lookups(computation)) != len(looked_up):
        return
    ops = traced.graph.get_operations() if lookups else []
    keys = [tensor_id(ops[int(x.node.index)].outputs[0]) for x in lookups]
    given = dict(zip(keys, looked_up, strict=True))
    values = dict(zip(map(tensor_id, traced.outputs), computation.outputs, strict=False))
    is_after_head = any(hasattr(x, _ORIGIN) for x in traced.values)
    for inner, y in zip(tensors_in(traced.result), tensors_in(result), strict=True):
        for inner_tensor, tensor in ((inner, y), (logits_of(inner), logits_of(y))):
            if tf.is_symbolic_tensor(tensor) and inner_tensor is not None:
                value = values.get(tensor_id(inner_tensor))
                widens = value in computation.wide_outputs
                if value is not None and (
                    widens or (is_after_head and not _multiplies(computation))
                ):
                    setattr(tensor, _ORIGIN, _Origin(traced, inner_tensor, widens, given))


def _multiplies(computation: Computation) -> bool:
    return any(node.type == "Contraction" for node in computation.nodes)


class Head:
    """The ops between the last matrix product that widens a tensor and this output of a model.

    Attributes:
        inputs: The tensors that they read.
        made: By id, the tensors of the step that they make, and that their copies leave unused.
        originals: By the ids of their copies, those of them that are as wide as the output.
        widens: Whether there is such a product.
    """

    def __init__(self, output: tf.Tensor) -> None:
        self.output, self.widens = output, False
        self.inputs: list[tf.Tensor] = []
        self.made: dict[int, tf.Tensor] = {}  # in an order in which they can be made
        self.originals: dict[int, tf.Tensor] = {}
        self._origins: dict[int, _Origin] = {}  # for those that a block makes
        self._seen: set[int] = set()
        for x in (output, internals.get_keras_logits(output)):
            if x is not None:
                self._add(x)

    def other_readers(self) -> list[tf.Operation]:
        """Lists the ops outside the head that need the output, or a tensor that leads to it."""
        ops = {x.op for key, x in self.made.items() if key not in self._origins}
        made = (y for op in ops for y in op.outputs)
        wide = [self.output, *(y for y in made if y.shape.is_compatible_with(self.output.shape))]
        block_inputs = by_id(x for origin in self._origins.values() for x in origin.traced.values)
        return [
            op
            for x in wide
            for op in x.consumers()
            if op not in ops
            and not (op.type == "Shape" and x.shape.is_fully_defined())
            and tensor_id(x) not in block_inputs
        ]

    def _add(self, x: tf.Tensor, is_operand: bool = False) -> None:
        if tensor_id(x) in self._seen:
            return
        self._seen.add(tensor_id(x))
        if (origin := getattr(x, _ORIGIN, None)) is not None and not is_operand:
            for value in (*origin.traced.values, *origin.looked_up.values()):
                self._add(value, is_operand=origin.widens)
            self._origins[tensor_id(x)] = origin
            self.widens |= origin.widens
        elif self._belongs(x, is_operand):
            is_product = x.op.type in _PRODUCTS
            self.widens |= is_product and (_width(x.op.inputs[0]) or 0) < (_width(x) or 0)
            for source in x.op.inputs:
                self._add(source, is_operand or is_product or x.op.type == "Shape")
        else:
            self.inputs.append(x)
            return
        self.made[tensor_id(x)] = x

    def _belongs(self, x: tf.Tensor, is_operand: bool) -> bool:
        if not (tf.is_symbolic_tensor(x) and x.graph is self.output.graph and _is_ordinary(x)):
            return False
        op, count = x.op, x.shape.num_elements()
        if op.type == "Const" or (x.dtype == tf.int32 and count is not None and count <= SMALL):
            return True  # the arithmetic on shapes
        if is_operand:  # only what tiles can fold into the product
            return op.type in ("Cast", "Identity", "Reshape", "Transpose")
        return _width(x) == _width(self.output)

    def activations(self) -> list[tf.Tensor]:
        """Lists the inputs that are neither weights nor constants."""
        symbolic = filter(tf.is_symbolic_tensor, self.inputs)
        return [x for x in symbolic if x.op.type != "ReadVariableOp"]

    def copy(self) -> tf.Tensor:
        """Makes the ops again in the current graph, and returns the output with Keras' notes."""
        graph = tf.compat.v1.get_default_graph()
        copies: dict[int, tf.Tensor] = {}
        calls: dict[int, dict[int, tf.Tensor]] = {}  # Twins share a graph, but not their `Trace`.

        def copy_of(x: tf.Tensor) -> tf.Tensor:
            return copies[tensor_id(x)] if tensor_id(x) in copies else graph.capture(x)

        for key, x in self.made.items():
            if (origin := self._origins.get(key)) is not None:
                if id(traced := origin.traced) not in calls:
                    given = {at: copy_of(y) for at, y in origin.looked_up.items()}
                    calls[id(traced)] = copied_trace(
                        traced, list(map(copy_of, traced.values)), given
                    )
                copies[key] = calls[id(traced)][tensor_id(origin.inner)]
            elif key not in copies:
                copies |= _copied_op(x.op, list(map(copy_of, x.op.inputs)))
        wide = (x for x in self.made.values() if _width(x) == _width(self.output))
        self.originals = {tensor_id(copy_of(x)): x for x in wide if x.dtype.is_floating}
        output = copy_of(self.output)
        if (logits := internals.get_keras_logits(self.output)) is not None:
            internals.set_keras_logits(output, copy_of(logits))
        if tensors_in(mask := internals.get_keras_mask(self.output)):
            internals.set_keras_mask(output, mask)
        return output


def _is_ordinary(x: tf.Tensor) -> bool:
    """Tells whether a copy of a tensor's op would have the same result and the same gradient."""
    op = x.op
    if op.type == "Placeholder" or effect_of(op.type) is not Effect.PURE:
        return False
    if op.type == "IdentityN" or "_gradient_op_type" in op.node_def.attr:
        return False
    if op.type.startswith(LOOKUPS) and x.dtype.is_floating and may_be_weight(op.inputs[0]):
        return False
    has_gradient = x.dtype.is_floating and op.type not in WITHOUT_GRADIENT
    return not has_gradient or internals.is_watched([x]) == internals.is_watched(list(op.inputs))


def _copied_op(op: tf.Operation, inputs: list[tf.Tensor]) -> dict[int, tf.Tensor]:
    """Makes an op again in the current graph. Returns its results, by the ids of the old ones."""
    if is_redirection(op):
        results = [redirected(*inputs)]
    else:
        attrs = {name: a for name, a in op.node_def.attr.items() if name[0] != "_"}
        graph, dtypes = tf.compat.v1.get_default_graph(), [y.dtype for y in op.outputs]
        results = graph.create_op(op.type, inputs, dtypes, name=op.name, attrs=attrs).outputs
    for old, new in zip(op.outputs, results, strict=False):
        new.set_shape(old.shape)
    return dict(zip(map(tensor_id, op.outputs), results, strict=False))


def copied_trace(
    traced: Trace, values: list[tf.Tensor], given: dict[int, tf.Tensor]
) -> dict[int, tf.Tensor]:
    """Makes a trace's ops again on these inputs, apart from those whose results are `given`.

    Both that argument and the result map the ids of the trace's tensors to their copies.
    """
    copies = given | dict(zip(map(tensor_id, traced.inputs), values, strict=True))
    for op in traced.graph.get_operations():
        if op.outputs and tensor_id(op.outputs[0]) not in copies:
            copies |= _copied_op(op, [copies[tensor_id(x)] for x in op.inputs])
    return copies
