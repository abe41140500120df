"""The progress bar and the TensorBoard log of a training run."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import tensorflow as tf
from tqdm import tqdm

from bigbird_ckpt.recompute.runtime.memory import peak_memory


@contextlib.contextmanager
def progress(
    log_dir: Path | None, first_step: int, last_step: int
) -> Iterator[Callable[[int, float, float, int], None]]:
    """Yields `report(step, loss, learning_rate, tokens)`, to be called after each update.

    The bar shows a moving average of the loss, and TensorBoard each step's own. Off a terminal the
    bar is drawn only every 30 seconds. Without a `log_dir` nothing is logged.
    """
    with _writing(log_dir):
        writer = tf.summary.create_file_writer(str(log_dir)) if log_dir else None
    writer = writer or tf.summary.create_noop_writer()
    interval = 0.2 if sys.stderr.isatty() else 30
    bar = tqdm(
        desc="Training",
        initial=first_step,
        total=last_step,
        unit="step",
        mininterval=interval,
        maxinterval=60,
        bar_format="{desc} {n_fmt}/{total_fmt} |{bar}| {elapsed}<{remaining}{postfix}",
    )
    last_time, average = time.perf_counter(), 0.0

    def report(step: int, loss: float, learning_rate: float, tokens: int) -> None:
        nonlocal last_time, average
        now = time.perf_counter()
        speed, last_time = tokens / (now - last_time), now
        average += (loss - average) / min(step - first_step, 10)
        memory = peak_memory() / 2**20
        with _writing(log_dir), writer.as_default(step):
            tf.summary.scalar("loss", loss)
            tf.summary.scalar("learning_rate", learning_rate)
            tf.summary.scalar("tokens_per_second", speed)
            tf.summary.scalar("peak_memory_mib", memory)
        bar.set_postfix_str(
            f"loss {average:.4f}, {speed:,.0f} tokens/s, peak {memory:,.0f} MiB", refresh=False
        )
        bar.update()

    try:
        with bar:
            yield report
    finally:
        with contextlib.suppress(tf.errors.OpError):  # it would hide the error that ends the run
            writer.close()


@contextlib.contextmanager
def _writing(log_dir: Path | None) -> Iterator[None]:
    """TensorFlow reports a full disk as it does a lack of memory."""
    try:
        yield
    except tf.errors.OpError as error:
        cause = error.message.partition("[Op:")[0].strip().splitlines()[0].rpartition("; ")[2]
        raise OSError(f"Cannot write to {log_dir}: {cause}.") from error
