"""A short run on long documents takes smaller batches, with each class in them."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest

from bigbird_ckpt import TextClassifier, load_vocabulary
from bigbird_ckpt.classifier import run_classifier
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.tasks.classification.task import ClassifierTask
from bigbird_ckpt.training import inheritance, resolution
from bigbird_ckpt.training.stepping.steps import TrainStep

VOCABULARY = load_vocabulary(Path(__file__).parents[2] / "fixtures/formats/1/run")
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
TINY |= {"max_encoder_length": 512, "attention_type": "original_full", "vocab_size": 1}
FLAGS = {"cut_documents": True, "jit_compile": False}
TEXTS, LABELS = [f"{i} " + "the ox " * 400 for i in range(20)], [0] * 10 + [1] * 10


@pytest.mark.parametrize(
    ("documents", "tokens", "given", "expected"),
    [
        (400, 900, {}, (2, True)),
        (10, 9000, {}, (2, True)),
        (400, 900, {"num_train_epochs": 2}, (4, True)),
        (1600, 900, {}, (8, False)),
        (1600, 900, {"gradient_accumulation_steps": 2}, (4, True)),
        (400, 300, {}, (4, True)),
        (400, 100, {}, (8, False)),
        (400, 900, {"train_batch_size": 8}, (8, False)),
        (400, 900, {"stratify_batches": False}, (2, False)),
        (400, 900, {"problem_type": "regression", "num_labels": 1}, (8, False)),
    ],
)
def test_the_default_batch(documents, tokens, given, expected):
    settings = Settings.from_flags({"num_train_epochs": 1} | given, "classifier")
    task = ClassifierTask(inheritance.for_fine_tuning(settings, None))
    examples = TokenStore(([np.ones(tokens), [i % 2]] for i in range(documents)), [(tokens,), ()])
    task = resolution.for_epochs(task, examples, settings.optimizer.num_train_epochs)
    assert (task.settings.optimizer.train_batch_size, task.options.stratify_batches) == expected


@pytest.fixture
def start(tmp_path):
    TextClassifier(TINY, VOCABULARY).save(tmp_path / "start.keras")
    return tmp_path / "start.keras"


@pytest.fixture
def labels_of_steps(monkeypatch):
    seen, step = [], TrainStep.__call__

    def note(self, batches):
        seen.append(batches[0][1].numpy().tolist())
        return step(self, batches)

    monkeypatch.setattr(TrainStep, "__call__", note)
    return seen


def test_fit_takes_pairs_unless_it_is_given_a_size(start, labels_of_steps):
    model = TextClassifier.from_pretrained(start, **FLAGS)
    model.fit(TEXTS, LABELS, verbose=0)
    assert [sorted(labels) for labels in labels_of_steps] == [[0, 1]] * 10
    model.fit(TEXTS, LABELS, batch_size=5, verbose=0)
    assert [len(labels) for labels in labels_of_steps[10:]] == [5] * 4


@pytest.mark.slow
def test_a_run_keeps_its_pairs_when_it_resumes(start, tmp_path, labels_of_steps, caplog):
    rows = (json.dumps({"text": x, "label": y}) for x, y in zip(TEXTS, LABELS, strict=True))
    (tmp_path / "train.jsonl").write_text("\n".join(rows))
    flags = {"data_dir": tmp_path, "output_dir": tmp_path / "run", "init_checkpoint": start}
    flags |= FLAGS | {"num_train_epochs": 1}
    flags |= {"save_checkpoints_steps": 5, "keep_checkpoint_max": 9}
    with caplog.at_level(logging.INFO):
        run_classifier.run(flags)
    assert "--train_batch_size=2" in caplog.text
    (tmp_path / "run/checkpoints/ckpt-9.npz").unlink()
    run_classifier.run(flags)
    assert [sorted(labels) for labels in labels_of_steps] == [[0, 1]] * 13
    assert labels_of_steps[5:9] == labels_of_steps[9:]
