"""Finding the look-ups in trained tables, whose gradients must stay sparse.

TensorFlow gives such a table one row of gradient for each index, repeats included. Optimizers
square and clip those rows before they add them up, so a summed gradient would train differently.
A look-up therefore never runs in tiles, and its gradient is TensorFlow's own.
"""

from collections.abc import Collection

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Computation, Node, Value
from bigbird_ckpt.recompute.runtime import internals

# The ops that hand a sparse gradient on to their inputs. The second kind does so only in a graph.
KEEP_SPARSE = ("AddN", "BiasAdd", "Cast", "ConcatV2", "Neg")
MAY_KEEP_SPARSE = ("Add", "AddV2", "FloorMod", "Sub")
_ALIASES = ("EnsureShape", "Identity", "IdentityN", "Snapshot")
LOOKUPS = ("Gather", "SparseSegment")  # the starts of their names


def may_be_weight(x: tf.Tensor) -> bool:
    """Tells whether a sparse gradient of this tensor could reach a variable."""
    if not tf.is_symbolic_tensor(x):  # An eager tensor does not show where it comes from.
        return bool(tf.executing_eagerly() and internals.is_watched([x]))
    pending, seen = [x], set()
    while pending:
        y = pending.pop()
        if y.op.type == "ReadVariableOp":
            return True
        if y.name not in seen and y.op.type in (*KEEP_SPARSE, *MAY_KEEP_SPARSE, *_ALIASES):
            seen.add(y.name)
            inputs = [y.op.inputs[y.value_index]] if y.op.type == "IdentityN" else y.op.inputs
            pending += [a for a in inputs if y.op.type == "ConcatV2" or a.shape == y.shape]
    return False


def has_lookup(graph: tf.Graph) -> bool:
    """Tells whether any op of a graph may pick rows of floats."""
    ops = (op for op in graph.get_operations() if op.type.startswith(LOOKUPS))
    return any(op.outputs[0].dtype.is_floating for op in ops)


def _picks_rows(node: Node) -> bool:
    if node.type == "GatherV2":
        return node.inputs[2].integers() in ([0], None)
    return node.type.startswith(LOOKUPS)


def mark_lookups(computation: Computation, tables: Collection[int], is_eager: bool) -> None:
    """Marks the look-ups in the inputs of these numbers, and the ops that lead to them.

    `is_eager` tells whether the plain computation would run eagerly.
    """
    passing = KEEP_SPARSE if is_eager else KEEP_SPARSE + MAY_KEEP_SPARSE
    weights = {computation.inputs[number] for number in tables}
    sources: dict[Value, list[Value]] = {x: [] for x in weights}
    for node in computation.nodes:
        y = node.outputs[0]
        passed = [
            x
            for x in node.inputs
            if x in sources
            and (node.type == "Cast" or not (x in weights and x.is_activation))
            and (node.type == "ConcatV2" or x.shape == y.shape)
        ]
        if passed and y.dtype.is_floating and node.type in passing:
            sources[y] = passed
            weights |= {y} if node.type == "Cast" and passed[0] in weights else set()
        elif _picks_rows(node) and node.inputs[0] in sources:
            node.runs_whole = node.keeps_sparse = True
            pending = [node.inputs[0]]
            while pending:
                x = pending.pop()
                if sources[x] and not x.node.keeps_sparse:
                    x.node.runs_whole = x.node.keeps_sparse = True
                    pending += sources[x]
    # The caller may look rows up in a table that is returned.
    for x in computation.ancestors(y for y in computation.outputs if not y.is_activation):
        x.node.keeps_sparse |= x.node.type in passing and x.dtype.is_floating
