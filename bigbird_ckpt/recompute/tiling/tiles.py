"""Running a function over a sequence one tile at a time, in both passes.

The forward pass keeps nothing from a tile. The backward pass recomputes each tile under its own
tape and adds up the gradients, so TensorFlow never differentiates the loop. Meant for use inside
`compiled_region`, where XLA updates the loop's buffers in place.
"""

import contextlib
import contextvars
import dataclasses
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.context_variables import holding
from bigbird_ckpt.recompute.runtime.gradients import attach_gradient
from bigbird_ckpt.recompute.runtime.tensor_types import Gradient, Index
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator, untransposed_products
from bigbird_ckpt.recompute.tiling.buckets import padded_to
from bigbird_ckpt.recompute.tiling.looping import add_gradient, repeat, unless_empty, zeros_after
from bigbird_ckpt.recompute.tiling.tile_sizes import CPU, larger

Tensors = dict[str, tf.Tensor]

_IS_UNTILED = contextvars.ContextVar("is_untiled", default=False)


@contextlib.contextmanager
def untiled() -> Iterator[None]:
    """Has tiled code that is traced in the block run whole, in ops that have every derivative."""
    with holding(_IS_UNTILED, True):
        yield


def is_untiled() -> bool:
    """Tells whether the caller is inside `untiled`."""
    return _IS_UNTILED.get()


@dataclasses.dataclass(frozen=True)
class Tile:
    """Where a tile lies: its first example and position. By default it is the whole batch."""

    example: Index = 0
    start: Index = 0
    examples: Index | None = None

    @property
    def is_whole(self) -> bool:
        """Whether it has all examples."""
        return self.examples is None

    @property
    def is_single(self) -> bool:
        """Whether it is known to lie within one example."""
        return isinstance(self.examples, int) and self.examples == 1

    def rows_of(self, per_example: tf.Tensor) -> tf.Tensor:
        """Returns the rows of a batch-major tensor that belong to this tile's examples."""
        if self.is_whole or self.is_single:
            return per_example if self.is_whole else tf.gather(per_example, [self.example])
        last = keras.ops.shape(per_example)[0] - 1  # which stands in for those that fill a tile up
        return tf.gather(per_example, tf.minimum(self.example + tf.range(self.examples), last))


class TileShape(NamedTuple):
    """The positions in a tile, and the most examples. A tile of several examples has them whole."""

    positions: Index
    examples: Index = 1


TileFunction = Callable[[Tile, Tensors, Tensors], Tensors]


def at_least_float32(dtype: tf.DType) -> tf.DType:
    """Returns the dtype in which to add up values of this one."""
    return dtype if dtype.size >= 4 else tf.float32


def check_tile_size(name: str, tile_size: Any) -> None:
    """Refuses anything but None or a positive whole number."""
    if tile_size is not None and not (
        isinstance(tile_size, numbers.Integral) and int(tile_size) > 0
    ):
        raise ValueError(f"{name} must be a whole number from 1, not {tile_size!r}.")


def fitted_tile(tokens: int, x: tf.Tensor, multiple: int = 1) -> TileShape:
    """Shapes a tile of about this many tokens of `x`, (batch, length, ...), with little padding.

    Its positions are a multiple of `multiple`. A small tile keeps its size at any length.
    """
    units = max(tokens // multiple, 1)
    if x.shape[1] is None and tokens <= CPU.rows:
        return TileShape(units * multiple)
    needed = larger(-(-keras.ops.shape(x)[1] // multiple), 1)
    fitted = -(-needed // -(-needed // units))
    return TileShape(fitted * multiple, larger(units // needed, 1))


def pad_to_multiple(x: tf.Tensor, multiple: Index, value: Any = 0, axis: int = 1) -> tf.Tensor:
    """Lengthens an axis to the next multiple."""
    length = keras.ops.shape(x)[axis]
    return padded_to(x, length + -length % multiple, axis, value)


def map_tiles(
    function: TileFunction,
    rows: Tensors,
    shared: Tensors,
    shape: TileShape | None,
    wanted: tf.Tensor | None = None,
    final_like: dict[str, str] | None = None,
    handed_on: Sequence[str] = (),
) -> Tensors:
    """Calls `function(tile, rows, shared)` on each tile and joins the results along axis 1.

    Args:
        function: Pure. Whatever needs a gradient must reach it through `rows` or `shared`.
        rows: Tensors of shape (batch, length, ...). A tile gets (examples, positions, ...).
        shared: Tensors that each tile sees whole. The gradient of one that is only read by
            `tf.gather` along axis 0 costs no more than the gathered rows.
        shape: Its positions divide the length. None makes one ordinary call on everything, and so
            does any shape inside `untiled`.
        wanted: Booleans (batch, length). A tile with none set is skipped and gives zeros.
        final_like: For results that a compiled region only returns, the entry of `rows` whose
            shape and dtype each has. Its backward pass then does not trace them at all.
        handed_on: Entries of `rows` to return as they are. The tiles' gradients are added to
            that of such a result in place, which saves a buffer of its size.

    The backward pass also skips each tile whose incoming gradient is all zero. An accelerator gives
    the same results, but does the work of skipped tiles too.
    """
    if shape is None or is_untiled():
        return function(Tile(), rows, shared) | {name: rows[name] for name in handed_on}
    batch, length = keras.ops.shape(next(iter(rows.values())))[:2]
    positions, examples = shape
    per_example, groups = length // positions, batch
    if spans := not Tile(examples=examples).is_single:
        groups = -(-batch // examples)
        examples = larger(-(-batch // larger(groups, 1)), 1)
    count = groups * per_example

    def split(x: tf.Tensor) -> tf.Tensor:
        """Gives each tile one row. XLA would copy a tensor that had an axis for one example."""
        x = padded_to(x, groups * examples, 0) if spans else x
        return tf.reshape(x, [count, examples * positions, *keras.ops.shape(x)[2:]])

    def join(x: tf.Tensor) -> tf.Tensor:
        _, size, *rest = keras.ops.shape(x)
        joined = tf.reshape(x, [groups * examples, per_example * size // examples, *rest])
        return joined[:batch] if spans else joined

    def run(index: tf.Tensor, tile_rows: Tensors, tile_shared: Tensors) -> Tensors:
        tile = Tile(index // per_example * examples, index % per_example * positions, examples)
        if not spans:
            return function(tile, tile_rows, tile_shared)
        return _with_rows(function(tile, _with_rows(tile_rows, examples), tile_shared), 1)

    active = tf.ones([count], tf.bool) if wanted is None else tf.reduce_any(split(wanted), 1)
    tiles = {name: split(x) for name, x in rows.items()}
    results = {name: tiles[row] for name, row in (final_like or {}).items()}
    if not (results and internals.is_recording()):
        with internals.stop_recording():
            results = _forward(run, tiles, shared, active, results)
    results |= {name: tiles[name] for name in handed_on}
    if internals.is_recording():
        names = list(results)
        sources = [*_floats(tiles).values(), *_floats(shared).values()]

        def backward(grads: list[Gradient]) -> list[tf.Tensor]:
            given = {
                n: tf.convert_to_tensor(g)
                for n, g in zip(names, grads, strict=True)
                if g is not None
            }
            so_far = {name: given.pop(name) for name in handed_on if name in given}
            return _backward(run, tiles, shared, active, given, so_far)

        with internals.stop_recording():
            detached = [tf.identity(y) for y in results.values()]
        outputs = attach_gradient(detached, sources, backward)
        results = dict(zip(names, outputs, strict=True))
    return {name: join(x) for name, x in results.items()}


def _floats(tensors: Tensors) -> Tensors:
    return {name: x for name, x in tensors.items() if x.dtype.is_floating}


def _with_rows(tensors: Tensors, count: Index) -> Tensors:
    """Shares the entries of the first two axes out among this many rows."""

    def reshaped(x: tf.Tensor) -> tf.Tensor:
        rows, length, *rest = keras.ops.shape(x)
        return tf.reshape(x, [count, rows * length // count, *rest])

    return {name: reshaped(x) for name, x in tensors.items()}


def _take(tiles: Tensors, index: tf.Tensor) -> Tensors:
    # With a slice, XLA would want the index, and all it comes from, as constants.
    return {name: tf.gather(x, [index]) for name, x in tiles.items()}


def _put(buffer: tf.Tensor, index: tf.Tensor, tile: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(buffer, [[index]], tile)


def _add_at(buffer: tf.Tensor, index: tf.Tensor, tile: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_add(buffer, [[index]], tile)


def _each_active(active: tf.Tensor, step: Callable[[tf.Tensor, Any], Any], state: Any) -> Any:
    """On an accelerator it visits all tiles: a loop of unknown length waits for the host.

    There a limit on the turns would hide the length from XLA too.
    """

    def loop() -> Any:
        if has_accelerator():
            return repeat(step, state, tf.size(active))
        order = tf.argsort(tf.cast(~active, tf.int32), stable=True)
        count = tf.reduce_sum(tf.cast(active, tf.int32))
        return repeat(
            lambda turn, carried: step(tf.gather(order, turn), carried),
            state,
            count,
            most_turns=tf.size(active),
        )

    return loop() if active.shape[0] else unless_empty(tf.size(active), loop, state)


def _zero_if_inactive(tensors: Tensors, active: tf.Tensor, index: tf.Tensor) -> Tensors:
    """Makes a tile that `_each_active` visits needlessly count as one that it skips."""
    if not has_accelerator():
        return tensors
    is_active = tf.gather(active, index)
    return {name: tf.where(is_active, x, tf.zeros([], x.dtype)) for name, x in tensors.items()}


def _forward(
    run: Callable[..., Tensors], tiles: Tensors, shared: Tensors, active: tf.Tensor, like: Tensors
) -> Tensors:
    count = keras.ops.shape(active)[0]
    sample = like or run(tf.constant(0), _take(tiles, 0), shared)  # XLA never computes it
    zeros = zeros_after(_floats(tiles).values())
    empty = {name: zeros([count, *keras.ops.shape(y)[1:]], y.dtype) for name, y in sample.items()}

    def step(index: tf.Tensor, buffers: Tensors) -> Tensors:
        results = _zero_if_inactive(run(index, _take(tiles, index), shared), active, index)
        return {name: _put(buffers[name], index, y) for name, y in results.items()}

    return _each_active(active, step, empty)


def _backward(
    run: Callable[..., Tensors],
    tiles: Tensors,
    shared: Tensors,
    active: tf.Tensor,
    grads: Tensors,
    so_far: Tensors,
) -> list[tf.Tensor]:
    """`so_far` holds the gradients that some of `tiles` have from their later uses."""
    moved = [tf.reduce_any(g != 0, list(range(1, g.shape.rank))) for g in grads.values()]

    def step(index: tf.Tensor, state: Any) -> Any:
        rows = _take(tiles, index)
        whole = {name: tf.identity(x) for name, x in shared.items()}
        sources = [*_floats(rows).values()], [*_floats(whole).values()]
        # This may be the backward pass of a loop inside another's, where all tapes are paused.
        with internals.recording(), tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            results = run(index, rows, whole)
        incoming = _zero_if_inactive(_take(grads, index), active, index)
        # A tape around this one would fail on the products that are exchanged for faster ones.
        with internals.stop_recording(), untransposed_products():
            d_rows, d_whole = tape.gradient(
                [results[n] for n in incoming], sources, [*incoming.values()]
            )
        return (
            [
                x if d is None else (_add_at if n in so_far else _put)(x, index, d)
                for n, x, d in zip(_floats(tiles), state[0], d_rows, strict=True)
            ],
            [add_gradient(total, d) for total, d in zip(state[1], d_whole, strict=True)],
        )

    floats = list(_floats(shared).values())
    zeros = zeros_after(grads.values())
    empty = (
        [
            so_far[name] if name in so_far else zeros(keras.ops.shape(x), x.dtype)
            for name, x in _floats(tiles).items()
        ],
        [zeros(keras.ops.shape(x), at_least_float32(x.dtype)) for x in floats],
    )
    d_tiles, totals = _each_active(active & tf.reduce_any(moved, 0), step, empty)
    return d_tiles + [tf.cast(total, x.dtype) for total, x in zip(totals, floats, strict=True)]
