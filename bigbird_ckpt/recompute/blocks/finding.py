"""The second stage, finding: where a recorded call can be cut into blocks, from its sizes alone.

A cut may lie wherever a layer's call starts or ends, however deeply that call is nested. What
*crosses* a cut is made before it and read after it, and so is what a region there would keep.

Tiles pay where a narrow tensor is widened and then narrowed again, as by attention or a
feed-forward layer. We call such a stretch a *hill*. Hills are joined into one block until one of
them repeats, which in a transformer gives a block for each layer. All else is cut where the least
crosses, into blocks that are small enough for the search to group as it likes.
"""

import collections
import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.block import takes_plan
from bigbird_ckpt.recompute.blocks.recording import Call, Recording, keys_in, runs_only_keras
from bigbird_ckpt.recompute.graphs import liveness
from bigbird_ckpt.recompute.graphs.heads import PRODUCTS, may_be_head, widening_products
from bigbird_ckpt.recompute.graphs.reaches import CONVOLUTIONS, TRANSPOSED
from bigbird_ckpt.recompute.replay import effects
from bigbird_ckpt.recompute.replay.batch_norms import is_batch_statistic
from bigbird_ckpt.recompute.runtime.internals import tensor_id
from bigbird_ckpt.recompute.runtime.memory import weight_bytes

EAGER = "the step runs eagerly"  # the obstacle of a call that only the rules keep from being cut
_UNKNOWN_SIZE = 256
_SHARES = 64  # A stretch that makes less than one such share of all bytes is not cut further.
_SMALL_WEIGHTS = 2**20  # bytes
_READS_OF_A_KERNEL = ("ReadVariableOp", "Const", "Identity", "Cast", "Reshape", "Transpose")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_STACK = 0.6  # of its bytes, at most, is what a stack holds when its blocks are recomputed
_NEIGHBOURS = ("Conv", "Pool", "Resize")  # in the names of ops that read neighbouring positions


class Role(enum.Enum):
    """What may be done with a stretch of a call."""

    PLAIN = "It runs as it is."
    BLOCK = "It may be recomputed."
    TILEABLE = "It may also run in tiles."
    SPATIAL = "It may also run in tiles of space, time and the batch, which span its layers."
    HEAD = "It makes a wide result, and is always traced for tiles, so that the loss can join it."
    ENTERED = "It is one call, whose code runs as it is, and whose layers are divided in turn."

    @property
    def may_tile(self) -> bool:
        """Whether it is a block that may run in tiles."""
        return self in (Role.TILEABLE, Role.SPATIAL)


class Span(NamedTuple):
    """A stretch of a call, from one of its recording's events up to the next span's.

    Attributes:
        joins: Whether one region may hold it together with the span before it.
    """

    start: int
    role: Role
    joins: bool = True


@dataclasses.dataclass(frozen=True)
class Partition:
    """How a call is divided.

    Attributes:
        layers: The classes of the layers that it calls, in order. The spans suit any such call.
        obstacle: If its own code runs as it is and keeps all that it makes, the reason.
        has_neighbours: Whether it has a convolution or a recurrent layer.
    """

    spans: tuple[Span, ...]
    layers: tuple[str, ...] = ()
    obstacle: str = ""
    has_neighbours: bool = False

    @property
    def acts_without_blocks(self) -> bool:
        """Whether it has a head, or layers that are divided in their turn."""
        return any(span.role in (Role.ENTERED, Role.HEAD) for span in self.spans)


@dataclasses.dataclass(frozen=True)
class Rules:
    """What the caller allows.

    Attributes:
        least_tiled: The bytes of a tensor from which tiles are considered, or None for never.
            With 0, they are considered even where they would hold as much as a replay.
        may_copy_code: Whether a cut may lie inside a layer that runs the user's code.
        members: The ids of the only layers that may be recomputed, or None for all.
        stack: The ids of layers that are to get one block each, if that is wanted.
        is_whole: Whether the call is all that is recomputed, so that it must not be one block.
        leaves_head: Whether a last product that widens each position stays plain, so that it can
            run in tiles with the loss.
        tiles_loss: Whether the step will try that.
        tiles_space: Whether each stretch of convolutional or recurrent layers is one block.
        is_eager: Whether the blocks will run eagerly.
    """

    least_tiled: int | None
    may_copy_code: bool
    members: frozenset[int] | None = None
    stack: frozenset[int] | None = None
    is_whole: bool = True
    leaves_head: bool = False
    tiles_loss: bool = False
    tiles_space: bool = False
    is_eager: bool = dataclasses.field(default_factory=tf.executing_eagerly)


def _bytes(x: tf.Tensor) -> int:
    if not x.dtype.is_floating or x.shape.rank is None:
        return 0
    return math.prod(_UNKNOWN_SIZE if n is None else n for n in x.shape) * x.dtype.size


def _multiplies(op: tf.Operation) -> bool:
    return op.type in PRODUCTS


def _convolves(op: tf.Operation) -> bool:
    """Keras puts a convolution with groups, or with its channels first, into a compiled call."""
    is_compiled = op.type in _CALLS and "_XlaMustCompile" in op.node_def.attr
    bodies = liveness.bodies_of(op) if is_compiled else []
    inside = (inner for body in bodies for inner in body.get_operations())
    return any(x.type in (*CONVOLUTIONS, *TRANSPOSED) for x in (op, *inside))


def _recurs(call: Call | None) -> bool:
    calls = (call, *call.descendants()) if call else ()
    return any(isinstance(x.layer, keras.layers.RNN) for x in calls)


class _Place(NamedTuple):
    """Where a cut may lie: the event, the number of ops before it, and of calls around it."""

    event: int
    op: int
    depth: int


class _Finder:
    """Piece `i` is the stretch from place `i` to place `i + 1`."""

    def __init__(self, recording: Recording, rules: Rules) -> None:
        self._recording, self._rules, self._ops = recording, rules, recording.ops
        self._activations = self._find_activations()
        self._written = np.cumsum([0, *map(self._written_by, self._ops)])
        root = recording.root
        self._closed: dict[int, Call] = {}  # by piece, the call that it is
        self._places = [_Place(0, root.ops.start, 0)]
        if self._may_cut(root):
            self._add_places(root, 0)
        self._places.append(_Place(root.events.stop, root.ops.stop, 0))
        self._crossing = self._find_crossing()[[place.op for place in self._places]]

    def _find_activations(self) -> set[int]:
        """Returns the keys of the tensors whose values depend on the call's arguments."""
        found = set(keys_in(self._recording.root.arguments))
        for op in self._ops:
            if op.type != "Shape" and not found.isdisjoint(map(tensor_id, op.inputs)):
                found.update(map(tensor_id, op.outputs))
        return found

    def _size(self, x: tf.Tensor | None) -> int:
        return _bytes(x) if x is not None and tensor_id(x) in self._activations else 0

    def _written_by(self, op: tf.Operation) -> int:
        if effects.effect_of(op.type) is effects.Effect.CALL:
            return liveness.written_bytes(op)
        return sum(self._size(y) for y in op.outputs if op.inputs and liveness.buffer_of(y) is y)

    def _find_crossing(self) -> np.ndarray:
        last = {tensor_id(x): place for place, op in enumerate(self._ops) for x in op.inputs}
        last |= dict.fromkeys(keys_in(self._recording.root.result), len(self._ops))
        changes = np.zeros(len(self._ops) + 2, np.int64)
        for place, op in enumerate(self._ops):
            for y in (y for y in op.outputs if tensor_id(y) in last):
                changes[place + 1] += self._size(y)
                changes[last[tensor_id(y)] + 1] -= self._size(y)
        return np.cumsum(changes)

    def _may_cut(self, call: Call) -> bool:
        is_allowed = runs_only_keras(call.layer) or self._rules.may_copy_code
        is_allowed &= not (call.is_random and self._rules.is_eager)
        has_layers = any(isinstance(child.layer, keras.Layer) for child in call.children)
        return is_allowed and has_layers and not call.obstacle

    def _add_places(self, call: Call, depth: int) -> None:
        for child in call.children:
            self._places.append(_Place(child.events.start, child.ops.start, depth))
            if self._rules.members is None and self._may_cut(child):
                self._add_places(child, depth + 1)
            else:
                self._closed[len(self._places) - 1] = child
            self._places.append(_Place(child.events.stop, child.ops.stop, depth))

    def _made(self, ops: range) -> int:
        return int(self._written[ops.stop] - self._written[ops.start])

    def _ops_of(self, first: int, last: int) -> range:
        return range(self._places[first].op, self._places[last].op)

    def _has(self, test: Callable[[tf.Operation], bool], first: int, last: int) -> bool:
        return any(test(self._ops[place]) for place in self._ops_of(first, last))

    def _held(self, call: Call) -> int:
        """Estimates what a call holds at once, if the repeated layers inside are recomputed."""
        classes = collections.Counter(type(x.layer) for x in call.children if x.children)
        inner = [x for x in call.children if classes[type(x.layer)] > 1 or self._is_stack(x)]
        rest = self._made(call.ops) - sum(self._made(x.ops) for x in inner)
        return rest + max((self._held(x) for x in inner), default=0)

    def _is_stack(self, call: Call) -> bool:
        return bool(call.children) and self._held(call) < _STACK * self._made(call.ops)

    def _is_entered(self, call: Call) -> bool:
        """Tells whether a call that cannot be cut had better have its layers treated one by one."""
        if call.leaks:  # No region may hold its own code.
            return True
        in_layers = sum(self._made(child.ops) for child in call.children)
        if takes_plan(call.layer) or 4 * in_layers <= self._made(call.ops):
            return False
        is_most = self._rules.is_whole and self._made(call.ops) > _STACK * self._written[-1]
        return is_most or self._is_stack(call)

    def spans(self) -> list[Span]:
        root, count = self._recording.root, len(self._places) - 1
        if count == 1:
            if self._is_entered(root):
                return [Span(0, Role.ENTERED)]
            self._closed[0] = root
        fixed = {piece: role for piece in range(count) if (role := self._fixed_role(piece))}
        if self._rules.stack is not None:
            calls = [n for n, call in self._closed.items() if id(call.layer) in self._rules.stack]
            found = self._enclosed([(n, n + 1) for n in sorted(calls)], 0, count)
            roles = dict.fromkeys((end for _, end in found), Role.PLAIN) | {
                start: Role.TILEABLE for start, _ in found
            }
            return self._as_spans({0: Role.PLAIN} | roles, ())
        traced = self._traced_head()
        head = self._head_start() if traced is None else traced
        fixed |= dict.fromkeys(range(head, count), Role.PLAIN)
        fixed |= {} if traced is None else {traced: Role.HEAD}
        ends = self._ends_of_results()
        edges = sorted({0, count, *ends, *fixed, *(piece + 1 for piece in fixed)})
        roles = {}
        for first, last in itertools.pairwise(edges):
            if first not in fixed:
                roles |= self._divided(first, last)
            elif fixed[first] is not Role.PLAIN or fixed.get(first - 1) is not Role.PLAIN:
                roles[first] = fixed[first]
        return self._as_spans(roles, ends)

    def _as_spans(self, roles: dict[int, Role], apart: Collection[int]) -> list[Span]:
        starts = sorted(roles.keys() - {len(self._places) - 1})
        return [Span(self._places[n].event, roles[n], n not in apart) for n in starts]

    def _fixed_role(self, piece: int) -> Role | None:
        call, members = self._closed.get(piece), self._rules.members
        if call is None or call is self._recording.root:
            return None
        if members is None or (call.leaks and id(call.layer) in members):
            return Role.ENTERED if self._is_entered(call) else None
        return (
            Role.PLAIN if hasattr(call.layer, "weights") and id(call.layer) not in members else None
        )

    def _place_of(self, key: int) -> int:
        """Returns the piece in which a tensor is made."""
        index = self._ops.index(self._recording.tensors[key].op)
        return int(np.searchsorted([place.op for place in self._places], index, "right")) - 1

    def _results(self) -> list[int]:
        slots = (x for x in tf.nest.flatten(self._recording.root.result) if hasattr(x, "keys"))
        keys = (key for slot in slots for key in slot.keys if key in self._recording.tensors)
        return [key for key in keys if self._size(self._recording.tensors[key])]

    def _ends_of_results(self) -> set[int]:
        """A region must end where a result is made, since a gradient may be taken by that."""
        return {self._place_of(key) + 1 for key in self._results()}

    def _head_start(self) -> int:
        """Returns the first piece that `Rules.leaves_head` is about, or the number of pieces."""
        count = len(self._places) - 1
        if not self._rules.leaves_head:
            return count
        results = (self._recording.tensors[key] for key in self._results())
        made = (x for y in results if may_be_head(y) for x in widening_products(y))
        start = min((self._place_of(tensor_id(x)) for x in made), default=count)
        is_last = self._made(self._ops_of(start, count)) <= 8 * self._crossing[-1]
        return start if is_last and (start or count == 1) else count

    def _traced_head(self) -> int | None:
        """Finds a last layer that widens each position with a kernel that it computes.

        A quantized one does, and one with LoRA. Only its own trace shows that this is a weight.
        """
        results = (self._recording.tensors[key] for key in self._results())
        size = max((self._size(y) for y in results if (y.shape.rank or 0) > 2), default=0)
        last = [n for n in self._closed if self._has(_multiplies, n, n + 1)][-1:]
        if not (self._rules.tiles_loss and size and last and len(self._places) > 2):
            return None

        def computes_kernel(op: tf.Operation) -> bool:
            fixed = (y for y in op.outputs if _bytes(y) and not self._size(y))
            is_kernel = any(y.shape.rank > 1 for y in fixed) and op.type not in _READS_OF_A_KERNEL
            return is_kernel or op.type == "IdentityN"

        piece = last[0], last[0] + 1
        is_wide = (
            max(self._size(y) for n in self._ops_of(*piece) for y in self._ops[n].outputs) >= size
        )
        is_wide &= self._given(last[0]) < size
        return last[0] if is_wide and self._has(computes_kernel, *piece) else None

    def _divided(self, first: int, last: int) -> dict[int, Role]:
        """Returns the role of each block between two places, by the place where it starts."""
        roles = {first: Role.PLAIN}
        for start, end, role in self._with_tiles(first, last):
            roles |= dict.fromkeys(self._cuts(first, start), Role.BLOCK) | {start: role}
            first = end
        return roles | dict.fromkeys(self._cuts(first, last), Role.BLOCK)

    def _with_tiles(self, first: int, last: int) -> Iterator[tuple[int, int, Role]]:
        """Yields the start, the end and the role of each block that may run in tiles."""
        pieces = range(first, last) if self._rules.tiles_space else ()
        for stops, run in ((x, list(y)) for x, y in itertools.groupby(pieces, self._stops_space)):
            start, end = run[0], run[-1] + 1
            recurs = any(_recurs(self._closed.get(piece)) for piece in run)
            if not stops and (recurs or self._has(_convolves, start, end)):
                yield from ((*span, Role.TILEABLE) for span in self._tileable(first, start))
                yield start, end, Role.SPATIAL
                first = end
        yield from ((*span, Role.TILEABLE) for span in self._tileable(first, last))

    def _cuts(self, first: int, last: int) -> list[int]:
        """Cuts a stretch at its narrowest place, again and again, while that is of any use.

        One that makes no tensor gets no block, and so goes with the stretch before it.
        """
        made = self._made(self._ops_of(first, last))
        inner = [n for n in range(first + 1, last) if 0 < self._made(self._ops_of(first, n)) < made]
        if not inner or made <= self._written[-1] / _SHARES:
            return [first] if made else []
        cut = self._narrowest(inner)
        if self._crossing[cut] - max(self._crossing[[first, last]]) > made / 5:
            return [first]
        return self._cuts(first, cut) + self._cuts(cut, last)

    def _narrowest(self, places: Sequence[int]) -> int:
        """Of equally narrow places it takes the last of those that lie in the fewest calls."""
        return min(places, key=lambda n: (self._crossing[n], self._places[n].depth, -n))

    def _is_impure(self, piece: int, but: Collection[str] = ()) -> bool:
        """Tells whether a piece is sure not to trace as a pure function, apart from these ops."""
        ops = ((place, self._ops[place].type) for place in self._ops_of(piece, piece + 1))
        allowed = ("ReadVariableOp", "ResourceGather", *but)
        return takes_plan(getattr(self._closed.get(piece), "layer", None)) or any(
            place in self._recording.custom_gradients
            or not (effects.effect_of(kind) is effects.Effect.PURE or kind in allowed)
            for place, kind in ops
        )

    def _stops_tiles(self, piece: int) -> bool:
        """Guesses where tiles end. The tiler still judges each block, and refuses what it must."""

        def mixes(op: tf.Operation) -> bool:
            return is_batch_statistic(op.type, op.inputs) or any(x in op.type for x in _NEIGHBOURS)

        return self._is_impure(piece) or self._has(mixes, piece, piece + 1)

    def _stops_space(self, piece: int) -> bool:
        """Does the same for tiles of space and time. Attention has better tiles of its own."""
        if _recurs(self._closed.get(piece)):
            return self._is_impure(piece, but=("While", "StatelessWhile"))
        attends = self._attends(piece) and self._has(_multiplies, piece, piece + 1)
        calls = (self._ops[n] for n in self._ops_of(piece, piece + 1))
        only_convolves = all(_convolves(op) for op in calls if op.type in _CALLS)
        return attends or self._is_impure(piece, but=_CALLS if only_convolves else ())

    def _given(self, piece: int) -> int:
        """Returns the size of the largest tensor that a piece takes from earlier ones."""
        ops = {self._ops[place] for place in self._ops_of(piece, piece + 1)}
        return max((self._size(x) for op in ops for x in op.inputs if x.op not in ops), default=0)

    def _widest(self, first: int, last: int) -> tf.Tensor | None:
        """Returns the largest tensor that is much larger than all that its piece is given.

        A product needs to widen less than other ops, and attention's softmax counts at any size.
        """
        wide = []
        for piece in range(first, last):
            ops, given = (
                map(self._ops.__getitem__, self._ops_of(piece, piece + 1)),
                self._given(piece),
            )
            for y in filter(self._size, (y for op in ops for y in op.outputs)):
                is_wide = 0 < given <= self._size(y) / (2 if _multiplies(y.op) else 4)
                if is_wide or (y.op.type == "Softmax" and y.shape.rank > 2):
                    wide.append(y)
        return max(wide, key=self._size, default=None)

    def _tileable(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """Yields the places at which each block that is worth tiling starts and ends."""
        if self._rules.least_tiled is None:
            return
        for stops, run in itertools.groupby(range(first, last), self._stops_tiles):
            pieces = list(run)
            if (
                stops
            ):  # An attention in here has tiles of its own, or the user learns why it has none.
                found = [(n, n + 1) for n in pieces if self._attends(n)]
            else:
                start, end = pieces[0], pieces[-1] + 1
                found = self._enclosed(self._joined_hills(start, end), start, end) or [(start, end)]
            yield from (span for span in found if self._is_worth_tiling(*span))

    def _attends(self, piece: int) -> bool:
        return self._has(lambda op: op.type == "Softmax", piece, piece + 1) or takes_plan(
            getattr(self._closed.get(piece), "layer", None)
        )

    def _is_worth_tiling(self, first: int, last: int) -> bool:
        ops = self._ops_of(first, last)
        largest = max((self._size(y) for n in ops for y in self._ops[n].outputs), default=0)
        if largest < (self._rules.least_tiled or 1) or not self._has(_multiplies, first, last):
            return False
        read = (self._recording.variables.get(self._ops[n].name) for n in ops)
        trained = weight_bytes([w for w in read if w is not None and w.trainable])
        if trained > max(
            self._made(ops), _SMALL_WEIGHTS
        ):  # Tiles hold all those gradients at once.
            return False
        attends = any(map(self._attends, range(first, last)))
        leaving = self._crossing[last] - self._crossing[first : last + 1].min()
        return attends or not self._rules.least_tiled or self._made(ops) > 2 * largest + 2 * leaving

    def _joined_hills(self, first: int, last: int) -> list[tuple[int, int]]:
        hills: list[tuple[int, int]] = []
        for piece in (n for n in range(first, last) if self._widest(n, n + 1) is not None):
            if hills:
                start, end = hills[-1]
                size = self._size(self._widest(start, end))
                rise = self._crossing[end : piece + 1].min() - self._crossing[start]
                if 3 * rise > size or self._given(piece) >= size:  # It has not narrowed yet.
                    hills[-1] = start, piece + 1
                    continue
            hills.append((piece, piece + 1))
        joined: list[tuple[int, int]] = []
        shapes: set[str] = set()
        for start, end in hills:
            shape = str(getattr(self._widest(start, end), "shape", ""))
            if not joined or (shape in shapes and not self._hands_on_bias(joined[-1], start, end)):
                joined.append((start, end))
                shapes.clear()
            joined[-1] = joined[-1][0], end
            shapes.add(shape)
        return joined

    def _hands_on_bias(self, earlier: tuple[int, int], first: int, last: int) -> bool:
        """Tells whether a stretch makes a term of a later hill's scores, as T5's first layer does.

        A cut between them would have to hold that term for every pair of positions.
        """
        pairs = list(getattr(self._widest(first, last), "shape", ()))[-2:]
        before, hill = ({self._ops[n] for n in self._ops_of(*x)} for x in (earlier, (first, last)))
        terms = (x for op in hill for x in op.inputs if x.op in before and (x.shape.rank or 0) > 3)
        return any(_bytes(x) and list(x.shape)[-2:] == pairs for x in terms)

    def _enclosed(
        self, cores: list[tuple[int, int]], first: int, last: int
    ) -> list[tuple[int, int]]:
        """Widens stretches to the narrowest places between them, and to like ones at both ends."""
        if not cores:
            return []
        gaps = (range(a[1], b[0] + 1) for a, b in itertools.pairwise(cores))
        cuts = [self._narrowest(gap) for gap in gaps]
        start = self._outer_cut(range(cores[0][0], first - 1, -1), cuts[:1])
        end = self._outer_cut(range(cores[-1][1], last + 1), cuts[-1:])
        return list(itertools.pairwise([start, *cuts, end]))

    def _outer_cut(self, outwards: range, like: list[int]) -> int:
        """Takes the nearest place as narrow, and in as few calls, as the cut `like`."""
        level = max(self._crossing[[*like, self._narrowest(outwards)]])
        depth = self._places[like[0]].depth if like else 0
        narrow = list(itertools.dropwhile(lambda n: self._crossing[n] > level, outwards))
        alike = itertools.takewhile(
            lambda n: self._crossing[n] == self._crossing[narrow[0]], narrow
        )
        return min(alike, key=lambda n: max(self._places[n].depth, depth))


def find_blocks(recording: Recording, rules: Rules) -> Partition:
    """Divides a recorded call into spans."""
    spans, root = tuple(_Finder(recording, rules).spans()), recording.root
    is_entered = spans == (Span(0, Role.ENTERED),)
    obstacle = (root.obstacle or EAGER) if is_entered else ""
    has_neighbours = _recurs(root) or any(map(_convolves, recording.ops))
    return Partition(spans, called_layers(recording), obstacle, has_neighbours)


def called_layers(recording: Recording) -> tuple[str, ...]:
    """Returns `Partition.layers` for a recording."""
    return tuple(type(call.layer).__name__ for call in recording.root.descendants())
