"""Resolves a run's flags, once, into a task with frozen settings and its tokenized examples."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

from bigbird_ckpt.config.flag_table import GIVEN
from bigbird_ckpt.config.settings import Params
from bigbird_ckpt.data.examples import Examples
from bigbird_ckpt.data.holdout import hold_out
from bigbird_ckpt.data.splits import NoSplit, Split, is_one_file
from bigbird_ckpt.pretrained.archive import Archive, newest_archive
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import flag_checks, inheritance
from bigbird_ckpt.training.task import Records, Task

_log = logging.getLogger(__name__)
_SHOWN = (
    *("optimizer", "learning_rate", "lr_schedule", "num_train_steps", "num_warmup_steps"),
    *("weight_decay_rate", "max_grad_norm", "train_batch_size", "num_rand_blocks"),
    *("pooler_act", "scale_new_head"),
)


@dataclasses.dataclass(frozen=True)
class Part:
    """Some of a run's records, and the examples that they became."""

    records: Records
    examples: Examples


@dataclasses.dataclass(frozen=True)
class Job:
    """A run that is ready to start.

    Attributes:
        checkpoint: The newest one in the run's folder, if there is one.
        source: The starting weights, if there is no checkpoint.
        train: What it trains on, with `do_train`.
        validation: What it scores after each epoch, with `num_train_epochs`.
        evaluation: What it scores at the end, with `do_eval`.
        steps_per_epoch: The updates between two validations.
    """

    task: Task
    vocabulary: Vocabulary
    checkpoint: Archive | None
    source: WeightSource | None
    train: Part | None
    validation: Part | None
    evaluation: Part | None
    steps_per_epoch: int


def resolve(kind: type[Task], params: Params, folder: Path) -> Job:
    """Checks the flags, the stored run and every record. Writes nothing into `folder`."""
    checkpoint, source = newest_archive(folder / "checkpoints"), None
    if checkpoint:
        params = inheritance.from_checkpoint(kind.name, params, checkpoint)
    elif params["init_checkpoint"]:
        source = open_source(params["init_checkpoint"])
        params = inheritance.from_source(kind, params, source)
    elif not params["do_train"]:
        raise ValueError(
            f"{folder} holds no checkpoint to evaluate or export; "
            "give --do_train or --init_checkpoint."
        )
    params = inheritance.for_fine_tuning(kind.name, params, source)
    flag_checks.check_training(kind, params)
    train, validation, evaluation = splits = _find_records(kind, params, checkpoint)
    if train:
        others = [records for records in (validation, evaluation) if records]
        params = inheritance.with_derived(params, kind.survey(train, others, params))
    vocabulary = _existing_vocabulary(checkpoint or source, params)
    if vocabulary is None:
        assert train is not None
        _log.info("Training a vocabulary on %s.", train)
        vocabulary = Vocabulary.train(kind.texts(train, params), params["vocab_size"])
    start = checkpoint or source
    params = with_vocabulary(params, vocabulary, start.params.get("vocab_size") if start else None)
    task = kind({**params, "vocab_model_file": str(folder / vocabulary.file_name)})
    if checkpoint and not params["num_train_epochs"]:  # or else the steps are not yet known
        inheritance.check_same_run(checkpoint, kind.name, params)
    parts = {
        records: Part(records, task.tokenize(records, vocabulary))
        for records in dict.fromkeys(splits)
        if records
    }
    steps_per_epoch = 0
    if train:
        task, steps_per_epoch = _with_steps(task, len(parts[train].examples))
    if checkpoint and params["num_train_epochs"]:
        inheritance.check_same_run(checkpoint, kind.name, task.settings.params)
    if train and not start:
        _log.info("There is no --init_checkpoint, so the model starts from random weights.")
    first, second, third = (parts[records] if records else None for records in splits)
    return Job(task, vocabulary, checkpoint, source, first, second, third, steps_per_epoch)


def _find_records(
    kind: type[Task], params: Params, checkpoint: Archive | None
) -> tuple[Records | None, Records | None, Records | None]:
    """Returns the records to train on, to choose the best epoch by, and to evaluate."""
    place, trains = params["data_dir"], params["do_train"]
    if not (trains or params["do_eval"]):
        return None, None, None

    def split(name: str) -> Split:
        reading = kind.plain_text, params["encoding"], kind.counts_characters
        return Split(place, name, kind.columns(params), *reading)

    def divided(records: Records) -> tuple[Records, Records | None]:
        share, seed = params["validation_share"], params["seed"]
        return hold_out(records, lambda record: kind.stratum(record, params), share, seed)

    train: Records | None = split("train") if trains else None
    validation: Records | None = None
    validates = bool(trains and params["num_train_epochs"])
    if is_one_file(place):
        trained_on = checkpoint and checkpoint.params["data_dir"]
        if not trains and Path(trained_on or "").name != Path(place).name:
            return None, None, split("train")
        if validates or params["do_eval"]:
            train, validation = divided(train or split("train"))
        if params["do_eval"] and not validation:
            raise ValueError(
                f"--validation_share holds out none of {place}, so --do_eval has nothing to score; "
                "raise it, or add examples."
            )
        evaluation = validation if params["do_eval"] else None
        return train if trains else None, validation if validates else None, evaluation
    if train and validates:
        try:
            validation = split("validation")
        except NoSplit:
            train, validation = divided(train)
    if not params["do_eval"]:
        return train, validation, None
    is_validated = validation and kind.eval_split == "validation"
    return train, validation, validation if is_validated else split(kind.eval_split)


def with_length(task: Task, steps: int) -> Task:
    """Returns the task for a run of this many steps, with the warm-up that its share comes to."""
    params, warmup = task.settings.params, task.settings.optimizer.num_warmup_steps
    if params["warmup_ratio"] is not None and "num_warmup_steps" not in params[GIVEN]:
        warmup = int(params["warmup_ratio"] * steps)
    return task.updated(num_train_steps=steps, num_warmup_steps=warmup)


def _with_steps(task: Task, examples: int) -> tuple[Task, int]:
    """Turns epochs and shares into steps. Also returns the number of steps in an epoch."""
    own, params = task.settings.optimizer, task.settings.params
    per_step = own.train_batch_size * own.gradient_accumulation_steps * params["replicas"]
    per_epoch, steps = -(-examples // per_step), own.num_train_steps
    if own.num_train_epochs and "num_train_steps" not in params[GIVEN]:
        steps = math.ceil(own.num_train_epochs * per_epoch)
    task = with_length(task, steps)
    if own.num_train_epochs:
        flags = " ".join(f"--{n}={task.settings.params[n]}" for n in _SHOWN if n in params)
        _log.info("Fine-tuning with %s (%d steps in an epoch).", flags, per_epoch)
    flag_checks.warn_of_slow_training(task.settings)
    return task, per_epoch


def _existing_vocabulary(
    source: Archive | WeightSource | None, params: Params
) -> Vocabulary | None:
    """Returns the vocabulary that the flags or the weights dictate, or None to train one."""
    given = Vocabulary.from_file(params["vocab_model_file"]) if params["vocab_model_file"] else None
    if source is None:
        return given
    if source.vocabulary is None:
        if given is None:
            raise ValueError(
                f"{source.path} holds no vocabulary; give the --vocab_model_file that it was "
                "trained with."
            )
        return given
    own = Vocabulary(source.vocabulary)
    if given is not None and not given.has_pieces_of(own):
        raise ValueError(
            f"{source.path} was trained with another vocabulary than {params['vocab_model_file']}; "
            "leave --vocab_model_file out to use the checkpoint's."
        )
    return given or own


def with_vocabulary(params: Params, vocabulary: Vocabulary, rows: int | None) -> dict[str, Any]:
    """Sets the size and the special ids. `rows` is the size of the word table to be loaded."""
    if rows is not None and len(vocabulary) > rows:
        raise ValueError(
            f"The vocabulary has {len(vocabulary)} pieces, but the weights only {rows}; give the "
            "--vocab_model_file that they were trained with."
        )
    found = {"vocab_size": rows or len(vocabulary), "pad_id": vocabulary.special("pad")}
    if "start_id" not in params:
        return {**params, **found}
    found["end_id"] = vocabulary.special("end")
    start = {"start_id": vocabulary.special("start")} if params["start_id"] is None else {}
    return inheritance.with_derived({**params, **found}, start)
