"""What users install. These take the last commit."""

import ast
import json
import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_every_import_is_a_declared_dependency():
    def normal(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    def required(package):
        return {normal(line) for line in metadata.requires(package) if "extra ==" not in line}

    declared = required("bigbird-ckpt") | required("tensorflow") | {"matplotlib"}  # the plot extra
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "bigbird_ckpt").rglob("*.py"))
    modules = {
        (node.module if isinstance(node, ast.ImportFrom) else node.names[0].name).split(".")[0]
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
    } - {*sys.stdlib_module_names, "bigbird_ckpt"}
    providers = metadata.packages_distributions()
    assert len(modules) > 10
    assert {name for name in modules if not declared & set(map(normal, providers[name]))} == set()


@pytest.mark.slow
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
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "venv"}))
    run("venv/bin/python", "-m", "pip", "install", "--no-deps", wheels[0])
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # but not the checkout
    found = run("venv/bin/python", "-c", "import bigbird_ckpt_launcher as m; print(m.__file__)")
    assert Path(found).parent == site
    printed = run("venv/bin/bigbird-ckpt", "demo", "--output_dir=demo")
    print(printed)
    assert json.loads((tmp_path / "demo/eval_results.json").read_text())["accuracy"] > 0.6
    off, on = map(int, re.findall(r"checkpointing=\w+ +(\d+) MiB", printed))
    assert off > 2 * on > 0
