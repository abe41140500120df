"""Finding what a GPU would leave to the host, from the kernels that TensorFlow lists for it.

What XLA compiles is left out. Sizes that are open while tracing are measured in a run on the CPU.
"""

import collections
import functools

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import kernels

from bigbird_ckpt.recompute.runtime import internals

SHAPE = 64  # entries; no shape or list of axes is longer
CALLS = ("Case", "If", "PartitionedCall", "While")
kernels_of = functools.cache(kernels.get_registered_kernels_for_op)
definition_of = functools.cache(internals.op_definition)


@functools.cache
def constrained_attributes(op):
    return sorted({c.name for kernel in kernels_of(op).kernel for c in kernel.constraint})


@functools.cache
def kernel_for(op, values):
    given = dict(zip(constrained_attributes(op), values, strict=True))

    def takes(constraint):
        allowed = constraint.allowed_values.list
        return all(x in (allowed.s or allowed.type) for x in given[constraint.name])

    fitting = [k for k in kernels_of(op).kernel if all(map(takes, k.constraint))]
    return next((k for kind in ("GPU", "DEFAULT") for k in fitting if k.device_type == kind), None)


def gpu_kernel(node):
    given = (node.attr[name] for name in constrained_attributes(node.op))
    values = ([a.s] if a.HasField("s") else a.list.type or [a.type] for a in given)
    return kernel_for(node.op, tuple(map(tuple, values)))


def uncompiled_bodies(graph):
    """Yields each function that a GraphDef calls, or None for itself, with its nodes."""
    library = {f.signature.name: f for f in graph.library.function}
    bodies = [(None, graph.node)]
    for function, nodes in bodies:
        for node in nodes:
            named = [f.name for a in node.attr.values() for f in (a.func, *a.list.func)]
            for called in filter(None, (library.pop(name, None) for name in named)):
                if not ("_XlaMustCompile" in called.attr and called.attr["_XlaMustCompile"].b):
                    bodies.append((called, called.node_def))
            for attribute in definition_of(node.op).attr:
                if attribute.name not in node.attr and attribute.HasField("default_value"):
                    node.attr[attribute.name].CopyFrom(attribute.default_value)
        yield function, list(nodes)


def label(node):
    types = (tf.as_dtype(a.type).name for _, a in sorted(node.attr.items()) if a.type)
    return " ".join([node.op, *types])


def ops_without_a_gpu_kernel(function):
    """Goes through a concrete function and all that it calls."""
    return {
        label(node)
        for _, nodes in uncompiled_bodies(function.graph.as_graph_def())
        for node in nodes
        if not gpu_kernel(node) and node.attr["dtype"].type != tf.string  # an error's message
    }


def arguments(node, declared):
    """Yields the name, the number under that name, and the dtype of each input or output."""
    for x in declared:
        if x.type_list_attr:
            types = node.attr[x.type_list_attr].list.type
        else:
            count = node.attr[x.number_attr].i if x.number_attr else 1
            types = [x.type or node.attr[x.type_attr].type] * count
        yield from ((x.name, number, dtype) for number, dtype in enumerate(types))


def host_tensors(function, nodes):
    """Yields each node with a tensor that it needs in host memory, and that one's static size.

    TensorFlow hands every int32 tensor to a function or a loop in host memory. So one that a caller
    feeds is there anyway, and may be handed on or asked for its shape.
    """
    sizes, made, fed = {}, collections.defaultdict(list), set()
    for number, x in enumerate(function.signature.input_arg if function else ()):
        fed.add(x.name)
        shapes = function.arg_attr[number].attr["_output_shapes"].list.shape
        sizes[x.name] = tf.TensorShape(shapes[0]).num_elements() if shapes else None
    for node in nodes:
        shapes = node.attr["_output_shapes"].list.shape
        for place, (name, number, _) in enumerate(
            arguments(node, definition_of(node.op).output_arg)
        ):
            plain = f"{node.name}:{place}" if place else node.name
            tensor = f"{node.name}:{name}:{number}" if function else plain
            made[node.name].append(tensor)
            sizes[tensor] = tf.TensorShape(shapes[place]).num_elements() if shapes else None
        if node.op == "Placeholder" or (node.op == "Identity" and node.input[0] in fed):
            fed.update(made[node.name])
    for node in nodes:
        kernel, definition = gpu_kernel(node), definition_of(node.op)
        is_call = node.op.endswith(CALLS)
        inputs = list(zip(arguments(node, definition.input_arg), node.input, strict=False))
        outputs = zip(arguments(node, definition.output_arg), made[node.name], strict=True)
        for (name, _, dtype), tensor in [*inputs, *(() if is_call else outputs)]:
            is_on_host = (kernel and name in kernel.host_memory_arg) or (
                is_call and dtype == tf.int32
            )
            is_handed_on = tensor in fed and (is_call or node.op in ("Identity", "Shape"))
            if is_on_host and not is_handed_on and dtype not in (tf.resource, tf.variant):
                yield node, tensor, dtype, sizes[tensor]


def add_probe(graph, function, tensor, dtype, number):
    """Has the largest size of a tensor noted as entry `number` of the variable `sizes`."""
    names = {}

    def add(op, output, inputs, **attributes):
        node = (function.node_def if function else graph.node).add(
            name=f"probe_{number}_{op}", op=op, input=inputs
        )
        for name, value in attributes.items():
            node.attr[name].CopyFrom(tf.compat.v1.AttrValue(**value))
        names[op] = node.name
        return f"{node.name}:{output}:0" if function else node.name

    int32 = {"type": tf.int32.as_datatype_enum}
    variable = {"dtype": int32, "shape": {"shape": {"unknown_rank": True}}}
    inputs = [
        add("VarHandleOp", "resource", [], shared_name={"s": b"sizes"}, **variable),
        add("Const", "output", [], dtype=int32, value={"tensor": tf.make_tensor_proto(number)}),
        add("Size", "output", [tensor], T={"type": dtype}, out_type=int32),
    ]
    add("ResourceScatterMax", "", inputs, dtype=int32, Tindices=int32)
    name = names["ResourceScatterMax"]
    if function:
        function.signature.control_output.append(name)
        function.control_ret[name] = name
    return [] if function else [name]


def value_of(x):
    if x.dtype == tf.resource:
        x = tf.raw_ops.ReadVariableOp(resource=x, dtype=internals.variable_dtype(x))
    return x.numpy()


def measured_sizes(function, graph, probes, batches):
    """Returns for each batch the largest size of each of `probes`, in a copy of the function."""
    ends = [name for n, probe in enumerate(probes) for name in add_probe(graph, *probe, n)]
    for body in graph.library.function:
        body.signature.is_stateful = True
        for node in body.node_def:  # Loops start sooner if TensorFlow leaves them as they are.
            if "_lower_using_switch_merge" in node.attr:
                del node.attr["_lower_using_switch_merge"]
    captured = {
        x.name: (x.dtype == tf.resource, value_of(given)) for given, x in function.graph.captures
    }
    config = tf.compat.v1.ConfigProto()
    config.graph_options.place_pruned_graph = True
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        sizes = tf.Variable(tf.zeros([len(probes)], tf.int32), name="sizes")
        given = {
            name: tf.Variable(x).handle if is_variable else tf.constant(x)
            for name, (is_variable, x) in captured.items()
        }
        tf.import_graph_def(graph, given, name="copy")
        fetches = [f"copy/{name}" for name in (*ends, *(y.name for y in function.outputs))]
        start = tf.compat.v1.global_variables_initializer()
        found = []
        for batch in batches:
            session.run(start)
            fed = zip(function.inputs, tf.nest.flatten(batch), strict=False)
            session.run(fetches, {f"copy/{x.name}": np.asarray(value) for x, value in fed})
            found.append(session.run(sizes))
    return found


def pruned(function):
    """Returns what TensorFlow runs of a function. A tiled head's plain ops are not among that."""
    ends = [x.op for x in (*function.inputs, *function.outputs)] + function.graph.control_outputs
    graph = function.graph.as_graph_def(add_shapes=True)
    return tf.compat.v1.graph_util.extract_sub_graph(graph, [op.name for op in ends])


def ops_with_large_host_tensors(function, batches):
    """Finds the ops that need more than two entries for each token in host memory.

    Args:
        function: A concrete function.
        batches: Its arguments as arrays, for each run. The first array starts with (batch, length).
            The runs must take each branch, and a tile must be well above that limit.
    """
    limits = [max(2 * np.prod(tf.nest.flatten(x)[0].shape[:2]), SHAPE) for x in batches]
    graph, found = pruned(function), set()
    probes, users = {}, collections.defaultdict(set)
    for number, (body, nodes) in enumerate(uncompiled_bodies(graph)):
        for node, tensor, dtype, size in host_tensors(body, nodes):
            if size is None:
                probes[number, tensor] = body, tensor, dtype
                users[number, tensor].add(label(node))
            elif size > max(limits):
                found.add(label(node))
    if probes:
        runs = measured_sizes(function, graph, list(probes.values()), batches)
        for sizes, limit in zip(runs, limits, strict=True):
            found.update(*(users[key] for key, n in zip(probes, sizes, strict=True) if n > limit))
    return found


def host_work(function, batches):
    """Names the ops that have no GPU kernel, and those that need a large tensor on the host."""
    return ops_without_a_gpu_kernel(function) | ops_with_large_host_tensors(function, batches)
