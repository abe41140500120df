"""Drawing only a tile's share of a stock dropout mask.

Stock dropout compares `tf.random.stateless_uniform` with its rate. The generator behind that,
Philox-4x32-10 (Salmon et al., 2011), turns each value of a counter into four words. So a run of
entries anywhere in the mask follows from the counter at its start.
"""

import dataclasses
from collections.abc import Callable

import keras
import tensorflow as tf
from tensorflow import bitwise

from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.placement import for_device, uses_gpu_kernels

_MANTISSA_BITS = {tf.float16: 10, tf.bfloat16: 7, tf.float32: 23, tf.float64: 52}
_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
_WORD = 2**32 - 1


@dataclasses.dataclass
class Mask:
    """Whether each entry of a flattened `tf.random.stateless_uniform` reaches a rate.

    Attributes:
        key, counter: The generator's state for the whole tensor.
        rate: A scalar of the uniform numbers' dtype.
        is_strict: Whether an entry must exceed the rate.
        like_xla: Whether the whole tensor would be drawn in a compiled function, which makes other
            floats of the same words. Where the run itself is drawn makes no difference.
    """

    key: tf.Tensor
    counter: tf.Tensor
    rate: tf.Tensor
    is_strict: bool
    like_xla: bool

    def runs(self, starts: tf.Tensor, count: int | tf.Tensor, is_aligned: bool) -> tf.Tensor:
        """Returns `count` entries from each int64 start. 4 divides them if `is_aligned`."""
        per_counter = 2 if self.rate.dtype == tf.float64 else 4
        counters = (count + (3 if is_aligned else 6)) // per_counter
        firsts, rows = starts // per_counter, keras.ops.shape(starts)[0]
        if internals.in_xla_context() and per_counter == 4:
            reached = _fused_comparisons(self._words(firsts, counters), self._comparison())
        else:
            words = self._drawn(firsts, counters)
            if per_counter == 2:
                pairs = tf.reshape(words, [-1, 2])
                words = tf.bitcast(pairs if self.like_xla else pairs[:, ::-1], tf.int64)
            reached = self._comparison()(words)
        reached = tf.reshape(reached, [rows, counters * per_counter])
        run = reached[:, :count]
        for skipped in () if is_aligned else range(1, per_counter):
            is_skipped = tf.equal(starts % per_counter, skipped)[:, None]
            run = tf.where(is_skipped, reached[:, skipped : skipped + count], run)
        return run

    def _drawn(self, firsts: tf.Tensor, counters: int | tf.Tensor) -> tf.Tensor:
        """Returns the words of all runs in 32 bits. TensorFlow's own op draws only a single run."""
        dtype = _word_dtype()
        if firsts.shape != [1]:
            return tf.stack([tf.cast(x, dtype) for x in self._words(firsts, counters)], -1)
        return tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[4 * counters],
            key=self.key,
            counter=self.counter + tf.cast(tf.stack([firsts[0], 0]), tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            dtype=dtype,
        )

    def _words(self, firsts: tf.Tensor, counters: int | tf.Tensor) -> list[tf.Tensor]:
        """Runs Philox on `counters` counters from each of `firsts`, and returns the four words."""

        def halves(x: tf.Tensor) -> list[tf.Tensor]:
            return [bitwise.bitwise_and(x, _WORD), bitwise.right_shift(x, 32)]

        steps = tf.range(for_device(counters))
        offsets = firsts[:, None] + tf.cast(steps, tf.int64)
        words = halves(self.counter[0] + tf.cast(offsets, tf.uint64)) + halves(self.counter[1])
        keys, xor = halves(self.key[0]), bitwise.bitwise_xor
        for _ in range(_ROUNDS):
            (low_0, high_0), (low_2, high_2) = (
                halves(words[2 * i] * _MULTIPLIERS[i]) for i in (0, 1)
            )
            mixed = [xor(xor(high_2, words[1]), keys[0]), xor(xor(high_0, words[3]), keys[1])]
            words = [mixed[0], low_2, mixed[1], low_0]
            keys = [
                bitwise.bitwise_and(k + step, _WORD)
                for k, step in zip(keys, _KEY_STEPS, strict=True)
            ]
        return words

    def _comparison(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """Returns the test on a random word. A uniform float is some of its bits, scaled."""
        dtype = self.rate.dtype
        bits, integer = _MANTISSA_BITS[dtype], tf.int64 if dtype == tf.float64 else _word_dtype()
        lowest = -(2.0 ** -(bits + 1)) if integer.is_unsigned else -1  # Every word exceeds both.
        scaled = tf.clip_by_value(tf.cast(self.rate, tf.float64), lowest, 1) * 2.0**bits
        least = tf.cast(tf.floor(scaled) + 1 if self.is_strict else tf.math.ceil(scaled), integer)

        def reaches(words: tf.Tensor) -> tf.Tensor:
            if self.like_xla and dtype != tf.float16:  # the high bits, and otherwise the low ones
                words = bitwise.right_shift(words, 8 * integer.size - bits)
            return bitwise.bitwise_and(words, 2**bits - 1) >= least

        return reaches


def _word_dtype() -> tf.DType:
    return tf.uint32 if uses_gpu_kernels() else tf.int32


def _fused_comparisons(
    words: list[tf.Tensor], reaches: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """Makes Philox one vectorized loop that stores a byte for each word.

    XLA's own Philox stores the words themselves, and takes several times as long.
    """
    flags = (tf.where(reaches(tf.cast(x, tf.int32)), 256**i, 0) for i, x in enumerate(words))
    return tf.reshape(tf.bitcast(internals.optimization_barrier(sum(flags)), tf.uint8), [-1]) > 0
