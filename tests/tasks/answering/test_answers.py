"""Reading questions: SQuAD's layout, flat rows, and offsets that are wrong."""

import csv
import json

import pytest

from bigbird_ckpt.data.records import Record
from bigbird_ckpt.data.splits import Split
from bigbird_ckpt.tasks.answering.answers import Answer, answers_of, locate
from bigbird_ckpt.tasks.answering.metrics import exact_match_and_f1
from bigbird_ckpt.tasks.answering.task import AnsweringTask

CONTEXT = "Zoë 😀 met\r\nthe ox. Later, much later, the ox left."
QAS = [
    {"id": "a", "question": "Who?", "answers": [{"text": "ox", "answer_start": 15}]},
    {"id": "b", "question": "Why?", "answers": [], "is_impossible": True},
]
ARTICLE = {"title": "t", "paragraphs": [{"qas": QAS, "context": CONTEXT}]}
ROWS = [
    {"question": "Who?", "context": CONTEXT, "answers": {"text": ["ox"], "answer_start": [15]}},
    {"question": "Why?", "context": CONTEXT, "answers": {"text": [], "answer_start": []}},
]


def read(path):
    columns = AnsweringTask({}).columns()
    records = Split(path, "train", columns, counts_characters=True)
    return [(x.text("question"), x.text("context"), answers_of(x)) for x in records]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"version": "v2.0", "data": [ARTICLE]}),
        json.dumps({"data": [ARTICLE], "version": {"major": [2]}}, indent=1),
        json.dumps({"data": ROWS}),
        json.dumps(ARTICLE),
        json.dumps(ROWS),
        "\n".join(map(json.dumps, ROWS)),
        [
            ["question", "context", "answers"],
            *([*x.values()][:2] + [json.dumps(x["answers"])] for x in ROWS),
        ],
        [
            ["Question", "Context", "answer", "answer_start"],
            ["Who?", CONTEXT, "ox", "15.0"],
            ["Why?", CONTEXT, "", ""],
        ],
    ],
    ids=range(8),
)
def test_every_layout_gives_the_same_questions(tmp_path, content):
    path = tmp_path / ("train.json" if isinstance(content, str) else "train.csv")
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(content) if isinstance(content, str) else csv.writer(file).writerows(content)
    assert read(path) == [("Who?", CONTEXT, [Answer("ox", 15)]), ("Why?", CONTEXT, [])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"data": [\n{"paragraphs": 3}]}', "line 2, item 1: 'paragraphs' must be a list"),
        ('{"data": [{"paragraphs": [{"qas": [{}]}]}]}', "question 1: there is no 'question'"),
        (json.dumps({"data": ROWS}) * 2, "further objects"),
        (json.dumps({"data": ROWS})[:-9], "not JSON"),
        (json.dumps(ROWS[0] | {"answers": [3]}), "line 1: 'answers' is .3."),
        (json.dumps(ROWS[0] | {"answers": "{'text': ['ox']}"}), "not JSON; write it with json"),
        (json.dumps(ROWS[0] | {"answers": "ox", "answer_start": "x"}), "'answer_start' is 'x'"),
    ],
    ids=range(7),
)
def test_malformed_questions_are_explained(tmp_path, content, message):
    (tmp_path / "train.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("text", "start", "expected"),
    [
        (" ox", 14, ((15, 17), False)),
        ("ox", 41, ((42, 44), True)),
        ("ox", 28, (None, True)),
        ("met the", 99, ((6, 14), True)),
        ("ox", None, ((15, 17), False)),
    ],
)
def test_only_an_unambiguous_offset_is_repaired(text, start, expected):
    assert locate(Record([("context", CONTEXT)], "here"), Answer(text, start)) == expected


def test_an_answer_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="here: the answer 'cat' is not in the context"):
        locate(Record([("context", CONTEXT)], "here"), Answer("cat", 0))


def test_exact_match_and_f1():
    assert exact_match_and_f1("The  Ox!", ["cat", "an ox"]) == (100, 100)
    assert exact_match_and_f1("big red ox", ["ox"]) == (0, 50)
    assert exact_match_and_f1("", []) == (100, 100)
    assert exact_match_and_f1("", ["ox"]) == exact_match_and_f1("ox", []) == (0, 0)
