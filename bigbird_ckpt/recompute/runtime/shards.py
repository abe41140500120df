"""Variables of which each tensor-parallel rank holds a slice. Files always hold them whole."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.runtime.ranks import Ranks, current_ranks

_ATTRIBUTE = "_bigbird_ckpt_split"
_LARGE = 2**25  # bytes


@dataclasses.dataclass(frozen=True)
class Sharding:
    """The axis along which a variable is cut into equal slices, and who holds them."""

    axis: int
    ranks: Ranks


def sharding_of(variable: Any) -> Sharding | None:
    """Returns None for a variable that every rank has whole."""
    return getattr(variable, _ATTRIBUTE, None)


def add_weight(
    layer: keras.layers.Layer, name: str, shape: Sequence[int], initializer: Any, axis: int | None
) -> keras.Variable:
    """Adds a weight that is split along `axis`. It starts as it would on one device."""
    ranks = current_ranks()
    if axis is None or ranks.size == 1:
        return layer.add_weight(shape=shape, initializer=initializer, name=name)
    slice_shape = [size // ranks.size if i == axis else size for i, size in enumerate(shape)]
    variable = layer.add_weight(shape=slice_shape, initializer="zeros", name=name)
    setattr(variable, _ATTRIBUTE, Sharding(axis, ranks))
    assign_whole(variable, np.asarray(keras.initializers.get(initializer)(shape, variable.dtype)))
    return variable


def shard_slots(optimizer: keras.optimizers.Optimizer, weights: Sequence[keras.Variable]) -> None:
    """Notes how the optimizer's state is split, which follows from the weights."""
    slots = {variable.name: variable for variable in optimizer.variables}
    for weight in weights:
        if (sharding := sharding_of(weight)) is not None:
            stem, cut = weight.path.replace("/", "_"), sharding.axis
            axes = {"momentum": cut, "velocity": cut, ("rows", "columns")[cut]: 0}
            for end, axis in axes.items():
                if f"{stem}_{end}" in slots:
                    setattr(slots[f"{stem}_{end}"], _ATTRIBUTE, Sharding(axis, sharding.ranks))


def whole_shape(variable: keras.Variable) -> tuple[int, ...]:
    """Returns the shape that the variable has on one device."""
    shape = list(variable.shape)
    if sharding := sharding_of(variable):
        shape[sharding.axis] *= sharding.ranks.size
    return tuple(shape)


def _local(variable: keras.Variable) -> Sequence[tf.Variable]:
    return getattr(variable.value, "values", [variable.value])


def assign_whole(variable: keras.Variable, value: np.ndarray) -> None:
    """Gives each of this process's ranks its slice of `value`."""
    sharding = sharding_of(variable)
    if sharding is None and value.nbytes >= _LARGE and len(_local(variable)) == 1:
        # TensorFlow copies the array, so the old value goes first, or there would be three.
        for new in (np.zeros(0, variable.dtype), value.astype(variable.dtype, copy=False)):
            tf.raw_ops.AssignVariableOp(resource=_local(variable)[0].handle, value=tf.constant(new))
        return
    if sharding is None:
        variable.assign(value)
        return
    slices = np.split(value.astype(variable.dtype), sharding.ranks.size, sharding.axis)
    for replica, component in enumerate(_local(variable), sharding.ranks.first):
        with tf.device(component.device):
            component.assign(slices[replica % len(slices)])


def gather(strategy: tf.distribute.Strategy, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Joins equal arrays, one from each device of each worker, along axis 0. All must call."""
    tensors = [tf.constant(array) for array in arrays]
    return _gathering(strategy, tf.TensorSpec.from_tensor(tensors[0]))(*tensors).numpy()


@functools.cache  # called eagerly, the strategy would trace a new function each time
def _gathering(strategy: tf.distribute.Strategy, spec: tf.TensorSpec) -> Callable[..., tf.Tensor]:
    def joined(*tensors: tf.Tensor) -> tf.Tensor:
        each = iter(tensors)
        per_replica = strategy.experimental_distribute_values_from_function(lambda _: next(each))
        return strategy.gather(strategy.run(tf.identity, [per_replica]), 0)

    specs = [spec] * len(strategy.extended.worker_devices)
    return tf.function(joined, autograph=False).get_concrete_function(*specs)


def read_whole(variable: keras.Variable) -> np.ndarray:
    """Joins the slices. Where a group spans workers, all workers must call this together."""
    sharding = sharding_of(variable)
    if sharding is None:
        return np.asarray(variable.numpy())
    slices, size = [part.numpy() for part in _local(variable)], sharding.ranks.size
    if len(slices) % size:
        slices = list(gather(variable.value.distribute_strategy, [part[None] for part in slices]))
    return np.concatenate(slices[:size], sharding.axis)
