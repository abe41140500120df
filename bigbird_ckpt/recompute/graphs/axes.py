"""How the axes of each op's result run along those of its inputs.

An op can be computed for a part of an axis from the same part of its inputs, unless it mixes
entries along that axis. An op that is not described here counts as mixing along all of them.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable

from bigbird_ckpt.recompute.graphs.computation import Node
from bigbird_ckpt.recompute.graphs.reaches import TRANSPOSED

ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor Cast
    Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu Equal Erf Erfc Erfinv
    Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Imag Inv Invert IsFinite IsInf IsNan
    LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mod Mul MulNoNan Neg NotEqual Pow Real RealDiv Reciprocal Relu Relu6 RightShift Rint
    Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference
    StopGradient Sub Tan Tanh TruncateDiv TruncateMod Xdivy Xlog1py Xlogy XlaOptimizationBarrier
""".split()  # noqa: SIM905
_BY_EXAMPLE = """
    AvgPool AvgPool3D Conv3D DepthToSpace ExtractImagePatches MaxPool MaxPool3D ResizeBicubic
    ResizeBilinear ResizeNearestNeighbor SpaceToDepth
"""
CROSS_ENTROPIES = ("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
REDUCTIONS = ("All", "Any", "ArgMax", "ArgMin", "Max", "Mean", "Min", "Prod", "Sum")
DIVISIONS = ("Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod")
INDEXING = ("GatherV2", "SparseSoftmaxCrossEntropyWithLogits")


@dataclasses.dataclass
class Axes:
    """The axes of an op's results.

    Attributes:
        links: For each of them, the axis of each input that has its size, by the input's number.
        mixed: Those along which the op mixes or moves entries.
    """

    links: list[dict[int, int]]
    mixed: Collection[int] = ()


def axes_of(node: Node, rank: int) -> Axes:
    """Describes an op whose results have this rank."""
    by_rule = _RULES[node.type](node, rank) if node.type in _RULES else None
    return by_rule or Axes([{} for _ in range(rank)], range(rank))


def is_described(node: Node) -> bool:
    """Tells whether an op is known here, and so known to give the same with and without XLA."""
    return node.type in _RULES or node.type in ("Const", "Entries", "Range", "Reshaped")


def can_fail(node: Node) -> bool:
    """Tells whether an op's second input may hold a value that makes it raise an error."""
    if node.type in (*DIVISIONS, "Pow") and node.inputs[0].dtype.is_integer:
        return min(node.inputs[1].integers() or [0]) <= 0
    return node.type in INDEXING


def _rank(node: Node, number: int = 0) -> int:
    return len(node.inputs[number].shape)


def _named_axes(node: Node, number: int, rank: int) -> list[int] | None:
    """Reads the input that names axes, if it is a constant."""
    axes = node.inputs[number].integers()
    return None if axes is None else [axis % max(rank, 1) for axis in axes]


def _aligned(rank: int, numbers: Iterable[int], resized: Collection[int] = ()) -> Axes:
    """Links each axis to the same one of these inputs, apart from those whose size changes."""
    numbers = list(numbers)
    links = [{} if axis in resized else dict.fromkeys(numbers, axis) for axis in range(rank)]
    return Axes(links, resized)


def _broadcast(node: Node, rank: int) -> Axes:
    offsets = [rank - len(x.shape) for x in node.inputs]
    return Axes([{i: a - skip for i, skip in enumerate(offsets) if a >= skip} for a in range(rank)])


def _bias_add(node: Node, rank: int) -> Axes:
    axes = _aligned(rank, [0])
    axes.links[1 if node.attrs["data_format"].s == b"NCHW" else -1][1] = 0
    return axes


def _select(node: Node, rank: int) -> Axes | None:
    return _broadcast(node, rank) if _rank(node) in (0, rank) else None


def _contraction(node: Node, rank: int) -> Axes:
    *inputs, result = node.labels
    return Axes(
        [{i: labels.index(a) for i, labels in enumerate(inputs) if a in labels} for a in result]
    )


def _reduction(node: Node, rank: int) -> Axes | None:
    if (axes := _named_axes(node, 1, _rank(node))) is None:
        return None
    if rank == _rank(node):
        return _aligned(rank, [0], axes)
    return Axes([{0: axis} for axis in range(_rank(node)) if axis not in axes])


def _softmax(node: Node, rank: int) -> Axes:
    return Axes(_aligned(rank, [0]).links, [rank - 1])


def _along_named_axes(node: Node, rank: int) -> Axes | None:
    axes = _named_axes(node, -1, rank)
    return None if axes is None else Axes(_aligned(rank, [0]).links, axes)


def _transpose(node: Node, rank: int) -> Axes | None:
    order = _named_axes(node, 1, rank)
    return None if order is None else Axes([{0: axis} for axis in order])


def _resizing(axis_input: int, data: Callable[[Node], Iterable[int]]) -> "_Rule":
    def rule(node: Node, rank: int) -> Axes | None:
        axes = _named_axes(node, axis_input, rank)
        return None if axes is None else _aligned(rank, data(node), axes)

    return rule


def _with_new_axis(axis: int, rank: int, numbers: Iterable[int]) -> Axes:
    links = _aligned(rank - 1, numbers).links
    links.insert(axis % rank, {})
    return Axes(links, [axis % rank])


def _unpack(node: Node, rank: int) -> Axes:
    gone = node.attrs["axis"].i % (rank + 1)
    return Axes([{0: axis} for axis in range(rank + 1) if axis != gone])


def _pad(node: Node, rank: int) -> Axes | None:
    if (amounts := node.inputs[1].integers()) is None:
        return None
    return _aligned(rank, [0], {place // 2 for place, amount in enumerate(amounts) if amount})


def _gather(node: Node, rank: int) -> Axes | None:
    axes, batch = _named_axes(node, 2, _rank(node)), node.attrs["batch_dims"].i
    if axes is None or batch < 0:
        return None
    before = [{0: a, 1: a} if a < batch else {0: a} for a in range(axes[0])]
    gathered = [{1: axis} for axis in range(batch, _rank(node, 1))]
    return Axes(before + gathered + [{0: axis} for axis in range(axes[0] + 1, _rank(node))])


def _strided_slice(node: Node, rank: int) -> Axes | None:
    if (strides := node.inputs[3].integers()) is None:
        return None

    def is_set(mask: str, place: int) -> bool:
        return bool(node.attrs[f"{mask}_mask"].i >> place & 1)

    places = range(len(strides))
    named = sum(not is_set("new_axis", p) and not is_set("ellipsis", p) for p in places)
    unread, links, mixed = iter(range(_rank(node))), [], []
    for place in places:
        if is_set("ellipsis", place):
            links += [{0: next(unread)} for _ in range(_rank(node) - named)]
        elif is_set("new_axis", place):
            links.append({})
        elif is_set("shrink_axis", place):
            next(unread)
        elif is_set("begin", place) and is_set("end", place) and strides[place] == 1:
            links.append({0: next(unread)})
        else:
            next(unread)
            mixed.append(len(links))
            links.append({})
    return Axes(links + [{0: axis} for axis in unread], mixed)


def _convolution(node: Node, rank: int) -> Axes | None:
    """Examples are independent, and so are the positions under a kernel of one position."""
    if node.attrs["data_format"].s != b"NHWC" or node.attrs["padding"].s == b"EXPLICIT":
        return None
    kernel, strides = node.inputs[1].static_shape, node.attrs["strides"].list.i
    return _aligned(rank, [0], [a for a in (1, 2) if (kernel[a - 1], strides[a]) != (1, 1)] + [3])


_Rule = Callable[[Node, int], Axes | None]
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(ELEMENTWISE, _broadcast),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    **dict.fromkeys(["Cumsum", "Cumprod", "ReverseV2", "Roll"], _along_named_axes),
    **dict.fromkeys(["Pad", "PadV2", "MirrorPad"], _pad),
    **dict.fromkeys(["Conv2D", "DepthwiseConv2dNative"], _convolution),
    **dict.fromkeys([*CROSS_ENTROPIES, "InTopKV2"], lambda node, rank: _aligned(rank, [0, 1])),
    **dict.fromkeys(_BY_EXAMPLE.split(), lambda node, rank: _aligned(rank, [0], range(1, rank))),
    **dict.fromkeys(TRANSPOSED, lambda node, rank: _aligned(rank, [2], range(1, rank))),
    "BiasAdd": _bias_add,
    "Bitcast": lambda node, rank: _aligned(rank, [0]) if rank == _rank(node) else None,
    "ConcatV2": _resizing(-1, lambda node: range(len(node.inputs) - 1)),
    "GatherV2": _gather,
    "MatrixBandPart": lambda node, rank: _aligned(rank, [0]),
    "OneHot": lambda node, rank: _with_new_axis(node.attrs["axis"].i, rank, [0]),
    "Pack": lambda node, rank: _with_new_axis(node.attrs["axis"].i, rank, range(len(node.inputs))),
    "Select": _select,
    "Split": _resizing(0, lambda _: [1]),
    "SplitV": _resizing(2, lambda _: [0]),
    "StridedSlice": _strided_slice,
    "TopKV2": lambda node, rank: _aligned(rank, [0], [rank - 1]),
    "Transpose": _transpose,
    "Unpack": _unpack,
    # The kinds that `simplifying` introduces, whose shapes are known. "Reshaped" has no links: it
    # keeps the order of all entries, and so the place of a tile among them.
    "Broadcast": _broadcast,
    "Contraction": _contraction,
    "Counting": lambda node, rank: _aligned(rank, []),
    "Mask": lambda node, rank: _aligned(rank, []),
    "Redirected": _broadcast,
}
