"""Making traced ops again in another graph."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Computation
from bigbird_ckpt.recompute.graphs.fingerprints import attributes_of
from bigbird_ckpt.recompute.graphs.lookups import LOOKUPS, may_be_weight
from bigbird_ckpt.recompute.graphs.reading import read_graph
from bigbird_ckpt.recompute.graphs.surrogates import is_redirection, redirected
from bigbird_ckpt.recompute.graphs.tracing import Trace
from bigbird_ckpt.recompute.replay.effects import Effect, effect_of
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.internals import tensor_id

Copies = dict[int, tf.Tensor]  # by the ids of the originals


def is_copyable(op: tf.Operation) -> bool:
    """Tells whether a copy of an op would have the same result and the same gradient."""
    if op.type in ("Placeholder", "PyFuncStateless") or effect_of(op.type) is not Effect.PURE:
        return False
    if op.type == "IdentityN" or "_gradient_op_type" in op.node_def.attr:
        return is_redirection(op)
    is_lookup = op.type.startswith(LOOKUPS) and op.outputs[0].dtype.is_floating
    return not (is_lookup and may_be_weight(op.inputs[0]))


def remade(
    op: tf.Operation, inputs: Sequence[tf.Tensor], dtype: tf.DType | None = None
) -> list[tf.Tensor]:
    """Makes an op again in the current graph, on inputs that may have other shapes.

    An op that only moves entries may be given another `dtype` for those.
    """
    if is_redirection(op):
        return [redirected(*inputs)]
    graph, attrs = tf.compat.v1.get_default_graph(), attributes_of(op)
    for name in attrs.keys() & {"T", "Tparams"} if dtype else ():
        attrs[name] = tf.compat.v1.AttrValue(type=tf.as_dtype(dtype).as_datatype_enum)
    dtypes = [dtype or y.dtype for y in op.outputs]
    return graph.create_op(op.type, inputs, dtypes, name=op.name, attrs=attrs).outputs


def copied_op(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> Copies:
    """Like `remade` for inputs of the same shapes. The results keep all that is known of theirs."""
    results = remade(op, inputs)
    for old, new in zip(op.outputs, results, strict=False):
        new.set_shape(old.shape)
    return dict(zip(map(tensor_id, op.outputs), results, strict=False))


@contextlib.contextmanager
def new_graph_for(traced: Trace, copies: Copies) -> Iterator[Iterable[tf.Operation]]:
    """Starts a new graph with a trace's inputs, and gives the ops that remain to be copied."""
    with internals.FuncGraph(traced.graph.name).as_default(), internals.stop_recording():
        for x in traced.inputs:
            copies[tensor_id(x)] = tf.compat.v1.placeholder(x.dtype, x.shape, x.op.name)
        yield (op for op in traced.graph.get_operations() if op.type != "Placeholder")


def read_copy(traced: Trace, copies: Copies, may_broadcast: bool) -> Computation:
    """Reads the graph that is being made in the block of `new_graph_for`."""
    given, results = ([copies[tensor_id(x)] for x in xs] for xs in (traced.inputs, traced.outputs))
    graph = tf.compat.v1.get_default_graph()
    return read_graph(graph, given, results, traced.activations, may_broadcast)


def copied_trace(traced: Trace, values: list[tf.Tensor], given: Copies) -> Copies:
    """Makes a trace's ops again on these inputs, apart from those whose results are `given`."""
    copies = given | dict(zip(map(tensor_id, traced.inputs), values, strict=True))
    for op in traced.graph.get_operations():
        if op.outputs and tensor_id(op.outputs[0]) not in copies:
            copies |= copied_op(op, [copies[tensor_id(x)] for x in op.inputs])
    return copies
