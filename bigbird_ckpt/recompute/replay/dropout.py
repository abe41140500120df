"""Dropout whose mask depends only on a seed and each element's place.

Masks come from an integer hash of the coordinates. So they are the same inside and outside XLA,
and a tile of a tensor gets exactly its part of the whole tensor's mask.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.replay.context import get_recompute_context
from bigbird_ckpt.recompute.runtime.internals import unconverted
from bigbird_ckpt.recompute.runtime.ranks import current_ranks
from bigbird_ckpt.recompute.runtime.tensor_types import Index, TensorLike
from bigbird_ckpt.recompute.runtime.xla_tuning import materialized

_GOLDEN = 0x9E3779B9
_SALTS = (np.arange(1, 9, dtype=np.uint32) * np.uint32(_GOLDEN)).reshape(4, 2)


class _Origin(threading.local):
    first_example: tf.Tensor | None = None


_ORIGIN = _Origin()


@contextlib.contextmanager
def first_example(row: tf.Tensor | None) -> Iterator[None]:
    """Tells dropout that the batch is the part of a larger one that starts at this row.

    The row travels as a third entry of each seed, so the block must hold the backward pass too.
    """
    before, _ORIGIN.first_example = _ORIGIN.first_example, row
    try:
        yield
    finally:
        _ORIGIN.first_example = before


def _mix(bits: tf.Tensor) -> tf.Tensor:
    """Scrambles uint32 values one to one, with the constants of the MurmurHash3 finalizer."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, shift)) * factor
    return bits  # the usual last shift changes only low bits, which no threshold looks at


def _unstacked(bits: tf.Tensor) -> list[tf.Tensor]:
    """A GPU has no kernel that unstacks uint32."""
    return [tf.cast(row, tf.uint32) for row in tf.unstack(tf.cast(bits, tf.int64))]


def _random_bits(seed: tf.Tensor, shape: Sequence[Index], offsets: Sequence[Index]) -> tf.Tensor:
    if seed.shape == [3]:  # see `first_example`
        first, *rest = offsets or [0]
        seed, offsets = seed[:2], [first + tf.cast(seed[2], tf.int32), *rest]
    words = tf.reshape(tf.bitcast(tf.cast(seed, tf.int64), tf.uint32), [4, 1])
    lanes = _unstacked(_mix(_mix(words + _SALTS) + _SALTS))
    rows, columns = _unstacked(_mix(lanes[0] + lanes[1] + lanes[2] + lanes[3]))
    for axis, size in enumerate(shape):
        places = tf.range(size) + (offsets[axis] if axis < len(offsets) else 0)
        places = tf.cast(places, tf.uint32) * _GOLDEN
        if axis == len(shape) - 1:  # only this step works on as many values as the mask has
            rows, columns = materialized(rows), materialized(_mix(columns + places))
            return _mix(tf.bitwise.bitwise_xor(rows[..., None], columns))
        rows = _mix(rows[..., None] + places)
    return rows


def _check_rate(rate: float | tf.Tensor) -> None:
    if not 0 <= rate < 1:
        raise ValueError(f"A dropout rate must be at least 0 and below 1, not {rate!r}.")


def dropout_at(
    x: tf.Tensor,
    rate: float | tf.Tensor,
    seed: tf.Tensor | None,
    offsets: Sequence[Index] = (),
    noise_shape: Sequence[Index | None] | None = None,
) -> tf.Tensor:
    """Drops elements of `x`, a piece of a larger tensor that starts at `offsets`.

    With no seed, `x` is returned as it is.
    """
    if seed is None:
        return x
    shape = list(keras.ops.shape(x))
    if noise_shape is not None:
        wanted = tf.unstack(noise_shape) if tf.is_tensor(noise_shape) else list(noise_shape)
        skipped = len(shape) - len(wanted)
        if skipped < 0:
            raise ValueError(f"noise_shape {noise_shape} has more axes than the input {x.shape}.")
        wanted = [1] * skipped + wanted
        offsets = [
            at if want is None else at * tf.cast(tf.not_equal(want, 1), tf.int32)
            for at, want in zip(offsets, wanted, strict=False)
        ]
        shape = [have if want is None else want for have, want in zip(shape, wanted, strict=True)]
    rate = tf.cast(rate, tf.float32)
    threshold = tf.cast(rate * 2.0**24, tf.uint32) * 2**8
    keep = _random_bits(seed, shape, offsets) >= threshold
    scale = tf.cast(1.0 / (1.0 - rate), x.dtype)
    return tf.where(keep, x * scale, tf.zeros([], x.dtype))


@unconverted
def stateless_dropout(
    x: TensorLike,
    rate: float | tf.Tensor,
    seed: TensorLike | Sequence[int],
    noise_shape: Sequence[Index | None] | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Zeroes each element of `x` with probability `rate` and scales the rest to keep the mean.

    Args:
        x: A floating-point tensor of known rank.
        rate: A number or scalar tensor, at least 0 and below 1.
        seed: Two integers. The same seed gives the same mask, with or without XLA.
        noise_shape: The mask's shape, broadcast against `x`. None stands for `x`'s own size.
        name: A name scope for the ops.

    Raises:
        ValueError: `x` holds no floats or has no known rank, `seed` is not two integers, or `rate`
            is out of range.

    Example:
        >>> first, second = (stateless_dropout(tf.ones([64]), 0.5, seed=[1, 2]) for _ in range(2))
        >>> sorted(set(first.numpy().tolist())), bool(tf.reduce_all(first == second))
        ([0.0, 2.0], True)
    """
    with tf.name_scope(name or "stateless_dropout"):
        x = tf.convert_to_tensor(x)
        if not x.dtype.is_floating or x.shape.rank is None:
            raise ValueError(f"Dropout needs a floating-point tensor of known rank, not {x!r}.")
        pair = None if seed is None else tf.convert_to_tensor(seed, dtype_hint=tf.int64)
        if pair is None or not pair.dtype.is_integer or not pair.shape.is_compatible_with([2]):
            raise ValueError(f"seed must be two integers, such as [0, 1], not {seed!r}.")
        known_rate = tf.get_static_value(rate)
        if known_rate is not None:
            _check_rate(known_rate)
        return dropout_at(x, rate, pair, noise_shape=noise_shape)


@keras.saving.register_keras_serializable("bigbird_ckpt")
class RecomputingDropout(keras.layers.Layer):
    """Dropout that draws the same masks with any kind of recomputation, or with none.

    Masks differ between layers, calls and replicas. The count of calls is saved with the model.

    Args:
        rate: The share of elements to drop in training.
        noise_shape: The mask's shape, as in `stateless_dropout`.
        seed: An integer. By default it follows `keras.utils.set_random_seed`.
        force_recomputation: Refuse to train outside a recomputed region.
        **kwargs: The arguments of every Keras layer, such as `name`.

    Raises:
        ValueError: `rate` is not at least 0 and below 1, or the layer trains outside a region
            although it has `force_recomputation`.

    Example:
        >>> dropout, x = RecomputingDropout(0.5, seed=0), tf.ones([64])
        >>> sorted(set(dropout(x, training=True).numpy().tolist()))
        [0.0, 2.0]
        >>> bool(tf.reduce_all(dropout(x) == x))
        True
    """

    def __init__(
        self,
        rate: float,
        noise_shape: Sequence[int | None] | None = None,
        seed: int | None = None,
        force_recomputation: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        _check_rate(rate)
        self.rate = rate
        self.noise_shape = None if noise_shape is None else tuple(noise_shape)
        self.seed = seed
        self.force_recomputation = force_recomputation
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.supports_masking = True
        self.built = True

    def next_seed(self, training: bool | None) -> tf.Tensor | None:
        """Returns the seed of the next mask, for `dropout_at`; None if nothing is to be dropped."""
        if not training or self.rate == 0:
            return None
        if self.force_recomputation and get_recompute_context() is None:
            raise ValueError(
                f"Layer {self.name!r} has force_recomputation=True but trains outside a recomputed "
                "region. Wrap its caller in recompute_grad, or leave that argument out."
            )
        seed = tf.cast(self.seed_generator.next(), tf.int64)
        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            copy = tf.cast(replica, tf.int64) // current_ranks().size  # ranks share their masks
            seed += copy * tf.constant([2**32, 0], tf.int64)
        if _ORIGIN.first_example is not None:
            seed = tf.concat([seed, [tf.cast(_ORIGIN.first_example, tf.int64)]], 0)
        return seed

    @unconverted
    def call(self, inputs: Any, training: bool | None = None) -> Any:
        seed = self.next_seed(training)
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(dropout_at(inputs.flat_values, self.rate, seed))
        return dropout_at(inputs, self.rate, seed, noise_shape=self.noise_shape)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def save_own_variables(self, store: Any) -> None:
        store["seed_state"] = self.seed_generator.state

    def load_own_variables(self, store: Any) -> None:
        if "seed_state" in store.keys():  # noqa: SIM118 (a store is not a mapping)
            self.seed_generator.state.assign(np.asarray(store["seed_state"]))

    def get_config(self) -> dict[str, Any]:
        names = ("rate", "noise_shape", "seed", "force_recomputation")
        return super().get_config() | {name: getattr(self, name) for name in names}
