"""Drawing only a tile's share of the random numbers behind a stock dropout mask.

TensorFlow's generator, Philox, turns each value of a counter into four words. So a run of entries
anywhere in a tensor follows from the counter at its start.
"""

import tensorflow as tf

_PHILOX = tf.random.Algorithm.PHILOX.value
_MANTISSA_BITS = {tf.float16: 10, tf.bfloat16: 7, tf.float32: 23, tf.float64: 52}


def uniform_run(
    state: list[tf.Tensor],
    dtype: tf.DType,
    start: tf.Tensor,
    count: int | tf.Tensor,
    is_aligned: bool,
    like_xla: bool,
) -> tf.Tensor:
    """Returns `count` entries of a flattened `tf.random.stateless_uniform`, from `start` on.

    Args:
        state: The key, the counter and the algorithm of the whole tensor.
        start: An int64 scalar.
        is_aligned: Whether `start` is known to be a multiple of 4.
        like_xla: Whether the whole tensor would be drawn in a compiled function, which makes other
            floats of the same words. It does not matter whether this call is compiled.
    """
    key, counter, algorithm = state
    words = 2 if dtype == tf.float64 else 1
    drawn = count if is_aligned else count + 3
    counter += tf.cast(tf.stack([start * words // 4, 0]), tf.uint64)
    if like_xla:
        run = tf.raw_ops.StatelessRandomUniformV2(
            shape=[drawn], key=key, counter=counter, alg=algorithm, dtype=dtype
        )
    else:
        bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[drawn * words], key=key, counter=counter, alg=_PHILOX, dtype=tf.int32
        )
        if words == 2:  # the first word is the high one
            bits = tf.bitcast(tf.reverse(tf.reshape(bits, [-1, 2]), [1]), tf.int64)
        scale = 2 ** _MANTISSA_BITS[dtype]
        run = tf.cast(tf.bitwise.bitwise_and(bits, scale - 1), dtype) * (1 / scale)
    return run if is_aligned else tf.slice(run, [tf.cast(start % (4 // words), tf.int32)], [count])
