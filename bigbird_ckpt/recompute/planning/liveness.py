"""Reading off a traced graph which tensors are alive when, and how much work it is.

Nothing is run, so this also serves for a step that would not fit in memory.
"""

import collections
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import tensorflow as tf

from bigbird_ckpt.recompute.replay.effects import called_functions
from bigbird_ckpt.recompute.runtime import internals

Live = dict[str, int]  # the bytes of each tensor that is alive, by its name

_VIEWS = {"Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "StopGradient"}
_VIEWS |= {"EnsureShape", "PreventGradient", "Bitcast", "While", "StatelessWhile"}
_BY_PLACE = {"IdentityN", "While", "StatelessWhile"}  # result i shares the buffer of input i
_HELD_BEFORE = {"Const", "Placeholder", "ReadVariableOp"}
_READ_SHAPES = {"Shape", "ShapeN", "Size", "Rank"}
_IN_PLACE = {"AddN", "AddV2", "BiasAdd", "Mul", "Neg", "RealDiv", "Relu", "ReluGrad", "SelectV2"}
_IN_PLACE |= {"Sub", "Exp", "Sigmoid", "Softmax", "Tanh", "TensorScatterAdd", "TensorScatterUpdate"}
_FLOPS_PER_BYTE = 32  # that a processor could do while it writes a byte


def size_of(tensor: tf.Tensor) -> int:
    """Returns a tensor's bytes. One of unknown shape is taken to be like its op's largest input."""
    if tensor.dtype in (tf.resource, tf.variant, tf.string):
        return 0
    count = tensor.shape.num_elements()
    if count is None:
        count = max((x.shape.num_elements() or 0 for x in tensor.op.inputs), default=0)
    return int(count * tensor.dtype.size)


def buffer_of(tensor: tf.Tensor, opaque: Collection[str] = ()) -> tf.Tensor:
    """Returns the first tensor with the same buffer, looking behind no op named in `opaque`."""
    while tensor.op.type in _VIEWS and tensor.op.name not in opaque:
        tensor = tensor.op.inputs[tensor.value_index if tensor.op.type in _BY_PLACE else 0]
    return tensor


def allocated_bytes(tensor: tf.Tensor) -> int:
    """Returns what a step allocates for a tensor: nothing for a weight, an input or a constant."""
    return 0 if tensor.op.type in _HELD_BEFORE else size_of(tensor)


def needed_ops(graph: tf.Graph) -> list[tf.Operation]:
    """Lists the ops that a traced function runs, in the order in which they were made."""
    needed = {y.op.name for y in graph.outputs} | {op.name for op in graph.control_outputs}
    ops = []
    for op in reversed(graph.get_operations()):
        if op.name in needed:
            ops.append(op)
            if not (op.type in _READ_SHAPES and op.inputs[0].shape.is_fully_defined()):
                needed.update(x.op.name for x in op.inputs)
            needed.update(earlier.name for earlier in op.control_inputs)
    return ops[::-1]


def _bodies(op: tf.Operation) -> list[tf.Graph]:
    if not any(word in op.type for word in ("Call", "While", "If", "Case")):
        return []
    names = called_functions(op.type, op.node_def.attr)
    return [body for name in names if (body := internals.function_graph(op.graph, name))]


def _working_bytes(op: tf.Operation) -> int:
    """Returns what a call, a loop or a branch holds besides its inputs and results."""
    most = 0
    for body in _bodies(op):
        totals = [total for _, total, _ in timeline(needed_ops(body), body.outputs)]
        results = {(x := buffer_of(y)).name: allocated_bytes(x) for y in body.outputs}
        most = max(most, max(totals, default=0) - sum(results.values()))
    return most


def timeline(
    ops: Sequence[tf.Operation],
    results: Iterable[tf.Tensor],
    opaque: Collection[str] = (),
) -> Iterator[tuple[tf.Operation, int, Live]]:
    """Yields each op, the bytes held while it runs, and the tensors that are alive meanwhile.

    Args:
        ops: In the order in which they run.
        results: The tensors that stay alive to the end.
        opaque: The names of ops of which only the results that other ops read count.

    The dictionary is the same object each time. A caller may take tensors out of it.
    """
    last_use: dict[str, int] = {}
    visible: set[str] = set()
    for place, op in enumerate(ops):
        for name in (buffer_of(x, opaque).name for x in op.inputs if op.type not in _READ_SHAPES):
            last_use[name] = place
            visible.update([name] if op.name not in opaque else [])
    last_use |= {buffer_of(y, opaque).name: len(ops) for y in results}
    dying = collections.defaultdict(list)
    for name, place in last_use.items():
        dying[place].append(name)
    live: Live = {}
    for place, op in enumerate(ops):
        is_opaque, reused = op.name in opaque, 0
        made = [y for y in op.outputs if y.name in visible] if is_opaque else op.outputs
        for y in made if is_opaque or op.type not in _VIEWS else ():
            if size := allocated_bytes(y):
                if op.type in _IN_PLACE and any(live.get(x) == size for x in dying[place]):
                    reused = size
                live[y.name] = size
        yield op, sum(live.values()) - reused + (0 if is_opaque else _working_bytes(op)), live
        for name in (*dying[place], *(y.name for y in made if y.name not in last_use)):
            live.pop(name, None)


def _flops(op: tf.Operation) -> float:
    """A product of m x k by k x n entries takes 2 m k n, which its three sizes give."""
    if not any(word in op.type for word in ("MatMul", "Einsum", "Conv")):
        return 0
    tensors = [x for x in (*op.inputs, *op.outputs) if x.dtype.is_floating]
    counts = [x.shape.num_elements() or 0 for x in tensors]
    if len(counts) != 3 or not all(counts):
        return 0
    if "Conv" in op.type:
        kernel = tensors.pop(2 if "Filter" in op.type else 0 if "Input" in op.type else 1)
        return 2 * kernel.shape.num_elements() * min(x.shape[:-1].num_elements() for x in tensors)
    batch = tensors[2].shape[:-2].num_elements() if len({x.shape.rank for x in tensors}) == 1 else 1
    return 2 * math.sqrt(math.prod(counts) / batch)


def work(ops: Iterable[tf.Operation]) -> float:
    """Estimates the ops' work in floating-point operations. A loop's body counts once."""
    total = 0.0
    for op in (op for op in ops if op.type not in _VIEWS or op.type in _BY_PLACE):
        written = 0 if op.type in _VIEWS else sum(map(allocated_bytes, op.outputs))
        total += _flops(op) + _FLOPS_PER_BYTE * written
        total += sum(work(needed_ops(body)) for body in _bodies(op))
    return total
