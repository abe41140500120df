"""The progress bar and the TensorBoard log of a training run."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import tensorflow as tf
from tqdm import tqdm

from bigbird_ckpt.recompute.memory import peak_memory


@contextlib.contextmanager
def progress(
    log_dir: Path, first_step: int, last_step: int
) -> Iterator[Callable[[int, float, float, int], None]]:
    """Yields `report(step, loss, learning_rate, tokens)`, to be called after each update.

    The bar shows a moving average of the loss, and TensorBoard each step's own. Off a terminal the
    bar is drawn only every 30 seconds.
    """
    writer = tf.summary.create_file_writer(str(log_dir))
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
        with writer.as_default(step):
            tf.summary.scalar("loss", loss)
            tf.summary.scalar("learning_rate", learning_rate)
            tf.summary.scalar("tokens_per_second", speed)
            tf.summary.scalar("peak_memory_mib", memory)
        bar.set_postfix_str(
            f"loss {average:.4f}, {speed:,.0f} tokens/s, peak {memory:,.0f} MiB", refresh=False
        )
        bar.update()

    with bar, contextlib.closing(writer):
        yield report
