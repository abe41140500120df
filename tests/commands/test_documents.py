"""Each row gets its result or an error, and results replace nothing but results."""

import json
import shutil
from pathlib import Path

import openpyxl
import pytest

from bigbird_ckpt.commands.documents import Documents, checked_files
from bigbird_ckpt.config.commands import DocumentSettings
from bigbird_ckpt.config.run import DataSettings
from bigbird_ckpt.data.records import Reading
from bigbird_ckpt.tasks.rows import Rows

STORED = Path(__file__).parents[1] / "fixtures/formats/1"


def texts(path):
    return [x.text("text") for x in Documents(path, Reading({"text": ["text"]}), None)]


@pytest.mark.parametrize(
    ("name", "top", "empty"),
    [
        ("a.csv", "text\na\n", "\n"),
        ("a.csv", "text\na\n", '""\n'),
        ("a.csv", "text,note\na,\n", ",\n"),
        ("a.txt", "z\na\n", " \n"),
    ],
)
def test_an_empty_row_shifts_no_later_result(tmp_path, name, top, empty):
    (path := tmp_path / name).write_text(top + empty + top.partition("\n")[2])
    with pytest.raises(ValueError, match="line 3: the row is empty"):
        texts(path)
    path.write_text(top + empty * 2)
    assert texts(path)[-1] == "a"


def test_one_column_saved_with_semicolons_keeps_its_commas(tmp_path):
    (tmp_path / "a.csv").write_text('text\nDull, and long\n"a; b"\n')
    assert texts(tmp_path / "a.csv") == ["Dull, and long", "a; b"]


def test_an_empty_row_of_a_workbook_shifts_no_later_result(tmp_path):
    book = openpyxl.Workbook()
    for row in (["text"], ["a"], [], ["b"]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="row 3: the row is empty"):
        texts(tmp_path / "a.xlsx")


@pytest.mark.parametrize("table", ["dict", "pandas"])
def test_columns_in_memory_give_a_record_for_each_row(table):
    table = dict if table == "dict" else pytest.importorskip("pandas").DataFrame
    rows = Rows.of(table({"text": [*"abc"]}), table({"stars": [3, 1, 2]}), ["text"], "label")
    assert [(x.text("text"), x.value("label")) for x in rows] == [("a", 3), ("b", 1), ("c", 2)]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ({"text": "ab"}, None, r"x\['text'\] is one string"),
        ({"text": ["a"], "id": [1, 2]}, None, "make them agree"),
        ({"a", "b"}, None, "no order"),
        (["a", "b"], "no", "y is one string"),
    ],
)
def test_what_is_no_list_of_rows_is_refused(x, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Rows.of(x, y, ["text"], "label")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("moved.jsonl", (STORED / "train.jsonl").read_text("utf-8"), "holds documents"),
        ("test.csv", "label,Text\n1,a", "holds documents"),
        ("squad.json", json.dumps({"data": [{"question": "a"}]}), "holds documents"),
        ("run/eval_results.json", '{"format_version": 1}', "belongs to the model"),
        ("run/labels.csv", "text,label,format_version\na,1,1", None),
        ("empty.csv", "", None),
    ],
    ids=range(6),
)
def test_results_replace_neither_data_nor_the_model(tmp_path, name, content, message):
    shutil.copytree(STORED / "run", tmp_path / "run")
    (tmp_path / name).write_text(content, "utf-8")
    files = {"run_dir": tmp_path / "run", "input_file": __file__, "output_file": tmp_path / name}
    settings = DocumentSettings(**files), DataSettings()
    if message is None:
        assert checked_files(*settings)[1] == tmp_path / name
    else:
        with pytest.raises(ValueError, match=message):
            checked_files(*settings)


def test_a_folder_gives_each_text_file_with_its_name(tmp_path, caplog):
    with pytest.raises(ValueError, match="no .txt or .md files"):
        texts(tmp_path)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/007.txt").write_text("Caf\u00e9,\n\nin two lines\n", "utf-16")
    for name in ("b.TXT", ".hidden.txt", "scan.pdf"):
        (tmp_path / name).write_text(name)
    documents = Documents(tmp_path, Reading({"text": ["text"]}), "file")
    assert [(documents.key(x), x.text("text")) for x in documents] == [
        ({"file": "b.TXT"}, "b.TXT"),
        ({"file": "old/007.txt"}, "Caf\u00e9,\n\nin two lines"),
    ]
    assert "Not reading scan.pdf" in caplog.text
    with pytest.raises(ValueError, match="reads question and context"):
        list(Documents(tmp_path, Reading({"question": ["q"], "context": ["c"]}), None))
    (tmp_path / "a.txt").write_text(" \n")
    with pytest.raises(ValueError, match="a.txt is empty"):
        texts(tmp_path)
