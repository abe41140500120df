"""Megatron's options on models that exist, and the models that are refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb
from bigbird_ckpt import RecomputePolicy

X = np.random.default_rng(0).normal(size=(2, 6, 4)).astype("float32")
REPLAYED = []


@keras.saving.register_keras_serializable("policy_tests")
class Spy(layers.Layer):
    """Notes the number of its block whenever it is replayed."""

    def __init__(self, number, **kwargs):
        super().__init__(**kwargs)
        self.number = number

    def call(self, x):
        if getattr(bb.get_recompute_context(), "is_recomputing", False):
            REPLAYED.append(f"{self.name[0]}{self.number}")
        return tf.tanh(x)


@keras.saving.register_keras_serializable("policy_tests")
class Block(layers.Layer):
    def __init__(self, number, **kwargs):
        super().__init__(**kwargs)
        self.attention, self.ffn = Spy(number, name="attention"), Spy(number, name="ffn")
        self.dense, self.drop = layers.Dense(4), layers.Dropout(0.3)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x, scale=1.0):
        return x + scale * self.ffn(self.drop(self.dense(self.attention(x))))


@keras.saving.register_keras_serializable("policy_tests")
class Looped(keras.Model):
    def __init__(self, between="", **kwargs):
        super().__init__(**kwargs)
        self.between, self.head = between, layers.Dense(4)
        self.blocks = [Block(number) for number in range(4)]

    def call(self, x):
        for number, block in enumerate(self.blocks):
            x = block(x, scale=1 / (number + 1))
            x = x * 2 if self.between else x
        return self.head(x)


def functional():
    x = inputs = keras.Input([6, 4])
    x = layers.Dense(4)(x)
    for number in range(4):
        x = Block(number)(x)
    return keras.Model(inputs, layers.Dense(4)(x))


def sequential():
    return keras.Sequential([keras.Input([6, 4]), *map(Block, range(4)), layers.Dense(4)])


def gradients(model, compiled=lambda f: f):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
        return y, tape.gradient(y, [x, *model.trainable_weights])

    REPLAYED.clear()
    return compiled(step)(tf.constant(X))


def seeded(make):
    keras.utils.set_random_seed(0)
    model = make()
    model(X)
    return model


@pytest.mark.parametrize("make", [Looped, functional, sequential])
@pytest.mark.parametrize(
    "policy, replayed",
    [
        (RecomputePolicy("full", method="uniform", num_layers=2), "a2 f2 a3 f3 a0 f0 a1 f1"),
        (RecomputePolicy("full", method="block", num_layers=2), "a1 f1 a0 f0"),
        (RecomputePolicy("selective"), "a3 a2 a1 a0"),
        (RecomputePolicy("selective,full,none*2", modules="mlp"), "a1 f1 f0"),
        (RecomputePolicy("full,none*3", nested_groups=[2]), "a0 f0 a1 f1 a0 f0"),
    ],
    ids=["uniform", "block", "selective", "mix", "nested"],
)
def test_a_policy_replays_what_it_says(make, policy, replayed, assert_same):
    plain, model = gradients(seeded(make)), seeded(make)
    bb.enable_recomputation(model, policy=policy)
    assert_same(gradients(model), plain)
    assert " ".join(REPLAYED) == replayed


@pytest.mark.parametrize("make", [Looped, functional])
def test_groups_of_tiled_blocks_are_exact_and_saved(uncompiled, make, tmp_path, assert_same):
    plain, model = gradients(seeded(make)), seeded(make)
    bb.enable_recomputation(model, policy=RecomputePolicy(method="uniform", num_layers=2))
    assert_same(gradients(model, tf.function), plain)
    model.save(tmp_path / "model.keras")
    report = bb.recomputation_report(keras.saving.load_model(tmp_path / "model.keras"), X)
    assert [block.granularity for block in report] == ["tiled"] * 4


def test_groups_need_blocks_in_a_row():
    model = seeded(lambda: Looped("doubled"))
    bb.enable_recomputation(model, policy=RecomputePolicy("full", method="uniform", num_layers=2))
    with pytest.raises(bb.RecomputeError, match="each must be called on the result"):
        gradients(model)


def test_a_policy_must_suit_the_stack():
    with pytest.raises(ValueError, match="names 3 layers, but there are 4"):
        bb.enable_recomputation(functional(), policy=RecomputePolicy("full*2,none"))
    with pytest.raises(ValueError, match="inside the policy"):
        bb.enable_recomputation(functional(), tile_size=4, policy=RecomputePolicy("tiled"))


def test_a_config_of_the_first_format_loads():
    config = keras.saving.serialize_keras_object(bb.add_gradient_recomputation(layers.Dense)(4))
    note = config["config"]["bigbird_ckpt_recompute"]
    del note["policy"]
    note |= {"version": 1, "granularity": "tiled", "tile_size": 3}
    loaded = keras.saving.deserialize_keras_object(config)
    assert type(loaded) is bb.add_gradient_recomputation(layers.Dense, "tiled", 3)


@pytest.mark.parametrize(
    "policy, is_named",
    [
        (RecomputePolicy("full"), True),
        (RecomputePolicy("tiled"), True),
        (RecomputePolicy("full", method="uniform", num_layers=2), True),
        (RecomputePolicy(memory_budget="1GiB"), False),
    ],
    ids=str,
)
def test_a_note_of_the_second_format_loads_and_recomputes(
    policy, is_named, uncompiled, assert_same
):
    plain, model = seeded(functional), seeded(functional)
    bb.enable_recomputation(model)
    config = keras.saving.serialize_keras_object(model)
    names = [layer.name for layer in model.layers[1:]] if is_named else None
    note = {"version": 2, "layers": names, "policy": policy.to_params()}
    config["config"]["bigbird_ckpt_recompute"] |= note
    keras.utils.set_random_seed(0)
    loaded = keras.saving.deserialize_keras_object(config)
    for ours, theirs in zip(loaded.variables, plain.variables, strict=True):
        ours.assign(theirs)
    expected = gradients(plain)
    assert_same(gradients(loaded), expected)
    report = bb.recomputation_report(loaded)
    assert len(report) > 0 if policy.is_tiled else bool(REPLAYED) == is_named
    assert report.step is not None or policy.method


WAYS_IN = [
    bb.enable_recomputation,
    bb.Recompute,
    bb.Tiled,
    lambda layer: bb.add_gradient_recomputation(type(layer)),
    lambda layer: RecomputePolicy("full").apply([layer], X),
    lambda layer: bb.check_recomputation(layer, X),
]


@pytest.mark.parametrize("way_in", [*WAYS_IN, lambda _: bb.BertModel({})])
def test_another_backend_is_named(way_in, monkeypatch):
    monkeypatch.setattr(keras.config, "backend", lambda: "torch")
    with pytest.raises(ValueError, match="backend is 'torch'.*KERAS_BACKEND=tensorflow"):
        way_in(layers.Dense(4))


@pytest.mark.parametrize("way_in", WAYS_IN)
def test_a_keras_2_model_is_named(way_in):
    base = type("Model", (), {"__module__": "tf_keras.src.engine.training"})
    with pytest.raises(TypeError, match="Mine is built on Keras 2"):
        way_in(type("Mine", (base,), {})())
