"""However a model is passed on, it is not validated on its training documents in silence."""

import dataclasses

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt.config.run import SplitSettings
from bigbird_ckpt.data.holdout import hashes_of
from bigbird_ckpt.tasks.classification.task import ClassifierTask
from bigbird_ckpt.tasks.rows import Rows
from bigbird_ckpt.training import splitting

TRAINING = st.tuples(
    st.sampled_from([30, 60]), st.sampled_from([0, 0.1, 0.3]), st.integers(0, 3), st.booleans()
)


@settings(max_examples=150)
@given(trainings=st.lists(TRAINING, min_size=2, max_size=4))
def test_a_chain_of_runs_and_exports_leaks_nothing_without_a_warning(caplog, trainings):
    history, trained = splitting.History(SplitSettings()), np.zeros(0, np.uint64)
    for count, share, seed, is_exported in trainings:
        task = ClassifierTask({"seed": seed})
        whole = Rows(
            [f"text {i}" for i in range(count)], ["text"], [0, 1, 1] * (count // 3), "label"
        )
        if history.ledger is None:  # a run that goes on from another was warned at its start
            caplog.clear()
        train, held = splitting.hold_out(task, whole, share, history)
        sides = [hashes_of(records or (), task.document) for records in (train, held)]
        assert "Start from its run's folder" in caplog.text or not np.isin(sides[1], trained).any()
        trained = np.union1d(trained, sides[0])
        history = splitting.after_training(task, whole, sides, share, history)
        history = dataclasses.replace(history, ledger=None) if is_exported else history
