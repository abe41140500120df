"""Planning with a layer that is really measured: the report, models and the trainer."""

import json
import logging
import os
import subprocess
import sys
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import BertModel, BudgetError, RecomputePolicy, cli, plan_memory
from bigbird_ckpt.classifier import run_classifier
from bigbird_ckpt.core import flags
from bigbird_ckpt.recompute.runtime import capacity
from bigbird_ckpt.recompute.runtime.memory import step_memory
from bigbird_ckpt.tasks.classification.model import Classifier
from bigbird_ckpt.tasks.classification.task import ClassifierTask
from bigbird_ckpt.training.sizing import limit
from bigbird_ckpt.training.sizing.peak import Forecast
from bigbird_ckpt.training.stepping import steps

pytestmark = [pytest.mark.xdist_group("memory"), pytest.mark.slow]
MIB = 2**20
CAPTURED = {"capture_output": True, "text": True, "check": True}
# A child's peak starts at its parent's size, so a small process stands between pytest and the run.
PEAK = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
PARAMS = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "max_encoder_length": 1024,
    "max_position_embeddings": 1024,
    "attention_type": "original_full",
    "train_batch_size": 1,
    "skip_padding": True,
}
IDS = tf.constant(np.random.default_rng(0).integers(1, 500, (1, 1024)), tf.int32)


def words(params):
    return [f"--{name}={value}" for name, value in params.items() if name != "skip_padding"]


@pytest.fixture(scope="module")
def plan():
    return plan_memory(PARAMS | {"recompute_memory_budget": "60MiB"})


def test_the_report_counts_the_whole_model(plan):
    weights = 4 * Classifier(flags.defaults() | PARAMS).count_params()
    assert (plan.weights, plan.gradients, plan.optimizer) == (weights, weights, 2 * weights)
    off, _, full, tiled, *_ = plan.rows
    assert off.activations > full.activations > tiled.activations
    assert not off.fits and off.largest_batch == 0 and 0 < off.longest < 1024
    assert tiled.fits and tiled.longest > full.longest and tiled.largest_batch > 1


def test_the_choice_is_the_fastest_row_that_fits(plan):
    *others, chosen = plan.rows
    assert chosen.fits and chosen.policy == plan.chosen
    assert chosen.seconds <= min(row.seconds for row in others if row.fits)


def test_the_command_prints_and_plots_and_refuses(plan, tmp_path, capsys):
    command = ["plan", *words(PARAMS), f"--plot={tmp_path}/plan.png", "--learning_rate=1"]
    assert cli.main([*command, "--recompute-memory-budget=60MiB"]) == 0
    printed, progress = capsys.readouterr()
    assert "Measuring layer" in progress
    assert printed.split("against")[0] == str(plan).split("against")[0]  # the free memory varies
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert cli.main([*command, "--recompute-memory-budget=1KiB"]) == 1
    assert "smallest budget that would is" in capsys.readouterr().err


def test_a_model_meets_its_budget_and_trains_as_ever(plan, assert_same):
    def first_step(**options):
        keras.utils.set_random_seed(0)
        model = BertModel(PARAMS | options)

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(IDS, training=True)[1])
            return tape.gradient(loss, model.trainable_weights)

        return step(), step_memory(step, warm_up=False)

    (ours, memory), (plain, plain_memory) = (
        first_step(recompute_memory_budget="60MiB"),
        first_step(),
    )
    assert_same(ours, plain)
    assert memory <= 60 * MIB < plain_memory
    with pytest.raises(BudgetError, match="smallest budget"):
        first_step(recompute_memory_budget="1KiB")


def two_updates(**options):
    params = flags.defaults() | PARAMS | {"optimizer": "SGD", "learning_rate": 0.1} | options
    params |= {"num_warmup_steps": 0, "jit_compile": False}
    model = ClassifierTask(params).build_model()
    step = steps.TrainStep(ClassifierTask(params), model)
    yield model, step
    for _ in range(2):
        step([(IDS, tf.constant([0])), (IDS, tf.constant([1]))])
        yield model.get_weights()


@pytest.fixture(scope="module")
def unbroken():
    return list(two_updates())[-1]


@pytest.mark.parametrize(
    "error",
    [
        tf.errors.ResourceExhaustedError(None, None, "OOM"),
        tf.errors.InternalError(None, None, "Dst tensor is not initialized."),
    ],
)
def test_the_trainer_repeats_a_step_that_ran_out_of_memory(
    error, plan, unbroken, assert_same, caplog
):
    run = two_updates()
    model, step = next(run)
    gradients, calls = step._passes, []

    def fails_on_the_second_batch(*arguments):
        calls.append(gradients(*arguments))  # which advances the dropout state
        if len(calls) == 2:
            raise error
        return calls[-1]

    step._passes = fails_on_the_second_batch
    with caplog.at_level(logging.WARNING):
        assert_same(list(run)[-1], unbroken)
    assert model.bert.policy.is_on and "Out of memory; going on with --recompute" in caplog.text


def test_the_trainer_does_not_repeat_a_step_that_failed_otherwise():
    model, step = next(two_updates())
    step._passes = mock.Mock(side_effect=tf.errors.InternalError(None, None, "Launch failed."))
    with pytest.raises(tf.errors.InternalError, match="Launch failed"):
        step([(IDS, tf.constant([0]))])
    assert step._passes.call_count == 1 and not model.bert.policy.is_on


def test_the_trainer_retreats_when_free_memory_shrinks(plan, unbroken, assert_same, monkeypatch):
    monkeypatch.setattr(capacity, "held_memory", lambda: 0)
    monkeypatch.setattr(capacity, "free_memory", lambda: 2**40)
    run = two_updates(recompute_memory_budget="auto")
    model, _ = next(run)
    next(run)
    assert not model.bert.policy.is_on
    monkeypatch.setattr(capacity, "free_memory", lambda: 60 * MIB)
    assert_same(next(run), unbroken)
    assert model.bert.policy.is_on


def test_a_run_that_cannot_fit_writes_nothing(plan, tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps({"text": "some words " * 9, "label": 0}))
    folders = {"data_dir": str(tmp_path), "output_dir": str(tmp_path / "run")}
    with pytest.raises(BudgetError, match="smallest budget"):
        run_classifier.run(PARAMS | folders | {"recompute_memory_budget": "1KiB"})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "flags", [{"num_frozen_layers": 1}, {"lora_rank": 2}, {"optimizer": "AdamW8bit"}], ids=str
)
def test_the_report_has_the_optimizer_state_of_the_run(plan, flags):
    task = ClassifierTask(PARAMS | flags)
    optimizer = steps.TrainStep(task, task.build_model()).optimizer
    held = sum(v.numpy().nbytes for v in optimizer.variables if len(v.shape))
    assert plan_memory(PARAMS | flags).optimizer == held < plan.optimizer


def test_the_verdict_goes_by_the_whole_process(plan):
    off, _, full, *_ = plan.rows
    assert off.peak - full.peak >= off.activations - full.activations > 10 * MIB
    between = f"{int(limit.MARGIN * (off.peak + full.peak) / 2 / MIB)}MiB"
    rows = plan_memory(PARAMS | {"memory_limit": between}).rows
    assert [rows[0].fits, rows[2].fits] == [False, True]


def test_a_limit_that_nothing_meets_names_what_would(plan):
    task = ClassifierTask(PARAMS | {"vocab_size": 2**20})
    forecast = Forecast(task, may_run=False)
    least = min(forecast.peak(RecomputePolicy(x)).total for x in ("tiled", "full"))
    refusal = limit.refusal(forecast, int(limit.MARGIN * least) - MIB)
    assert "--lora_rank=8 (" in str(refusal) and refusal.smallest >= limit.MARGIN * least


def test_the_named_limit_is_the_smallest_when_micro_batches_would_take_more():
    wide = {"hidden_size": 256, "intermediate_size": 8192, "max_encoder_length": 16}
    task = ClassifierTask(PARAMS | wide | {"train_batch_size": 2, "max_grad_norm": 1.0})
    forecast = Forecast(task, may_run=False)
    with pytest.raises(BudgetError) as refused:
        limit.choose(forecast, 100 * MIB)
    chosen, _ = limit.choose(forecast, refused.value.smallest)
    assert chosen.settings.micro_batch_size == 2  # Smaller passes hold the gradients twice.
    with pytest.raises(BudgetError):
        limit.choose(forecast, refused.value.smallest - 10 * MIB)


def test_a_run_stays_within_its_memory_limit_and_trains_the_same(tmp_path, state_of, assert_same):
    (tmp_path / "train.jsonl").write_text(json.dumps({"text": "some words " * 999, "label": 0}))
    params = PARAMS | {"data_dir": tmp_path, "train_batch_size": 8, "num_train_steps": 2}
    params |= {"optimizer": "SGD", "learning_rate": 0.1, "num_warmup_steps": 0}
    params["cut_documents"] = True  # Windows would go through the model one by one in any case.

    def run(name, *flags):
        line = ["-m", "bigbird_ckpt", "classify", *words(params), f"--output_dir={tmp_path / name}"]
        env = {n: x for n, x in os.environ.items() if not n.startswith("TF_")}
        done = subprocess.run([sys.executable, "-c", PEAK, *line, *flags], env=env, **CAPTURED)
        return done.stderr, int(done.stdout.split()[-1]) / 1024

    printed, peak = run("limited", "--memory_limit=1300MiB")
    assert "To stay within 1,300 MiB" in printed and peak < 1300 < run("free", "--nojit_compile")[1]
    assert_same(state_of(tmp_path / "limited"), state_of(tmp_path / "free"))


def test_near_its_limit_a_cpu_takes_tiles_and_well_below_it_nothing():
    task = ClassifierTask(PARAMS | {"memory_limit": "64GiB"})
    forecast = Forecast(task, may_run=False)
    plain = limit.MARGIN * forecast.peak(RecomputePolicy()).total
    near, clear = (limit.choose(forecast, int(plain * x))[0].settings.policy for x in (1.01, 1.3))
    assert near.granularities == {"tiled"} and not clear.is_on
    windows = task.updated(has_long_documents=True)
    extra = [
        forecast.peak(policy, windows).runtime - forecast.peak(policy).runtime
        for policy in map(RecomputePolicy, ("full", "tiled"))
    ]
    assert extra[0] > extra[1] > 0
