"""Runs a model over examples, without training it and with little padding."""

import collections
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.data.examples import Examples
from bigbird_ckpt.data.windows import EachWindow
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator
from bigbird_ckpt.training.batch_lengths import BatchLengths
from bigbird_ckpt.training.progress import progress_bar
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.task import Batch, Rows, Task

_log = logging.getLogger(__name__)
_SORTED_TOGETHER, _MOST_TOKENS = 1024, 2**21  # examples, whose results wait for their turn


class Runner:
    """Applies a function of a batch to examples. Batches of like length share a compilation."""

    def __init__(
        self,
        settings: Settings,
        function: Callable[[Batch], dict[str, tf.Tensor]],
        layout: Layout,
        token_fields: Sequence[int],
    ) -> None:
        """`token_fields` are the places of the fields whose padding may be cut."""
        self._settings, self._layout, self._token_fields = settings, layout, token_fields
        self._lengths = BatchLengths(settings)
        self._shapes: set[tuple[int, int]] = set()  # of the batches so far
        self._run = layout.on_devices(function, settings.compiles_whole_step)

    def rows(
        self, examples: Examples, title: str, limit: int | None = None, unit: str = "examples"
    ) -> Iterator[Rows]:
        """Yields a row of the function's results for each example in order, up to `limit`.

        The progress bar has the `title`, and calls the examples `unit`.
        """
        total = min(len(examples), limit or len(examples))
        longest = math.prod(examples.shapes[0])
        together = min(_SORTED_TOGETHER, -(-_MOST_TOKENS // longest))
        with progress_bar(title, total, unit) as bar:
            for first in range(0, total, together):
                indices, done = range(first, min(first + together, total)), {}
                tokens = {index: len(examples.example(index)[0]) for index in indices}
                self._lengths.extend(list(tokens.values()), longest, total - first)
                waiting = sorted(indices, key=tokens.__getitem__, reverse=True)
                while waiting:
                    length = self._lengths.holding(tokens[waiting[0]])
                    size = self._batch_size(length, total)
                    count = size * self._layout.copies
                    chosen, waiting = waiting[:count], waiting[count:]
                    if (size, length) not in self._shapes:
                        self._shapes.add((size, length))
                        bar.set_postfix_str(f"compiling for {length} tokens")
                    results = self._batch(examples, chosen, size, length)
                    bar.set_postfix_str("", refresh=False)
                    for row, index in enumerate(chosen):
                        done[index] = {name: values[row] for name, values in results.items()}
                    bar.update(len(chosen))
                yield from map(done.pop, indices)

    def _batch_size(self, length: int, total: int) -> int:
        """Tiles are computed one by one, so a batch larger than training's would gain nothing."""
        settings = self._settings
        size = min(settings.run.eval_batch_size, -(-total // self._layout.copies))
        if settings.memory.memory_limit or (settings.policy.is_tiled and not has_accelerator()):
            tokens = settings.micro_batch_size * settings.data.max_encoder_length
            size = min(size, max(tokens // length, 1))
        return size

    def _batch(self, examples: Examples, chosen: Sequence[int], size: int, length: int) -> Rows:
        # Filling the last batch with repeats saves a compilation, and gives every device some rows.
        layout, cut = self._layout, self._token_fields
        rows = range(layout.own_copies.start * size, layout.own_copies.stop * size)
        fields = examples.rows([(chosen[row % len(chosen)], ()) for row in rows])
        batch = tuple(tf.constant(x[:, :length] if i in cut else x) for i, x in enumerate(fields))
        parts = self._run(layout.split(batch))
        every = layout.ranks.size  # the ranks of a copy all give the same
        results = {name: layout.gathered([part[name] for part in parts]) for name in parts[0]}
        return {
            name: x.reshape(-1, size, *x.shape[1:])[::every].reshape(-1, *x.shape[1:])
            for name, x in results.items()
        }


class Scorer:
    """Gives a task's scores for the examples in the first `max_eval_steps` batches."""

    def __init__(self, task: Task, model: keras.layers.Layer, layout: Layout) -> None:
        run = task.settings.run
        self._task, self._limit = task, (run.max_eval_steps or 0) * run.eval_batch_size
        self._runner = Runner(
            task.settings, functools.partial(task.score, model), layout, task.token_fields
        )

    def __call__(self, examples: Examples) -> Rows:
        """Raises `ValueError` if a score is not finite."""
        if 0 < self._limit < len(examples):
            _log.warning(
                "Scoring the first %d of %d %s; give --max_eval_steps=0 for all.",
                *(self._limit, len(examples), self._task.example_unit),
            )
        columns = collections.defaultdict(list)
        for number, row in enumerate(self._rows(examples), 1):
            check_finite(row, f"example {number}")
            for name, value in row.items():
                columns[name].append(value)
        return {name: np.stack(values) for name, values in columns.items()}

    def _rows(self, examples: Examples) -> Iterator[Rows]:
        """An example of several windows gets one row too."""
        if not examples.windowed_fields:
            yield from self._runner.rows(
                examples, "Evaluating", self._limit, self._task.example_unit
            )
            return
        windows = EachWindow(examples, min(len(examples), self._limit or len(examples)))
        rows = self._runner.rows(windows, "Evaluating", unit="windows")
        for count in windows.counts:
            of_document = list(itertools.islice(rows, count))
            yield self._task.document_score(of_document) if count > 1 else of_document[0]
        next(rows, None)  # which ends the progress bar


def check_finite(row: Rows, place: str) -> None:
    """Refuses a result that is NaN or infinite, which no figure or file should hide."""
    for name, values in row.items():
        if not np.isfinite(values).all():
            raise ValueError(
                f"The model's {name} for {place} is not finite; use --precision=float32, or an "
                "earlier checkpoint."
            )
