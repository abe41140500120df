"""The three tasks as a user chains them: pre-train, fine-tune, predict and serve."""

import contextlib
import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bigbird_ckpt import cli
from bigbird_ckpt.pretrained.archive import Archive

pytestmark = [pytest.mark.xdist_group("tasks"), pytest.mark.slow]  # they share trained runs

ANIMALS = ["cat", "dog", "fox", "eel"]
EXAMPLES = [
    {
        "text": f"{animal} " * (6 + i),
        "label": i % 2,
        "document": f"{animal} " * (6 + i),
        "summary": "the " * (1 + i % 2) + f"{animal}\nend",
    }
    for i, animal in enumerate(ANIMALS)
]
SMALL = """
    --hidden_size=16 --intermediate_size=16 --num_attention_heads=2 --num_hidden_layers=1
    --norm_type=prenorm --rescale_embedding
    --max_encoder_length=16 --max_position_embeddings=16 --initializer_range=0.2
    --train_batch_size=4 --gradient_accumulation_steps=1 --eval_batch_size=3 --num_warmup_steps=5
    --num_train_steps=300 --save_checkpoints_steps=295 --nojit_compile --do_eval
"""
OWN = {
    "pretrain": "--optimizer=Adam --learning_rate=0.01 --use_nsp --masked_lm_prob=0.3",
    "classify": "--optimizer=Adam --learning_rate=0.003",
    "summarize": "--learning_rate=1 --max_decoder_length=16 --beam_size=2 --substitute_newline=<n>",
}
SERVER = """
import json, sys
sys.modules["bigbird_ckpt"] = None  # Any import of it fails.
import sentencepiece, tensorflow as tf

def serve(run, **inputs):
    signature = tf.saved_model.load(f"{run}/export").signatures["serving_default"]
    outputs = signature(**{name: tf.ragged.constant(x).to_tensor() for name, x in inputs.items()})
    return {name: x.numpy().tolist() for name, x in outputs.items()}

pieces = sentencepiece.SentencePieceProcessor("classify/export/assets.extra/vocab.model")
ids = pieces.encode(sys.argv[1:])
masked = [[65, 67, *row[1:], 66] for row in ids]
words = serve("pretrain", input_ids=masked, segment_ids=[[0]] * 4, masked_lm_positions=[[1]] * 4)
print(json.dumps({
    "classify": serve("classify", input_ids=[[65, *row, 66] for row in ids]),
    "summarize": pieces.decode(serve("summarize", input_ids=ids)["pred_ids"]),
    "pretrain": pieces.decode(words["pred_ids"]),
}))
"""


def command(line):
    """Returns the exit status and all that was printed."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        return cli.main(line.split()), output.getvalue()


def train(root, name, flags=""):
    line = f"{name} --data_dir={root} --output_dir={root / name} {SMALL} {OWN[name]} {flags}"
    status, output = command(line)
    assert status == 0, output
    return output


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def results(folder):
    return json.loads((folder / "eval_results.json").read_text())


def write_data(root):
    for split in ("train", "test", "validation"):
        (root / f"{split}.jsonl").write_text("\n".join(map(json.dumps, EXAMPLES)))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    write_data(root)
    train(root, "pretrain", "--do_export")
    for name in ("classify", "summarize"):
        output = train(root, name, f"--do_export --init_checkpoint={root / 'pretrain'}")
        (root / f"{name}.log").write_text(output, encoding="utf-8")
    return root


def test_each_task_learns_and_pretraining_starts_the_others(root):
    pretrained = results(root / "pretrain")
    assert pretrained["masked_lm_accuracy"] > 0.7
    assert pretrained["loss"] == pretrained["masked_lm_loss"] + pretrained["next_sentence_loss"]
    assert results(root / "classify")["accuracy"] == 1
    assert results(root / "summarize")["rougeL"] == 100
    written = [(x["summary"], x["reference"]) for x in lines(root / "summarize/summaries.jsonl")]
    assert written == [(example["summary"],) * 2 for example in EXAMPLES]
    assert "23 weights loaded, 2 left new" in (root / "classify.log").read_text(encoding="utf-8")
    assert "20 weights loaded" in (root / "summarize.log").read_text(encoding="utf-8")


def test_pretraining_resumes_exactly(root, tmp_path):
    write_data(tmp_path)
    (tmp_path / "pretrain/checkpoints").mkdir(parents=True)
    shutil.copy(root / "pretrain/checkpoints/ckpt-295.npz", tmp_path / "pretrain/checkpoints")
    train(tmp_path, "pretrain", "--nodo_eval")
    unbroken, resumed = (Archive(f / "pretrain/checkpoints/ckpt-300.npz") for f in (root, tmp_path))
    for name in unbroken.names:
        np.testing.assert_array_equal(resumed.read(name), unbroken.read(name), err_msg=name)


def test_predict_and_the_exports_agree_in_a_process_without_this_package(root, tmp_path):
    texts = [example["text"] for example in EXAMPLES]
    (tmp_path / "new.txt").write_text("\n".join(texts))
    (tmp_path / "new.jsonl").write_text(
        "\n".join(json.dumps({"id": f"é{i}", "document": text}) for i, text in enumerate(texts))
    )
    _, printed = command(f"predict --run_dir={root}/classify --input_file={tmp_path}/new.txt")
    labels = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert [row["label"] for row in labels] == [0, 1, 0, 1]
    files = f"--input_file={tmp_path}/new.jsonl --output_file={tmp_path}/out.jsonl"
    assert command(f"predict --run_dir={root}/summarize {files} --beam_size=1")[0] == 0
    assert lines(tmp_path / "out.jsonl") == [
        {"id": f"é{i}", "summary": example["summary"], "format_version": 1}
        for i, example in enumerate(EXAMPLES)
    ]
    server = subprocess.run([sys.executable, "-c", SERVER, *texts], cwd=root, capture_output=True)
    assert server.returncode == 0, server.stderr.decode()
    served = json.loads(server.stdout)
    probabilities = [row["probabilities"] for row in labels]
    np.testing.assert_allclose(np.exp(served["classify"]["log_probs"]), probabilities, atol=1e-5)
    assert served["summarize"] == [e["summary"].replace("\n", "<n>") for e in EXAMPLES]
    assert served["pretrain"] == ANIMALS


def test_predict_from_csv_to_csv(root, tmp_path):
    (tmp_path / "new.csv").write_text("ID;Body\n=1+1;dog dog dog dog dog dog dog\n")
    files = f"--input_file={tmp_path}/new.csv --output_file={tmp_path}/out.csv --text_column=body"
    assert command(f"predict --run_dir={root}/classify {files}")[0] == 0
    header, row = csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert header == ["id", "label", "probability of 0", "probability of 1", "format_version"]
    assert row[:2] == ["'=1+1", "1"] and float(row[3]) > 0.5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict --run_dir=classify", "--input_file is missing"),
        ("predict --run_dir=absent --input_file=test.jsonl", "no checkpoint in absent"),
        ("predict --run_dir=pretrain --input_file=test.jsonl", "as --init_checkpoint"),
        ("predict --run_dir=classify --input_file=classify.log", "Cannot tell the format"),
        ("predict --run_dir=classify --input_file=test.jsonl --beam_size=2", "no effect"),
        ("predict --run_dir=classify --input_file=test.jsonl --output_file=./test.jsonl", "input"),
        (
            "predict --run_dir=classify --input_file=bad.jsonl --output_file=kept.jsonl",
            "line 2: there",
        ),
        ("summarize --data_dir=. --output_dir=classify", "task=classifier (now summarization);"),
        (
            f"summarize --data_dir=. --output_dir=summarize {SMALL} --couple_encoder_decoder",
            "couple",
        ),
        ("summarize --data_dir=. --output_dir=new --label_smoothing=1", "below 1"),
        ("pretrain --data_dir=. --output_dir=new --masked_lm_prob=0", "above 0"),
        ("pretrain --data_dir=. --output_dir=new --preprocessed_data", "--vocab_model_file"),
    ],
)
def test_refusals_spoil_nothing(root, monkeypatch, line, message):
    monkeypatch.chdir(root)
    Path("bad.jsonl").write_text('{"text": "cat"}\n{"body": "dog"}')
    Path("kept.jsonl").write_text("earlier results")

    def times():
        paths = (path for path in root.rglob("*") if path.name != ".lock")
        return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}

    before = times()
    status, output = command(line)
    assert status == 1 and message in output.splitlines()[-1]
    assert times() == before


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("pretrain_base", "pretrain"),
        ("summarization_base", "summarize"),
    ],
)
def test_launchers(tmp_path, script, name):
    write_data(tmp_path)
    flags = f"--data_dir=. --output_dir=run {SMALL} {OWN[name]} --vocab_size=512 --do_export"
    launcher = Path(__file__).parents[2] / "scripts" / f"{script}.sh"
    environment = os.environ | {"PYTHON": sys.executable}
    subprocess.run([launcher, *flags.split()], cwd=tmp_path, env=environment, check=True)
    assert results(tmp_path / "run")["loss"] < 3


@pytest.mark.parametrize(
    ("name", "precision"), [("pretrain", "mixed_bfloat16"), ("summarize", "mixed_float16")]
)
def test_mixed_precision(tmp_path, name, precision):
    write_data(tmp_path)
    flags = f"--precision={precision} --use_gradient_checkpointing --vocab_size=512 --do_export"
    train(tmp_path, name, flags)
    assert results(tmp_path / name)["loss"] < 3
