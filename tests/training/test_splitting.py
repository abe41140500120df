"""However a model is passed on, it is not validated on its training documents in silence."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt.config.split_records import SPLITS, as_json, read_splits
from bigbird_ckpt.data.holdout import hashes_of
from bigbird_ckpt.tasks.classification.task import ClassifierTask
from bigbird_ckpt.tasks.pretraining.task import PretrainingTask
from bigbird_ckpt.tasks.rows import Rows
from bigbird_ckpt.training import splitting

WARNING = "figures are too good"
NEW = splitting.History({})


def documents(numbers, classes=2):
    texts = [f"text {i} " + "x" * (i * i * 37 % 1009) for i in numbers]
    return Rows(texts, ["text"], [i % classes for i in numbers], "label")


def alike_documents(count):
    """Their lengths hardly differ, so the sizes of a split's sides say little about it."""
    return Rows([f"text {i}" for i in range(count)], ["text"], [0, 1, 1] * (count // 3), "label")


def hashes(records):
    return hashes_of(records or (), ClassifierTask({}).document)


def trained(whole, history=NEW, share=0.1, seed=0, task_class=ClassifierTask):
    task = task_class({"seed": seed})
    sides = splitting.hold_out(task, whole, share, history)
    return sides, splitting.after_training(task, sides, history)


def exported(history):
    return splitting.History(read_splits({SPLITS: as_json(history.splits)}))


ALIKE = [alike_documents(30), alike_documents(60)]
VARIED = [documents(x, n) for x in (range(30), range(60), range(15, 45)) for n in (2, 3)]
TRAINING = st.tuples(st.sampled_from([0, 0.1, 0.3]), st.integers(0, 3), st.booleans())


@pytest.mark.parametrize("files", [ALIKE, VARIED], ids=["alike", "varied"])
@settings(max_examples=300)
@given(trainings=st.lists(TRAINING, min_size=2, max_size=4), data=st.data())
def test_a_chain_of_runs_and_exports_leaks_nothing_without_a_warning(
    caplog, files, trainings, data
):
    history, seen = NEW, np.zeros(0, np.uint64)
    for share, seed, is_exported in trainings:
        if history.ledger is None:  # a run that goes on from another was warned at its start
            caplog.clear()
        sides, history = trained(data.draw(st.sampled_from(files)), history, share, seed)
        assert WARNING in caplog.text or not np.isin(hashes(sides.held), seen).any()
        seen = np.union1d(seen, hashes(sides.train))
        history = exported(history) if is_exported else history


@pytest.mark.parametrize(
    "other", [documents(range(401)), documents(range(400), 7), documents(range(200, 600))]
)
def test_an_export_is_validated_on_unseen_documents_of_changed_data(caplog, other):
    first, history = trained(documents(range(400)), seed=3)
    second, _ = trained(other, exported(history), seed=8)
    assert len(hashes(second.held)) >= 20 and WARNING not in caplog.text
    assert not np.isin(hashes(second.held), hashes(first.train)).any()


def test_a_split_outlasts_training_for_another_task():
    whole = documents(range(60))
    first, history = trained(whole, seed=3)
    _, history = trained(whole, exported(history), task_class=PretrainingTask)
    again, _ = trained(whole, exported(history), seed=8)
    assert list(hashes(again.held)) == list(hashes(first.held))


def test_an_export_tells_its_training_data_from_other_data_of_that_size(caplog):
    first, history = trained(documents(range(60)))

    def left_out(records):
        return splitting.trained_among(ClassifierTask({}), records, exported(history))

    assert {*left_out(documents(range(60)))} == {*hashes(first.train)}
    assert {*left_out(documents(range(60), 7))} >= {*hashes(first.train)}
    assert WARNING not in caplog.text
    assert not len(left_out(documents(range(60, 120)))) and WARNING in caplog.text
