import json
import shutil
from pathlib import Path

import pytest

MODELS = Path(__file__).parents[1] / "fixtures/huggingface"


@pytest.fixture
def copied(tmp_path):
    """Copies a small model, with changes to its `config.json`."""

    def copy(name, **changes):
        folder = shutil.copytree(MODELS / name, tmp_path / name, dirs_exist_ok=True)
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return folder

    return copy
