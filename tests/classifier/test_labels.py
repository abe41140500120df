import json

import pytest

from bigbird_ckpt.classifier.task import ClassifierTask
from bigbird_ckpt.config import flag_table
from bigbird_ckpt.data.splits import Split


def survey(folder, train, test=(), **given):
    task, params = ClassifierTask, flag_table.completed("classifier", given)
    splits = []
    for name, labels in (("train", train), ("test", test or train)):
        lines = (json.dumps({"text": "a", "label": label}) for label in labels)
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
        splits.append(Split(folder, name, task.columns(params)))
    found = task.survey(splits[0], splits[1:], params)
    return found["num_labels"], found["label_names"]


@pytest.mark.parametrize(
    ("train", "given", "found"),
    [
        ([0, "1.0", True], {}, (2, None)),
        (["pos", "neg", " POS", "mixed"], {}, (3, ["mixed", "neg", "pos"])),
        (["é", "e\u0301", "no", "No."], {}, (2, ["no", "é"])),
        (["good", 1], {"label_names": ["good", "bad"]}, (2, ["good", "bad"])),
        (["1.1", "1.10"], {"label_names": ["1.1", "1.10"]}, (2, ["1.1", "1.10"])),
        ([-1, 1], {"label_names": ["-1", "1"]}, (2, ["-1", "1"])),
    ],
)
def test_names_or_numbers(tmp_path, caplog, train, given, found):
    caplog.set_level("INFO", "bigbird_ckpt")
    assert survey(tmp_path, train, **given) == found
    assert caplog.messages[-1].count("(") == found[0]  # each class has its count


@pytest.mark.parametrize(
    ("train", "test", "given", "message"),
    [
        (["a", "b"], ["a", "c"], {}, "test.jsonl, line 2: .*the model's labels are"),
        ([0, 1], [2], {"num_labels": 3}, "test.jsonl, line 1: the label 2 never occurs"),
        ([0, 1, "l"], [], {}, "line 3: the label 'l' is a name, but 0"),
        (["a", "b", "c"], [], {"num_labels": 2}, "line 3: 'c' is label number 3"),
        (["a", "a"], [], {}, "no further label"),
        ([0, "1,000"], [], {}, "line 2: .*whole number"),
    ],
)
def test_doubtful_labels_are_named(tmp_path, train, test, given, message):
    with pytest.raises(ValueError, match=message):
        survey(tmp_path, train, test, **given)
