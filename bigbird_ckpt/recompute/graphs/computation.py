"""A traced computation as plain data: its ops, its tensors and their sizes."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.runtime.gradients import RecomputeError


class NotTileable(RecomputeError):
    """A computation cannot run in tiles. The message is a clause that says why."""


@dataclasses.dataclass(frozen=True)
class Size:
    """A whole number times sizes that are unknown while tracing, each named by a symbol."""

    factor: int = 1
    symbols: tuple[int, ...] = ()

    @property
    def known(self) -> int | None:
        """The size as a number, or None if it has a symbol."""
        return None if self.symbols else self.factor

    def __mul__(self, other: "Size") -> "Size":
        return Size(self.factor * other.factor, tuple(sorted(self.symbols + other.symbols)))

    def divided_by(self, other: "Size") -> "Size | None":
        """Returns the quotient, or None unless it is whole for all values of the symbols."""
        mine, theirs = collections.Counter(self.symbols), collections.Counter(other.symbols)
        if not other.factor or self.factor % other.factor or theirs - mine:
            return None
        return Size(self.factor // other.factor, tuple(sorted((mine - theirs).elements())))


ONE = Size()


def product(sizes: Iterable[Size]) -> Size:
    """Multiplies sizes."""
    return math.prod(sizes, start=ONE)  # type: ignore[arg-type, return-value]


class Reach(NamedTuple):
    """How an op that does the same at every position reads its neighbours along one axis.

    Attributes:
        stride, factor: The result has `factor` positions for every `stride` of the input.
        before, after: At most how far the result's first and last entry read beyond the input's, in
            positions of the input times `factor`.
        growth: If the result's length is `(factor * the input's + growth) // stride`, that number.
        sources: The numbers of the inputs that run along the axis.
        mirrors: Whether the result runs the other way.
    """

    stride: int = 1
    factor: int = 1
    before: int = 0
    after: int = 0
    growth: int | None = None
    sources: tuple[int, ...] = (0,)
    mirrors: bool = False


def length_after(reaches: Iterable[Reach], length: Any) -> Any:
    """Returns what some ops in a row make of a length, which is a number or a tensor."""
    for reach in reaches:
        length = (reach.factor * length + reach.growth) // reach.stride
    return length


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """A tensor of the computation.

    Attributes:
        node: The op that makes it.
        entries: For a small integer tensor that follows from shapes and constants, its `Size`s.
        is_activation: Whether it depends on the values of the call's arguments.
        is_scores: Whether it belongs to attention's scores, with a query axis and a key axis.
        is_wide: Whether it belongs to a head whose wide tensors are never to exist whole.
        sets_size: Whether the size of another tensor may depend on its values.
        feeds_threshold: Whether its exact bits may decide on which side of a threshold one falls.
    """

    node: "Node"
    dtype: tf.DType
    shape: tuple[Size, ...]
    entries: np.ndarray | None = None
    is_activation: bool = False
    is_scores: bool = False
    is_wide: bool = False
    sets_size: bool = False
    feeds_threshold: bool = False

    @property
    def static_shape(self) -> list[int | None]:
        """The shape as TensorFlow writes it, with None for what is unknown."""
        return [size.known for size in self.shape]

    def merged_sizes(self) -> tuple[Size, ...]:
        """Returns the sizes of the axes that an earlier reshape has merged into its first one."""
        node, first = self.node, self.shape[:1]
        if node.type == "Reshaped":
            shape, linked = node.inputs[0].shape, node.inputs
            for count in range(2, len(shape) + 1):
                if (product(shape[:count]),) == first != shape[:1]:
                    return shape[:count]
        else:
            link = node.links[0] if node.links and node.type != "Contraction" else None
            linked = [node.inputs[number] for number, axis in (link or {}).items() if axis == 0]
        source = max(linked, key=lambda x: x.is_wide, default=None)
        return source.merged_sizes() if source and first and source.shape[:1] == first else ()

    def integers(self) -> list[int] | None:
        """Lists the entries, if all of them are known."""
        if self.entries is None or any(size.symbols for size in self.entries.flat):
            return None
        return [size.factor for size in self.entries.flat]


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An op.

    Attributes:
        index: Its place in an order in which the ops can run.
        type: TensorFlow's name for it, or one of the few kinds that `simplifying` introduces. A
            "Ruler" makes a vector that is as long as the sum of some sizes.
        attrs: TensorFlow's `AttrValue`s.
        links: For each axis of its results, the axis of each input that runs along it, by the
            input's number. None stands for an axis along which the op mixes or moves entries.
        reaches: For some of the axes that have no link, how the op reads its neighbours.
        labels: For a contraction, the names of the axes of both inputs and of the result.
        is_constant: Whether its results are small and follow from constants and shapes alone.
        is_threshold: Whether XLA's own rounding could move its result by a whole step.
        runs_whole: Whether tiles must not compute it, because that could change training.
        keeps_sparse: Whether it makes a trained table's sparse gradient, or hands one on.
    """

    index: float
    type: str
    name: str
    inputs: list[Value]
    attrs: dict[str, Any]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    links: list[dict[int, int] | None] = dataclasses.field(default_factory=list)
    reaches: dict[int, Reach] = dataclasses.field(default_factory=dict)
    labels: tuple[str, str, str] = ("", "", "")
    is_constant: bool = False
    is_threshold: bool = False
    runs_whole: bool = False
    keeps_sparse: bool = False

    def __str__(self) -> str:
        return f"op {self.name!r}"


@dataclasses.dataclass
class Computation:
    """A pure function of tensors.

    Attributes:
        nodes: The ops that the outputs need, in order.
        sources: For each symbol, the tensor and the axis whose size it stands for.
        assumed: The tensors and axes whose sizes were unknown, and were taken to equal another.
        formulas: For a symbol that stands for a later tensor's length, the ops that lead to that
            from the length of its source.
    """

    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]
    sources: dict[int, tuple[Value, int]]
    assumed: list[tuple[Value, int]]
    formulas: dict[int, tuple[Reach, ...]] = dataclasses.field(default_factory=dict)

    def derived(self, symbol: int, length: Any) -> Any:
        """Returns a symbol's value, given the length of its source as a number or a tensor."""
        return length_after(self.formulas.get(symbol, ()), length)

    @functools.cached_property
    def readers(self) -> dict[Value, list[Node]]:
        """For each tensor, the ops that read it."""
        readers: dict[Value, list[Node]] = collections.defaultdict(list)
        for node in self.nodes:
            for x in dict.fromkeys(node.inputs):
                readers[x].append(node)
        return readers

    @property
    def wide_outputs(self) -> list[Value]:
        """The outputs that have more entries for each position than any input, as logits do."""
        floats = [
            x for x in (*self.inputs, *self.outputs) if x.is_activation and x.dtype.is_floating
        ]
        widths = {x: x.shape[-1].known or 0 for x in floats if x.shape}
        widest = max((widths.get(x, 0) for x in self.inputs), default=0)
        return [y for y in self.outputs if widths.get(y, 0) > widest]

    def ancestors(self, values: Iterable[Value]) -> set[Value]:
        """Returns these tensors and all that they are computed from."""
        found = set(values)
        for node in reversed(self.nodes):
            found.update(node.inputs if found.intersection(node.outputs) else ())
        return found

    def descendants(self, values: Iterable[Value]) -> set[Value]:
        """Returns these tensors and all that is computed from them."""
        found = set(values)
        for node in self.nodes:
            found.update(node.outputs if found.intersection(node.inputs) else ())
        return found

    def size_sources(self, values: Iterable[Value]) -> list[Value]:
        """Lists the tensors from whose shapes the sizes of these values are read."""
        sizes = [
            s for v in values for s in (*v.shape, *(() if v.entries is None else v.entries.flat))
        ]
        return list({self.sources[symbol][0]: None for s in sizes for symbol in s.symbols})
