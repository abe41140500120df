"""Finding a graph's *heads*: products that widen each position, with all that stays as wide.

A language model's head makes its logits, as does the last convolution or resizing of a network that
labels pixels. Whatever is done with those, such as a loss or a metric, ends in narrow tensors,
which we call the head's *exits*. If each exit is made a tile at a time, no wide tensor ever exists
whole. Heads whose tensors meet, as a student's and a teacher's do, are one.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.axes import REDUCTIONS
from bigbird_ckpt.recompute.graphs.copying import Copies, copied_op, copied_trace, is_copyable
from bigbird_ckpt.recompute.graphs.entries import SMALL
from bigbird_ckpt.recompute.graphs.origins import origin_of
from bigbird_ckpt.recompute.graphs.reaches import CONVOLUTIONS, RESIZINGS, TRANSPOSED
from bigbird_ckpt.recompute.graphs.simplifying import MATRIX_PRODUCTS
from bigbird_ckpt.recompute.graphs.unknown_sizes import known_entries
from bigbird_ckpt.recompute.runtime.internals import tensor_id
from bigbird_ckpt.recompute.runtime.structures import by_id

Tensors = dict[int, tf.Tensor]  # by their ids
Sources = Callable[[tf.Tensor], Sequence[tf.Tensor]]
MANY_CLASSES, _ENLARGED = 1024, 4
PRODUCTS = (*MATRIX_PRODUCTS, "Einsum")
_FOLDED = ("Cast", "Identity", "Reshape", "Transpose")  # what tiles can fold into a product
_READ_SHAPES = ("Rank", "Shape", "Size")
_KEEP_ROWS = ("Gather", "Squeeze", "StridedSlice", "Unpack")  # They may drop a leading axis.
_MIXING = ("Conv", "While")  # in the names of other ops that layers are made of


def sources_of(x: tf.Tensor) -> Sequence[tf.Tensor]:
    """Lists what a tensor is computed from. A block with an `Origin` counts as one op."""
    if (origin := origin_of(x)) is not None:
        return [*origin.traced.values, *origin.looked_up.values()]
    return x.op.inputs if tf.is_symbolic_tensor(x) else ()


def _awaited_by(op: tf.Operation) -> list[tf.Tensor]:
    """Lists the tensors that an op waits for without reading them, such as those of a check."""
    waits = (x.outputs or [*x.inputs, *_awaited_by(x)] for x in op.control_inputs)
    return [x for tensors in waits for x in tensors]


def ancestors(roots: Iterable[tf.Tensor], sources: Sources = sources_of) -> Tensors:
    """Returns these tensors and all that they are computed from, each after its own sources."""
    found: Tensors = {}
    pending = [(x, False) for x in reversed(list(roots))]
    while pending:
        x, is_ready = pending.pop()
        if is_ready:
            found[tensor_id(x)] = x
        elif tensor_id(x) not in found:
            pending += [(x, True), *((y, False) for y in reversed(sources(x)))]
    return found


def width_of(x: tf.Tensor) -> int:
    """Returns the size of the last axis, or 0 if that is unknown."""
    return (x.shape[-1] or 0) if x.shape.rank else 0


def _multiplies(x: tf.Tensor) -> bool:
    if (origin := origin_of(x)) is not None:
        return origin.widens
    return tf.is_symbolic_tensor(x) and x.op.type in PRODUCTS


def kernel_of(x: tf.Tensor) -> tf.Tensor | None:
    """If a tensor is the product of a narrower one with a matrix, returns that matrix."""
    if not tf.is_symbolic_tensor(x) or x.op.type not in PRODUCTS or len(x.op.inputs) != 2:
        return None
    _, kernel = sorted(x.op.inputs, key=lambda y: -(y.shape.rank or 0))
    is_matrix = kernel.shape.rank == 2 and kernel.shape.is_fully_defined()
    return kernel if is_matrix and min(kernel.shape) < max(kernel.shape) == width_of(x) else None


def enlarges(x: tf.Tensor) -> bool:
    """Tells whether a convolution or a resizing has made a tensor from a far smaller one."""
    if not tf.is_symbolic_tensor(x) or x.op.type not in (*CONVOLUTIONS, *TRANSPOSED, *RESIZINGS):
        return False
    given, made = (y.shape[1:] for y in (x.op.inputs[2 if x.op.type in TRANSPOSED else 0], x))
    if x.op.type in CONVOLUTIONS:
        given, made = given[-1:], made[-1:]
    is_known = given.is_fully_defined() and made.is_fully_defined()
    return bool(is_known and made.num_elements() >= _ENLARGED * given.num_elements())


def _widens(x: tf.Tensor) -> bool:
    is_product = _multiplies(x) and (origin_of(x) is not None or kernel_of(x) is not None)
    return is_product or enlarges(x)


def _stays_wide(y: tf.Tensor, source: tf.Tensor) -> bool:
    if y.op.type in _READ_SHAPES or y.shape.rank == 0:
        return False
    if y.op.type == "Reshape" or y.shape.rank is None:
        return True
    if y.shape.rank == source.shape.rank and not (width_of(y) or y.op.type in REDUCTIONS):
        return True
    keeps_width = 0 < width_of(source) <= 2 * width_of(y) and y.shape.rank > 1
    keeps_width &= y.shape.rank >= (source.shape.rank or 0) or y.op.type.startswith(_KEEP_ROWS)
    return keeps_width or known_entries(y) >= known_entries(source) > 1


@dataclasses.dataclass(eq=False)
class WideTensors:
    """The products of one head, and its wide tensors, among which those are too."""

    products: list[tf.Tensor]
    tensors: Tensors


def _is_layer(x: tf.Tensor) -> bool:
    """Tells whether a tensor shows that all before it is hidden: a later layer has made it."""
    if x.op.type.endswith("Call"):
        return "_either_forward" in x.op.get_attr("f").name  # of a tiled block
    return _multiplies(x) or any(word in x.op.type for word in _MIXING)


def may_be_head(x: tf.Tensor) -> bool:
    """A result for each position may be a head's. One for each example must be very wide."""
    return (x.shape.rank or 0) > 2 or width_of(x) >= MANY_CLASSES


def wide_tensors(
    tensors: Tensors, is_forward: Callable[[tf.Tensor], bool] = tf.is_symbolic_tensor
) -> list[WideTensors]:
    """Finds the heads among the forward tensors, which are in the order of `ancestors`."""
    forward = {key: y for key, y in tensors.items() if is_forward(y)}
    hidden: set[int] = set()
    for key, y in reversed(forward.items()):
        if key in hidden or _is_layer(y):
            hidden.update(map(tensor_id, sources_of(y)))
    groups: dict[int, WideTensors] = {}
    for key, y in forward.items():
        if _widens(y) and key not in hidden:
            groups[key] = WideTensors([y], {key: y})
        elif wide := [x for x in sources_of(y) if tensor_id(x) in groups]:
            first, *others = dict.fromkeys(groups[tensor_id(x)] for x in wide)
            for other in others:
                first.products += other.products
                first.tensors |= other.tensors
                groups |= dict.fromkeys(other.tensors, first)
            if any(_stays_wide(y, x) for x in wide):
                groups[key], first.tensors[key] = first, y
    return [x for x in dict.fromkeys(groups.values()) if any(map(may_be_head, x.tensors.values()))]


class Head:
    """The ops that a loop over a head's tiles must run.

    Args:
        wide: The head's wide tensors.
        roots: What is wanted of the graph.
        may_copy: Tells whether a tensor's op may be made again, if `is_copyable` allows that.
        replaced: For the exits of earlier heads, by id, the tensors that they now come from.

    Attributes:
        made: The tensors of those ops, each after its own sources.
        entries: The other tensors that they read.
        exits: Those of `made` that later ops or the roots need.
        blocker: An op that needs a wide tensor whole, or that cannot be copied. If there is none,
            but a root is wide, it is the op that makes that root.
    """

    def __init__(
        self,
        wide: WideTensors,
        roots: Sequence[tf.Tensor],
        may_copy: Callable[[tf.Tensor], bool],
        replaced: Mapping[int, Sequence[tf.Tensor]],
    ) -> None:
        def sources(y: tf.Tensor) -> Sequence[tf.Tensor]:
            awaited = _awaited_by(y.op) if tf.is_symbolic_tensor(y) else []
            return replaced.get(tensor_id(y)) or [*sources_of(y), *awaited]

        self._wide = wide
        self._may_copy = lambda y: may_copy(y) and tensor_id(y) not in replaced
        live = ancestors(roots, sources)

        def reads(y: tf.Tensor, keys: Collection[int]) -> bool:
            return any(tensor_id(x) in keys for x in sources(y))

        inside = {key for key, y in live.items() if key in wide.tensors or reads(y, wide.tensors)}
        # A narrow tensor belongs too if it leads from one wide tensor to another.
        for key, y in ancestors(map(live.__getitem__, inside), sources).items():
            inside.update([key] if reads(y, inside) else [])
        needed = [x for key, y in live.items() if key not in inside for x in sources(y)]
        self.exits = [x for key, x in by_id([*needed, *roots]).items() if key in inside]
        blocking = [y for key, y in live.items() if key in inside and not self._can_copy(y)]
        blocking += [y for y in self.exits if tensor_id(y) in wide.tensors]
        self.blocker = blocking[0].op if blocking else None
        inside |= self._folded([y for key, y in live.items() if key in inside], inside)
        self.made = {key: y for key, y in live.items() if key in inside}
        read = by_id(x for y in self.made.values() for x in sources_of(y))
        self.entries = [x for key, x in read.items() if key not in inside]

    def _can_copy(self, x: tf.Tensor) -> bool:
        return self._may_copy(x) and (origin_of(x) is not None or is_copyable(x.op))

    def _folded(self, members: list[tf.Tensor], inside: Collection[int]) -> set[int]:
        """Finds the earlier ops that had better be copied too, though no wide tensor leads there.

        Those are arithmetic on shapes, a product's transpositions, and the like of one-hot labels.
        """
        widths, folded = set(map(width_of, self._wide.products)), set()
        pending = [(y, False) for y in members]
        for y, is_operand in pending:
            is_operand |= _multiplies(y) or y.op.type in _READ_SHAPES
            for x in sources_of(y):
                if tensor_id(x) in inside or tensor_id(x) in folded or origin_of(x) is not None:
                    continue
                if not (tf.is_symbolic_tensor(x) and self._can_copy(x)):
                    continue
                count = x.shape.num_elements()
                is_shape = x.dtype == tf.int32 and count is not None and count <= SMALL
                fits = x.op.type in _FOLDED if is_operand else width_of(x) in widths
                fits |= x.op.type == "Reshape" and width_of(x.op.inputs[0]) in widths
                if x.op.type == "Const" or is_shape or (fits and not _multiplies(x)):
                    folded.add(tensor_id(x))
                    pending.append((x, is_operand and not is_shape))
        return folded

    @property
    def is_spatial(self) -> bool:
        """Whether it needs tiles of space."""
        return any(map(enlarges, self._wide.products))

    def activations(self) -> list[tf.Tensor]:
        """Lists the entries that are neither weights, kernels made of those, nor constants."""
        kernels = filter(tf.is_tensor, map(kernel_of, self._wide.products))
        fixed = ancestors(kernels, lambda x: sources_of(x) if tensor_id(x) in self.made else ())
        symbolic = (x for x in self.entries if tf.is_symbolic_tensor(x))
        return [x for x in symbolic if x.op.type != "ReadVariableOp" and tensor_id(x) not in fixed]

    def copy(self, constants: Collection[int] = ()) -> list[tf.Tensor]:
        """Makes the ops again in the current graph, and returns the copies of the exits.

        No gradient passes through the copy of a tensor whose id is in `constants`.
        """
        graph = tf.compat.v1.get_default_graph()
        copies: Copies = {}
        results: Copies = {}
        calls: dict[int, Copies] = {}  # Twins share a graph, but not their `Trace`.

        def copy_of(x: tf.Tensor) -> tf.Tensor:
            return copies[tensor_id(x)] if tensor_id(x) in copies else graph.capture(x)

        for key, x in self.made.items():
            if (origin := origin_of(x)) is not None:
                if id(traced := origin.traced) not in calls:
                    given = {at: copy_of(y) for at, y in origin.looked_up.items()}
                    values = list(map(copy_of, traced.values))
                    calls[id(traced)] = copied_trace(traced, values, given)
                results[key] = calls[id(traced)][tensor_id(origin.inner)]
            elif key not in results:
                results |= copied_op(x.op, list(map(copy_of, x.op.inputs)))
            copies[key] = tf.stop_gradient(results[key]) if key in constants else results[key]
        return list(map(copy_of, self.exits))


def widening_products(output: tf.Tensor) -> Iterator[tf.Tensor]:
    """Yields the products that make a tensor as wide as it is."""

    def sources(y: tf.Tensor) -> Sequence[tf.Tensor]:
        if not tf.is_symbolic_tensor(y) or _multiplies(y) or enlarges(y) or not is_copyable(y.op):
            return ()
        return [x for x in sources_of(y) if width_of(x) == width_of(output)]

    return filter(_widens, ancestors([output], sources).values())
