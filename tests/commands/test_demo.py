import json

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
