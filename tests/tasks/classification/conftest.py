import json
import random

import pytest


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    """Documents of 30 to 700 words, whose label decides which animals they mention."""
    folder, rng = tmp_path_factory.mktemp("data"), random.Random(0)
    words = [["the", "and", "cat", "dog"], ["the", "and", "fox", "eel"]]
    for split, count in (("train", 16), ("test", 7)):
        examples = (
            {"text": " ".join(rng.choices(words[i % 2], k=rng.randint(30, 700))), "label": i % 2}
            for i in range(count)
        )
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, examples)))
    return folder
