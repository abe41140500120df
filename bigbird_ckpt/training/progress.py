"""The progress bar and the TensorBoard log of a training run."""

import contextlib
import io
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import tensorflow as tf
from tqdm import tqdm

from bigbird_ckpt.recompute.runtime.memory import peak_memory


class _Lines(io.TextIOBase):
    """Gives each drawing of a bar a line of its own on standard error, as a log file needs."""

    _last = ""

    def write(self, text: str) -> int:
        if (line := text.strip()) and line != self._last:
            print(line, file=sys.stderr, flush=True)
            self._last = line
        return len(text)


def progress_bar(title: str, total: int, unit: str, initial: int = 0) -> tqdm:
    """Returns a bar. Off a terminal it is a plain line at the start, the end and every 30 s.

    `unit` is what it counts.
    """
    is_terminal = sys.stderr.isatty()
    drawing = "|{bar}| " * is_terminal
    return tqdm(
        desc=title,
        initial=initial,
        total=total,
        unit=unit,
        file=sys.stderr if is_terminal else _Lines(),
        mininterval=0.2 if is_terminal else 30,
        maxinterval=60,
        miniters=1,
        position=None if is_terminal else 0,
        bar_format="{desc} {n_fmt}/{total_fmt} {unit} "
        + drawing
        + "{elapsed}<{remaining}{postfix}",
    )


@contextlib.contextmanager
def progress(
    log_dir: Path | None, first_step: int, last_step: int
) -> Iterator[tuple[Callable[[int, float, float, int], None], Callable[[str], None]]]:
    """Yields `report(step, loss, learning_rate, tokens)`, and `announce(text)`.

    Call the first after each update, and the second to say what an update is waiting for.

    The bar shows a moving average of the loss, and TensorBoard each step's own. Without a `log_dir`
    nothing is logged.
    """
    with _writing(log_dir):
        writer = tf.summary.create_file_writer(str(log_dir)) if log_dir else None
    writer = writer or tf.summary.create_noop_writer()
    bar = progress_bar("Training", last_step, "steps", first_step)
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
            yield report, bar.set_postfix_str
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


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Returns a table as text, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
