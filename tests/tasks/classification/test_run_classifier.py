import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bigbird_ckpt import cli, from_pretrained
from bigbird_ckpt.pretrained.archive import Archive

pytestmark = [pytest.mark.xdist_group("classifier"), pytest.mark.slow]  # they share trained runs
SMALL = [
    *("--hidden_size=16", "--intermediate_size=32", "--num_attention_heads=2"),
    *("--num_hidden_layers=1", "--max_encoder_length=640", "--block_size=32", "--vocab_size=512"),
    *("--train_batch_size=4", "--gradient_accumulation_steps=1", "--eval_batch_size=4"),
    *("--optimizer=Adam", "--learning_rate=0.01", "--num_warmup_steps=2", "--num_train_steps=40"),
    *("--initializer_range=0.2", "--save_checkpoints_steps=35", "--do_eval", "--cut_documents"),
]


def classify(data_dir, folder, *flags):
    arguments = ["classify", f"--data_dir={data_dir}", f"--output_dir={folder}", *SMALL, *flags]
    assert cli.main(arguments) == 0
    return json.loads((folder / "eval_results.json").read_text())


@pytest.fixture(scope="module")
def trained(data_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, classify(data_dir, folder, "--use_gradient_checkpointing")


def test_it_learns(trained):
    folder, results = trained
    assert from_pretrained(folder).config.max_encoder_length == 640
    assert (results["accuracy"], results["examples"]) == (1, 7)
    assert results["loss"] < 0.2


def test_a_run_resumes_to_the_same_weights_with_checkpointing_off(trained, data_dir, tmp_path):
    folder, _ = trained
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(folder / "checkpoints/ckpt-35.npz", tmp_path / "checkpoints")
    classify(data_dir, tmp_path)
    unbroken, resumed = (Archive(f / "checkpoints/ckpt-40.npz") for f in (folder, tmp_path))
    assert resumed.names == unbroken.names
    for name in unbroken.names:
        np.testing.assert_allclose(resumed.read(name), unbroken.read(name), atol=1e-5, err_msg=name)


@pytest.mark.parametrize("precision", ["mixed_float16"])
def test_it_learns_under_mixed_precision(data_dir, tmp_path, precision):
    flags = ("--use_gradient_checkpointing", f"--precision={precision}")
    assert classify(data_dir, tmp_path, *flags)["accuracy"] == 1


def test_a_launcher(data_dir, tmp_path):
    script = Path(__file__).parents[3] / "scripts" / "classifier_large.sh"
    command = [script, f"--data_dir={data_dir}", f"--output_dir={tmp_path}", *SMALL]
    subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, check=True)
    assert json.loads((tmp_path / "eval_results.json").read_text())["accuracy"] == 1
