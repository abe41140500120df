import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt import RecomputingDropout, recompute_grad, stateless_dropout
from bigbird_ckpt.recompute.replay.dropout import dropout_at

ONES = tf.ones([4, 256, 256])


def kept(y):
    return np.asarray(y) != 0


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 0.9])
def test_rate_and_scale(rate):
    y = stateless_dropout(ONES, rate, [1, 2]).numpy()
    assert kept(y).mean() == pytest.approx(1 - rate, abs=0.004)
    np.testing.assert_allclose(y[kept(y)], 1 / (1 - rate), rtol=1e-5)


def test_neighbours_and_close_seeds_are_uncorrelated():
    def signs(*seed):
        return stateless_dropout(ONES, 0.5, seed).numpy() - 1

    mask = signs(1, 2)
    others = [np.roll(mask, shift, axis) for axis in range(3) for shift in (1, 2)]
    others += [signs(1, 3), signs(2, 2), signs(2, 1), signs(1 + 2**32, 2), mask.transpose(0, 2, 1)]
    others.append(others[2] * others[4] * np.roll(mask, (1, 1), (1, 2)))  # corners of a square
    assert max(abs((mask * other).mean()) for other in others) < 0.012


def test_same_mask_in_every_mode(compiled):
    signature = [tf.TensorSpec([None, None, 256]), tf.TensorSpec([2], tf.int64)]
    f = compiled(lambda x, seed: stateless_dropout(x, 0.3, seed), input_signature=signature)
    np.testing.assert_array_equal(kept(f(ONES, [5, 6])), kept(stateless_dropout(ONES, 0.3, [5, 6])))


@settings(max_examples=25)
@given(st.tuples(*[st.integers(0, 4)] * 3), st.sampled_from([None, (None, 1, None), (5,), (1, 1)]))
def test_a_piece_gets_its_part_of_the_mask(start, noise_shape):
    x, seed, (a, b, _) = tf.ones([5, 5, 5]), tf.constant([3, 4]), start
    whole = dropout_at(x, 0.5, seed, noise_shape=noise_shape)
    piece = dropout_at(x[a:, b:], 0.5, seed, (a, b), noise_shape)
    np.testing.assert_array_equal(piece, whole[a:, b:])


def test_noise_shape_is_broadcast():
    mask = kept(stateless_dropout(ONES, 0.5, [0, 0], noise_shape=[4, 1, None]))
    assert (mask == mask[:, :1]).all() and 0.4 < mask.mean() < 0.6


def test_masks_differ_between_layers_calls_and_steps(compiled):
    first, second = RecomputingDropout(0.5), RecomputingDropout(0.5)
    step = compiled(lambda: [layer(ONES, training=True) for layer in (first, first, second)])
    assert len({kept(y).tobytes() for y in step() + step()}) == 6
    np.testing.assert_array_equal(first(ONES), ONES)


def test_a_saved_model_goes_on_with_the_next_mask(tmp_path):
    model = keras.Sequential([keras.Input([256, 256]), RecomputingDropout(0.5)])
    model(ONES, training=True)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(ONES, training=True), model(ONES, training=True))


def test_force_recomputation():
    layer = RecomputingDropout(0.5, force_recomputation=True)
    with pytest.raises(ValueError, match="outside a recomputed region"):
        layer(ONES, training=True)
    assert not kept(recompute_grad(layer)(ONES, training=True)).all()


@pytest.mark.parametrize(
    "x, rate, seed, message",
    [
        (ONES, 1.0, [0, 0], "below 1"),
        (ONES, 0.5, None, "two integers"),
        ([1], 0.5, [0, 0], "floating"),
    ],
)
def test_bad_arguments(x, rate, seed, message):
    with pytest.raises(ValueError, match=message):
        stateless_dropout(x, rate, seed)
