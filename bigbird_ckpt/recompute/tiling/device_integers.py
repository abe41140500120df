"""Keeping a tile's integers on a GPU, where TensorFlow's own kernels run the tile.

Those kernels keep nearly every int32 tensor in host memory, because they take it for a shape. So an
int32 tile is *carried* as int64. It holds the values that int32 would, wrap-around included.
"""

import contextlib
from collections.abc import Sequence

import tensorflow as tf
from tensorflow import bitwise

from bigbird_ckpt.recompute.graphs.axes import can_fail
from bigbird_ckpt.recompute.graphs.computation import Node
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.tiling.faults import refusal

# The results of these ops in int64 have the right low 32 bits.
_MAY_WRAP = """
    Abs Add AddN AddV2 Cumprod Cumsum Div FloorDiv Mul Neg Pow Prod Square SquaredDifference Sub Sum
    TruncateDiv
"""
# These give the same values in int64.
_EXACT = """
    BitwiseAnd BitwiseOr BitwiseXor ClipByValue ConcatV2 Equal FloorMod Greater GreaterEqual Invert
    Less LessEqual Max Maximum Minimum Mod NotEqual Pack Relu Roll Select SelectV2 Sign StopGradient
    StridedSlice Tile Transpose TruncateMod
"""
# These only pick entries, and a GPU has no int64 kernel for them. float64 holds any 32 bits.
_PICKING = "ArgMax ArgMin Min MirrorPad Pad PadV2 ReverseV2 Split SplitV Unpack"
_CARRIERS = {
    **dict.fromkeys([*_MAY_WRAP.split(), *_EXACT.split(), "GatherV2"], tf.int64),
    **dict.fromkeys(_PICKING.split(), tf.float64),
}


def _apart(x: tf.Tensor) -> tf.Tensor:
    """Keeps TensorFlow from swapping a cast with a reshape, which would then be one of int32."""
    return bitwise.bitwise_or(x, 0)


def carried(x: tf.Tensor) -> tf.Tensor:
    """Returns an int32 tensor as int64, and any other as it is."""
    return _apart(tf.cast(x, tf.int64)) if x.dtype == tf.int32 else x


def restored(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Returns a tensor that may be carried in its own dtype."""
    return x if x.dtype == dtype else tf.cast(_apart(x), dtype)


def wrapped(x: tf.Tensor) -> tf.Tensor:
    """Returns the int32 value of the low 32 bits of each entry, as int64."""
    return bitwise.right_shift(bitwise.left_shift(x, 32), 32)


def _is_narrow(dtype: tf.DType) -> bool:
    return bool(dtype.is_integer and dtype.size <= 4)


def broadcast(x: tf.Tensor, shape: Sequence[int | tf.Tensor]) -> tf.Tensor:
    """Broadcasts in int64 if `x` holds integers, since a GPU broadcasts no others."""
    if not x.dtype.is_integer:
        return tf.broadcast_to(x, shape)
    wide = tf.broadcast_to(tf.cast(x, tf.int64), shape)
    return wide if x.dtype == tf.int32 else tf.cast(wide, x.dtype)


def gathered_rows(x: tf.Tensor, shape: Sequence[int | tf.Tensor], numbers: tf.Tensor) -> tf.Tensor:
    """Views a whole tensor as a matrix of this shape, and picks rows as `tf.gather_nd` does.

    A GPU gathers booleans only with `tf.gather`, and no integers but int32 and int64. It reshapes
    int32 and hands it to a loop only on the host. So integers enter as uint32, which is made
    outside the loop so that they come from the host only once.
    """
    dtype, numbers = x.dtype, tf.squeeze(numbers, -1)
    if not dtype.is_integer:
        return tf.gather(tf.reshape(x, shape), numbers)
    outside, inside = (tf.uint32, tf.int32) if _is_narrow(dtype) else (tf.int64, tf.int64)
    with x.graph.as_default() if tf.is_symbolic_tensor(x) else contextlib.nullcontext():
        bits = tf.cast(x, outside)
    return carried(tf.cast(tf.gather(tf.bitcast(tf.reshape(bits, shape), inside), numbers), dtype))


def _cast(x: tf.Tensor, source: tf.DType, dtype: tf.DType) -> tf.Tensor:
    if dtype != tf.int32:
        return tf.cast(x, dtype)
    return wrapped(tf.cast(x, tf.int64)) if source.size >= 4 else tf.cast(x, tf.int64)


def _typed_by(node: Node, attribute: str, count: int, is_output: bool) -> list[bool]:
    """Tells for each of an op's inputs or outputs whether this attribute gives its dtype."""
    definition = internals.op_definition(node.type)
    declared = definition.output_arg if is_output else definition.input_arg
    listed = count - len(declared) + 1
    return [
        x.type_attr == attribute for x in declared for _ in range(listed if x.number_attr else 1)
    ]


def run_carried(node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor] | None:
    """Runs one of TensorFlow's ops on integers, some of which may be carried, in a wider dtype.

    Returns None if the op must run in its own dtypes.
    """
    own, results = [x.dtype for x in node.inputs], [y.dtype for y in node.outputs]
    if (
        node.type == "Cast"
        and tf.int32 in (*own, *results)
        and (own[0].is_integer or own[0].is_bool)
    ):
        return [_cast(inputs[0], own[0], results[0])]
    if (carrier := _CARRIERS.get(node.type)) is None:
        return None
    attribute = "Tindices" if node.type == "GatherV2" else "T"  # whose gradient reshapes them
    is_data = _typed_by(node, attribute, len(own), is_output=False)
    dtype = own[is_data.index(True)]
    if not (dtype == tf.int32 or (carrier == tf.float64 and _is_narrow(dtype))):
        return None
    x = [
        tf.cast(a, carrier) if is_it else restored(a, kind)
        for a, kind, is_it in zip(inputs, own, is_data, strict=True)
    ]
    # A GPU's kernels for int64 would let an invalid operand pass.
    checks = [refusal(node, x)] if can_fail(node) and node.type != "GatherV2" else []
    with tf.control_dependencies(checks):
        if node.type in ("Mod", "TruncateMod"):  # which a GPU has only for int32
            return [x[0] - tf.truncatediv(*x) * x[1]]
        is_wide = _typed_by(node, attribute, len(results), is_output=True)
        dtypes = [carrier if is_it else y for y, is_it in zip(results, is_wide, strict=True)]
        attrs = node.attrs | {attribute: tf.compat.v1.AttrValue(type=carrier.as_datatype_enum)}
        made = tf.compat.v1.get_default_graph().create_op(node.type, x, dtypes, attrs=attrs).outputs
    if node.type in _MAY_WRAP.split():
        return [wrapped(y) for y in made]
    back = tf.int64 if dtype == tf.int32 else dtype
    return [tf.cast(y, back) if is_it else y for y, is_it in zip(made, is_wide, strict=True)]
