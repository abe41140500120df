"""Finding the tensors whose values set the size of another, as in `tf.range(length)`.

XLA must know those values as it compiles, so nothing may make them wait for a gradient.
"""

from collections.abc import Iterable

import tensorflow as tf

from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.structures import by_id

_LONGEST_SHAPE = 16  # entries
_AXES = ("axis", "dimension", "perm", "reduction_indices")  # names of an op's last input
_READ_ONLY_SHAPES = ("OnesLike", "Rank", "Shape", "ShapeN", "Size", "ZerosLike")


def may_be_shape(x: tf.Tensor) -> bool:
    """Tells whether a tensor is small enough to be a shape, or a list of axes."""
    count = x.shape.num_elements()
    return bool(x.shape.rank is None or (count is not None and count <= _LONGEST_SHAPE))


def _size_inputs(op: tf.Operation) -> list[tf.Tensor]:
    calls_function = op.type.endswith(("Call", "Case", "If", "While"))
    calls_function |= internals.op_definition(op.type) is None
    if not calls_function and all(y.shape.is_fully_defined() for y in op.outputs):
        arguments = internals.op_definition(op.type).input_arg
        return [op.inputs[-1]] if op.inputs and arguments[-1].name in _AXES else []
    if op.type == "DynamicPartition":
        return [op.inputs[1]]
    takes_floats = calls_function or op.type == "Range"
    numbers = (x for x in op.inputs if x.dtype.is_integer or (takes_floats and x.dtype.is_floating))
    return list(filter(may_be_shape, numbers))


def size_setters(ops: Iterable[tf.Operation]) -> dict[int, tf.Tensor]:
    """Returns, by id, the tensors from whose values these ops may compute a size.

    The ops must be in the order in which they were made.
    """
    setters: dict[int, tf.Tensor] = {}
    for op in reversed(list(ops)):
        if op.type not in _READ_ONLY_SHAPES:
            is_setter = not setters.keys().isdisjoint(by_id(op.outputs))
            setters |= by_id(op.inputs if is_setter else _size_inputs(op))
    return setters
