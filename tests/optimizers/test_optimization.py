import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt.core import flags, optimization


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 30), st.integers(0, 30), st.integers(0, 40))
def test_schedule(total, warmup, step):
    expected = 0.5 * (step / warmup if step < warmup else max(0, 1 - step / total))
    schedule = optimization.get_linear_warmup_linear_decay_lr(0.5, total, warmup)
    assert float(schedule(step)) == pytest.approx(expected, abs=1e-6)


@given(st.integers(1, 1024), st.integers(1, 30), st.integers(0, 90))
def test_inverse_square_root_schedule(width, warmup, step):
    expected = 0.32 * min(1, step / warmup) / np.sqrt(width * max(step, warmup))
    schedule = optimization.get_linear_warmup_rsqrt_decay_lr(0.32, width, warmup)
    assert float(schedule(step)) == pytest.approx(expected, rel=1e-5)


def test_without_a_warm_up_the_first_rate_is_finite():
    schedule = optimization.LinearWarmupRsqrtDecay(1, 4, 0)
    assert [float(schedule(step)) for step in (0, 1, 4)] == pytest.approx([0.5, 0.5, 0.25])


def adafactor_by_the_paper(x, gradients, rate):
    """Algorithms 4 and 5 of Shazeer and Stern, in float64."""
    rows = columns = squares = 0
    for t, g in enumerate(gradients, 1):
        past, square = 1 - t**-0.8, g**2 + 1e-30
        if x.ndim < 2:
            squares = past * squares + (1 - past) * square
        else:
            rows = past * rows + (1 - past) * square.sum(-1, keepdims=True)
            columns = past * columns + (1 - past) * square.sum(-2, keepdims=True)
            squares = rows * columns / rows.sum(-2, keepdims=True)
        update = g / np.sqrt(squares)
        update /= max(1, np.sqrt(np.mean(update**2)))
        x = x - rate * max(1e-3, np.sqrt(np.mean(x**2))) * update
    return x


@pytest.mark.parametrize("jit_compile", [False, True])
def test_adafactor_follows_the_paper(jit_compile):
    rng = np.random.default_rng(0)
    starts = [np.zeros(3), rng.normal(size=()), rng.normal(size=(5, 3)), rng.normal(size=(2, 3, 4))]
    # A jump in size is clipped. A table's unused row must stay as it is beside very large ones.
    history = [[size * rng.normal(size=x.shape) for size in (1, 0.1, 1e6, 1)] for x in starts]
    for gradient in history[2]:
        gradient[0] = 0
    variables = [keras.Variable(x, dtype="float32") for x in starts]
    optimizer = optimization.Adafactor(0.8)  # more than the 1 / sqrt(step) that Keras' allows
    optimizer.build(variables)
    apply = tf.function(lambda given: optimizer.apply(given, variables), jit_compile=jit_compile)
    for gradients in zip(*history, strict=True):
        apply([tf.constant(g, tf.float32) for g in gradients])
    for variable, start, gradients in zip(variables, starts, history, strict=True):
        expected = adafactor_by_the_paper(start, gradients, 0.8)
        np.testing.assert_allclose(variable.numpy(), expected, rtol=1e-3, atol=1e-6)


def test_adafactor_keeps_only_rows_and_columns_and_is_saved(tmp_path):
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(40, 30)])
    schedule = optimization.LinearWarmupRsqrtDecay(0.3, 30, 0)
    model.compile(optimization.Adafactor(schedule, clip_threshold=2), "mse")
    model.train_on_batch(np.arange(4), np.ones((4, 30)))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert loaded.get_config() == model.optimizer.get_config()
    assert [tuple(v.shape) for v in loaded.variables] == [(), (40,), (30,)]
    np.testing.assert_array_equal(loaded.variables[1], model.optimizer.variables[1])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_adam_weight_decay_follows_its_formula(jit_compile):
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(3, 4))
    with keras.name_scope("LayerNorm"):
        gamma = keras.Variable(expected[0], dtype="float32", name="gamma")
    bias = keras.Variable(expected[1], dtype="float32", name="bias")
    kernel = keras.Variable(expected[2], dtype="float32", name="kernel")
    variables, decay = [gamma, bias, kernel], np.array([[0], [0], [0.01]])
    schedule = optimization.LinearWarmupLinearDecay(0.1, 10, 2)
    optimizer = optimization.get_optimizer(flags.defaults(), schedule)
    optimizer.build(variables)
    apply = tf.function(
        lambda gradients: optimizer.apply(tf.unstack(gradients), variables), jit_compile=jit_compile
    )
    m = v = 0
    for rate in [0, 0.05, 0.08, 0.07]:
        gradients = rng.normal(size=(3, 4))
        apply(tf.constant(gradients, tf.float32))
        m, v = 0.9 * m + 0.1 * gradients, 0.999 * v + 0.001 * gradients**2
        expected = expected - rate * (m / (np.sqrt(v) + 1e-6) + decay * expected)
    np.testing.assert_allclose([x.numpy() for x in variables], expected, atol=1e-5)


def test_a_model_with_sparse_gradients_fits_and_its_optimizer_is_saved(tmp_path):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(4, 1)])
    schedule = optimization.LinearWarmupLinearDecay(0.02, 100, 2)
    model.compile(optimization.AdamWeightDecay(schedule, weight_decay_rate=0.2), "mse")
    losses = model.fit(np.arange(4), np.ones((4, 1)), epochs=15, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 10
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert loaded.get_config() == model.optimizer.get_config()
    assert int(loaded.iterations) == 15


@pytest.mark.parametrize("name", ["AdamWeightDecay", "Adafactor", "Adam", "SGD"])
def test_optimizers_by_name(name):
    optimizer = optimization.get_optimizer(flags.defaults() | {"optimizer": name}, 0.1)
    assert type(optimizer).__name__ == name
