import json
import subprocess
import sys

import pytest
from absl.testing import flagsaver

from bigbird_ckpt.config import flag_parsing, flag_table
from bigbird_ckpt.core import flags
from bigbird_ckpt.text.vocabulary import Vocabulary

UPSTREAMS = ("classifier", "summarization", "pretraining")


@pytest.fixture(autouse=True)
def restore_flags():
    with flagsaver.flagsaver():
        yield


def parse(*arguments, task="classifier"):
    return flags.as_dictionary(task, flag_parsing.parse(flag_table.groups_of(task), arguments))


def test_flags_can_be_set_and_read_without_parsing():
    assert flags.FLAGS.use_gradient_checkpointing is False
    flags.FLAGS.use_gradient_checkpointing = True
    changed = {"use_gradient_checkpointing": True}
    assert flags.as_dictionary() == flags.defaults() | changed | {"given_flags": list(changed)}


def test_a_script_may_define_flags_of_the_same_name_and_parse_its_command_line():
    script = """
from absl import app, flags as absl_flags
absl_flags.DEFINE_integer("seed", 7, "")
from bigbird_ckpt.core import flags
flags.DEFINE_integer("num_labels", 9, "")
app.run(lambda _: print([flags.as_dictionary()[n] for n in ("seed", "num_labels", "block_size")]))
"""
    command = [sys.executable, "-c", script, "--block_size=8"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "[7, 9, 8]\n"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("max_encoder_length", (512, 128, 512)),
        ("substitute_newline", (None, None, " ")),
        ("train_batch_size", (8, 8, 4)),
        ("eval_batch_size", (8, 8, 4)),
        ("optimizer", ("AdamWeightDecay", "Adafactor", "AdamWeightDecay")),
        ("learning_rate", (1e-5, 0.32, 1e-4)),
        ("num_train_steps", (16000, 1000, 100000)),
        ("num_warmup_steps", (1000, 100, 10000)),
        ("save_checkpoints_steps", (1000, 2000, 1000)),
        ("max_eval_steps", (None, 100, 100)),
        ("num_labels", (2, "-", "-")),
        ("alpha", ("-", 0.8, "-")),
        ("max_predictions_per_seq", ("-", "-", 75)),
    ],
)
def test_each_task_has_upstreams_flags_and_defaults(name, expected):
    assert tuple(parse(task=task).get(name, "-") for task in UPSTREAMS) == expected
    assert tuple(flags.as_dictionary(task).get(name, "-") for task in UPSTREAMS) == expected


def test_a_flag_set_to_another_tasks_default_counts():
    assert parse("--learning_rate=1e-5", task="summarization")["learning_rate"] == 1e-5
    flags.FLAGS.learning_rate = 1e-5
    assert flags.as_dictionary("summarization")["learning_rate"] == 1e-5


def test_without_a_task_every_flag_is_there():
    flags.FLAGS.max_decoder_length = 256
    params = flags.as_dictionary()
    assert (params["max_decoder_length"], params["num_labels"], params["use_nsp"]) == (
        256,
        2,
        False,
    )


def test_hyphens_are_respelled_in_names_only(tmp_path):
    (tmp_path / "flags").write_text("--block-size=32\n")
    params = parse(
        *("--recompute-granularity", "full", "--data-dir=a-b", "--no-do-train", "--norm-type"),
        *("prenorm", "--use-gradient-checkpointing=true", f"--flagfile={tmp_path / 'flags'}"),
    )
    changed = {
        "recompute_granularity": "full",
        "data_dir": "a-b",
        "do_train": False,
        "norm_type": "prenorm",
        "use_gradient_checkpointing": True,
        "block_size": 32,
    }
    assert params == flags.defaults("classifier") | changed | {"given_flags": sorted(changed)}


def test_saved_flags_load_back(tmp_path):
    path = tmp_path / "run" / "classifier.config"
    flags.FLAGS.recompute_tile_size = 128
    saved = flags.save(path)
    assert path.read_text() == json.dumps(saved, sort_keys=True, indent=4) + "\n"
    assert saved["config_version"] == 1
    flags.FLAGS.recompute_tile_size, flags.FLAGS.data_dir = None, "elsewhere"
    assert flags.load(path) == saved == flags.as_dictionary()


def test_upstreams_config_loads(tmp_path):
    config = {"optimizer": "Adafactor", "iterations_per_loop": "200", "trainable_bias": None}
    (tmp_path / "config").write_text(json.dumps(config))
    assert flags.load(tmp_path / "config") == config
    assert flags.FLAGS.optimizer == "Adafactor"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"seed": 5, "hidden_size": -1}', "hidden_size is -1"),
        ('{"seed": 5, "hidden_size": null}', "hidden_size is None"),
        ('{"seed": 5, "config_version": 2}', "upgrade"),
        ("[1]", "no JSON object"),
        ('{"seed": 5', "Cannot load"),
    ],
)
def test_a_bad_config_changes_nothing(tmp_path, content, message):
    (tmp_path / "config").write_text(content)
    with pytest.raises(ValueError, match=message):
        flags.load(tmp_path / "config")
    assert flags.FLAGS.seed == 0


def test_vocab_size_comes_from_the_file(tmp_path):
    vocabulary = Vocabulary.train(["some words to learn"], 600)
    path = tmp_path / "vocab.model"
    path.write_bytes(vocabulary.serialized)
    assert parse(f"--vocab_model_file={path}")["vocab_size"] == len(vocabulary)
    with pytest.raises(ValueError, match="leave --vocab_size out"):
        parse(f"--vocab_model_file={path}", "--vocab_size=9999")
