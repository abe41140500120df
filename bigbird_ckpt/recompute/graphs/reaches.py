"""How far the ops that read neighbouring positions reach, such as convolutions and pooling.

These ops do the same at every position. So on a stretch of their input they give a stretch of their
result, which is right everywhere but near its ends. There they take the stretch's end for the
input's own, and pad it. Only ops with their channels last are described.
"""

from collections.abc import Callable

from bigbird_ckpt.recompute.graphs.computation import Node, Reach

CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
TRANSPOSED = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")
POOLS = ("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D")
# For each way of resizing, the input positions that it reads on either side of the nearest.
RESIZINGS = {"ResizeNearestNeighbor": 0, "ResizeBilinear": 1, "ResizeBicubic": 2}
Reaches = dict[int, Reach]  # by axis


def has_channels_last(node: Node) -> bool:
    """Tells that of an op which has a `data_format`."""
    return bool(node.attrs["data_format"].s.endswith(b"C"))


def reaches_of(node: Node, rank: int) -> Reaches:
    """Describes the axes along which an op with a result of this rank does the same everywhere."""
    if node.type not in _RULES or ("data_format" in node.attrs and not has_channels_last(node)):
        return {}
    return _RULES[node.type](node, rank)


def _kernel_spans(node: Node, rank: int) -> dict[int, int]:
    """Returns, by axis, the number of positions from a kernel's first entry to its last."""
    if node.attrs["padding"].s == b"EXPLICIT":
        return {}
    if node.type in POOLS:
        return {axis: node.attrs["ksize"].list.i[axis] for axis in range(1, rank - 1)}
    sizes, gaps = node.inputs[1].static_shape[: rank - 2], node.attrs["dilations"].list.i
    return {axis: (n - 1) * gaps[axis] + 1 for axis, n in enumerate(sizes, 1) if n}


def _sliding(node: Node, rank: int) -> Reaches:
    reaches = {}
    for axis, span in _kernel_spans(node, rank).items():
        stride = node.attrs["strides"].list.i[axis]
        if node.attrs["padding"].s == b"SAME":
            reaches[axis] = Reach(stride, 1, (span - 1) // 2, span // 2, stride - 1)
        else:
            reaches[axis] = Reach(stride, growth=stride - span)
    return reaches


def _transposed(node: Node, rank: int) -> Reaches:
    if node.inputs[0].entries is None:
        return {}
    strides, spans = node.attrs["strides"].list.i, _kernel_spans(node, rank)
    return {
        axis: Reach(
            1, strides[axis], max(n, strides[axis]) - 1, n + strides[axis] - 2, sources=(2,)
        )
        for axis, n in spans.items()
    }


def _resizing(node: Node, _: int) -> Reaches:
    """Only a whole ratio is the same at every position."""
    x, sizes, reaches = node.inputs[0], node.inputs[1].entries, {}
    if sizes is None or node.attrs["align_corners"].b:
        return {}
    has_centres = node.attrs["half_pixel_centers"].b
    for axis, size in enumerate(sizes.flat, 1):
        larger, smaller = size.divided_by(x.shape[axis]), x.shape[axis].divided_by(size)
        factor, stride = (ratio and ratio.known for ratio in (larger, smaller))
        # Without centres, the rounding of a third decides which position is the nearest.
        if factor and (has_centres or factor.bit_count() == 1):
            margin = factor - 1 + max(RESIZINGS[node.type] * factor - has_centres * factor // 2, 0)
            reaches[axis] = Reach(1, factor, margin, margin)
        elif stride:
            reaches[axis] = Reach(stride, 1, RESIZINGS[node.type], RESIZINGS[node.type])
    return reaches


def _depth_to_space(node: Node, _: int) -> Reaches:
    size = node.attrs["block_size"].i
    return dict.fromkeys((1, 2), Reach(1, size, size - 1, size - 1, 0))


def _padding(node: Node, _: int) -> Reaches:
    """A mirror also needs that many right entries to copy, which the wider margins ensure."""
    amounts, reaches = node.inputs[1].integers() or [], {}
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        more = max(before, after) if node.type == "MirrorPad" else 0
        reaches[axis] = Reach(1, 1, before + more, after + more, before + after)
    return reaches


def _slicing(node: Node, rank: int) -> Reaches:
    """Describes the slices that start at a fixed place, and end at one or near the end."""
    starts, ends, strides = (x.integers() or [] for x in node.inputs[1:])
    if any(node.attrs[f"{mask}_mask"].i for mask in ("new_axis", "shrink_axis")):
        return {}
    reaches = {}
    for axis, (start, end, stride) in enumerate(zip(starts, ends, strides, strict=False)):
        is_open, has_no_end, is_ellipsis = (
            node.attrs[f"{mask}_mask"].i >> axis & 1 for mask in ("begin", "end", "ellipsis")
        )
        if is_ellipsis:
            break
        start, length = 0 if is_open else start, node.inputs[0].shape[axis].known
        if length and start >= 0 and stride > 0 and (has_no_end or end <= length):
            reaches[axis] = Reach(stride, before=-start)
    return reaches


def _reversal(node: Node, rank: int) -> Reaches:
    return {axis % rank: Reach(mirrors=True) for axis in node.inputs[1].integers() or ()}


_RULES: dict[str, Callable[[Node, int], Reaches]] = {
    **dict.fromkeys([*CONVOLUTIONS, *POOLS], _sliding),
    **dict.fromkeys(TRANSPOSED, _transposed),
    **dict.fromkeys(RESIZINGS, _resizing),
    **dict.fromkeys(["Pad", "PadV2", "MirrorPad"], _padding),
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": lambda node, _: dict.fromkeys(
        (1, 2), Reach(node.attrs["block_size"].i, growth=0)
    ),
    "StridedSlice": _slicing,
    "ReverseV2": _reversal,
    "Recurrence": lambda node, _: {1: node.attrs["kernel"].reach},
}
