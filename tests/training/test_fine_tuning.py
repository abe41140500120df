"""Epochs, validation, the best model, the problem types and `predict`, through the commands."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import cli
from bigbird_ckpt.commands.table import COMMANDS
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.pretrained.archive import Archive
from bigbird_ckpt.tasks.classification.task import ClassifierTask
from bigbird_ckpt.training import loop
from bigbird_ckpt.training.resolution import resolve
from bigbird_ckpt.training.task import task_class

pytestmark = pytest.mark.xdist_group("fine_tuning")  # they share a trained run

VOCABULARY = Path(__file__).parents[1] / "fixtures/formats/1/run/vocab.model"
SMALL = f"""
    --hidden_size=16 --intermediate_size=16 --num_attention_heads=2 --num_hidden_layers=1
    --max_encoder_length=12 --max_position_embeddings=12 --initializer_range=0.2 --nojit_compile
    --vocab_model_file={VOCABULARY} --learning_rate=0.02 --cut_documents
"""
WORDS = ["cat", "ox", "cat", "mole"] * 10


def write(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def pets(folder):
    rows = [
        (f"d{i}", f"the {word} " * (1 + i % 3) + "." * i, word.upper())
        for i, word in enumerate(WORDS)
    ]
    return write(folder / "pets.csv", ["doc", "text", "label"], rows)


def classify(data, folder, flags, status=0):
    assert cli.main(f"classify --data_dir={data} --output_dir={folder} {flags}".split()) == status


def load(path):
    return json.loads(path.read_text())


def predict(folder, source, flags=""):
    line = f"predict --input_file={source} --output_file={folder}/out.json {flags}"
    assert cli.main(line.split()) == 0
    return load(folder / "out.json")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("pets")
    classify(pets(root), root / "run", f"{SMALL} --num_train_epochs=6 --do_eval")
    return root


def test_one_file_and_a_number_of_epochs_are_enough(run):
    results, config = load(run / "run/validation_results.json"), load(run / "run/classifier.config")
    assert results == load(run / "run/eval_results.json")
    assert (results["accuracy"], results["macro_f1"], results["baseline_accuracy"]) == (1, 1, 0.5)
    assert results["classes"]["CAT"] == {"precision": 1, "recall": 1, "f1": 1, "examples": 2}
    assert results["confusion_matrix"]["OX"] == {"CAT": 0, "MOLE": 0, "OX": 1}
    chosen = [config[name] for name in ("optimizer", "num_train_steps", "num_warmup_steps")]
    assert chosen == ["AdamW", 30, 3] and config["max_grad_norm"] == 1


@pytest.mark.parametrize("command", ["summarize --max_decoder_length=4", "pretrain"])
def test_epochs_replace_the_defaults_that_a_task_has_of_its_own(tmp_path, command):
    data = write(tmp_path / "all.csv", ["text", "document", "summary"], [["the cat"] * 3] * 8)
    flags = SMALL.replace("--learning_rate=0.02 --cut_documents", "--num_train_epochs=10")
    name, *words = f"{command} --data_dir={data} {flags}".split()
    params = COMMANDS[name].params(words)
    task = params.pop("task")
    job = resolve(task_class(task), Settings.from_params(params | {"replicas": 1}, task), tmp_path)
    names = ("optimizer", "learning_rate", "lr_schedule", "num_train_steps", "num_warmup_steps")
    assert [job.task.settings.params[name] for name in names] == ["AdamW", 1e-3, "linear", 10, 1]


@pytest.mark.parametrize("flags", ["--do_eval", "--do_eval --nodo_train"])
def test_a_stored_run_is_evaluated_under_its_own_settings(run, tmp_path, flags):
    shutil.copytree(run / "run", tmp_path / "run", ignore=shutil.ignore_patterns("eval*"))
    classify(run / "pets.csv", tmp_path / "run", flags)
    assert load(tmp_path / "run/eval_results.json") == load(run / "run/eval_results.json")


def test_so_is_a_run_that_is_given_as_starting_weights(run, tmp_path, capsys):
    flags = f"--init_checkpoint={run}/run --do_eval --nodo_train --nojit_compile"
    classify(run / "pets.csv", tmp_path / "other", flags)
    printed = capsys.readouterr()
    assert "cut to 12 tokens" in printed.err and "examples: 4\n" in printed.out
    assert "true \\ predicted  CAT  MOLE  OX" in printed.out


def test_predict_takes_an_id_column_and_an_export_in_place_of_a_run(run, tmp_path):
    ours = predict(tmp_path, run / "pets.csv", f"--run_dir={run}/run --id_column=doc")
    assert [(x["doc"], x["label"]) for x in ours] == [
        (f"d{i}", w.upper()) for i, w in enumerate(WORDS)
    ]
    classify(run / "pets.csv", run / "run", "--nodo_train --do_export --export_format=huggingface")
    theirs = predict(tmp_path, run / "pets.csv", f"--init_checkpoint={run}/run/huggingface")
    assert [x["label"] for x in theirs] == [x["label"] for x in ours]
    np.testing.assert_allclose(
        *([x["probabilities"] for x in y] for y in (theirs, ours)), atol=1e-5
    )


def test_early_stopping_keeps_the_best_epoch_and_resumes_exactly(
    tmp_path, monkeypatch, capsys, state_of
):
    monkeypatch.setattr(
        ClassifierTask, "quality", lambda _, results: [results["loss"]]
    )  # the worst
    data, flags = pets(tmp_path), f"{SMALL} --num_train_epochs=9 --early_stopping_patience=2"
    classify(data, tmp_path / "a", f"{flags} --do_export")
    printed = capsys.readouterr().err
    assert "stopped early at step 15" in printed and "starts from random weights" in printed
    assert "Fine-tuning with --optimizer=AdamW" in printed and "\r" not in printed
    kept = sorted(path.name for path in (tmp_path / "a/checkpoints").iterdir())
    assert kept == ["best-5.npz", "ckpt-10.npz", "ckpt-15.npz"]
    serve = tf.saved_model.load(str(tmp_path / "a/export"))
    best = Archive(tmp_path / "a/checkpoints/best-5.npz").read("weights/bert/classifier/kernel")
    assert any(np.array_equal(weight, best) for weight in serve.weights)
    predict(tmp_path, data, f"--run_dir={tmp_path}/a")
    assert "best-5.npz" in capsys.readouterr().err
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/checkpoints/ckpt-15.npz").unlink()
    classify(data, tmp_path / "b", flags)
    np.testing.assert_equal(state_of(tmp_path / "b"), state_of(tmp_path / "a"))
    assert load(tmp_path / "b/validation_results.json")["step"] == 5


def test_the_test_split_chooses_nothing_and_a_useless_model_is_reported(
    tmp_path, monkeypatch, capsys
):
    write(tmp_path / "train.csv", ["text", "label"], [("cat", i % 2) for i in range(8)])
    write(tmp_path / "validation.csv", ["text", "label"], [("cat", 0), ("cat", 1)])
    write(tmp_path / "test.csv", ["text", "label"], [("cat", 0), ("cat", 1)] * 2)
    seen, validated = [], loop._validated
    monkeypatch.setattr(loop, "_validated", lambda *a: seen.append(validated(*a)) or seen[-1])
    classify(tmp_path, tmp_path / "run", f"{SMALL} --num_train_epochs=2 --do_eval")
    assert [position.best.results["examples"] for position in seen] == [2, 2]
    results = load(tmp_path / "run/eval_results.json")
    assert results["examples"] == results["trained_examples"] == 4
    assert "no better than a constant answer" in capsys.readouterr().err


@pytest.mark.slow
def test_multi_label(tmp_path):
    rows = [("cat ox", "b; a"), ("cat", '["a"]'), ("ox", "['b']"), ("mole", "")] * 6
    rows = [(text + " the" * (i // 4), label) for i, (text, label) in enumerate(rows)]
    data = write(tmp_path / "tags.csv", ["text", "label"], rows)
    flags = (
        "--problem_type=multi_label_classification --class_weights=balanced --num_train_epochs=25"
    )
    classify(data, tmp_path / "run", f"{SMALL} {flags} --validation_share=0.2")
    assert load(tmp_path / "run/validation_results.json")["micro_f1"] == 1
    answers = predict(tmp_path, data, f"--run_dir={tmp_path}/run")
    assert [x["labels"] for x in answers[:4]] == [["a", "b"], ["a"], ["b"], []]


@pytest.mark.slow
def test_regression_on_pairs_through_an_export(tmp_path):
    rows = [("cat", "cat", "1,5"), ("cat", "ox", "-.5"), ("ox", "cat", 0.25)] * 6
    rows = [(text + "\x01" * i, *rest) for i, (text, *rest) in enumerate(rows)]  # the same ids
    data = write(tmp_path / "scores.csv", ["text", "other", "label"], rows)
    flags = "--problem_type=regression --text_pair_column=other --num_train_epochs=40"
    flags += (
        " --hidden_dropout_prob=0 --do_export --export_format=huggingface --validation_share=0.2"
    )
    classify(data, tmp_path / "run", f"{SMALL} {flags}")
    assert load(tmp_path / "run/validation_results.json")["r2"] > 0.9
    origin = f"--init_checkpoint={tmp_path}/run/huggingface --text_pair_column=other"
    values = [x["value"] for x in predict(tmp_path, data, origin)[:3]]
    np.testing.assert_allclose(values, [1.5, -0.5, 0.25], atol=0.25)


def test_a_result_that_is_not_finite_is_an_error(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        ClassifierTask, "score", lambda *a: {"loss": tf.fill(a[2][0].shape[:1], np.nan)}
    )
    classify(run / "pets.csv", tmp_path, f"--init_checkpoint={run}/run --do_eval --nodo_train", 1)
    assert "loss for example 1 is not finite" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learning_rate=nan", "learning_rate must be a finite number from 0, not nan"),
        ("--weight_decay_rate=inf", "weight_decay_rate must be a finite .* not inf"),
        ("--num_train_epochs=0", "use more than 0"),
        ("--early_stopping_patience=1", "give --num_train_epochs too"),
        ("--warmup_ratio=0.1 --num_warmup_steps=3", "give one"),
        ("--class_weights=1,2", "each of the 3 classes"),
        ("--problem_type=regression", "pets.csv, line 2: .*regression needs a number"),
        ("--num_labels=1", "check --problem_type"),
        ("--label_names=CAT,OX --num_labels=3", "one distinct name"),
        ("--lora_alpha=4", "no effect without lora_rank"),
        ("--lora_rank=2 --lora_targets=q", "lora_targets has 'q'"),
        ("--lora_rank=2 --tensor_parallel_size=2 --num_cpu_devices=2", "not split over"),
        ("--optimizer=AdamW8bit --tensor_parallel_size=2 --num_cpu_devices=2", "would span"),
        ("--do_export --export_format=peft", "train with --lora_rank"),
        ("--memory_limit=lots", "a size with a unit"),
        ("--memory_limit=9GB --num_cpu_devices=2", "one device"),
    ],
)
def test_refusals(tmp_path, capsys, flags, message):
    classify(pets(tmp_path), tmp_path / "run", f"{SMALL} {flags}", 1)
    assert re.search(message, capsys.readouterr().err.splitlines()[-1])
    assert not (tmp_path / "run").exists()


def test_a_warm_up_longer_than_the_run_is_reported(tmp_path, capsys):
    classify(pets(tmp_path), tmp_path / "run", f"{SMALL} --num_train_steps=3")
    assert "warm-up of 1000 steps is longer than the run of 3" in capsys.readouterr().err
