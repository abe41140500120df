"""Both commands of the GPU benchmark work, at tiny sizes and with JAX on the CPU."""

import json
import lzma
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

SCRIPTS = pathlib.Path(__file__).parents[1] / "scripts/benchmarks"
pytestmark = [pytest.mark.interop, pytest.mark.xdist_group("benchmark_gpu")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("jax")
    pytest.importorskip("peft")
    folder = tmp_path_factory.mktemp("steps")
    command = [sys.executable, SCRIPTS / "benchmark_gpu_steps.py", folder, "--tiny"]
    subprocess.run(command, check=True)
    return folder


@pytest.fixture
def run(tmp_path):
    """Runs the second command where TensorFlow, Keras and our package cannot be imported."""
    hidden = "import sys; sys.modules.update(tensorflow=None, keras=None, bigbird_ckpt=None)"
    (tmp_path / "sitecustomize.py").write_text(hidden)
    own = {"PYTHONPATH": str(tmp_path), "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}

    def run(folder):
        command = [sys.executable, SCRIPTS / "benchmark_gpu.py", folder, "--repeats=1"]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | own)

    return run


def test_each_step_runs_and_gives_the_plain_gradients(folder, run):
    result = run(folder)
    assert result.returncode == 0, result.stderr
    lines = [line for line in result.stdout.splitlines() if line.startswith("| ")][1:]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    ways = ["plain", "full", "tiled", "tiled-32", "tiled-groups", "PyTorch"]
    models = ["bigbird", "modernbert", "smollm2"]
    expected = [[model, way] for model in models for way in ways]
    for model, tiled in (("unet", "tiled-4"), ("lstm", "tiled-32")):
        expected += [[model, way] for way in (*ways[:3], tiled, "PyTorch")]
    assert [row[:2] for row in rows] == expected
    for model, way, _, milliseconds, distance, waiting in rows:
        assert float(milliseconds) >= 0
        if way not in ("plain", "PyTorch"):
            assert float(distance) < 1e-4
            # XLA knows the length of none of Keras' own loops: two layers, each in three passes.
            assert waiting == ("6" if model == "lstm" else "0")


def test_other_gradients_fail_the_run(folder, run, tmp_path):
    index = json.loads((folder / "steps.json").read_text())
    model = index["models"]["modernbert"]
    model["steps"] = {way: model["steps"][way] for way in ("plain", "tiled")}
    (tmp_path / "steps.json").write_text(json.dumps(index | {"models": {"modernbert": model}}))
    shutil.copy(folder / model["steps"]["plain"], tmp_path)
    step = json.loads(lzma.decompress((folder / model["steps"]["tiled"]).read_bytes()))
    ids = step["arguments"][0]["entries"]
    ids[0] = ids[1]
    (tmp_path / model["steps"]["tiled"]).write_bytes(lzma.compress(json.dumps(step).encode()))
    result = run(tmp_path)
    assert result.returncode == 1
    assert "differ by more than rounding: modernbert tiled" in result.stderr


def test_a_folder_without_steps_is_refused(run, tmp_path):
    assert "Write it with benchmark_gpu_steps.py" in run(tmp_path).stderr
