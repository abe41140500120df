import json
import re

import pytest

from bigbird_ckpt import cli
from bigbird_ckpt.commands import demo_corpus


def test_the_corpus_has_every_class_on_both_sides_and_no_file_on_both(tmp_path):
    demo_corpus.write_corpus(tmp_path)
    train, test = (
        [json.loads(line) for line in (tmp_path / f"{split}.jsonl").read_text().splitlines()]
        for split in ("train", "test")
    )
    for examples in (train, test):
        assert {e["label"] for e in examples} == set(demo_corpus.PACKAGES)
    assert not {e["file"] for e in train} & {e["file"] for e in test}


@pytest.mark.slow
def test_the_demo_beats_chance_and_saves_memory(tmp_path, capsys):
    assert cli.main(["demo", f"--output_dir={tmp_path}"]) == 0
    assert json.loads((tmp_path / "eval_results.json").read_text())["accuracy"] > 0.6
    off, on = map(int, re.findall(r"checkpointing=\w+ +(\d+) MiB", capsys.readouterr().out))
    assert off > 2 * on > 0
