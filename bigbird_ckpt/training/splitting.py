"""Holds out documents that the starting weights were not trained on, for a run or for `fit`."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping

import numpy as np

from bigbird_ckpt.config.split_records import SplitRecord
from bigbird_ckpt.data import holdout
from bigbird_ckpt.data.holdout import Ledger, Subset
from bigbird_ckpt.training.task import Records, Task

_log = logging.getLogger(__name__)
_MAY_HAVE_SEEN = (
    "The starting model does not list all the documents that it was trained on. If %s has some of "
    "them, its figures are too good. Start from the folder of the model's first run, or score "
    "data that it has not seen."
)
_RANK_STEPS = 200  # a finer `unseen_share` would tell something of the document at its border


@dataclasses.dataclass(frozen=True)
class History:
    """What is known of the documents that some weights were trained on.

    Attributes:
        splits: How documents were held out, by task. Exports carry only this.
        ledger: The documents of the present task, if a run or this process has listed them.
    """

    splits: Mapping[str, SplitRecord]
    ledger: Ledger | None = None

    def unlisted(self, task: Task) -> SplitRecord | None:
        """Returns the task's record if the ledger lacks some of what was trained on for it."""
        record = self.splits.get(task.name)
        return None if record and record.is_listed and self.ledger else record

    def seed(self, task: Task) -> int:
        """Returns the seed that ranks the task's documents, which its first training chose."""
        record = self.splits.get(task.name)
        return record.seed if record else task.settings.run.seed


@dataclasses.dataclass(frozen=True)
class Sides:
    """Records divided into those to train on and those to score.

    Attributes:
        share: The share that was to be held out.
        is_sure: Whether the starting weights cannot have seen what is `held`.
    """

    train: Records
    held: Subset | None = None
    share: float = 0.0
    is_sure: bool = True


def hold_out(task: Task, records: Records, share: float, history: History) -> Sides:
    """Holds out about `share` of the records, none of which the weights were trained on.

    Weights without a full ledger get their former split if the data is the same. On other data,
    only documents below their `unseen_share` are held out, unless those are too few.
    """
    earlier, ledger, seed = history.unlisted(task), history.ledger, history.seed(task)
    draw = functools.partial(holdout.hold_out, records, task.document, task.stratum, share, seed)
    if not (earlier and share):
        return Sides(*draw(ledger), share)
    lengths = holdout.lengths_of(records, task.document)
    is_same_data = ledger is None and _has_size_of(lengths, earlier)
    if is_same_data and (same := _drawn_again(task, records, earlier)):
        is_as_asked = (same.share, seed) == (share, task.settings.run.seed)
        message = "Holding out %g of the documents with the seed %d, as the starting model did."
        _log.log(logging.INFO if is_as_asked else logging.WARNING, message, same.share, seed)
        return same
    ledger, hashes = ledger or Ledger(), np.fromiter(lengths, np.uint64)
    cautious = _with_all_it_may_have_seen(ledger, hashes, earlier)
    unseen = len(np.setdiff1d(hashes, cautious.trained))
    is_enough = unseen and unseen >= min(share, earlier.share or share) * len(hashes) / 2
    if is_enough or len(cautious.trained) == len(ledger.trained):
        _log.info("%d documents of %s are surely new to the starting model.", unseen, records)
        return Sides(*draw(cautious), share)
    _log.warning(_MAY_HAVE_SEEN, records)
    return Sides(*draw(ledger), share, is_sure=False)


def trained_among(task: Task, records: Records, history: History) -> np.ndarray:
    """Returns hashes that include those of the records on which the weights were trained.

    Without a full ledger, that is known only for their training data, and other data is warned of.
    """
    earlier, ledger = history.unlisted(task), history.ledger or Ledger()
    if not earlier:
        return ledger.trained
    lengths = holdout.lengths_of(records, task.document)
    hashes = np.fromiter(lengths, np.uint64)
    if not history.ledger and _has_size_of(lengths, earlier):
        if same := _drawn_again(task, records, earlier):
            return holdout.hashes_of(same.train, task.document)
        return _with_all_it_may_have_seen(ledger, hashes, earlier).trained
    if not np.isin(hashes, np.union1d(ledger.trained, ledger.held_out)).all():
        _log.warning(_MAY_HAVE_SEEN, records)
    return ledger.trained


def _has_size_of(lengths: Mapping[int, int], earlier: SplitRecord) -> bool:
    return (len(lengths), sum(lengths.values())) == (earlier.documents, earlier.characters)


def _drawn_again(task: Task, records: Records, earlier: SplitRecord) -> Sides | None:
    """Returns the earlier split of data of its size, if the held-out side has its size too."""
    if not (earlier.is_sure and earlier.held_characters):
        return None
    train, held = holdout.hold_out(
        records, task.document, task.stratum, earlier.share, earlier.seed
    )
    characters = sum(holdout.lengths_of(held or (), task.document).values())
    return Sides(train, held, earlier.share) if characters == earlier.held_characters else None


def _with_all_it_may_have_seen(ledger: Ledger, hashes: np.ndarray, earlier: SplitRecord) -> Ledger:
    may_be_seen = holdout.ranks_of(hashes, earlier.seed) / holdout.RANKS >= earlier.unseen_share
    return ledger.extended(np.setdiff1d(hashes[may_be_seen], ledger.held_out), ledger.held_out)


def unseen_share(ledger: Ledger, seed: int) -> float:
    """Returns a rank, from 0 to 1, below which the ledger has no training document."""
    lowest = holdout.ranks_of(ledger.trained, seed).min(initial=holdout.RANKS - 1) / holdout.RANKS
    return math.floor(lowest * _RANK_STEPS) / _RANK_STEPS


def after_training(task: Task, sides: Sides, history: History) -> History:
    """Returns the history once the weights have been trained on these sides."""
    train, held = (holdout.lengths_of(x or (), task.document) for x in (sides.train, sides.held))
    ledger = (history.ledger or Ledger()).extended(
        np.fromiter(train, np.uint64), np.fromiter(held, np.uint64)
    )
    whole, seed = train | held, history.seed(task)
    record = SplitRecord(
        seed=seed,
        share=sides.share if held else 0.0,
        unseen_share=unseen_share(ledger, seed),
        documents=len(whole),
        characters=sum(whole.values()),
        held_characters=sum(held.values()),
    )
    if sides.held and task.name in history.splits:  # whose history may have steered the choice
        drawn = holdout.hold_out(sides.held.records, task.document, task.stratum, sides.share, seed)
        if drawn[1] is None or not np.array_equal(drawn[1].kept, sides.held.kept):
            record = dataclasses.replace(record, held_characters=0)
    if earlier := history.unlisted(task):
        record = dataclasses.replace(
            record,
            unseen_share=min(record.unseen_share, earlier.unseen_share),
            is_sure=sides.is_sure and (earlier.is_sure or not history.ledger),
            is_listed=False,
        )
    return History({**history.splits, task.name: record}, ledger)


def untrained(task: Task, records: Records, trained: np.ndarray) -> Records | None:
    """Leaves out the documents whose hashes are among the `trained`. None means that all are."""
    is_new = ~np.isin(holdout.hashes_of(records, task.document), trained)
    if is_new.all():
        return records
    if not is_new.any():
        return None
    _log.warning("Not scoring the %d examples of %s that are trained on.", sum(~is_new), records)
    return Subset(records, is_new, "not trained on")


def as_check_of_the_fit(records: Records) -> Records:
    """Returns records that are scored although all were trained on, and warns of that."""
    _log.warning("%s holds only training documents, so its figures show only the fit.", records)
    return records
