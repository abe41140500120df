"""Tiled recomputation for any layer that treats each position by itself."""

import warnings
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import NotTileable
from bigbird_ckpt.recompute.graphs.stages import divide_by_position
from bigbird_ckpt.recompute.graphs.tracing import Opaque, Trace, trace
from bigbird_ckpt.recompute.layers.wrapper import TransparentWrapper
from bigbird_ckpt.recompute.replay.context import may_recompute
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout
from bigbird_ckpt.recompute.replay.region import run_region
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.gradients import RecomputeError
from bigbird_ckpt.recompute.tiling.blocks import program_for
from bigbird_ckpt.recompute.tiling.tiles import check_tile_size

_ANY_LAYER = "Recompute(layer, granularity='tiled'), which takes any layer."


def _refuse(layer: keras.layers.Layer, cause: str, remedy: str = f"Use {_ANY_LAYER}") -> NoReturn:
    raise RecomputeError(f"Cannot tile layer {layer.name!r}: {cause}. {remedy}") from None


def _check_call(layer: keras.layers.Layer, x: tf.Tensor, traced: Trace) -> None:
    """Refuses a call that does more than map each position to a result."""
    y = traced.result
    if not isinstance(y, tf.Tensor) or not y.shape[:2].is_compatible_with(x.shape[:2]):
        _refuse(layer, "it does not return one tensor of shape (batch, length, ...)")
    if internals.get_keras_logits(y) is not None:
        cause = "it ends in a softmax or sigmoid, whose logits Keras' losses would no longer find"
        _refuse(layer, cause, f"Use that activation after the tiled layer, or else {_ANY_LAYER}")
    if traced.losses:
        _refuse(layer, "it adds a loss over all positions")
    inner = (layer, *internals.sublayers(layer))
    seeds = {id(d.seed_generator.state) for d in inner if isinstance(d, RecomputingDropout)}
    for variable in (variable for variable, _ in traced.updates if id(variable) not in seeds):
        if variable.name == "seed_generator_state":
            cause = f"the random numbers of {variable.path!r} depend on the input's whole shape"
            _refuse(layer, cause, f"Use RecomputingDropout, or else {_ANY_LAYER}")
        _refuse(layer, f"it updates {variable.path!r} from all positions")


@keras.saving.register_keras_serializable("bigbird_ckpt")
class Tiled(TransparentWrapper):
    """Computes and recomputes a position-wise layer one tile of the sequence at a time.

    The layer takes and returns one tensor of shape (batch, length, ...). For dropout it must use
    `RecomputingDropout`. A layer whose traced ops mix positions, update state or add losses is
    refused, whatever its weights are. One whose ops cannot be followed, because of a custom
    gradient or a loop, is recomputed whole with a warning. Weights and files are as under
    `Recompute`.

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

    @internals.unconverted
    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        layer = self.wrapped
        x = tf.convert_to_tensor(inputs) if isinstance(inputs, np.ndarray) else inputs
        if not isinstance(x, tf.Tensor) or (x.shape.rank or 0) < 2:
            raise ValueError(f"Tiled needs one tensor of shape (batch, length, ...), not {x!r}.")
        if not may_recompute() or 0 in x.shape[:2].as_list() or internals.in_symbolic_call():
            return layer(x, training=training)
        if not layer.built:  # with no length, which a sequential model would hold on to
            symbolic = keras.KerasTensor((None, None, *x.shape[2:]), x.dtype.name)
            internals.unrecorded_symbolic_call(layer, [symbolic], {})
        name, kwargs = f"layer {layer.name!r}", {"training": training}
        try:
            with trace(layer, [x], kwargs, [layer]) as traced:
                _check_call(layer, x, traced)
                program = program_for(traced, divide_by_position, self.tile_size, self, name)
        except Opaque as obstacle:
            warnings.warn(f"Tiled recomputes {name} whole, because {obstacle}.", stacklevel=2)
            return run_region(layer, [x], kwargs, name)
        except NotTileable as obstacle:
            _refuse(layer, str(obstacle))
        return traced.finish(program(traced.values))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"tile_size": self.tile_size}
