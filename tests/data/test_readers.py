import json
import tempfile
from pathlib import Path

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt.data import text_files
from bigbird_ckpt.data.splits import Split

CLEAN = '{"text": "café “au” lait", "label": 1}\n{"text": "=1+1\\nNULL", "label": 0}\n'
EXAMPLES = [("café “au” lait", 1), ("=1+1\nNULL", 0)]


def read(folder, content=None):
    if content is not None:
        Path(folder, "train.jsonl").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
    return [(record.text("text"), record.label("label", 2)) for record in Split(folder, "train")]


def write_tfrecords(path, examples):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for text, label in examples:
            example = tf.train.Example()
            example.features.feature["text"].bytes_list.value.append(text.encode())
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())


SAVED_AS = {
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n"),
    "no last newline": CLEAN.rstrip(),
    "joined files with marks": "\ufeff" + CLEAN.replace("\n", "\n\ufeff"),
    "spelling of keys": CLEAN.replace('"text"', '" Text"').replace("label", "LABEL"),
    "spelling of labels": CLEAN.replace("1}", "1.0}").replace(" 0}", '"0"}'),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_files_as_people_save_them(tmp_path, name):
    assert read(tmp_path, SAVED_AS[name]) == EXAMPLES


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a", "label": 0', "not JSON"),
        (b"[", "a JSON array is not a JSON object"),
        (b"# a comment", "'# a comment' is not a JSON object"),
        (b'{"text": ' + b"[" * 100_000, "too deeply nested"),
        (b'{"label": 0}', "no 'text' among the fields"),
        (b'{"text": " ", "label": 0}', "'text' is empty"),
        (b'{"text": 12, "label": 0}', "must be a string"),
        (b'{"text": "\\ud800", "label": 0}', "not valid Unicode"),
        (b'{"text": "caf\xe9", "label": 0}', "not valid utf-8"),
        (b'{"text": "a", "label": 0, "label": 1}', "appears 2 times"),
        (b'{"text": "a", "label": 2}', "raise --num_labels"),
        (b'{"text": "a", "label": -1}', "from 0 to 1"),
        (b'{"text": "a", "label": 0.5}', "from 0 to 1"),
        (b'{"text": "a", "label": null}', "from 0 to 1"),
        (b'{"text": "a", "label": "good"}', "'good'; use a whole number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(ValueError, match=f"train.jsonl, line 3.*{message}"):
        read(tmp_path, CLEAN.encode() + line)


def test_an_overlong_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_LENGTH", 20)
    with pytest.raises(ValueError, match="line 1: longer than 20"):
        read(tmp_path, CLEAN)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.text().filter(str.strip), st.integers(0, 1)), min_size=1, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.booleans(),
)
def test_any_text_comes_back_unchanged(examples, encoding, escape):
    lines = [json.dumps({"text": t, "label": n}, ensure_ascii=escape) for t, n in examples]
    with tempfile.TemporaryDirectory() as folder:
        assert read(folder, "\n".join(lines).encode(encoding)) == examples


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(["utf-8", "utf-16"]), st.integers(0, 160), st.binary(max_size=4))
def test_damage_gives_every_example_or_an_error_with_the_file(encoding, place, noise):
    content = CLEAN.encode(encoding)
    with tempfile.TemporaryDirectory() as folder:
        try:
            assert len(read(folder, content[:place] + noise + content[place + 1 :])) == 2
        except ValueError as error:
            assert "train.jsonl" in str(error)
            assert "\n" not in str(error)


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
        (["train.csv"], "convert train.csv"),
        (["train.jsonl"], "no examples"),
        (["train.jsonl", "train.tfrecord"], "different formats"),
    ],
)
def test_unusable_folders(tmp_path, names, message):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match=message):
        read(tmp_path)


def test_a_backup_is_reported_and_not_read(tmp_path, caplog):
    (tmp_path / "train.jsonl.bak").write_bytes(CLEAN.encode())
    assert read(tmp_path, CLEAN) == EXAMPLES
    assert "Not reading train.jsonl.bak" in caplog.text
