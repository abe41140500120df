"""Tiled recomputation for any layer that treats each position by itself."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.layers.wrapper import TransparentWrapper
from bigbird_ckpt.recompute.replay.context import may_recompute
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout, tile_origin
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.gradients import RecomputeError
from bigbird_ckpt.recompute.runtime.internals import get_keras_mask, set_keras_mask, stored_value
from bigbird_ckpt.recompute.tiling.compiled import CompiledRegion
from bigbird_ckpt.recompute.tiling.tiles import (
    Tensors,
    Tile,
    check_tile_size,
    default_tile_size,
    fit_tile_size,
    map_tiles,
    pad_to_multiple,
)


def _call_tile(
    layer: keras.layers.Layer, training: Any, tile: Tile, rows: Tensors, values: Tensors
) -> tuple[tf.Tensor, keras.StatelessScope]:
    """Calls the layer with tensors in place of its variables."""
    x = tf.identity(rows["x"])
    set_keras_mask(x, rows.get("mask"))
    mapping = [(variable, values[str(index)]) for index, variable in enumerate(layer.variables)]
    scope = keras.StatelessScope(mapping, collect_losses=True, initialize_variables=False)
    with internals.keras_scopes([None] * 3), scope, tile_origin((tile.example, tile.start)):
        return layer(x, training=training), scope


def _apply(
    call: Callable[..., Any], tile_size: int, inputs: Tensors, weights: Tensors, constants: Tensors
) -> tf.Tensor:
    x, shared = inputs["x"], weights | constants
    size = fit_tile_size(tile_size, x.shape[1])
    rows = {"x": x} | ({"mask": shared.pop("mask")} if "mask" in shared else {})
    # The last position fills the last tile. Zeros might make NaN, which would reach the weights.
    length = keras.ops.shape(x)[1]
    if x.shape[1] is None or length % size:
        places = pad_to_multiple(tf.range(length), size, length - 1, axis=0)
        rows = {name: tf.gather(row, places, axis=1) for name, row in rows.items()}
    y = map_tiles(lambda *tile: {"y": call(*tile)[0]}, rows, shared, size)["y"]
    return y if rows["x"] is x else y[:, :length]


def _probe(layer: keras.layers.Layer, training: Any, x: tf.Tensor, length: int) -> dict[int, Any]:
    """Tries the layer on random input, whole and in pieces. Returns how far each seed advances."""

    def refuse(
        cause: str, remedy: str = "Use Recompute(layer), which takes any layer."
    ) -> NoReturn:
        raise RecomputeError(f"Cannot tile layer {layer.name!r}: {cause}. {remedy}")

    shape = [2, length, *[size or 3 for size in x.shape[2:]]]
    numbers = np.random.default_rng(0).uniform(0, 2, shape)
    sample = tf.cast(numbers if x.dtype.is_floating else numbers.astype(int), x.dtype)
    values = {str(index): stored_value(v) for index, v in enumerate(layer.variables)}
    whole, scope = _call_tile(layer, training, Tile(), {"x": sample}, values)
    if not isinstance(whole, tf.Tensor) or whole.shape[:2] != shape[:2]:
        refuse("it does not return one tensor of shape (batch, length, ...)")
    if internals.get_keras_logits(whole) is not None:
        cause = "it ends in a softmax or sigmoid, whose logits Keras' losses would no longer find"
        refuse(cause, "Use that activation after the tiled layer, or else Recompute(layer).")
    if scope.losses:
        refuse("it adds a loss, which each tile would add again")
    dropouts = [
        d for d in (layer, *internals.sublayers(layer)) if isinstance(d, RecomputingDropout)
    ]
    steps = {}
    for index, variable in enumerate(layer.variables):
        before, now = values[str(index)], scope.get_current_value(variable)
        if any(variable is dropout.seed_generator.state for dropout in dropouts):
            steps[index] = (now - before).numpy()
        elif now is not before and variable.name == "seed_generator_state":
            cause = f"the random numbers of {variable.path!r} depend on the input's whole shape"
            refuse(cause, "Use RecomputingDropout, or else Recompute(layer).")
        elif now is not before:
            refuse(f"it updates {variable.path!r}, which each tile would update again")
    for start, end in ((0, length // 2), (length // 2, length)):
        piece, _ = _call_tile(layer, training, Tile(1, start), {"x": sample[1:, start:end]}, values)
        got, expected = (tf.cast(y, tf.float32).numpy() for y in (piece, whole[1:, start:end]))
        allowed = (3e-2 if whole.dtype.size < 4 else 1e-4) * np.abs(np.nan_to_num(expected)).max()
        if got.shape != expected.shape or not np.allclose(
            got, expected, 0, allowed, equal_nan=True
        ):
            refuse("its result at a position depends on other positions, on the place or on chance")
    return steps


class _Programs:
    """The compiled regions of one layer, out of sight of Keras' attribute tracking."""

    def __init__(self) -> None:
        self.found: dict[Any, tuple[CompiledRegion, dict[int, Any]]] = {}


@keras.saving.register_keras_serializable("bigbird_ckpt")
class Tiled(TransparentWrapper):
    """Computes and recomputes a position-wise layer one tile of the sequence at a time.

    The layer takes and returns one tensor of shape (batch, length, ...), and is compiled by XLA.
    For dropout it must use `RecomputingDropout`. A trial on random input refuses a layer that
    mixes positions, updates state or adds losses. Weights and files are as under `Recompute`.

    Args:
        layer: Typically a feed-forward block.
        tile_size: Positions at a time. The default suits the device. Results do not depend on it.

    Example:
        >>> block = keras.Sequential([keras.layers.Dense(64, "gelu"), keras.layers.Dense(8)])
        >>> tuple(Tiled(block, tile_size=16)(tf.ones([2, 100, 8])).shape)
        (2, 100, 8)
    """

    def __init__(
        self, layer: keras.layers.Layer, tile_size: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(layer, **kwargs)
        check_tile_size("tile_size", tile_size)
        self.tile_size = tile_size
        self._programs = _Programs()

    @internals.unconverted
    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        layer = self.wrapped
        x = tf.convert_to_tensor(inputs) if isinstance(inputs, np.ndarray) else inputs
        if not isinstance(x, tf.Tensor) or (x.shape.rank or 0) < 2:
            raise ValueError(f"Tiled needs one tensor of shape (batch, length, ...), not {x!r}.")
        if not may_recompute() or 0 in x.shape[:2].as_list():
            return layer(x, training=training)
        if not layer.built:  # with no length, which a sequential model would hold on to
            symbolic = keras.KerasTensor((None, None, *x.shape[2:]), x.dtype.name)
            with tf.init_scope():  # the trial needs the weights' values
                internals.unrecorded_symbolic_call(layer, [symbolic], {})
        region, steps = self._program(x, training)
        variables, mask = layer.variables, get_keras_mask(x)
        values = {str(index): stored_value(v) for index, v in enumerate(variables)}
        weights = {name: value for name, value in values.items() if value.dtype.is_floating}
        constants = {name: value for name, value in values.items() if name not in weights}
        y = region({"x": x}, weights, constants if mask is None else constants | {"mask": mask})
        for index, step in steps.items():
            variables[index].assign(values[str(index)] + step)
        if layer.supports_masking:
            set_keras_mask(y, layer.compute_mask(x, mask))
        return y

    def _program(self, x: tf.Tensor, training: Any) -> tuple[CompiledRegion, dict[int, Any]]:
        layer, size = self.wrapped, self.tile_size or default_tile_size()
        key = (training, size, tuple(x.shape[2:]), x.dtype, *map(id, layer.variables))
        if key not in self._programs.found:
            with tf.init_scope(), hooks.suspended(), internals.stop_recording():
                steps = _probe(layer, training, x, 2 * size)
            call = functools.partial(_call_tile, layer, training)
            self._programs.found[key] = (
                CompiledRegion(lambda *all_: _apply(call, size, *all_)),
                steps,
            )
        return self._programs.found[key]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"tile_size": self.tile_size}
