"""Reading entities: CoNLL's columns, tokens with tags, and texts with spans."""

import io
import itertools
import json
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigbird_ckpt.data.splits import Split
from bigbird_ckpt.tasks.tagging import annotations, inputs
from bigbird_ckpt.tasks.tagging.tags import Entity, TagSet, entities_of
from bigbird_ckpt.tasks.tagging.task import TaggingTask

TEXT, TOKENS = "Zoë Li met Al", ["Zoë", "Li", "met", "Al"]
NAMES = ["O", "B-PER", "I-PER"]
DOCCANO = [{"label": "PER", "start_offset": a, "end_offset": b} for a, b in [(0, 6), (11, 13)]]
STUDIO = [{"start": a, "end": b, "labels": ["PER"]} for a, b in [(0, 6), (11, 13)]]
ANNOTATION = {"result": [{"value": span} for span in STUDIO] + [{"type": "relation"}]}


def lines(form, tags="B-PER I-PER O B-PER"):
    cells = enumerate(zip(TOKENS, tags.split(), strict=True), 1)
    return "".join(form.format(i=i, word=word, tag=tag) + "\n" for i, (word, tag) in cells)


def read(folder, name, content):
    (folder / name).write_text(content, encoding="utf-8", newline="")
    found = []
    for record in Split(folder, "train", TaggingTask({}).columns(), True):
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
        ("train.jsonl", json.dumps({"text": TEXT, "label": [[11.0, 13.0, "PER"], [0, 6, "PER"]]})),
        ("train.csv", f"tokens,tags\n{TEXT},B-PER E-PER O S-PER"),
        ("train.csv", f'text,spans\n{TEXT},"[[0, 6, ""PER""], [11, 13, ""PER""]]"'),
        ("train.conll", lines("{i}\t{word}\t{tag}")),
        ("train.conll", "word tag\n" + lines("{word} {tag}")),
        ("train.conll", "# id 5239d808 domain=en\n" + lines("{word} _ _ {tag}")),
        ("train.conll", lines("{word} NN B-NP {tag}")),
        ("train.conll", "#\tnews.example\n" + lines("{i}\t{word}\t{tag}\tO")),
        ("train.iob2", lines("{i}\t{word}\t{tag}\t-\tann")),
        ("train.bio", lines("{tag}\t{word}")),
        (
            "train.conllu",
            "1-2" + "\t_" * 9 + "\n" + lines("{i}\t{word}" + "\t_" * 7 + "\tNE={tag}"),
        ),
        ("train.conll", lines("{word} {tag}", "PER PER O PER")),
        ("train.conll", lines("{word} {tag}", "PER_B PER_I - PER_B")),
        ("train.conll", lines("{word} {tag}", "b-PER i-PER o b-PER")),
        ("train.jsonl", json.dumps({"text": TEXT, "entities": DOCCANO})),
        ("train.json", json.dumps([{"text": TEXT, "label": STUDIO}])),
        ("train.json", json.dumps([{"data": {"text": TEXT}, "annotations": [ANNOTATION]}])),
    ],
    ids=itertools.count(),
)
def test_every_layout_gives_the_same_entities(tmp_path, name, content):
    assert read(tmp_path, name, content) == [(TEXT, [(0, 6, "PER"), (11, 13, "PER")])]


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("B I I B", [(0, 10, "ENTITY"), (11, 13, "ENTITY")]),
        ("B-A M-A E-A S-A", [(0, 10, "A"), (11, 13, "A")]),
        ("N N V I", [(0, 3, "N"), (4, 6, "N"), (7, 10, "V"), (11, 13, "I")]),
    ],
)
def test_other_schemes(tmp_path, tags, entities):
    assert read(tmp_path, "train.conll", lines("{word} {tag}", tags)) == [(TEXT, entities)]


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
        ({"text": TEXT, "label": [STUDIO[0] | {"labels": ["A", "B"]}]}, "keep one"),
        ({"data": {"text": TEXT}, "annotations": [ANNOTATION, {"result": []}]}, "that differ"),
        ({"tokens": ["a"], "tags": [7]}, "the tag 7 has no name"),
        ({"text": TEXT, "spans": [[0, 99, "PER"]]}, "within the 13 characters"),
        ({"text": TEXT, "spans": [[0, 6, "A"], [4, 8, "B"]]}, "overlap"),
        ({"text": "😀 Al", "spans": [{"start": 3, "end": 4, "label": "A", "text": "Al"}]}, "emoji"),
    ],
    ids=itertools.count(),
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
    for prefixes in ("BI", "BIES", "BILU", "BMES"):
        tags = TagSet(["O", *(f"{prefix}-{label}" for label in "AB" for prefix in prefixes)])
        assert entities_of(tags.names[n] for n in tags.numbers(entities, end + 1)) == entities


def test_words_keep_their_accents_and_part_at_punctuation():
    text = "Zoe\u0308's 東京 😀"
    spans = [(0, 2), (2, 3), (4, 5), (5, 6), (7, 7), (7, 8), (8, 9), (10, 11), (10, 11)]
    words = [text[a:b] for a, b in inputs._words(text, spans)]
    assert words == ["Zoe\u0308", "'", "s", "東", "京", "😀"]


@pytest.mark.parametrize("writer", ["escaped", "openpyxl", "excel"])
def test_offsets_in_a_workbook_count_crlf_as_two(tmp_path, writer):
    path, text = tmp_path / "train.xlsx", "a\r\nb\nAl met"
    book = openpyxl.Workbook()
    book.active.append(["text", "spans"])
    book.active.append([text if writer == "openpyxl" else text.replace("\r", "_x000D_"), "[]"])
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            part = source.read(name)
            if writer == "excel" and not part.startswith(b"<?"):  # whose own line end is CRLF
                part = (b'<?xml version="1.0"?>\n' + part).replace(b"\n", b"\r\n")
            target.writestr(name, part)
    [record] = Split(tmp_path, "train", TaggingTask({}).columns(), counts_characters=True)
    assert record.text("text") == text
