import csv
import io
import json
import zipfile

import openpyxl
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from bigbird_ckpt.data.formats import text_files
from bigbird_ckpt.data.formats.readers import read_file
from bigbird_ckpt.data.formats.writers import WRITERS, write_csv, writer_for
from bigbird_ckpt.data.records import Reading


def test_text_stays_text_in_a_spreadsheet():
    guarded = ["=1+1", " @a", "-x", "\t=b", "-5-3", "+1+cmd|a", "-5\n=1"]
    plain = ["a=b", "007", "2024-01", "-5", "+1.5e3", "-", "1" * 16, "\tb", 'say "é",\ntwice']
    write_csv(file := io.BytesIO(), [dict(enumerate(x)) for x in (guarded, plain, [-1.5])])
    rows = csv.reader(io.StringIO(file.getvalue().decode("utf-8-sig"), newline=""))
    assert list(rows)[1:] == [[f"'{text}" for text in guarded], plain, ["-1.5"]]


ROWS = [{"text": "=1+1", "label": 1}, {"text": "007 é\x01\n_x0041_", "label": 0}]


def written(folder, ending, rows=ROWS):
    with (path := folder / f"out{ending}").open("wb") as file:
        writer_for(path).write(file, iter(rows))
    return path


def read(path):
    records = read_file(path, Reading({"text": ["text"], "label": ["label"]}))
    return [{"text": r.text("text"), "label": int(r.value("label"))} for r in records]


def test_each_name_gets_its_own_format(tmp_path):
    assert json.loads(written(tmp_path, ".json").read_bytes()) == ROWS
    assert parquet.read_table(written(tmp_path, ".PARQUET")).to_pylist() == ROWS
    assert written(tmp_path, ".tsv").read_text("utf-8-sig").startswith('"text"\t"label"\n')
    text, label = openpyxl.load_workbook(written(tmp_path, ".xlsx")).active[2]
    assert (text.value, text.data_type, label.value) == ("=1+1", "s", 1)
    with pytest.raises(ValueError, match="out.xls in; use .jsonl"):
        written(tmp_path, ".xls")


@settings(max_examples=40)
@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\r")).filter(str.strip),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(sorted(WRITERS.keys() - {".csv", ".tsv"})),
)
def test_any_text_is_read_as_it_was_written(tmp_path_factory, texts, ending):
    rows = [*ROWS, *({"text": text, "label": 1} for text in texts)]
    assert read(written(tmp_path_factory.mktemp("out"), ending, rows)) == rows


def test_a_text_that_excel_would_cut_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot hold 40,000 characters"):
        written(tmp_path, ".xlsx", [{"text": "a" * 40_000}])


def test_a_workbook_as_people_keep_it(tmp_path, caplog):
    book = openpyxl.Workbook()
    book.active.append(["Notes for the reader"])
    sheet = book.create_sheet("Data")
    for row in (
        ["Reviews, May"],
        [],
        [None, "Text", "LABEL"],
        [None, 1984, 1],
        [],
        [None, "b", 0.0],
    ):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [{"text": "1984", "label": 1}, {"text": "b", "label": 0}]
    assert "sheet Data, and not Sheet" in caplog.text


@pytest.mark.parametrize("ending", [".xlsx", ".parquet"])
def test_damaged_misnamed_and_swollen_files_are_refused(tmp_path, monkeypatch, ending):
    path = written(tmp_path, ending, ROWS * 50)
    (tmp_path / "a.csv").write_bytes(path.read_bytes())
    with pytest.raises(ValueError, match="needs the extension .xlsx and a Parquet file .parquet"):
        read(tmp_path / "a.csv")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="when decompressed"):
        patch.setattr(text_files, "ALWAYS_DECOMPRESSED", 0)
        patch.setattr(text_files, "MAX_RATIO", 0)
        read(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=f"out{ending} is damaged"):
        read(path)


def test_another_zip_file_is_no_workbook(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as file:
        file.writestr("a.txt", "text")
    with pytest.raises(ValueError, match="no .xlsx workbook"):
        read(tmp_path / "a.xlsx")


def test_an_error_cell_is_no_value_but_harms_no_other_column(tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "label", "note"], ["a", 1, "#REF!"], ["#DIV/0!", 0]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="row 3: 'text' is the spreadsheet error #DIV/0!"):
        read(tmp_path / "a.xlsx")
    for ending in (".xlsx", ".csv"):
        with pytest.raises(ValueError, match="2: 'label' is the spreadsheet error #N/A"):
            read(written(tmp_path, ending, [{"text": "a", "label": "#N/A"}]))


def test_a_parquet_value_that_python_lacks_matters_only_where_it_is_used(tmp_path):
    times = {"ns": pyarrow.array([1], "timestamp[ns]"), "far": pyarrow.array([2**30], "date32")}
    parquet.write_table(
        pyarrow.table({"text": ["a"], "label": [1], **times}), tmp_path / "a.parquet"
    )
    assert read(tmp_path / "a.parquet") == [{"text": "a", "label": 1}]
    with pytest.raises(ValueError, match="row 1: 'far' cannot be read as date32"):
        next(read_file(tmp_path / "a.parquet", Reading())).value("far")
