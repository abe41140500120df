"""Decides which records a run trains on and which it scores, so that no score flatters it."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.config.split_records import SPLITS, SplitRecord, read_splits
from bigbird_ckpt.data import holdout
from bigbird_ckpt.data.holdout import Ledger
from bigbird_ckpt.data.splits import NoSplit, Split, is_one_file
from bigbird_ckpt.pretrained.archive import Archive
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import splitting
from bigbird_ckpt.training.storage.checkpoints import read_ledger
from bigbird_ckpt.training.task import Records, Task

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Partition:
    """A run's records, by what it does with them.

    Attributes:
        train: What it trains on.
        validation: What it chooses the best epoch by.
        evaluation: What `do_eval` scores.
        ledger: What its checkpoints are to record of the documents, if anything.
        trained_on: Those of `validation` and `evaluation` that hold only training documents.
        splits: How the weights, once trained, have had documents held out for each task.
        needs_share: Whether `validation_share` of the training data is to be held out.
    """

    splits: Mapping[str, SplitRecord]
    train: Records | None = None
    validation: Records | None = None
    evaluation: Records | None = None
    ledger: Ledger | None = None
    trained_on: tuple[Records, ...] = ()
    needs_share: bool = False


def partition(task: Task, start: Archive | WeightSource | None) -> Partition:
    """Finds the run's splits, and holds out a share where it needs one that the data lacks.

    Args:
        task: The run's task.
        start: Its checkpoint, or else its starting weights. Documents that a run of the same task
            trained on are never held out, and are left out of the splits that are scored.

    Raises:
        ValueError: If `do_eval` has nothing to score, or a stored run's split cannot be told.
    """
    settings = task.settings
    trains, evaluates, data_dir = (
        settings.run.do_train,
        settings.run.do_eval,
        settings.data.data_dir,
    )
    run = run_of(task, start)
    splits = _split_records(task, start, run)
    if not (trains or evaluates):
        return Partition(splits)
    one_file = is_one_file(str(data_dir))
    validates = trains and settings.optimizer.num_train_epochs
    whole = _split(task, "train") if trains or one_file else None
    validation: Records | None = None
    if validates and not one_file:
        with contextlib.suppress(NoSplit):
            validation = _split(task, "validation")
    needs_share = bool((validates and not validation) or (one_file and evaluates))
    ledger, stored_split = read_ledger(run) if run else None, None
    if run and not ledger and (one_file or needs_share):
        ledger, stored_split = _recovered(task, run, needs_share, run is start)
    history, share = splitting.History(splits, ledger), settings.data.validation_share
    needs_share |= one_file and ledger is not None and len(ledger.held_out) > 0

    train, held, is_recorded = None, None, trains
    if whole and trains:
        sides = splitting.Sides(whole)
        if stored_split is not None and run is start:
            sides = splitting.Sides(*holdout.divided(whole, stored_split), share)
            # A ledger cannot hold a stored split that has a document on both sides.
            hashes = holdout.hashes_of(whole, task.document)
            is_recorded = not np.isin(hashes[stored_split], hashes[~stored_split]).any()
        elif needs_share:
            sides = splitting.hold_out(task, whole, share, history)
        history = splitting.after_training(task, sides, history)
        train, held = sides.train, sides.held
        validation = validation or (held if validates else None)
    trained = (history.ledger or Ledger()).trained

    evaluation: Records | None = None
    if evaluates and one_file:
        evaluation = held if trains else whole
        if not evaluation:
            raise ValueError(
                f"No document of {data_dir} is held out, so --do_eval has nothing to "
                "score; raise --validation_share, or add documents that were not trained on."
            )
        if not trains:
            trained = splitting.trained_among(task, evaluation, history)
    elif evaluates:
        is_validated = validation and task.eval_split == "validation"
        evaluation = validation if is_validated else _split(task, task.eval_split)

    scored: dict[Records | None, Records | None] = {None: None}
    trained_on = []
    for records in dict.fromkeys(x for x in (validation, evaluation) if x):
        scored[records] = splitting.untrained(task, records, trained)
        if scored[records] is None:
            if one_file and not trains:
                raise ValueError(
                    f"The model was trained on every document of {records}, so --do_eval has "
                    "nothing to score; give other documents, or train a new run with --do_eval to "
                    "hold some out."
                )
            scored[records] = splitting.as_check_of_the_fit(records)
            trained_on.append(records)
    validation, evaluation = scored[validation], scored[evaluation]
    recorded = history.ledger if is_recorded else None
    return Partition(
        history.splits, train, validation, evaluation, recorded, tuple(trained_on), needs_share
    )


def _split_records(
    task: Task, start: Archive | WeightSource | None, run: Archive | None
) -> dict[str, SplitRecord]:
    """Returns what the weights record. For a checkpoint without that, its ledger tells."""
    if not run or SPLITS in run.params:
        return read_splits(start.params if start else {})
    ledger, saved = read_ledger(run), Settings.from_params(run.params, task.name)
    if not (ledger and len(ledger.held_out)):
        return {task.name: SplitRecord(saved.run.seed)}
    unseen = splitting.unseen_share(ledger, saved.run.seed)
    return {task.name: SplitRecord(saved.run.seed, saved.data.validation_share, unseen)}


def _split(task: Task, name: str) -> Records:
    data = task.settings.data
    reading = task.plain_text, data.encoding, task.counts_characters
    return Split(str(data.data_dir), name, task.columns(), *reading)


def run_of(task: Task, start: Archive | WeightSource | None) -> Archive | None:
    """Returns the checkpoint that the weights come from, if it was trained for the same task."""
    if isinstance(start, WeightSource):
        start = Archive(Path(start.path)) if str(start.path).endswith(".npz") else None
    return start if start and start.manifest.get("task") == task.name else None


def _recovered(
    task: Task, run: Archive, is_needed: bool, is_resumed: bool
) -> tuple[Ledger | None, np.ndarray | None]:
    """Works out the split of a checkpoint with no ledger, from data that is still as it was.

    Returns:
        The ledger, and which records were held out if the data is that of `task`.
    """
    saved = Settings.from_params(run.params, task.name)
    # Such runs named numbered tags as their model did, and trained on a question's first answer.
    saved = saved.with_given([*saved.given, "tag_names"]).replace(first_answer_only=True)
    given, former = str(task.settings.data.data_dir), str(saved.data.data_dir)
    is_same_place = Path(given).expanduser().resolve() == Path(former).expanduser().resolve()
    is_elsewhere = not is_same_place and Path(former).expanduser().exists()
    stored, vocabulary = task.with_settings(saved), Vocabulary(run.vocabulary)
    share, seed = saved.data.validation_share, saved.run.seed
    for place in [given, *[former] * is_elsewhere]:
        with contextlib.suppress(ValueError):  # other data need not even be readable as that was
            whole = _split(stored.updated(data_dir=place), "train")
            drawn = holdout.held_by_position(whole, stored.stratum, share, seed)
            for is_held in (drawn, np.zeros_like(drawn)):
                examples = stored.tokenize(holdout.divided(whole, is_held)[0], vocabulary)
                if examples.fingerprint == run.manifest["data_fingerprint"]:
                    hashes = holdout.hashes_of(whole, stored.document)
                    ledger = Ledger().extended(hashes[~is_held], hashes[is_held])
                    return ledger, is_held if place == given and is_held.any() else None
    problem = f"{run.path} does not list the documents that it trained on, and {former} has changed"
    if is_needed and (is_same_place or (is_resumed and task.settings.run.do_train)):
        raise ValueError(
            f"{problem} since, so a held-out share could hold some of them. Give that data as it "
            "was, or a folder that has validation.* and test.* beside train.*."
        )
    if is_needed:
        _log.warning("%s or gone. Taking the documents of %s to be new.", problem, given)
    return None, None
