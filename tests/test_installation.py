"""Each kind of install runs the demo outside the checkout. They install the last commit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_demo_runs(kind, tmp_path):
    def run(*command):
        env = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    source = f"git+{ROOT.as_uri()}"
    if kind != "git":
        run("git", "clone", ROOT, "clone")
        run(sys.executable, "-m", "build", f"--{kind}", "--outdir=dist", "clone")
        [source] = (tmp_path / "dist").iterdir()
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/python", "-m", "pip", "install", source)
    assert any(tmp_path.glob("venv/lib/*/site-packages/bigbird_ckpt/py.typed"))
    assert "checkpointing=" in run("venv/bin/bigbird-ckpt", "demo")
