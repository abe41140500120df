"""Any run of a stock dropout mask can be drawn alone."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt.recompute.tiling.dropout_runs import Mask

DTYPES = [tf.float16, tf.bfloat16, tf.float32, tf.float64]


@pytest.mark.slow
@pytest.mark.parametrize("like_xla, is_compiled", [(False, False), (False, True), (True, True)])
def test_a_run_is_that_part_of_the_whole_mask(like_xla, is_compiled):
    @tf.function(jit_compile=like_xla)
    def uniform(seed):
        state = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
        return state, [tf.random.stateless_uniform([2, 5, 7], seed, dtype=d) for d in DTYPES]

    @tf.function(jit_compile=is_compiled)
    def runs(state, rates, start):
        masks = (Mask(*state, rate, i % 2 == 1, like_xla) for i, rate in enumerate(rates))
        return [mask.runs(start[None], 30, is_aligned=False)[0] for mask in masks]

    @settings(max_examples=20)
    @given(st.integers(0, 40), st.integers(0, 2**31 - 1))
    def check(start, seed):
        state, wholes = uniform(tf.constant([seed, 1]))
        parts = [tf.reshape(whole, [-1])[start : start + 30] for whole in wholes]
        found = runs(state, [part[0] for part in parts], tf.constant(start, tf.int64))
        for i, (run, part) in enumerate(zip(found, parts, strict=True)):
            np.testing.assert_array_equal(run, part > part[0] if i % 2 else part >= part[0])

    check()
