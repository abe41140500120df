"""Holds out documents that the starting weights were not trained on, for a run or for `fit`."""

import dataclasses
import logging

import numpy as np

from bigbird_ckpt.config.run import SplitSettings
from bigbird_ckpt.data import holdout
from bigbird_ckpt.data.holdout import Ledger, Subset
from bigbird_ckpt.training.task import Records, Task

_log = logging.getLogger(__name__)
_REMEDY = "Start from its run's folder, or give validation data that it has not seen."


@dataclasses.dataclass(frozen=True)
class History:
    """What is known of the documents that some weights were trained on for a task.

    Attributes:
        split: How the last training held documents out. Exports carry only this.
        ledger: The documents themselves, if a run or this process has listed them.
    """

    split: SplitSettings
    ledger: Ledger | None = None


def hold_out(
    task: Task, records: Records, share: float, history: History
) -> tuple[Records, Subset | None]:
    """Returns the records to train on, and about `share` of them to score.

    Without a ledger, only the earlier seed and share hold out the same documents again.
    """
    earlier, seed = history.split, task.settings.run.seed
    if earlier.split_task == task.name and share:
        if history.ledger is None:
            _report_reuse(task, records, share, earlier)
            share = earlier.split_share or share
        seed = earlier.split_seed
    return holdout.hold_out(records, task.document, task.stratum, share, seed, history.ledger)


def _report_reuse(task: Task, records: Records, share: float, earlier: SplitSettings) -> None:
    if not earlier.split_share:
        _log.warning(
            "The starting model does not record that it held any document out. If it was trained "
            "on these, the validation figures are too good. %s",
            _REMEDY,
        )
        return
    rule = earlier.split_share, earlier.split_seed
    is_as_asked = rule == (share, task.settings.run.seed)
    message = (
        "Holding out %g of the documents with the seed %d, as the starting model's training did."
    )
    _log.log(logging.INFO if is_as_asked else logging.WARNING, message, *rule)
    if not (earlier.split_is_sure and is_same_size(task, records, earlier)):
        _log.warning(
            "The starting model was also trained on other data, so it may have seen some of the "
            "documents that are now held out. %s",
            _REMEDY,
        )


def is_same_size(task: Task, records: Records, earlier: SplitSettings) -> bool:
    """Tells whether the earlier training had as many documents, which is all that it records."""
    if earlier.split_task != task.name or not earlier.split_documents:
        return False
    return earlier.split_documents == len(np.unique(holdout.hashes_of(records, task.document)))


def after_training(
    task: Task, whole: Records, sides: list[np.ndarray], share: float, history: History
) -> History:
    """Returns the history once the weights have been trained on the first of the `sides`.

    Those are the hashes of the documents to train on, and of those that `share` held out.
    """
    earlier, ledger = history.split, (history.ledger or Ledger()).extended(*sides)
    count, seed, is_sure = len(np.union1d(*sides)), task.settings.run.seed, True
    share = share if len(sides[1]) else 0.0
    if earlier.split_task == task.name:
        share, seed = share and (earlier.split_share or share), earlier.split_seed
        is_sure = earlier.split_is_sure and earlier.split_share > 0
        if history.ledger is None:
            is_sure = is_sure and count == earlier.split_documents
        elif is_sure and share and count != earlier.split_documents:
            drawn = holdout.hold_out(whole, task.document, task.stratum, share, seed)[1]
            hashes = holdout.hashes_of(drawn or (), task.document)
            is_sure = not np.isin(hashes, ledger.trained).any()
    split = SplitSettings(
        split_task=task.name,
        split_seed=seed,
        split_share=share,
        split_documents=count,
        split_is_sure=is_sure,
    )
    return History(split, ledger)
