"""What a command's flags come to, beside a launcher, starting weights and a stored run."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from bigbird_ckpt import TextClassifier
from bigbird_ckpt.commands import train
from bigbird_ckpt.commands.table import COMMANDS
from bigbird_ckpt.training import trainer

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def data(tmp_path, words):
    rows = ({"text": words(5, i), "label": i % 2, "summary": "w1"} for i in range(30))
    lines = (json.dumps(row | {"document": row["text"]}) for row in rows)
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    return tmp_path / "data.jsonl"


@pytest.fixture
def resolved(data, tmp_path, monkeypatch):
    """Gives the job that a command or a launcher would run."""

    def resolve(start, line=""):
        arguments = [f"--data_dir={data}", f"--output_dir={tmp_path}/run", *shlex.split(line)]
        if start.endswith(".sh"):
            script = (SCRIPTS / start).read_text()
            presets = re.search(r"presets='(.*?)'", script, re.DOTALL)
            assert '--presets="$presets" "$@"' in script
            arguments.append(f"--presets={presets[1]}")
            start = {"c": "classify", "s": "summarize", "p": "pretrain"}[start[0]]
        params, jobs = COMMANDS[start].params(arguments), []
        with monkeypatch.context() as patch:
            patch.setattr(trainer._Run, "__init__", lambda _, job, *__: jobs.append(job))
            patch.setattr(trainer._Run, "run", lambda _: None)
            train.run(params)
        return jobs[0]

    return resolve


def values(job, *names):
    return [job.task.settings.params[name] for name in names]


def test_the_users_schedule_wins_over_a_launchers(resolved):
    names = "num_train_steps", "lr_schedule", "learning_rate", "train_batch_size"
    assert values(resolved("summarization_base.sh"), *names) == [100_000, "rsqrt", 0.1, 2]
    by_epochs = resolved("summarization_base.sh", "--num_train_epochs=3")
    assert values(by_epochs, *names, "num_warmup_steps") == [6, "linear", 3e-5, 2, 0]
    linear = resolved("summarization_base.sh", "--lr_schedule=linear")
    assert values(linear, *names) == [100_000, "linear", 3.6e-5, 2]  # the same peak
    by_ratio = resolved("summarization_base.sh", "--warmup_ratio=0.5 --learning_rate=0.2")
    assert values(by_ratio, "num_warmup_steps", "learning_rate") == [50_000, 0.2]
    assert values(resolved("classifier_base.sh", "--window_pooling=max"), "cut_documents") == [
        False
    ]


def test_the_starting_model_wins_over_a_launcher(resolved, hub_model):
    names = "hidden_size", "max_encoder_length"
    for name, length in (("bert", 4096), ("modernbert", 64)):
        job = resolved("classifier_large.sh", f"--init_checkpoint={hub_model(name)}")
        assert values(job, *names) == [8, length]
    start = f"--init_checkpoint={hub_model('bart')}"
    job = resolved("summarization_large.sh", start)
    assert values(job, "norm_type", "scope", "substitute_newline") == ["postnorm", "bart", None]
    assert values(resolved("summarization_base.sh", start), "couple_encoder_decoder") == [False]
    start = f"--init_checkpoint={hub_model('bert')}"
    assert values(resolved("summarization_base.sh", start), "couple_encoder_decoder") == [True]
    with pytest.raises(ValueError, match="hidden_size is 16"):
        resolved("classifier_base.sh", f"{start} --hidden_size=16")


def test_defaults_follow_the_length_and_the_model(resolved, hub_model):
    name = "max_predictions_per_seq"
    assert values(resolved("pretrain", "--max_encoder_length=4096"), name) == [614]
    assert values(resolved("pretrain", f"--max_encoder_length=4096 --{name}=75"), name) == [75]
    assert values(resolved("pretrain_base.sh", "--masked_lm_prob=0.3"), name) == [1228]
    for command, model, length in (("classify", "bert", 66), ("summarize", "bart", 64)):
        job = resolved(command, f"--init_checkpoint={hub_model(model)}")
        assert values(job, "max_encoder_length", "attention_type") == [length, "original_full"]


@pytest.mark.parametrize(
    "line",
    [
        "--weight_decay_rate=0.1 --optimizer=Adafactor",
        "--window_overlap=3 --cut_documents",
        "--stratify_batches --problem_type=regression",
        "--validation_share=0.3",
    ],
)
def test_a_flag_without_effect_is_refused(resolved, line):
    with pytest.raises(ValueError, match=f"{line.split()[0].partition('=')[0]} has no effect"):
        resolved("classify", line)


def test_a_share_is_refused_beside_a_validation_file(resolved, data, tmp_path):
    (folder := tmp_path / "splits").mkdir()
    shutil.copy(data, folder / "train.jsonl")
    line = f"--data_dir={folder} --num_train_epochs=1 --validation_share=0.2"
    assert len(resolved("classify", line).validation.examples) == 6
    shutil.copy(data, folder / "validation.jsonl")
    with pytest.raises(ValueError, match="validation_share has no effect"):
        resolved("classify", line)


def test_a_length_penalty_is_refused_in_a_greedy_search(resolved):
    assert values(resolved("summarize", "--alpha=2 --beam_size=2"), "alpha") == [2]
    with pytest.raises(ValueError, match="alpha has no effect, because the search is greedy"):
        resolved("summarize", "--alpha=2 --beam_size=1")


def test_a_stored_run_and_its_export(command, resolved, hub_model, data, tmp_path):
    """The run trains once, and each further command is checked against it."""
    model, other = hub_model("bert", hidden_dropout_prob=0.3), hub_model("roberta")
    line = f"classify --data_dir={data} --output_dir={tmp_path}/run --nojit_compile"
    first = f"--num_train_epochs=1 --seed=3 --validation_share=0.2 --init_checkpoint={model}"
    held = [x.text("text") for x in resolved("classify", first).validation.records]
    printed = command(f"{line} {first} --do_export --export_format=huggingface")
    assert "Training 0/3 steps" in printed and "compiling for" in printed
    moved = shutil.copytree(model, tmp_path / "moved")
    for spelling in (f"{model}/", moved):
        job = resolved("classify", f"{first} --init_checkpoint={spelling} --num_train_epochs=2")
        assert values(job, "hidden_dropout_prob", "norm_before_dropout") == [0.3, True]
    assert "Training is complete" in command(f"{line} {first} --init_checkpoint={moved}")
    for change, cause in [
        (f"--init_checkpoint={other}", f"and not from those that {other} holds"),
        (f"--init_checkpoint={other} --num_train_epochs=2", "started from"),
        (f"--init_checkpoint={other} --nodo_train --do_eval", "started from"),
        ("--learning_rate=0.5", "has ended, and was trained with learning_rate=0.001 (now 0.5)"),
        ("--hidden_dropout_prob=0", "has ended"),
        ("--validation_share=0.5", "has ended"),
    ]:
        assert cause in command(f"{line} {first} {change}", 1)
    assert "has ended" in command(f"{line} --learning_rate=0.5", 1)
    longer = resolved("classify", "--num_train_epochs=2")
    assert values(longer, "seed", "num_train_steps", "init_checkpoint") == [3, 6, str(model)]
    longer = f"--num_train_epochs=2 --micro_batch_size=1 --init_checkpoint={model}"
    job = resolved("classifier_base.sh", longer)  # whose presets yield to the stored run
    assert values(job, "hidden_size", "train_batch_size", "use_gradient_checkpointing") == [
        8,
        8,
        True,
    ]
    export = shutil.move(tmp_path / "run/huggingface", tmp_path / "export")
    mark = json.loads((export / "bigbird_ckpt.json").read_text())
    split = mark["splits"]["classifier"]
    assert (split["seed"], split["share"]) == (3, 0.2) and len(json.dumps(mark)) < 500
    assert not re.search("[0-9a-f]{6}", json.dumps(mark))  # no hash
    shutil.rmtree(tmp_path / "run")
    job = resolved("classify", f"--init_checkpoint={export} --num_train_epochs=1 --seed=8")
    assert [x.text("text") for x in job.validation.records] == held
    job = resolved("classify", f"--init_checkpoint={export} --nodo_train --do_eval")
    assert [x.text("text") for x in job.evaluation.records] == held
    job = resolved("classifier_base.sh", f"--init_checkpoint={export}")
    assert values(job, "max_encoder_length") == [66]
    loaded, rows = (
        TextClassifier.from_pretrained(export, seed=8),
        map(json.loads, data.read_text().splitlines()),
    )
    records = loaded._rows(*zip(*((x["text"], x["label"]) for x in rows), strict=True))
    assert [x.text("text") for x in loaded._divided(records, None, 0.5)[1]] == held


def test_predict_counts_windows_and_names_its_file(command, hub_model, words, tmp_path):
    (tmp_path / "new.txt").write_text(words(100))
    line = f"predict --init_checkpoint={hub_model('bert')} --input_file={tmp_path}/new.txt"
    printed = command(f"{line} --output_file={tmp_path}/out.csv")
    assert "2/2 windows" in printed and f"Wrote the answers to {tmp_path}/out.csv" in printed
