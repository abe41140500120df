"""Every notebook is stored without outputs and runs from top to bottom."""

import json
import pathlib

import pytest

NOTEBOOKS = sorted((pathlib.Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@every_notebook
def test_is_stored_without_outputs(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    assert cells and not any(cell.get("outputs") for cell in cells)


@pytest.mark.slow
@every_notebook
def test_runs(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("BIGBIRD_CKPT_SMALL", "1")
    monkeypatch.setenv("BIGBIRD_CKPT_DATA", str(tmp_path))
    examples = [
        {"text": t, "label": t, "document": t * 99, "summary": t} for t in ("good ", "bad ")
    ]
    for split in ("train", "test", "validation"):
        (tmp_path / f"{split}.json").write_text(json.dumps(examples))
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(notebook, timeout=600, resources=resources).execute()
    assert any(cell.get("outputs") for cell in notebook.cells)
