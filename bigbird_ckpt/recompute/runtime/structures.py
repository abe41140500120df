"""Finding and exchanging the tensors in nested arguments and results."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.runtime.internals import tensor_id


def map_tensors(function: Callable[[tf.Tensor], tf.Tensor], structure: Any) -> Any:
    """Copies a structure with each tensor mapped. Variables and Python values stay as they are."""

    def leaf(value: Any) -> Any:
        if isinstance(value, tf.Tensor):
            return function(value)
        if isinstance(value, tf.RaggedTensor | tf.SparseTensor | tf.experimental.ExtensionType):
            parts = tf.nest.flatten(value, expand_composites=True)
            mapped = [function(part) for part in parts]
            if any(old is not new for old, new in zip(parts, mapped, strict=True)):
                return tf.nest.pack_sequence_as(value, mapped, expand_composites=True)
        elif isinstance(value, tf.IndexedSlices):
            # Calling `leaf` itself would make a reference cycle, which holds on to tensors.
            fields = (value.values, value.indices, value.dense_shape)
            return tf.IndexedSlices(*map_tensors(function, fields))
        return value

    return tf.nest.map_structure(leaf, structure)


def tensors_in(structure: Any) -> list[tf.Tensor]:
    """Lists the tensors of a structure, and of any dataclass in it, with repeats."""
    tensors: list[tf.Tensor] = []

    def note(tensor: tf.Tensor) -> tf.Tensor:
        tensors.append(tensor)
        return tensor

    for value in tf.nest.flatten(structure):
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            tensors += tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])
        else:
            map_tensors(note, value)
    return tensors


def by_id(tensors: Iterable[tf.Tensor]) -> dict[int, tf.Tensor]:
    """Returns the distinct tensors, in order."""
    return {tensor_id(tensor): tensor for tensor in tensors}
