"""Finding the ops that turn a model's narrow hidden states into its wide outputs, such as logits.

They are copied into a new trace together with the loss. The originals are then left unused, so
TensorFlow never runs them.
"""

import dataclasses
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Computation
from bigbird_ckpt.recompute.graphs.entries import SMALL
from bigbird_ckpt.recompute.graphs.simplifying import MATRIX_PRODUCTS
from bigbird_ckpt.recompute.graphs.surrogates import is_redirection, redirected
from bigbird_ckpt.recompute.graphs.tracing import Trace
from bigbird_ckpt.recompute.replay.effects import Effect, effect_of
from bigbird_ckpt.recompute.replay.logits import logits_of
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.internals import tensor_id
from bigbird_ckpt.recompute.runtime.structures import tensors_in

_PRODUCTS = (*MATRIX_PRODUCTS, "Einsum")
_ORIGIN = "_bigbird_ckpt_origin"


@dataclasses.dataclass
class _Origin:
    """The trace of the block that gave a tensor, that tensor inside it, and whether it is wide."""

    traced: Trace
    inner: tf.Tensor
    widens: bool


def _width(x: tf.Tensor) -> int | None:
    return x.shape[-1] if x.shape.rank else None


def note_origins(traced: Trace, computation: Computation, result: Any) -> None:
    """Lets `Head` look into a block that widens its input, or that passes a wide one on."""
    values = dict(zip(map(tensor_id, traced.outputs), computation.outputs, strict=True))
    is_after_head = any(hasattr(x, _ORIGIN) for x in traced.values)
    for inner, y in zip(tensors_in(traced.result), tensors_in(result), strict=True):
        for inner_tensor, tensor in ((inner, y), (logits_of(inner), logits_of(y))):
            if tf.is_symbolic_tensor(tensor) and inner_tensor is not None:
                value = values.get(tensor_id(inner_tensor))
                widens = value in computation.wide_outputs
                if value is not None and (
                    widens or (is_after_head and not _multiplies(computation))
                ):
                    setattr(tensor, _ORIGIN, _Origin(traced, inner_tensor, widens))


def _multiplies(computation: Computation) -> bool:
    return any(node.type == "Contraction" for node in computation.nodes)


class Head:
    """The ops between the last matrix product that widens a tensor and this output of a model.

    Attributes:
        inputs: The tensors that they read.
        widens: Whether there is such a product.
    """

    def __init__(self, output: tf.Tensor) -> None:
        self.output, self.widens = output, False
        self.inputs: list[tf.Tensor] = []
        self._ops: dict[tf.Operation, None] = {}
        self._same: dict[int, tf.Tensor] = {}  # by id, the tensor that another one stands for
        self._seen: set[int] = set()
        self._block_inputs: list[tf.Tensor] = []
        for x in (output, internals.get_keras_logits(output)):
            if x is not None:
                self._add(x)

    def other_readers(self) -> list[tf.Operation]:
        """Lists the ops outside the head that need the output, or a tensor that leads to it."""
        made = [y for op in self._ops for y in op.outputs if y.graph is self.output.graph]
        wide = [self.output, *(y for y in made if y.shape.is_compatible_with(self.output.shape))]
        return [
            op
            for x in wide
            for op in x.consumers()
            if op not in self._ops
            and not (op.type == "Shape" and x.shape.is_fully_defined())
            and not any(tensor_id(x) == tensor_id(y) for y in self._block_inputs)
        ]

    def _add(self, x: tf.Tensor, is_operand: bool = False) -> None:
        if tensor_id(x) in self._seen:
            return
        self._seen.add(tensor_id(x))
        if (origin := getattr(x, _ORIGIN, None)) is not None and not is_operand:
            self._add_block(x, origin)
        elif self._belongs(x, is_operand):
            is_product = x.op.type in _PRODUCTS
            self.widens |= is_product and (_width(x.op.inputs[0]) or 0) < (_width(x) or 0)
            for source in x.op.inputs:
                self._add(source, is_operand or is_product or x.op.type == "Shape")
            self._ops[x.op] = None
        else:
            self.inputs.append(x)

    def _belongs(self, x: tf.Tensor, is_operand: bool) -> bool:
        op, count = x.op, x.shape.num_elements()
        if op.type in ("Placeholder", "IdentityN") or effect_of(op.type) is not Effect.PURE:
            return False
        if op.type == "Const" or (x.dtype == tf.int32 and count is not None and count <= SMALL):
            return True  # the arithmetic on shapes
        if is_operand:  # only what tiles can fold into the product
            return op.type in ("Cast", "Identity", "Reshape", "Transpose")
        return _width(x) == _width(self.output)

    def _add_block(self, x: tf.Tensor, origin: _Origin) -> None:
        traced = origin.traced
        for placeholder, value in zip(traced.inputs, traced.values, strict=True):
            self._same[tensor_id(placeholder)] = value
            self._add(value, is_operand=origin.widens)
        self._block_inputs += traced.values
        ops = [op for op in traced.graph.get_operations() if op.type != "Placeholder"]
        self._ops |= dict.fromkeys(op for op in ops if op.outputs)
        self._same[tensor_id(x)] = origin.inner
        self.widens |= origin.widens

    def activations(self) -> list[tf.Tensor]:
        """Lists the inputs that are not weights."""
        return [x for x in self.inputs if x.op.type != "ReadVariableOp"]

    def copy(self) -> tf.Tensor:
        """Makes the ops again in the current graph, and returns the output with Keras' notes."""
        graph = tf.compat.v1.get_default_graph()
        copies: dict[int, tf.Tensor] = {}

        def copy_of(x: tf.Tensor) -> Any:
            if tensor_id(x) in self._same:
                return copy_of(self._same[tensor_id(x)])
            return copies[tensor_id(x)] if tensor_id(x) in copies else graph.capture(x)

        for op in self._ops:
            inputs = list(map(copy_of, op.inputs))
            if is_redirection(op):
                results = [redirected(*inputs)]
            else:
                attrs = {name: a for name, a in op.node_def.attr.items() if name[0] != "_"}
                dtypes, name = [y.dtype for y in op.outputs], op.name
                results = graph.create_op(op.type, inputs, dtypes, name=name, attrs=attrs).outputs
            for old, new in zip(op.outputs, results, strict=False):
                new.set_shape(old.shape)
                copies[tensor_id(old)] = new
        output = copy_of(self.output)
        if (logits := internals.get_keras_logits(self.output)) is not None:
            internals.set_keras_logits(output, copy_of(logits))
        if tensors_in(mask := internals.get_keras_mask(self.output)):
            internals.set_keras_mask(output, mask)
        return output
