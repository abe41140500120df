"""What each format version stored still opens, and means the same."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import bigbird_ckpt
from bigbird_ckpt.classifier import run_classifier
from bigbird_ckpt.pretrained.archive import FORMAT_VERSION, Archive

FOLDERS = [Path(__file__).parent / f"fixtures/formats/{n + 1}" for n in range(FORMAT_VERSION)]
every_version = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


@pytest.mark.promise
@every_version
def test_a_stored_run_resumes_to_its_stored_end(folder, tmp_path, monkeypatch, assert_same):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    last = Path("run/checkpoints/ckpt-4.npz")
    last.unlink()
    config = json.loads(Path("run/classifier.config").read_text())
    run_classifier.run({name: config[name] for name in config["given_flags"]})
    resumed, stored = Archive(last), Archive(folder / last)
    assert_same(*([end.read(name) for name in stored.names] for end in (resumed, stored)), 1e-4)


@pytest.mark.parametrize("names", ["cat,mole,ox", "ox,cat,mole", "a,b"])
def test_a_run_hands_on_its_head_only_for_the_same_classes(names):
    run, names = FOLDERS[0] / "run", names.split(",")
    options = {"label_names": names, "num_labels": len(names)}
    model = bigbird_ckpt.from_pretrained(run, "classifier", **options)
    stored = Archive(run / "checkpoints/ckpt-4.npz").read("weights/bert/classifier/kernel")
    order = [["cat", "mole", "ox"].index(name) for name in names] if "ox" in names else [0, 1]
    assert np.array_equal(model.head.kernel, stored[:, order]) == ("ox" in names)


@pytest.mark.promise
@every_version
def test_a_stored_keras_file_gives_its_stored_results(folder, assert_same):
    inputs, *outputs = np.load(folder / "model.npz").values()
    assert_same(keras.saving.load_model(folder / "model.keras")(inputs), outputs)
