import csv
import gzip
import importlib
import io
import json
import sys
import tempfile
from pathlib import Path

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt.data.formats import text_files
from bigbird_ckpt.data.splits import NoSplit, Split
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.tasks.classification.labels import Labels

CLEAN = '{"text": "café “au” lait", "label": 1}\n{"text": "=1+1\\nNULL", "label": 0}\n'
EXAMPLES = [("café “au” lait", 1), ("=1+1\nNULL", 0)]
COLUMNS = {"text": ["text"], "label": ["label"]}


def saved(examples, ending, escape=False):
    objects = [{"text": text, "label": label} for text, label in examples]
    if ending == "jsonl":
        return "".join(json.dumps(x, ensure_ascii=escape) + "\n" for x in objects)
    if ending == "json":
        return json.dumps(objects, ensure_ascii=escape, indent=1)
    text = io.StringIO()
    writer = csv.writer(text, delimiter="," if ending == "csv" else "\t", lineterminator="\n")
    writer.writerows([("text", "label"), *examples])
    return text.getvalue()


ENDINGS = ["jsonl", "json", "csv", "tsv"]
TABLE = saved(EXAMPLES, "csv")


def read(folder, content=None, ending="jsonl", encoding=None):
    if content is not None:
        content = content.encode() if isinstance(content, str) else content
        Path(folder, f"train.{ending}").write_bytes(content)
    split = Split(folder, "train", COLUMNS, encoding=encoding)
    return [(r.text("text"), Labels(2).number(r)) for r in split]


def write_tfrecords(path, examples):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for text, label in examples:
            example = tf.train.Example()
            example.features.feature["text"].bytes_list.value.append(text.encode())
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())


SAVED_AS = {
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")
    },
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: f"\n \n{text}\n\n",
    "no last newline": str.rstrip,
    "spelling of names": lambda text: text.replace("text", " Text").replace("label", "LABEL "),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("name", SAVED_AS)
def test_files_as_people_save_them(tmp_path, name, ending):
    content = SAVED_AS[name](saved(EXAMPLES, ending))
    assert read(tmp_path, content, ending + ".gz" * (name == "gzip")) == EXAMPLES


@pytest.mark.parametrize(
    ("ending", "content"),
    [
        ("jsonl", "\ufeff" + CLEAN.replace("\n", "\n\ufeff")),
        ("jsonl", CLEAN.replace("1}", "1.0}").replace(" 0}", '"0"}')),
        ("jsonl", CLEAN.replace("\n", "\n\n \n")),
        ("csv", TABLE.replace(",", ";").replace(";1", ";1,0")),
        ("csv", "Reviews, May\n\n" + TABLE),
        ("csv", TABLE.replace(",1\n", ",1.0\n,\n\n")),
        ("csv", TABLE.replace(",1\n", ",1\ntext,label\n")),
    ],
    ids=["joined", "labels", "gaps", "semicolons", "title", "empty rows", "joined tables"],
)
def test_habits_of_one_format(tmp_path, ending, content):
    assert read(tmp_path, content, ending) == EXAMPLES


def test_windows_1252_that_looks_like_utf_8_in_one_place(tmp_path):
    examples = [("„groß“, schön, müde, später", 1)]
    assert read(tmp_path, saved(examples, "csv").encode("cp1252"), "csv") == examples


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    ("text", "encoding", "name"),
    [
        ("Это очень хороший фильм, я советую его всем своим друзьям.", "cp1251", "Windows-1251"),
        ("これはとても良い映画です。おすすめします。", "shift_jis", "CP932"),
        ("这是一部非常好的电影，我推荐给大家。", "gbk", "GB18030"),
        ("A ticket costs £5.", "cp1252", "Windows-1252"),
    ],
)
def test_an_encoding_is_detected_and_named(tmp_path, caplog, ending, text, encoding, name):
    examples = [("plain", 0), *[(text, 1)] * 3]
    assert read(tmp_path, saved(examples, ending).encode(encoding), ending) == examples
    assert f"reading it as {name}" in caplog.text


@pytest.mark.parametrize("start", ["%PDF-1.4 é", "GIF89a", "\x1b$B\x0c", '<meta charset="cp1251">'])
@pytest.mark.parametrize("filler", [0, 2**21])
def test_valid_utf_8_is_always_read(tmp_path, caplog, start, filler):
    lines = [start, "a" * filler + "%PDF-", "%PDF- café"]
    (tmp_path / "train.txt").write_text("\n".join(lines), encoding="utf-8")
    assert [r.text("text") for r in Split(tmp_path, "train", {"text": ["text"]}, True)] == lines
    assert not caplog.text


def test_another_encoding_that_shows_only_late_is_refused(tmp_path):
    with pytest.raises(ValueError, match="line 3: not valid utf-8 text.*--encoding"):
        read(tmp_path, saved([("a" * 2**21, 0), ("café", 1)], "csv").encode("cp1252"), "csv")


def test_a_named_encoding_overrules_detection(tmp_path, caplog):
    examples = [("Příliš žluťoučký kůň", 1)]
    assert read(tmp_path, saved(examples, "csv").encode("cp1250"), "csv", "cp1250") == examples
    assert not caplog.text
    with pytest.raises(ValueError, match="'klingon', which Python does not know"):
        read(tmp_path, encoding="klingon")


def test_a_stray_byte_among_utf_8_is_named(tmp_path, caplog):
    with pytest.raises(ValueError, match="line 3: not valid utf-8"):
        read(tmp_path, CLEAN.encode() + b'{"text": "caf\xe9", "label": 0}', encoding="utf8")
    read(tmp_path)
    assert "train.jsonl is not UTF-8" in caplog.text


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("form", ["{text},{label}", "{label},{text}", "{id},{text},{label}"])
def test_a_stray_quote_and_an_inch_mark_merge_no_rows(tmp_path, delimiter, form):
    texts = ["fine", '"Great film', "dull", "slow", 'on a screen of 55"', "good"]
    rows = [{"id": f"doc-{i}", "text": text, "label": i % 2} for i, text in enumerate(texts)]
    lines = [form.replace("{", "").replace("}", ""), *(form.format(**row) for row in rows)]
    with pytest.raises(ValueError, match="line 3: a quote opens .* 3 line.* rows of their own"):
        read(tmp_path, "\n".join(lines).replace(",", delimiter), "csv")


def test_a_text_of_several_lines_with_commas_is_one_text(tmp_path, caplog):
    examples = [("Dear all, hello\nwell, it rains\nbye, Ann", 1)]
    assert read(tmp_path, saved(examples, "csv"), "csv") == examples and not caplog.text


def test_a_value_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "train.csv").write_text("content,kind\nhello,text\nbye,text\n")
    with pytest.raises(ValueError, match="line 1: there is no column 'text'"):
        list(Split(tmp_path, "train", {"text": ["text"]}))


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    examples = [('"No," she said', 1), ('5" tall', 0)]
    content = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in examples)
    assert read(tmp_path, content, "tsv") == examples


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_document_of_several_megabytes(tmp_path, ending):
    examples = [('a "long" é,\n' * 400_000, 1), *EXAMPLES]
    assert read(tmp_path, saved(examples, ending), ending) == examples


@pytest.mark.parametrize("ending", ENDINGS)
def test_memory_is_flat_at_ten_times_the_size(tmp_path, ending, python_peak):
    def load(count):
        split = Split(tmp_path, "train", COLUMNS)
        store = TokenStore(([[len(r.text("text"))] * 999] for r in split), [(999,)])
        assert len(store) == count

    def peak(count):
        (tmp_path / f"train.{ending}").write_text(saved([("word " * 4000, 1)] * count, ending))
        return python_peak(lambda: load(count))

    peak(1)  # The first file that a process reads loads the 24 MB of chardet's models.
    assert peak(1500) < 1.2 * peak(150)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE + "a, b,1\n", "line 5: the row has 3 fields"),
        (TABLE + "a\n", "line 5: the row has 1 fields"),
        (TABLE + '"a,1\nb,0\n', "line 5: a quoted field does not end"),
        (TABLE + ",1\n", "line 5: 'text' is empty"),
        (TABLE + "a,\n", "line 5: 'label' is empty"),
        (TABLE.replace("text", "body"), "line 1: there is no column 'text'.*--text_column"),
        ("text,label,label\na,0,1", "line 2: the field 'label' appears 2 times"),
    ],
)
def test_a_bad_row_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"train.csv, {message}"):
        read(tmp_path, content, "csv")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a", "label": 0', "not JSON"),
        (b"[", "expected a JSON object"),
        (b"# a comment", "found '# a comment'"),
        (b'{"text": ' + b"[" * 100_000, "more than 100 levels"),
        (b'{"label": 0}', "no 'text' among the fields"),
        (b'{"text": " ", "label": 0}', "'text' is empty"),
        (b'{"text": 12, "label": 0}', "must be a string"),
        (b'{"text": "\\ud800", "label": 0}', "not valid Unicode"),
        (b'{"text": "a", "label": 0, "label": 1}', "appears 2 times"),
        (b'{"text": "a", "label": 2}', "raise --num_labels"),
        (b'{"text": "a", "label": -1}', "from 0 to 1"),
        (b'{"text": "a", "label": 0.5}', "from 0 to 1"),
        (b'{"text": "a", "label": null}', "'label' is empty"),
        (b'{"text": "a", "label": "good"}', "'good'; use a whole number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(ValueError, match=f"train.jsonl, line 3.*{message}"):
        read(tmp_path, CLEAN.encode() + line)


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_overlong_record_is_refused(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(text_files, "MAX_RECORD_LENGTH", 99)
    with pytest.raises(ValueError, match=r"line \d: the record is longer than 99"):
        read(tmp_path, saved([("a\n" * 60, 1)], ending), ending)


def test_a_file_that_decompresses_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "ALWAYS_DECOMPRESSED", 2**20)
    with pytest.raises(ValueError, match="grows over 200 times"):
        read(tmp_path, gzip.compress(b" " * 2**23), "jsonl.gz")


# Tables cannot hold these as text: they end lines or files, or mark an encoding.
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")).filter(str.strip)


@settings(max_examples=200)
@given(
    st.lists(st.tuples(TEXTS, st.integers(0, 1)), min_size=1, max_size=4),
    st.sampled_from(ENDINGS),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.booleans(),
)
def test_any_text_comes_back_unchanged(examples, ending, encoding, escape):
    with tempfile.TemporaryDirectory() as folder:
        assert read(folder, saved(examples, ending, escape).encode(encoding), ending) == examples


@pytest.mark.parametrize("escape", [False, True])
@pytest.mark.parametrize("ending", ["jsonl", "json"])
def test_json_also_holds_what_tables_cannot(tmp_path, ending, escape):
    examples = [("\ufeffa\0b\r\nc\r\ufeff", 1), ("\0", 0)]
    assert read(tmp_path, saved(examples, ending, escape), ending) == examples


@settings(max_examples=600)
@given(
    st.sampled_from(ENDINGS),
    st.sampled_from([str.encode, SAVED_AS["utf-16"], SAVED_AS["gzip"]]),
    st.floats(0, 1),
    st.binary(max_size=3) | st.sampled_from([bytes([x]) for x in b'"\n,\t[]{}\\']),
)
def test_damage_gives_every_example_or_an_error_with_the_file(ending, encode, share, noise):
    content = encode(saved(EXAMPLES, ending))
    place = int(share * len(content))
    with tempfile.TemporaryDirectory() as folder:
        try:
            assert len(read(folder, content[:place] + noise + content[place + 1 :], ending)) == 2
        except ValueError as error:
            assert f"train.{ending}" in str(error)
            assert "\n" not in str(error)


def test_a_folder_for_each_label(tmp_path, caplog):
    for text, label in EXAMPLES:
        (tmp_path / f"train/{label}").mkdir(parents=True)
        (tmp_path / f"train/{label}/a.txt").write_bytes(text.encode("utf-16"))
    for stray in ("0/.DS_Store", "1/photo.png", "urls.txt"):
        (tmp_path / "train" / stray).touch()
    assert read(tmp_path) == EXAMPLES[::-1]
    assert "Not reading photo.png" in caplog.text and "Not reading urls.txt" in caplog.text


def test_tfds_names_need_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(ValueError, match="tfds extra"):
        read("tfds://reviews")


def test_a_tfds_data_set_in_a_local_folder(tmp_path, monkeypatch):
    tfds = importlib.import_module("tensorflow_datasets")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    class OwnReviews(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "body": tfds.features.Text(),
                "stars": tfds.features.ClassLabel(num_classes=2),
            }
            features = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(
                builder=self, features=features, supervised_keys=("body", "stars")
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((i, {"body": text, "stars": label}) for i, (text, label) in enumerate(EXAMPLES))

    OwnReviews().download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    assert sorted(read("tfds://own_reviews")) == sorted(EXAMPLES)
    with pytest.raises(NoSplit):
        Split("tfds://own_reviews", "validation", COLUMNS)
    with pytest.raises(ValueError, match="Cannot load the split 'test'"):
        list(Split("tfds://own_reviews", "test", COLUMNS))


def test_tfrecord_shards_are_read_in_order(tmp_path):
    write_tfrecords(tmp_path / "train.tfrecord-00001-of-00002", EXAMPLES[1:])
    write_tfrecords(tmp_path / "train.tfrecord-00000-of-00002", EXAMPLES[:1])
    assert read(tmp_path) == EXAMPLES


def test_a_truncated_tfrecord_is_named(tmp_path):
    path = tmp_path / "train.tfrecord"
    write_tfrecords(path, EXAMPLES)
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(ValueError, match="record 2: damaged"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "has no train.jsonl"),
        (["train.xls"], "convert or rename train.xls"),
        (["train.csv", "train.csv.gz"], "the same examples"),
        (["train.jsonl"], "no examples"),
        (["train.jsonl", "train.tfrecord"], "different formats"),
    ],
)
def test_unusable_folders(tmp_path, names, message):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match=message):
        read(tmp_path)


@pytest.mark.parametrize("name", ["train.jsonl.bak", "train (1).jsonl", "train_old.jsonl"])
def test_a_backup_is_reported_and_not_read(tmp_path, caplog, name):
    (tmp_path / name).write_bytes(CLEAN.encode())
    assert read(tmp_path, CLEAN) == EXAMPLES
    assert f"Not reading {name}" in caplog.text
