import json

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from bigbird_ckpt import TextClassifier
from bigbird_ckpt.config import flag_table
from bigbird_ckpt.data.splits import Split
from bigbird_ckpt.tasks.classification.task import ClassifierTask
from bigbird_ckpt.tasks.rows import Rows
from bigbird_ckpt.text.vocabulary import Vocabulary

MULTI = {"problem_type": "multi_label_classification"}


def survey(folder, train, test=(), **given):
    task = ClassifierTask(flag_table.completed("classifier", given))
    splits = []
    for name, labels in (("train", train), ("test", test or train)):
        lines = (json.dumps({"text": "a", "label": label}) for label in labels)
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
        splits.append(Split(folder, name, task.columns()))
    found = task.settings_from_data(splits[0], splits[1:])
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
        ([2, 0, 1], {}, (3, None)),
        ([10, "2", 1.0, "10"], {}, (3, ["1", "2", "10"])),
        ([1, 2, 3], {"num_labels": 3}, (3, ["1", "2", "3"])),
        ([-1, 1], {}, (2, ["-1", "1"])),
        (["true", False, "mixture", True], {}, (3, ["false", "mixture", "true"])),
        (["CO", "Co", "co.", "iOS", "IOS", "Ja", "ja"], {}, (4, ["CO", "Co", "iOS", "Ja"])),
        (["CO", "Co", "Fe"], {"label_names": ["co", "fe"]}, (2, ["co", "fe"])),
        (["Polish", "polish"], {"label_names": ["polish", "Polish"]}, (2, ["polish", "Polish"])),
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
        (["[1, 0]", "[0, 1]"], [], {}, "line 1: .*--problem_type=multi_label"),
        ([[0, 1, 1], [0, 1]], [], MULTI, "line 2: .*each of the 3 classes"),
        ([[0, 1], [1, 0]], [], MULTI | {"num_labels": 3}, "line 1: .*each of the 3 classes"),
        ([[1], [0, 1, 1]], [], MULTI, "line 2: .*in one way"),
        ([0, 1, 2], [], {"num_labels": 2}, "line 3: .*raise --num_labels"),
        ([1, 2, 3, 3, 9], [], {}, "line 5: the label 9 occurs only here.*from 1 to 3"),
        ([0, 0.5], [], {}, "line 2: .*--problem_type=regression"),
        ([0, "1,000"], [], {}, "line 2: .*whole number"),
    ],
)
def test_doubtful_labels_are_named(tmp_path, train, test, given, message):
    with pytest.raises(ValueError, match=message):
        survey(tmp_path, train, test, **given)


def test_spellings_that_are_alike_are_reported(tmp_path, caplog):
    survey(tmp_path, ["good", "Good", "CO", "Co"])
    survey(tmp_path, ["007", "7", "8"])
    assert "'007' and '7' count as one class" in caplog.text
    assert "'good' and 'Good' count as one class" in caplog.text
    assert "'CO' and 'Co' count as different classes" in caplog.text


@pytest.fixture(scope="module")
def targets():
    """Gives the classes and the targets of records. `start` has a starting model's flags."""
    vocabulary = Vocabulary.train(["a b"], 512)

    def read(records, start=(), **given):
        params = flag_table.completed("classifier", given) | dict(start)
        task = ClassifierTask(params | ClassifierTask(params).settings_from_data(records, []))
        store = task.tokenize(records, vocabulary)
        return [*task.problem.names], [store.example(i)[1].tolist() for i in range(len(store))]

    return read


def rows(labels):
    return Rows.of(["a"] * len(labels), labels, ["text"], "label")


@pytest.mark.parametrize(
    "bits", [[[1, 0], [0, 1]], [[0, 1], [0, 0]], [[1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]]]
)
@pytest.mark.parametrize(
    "spelled",
    [list, json.dumps, np.float32, np.bool_, lambda x: str(np.float32(x)), lambda x: str(x)[1:-1]],
)
def test_multi_hot_labels(targets, bits, spelled):
    assert targets(rows([*map(spelled, bits)]), **MULTI) == ([*range(len(bits[0]))], bits)


def test_lists_of_classes_stay_lists(targets):
    assert targets(rows([[0, 1], [1], []]), **MULTI)[1] == [[1, 1], [0, 1], [0, 0]]
    by_name = rows([{"b": 1, "a": 0}, {"b": 0, "a": 1}])
    assert targets(by_name, **MULTI) == (["a", "b"], [[0, 1], [1, 0]])


def test_numbers_get_the_files_names_and_never_the_starting_models(targets, tmp_path):
    start = {"label_names": ["bad", "good"]}
    assert targets(rows([0, 1]), start) == ([0, 1], [[0], [1]])
    features = json.dumps({"info": {"features": {"label": {"names": ["good", "bad"]}}}})
    table = pyarrow.table({"text": ["a", "b"], "label": [0, 1]}, metadata={"huggingface": features})
    parquet.write_table(table, tmp_path / "train.parquet")
    split = Split(tmp_path, "train", {"text": ["text"], "label": ["label"]})
    assert targets(split) == (["good", "bad"], [[0], [1]])
    assert targets(split, start) == (["bad", "good"], [[1], [0]])


@pytest.mark.slow
def test_fit_learns_multi_hot_targets_and_predict_takes_columns():
    flags = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 1}
    flags |= {"num_hidden_layers": 1, "max_encoder_length": 8, "initializer_range": 0.3}
    flags |= {"learning_rate": 0.02, "warmup_ratio": 0.1, "jit_compile": False, "num_labels": 4}
    texts, bits = ["cat", "ox", "mole"], np.array([[1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]])
    model = TextClassifier(flags | MULTI, Vocabulary.train(texts, 512))
    model.fit(texts * 8, np.tile(bits, (8, 1)), epochs=20, verbose=0)
    np.testing.assert_array_equal(model.predict({"text": texts}, verbose=0) > 0.5, bits)
