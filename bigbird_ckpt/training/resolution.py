"""Resolves a run's flags, once, into a task with frozen settings and its tokenized examples."""

import dataclasses
import logging
import math
from pathlib import Path

from bigbird_ckpt.config import split_records
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.run import DataSettings, OptimizerSettings
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.data.examples import Examples
from bigbird_ckpt.data.holdout import Ledger
from bigbird_ckpt.pretrained.archive import Archive, newest_archive
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import allocator, flag_checks, inheritance, resuming
from bigbird_ckpt.training.partition import partition
from bigbird_ckpt.training.setting_effects import check_effects, refuse_setting
from bigbird_ckpt.training.task import Records, Task

_log = logging.getLogger(__name__)
_SHOWN = (
    *("optimizer", "learning_rate", "lr_schedule", "num_train_steps", "num_warmup_steps"),
    *("weight_decay_rate", "max_grad_norm", "train_batch_size", "num_rand_blocks"),
    *("pooler_act", "scale_new_head", "stratify_batches"),
)


@dataclasses.dataclass(frozen=True)
class TokenizedSplit:
    """Some of a run's records, and the examples that they became.

    Attributes:
        is_trained_on: Whether they are to be scored although all their documents are trained on.
    """

    records: Records
    examples: Examples
    is_trained_on: bool = False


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
        ledger: What its checkpoints record of the documents.
    """

    task: Task
    vocabulary: Vocabulary
    checkpoint: Archive | None
    source: WeightSource | None
    train: TokenizedSplit | None
    validation: TokenizedSplit | None
    evaluation: TokenizedSplit | None
    steps_per_epoch: int
    ledger: Ledger | None


def resolve(
    task_class: type[Task], settings: Settings, folder: Path, is_command: bool = False
) -> Job:
    """Checks the flags, the stored run and every record. Writes nothing into `folder`."""
    checkpoint, source, request = newest_archive(folder / "checkpoints"), None, settings.run
    only_predicts = request.do_eval and not request.do_train and task_class.answers_documents
    if checkpoint:
        resuming.check_same_task(checkpoint, task_class.name)
        settings = inheritance.from_checkpoint(settings, checkpoint)
        if only_predicts:
            length = DataSettings.from_params(checkpoint.params).max_encoder_length
            settings = _for_prediction(settings, length)
    elif request.init_checkpoint:
        source = open_source(request.init_checkpoint)
        if only_predicts:
            settings = _for_prediction(settings, inheritance.trained_length(source))
        settings = inheritance.from_source(task_class, settings, source)
    elif not request.do_train:
        raise ValueError(
            f"{folder} holds no checkpoint to evaluate or export; "
            "give --do_train or --init_checkpoint."
        )
    elif (positions := settings.model.max_position_embeddings) < settings.data.max_encoder_length:
        settings = settings.with_defaults(max_encoder_length=positions)
    if not checkpoint:  # or else the run's own values stay
        settings = inheritance.for_fine_tuning(settings, source)
    task = task_class(settings)
    flag_checks.check_training(task)
    check_effects(task.name, task.settings.params, settings.chosen, is_shared=not is_command)
    data = partition(task, checkpoint or source)
    asks_for_share = "validation_share" in settings.chosen and settings.data.validation_share
    if asks_for_share and data.train and not (checkpoint or data.needs_share):
        cause = "the data has a validation split of its own, or the run scores no held-out share"
        refuse_setting("validation_share", cause, is_shared=not is_command)
    train, validation, evaluation = splits = data.train, data.validation, data.evaluation
    settings = settings.replace(splits=split_records.as_json(data.splits))
    if request.do_train and not checkpoint:
        with allocator.unpooled():
            fingerprint = source.fingerprint if source else "random"
        settings = settings.replace(start_fingerprint=fingerprint)
    if train:
        others = [records for records in (validation, evaluation) if records]
        # A stored run's classes are as settled as those that the user names.
        settled = [*settings.given, *(inheritance.head_settings(task.name) if checkpoint else ())]
        decided = task.with_settings(settings.with_given(settled)).settings_from_data(train, others)
        settings = settings.with_derived(**decided)
    vocabulary = _existing_vocabulary(checkpoint or source, task.settings.data.vocab_model_file)
    if vocabulary is None:
        assert train is not None
        _log.info("Training a vocabulary on %s.", train)
        vocabulary = Vocabulary.train(task.texts(train), task.settings.data.vocab_size)
    start = checkpoint or source
    rows = start.params.get("vocab_size") if start else None
    settings = with_vocabulary(settings, vocabulary, rows)
    task = task_class(settings.replace(vocab_model_file=str(folder / vocabulary.file_name)))
    epochs = task.settings.optimizer.num_train_epochs
    if checkpoint and not epochs:  # or else the steps are not yet known
        resuming.check_same_run(checkpoint, task.settings)
    tokenized = {
        records: TokenizedSplit(
            records, task.tokenize(records, vocabulary), records in data.trained_on
        )
        for records in dict.fromkeys(splits)
        if records
    }
    steps_per_epoch = 0
    if train:
        task = for_examples(task, tokenized[train].examples)
        if epochs and not checkpoint and "num_train_steps" not in task.settings.given:
            task = for_epochs(task, tokenized[train].examples, epochs)
        task, steps_per_epoch = _with_steps(task, len(tokenized[train].examples), checkpoint)
    if checkpoint and epochs:
        resuming.check_same_run(checkpoint, task.settings)
    if train and not start:
        _log.info("There is no --init_checkpoint, so the model starts from random weights.")
    first, second, third = (tokenized[records] if records else None for records in splits)
    return Job(
        task, vocabulary, checkpoint, source, first, second, third, steps_per_epoch, data.ledger
    )


def _for_prediction(settings: Settings, trained_length: int | None) -> Settings:
    wanted, is_given = settings.data.max_encoder_length, "max_encoder_length" in settings.given
    length = inheritance.no_longer_than(trained_length, wanted, is_given)
    return settings.replace(max_encoder_length=length)


def for_examples(task: Task, examples: Examples) -> Task:
    """Returns the task for training on these examples, of which some may have several windows."""
    if task.settings.data.has_long_documents == bool(examples.windowed_fields):
        return task
    return task.updated(has_long_documents=bool(examples.windowed_fields))


def for_epochs(task: Task, examples: Examples, epochs: float) -> Task:
    """Fits the default batch to a new run of this length. A batch size that was given stays."""
    if "train_batch_size" not in task.settings.derived:
        return task
    chosen = task.settings_for_epochs(examples, epochs)
    return task.with_settings(task.settings.with_defaults(**chosen))


def with_length(task: Task, steps: int, stored: OptimizerSettings | None = None) -> Task:
    """Returns the task for a run of this many steps, with the warm-up that its share comes to.

    `stored` has the settings of the run that is resumed, if one is.
    """
    ratio, warmup = task.settings.optimizer.warmup_ratio, task.settings.optimizer.num_warmup_steps
    if ratio is not None and "num_warmup_steps" not in task.settings.given:
        warmup = int(ratio * steps)
    return _with_fitting_rate(task.updated(num_train_steps=steps, num_warmup_steps=warmup), stored)


def _with_fitting_rate(task: Task, stored: OptimizerSettings | None) -> Task:
    """Keeps the peak of a rate that the user did not choose, under a schedule that they did.

    `rsqrt` divides the rate by hundreds, so a rate for it would ruin a run under another schedule.
    """
    settings, updates, chosen = task.settings, task.settings.optimizer, task.settings.chosen
    meant_for = Settings.from_params({}, task.name).optimizer.lr_schedule
    if stored and stored.learning_rate == updates.learning_rate:
        meant_for = stored.lr_schedule
    elif "learning_rate" in settings.derived:
        meant_for = "linear"
    power = (updates.lr_schedule == "rsqrt") - (meant_for == "rsqrt")
    if not power or "learning_rate" in chosen or "lr_schedule" not in chosen:
        return task
    divisor = math.sqrt(settings.model.hidden_size * max(updates.num_warmup_steps, 1))
    rate = float(f"{updates.learning_rate * divisor**power:.2g}")
    return task.with_settings(settings.with_derived(learning_rate=rate))


def _with_steps(task: Task, examples: int, checkpoint: Archive | None) -> tuple[Task, int]:
    """Turns epochs and shares into steps. Also returns the number of steps in an epoch."""
    updates, is_tuned = task.settings.optimizer, "learning_rate" in task.settings.derived
    per_step = updates.train_batch_size * updates.gradient_accumulation_steps * updates.replicas
    per_epoch, steps = -(-examples // per_step), updates.num_train_steps
    if updates.num_train_epochs and "num_train_steps" not in task.settings.given:
        steps = math.ceil(updates.num_train_epochs * per_epoch)
    stored = Settings.from_params(checkpoint.params, task.name).optimizer if checkpoint else None
    task = with_length(task, steps, stored)
    if updates.num_train_epochs or is_tuned:
        params = task.settings.params
        flags = " ".join(f"--{name}={params[name]}" for name in _SHOWN if name in params)
        _log.info("Fine-tuning with %s (%d steps in an epoch).", flags, per_epoch)
    flag_checks.warn_of_slow_training(task.settings)
    return task, per_epoch


def _existing_vocabulary(
    source: Archive | WeightSource | None, file: str | None
) -> Vocabulary | None:
    """Returns the vocabulary that the flags or the weights dictate, or None to train one."""
    given = Vocabulary.from_file(file) if file else None
    if source is None:
        return given
    if source.vocabulary is None:
        if given is None:
            raise ValueError(
                f"{source.path} holds no vocabulary; give the --vocab_model_file that it was "
                "trained with."
            )
        return given
    stored = Vocabulary(source.vocabulary)
    if given is not None and not given.has_pieces_of(stored):
        raise ValueError(
            f"{source.path} was trained with another vocabulary than {file}; "
            "leave --vocab_model_file out to use the checkpoint's."
        )
    return given or stored


def with_vocabulary(settings: Settings, vocabulary: Vocabulary, rows: int | None) -> Settings:
    """Sets the size and the special ids. `rows` is the size of the word table to be loaded."""
    if rows is not None and len(vocabulary) > rows:
        raise ValueError(
            f"The vocabulary has {len(vocabulary)} pieces, but the weights only {rows}; give the "
            "--vocab_model_file that they were trained with."
        )
    settings = settings.replace(
        vocab_size=rows or len(vocabulary), pad_id=vocabulary.special("pad")
    )
    if not (decoder := settings.decoder):
        return settings
    start: Params = {"start_id": vocabulary.special("start")} if decoder.start_id is None else {}
    return settings.replace(end_id=vocabulary.special("end")).with_derived(**start)
