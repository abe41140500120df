"""A policy on a user's own list of Keras layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import BudgetError, RecomputePolicy, get_recompute_context, recomputation_report
from bigbird_ckpt.recompute.runtime.memory import step_memory

X = np.random.default_rng(0).normal(size=(2, 12, 4)).astype("float32")


@keras.saving.register_keras_serializable("tests")
class Block(keras.layers.Layer):
    def build(self, shape):
        self.attention = keras.layers.MultiHeadAttention(1, 4, dropout=0.2)
        self.norm = keras.layers.LayerNormalization()
        self.mlp = keras.Sequential(
            [keras.layers.Dense(8, "gelu"), keras.layers.Dropout(0.3), keras.layers.Dense(4)],
            name="mlp",
        )
        self.attention.build(shape, shape)
        self.norm.build(shape)
        self.mlp.build(shape)

    def call(self, x, scale=1.0):
        return x + scale * self.mlp(self.norm(x + self.attention(x, x)))


def train(policy, make, *args, compiled=lambda f: f):
    keras.utils.set_random_seed(0)
    layers = [make() for _ in range(3)]
    for layer in layers:
        layer(X)

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch([x, *args])
            y = policy.apply(layers, x, *args, training=True)
            loss = tf.reduce_mean(tf.sin(y))
        return y, tape.gradient(loss, [x, *args, *(w for k in layers for w in k.weights)])

    return step(tf.constant(X)), step(tf.constant(X))


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy",
    [
        RecomputePolicy("full", method="uniform", num_layers=2),
        RecomputePolicy(
            "selective,full,none", modules="core_attn,mlp,layernorm", nested_groups=[2]
        ),
    ],
    ids=["uniform", "mix"],
)
def test_same_results(policy, assert_same):
    scale = tf.constant(0.5)
    plain = train(RecomputePolicy(), Block, scale)
    assert_same(train(policy, Block, scale, compiled=tf.function), plain)


def test_selective_recomputes_only_the_named_modules():
    replayed = set()

    class Spy(keras.layers.Layer):
        def call(self, x):
            if getattr(get_recompute_context(), "is_recomputing", False):
                replayed.add(self.name)
            return tf.tanh(x)

    class Pair(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.parts = [Spy(name="self_attn"), Spy(name="ffn")]

        def call(self, x):
            return self.parts[1](self.parts[0](x))

    train(RecomputePolicy("selective"), Pair)
    assert replayed == {"self_attn"}
    with pytest.raises(ValueError, match="has no layernorm"):
        train(RecomputePolicy(modules="layernorm"), Pair)


def test_tiled_layers_may_attend(uncompiled, assert_same):
    scale, tiled = tf.constant(0.5), RecomputePolicy(tile_size=5, method="block", num_layers=1)
    blocks = []

    def make():
        blocks.append(Block())
        return blocks[-1]

    assert_same(train(tiled, make, scale), train(RecomputePolicy(), Block, scale))
    assert [[r.attentions for r in recomputation_report(x)] for x in blocks] == [[1], [], []]


def test_functional_models_fit_and_reload(tmp_path, assert_same):
    def fit(policy):
        keras.utils.set_random_seed(0)
        inputs = keras.Input([12, 4])
        model = keras.Model(inputs, policy.apply([Block(name="a"), Block(name="b")], inputs))
        model.compile("sgd", "mse")
        model.fit(X, X, verbose=0, shuffle=False)
        return model

    policy = RecomputePolicy("full", method="block", num_layers=1)
    model = fit(policy)
    assert_same(model.get_weights(), fit(RecomputePolicy()).get_weights())
    assert model.weights[0].path.startswith("a/")
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.layers[1].policy == policy
    assert_same(loaded(X), model(X))


def test_a_mask_reaches_the_layers_of_a_functional_model(assert_same):
    layer, real = keras.layers.GRU(4, return_sequences=True), np.arange(12) < np.array([[12], [5]])
    inputs = [keras.Input([12, 4]), keras.Input([12], dtype="bool")]
    model = keras.Model(inputs, RecomputePolicy("full").apply([layer], inputs[0], mask=inputs[1]))
    assert_same(model([X, real]), layer(X, mask=real))


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
def test_a_budget_is_met():
    widths = (512, 512, 64)
    layers = [keras.Sequential([keras.layers.Dense(n, "tanh") for n in widths]) for _ in range(6)]
    x = tf.ones([4096, 64])

    def memory(policy):
        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(policy.apply(layers, x, training=True))
            return tape.gradient(loss, [w for layer in layers for w in layer.weights])

        return step_memory(lambda: step(x))

    with pytest.raises(BudgetError, match="smallest budget that would is"):
        memory(RecomputePolicy(memory_budget="1MiB"))
    assert memory(RecomputePolicy(memory_budget="70MiB")) <= 70 * 2**20 < memory(RecomputePolicy())
