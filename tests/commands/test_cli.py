import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from bigbird_ckpt import cli

SCRIPTS = Path(__file__).parents[2] / "scripts"


def python(*arguments):
    env = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=env)


@pytest.mark.parametrize(
    "command",
    [
        ["bigbird_ckpt", "classify"],
        ["bigbird_ckpt.classifier.run_classifier"],
        ["bigbird_ckpt.summarization.run_summarization"],
        ["bigbird_ckpt.pretrain.run_pretraining"],
    ],
)
def test_help_does_not_import_tensorflow(command):
    result = python("-X", "importtime", "-m", *command, "--help")
    assert result.returncode == 0
    assert "--[no]use_gradient_checkpointing" in result.stdout
    assert "| absl" in re.sub(" +", " ", result.stderr)
    assert "| tensorflow" not in re.sub(" +", " ", result.stderr)


def test_help_shows_only_the_commands_flags(capsys):
    assert cli.main(["demo", "--help"]) == 0
    assert re.findall(r"--\S+", capsys.readouterr().out) == ["--output_dir"]


def test_plan_takes_the_defaults_of_its_task():
    params = cli.COMMANDS["plan"].params(["--task=summarization", "--max_encoder_length=512"])
    assert (params["optimizer"], params["max_encoder_length"]) == ("Adafactor", 512)
    assert cli.COMMANDS["plan"].params([])["optimizer"] == "AdamWeightDecay"


def test_an_error_is_not_buried_in_tensorflows_messages():
    result = python("-m", "bigbird_ckpt", "classify")
    assert (result.returncode, result.stderr) == (
        1,
        "error: --data_dir is missing; give a folder.\n",
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hiden_size=8", "Did you mean: hidden_size"),
        ("--hidden_size=wide", "wide"),
        ("--train_batch_size=0", "train_batch_size"),
        ("--recompute-granularity=half", "half"),
        ("--do_eval true", "--name=value"),
        ("--nodo_train", "nothing to do"),
        ("--nodo_train --do_eval", "no checkpoint to evaluate"),
        ("--nodo_train --do_export", "no checkpoint to evaluate or export"),
        ("--tpu_zone=north", "no effect without --use_tpu"),
        ("--tensor_parallel_size=2", "give --num_cpu_devices=2"),
        ("--distribute_saved_activations", "there is only one"),
        ("--distribute_saved_activations --tensor_parallel_size=2", "no layer is recomputed"),
        ("--export_format=huggingface", "without --do_export"),
        ("--text_column=body", "line 1: there is no 'body'"),
        ("--optimizer=Lion", "'Lion' is not supported"),
        ("--vocab_model_file=absent.model", "is not a file"),
        ("--data_dir=absent", "not a folder"),
        ("--data_dir=unknown://reviews", "unknown:// locations are not supported"),
        ("--init_checkpoint=./absent", "no checkpoint at './absent'"),
        ("--output_dir=train.jsonl", "not a folder"),
        ("--num_attention_heads=3", "num_attention_heads"),
        ("--num_labels=2", "train.jsonl, line 1: 'label' is 2"),
    ],
)
def test_bad_flags_get_one_line(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "test"):
        Path(f"{split}.jsonl").write_text('{"text": "a few words", "label": 2}')
    good = "classify --data_dir=. --output_dir=run --num_labels=3 --num_hidden_layers=1"
    good += " --hidden_size=8 --num_attention_heads=2"
    assert cli.main(f"{good} {flags}".split()) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("error: ")
    assert message in last_line
    assert not Path("run").exists()


def test_the_version_is_that_of_the_package(command):
    assert command("--version") == f"bigbird-ckpt {metadata.version('bigbird-ckpt')}\n"


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("*_[bl]a*e.sh")), ids=lambda path: path.stem)
def test_each_launcher_gives_its_task_valid_flags(script):
    env = os.environ | {"PYTHON": "echo"}
    _, module, *flags = subprocess.check_output([script], env=env, text=True).split()
    name = {"classifier": "classify", "summarization": "summarize", "pretrain": "pretrain"}
    params = cli.COMMANDS[name[module.split(".")[1]]].params(flags)
    assert params["hidden_size"] == (1024 if "large" in script.stem else 768)


@pytest.mark.slow
def test_a_command_takes_a_gpus_memory_as_it_needs_it():
    program = "import os, bigbird_ckpt_launcher; from bigbird_ckpt import cli; "
    program += "cli.main(['plan', '--plot=x']); print(os.environ['TF_FORCE_GPU_ALLOW_GROWTH'])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "true"
