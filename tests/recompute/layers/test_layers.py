"""The ways to recompute a layer: same training, same weights, same files."""

import contextlib
import functools
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb

WAYS = ["subclass", "wrapper", "existing", "segments"]
IDS = np.random.default_rng(0).integers(0, 9, (8, 5)).astype("int32")
TARGETS = np.random.default_rng(1).normal(size=(8, 1)).astype("float32")


def make_model(way=None):
    keras.utils.set_random_seed(5)
    of_class = bb.add_gradient_recomputation if way == "subclass" else lambda cls: cls
    of_layer = bb.Recompute if way == "wrapper" else lambda layer: layer
    inputs = keras.Input([5], dtype="int32", name="ids")
    x = of_layer(of_class(layers.Embedding)(9, 4, mask_zero=True, name="embed"))(inputs)
    attention = of_class(layers.MultiHeadAttention)(2, 2, dropout=0.3, seed=1, name="attention")
    x = x + of_layer(attention)(x, x)
    x = of_layer(of_class(layers.GRU)(4, dropout=0.3, seed=2, name="gru"))(x)
    parts = [layers.Dense(4, name="dense"), layers.BatchNormalization(name="norm")]
    x = of_layer(of_class(keras.Sequential)(parts, name="block"))(x)
    x = layers.Dropout(0.2, seed=3, name="dropout")(x)
    model = keras.Model(inputs, layers.Dense(1, name="head")(x), name="model")
    if way == "existing":
        bb.enable_recomputation(model, [layers.GRU, "^att", lambda layer: layer.name == "block"])
    if way == "segments":
        bb.enable_recomputation(model)
    return model


def fit(model, **options):
    model.compile(keras.optimizers.SGD(0.1), "mse", **options)
    model.fit(IDS, TARGETS, batch_size=4, shuffle=False, verbose=0)
    return model.get_weights()


@functools.cache
def plain_weights(**options):
    return fit(make_model(), **options)


@pytest.mark.parametrize(
    "mode", ["function", *(pytest.param(x, marks=pytest.mark.slow) for x in ("eager", "jit"))]
)
@pytest.mark.parametrize("way", WAYS)
def test_fit_ends_with_the_plain_weights(way, mode, assert_same):
    model = make_model(way)
    assert [w.path for w in model.weights] == [w.path for w in make_model().weights]
    options = {"run_eagerly": mode == "eager", "jit_compile": mode == "jit"}
    assert_same(fit(model, **options), plain_weights(**options), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["replicas", "loss_scaling", "stateful_rnn"])
def test_fit_in_other_settings(setting, strategy, assert_same):
    def run(wrap):
        keras.utils.set_random_seed(5)
        if setting == "loss_scaling":
            keras.mixed_precision.set_global_policy("mixed_float16")
        with strategy.scope() if setting == "replicas" else contextlib.nullcontext():
            inputs = keras.Input([5], batch_size=4 if setting == "stateful_rnn" else None)
            rnn = layers.SimpleRNN(2, dropout=0.3, seed=1, stateful=setting == "stateful_rnn")
            x = wrap(layers.Bidirectional(rnn))(layers.Embedding(9, 4)(inputs))
            model = keras.Model(inputs, layers.Dense(1)(wrap(layers.BatchNormalization())(x)))
            return fit(model), [v.numpy() for v in model.non_trainable_variables]

    assert_same(run(bb.Recompute), run(lambda layer: layer), 1e-3)


@pytest.mark.parametrize("way", WAYS)
def test_weight_files_are_interchangeable(way, tmp_path, assert_same):
    for source, target in ((make_model(way), make_model()), (make_model(), make_model(way))):
        source.set_weights([w + 1 for w in source.get_weights()])
        for name in ("model.weights.h5", "model.keras"):
            (source.save if name.endswith("keras") else source.save_weights)(tmp_path / name)
            target.set_weights([w * 0 for w in target.get_weights()])
            target.load_weights(tmp_path / name)
            assert_same(target.get_weights(), source.get_weights())


def shared_model(first, second):
    inputs, dense = keras.Input([4]), layers.Dense(4)
    return keras.Model(inputs, layers.Dense(4)(first(dense)(inputs) + second(dense)(inputs * 2)))


def test_a_shared_layer_that_is_wrapped_twice_stays_one_layer(tmp_path, assert_same):
    wrapped, plain = shared_model(bb.Recompute, bb.Recompute), shared_model(*[lambda x: x] * 2)
    wrapped.save_weights(tmp_path / "model.weights.h5")
    plain.load_weights(tmp_path / "model.weights.h5")
    assert_same(plain.get_weights(), wrapped.get_weights())


def test_a_layer_that_is_used_wrapped_and_bare_warns_of_its_files(tmp_path):
    with pytest.warns(UserWarning, match="do not fit the plain model"):
        shared_model(bb.Recompute, lambda x: x).save_weights(tmp_path / "model.weights.h5")


@pytest.mark.parametrize(
    "make",
    [
        lambda wrap: layers.TimeDistributed(wrap(layers.Dense(2, name="inner")), name="outer"),
        lambda wrap: layers.RNN(wrap(layers.GRUCell(2, name="inner")), name="outer"),
    ],
    ids=["time_distributed", "rnn"],
)
def test_a_wrapper_inside_another_layer_is_built_and_saved(make, tmp_path, assert_same):
    model, plain = (
        keras.Sequential([keras.Input([3, 4]), make(wrap)], name="model")
        for wrap in (bb.Recompute, lambda layer: layer)
    )
    assert [w.path for w in model.weights] == [w.path for w in plain.weights]
    model.save(tmp_path / "model.keras")
    plain.load_weights(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same([loaded.get_weights(), plain.get_weights()], [model.get_weights()] * 2)


@pytest.mark.parametrize("functional", [False, True])
def test_a_wrapper_passes_on_tensors_beside_other_arguments(functional, x, assert_same):
    rows, mask = x[None], tf.random.stateless_uniform([1, len(x), len(x)], [0, 0]) < 0.7

    def step(wrap):
        keras.utils.set_random_seed(0)
        layer = wrap(layers.MultiHeadAttention(2, 2, dropout=0.3, seed=1))

        def run(inputs, **kwargs):
            a, allowed = inputs
            return layer(a, a, attention_mask=allowed, use_causal_mask=True, **kwargs)

        if functional:
            inputs = [keras.Input(t.shape[1:], dtype=t.dtype.name) for t in (rows, mask)]
            run = keras.Model(inputs, run(inputs))
        with tf.GradientTape() as tape:
            y = run([rows, mask], training=True)
        return y, tape.gradient(y, layer.trainable_weights)

    assert_same(step(bb.Recompute), step(lambda layer: layer))


def test_a_cell_with_dropout_is_refused():
    cell = layers.LSTMCell(2, recurrent_dropout=0.5)
    for layer in (cell, layers.StackedRNNCells([layers.GRUCell(2), cell])):
        with pytest.raises(ValueError, match="Wrap the RNN layer"):
            bb.Recompute(layer)


def test_a_wrapper_follows_its_layer_when_that_is_unfrozen():
    dense = layers.Dense(2, trainable=False)
    wrapper = bb.Recompute(dense)
    wrapper(tf.ones([1, 2]))
    assert not wrapper.trainable_weights
    dense.trainable = True
    assert len(wrapper.trainable_weights) == 2


def test_the_model_class_itself(x, assert_same):
    inputs = keras.Input([4])
    outputs = layers.Dense(2)(inputs)
    model = bb.add_gradient_recomputation(keras.Model)(inputs, outputs)
    assert_same(model(x), keras.Model(inputs, outputs)(x))
    again = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(model))
    assert count_regions(lambda: again(x, training=True)) > 0


def count_regions(function, *args):
    graph = tf.function(function).get_concrete_function(*args).graph
    return sum("_gradient_op_type" in op.node_def.attr for op in graph.get_operations())


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_config_keeps_the_regions_and_inference_has_none(way):
    model = make_model(way)
    again = type(model).from_config(model.get_config())
    regions = count_regions(lambda: model(IDS, training=True))
    assert count_regions(lambda: again(IDS, training=True)) == regions > 0
    assert count_regions(lambda: model(IDS)) == 0


LOAD = """
import sys
import numpy as np
import tensorflow as tf
folder, ways = sys.argv[1], sys.argv[2:]
ids, expected = np.load(folder + "/ids.npy"), np.load(folder + "/expected.npy")
for way in ways:
    exported = tf.saved_model.load(f"{folder}/{way}")
    np.testing.assert_allclose(exported.serve(ids), expected, atol=1e-5)
assert "bigbird_ckpt" not in sys.modules
import bigbird_ckpt
import keras
for way in ways:
    model = keras.saving.load_model(f"{folder}/{way}.keras")
    np.testing.assert_allclose(model(ids), expected, atol=1e-5)
    graph = tf.function(lambda: model(ids, training=True)).get_concrete_function().graph
    assert "_gradient_op_type" in str(graph.as_graph_def()), way
"""


@pytest.mark.slow
def test_saved_models_load_in_a_new_process(tmp_path):
    np.save(tmp_path / "ids.npy", IDS)
    np.save(tmp_path / "expected.npy", make_model()(IDS))
    for way in WAYS:
        model = make_model(way)
        model.save(tmp_path / f"{way}.keras")
        model.export(tmp_path / way, verbose=False)
    done = subprocess.run(
        [sys.executable, "-c", LOAD, tmp_path, *WAYS], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


class Scale(layers.Layer):
    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * self.factor


class Child(bb.add_gradient_recomputation(Scale)):
    pass


@pytest.mark.parametrize("cls", [bb.add_gradient_recomputation(Scale), Child])
def test_users_classes_keep_their_automatic_config(cls):
    config = keras.saving.serialize_keras_object(cls(3.0))
    again = keras.saving.deserialize_keras_object(config, {"Scale": Scale, "Child": Child})
    assert type(again) is cls and again.factor == 3.0


def test_a_later_format_is_refused():
    config = keras.saving.serialize_keras_object(bb.add_gradient_recomputation(layers.Dense)(2))
    config["config"]["bigbird_ckpt_recompute"]["version"] = 99
    with pytest.raises(ValueError, match="format 99.*Upgrade"):
        keras.saving.deserialize_keras_object(config)


def test_enabling_reaches_a_model_that_has_already_trained():
    model = make_model()
    fit(model)
    assert [layer.name for layer in bb.enable_recomputation(model, layers.GRU)] == ["gru"]
    assert model.train_function is None
    bb.disable_recomputation(model)
    assert type(model.get_layer("gru")) is layers.GRU


def test_bad_choices_are_explained():
    with pytest.raises(ValueError, match=r"matches no layer.*gru \(GRU\)"):
        bb.enable_recomputation(make_model(), "lstm")
    with pytest.raises(ValueError, match="not a regular expression"):
        bb.enable_recomputation(make_model(), "*gru")
    with pytest.raises(TypeError, match=r"Recompute\(layer\)"):
        bb.add_gradient_recomputation(layers.Dense(1))
    with pytest.raises(TypeError, match="needs a Keras layer"):
        bb.Recompute(tf.sin)


def test_an_attribute_of_a_wrapper_is_written_where_it_is_read():
    inner, x = keras.layers.Dropout(0.5), tf.ones([4, 16])
    wrapper = bb.Recompute(bb.Tiled(inner, 2))
    wrapper.rate, wrapper.note, wrapper.tile_size = 0, "mine", 3
    assert (wrapper.rate, inner.rate, inner.note, wrapper.wrapped.get_config()["tile_size"]) == (
        0,
        0,
        "mine",
        3,
    )
    assert tf.reduce_all(wrapper(x, training=True) == x)
    del wrapper.note
    assert not hasattr(inner, "note")


def test_a_regularizer_that_is_set_on_a_wrapper_replaces_the_layers_own():
    wrapper = bb.Recompute(keras.layers.Identity(activity_regularizer=keras.regularizers.L1(1.0)))
    wrapper.activity_regularizer = regularizer = keras.regularizers.L1(2.0)
    wrapper(tf.ones([1, 3]), training=True)
    assert wrapper.activity_regularizer is regularizer and list(map(float, wrapper.losses)) == [6]


def test_a_subclass_of_a_wrapper_keeps_its_own_attributes():
    class Gated(bb.Recompute):
        def __init__(self, layer):
            super().__init__(layer)
            self.units = 7

    wrapper = Gated(inner := keras.layers.Dense(3))
    wrapper._scale, wrapper.supports_masking = 2, False
    assert (wrapper.units, inner.units, inner._scale, inner.supports_masking) == (7, 3, 2, False)
