"""The training loop: steps, progress, checkpoints and stopping."""

import math
from pathlib import Path

import numpy as np

from bigbird_ckpt.data.batches import training_batches
from bigbird_ckpt.data.examples import Examples
from bigbird_ckpt.training import run_folder
from bigbird_ckpt.training.checkpoints import CheckpointWriter, Position, diverged
from bigbird_ckpt.training.progress import progress
from bigbird_ckpt.training.steps import TrainStep


def train(
    train_step: TrainStep,
    examples: Examples,
    position: Position,
    writer: CheckpointWriter,
    log_dir: Path,
) -> Position:
    """Trains from `position` to the last step, or raises `run_folder.Stopped`."""
    params, layout = writer.params, train_step.layout
    size, count = params["train_batch_size"], params["gradient_accumulation_steps"]
    last_step, stride = params["num_train_steps"], size * layout.copies
    start = position.examples_seen + size * layout.own_copies.start
    own_size = size * len(layout.own_copies)
    stream = iter(training_batches(examples, own_size, params["seed"], start, stride))
    with (
        run_folder.deferred_signals() as signals,
        progress(log_dir if layout.is_chief else None, position.step, last_step) as report,
    ):
        for step in range(position.step + 1, last_step + 1):
            batches = [next(stream) for _ in range(count)]
            learning_rate = float(train_step.schedule(step - 1))
            loss = train_step(batches)
            if not math.isfinite(loss):
                raise diverged(f"the loss is {loss}", step)
            position = Position(step, position.examples_seen + stride * count)
            own = sum(int(np.count_nonzero(b[0].numpy() != params["pad_id"])) for b in batches)
            tokens, stops = layout.of_workers(own, max(signals, default=0)).T
            is_due = step % params["save_checkpoints_steps"] == 0 or step == last_step
            try:
                report(step, loss, learning_rate, int(tokens.mean() * stride / own_size))
            finally:  # Ctrl-C also ends a `tee` that the bar writes to
                if is_due or stops.any():
                    writer.save(position)
            if is_due:
                stops = layout.of_workers(max(signals, default=0))
            if stops.any():
                raise run_folder.Stopped(int(stops.max()), step)
    return position
