"""The training loop: steps, progress, validation, checkpoints and stopping."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bigbird_ckpt.config.run import OptimizerSettings
from bigbird_ckpt.data.batches import training_batches
from bigbird_ckpt.data.examples import Examples
from bigbird_ckpt.recompute.runtime import heap
from bigbird_ckpt.training.progress import progress
from bigbird_ckpt.training.stepping.steps import TrainStep
from bigbird_ckpt.training.storage import run_folder
from bigbird_ckpt.training.storage.checkpoints import Best, CheckpointWriter, Position, diverged
from bigbird_ckpt.training.task import Results, Task

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Validation:
    """Scores the model after every so many steps, and after the last."""

    every: int
    evaluate: Callable[[], Results]


def why_complete(position: Position, settings: OptimizerSettings) -> str | None:
    """Says why there is no further step to take, or returns None if there is one."""
    patience = settings.early_stopping_patience
    if patience and position.epochs_since_best >= patience:
        return f"Training stopped early at step {position.step}: {patience} epoch(s) with no gain."
    if position.step >= settings.num_train_steps:
        flag = "num_train_epochs" if settings.num_train_epochs else "num_train_steps"
        return f"Training is complete; raise --{flag} to go on."
    return None


def train(
    train_step: TrainStep,
    examples: Examples,
    position: Position,
    writer: CheckpointWriter,
    log_dir: Path,
    validation: Validation | None = None,
) -> Position:
    """Trains from `position` until it is complete, or raises `run_folder.Stopped`."""
    settings, layout = train_step.task.settings, train_step.layout
    size, count = (
        settings.optimizer.train_batch_size,
        settings.optimizer.gradient_accumulation_steps,
    )
    last_step, stride = settings.optimizer.num_train_steps, size * layout.copies
    start = position.examples_seen + size * layout.own_copies.start
    worker_size, pad_id = size * len(layout.own_copies), settings.model.pad_id
    seed, classes = settings.run.seed, train_step.task.stratified_classes(examples)
    stream = iter(training_batches(examples, worker_size, seed, start, stride, classes))
    most_unsaved, saved_at = settings.run.save_checkpoints_secs or math.inf, time.monotonic()
    with (
        run_folder.deferred_signals() as signals,
        progress(log_dir if layout.is_chief else None, position.step, last_step) as reports,
    ):
        report, train_step.announce = reports
        for step in range(position.step + 1, last_step + 1):
            batches = [next(stream) for _ in range(count)]
            learning_rate = float(train_step.schedule(step - 1))
            loss = train_step(batches)
            if not math.isfinite(loss):
                raise diverged(f"the loss is {loss}", step)
            seen = position.examples_seen + stride * count
            position = dataclasses.replace(position, step=step, examples_seen=seen)
            real_tokens = sum(
                int(np.count_nonzero(batch[0].numpy() != pad_id)) for batch in batches
            )
            own = real_tokens, max(signals, default=0), time.monotonic() - saved_at
            tokens, stops, unsaved = layout.of_workers(*own).T  # so that all save at the same step
            is_due = step % settings.run.save_checkpoints_steps == 0 or step == last_step
            is_due = is_due or unsaved.max() >= most_unsaved
            try:
                report(step, loss, learning_rate, int(tokens.mean() * stride / worker_size))
            finally:  # Ctrl-C also ends a `tee` that the bar writes to
                if validation and (step % validation.every == 0 or step == last_step):
                    position, is_due = _validated(train_step.task, validation, position), True
                if is_due or stops.any():
                    heap.trim()
                    writer.save(position)
                    saved_at = time.monotonic()
            if is_due:
                stops = layout.of_workers(max(signals, default=0))
            if stops.any():
                raise run_folder.Stopped(int(stops.max()), step)
            if step < last_step and (cause := why_complete(position, settings.optimizer)):
                _log.info("%s", cause)
                break
    return position


def _validated(task: Task, validation: Validation, position: Position) -> Position:
    heap.trim()
    results, best = validation.evaluate(), position.best
    is_best = best is None or task.quality(results) > task.quality(best.results)
    figures = ", ".join(f"{n} {x:.4f}" for n, x in results.items() if isinstance(x, float))
    epoch = round(position.step / validation.every, 2)
    _log.info("Epoch %g, validation: %s%s.", epoch, figures, " (the best so far)" * is_best)
    if is_best:
        return dataclasses.replace(position, best=Best(position.step, results), epochs_since_best=0)
    return dataclasses.replace(position, epochs_since_best=position.epochs_since_best + 1)
