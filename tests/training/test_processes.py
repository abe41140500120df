"""Runs as real processes: workers on loopback, and kills at any moment."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

import pytest

from bigbird_ckpt.pretrained.archive import list_archives
from bigbird_ckpt.training import trainer
from bigbird_ckpt.training.task import task_class

pytestmark = pytest.mark.slow
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
COMMANDS = {"classifier": "classify", "summarization": "summarize", "pretraining": "pretrain"}
FIT = """
import keras, numpy as np, tensorflow as tf
from bigbird_ckpt import BertModel, MultiWorkerStrategy

strategy = MultiWorkerStrategy()

def fit(**policy):
    keras.utils.set_random_seed(0)
    sizes = dict(vocab_size=9, hidden_size=8, intermediate_size=8, num_attention_heads=2)
    with strategy.scope():
        ids = keras.Input([8], dtype="int32")
        bert = BertModel(sizes | policy | dict(num_hidden_layers=2, max_encoder_length=8))
        model = keras.Model(ids, bert(ids)[1])
        model.compile(keras.optimizers.SGD(0.1), "mse")
    start = np.concatenate([w.ravel() for w in model.get_weights()])
    data = np.random.default_rng(0).integers(1, 9, (8, 8), "int32"), np.ones((8, 8), "float32")
    model.fit(tf.data.Dataset.from_tensor_slices(data).batch(4), verbose=0)
    return np.concatenate([w.ravel() for w in model.get_weights()]) - start

plain = fit()
assert abs(plain).max() > 1e-3
for kind in ("tiled", "selective"):
    np.testing.assert_allclose(fit(recompute_granularity=kind), plain, atol=1e-5)
grouped = fit(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=2)
np.testing.assert_allclose(grouped, plain, atol=1e-5)
"""


@pytest.fixture
def start(tmp_path):
    """Starts Python once, or once for each worker. Each process has its output in `.log`."""
    started = []

    def start(arguments, workers=1):
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(workers)]
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in listeners]}
        for index, listener in enumerate(listeners):
            listener.close()
            config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
            env = os.environ | {"TF_CONFIG": json.dumps(config if workers > 1 else {})}
            env |= {"TF_CPP_MIN_LOG_LEVEL": "3", "no_proxy": "127.0.0.1"}
            log = tmp_path / f"{len(started)}.log"
            with log.open("w") as file:
                command = [sys.executable, *arguments]
                started.append(subprocess.Popen(command, env=env, stdout=file, stderr=file))
            started[-1].log = log
        return started[-workers:]

    yield start
    for process in started:
        process.kill()
        process.wait()


def command(params, folder, task="classifier"):
    foreign = () if task == "classifier" else ("cut_documents",)
    flags = [f"--{name}={value}" for name, value in params.items() if name not in foreign]
    return ["-m", "bigbird_ckpt", COMMANDS[task], f"--output_dir={folder}", *flags]


def finish(processes):
    for process in processes:
        assert process.wait(300) == 0, process.log.read_text()


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.log.read_text()
        time.sleep(0.001)


@pytest.mark.parametrize(
    ("task", "own", "layout"),
    [
        (
            "summarization",
            NO_DROPOUT | {"max_decoder_length": 8, "beam_size": 1},
            {"train_batch_size": 2, "recompute_granularity": "full", "jit_compile": True},
        ),
        (
            "classifier",
            {},
            {
                "tensor_parallel_size": 2,
                "use_gradient_checkpointing": True,
                "distribute_saved_activations": True,
            },
        ),
    ],
    ids=["summarization", "ranks"],
)
def test_two_workers_reach_the_weights_and_scores_of_one_device(
    tiny, start, tmp_path, state_of, assert_same, task, own, layout
):
    params = tiny | own | {"do_eval": True}
    workers = start(command(params | layout, tmp_path / "two", task), 2)
    scores = trainer.run(task_class(task), params | {"output_dir": str(tmp_path / "one")})
    finish(workers)
    assert_same(state_of(tmp_path / "two"), state_of(tmp_path / "one"))
    assert_same(json.loads((tmp_path / "two/eval_results.json").read_text()), scores)
    assert "retracing" not in workers[0].log.read_text()
    assert len(list((tmp_path / "two/logs").iterdir())) == 1


def test_policies_in_a_users_fit_on_two_workers(start):
    finish(start(["-c", FIT], 2))


def test_a_killed_worker_stops_the_other_and_a_restart_ends_the_same(
    tiny, start, tmp_path, state_of, assert_same
):
    params = tiny | {"num_train_steps": 120, "save_checkpoints_steps": 20, "worker_timeout": 40}
    params |= {"recompute_granularity": "full"}
    workers = start(command(params, tmp_path / "run"), 2)
    wait_until(lambda: list_archives(tmp_path / "run/checkpoints"), workers[0])
    workers.pop(0).kill()  # the chief
    assert workers[0].wait(120) == 1, workers[0].log.read_text()
    assert "error: Another worker has stopped" in workers[0].log.read_text()
    finish(resumed := start(command(params, tmp_path / "run"), 2))
    assert "Restored step" in resumed[0].log.read_text()
    finish(start(command(params, tmp_path / "unbroken"), 2))
    assert_same(state_of(tmp_path / "run"), state_of(tmp_path / "unbroken"), 0)


def test_sigterm_to_one_worker_saves_and_stops_both(tiny, start, tmp_path):
    workers = start(command(tiny | {"num_train_steps": 10**6}, tmp_path / "run"), 2)
    wait_until(lambda: list_archives(tmp_path / "run/checkpoints"), workers[1])
    workers[1].send_signal(signal.SIGTERM)
    assert [worker.wait(120) for worker in workers] == [143, 143]
    step = list_archives(tmp_path / "run/checkpoints")[-1].stem.removeprefix("ckpt-")
    assert all(f"after saving step {step}." in worker.log.read_text() for worker in workers)


def test_kills_under_changing_policies(tiny, start, tmp_path, state_of, assert_same):
    params = tiny | {"num_train_steps": 300, "save_checkpoints_steps": 3, "learning_rate": 1e-3}
    folder, rng, torn = tmp_path / "run/checkpoints", random.Random(0), 0
    policies = [{}, *({"recompute_granularity": kind} for kind in ("full", "selective", "tiled"))]
    for kill in range(6):
        before = list_archives(folder)[-1:]
        [process] = start(command(params | policies[kill % len(policies)], folder.parent))
        wait_until(lambda: list_archives(folder)[-1:] != before, process)  # noqa: B023
        time.sleep(rng.uniform(0.01, 0.1))
        if kill % 3:
            wait_until(lambda: any(folder.glob("*.partial")), process)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        torn += any(folder.glob("*.partial"))
    assert torn >= 1
    finish(start(command(params, folder.parent)))
    trainer.run(task_class("classifier"), params | {"output_dir": str(tmp_path / "unbroken")})
    assert_same(state_of(folder.parent), state_of(tmp_path / "unbroken"))
    assert not any(folder.glob("*.partial"))
