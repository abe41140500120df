"""Answers documents with a trained model."""

import array
import itertools
import logging
from collections.abc import Iterator, Sequence

import keras

from bigbird_ckpt.data.examples import Ids
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import inference
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.task import Records, Results, Task

_log = logging.getLogger(__name__)


class Predictor:
    """A task's model with its vocabulary. Its compilations serve any number of calls."""

    def __init__(self, task: Task, model: keras.layers.Layer, vocabulary: Vocabulary) -> None:
        self.model, self._task, self._vocabulary = model, task, vocabulary
        fields = range(len(task.serving_inputs))
        self._runner = inference.Runner(
            task.settings, lambda x: task.serve(model, *x), Layout(), fields
        )

    def answers(
        self, records: Records, task: Task | None = None
    ) -> Iterator[tuple[Record, Results]]:
        """Checks every record at once, and returns an iterator over each with its answer.

        A `task` that is given reads the records and words the answers. It must `serve` alike.
        """
        task, vocabulary = task or self._task, self._vocabulary
        length, counts, truncated = task.settings.data.max_encoder_length, array.array("i"), 0

        def examples() -> Iterator[Sequence[Ids]]:
            nonlocal truncated
            for record in records:
                windows, cut = task.encode(record, vocabulary)
                counts.append(len(windows))
                truncated += cut
                yield from windows

        shapes = [(length,)] * len(task.serving_inputs)
        store = TokenStore(examples(), shapes, pads=[task.settings.model.pad_id])
        if not counts:
            raise ValueError(f"There are no documents in {records}; add some.")
        if len(store) > len(counts):
            _log.info("%s: %d documents, in %d windows.", records, len(counts), len(store))
        else:
            report_cuts(records, len(counts), truncated, length)

        def answered() -> Iterator[tuple[Record, Results]]:
            unit = "windows" if len(store) > len(counts) else "documents"
            rows = self._runner.rows(store, "Predicting", unit=unit)
            for record, count in zip(records, counts, strict=True):
                window_rows = list(itertools.islice(rows, count))
                for row in window_rows:
                    inference.check_finite(row, record.place)
                yield record, task.answer(record, window_rows, vocabulary)
            next(rows, None)  # which ends the progress bar

        return answered()


def report_cuts(records: Records, count: int, cut_count: int, length: int) -> None:
    """Logs the number of documents, as a warning if the model does not read all of each."""
    message = "%s: %d documents, %d cut to %d tokens."
    if cut_count:
        _log.warning(
            f"{message} The model does not read the rest.", records, count, cut_count, length
        )
    else:
        _log.info(message, records, count, cut_count, length)
