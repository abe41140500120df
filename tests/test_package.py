"""The package as a whole: its docstrings and its manual."""

import doctest
import importlib
import pathlib
import re
import runpy
import shlex
import subprocess
import sys

import pytest

import bigbird_ckpt
from bigbird_ckpt.commands.table import COMMANDS
from bigbird_ckpt.config import flag_parsing

ROOT = pathlib.Path(__file__).parents[1]
SOURCES = sorted((ROOT / "bigbird_ckpt").rglob("*.py"))
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "path", [p for p in SOURCES if ">>>" in p.read_text()], ids=lambda p: p.stem
)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles], file


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [f"docs/{x}.md" for x in ("own-models", "recomputation", "memory", "models", "api")]
)
def test_examples_in_the_manual_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)
    assert blocks
    scope = {}
    for block in blocks:
        exec(block, scope)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["../README", "training", "flags", "migrating", "devices"])
def test_examples_that_need_a_process_of_their_own(name, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{name}.md").read_text(), re.DOTALL)
    assert blocks
    subprocess.run([sys.executable, "-c", "".join(blocks)], cwd=tmp_path, check=True)


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "scripts/write_reference.py"))["pages"]()
    outdated = [path.name for path, content in pages.items() if path.read_text("utf-8") != content]
    assert not outdated, "Run python scripts/write_reference.py."


@pytest.mark.parametrize("name", bigbird_ckpt.__all__)
def test_every_public_name_has_an_example(name):
    assert "Example:" in getattr(bigbird_ckpt, name).__doc__


def test_a_small_tensor_does_not_pass_for_any_other(assert_same):
    assert_same([2e-6, 1e-13], [2.00001e-6, 0.0])
    with pytest.raises(AssertionError):
        assert_same([0.0, 0.0], [2e-6, 0.0])


def test_every_command_in_the_manual_has_valid_flags():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    lines = re.findall(r"^(?:\$ )?bigbird-ckpt (\w+)(.*)", text, re.MULTILINE)
    assert len(lines) > 8
    for name, rest in lines:
        words = [word for word in shlex.split(rest, comments=True) if word != "--help"]
        flag_parsing.parse(COMMANDS[name].groups, words)
