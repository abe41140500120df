"""Reading off a traced graph which tensors are alive when, and how much work it is.

Nothing is run, so this also serves for a step that would not fit in memory.
"""

import collections
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.unknown_sizes import bound_of
from bigbird_ckpt.recompute.replay.effects import called_functions
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.unfolding import unfolded_bytes

Live = dict[str, int]  # the bytes of each tensor that is alive, by its name

_VIEWS = {"Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "StopGradient"}
_VIEWS |= {"EnsureShape", "PreventGradient", "Bitcast", "While", "StatelessWhile"}
_BY_PLACE = {"IdentityN", "While", "StatelessWhile"}  # result i shares the buffer of input i
_LOOPS = ("While", "StatelessWhile")
_APPENDS = {"TensorListPushBack": 1, "TensorListSetItem": 2}  # the input that goes into the list
_HELD_BEFORE = {"Const", "Placeholder", "ReadVariableOp"}
_READ_SHAPES = {"Shape", "ShapeN", "Size", "Rank"}
_IN_PLACE = {"AddN", "AddV2", "BiasAdd", "Mul", "Neg", "RealDiv", "Relu", "ReluGrad", "SelectV2"}
_IN_PLACE |= {"Sub", "Exp", "Sigmoid", "Softmax", "Tanh", "TensorScatterAdd", "TensorScatterUpdate"}
_MAPPED_ALONE = 2**17  # bytes
FLOPS_PER_BYTE = 32  # that a processor could do while it writes a byte


def size_of(tensor: tf.Tensor) -> int:
    """Returns a tensor's bytes. Where its shape is unknown, that is a bound."""
    if tensor.op.type == "TensorListFromTensor":
        return size_of(tensor.op.inputs[0])
    if tensor.dtype == tf.variant and tensor.op.type in _LOOPS:
        return _filled_lists(tensor.op).get(tensor.value_index, 0)
    if tensor.dtype in (tf.resource, tf.variant, tf.string):
        return 0
    return int(bound_of(tensor).entries * tensor.dtype.size)


def iterations(loop: tf.Operation) -> int:
    """Returns how often a loop runs, if its graph says so. Otherwise it is taken to run once."""
    if (condition := internals.function_graph(loop.graph, loop.get_attr("cond").name)) is None:
        return 1
    given = dict(zip(map(internals.tensor_id, condition.inputs), loop.inputs, strict=False))
    limits = []
    for op in (op for op in condition.get_operations() if op.type == "Less"):
        limit = buffer_of(op.inputs[1])
        value = tf.get_static_value(given.get(internals.tensor_id(limit), limit))
        if limit.dtype.is_integer and value is not None and value.size == 1 and value > 0:
            limits.append(value.item())
    return min(limits, default=1)


def _filled_lists(loop: tf.Operation) -> dict[int, int]:
    """Returns the bytes of each list that a loop fills, by its place among the loop's results.

    Such lists hold a recurrent layer's outputs, and all that each step saves for its gradient.
    """
    name = loop.get_attr("body").name
    if (body := internals.function_graph(loop.graph, name)) is None:
        return {}
    if getattr(loop, "_bigbird_ckpt_lists", (None,))[0] != name:  # A gradient rewrites the body.
        count = iterations(loop)
        carried = dict(zip(map(internals.tensor_id, body.inputs), body.outputs, strict=False))
        sizes, counted = {}, set()
        for place, y in enumerate(map(buffer_of, body.outputs)):
            if y.op.type in _APPENDS:
                entry = buffer_of(y.op.inputs[_APPENDS[y.op.type]])
                entry = buffer_of(carried.get(internals.tensor_id(entry), entry))
                is_new = entry.name not in counted and entry.op.type != "TensorListGetItem"
                sizes[place] = count * allocated_bytes(entry) if is_new else 0
                counted.add(entry.name)
        loop._bigbird_ckpt_lists = name, sizes
    return loop._bigbird_ckpt_lists[1]


def small_list_bytes(graph: tf.Graph) -> int:
    """Returns the bytes in those of a graph's lists whose entries the C library keeps in a heap."""
    loops = (op for op in graph.get_operations() if op.type in _LOOPS)
    lists = ((size, iterations(op)) for op in loops for size in _filled_lists(op).values())
    return sum(size for size, entries in lists if size < entries * _MAPPED_ALONE)


def _is_view(tensor: tf.Tensor) -> bool:
    op = tensor.op
    return op.type in _VIEWS and not (op.type in _LOOPS and tensor.value_index in _filled_lists(op))


def buffer_of(tensor: tf.Tensor, opaque: Collection[str] = ()) -> tf.Tensor:
    """Returns the first tensor with the same buffer, looking behind no op named in `opaque`."""
    while _is_view(tensor) and tensor.op.name not in opaque:
        tensor = tensor.op.inputs[tensor.value_index if tensor.op.type in _BY_PLACE else 0]
    return tensor


def buffers_read_by(op: tf.Operation) -> list[tf.Tensor]:
    """Lists the buffers whose entries an op reads."""
    return [] if op.type in _READ_SHAPES else list(map(buffer_of, op.inputs))


def allocated_bytes(tensor: tf.Tensor) -> int:
    """Returns what a step allocates for a tensor: nothing for a weight, an input or a constant."""
    return 0 if tensor.op.type in _HELD_BEFORE else size_of(tensor)


def needed_ops(graph: tf.Graph) -> list[tf.Operation]:
    """Lists the ops that a traced function runs, in the order in which they were made.

    An op that was given to an earlier one as its input comes just before that one.
    """

    def earlier(op: tf.Operation) -> list[tf.Operation]:
        is_known = op.type in _READ_SHAPES and op.inputs[0].shape.is_fully_defined()
        return [*(x.op for x in op.inputs if not is_known), *op.control_inputs]

    pending = [*(y.op for y in graph.outputs), *graph.control_outputs]
    needs: dict[tf.Operation, list[tf.Operation]] = {}
    while pending:
        if (op := pending.pop()) not in needs:
            pending += needs.setdefault(op, earlier(op))
    ops: dict[tf.Operation, None] = {}
    pending = [op for op in reversed(graph.get_operations()) if op in needs]
    while pending:
        if missing := [op for op in needs[pending[-1]] if op not in ops]:
            pending += missing
        else:
            ops[pending.pop()] = None
    return list(ops)


def bodies_of(op: tf.Operation) -> list[tf.Graph]:
    """Lists the graphs that a call, a loop or a branch runs."""
    if not any(word in op.type for word in ("Call", "While", "If", "Case")):
        return []
    names = called_functions(op.type, op.node_def.attr)
    return [body for name in names if (body := internals.function_graph(op.graph, name))]


def has_lists(graph: tf.Graph) -> bool:
    """Tells whether a graph runs a loop that fills a list, as a recurrent layer does."""
    ops = graph.get_operations()
    return any(op.type in _APPENDS or any(map(has_lists, bodies_of(op))) for op in ops)


def _working_bytes(op: tf.Operation) -> int:
    """Returns what a call, a loop, a branch or a kernel holds besides its inputs and results."""
    if op.type.startswith(("Conv2DBackprop", "Conv3DBackprop")):
        result, kernel = op.inputs[2], op.outputs[0] if "Filter" in op.type else op.inputs[1]
        if result.shape.is_fully_defined() and kernel.shape.is_fully_defined():
            return unfolded_bytes(result.shape.as_list(), kernel.shape.as_list(), result.dtype)
    return max(map(peak_bytes, bodies_of(op)), default=0)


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
        for y in made:
            if (is_opaque or not _is_view(y)) and (size := allocated_bytes(y)):
                if op.type in _IN_PLACE and any(live.get(x) == size for x in dying[place]):
                    reused = size
                live[y.name] = size
        yield op, sum(live.values()) - reused + (0 if is_opaque else _working_bytes(op)), live
        for name in (*dying[place], *(y.name for y in made if y.name not in last_use)):
            live.pop(name, None)


def peak_bytes(graph: tf.Graph) -> int:
    """Returns the most that a traced function holds, less the results that it ends with."""
    totals = [total for _, total, _ in timeline(needed_ops(graph), graph.outputs)]
    results = {(x := buffer_of(y)).name: allocated_bytes(x) for y in graph.outputs}
    return max(max(totals, default=0) - sum(results.values()), 0)


def written_bytes(op: tf.Operation) -> int:
    """Returns the bytes of all the tensors that an op makes, inside its loop or function too."""
    inside = sum(written_bytes(inner) for body in bodies_of(op) for inner in body.get_operations())
    if op.type in _LOOPS:
        return inside * iterations(op)
    return inside or sum(allocated_bytes(y) for y in op.outputs if not _is_view(y))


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
    """Estimates the ops' work in floating-point operations."""
    total = 0.0
    for op in (op for op in ops if op.type not in _VIEWS or op.type in _BY_PLACE):
        written = 0 if op.type in _VIEWS else sum(map(allocated_bytes, op.outputs))
        total += _flops(op) + FLOPS_PER_BYTE * written
        inside = sum(work(needed_ops(body)) for body in bodies_of(op))
        total += inside * iterations(op) if op.type in _LOOPS else inside
    return total
