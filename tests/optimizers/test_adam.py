import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import AdamW8bit
from bigbird_ckpt.optimizers.adam import Adam, AdamW, AdamWeightDecay
from bigbird_ckpt.optimizers.registry import OPTIMIZERS
from bigbird_ckpt.recompute.runtime.memory import step_memory, tensor_bytes


def after(optimizer, start, gradients):
    variable = keras.Variable(start, dtype="float32", name="kernel")
    optimizer.build([variable])
    apply = tf.function(lambda gradient: optimizer.apply([gradient], [variable]))
    for gradient in gradients:
        apply(tf.constant(gradient, tf.float32))
    return variable.numpy()


@pytest.mark.parametrize("shape", [(5, 3), (300, 256)])  # the second is compiled
def test_adamw_and_adam_follow_their_formulas(shape):
    x, *gradients = np.random.default_rng(0).normal(size=(5, *shape))
    expected, mean, square = x, 0, 0
    for t, g in enumerate(gradients, 1):
        mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g**2
        step = mean / (1 - 0.9**t) / (np.sqrt(square / (1 - 0.999**t)) + 0.01)
        expected = expected - 0.1 * (step + 0.3 * expected)
    np.testing.assert_allclose(
        after(AdamW(0.1, 0.3, epsilon=0.01), x, gradients), expected, atol=2e-5
    )
    stock = after(keras.optimizers.Adam(0.1, epsilon=0.01), x, gradients)
    np.testing.assert_allclose(after(Adam(0.1, epsilon=0.01), x, gradients), stock, atol=1e-6)


@pytest.mark.parametrize("shape", [(64, 128), (67, 71)])
def test_8_bits_follow_32_for_rare_rows_and_gradients_of_any_size(shape):
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-4, 0, shape)
    gradients = (rng.normal(size=(400, *shape)) + rng.normal(size=shape)) * sizes
    gradients *= rng.random((400, shape[0], 1)) < np.linspace(0.02, 1, shape[0])[:, None]
    gradients[200:, :, ::2] *= 0.01  # which the mean square follows only slowly
    gradients[:, 0] = 0
    ours, exact = (
        after(kind(0.01, 0.0, beta_2=0.99, epsilon=1e-6), np.zeros(shape), gradients)
        for kind in (OPTIMIZERS["AdamW8bit"].make, AdamW)
    )
    assert np.linalg.norm(ours - exact) < 0.06 * np.linalg.norm(exact) and not ours[0].any()


@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("kind", [AdamWeightDecay, AdamW8bit])
def test_an_update_has_no_temporary_of_the_weights_size(kind):
    variable, optimizer = keras.Variable(np.ones((4096, 1024), "float32")), kind()
    optimizer.build([variable])
    gradient = tf.ones(variable.shape)
    update = tf.function(lambda gradient: optimizer.apply([gradient], [variable]))
    assert step_memory(lambda: update(gradient)) < tensor_bytes(gradient) / 4


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_registry_knows_the_size_of_each_state(name):
    optimizer = OPTIMIZERS[name].make(0.1)
    variables = [keras.Variable(np.ones(shape, "float32")) for shape in [(100, 70), (9,)]]
    optimizer.build(variables)
    held = sum(v.numpy().nbytes for v in optimizer.variables if len(v.shape))
    assert held == sum(OPTIMIZERS[name].state_bytes(v.shape) for v in variables)


@pytest.mark.slow
def test_8_bits_train_any_keras_model_on_replicas_and_are_saved(strategy, tmp_path):
    ids = np.arange(64).reshape(32, 2)
    with strategy.scope():
        layers = [keras.layers.Embedding(600, 128), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input([2]), *layers])
        model.compile(AdamW8bit(0.01), "mse")
    losses = model.fit(ids, ids[:, :1] % 3, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 5
    np.testing.assert_array_equal(*model.weights[0].value.values)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    for ours, theirs in zip(loaded.variables, model.optimizer.variables, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


def two_weights_after(optimizer, shape=(5, 3), excluded=None):
    rng = np.random.default_rng(0)
    variables = [keras.Variable(np.ones(shape, "float32"), name=n) for n in ("kernel", "bias")]
    if excluded:
        optimizer.exclude_from_weight_decay(**excluded(variables))
    for size in (1, 1, 0.01, 0.01):
        gradient = tf.constant(size * rng.normal(size=shape), tf.float32)
        optimizer.apply([gradient, gradient], variables)
    return [variable.numpy() for variable in variables]


@pytest.mark.parametrize(
    ("options", "excluded"),
    [
        ({}, None),
        ({"weight_decay": 0}, None),
        ({"weight_decay": 0.3, "epsilon": 0.1}, lambda _: {"var_names": ["^ker"]}),
        ({"weight_decay": 0.3, "clipnorm": 0.5}, lambda variables: {"var_list": variables[1:]}),
        ({"amsgrad": True, "beta_2": 0.5}, None),
        ({"gradient_accumulation_steps": 2, "use_ema": True, "weight_decay": 0.3}, None),
    ],
)
def test_8_bits_take_the_arguments_of_keras_adamw(options, excluded):
    restored = AdamW8bit.from_config(AdamW8bit(0.1, **options).get_config())
    ours, theirs = (
        two_weights_after(x, excluded=excluded)
        for x in (restored, keras.optimizers.AdamW(0.1, **options))
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_amsgrad_holds_for_quantized_state_too():
    ours, exact, without = (
        np.array(two_weights_after(kind(0.1, beta_2=0.5, amsgrad=amsgrad), (64, 65)))
        for kind, amsgrad in [(AdamW8bit, True), *((keras.optimizers.AdamW, x) for x in (1, 0))]
    )
    assert np.abs(ours - exact).mean() < np.abs(without - exact).mean() / 20


@pytest.mark.parametrize("kind", [AdamWeightDecay, AdamW])
def test_the_other_kinds_decay_once_and_only_what_keras_leaves(kind):
    np.testing.assert_equal(*map(two_weights_after, (kind(0.1, weight_decay=0.3), kind(0.1, 0.3))))
    excluded = two_weights_after(kind(0.1, 0.3), excluded=lambda _: {"var_names": ["kernel"]})
    np.testing.assert_equal(excluded, two_weights_after(kind(0.1, 0.0)))


def test_in_a_run_and_from_an_older_config_8_bits_are_our_adamw():
    stored = {"learning_rate": 0.1, "weight_decay": None, "weight_decay_rate": 0.3, "epsilon": 0.1}
    expected = two_weights_after(AdamW(0.1, 0.3, epsilon=0.1))
    older = AdamW8bit.from_config(stored | {"exclude_from_decay": ["bias"]})
    for optimizer in (older, OPTIMIZERS["AdamW8bit"].make(0.1, weight_decay_rate=0.3, epsilon=0.1)):
        np.testing.assert_equal(two_weights_after(optimizer), expected)
