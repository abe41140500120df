import json
import types
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt.layers.base import Dense
from bigbird_ckpt.pretrained import archive, load_weights

VALUES = {"dense/kernel": np.full((2, 3), 5, "float32"), "dense/bias": np.full(3, 7, "float32")}


def write_ours(folder, step, values):
    path = archive.archive_path(folder / "checkpoints", step)
    arrays = ((archive.WEIGHTS + name, value) for name, value in values.items())
    vocabulary = types.SimpleNamespace(file_name="vocab.model", serialized=b"")
    archive.write_archive(path, arrays, {"params": {}}, vocabulary)
    return path, path


def write_tensorflow(folder, step, values):
    prefix = folder / f"model.ckpt-{step}"
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=list(values.values()),
    )
    return prefix, folder / f"{prefix.name}.data-00000-of-00001"


both_formats = pytest.mark.parametrize("write", [write_ours, write_tensorflow])


@pytest.fixture
def layer():
    layer = keras.layers.Dense(3, kernel_initializer="zeros", name="dense")
    layer.build((None, 2))
    return layer


def assert_refused(layer, path, message):
    with pytest.raises(ValueError, match=message):
        load_weights(layer, path)
    assert not any(weight.any() for weight in layer.get_weights())


@both_formats
def test_the_report_lists_loaded_new_and_ignored(tmp_path, layer, write):
    path, _ = write(tmp_path, 0, {"dense/bias": VALUES["dense/bias"], "global_step": np.array(4)})
    report = load_weights(layer, path)
    assert (report.loaded, report.new) == (("dense/bias",), ("dense/kernel",))
    assert report.ignored == ("global_step",)
    assert layer.bias.numpy().tolist() == [7, 7, 7]


@both_formats
def test_a_folder_means_its_newest_checkpoint(tmp_path, layer, write):
    write(tmp_path, 10, VALUES)
    write(tmp_path, 9, {name: -value for name, value in VALUES.items()})
    load_weights(layer, tmp_path)
    np.testing.assert_array_equal(layer.kernel, VALUES["dense/kernel"])


@both_formats
def test_a_shape_conflict_changes_nothing(tmp_path, layer, write):
    path, _ = write(tmp_path, 0, VALUES | {"dense/bias": np.ones(4, "float32")})
    assert_refused(layer, path, r"dense/bias has shape \(4,\)")


@both_formats
def test_a_value_that_is_not_finite_changes_nothing(tmp_path, layer, write):
    path, _ = write(tmp_path, 0, VALUES | {"dense/bias": np.array([1, np.nan, 1], "float32")})
    assert_refused(layer, path, "dense/bias in .* holds NaN")


@both_formats
def test_another_scope_is_refused(tmp_path, layer, write):
    assert_refused(layer, write(tmp_path, 0, {"other/bias": np.ones(3)})[0], "scope")


@both_formats
@pytest.mark.parametrize("truncate", [False, True])
def test_damage_changes_nothing(tmp_path, layer, write, truncate):
    path, data_file = write(tmp_path, 0, VALUES)
    content, bias = data_file.read_bytes(), VALUES["dense/bias"].tobytes()
    data_file.write_bytes(content[:-10] if truncate else content.replace(bias, bias[::-1]))
    assert_refused(layer, path, "damaged")


def test_a_newer_format_is_refused(tmp_path, layer):
    with zipfile.ZipFile(tmp_path / "new.npz", "w") as file:
        file.writestr("manifest.json", json.dumps({"format_version": 99}))
    assert_refused(layer, tmp_path / "new.npz", "version 99; upgrade")


def test_pickled_arrays_are_refused(tmp_path, layer):
    path, _ = write_ours(tmp_path, 0, {})
    with zipfile.ZipFile(path, "a") as file, file.open("weights/dense/bias.npy", "w") as member:
        np.save(member, np.array([1, 2, 3], object))
    assert_refused(layer, path, "allow_pickle=False")


def test_missing_checkpoints_are_refused(tmp_path, layer):
    assert_refused(layer, tmp_path, "holds no checkpoint")
    assert_refused(layer, tmp_path / "absent", "no checkpoint at")


@pytest.mark.parametrize("prefixes", [[""], ["cls/predictions/"], ["cls/predictions/", ""]])
def test_the_masked_lm_transform_has_two_spellings(tmp_path, prefixes):
    layer = Dense(2, 3, 0.02, name="cls/predictions/transform/dense")
    values = {f"{p}transform/dense/bias": np.full(3, i + 1.0) for i, p in enumerate(prefixes)}
    report = load_weights(layer, write_tensorflow(tmp_path, 0, values)[0])
    assert layer.bias.numpy().tolist() == [1, 1, 1]
    assert report.loaded == ("cls/predictions/transform/dense/bias",)
    assert report.ignored == tuple(values)[1:]
