"""Finding the ops at which another way of rounding would change more than a last bit.

A compiler may divide by multiplying with a reciprocal, and XLA has its own logarithm. That is
harmless on activations, which all but never lie on a threshold. Numbers that follow from positions
do, as in `floor(position / 41.0)`, and one bit then moves a position into another bucket. Such an
op must be computed as in the plain graph. TensorFlow folds a small one into a constant, so that one
runs whole. A large one may run in tiles, but on TensorFlow's own kernels.
"""

import math

from bigbird_ckpt.recompute.graphs.computation import Computation, Node, Value, product
from bigbird_ckpt.recompute.graphs.simplifying import scalar_of

_MAY_BE_FOLDED = 2**16 - 1  # entries; TensorFlow makes no constant of over 100 KiB
_DIVIDING_STEPS = ("FloorDiv", "FloorMod", "Mod")
_STEPS = ("Ceil", "Floor", "Rint", "Round", "Sign", *_DIVIDING_STEPS)
# These give an entry of an input, or its negative.
_CHOICES = (
    *("Abs", "Broadcast", "Cast", "ConcatV2", "Const", "GatherV2", "MatrixBandPart", "Maximum"),
    *("Minimum", "Neg", "Reshaped", "SelectV2", "StopGradient", "StridedSlice", "Transpose"),
)
_KEEP_WHOLE = ("AddV2", "Contraction", "Counting", "Cumsum", "Mul", "OneHot", "Sub", "Sum")


def _is_whole(node: Node, floats: list[Value], whole: set[Value]) -> bool:
    """Tells whether an op gives whole numbers, on which sums and products are exact."""
    if node.type == "Const":
        return (number := scalar_of(node.outputs[0])) is not None and number.is_integer()
    return node.type in (*_CHOICES, *_KEEP_WHOLE, *_STEPS, "Range") and whole.issuperset(floats)


def mark_thresholds(computation: Computation) -> None:
    """Marks each op that compares or truncates a rounded float which no float input went into."""
    measured = {x for x in computation.inputs if x.dtype.is_floating}
    whole: set[Value] = set()
    rounded: set[Value] = set()
    thresholds: list[Value] = []
    for node in computation.nodes:
        y, floats = node.outputs[0], [x for x in node.inputs if x.dtype.is_floating]
        if measured.intersection(floats):
            measured.update(node.outputs)
            continue
        is_step = node.type in _STEPS or not y.dtype.is_floating
        if floats and is_step and (node.type in _DIVIDING_STEPS or rounded.intersection(floats)):
            node.is_threshold = True
            if (product(y.shape).known or math.inf) <= _MAY_BE_FOLDED:
                node.runs_whole = True
                thresholds.append(y)
        elif y.dtype.is_floating and not _is_whole(node, floats, whole):
            if node.type not in _CHOICES or rounded.intersection(floats):
                rounded.update(node.outputs)
            continue
        whole.update(node.outputs)
    for x in computation.ancestors(thresholds):
        x.feeds_threshold = True
