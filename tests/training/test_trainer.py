"""The trainer, on a bag-of-words task that takes no time to compile."""

import errno
import json
import os
import signal
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt.core import flags
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.pretrained.archive import Archive, list_archives
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import loop, trainer
from bigbird_ckpt.training.stepping import steps
from bigbird_ckpt.training.storage import checkpoints, run_folder
from bigbird_ckpt.training.task import Task

WORDS = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu"]


class WordTask(Task):
    name, config_file, eval_split = "classifier", "classifier.config", "test"

    def texts(self, split):
        return (record.text("text") for record in split)

    def tokenize(self, split, vocabulary):
        examples = ((vocabulary.encode(r.text("text"))[:4], [r.value("label")]) for r in split)
        return TokenStore(examples, [(4,), ()])

    def make_model(self):
        params = self.settings.params
        return keras.Sequential(
            [
                keras.Input((4,), dtype="int32"),
                keras.layers.Embedding(params["vocab_size"], 8, name="words"),
                keras.layers.Dropout(params["hidden_dropout_prob"]),
                keras.layers.GlobalAveragePooling1D(),
                keras.layers.Dense(1, name="out", dtype="float32"),
            ],
            name="toy",
        )

    def loss(self, model, batch):
        return tf.reduce_mean(
            (model(batch[0], training=True)[:, 0] - tf.cast(batch[1], "float")) ** 2
        )

    def score(self, model, batch):
        return {"mean_label": batch[1], "prediction": model(batch[0])}

    def serve(self, model, ids):
        return {"prediction": model(ids)}


@pytest.fixture
def run(tmp_path):
    lines = [json.dumps({"text": word, "label": i}) for i, word in enumerate(WORDS)]
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text("\n".join(lines))
    params = flags.defaults() | {
        "data_dir": str(tmp_path),
        "vocab_size": 512,
        "max_encoder_length": 4,
        "train_batch_size": 2,
        "eval_batch_size": 3,
        "num_train_steps": 6,
        "num_warmup_steps": 1,
        "save_checkpoints_steps": 2,
        "learning_rate": 0.01,
        "jit_compile": False,
    }

    def run(name="run", **changes):
        trainer.run(WordTask, params | {"output_dir": str(tmp_path / name)} | changes)
        return tmp_path / name

    return run


def last_state(folder):
    archive = Archive(list_archives(folder / "checkpoints")[-1])
    return {name: archive.read(name) for name in archive.names}


def files(folder):
    paths = (path for path in folder.rglob("*") if path.name != ".lock")
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"gradient_accumulation_steps": 2, "optimizer": "Adafactor"},
        {"precision": "mixed_float16", "optimizer": "Adam"},
    ],
)
def test_a_run_stopped_during_a_save_resumes_exactly(run, monkeypatch, changes):
    arrays = checkpoints.CheckpointWriter._arrays

    def interrupted(self, names, position):
        yield from arrays(self, names, position)
        if position.step == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints.CheckpointWriter, "_arrays", interrupted)
        run(**changes)
    drawn = []
    step = steps.TrainStep.__call__
    monkeypatch.setattr(steps.TrainStep, "__call__", lambda s, b: drawn.append(b) or step(s, b))
    resumed = run(**changes)
    assert len(drawn) == 4
    np.testing.assert_equal(last_state(resumed), last_state(run("unbroken", **changes)))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(run, tmp_path, monkeypatch, number):
    step, handler = steps.TrainStep.__call__, signal.signal(number, signal.default_int_handler)

    def signalled(self, batches):
        if int(self.optimizer.iterations) == 2:
            signal.raise_signal(number)
        return step(self, batches)

    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as stop:
            patch.setattr(steps.TrainStep, "__call__", signalled)
            run()
    finally:
        assert signal.signal(number, handler) is signal.default_int_handler
    assert f"{number.name} after saving step 3" in str(stop.value)
    assert stop.value.status == 128 + number
    assert list_archives(tmp_path / "run/checkpoints")[-1].name == "ckpt-3.npz"
    np.testing.assert_equal(last_state(run()), last_state(run("unbroken")))


@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: x[:9000] + b"??" + x[9002:]])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, caplog, damage):
    folder = run()
    unbroken, newest = last_state(folder), folder / "checkpoints/ckpt-6.npz"
    newest.write_bytes(spoilt := damage(newest.read_bytes()))
    np.testing.assert_equal(last_state(run()), unbroken)
    assert "ckpt-6.npz is damaged" in caplog.text and "Using ckpt-4.npz" in caplog.text
    assert (folder / "checkpoints/ckpt-6.npz.damaged").read_bytes() == spoilt


@pytest.mark.parametrize(("seconds", "saved"), [(None, [5, 8]), (0, [5, 8]), (250, [3, 5, 8])])
def test_slow_steps_are_saved_by_the_clock(run, monkeypatch, seconds, saved):
    clock, step = SimpleNamespace(now=0, monotonic=lambda: clock.now), steps.TrainStep.__call__

    def slow_step(self, batches):
        clock.now += 100
        return step(self, batches)

    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(steps.TrainStep, "__call__", slow_step)
    folder = run(num_train_steps=8, save_checkpoints_steps=5, save_checkpoints_secs=seconds)
    assert [x.stem for x in list_archives(folder / "checkpoints")] == [f"ckpt-{n}" for n in saved]


def test_a_full_disk_spoils_no_checkpoint(run, monkeypatch):
    folder = run(num_train_steps=2, keep_checkpoint_max=1) / "checkpoints"
    before = files(folder)

    def write(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(np.lib.format, "write_array", write)
    with pytest.raises(OSError, match="Cannot write .*ckpt-4.npz: No space left"):
        run(keep_checkpoint_max=1)
    assert files(folder) == before


def test_a_folder_with_upstreams_checkpoint_is_refused(run, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/model.ckpt-0.index").touch()
    with pytest.raises(ValueError, match="holds another model"):
        run()
    assert os.listdir(tmp_path / "run") == ["model.ckpt-0.index"]


def test_a_second_run_in_the_folder_is_refused(run, tmp_path):
    with run_folder.locked(tmp_path / "run"), pytest.raises(ValueError, match="Another run"):
        run()
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_accumulation_equals_a_larger_batch(run):
    same = {"hidden_dropout_prob": 0.0, "optimizer": "SGD", "learning_rate": 0.1}
    accumulated = last_state(run("a", gradient_accumulation_steps=3, **same))
    for name, value in last_state(run("b", train_batch_size=6, **same)).items():
        np.testing.assert_allclose(accumulated[name], value, atol=1e-5, err_msg=name)


def test_what_a_run_leaves(run):
    folder = run(do_eval=True, keep_checkpoint_max=2, num_train_steps=5)
    assert sorted(p.name for p in (folder / "checkpoints").iterdir()) == [
        "ckpt-4.npz",
        "ckpt-5.npz",
    ]
    # Renaming any of these breaks the checkpoints that users have.
    weights = ["toy/words/embeddings", "toy/out/kernel", "toy/out/bias"]
    assert set(last_state(folder)) == {
        *(f"weights/{w}" for w in weights),
        *(
            f"optimizer/{w.replace('/', '_')}_{s}"
            for w in weights
            for s in ("momentum", "velocity")
        ),
        *("optimizer/iteration", "random/0", "documents/trained", "documents/held_out"),
    }
    results = json.loads((folder / "eval_results.json").read_text())
    assert (results["examples"], results["mean_label"], results["step"]) == (7, 3, 5)
    config = json.loads((folder / "classifier.config").read_text())
    assert config["vocab_size"] == len(Vocabulary.from_file(config["vocab_model_file"]))
    [log] = (folder / "logs").iterdir()
    events = map(tf.compat.v1.Event.FromString, tf.data.TFRecordDataset(log).as_numpy_iterator())
    assert [e.step for e in events for v in e.summary.value if v.tag == "loss"] == [1, 2, 3, 4, 5]


def test_evaluation_alone_and_init_checkpoint_use_the_trained_weights(run):
    folder = run(do_eval=True)
    before = files(folder)
    assert files(run(do_train=False, do_eval=True, seed=1)) == before
    other = run("other", do_train=False, do_eval=True, seed=1, init_checkpoint=str(folder))
    first, second = (json.loads((f / "eval_results.json").read_text()) for f in (folder, other))
    assert second == first | {"step": 0}


def test_another_model_or_vocabulary_spoils_nothing(run, tmp_path):
    folder = run()
    before = files(folder)
    (tmp_path / "other.model").write_bytes(Vocabulary.train(["other text"], 512).serialized)
    with pytest.raises(ValueError, match=r"hidden_act=gelu \(now relu\)"):
        run(hidden_act="relu", num_train_steps=8)
    with pytest.raises(ValueError, match="another vocabulary"):
        run(vocab_model_file=str(tmp_path / "other.model"), num_train_steps=8)
    assert files(folder) == before


def test_changed_data_and_settings_are_reported(run, tmp_path, caplog):
    run()
    (tmp_path / "train.jsonl").write_text('{"text": "ant", "label": 1}')
    with pytest.warns(match="did you mean 'learning_rate'"):
        run(
            learning_rate=0.5,
            num_cpu_devices=2,
            learning_rte=1,
            data_dir=tmp_path,
            num_train_steps=7,
        )
    assert "replicas=1 (now 2)" in caplog.text
    assert "training examples differ" in caplog.text
    assert "learning_rate=0.01 (now 0.5)" in caplog.text


@pytest.mark.parametrize(("every", "symptom"), [(1, "is not finite"), (100, "the loss is")])
def test_divergence_saves_nothing(run, tmp_path, every, symptom):
    with pytest.raises(ValueError, match=f"diverged.*{symptom}"):
        run(learning_rate=3e38, num_warmup_steps=0, save_checkpoints_steps=every)
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_bad_test_data_stops_the_run_before_training(run, tmp_path):
    (tmp_path / "test.jsonl").write_text('{"text": "ant"}')
    with pytest.raises(ValueError, match="test.jsonl, line 1"):
        run(do_eval=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("limit", "examples"), [(2, 6), (3, 7), (0, 7)])
def test_max_eval_steps(run, caplog, limit, examples):
    folder = run(do_eval=True, num_train_steps=1, max_eval_steps=limit)
    assert json.loads((folder / "eval_results.json").read_text())["examples"] == examples
    assert ("first 6 of 7" in caplog.text) == (examples == 6)


def test_an_export_needs_no_data_and_replaces_only_an_export(run, tmp_path):
    (tmp_path / "run/export").mkdir(parents=True)
    (tmp_path / "run/export/notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="in the way"):
        run(do_export=True)
    assert list(files(tmp_path / "run")) == [tmp_path / "run/export/notes.txt"]
    (tmp_path / "run/export/notes.txt").unlink()
    run(do_export=True, num_train_steps=2)
    (tmp_path / "run/export/assets.extra/notes.txt").write_text("mine")
    run(num_train_steps=3, data_dir=tmp_path)
    folder = run(do_train=False, do_export=True, data_dir=None)
    assert (folder / "export/assets.extra/notes.txt").read_text() == "mine"
    assert [path.name for path in folder.glob("export*")] == ["export"]
    manifest = json.loads((folder / "export/assets.extra/bigbird_ckpt.json").read_text())
    assert (manifest["step"], manifest["format_version"]) == (3, 1)
    serve = tf.saved_model.load(str(folder / "export")).signatures["serving_default"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="takes at most 4"):
        serve(input_ids=tf.ones((1, 5), tf.int32))
