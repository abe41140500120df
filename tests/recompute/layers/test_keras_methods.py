"""Whatever Keras can do with a plain model, it can do with a recomputed one."""

import copy
import inspect
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bigbird_ckpt as bb

X = np.random.default_rng(0).normal(size=(4, 3, 4)).astype("float32")
Y = X[..., :1]
WAYS = ["blocks", "sequential segments", "functional segments", "wrappers"]


def make_model(way, recomputed):
    keras.utils.set_random_seed(0)
    wrap = bb.Recompute if recomputed and way == "wrappers" else lambda layer: layer
    block = keras.Sequential([layers.Dense(4, "tanh", name="inner")], name="block")
    stack = [wrap(block), wrap(layers.Dense(4, "tanh", name="dense")), layers.Dense(1, name="head")]
    inputs = keras.Input([3, 4], name="x")
    if way == "sequential segments":
        model = keras.Sequential([inputs, *stack], name="model")
    else:
        model = keras.Model(inputs, stack[2](stack[1](stack[0](inputs))), name="model")
    if recomputed and way != "wrappers":
        bb.enable_recomputation(model, "block" if way == "blocks" else "dense|head")
    model.compile("sgd", "mse", run_eagerly=True)
    return model


def through_file(model, path, save):
    save(model, path)
    # Keras 3.13 cannot read back the loss of any model in HDF5.
    return keras.saving.load_model(path, compile=path.suffix != ".h5")


def from_own_config(model, _):
    twin = type(model).from_config(model.get_config())
    twin.build_from_config(model.get_build_config())
    return twin


def through_config(model, _):
    return keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(model))


COPIES = {
    "pickle": lambda m, _: pickle.loads(pickle.dumps(m)),
    "deepcopy": lambda m, _: copy.deepcopy(m),
    "clone_model": lambda m, _: keras.models.clone_model(m),
    "clone_model recursively": lambda m, _: keras.models.clone_model(m, recursive=True),
    "clone_model sharing": lambda m, _: keras.models.clone_model(m, clone_function=lambda x: x),
    "get_config from_config": from_own_config,
    "to_json model_from_json": lambda m, _: keras.models.model_from_json(m.to_json()),
    "serialize_keras_object deserialize_keras_object": through_config,
    "save load_model": lambda m, at: through_file(m, at / "m.keras", lambda m, p: m.save(p)),
    "save_model as HDF5": lambda m, at: through_file(m, at / "m.h5", keras.saving.save_model),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_kind_of_copy_recomputes(way, tmp_path, count_replays, assert_same):
    model = make_model(way, True)
    expected = count_replays(model, X)
    assert expected > 0
    for name, make_copy in COPIES.items():
        twin = make_copy(model, tmp_path)
        if not name.startswith(("pickle", "deepcopy", "save")):
            twin.set_weights(model.get_weights())
        assert_same(twin(X), model(X))
        # The legacy format names only the plain class of the outermost model.
        is_lost = "HDF5" in name and "segments" in way
        assert count_replays(twin, X) == (0 if is_lost else expected), name


@pytest.mark.parametrize("way", ["blocks", "wrappers"])
def test_a_recomputed_layer_alone_can_be_pickled(way, count_replays, assert_same):
    block = make_model(way, True).layers[1]
    twin = pickle.loads(pickle.dumps(block))
    assert_same(twin(X), block(X))
    assert count_replays(twin, X) == 1


def weights_through_file(model, path, save, load):
    save(model, path)
    model.set_weights([w * 0 for w in model.get_weights()])
    load(model, path)
    return model.get_weights()


def exported(model, folder):
    model.export(folder / "export", verbose=False)
    loaded = tf.saved_model.load(folder / "export")
    return loaded.serve(X)


def edited(model, folder):
    model.save(folder / "edited.keras")
    return str(keras.saving.KerasFileEditor(f"{folder}/edited.keras").weights_dict)


def summary_total(model, _):
    lines = []
    model.summary(print_fn=lambda line, **_: lines.append(line), expand_nested=True)
    return "\n".join(lines).partition("Total")[2]


def state_tree(model, _):
    model.set_state_tree(tree := model.get_state_tree("numpy_array"))
    return keras.tree.flatten(tree)


def quantized(model, _):
    model.quantize("int8")
    return [w.dtype for w in model.weights], model(X)


def stateless_loss(model, _):
    state = model.trainable_variables, model.non_trainable_variables, model.metrics_variables
    return model.stateless_compute_loss(*state, X, Y, model(X))[0]


def frozen(layer, _):
    layer.trainable = False
    return len(layer.trainable_weights), len(layer.non_trainable_variables)


def with_policy(layer, _):
    layer.dtype_policy = "mixed_bfloat16"
    return layer(X).dtype.name, layer.compute_dtype, layer.variable_dtype, layer.input_dtype


def with_loss(layer, _):
    layer(X)
    layer.add_loss(tf.constant(2.0))
    return layer.losses


def with_weights(layer, _):
    layer.set_weights([w + 1 for w in layer.get_weights()])
    return layer.get_weights(), layer.count_params(), len(layer.weights), len(layer.variables)


def own_variables(layer, _):
    layer.save_own_variables(store := {})
    layer.load_own_variables({key: np.asarray(value) * 2 for key, value in store.items()})
    return layer.get_weights()


def with_lora(layer, _):
    layer.enable_lora(2)
    return layer.lora_enabled, [w.path for w in layer.trainable_weights], layer(X)


def masked(layer, _):
    x = layers.Masking()(X * [[1], [1], [0]])
    return layers.GlobalAveragePooling1D()(layer(x))


def rebuilt(layer, _):
    twin = type(layer).from_config(layer.get_config())
    twin.build_from_config({"input_shape": X.shape})
    return twin.built, twin.count_params()


# Each key names the public members that its function uses. The model is compiled.
OF_MODEL = {
    "fit compile": lambda m, _: (m.fit(X, Y, shuffle=False, verbose=0).history, m.get_weights()),
    "evaluate predict": lambda m, _: (m.evaluate(X, Y, verbose=0), m.predict(X, verbose=0)),
    "train_on_batch train_step make_train_function": lambda m, _: m.train_on_batch(X, Y),
    "test_on_batch test_step make_test_function": lambda m, _: m.test_on_batch(X, Y),
    "predict_on_batch predict_step make_predict_function": lambda m, _: m.predict_on_batch(X),
    "compute_loss compute_metrics": lambda m, _: (
        m.compute_loss(X, Y, m(X)),
        m.compute_metrics(X, Y, m(X)),
    ),
    "reset_metrics get_metrics_result metrics metrics_names metrics_variables": lambda m, _: (
        m.reset_metrics(),
        m.get_metrics_result(),
        m.metrics_names,
    ),
    "get_compile_config compile_from_config jit_compile run_eagerly": lambda m, _: (
        m.compile_from_config(m.get_compile_config()),
        m.jit_compile,
        m.run_eagerly,
    ),
    "stateless_compute_loss": stateless_loss,
    "save_weights load_weights": lambda m, at: weights_through_file(
        m, at / "m.weights.h5", keras.saving.save_weights, keras.saving.load_weights
    ),
    "export": exported,
    "KerasFileEditor": edited,
    "summary": summary_total,
    "get_state_tree set_state_tree": state_tree,
    "get_layer layers": lambda m, _: (len(m.layers), m.get_layer("head").name),
    "quantize quantized_build quantized_call quantization_mode": quantized,
}
OF_LAYER = {
    "call stateless_call trainable_variables non_trainable_variables": lambda x, _: (
        x.stateless_call(x.trainable_variables, x.non_trainable_variables, X)
    ),
    "compute_output_shape compute_output_spec symbolic_call": lambda x, _: (
        x.compute_output_shape(X.shape),
        x.compute_output_spec(keras.KerasTensor(X.shape)).shape,
    ),
    "input output input_spec": lambda x, _: (x.input.shape, x.output.shape, x.input_spec.axes),
    "get_weights set_weights count_params weights variables": with_weights,
    "save_own_variables load_own_variables": own_variables,
    "add_loss losses": with_loss,
    "build build_from_config get_build_config": rebuilt,
    "dtype_policy compute_dtype variable_dtype input_dtype dtype": with_policy,
    "enable_lora lora_enabled": with_lora,
    "trainable trainable_weights non_trainable_weights": frozen,
    "quantize": quantized,
    "supports_masking compute_mask": masked,
}


def assert_alike(ours, plain, name):
    for a, b in zip(keras.tree.flatten(ours), keras.tree.flatten(plain), strict=True):
        if isinstance(b, str | None):
            assert a == b, name
        else:
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_models_methods_give_the_plain_models_results(way, tmp_path):
    ours, plain = make_model(way, True), make_model(way, False)
    for name, use in OF_MODEL.items():
        assert_alike(use(ours, tmp_path), use(plain, tmp_path), name)


@pytest.mark.parametrize("way", ["subclass", "wrapper"])
@pytest.mark.parametrize("name", OF_LAYER)
def test_a_layers_methods_give_the_plain_layers_results(way, name, tmp_path):
    def result(of_class, of_layer):
        keras.utils.set_random_seed(0)
        layer = of_layer(of_class(layers.Dense)(4, name="dense"))
        layer(keras.Input([3, 4]))
        return OF_LAYER[name](layer, tmp_path)

    def same(x):
        return x

    ways = (same, bb.Recompute) if way == "wrapper" else (bb.add_gradient_recomputation, same)
    assert_alike(result(*ways), result(same, same), name)


def test_no_public_method_is_left_out():
    # These are deprecated, are for the authors of layers, or do not depend on how a model runs.
    apart = {
        *("add_metric", "add_variable", "add_weight", "compiled_loss", "compiled_metrics", "loss"),
        *("rematerialized_call", "variable_serialization_spec", "path", "Model", "Sequential"),
        *("get_quantization_layer_structure", "quantization_summary", "distribute_strategy"),
        *("distribute_reduction_method", "CustomObjectScope", "custom_object_scope"),
        *("get_custom_objects", "get_registered_name", "get_registered_object"),
        "register_keras_serializable",
    }
    covered = {word for name in (*COPIES, *OF_MODEL, *OF_LAYER) for word in name.split()}
    public = {
        name
        for owner in (keras.Model, keras.layers.Layer, keras.models, keras.saving)
        for name, _ in inspect.getmembers(owner)
        if not name.startswith("_")
    }
    assert public - covered - apart == set()
