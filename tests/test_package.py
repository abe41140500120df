"""The package as a whole: its docstrings and its manual."""

import doctest
import importlib
import pathlib
import re
import shlex
import subprocess
import sys

import pytest

from bigbird_ckpt.commands.table import COMMANDS
from bigbird_ckpt.config import flag_parsing

ROOT = pathlib.Path(__file__).parents[1]
SOURCES = sorted((ROOT / "bigbird_ckpt").rglob("*.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "path", [p for p in SOURCES if ">>>" in p.read_text()], ids=lambda p: p.stem
)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "docs/own-models.md",
        "docs/models.md",
        "docs/recomputation.md",
        "docs/policies.md",
        "docs/tiling.md",
        "docs/memory.md",
    ],
)
def test_examples_in_the_manual_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)
    assert blocks
    scope = {}
    for block in blocks:
        exec(block, scope)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["../README", "fine-tuning", "flags", "pretrained", "scaling"])
def test_examples_that_need_a_process_of_their_own(name, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{name}.md").read_text(), re.DOTALL)
    assert blocks
    subprocess.run([sys.executable, "-c", "".join(blocks)], cwd=tmp_path, check=True)


def test_the_manual_lists_every_public_name():
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text())
    assert set(importlib.import_module("bigbird_ckpt").__all__) - set(listed) == set()


def test_every_command_in_the_manual_has_valid_flags():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    lines = re.findall(r"^(?:\$ )?bigbird-ckpt (\w+)(.*)", text, re.MULTILINE)
    assert len(lines) > 8
    for name, rest in lines:
        flag_parsing.parse(COMMANDS[name].groups, shlex.split(rest, comments=True))
