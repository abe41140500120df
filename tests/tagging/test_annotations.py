"""Reading entities: CoNLL's columns, tokens with tags, and texts with spans."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigbird_ckpt.data.splits import Split
from bigbird_ckpt.tagging import annotations, inputs
from bigbird_ckpt.tagging.tags import Entity, TagSet, entities_of
from bigbird_ckpt.tagging.task import TaggingTask

TEXT, TOKENS = "Zoë Li met Al", ["Zoë", "Li", "met", "Al"]
NAMES = ["O", "B-PER", "I-PER"]


def read(folder, name, content):
    (folder / name).write_text(content, encoding="utf-8", newline="")
    found = []
    for record in Split(folder, "train", TaggingTask.columns({"text_column": None}), True):
        text = annotations.text_of(record)
        found.append((text.characters, annotations.entities_in(record, text, NAMES)))
    return found


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.conll", "Zoë\tB-PER\r\nLi\tI-PER\r\nmet\tO\r\nAl\tB-PER\r\n\r\n"),
        ("train.txt", "-DOCSTART- X O\n\nZoë N I-PER\nLi N I-PER\n\nmet V O\nAl N I-PER"),
        ("train.iob", "# sent_id = 1\nZoë B-PER\nLi  L-PER\nmet O \nAl U-PER\n"),
        ("train.jsonl", json.dumps({"tokens": TOKENS, "ner_tags": [1, 2, 0, 1], "text": "other"})),
        ("train.jsonl", json.dumps({"text": TEXT, "label": [[11, 13, "PER"], [0, 6, "PER"]]})),
        ("train.csv", f"tokens,tags\n{TEXT},B-PER E-PER O S-PER"),
        ("train.csv", f'text,spans\n{TEXT},"[[0, 6, ""PER""], [11, 13, ""PER""]]"'),
    ],
    ids=range(7),
)
def test_every_layout_gives_the_same_entities(tmp_path, name, content):
    assert read(tmp_path, name, content) == [(TEXT, [(0, 6, "PER"), (11, 13, "PER")])]


def test_sentences_are_records_unless_documents_are_marked(tmp_path):
    lines = "Al I-PER\n\nLi I-PER\n"
    assert [text for text, _ in read(tmp_path, "train.conll", lines)] == ["Al", "Li"]
    both = ("Al Li", [(0, 2, "PER"), (3, 5, "PER")])
    assert read(tmp_path, "train.conll", f"-DOCSTART- O\n{lines}" * 2) == [both] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Al B-PER\nmet\n", "line 2: it has 1 column"),
        ({"tokens": TOKENS, "tags": ["O"]}, "line 1: it has 4 tokens but 1 tags"),
        ({"tokens": ["a"], "tags": [7]}, "the tag 7 has no name"),
        ({"text": TEXT, "spans": [[0, 99, "PER"]]}, "within the 13 characters"),
        ({"text": TEXT, "spans": [[0, 6, "A"], [4, 8, "B"]]}, "overlap"),
        ({"text": "😀 Al", "spans": [{"start": 3, "end": 4, "label": "A", "text": "Al"}]}, "emoji"),
    ],
    ids=range(6),
)
def test_malformed_records_are_explained(tmp_path, content, message):
    file = (
        ("train.conll", content)
        if isinstance(content, str)
        else ("train.jsonl", json.dumps(content))
    )
    with pytest.raises(ValueError, match=message):
        read(tmp_path, *file)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 4), st.sampled_from("AB"))))
def test_entities_survive_each_scheme(runs):
    entities, end = [], 0
    for gap, size, label in runs:
        entities.append(Entity(end + gap, end := end + gap + size, label))
    for prefixes in ("BI", "BIES", "BILU"):
        tags = TagSet(["O", *(f"{prefix}-{label}" for label in "AB" for prefix in prefixes)])
        assert entities_of(tags.names[n] for n in tags.numbers(entities, end + 1)) == entities


def test_words_keep_their_accents_and_part_at_punctuation():
    text = "Zoe\u0308's 東京 😀"
    spans = [(0, 2), (2, 3), (4, 5), (5, 6), (7, 7), (7, 8), (8, 9), (10, 11), (10, 11)]
    words = [text[a:b] for a, b in inputs._words(text, spans)]
    assert words == ["Zoe\u0308", "'", "s", "東", "京", "😀"]
