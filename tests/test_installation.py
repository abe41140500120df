"""What users install. These take the last commit."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def test_git_and_the_source_archive_give_one_wheel_which_runs_the_demo(tmp_path):
    def run(*command):
        hidden = ("TF_", "XLA_", "PYTHONPATH")
        env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("git", "clone", ROOT, "clone")
    run(sys.executable, "-m", "build", "--outdir=built", "clone")  # the wheel from the archive
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", "git", f"git+{ROOT.as_uri()}")
    wheels = sorted(tmp_path.glob("*/*.whl"))
    built, direct = (set(zipfile.ZipFile(wheel).namelist()) for wheel in wheels)
    assert built == direct and "bigbird_ckpt/py.typed" in built
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/python", "-m", "pip", "install", wheels[0])
    printed = run("venv/bin/bigbird-ckpt", "demo", "--output_dir=demo")
    print(printed)
    assert json.loads((tmp_path / "demo/eval_results.json").read_text())["accuracy"] > 0.6
    off, on = map(int, re.findall(r"checkpointing=\w+ +(\d+) MiB", printed))
    assert off > 2 * on > 0
