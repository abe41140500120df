"""Answers documents with a trained model."""

import array
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Protocol

import keras
import tensorflow as tf

from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.data.examples import Ids
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import inference
from bigbird_ckpt.training.stepping.layout import Layout
from bigbird_ckpt.training.task import Records, Results, Rows

_log = logging.getLogger(__name__)


class Inference(Protocol):
    """The part of a `PredictingTask` that answers documents. That class has the documentation."""

    settings: Settings
    serving_inputs: tuple[str, ...]

    def encode(
        self, record: Record, vocabulary: Vocabulary
    ) -> tuple[list[Sequence[Ids]], bool]: ...

    def serve(self, model: keras.layers.Layer, *inputs: tf.Tensor) -> dict[str, tf.Tensor]: ...

    def answer(self, record: Record, rows: Sequence[Rows], vocabulary: Vocabulary) -> Results: ...


class Predictor:
    """A task's model with its vocabulary. Its compilations serve any number of calls."""

    def __init__(self, task: Inference, model: keras.layers.Layer, vocabulary: Vocabulary) -> None:
        self._task, self._vocabulary = task, vocabulary
        fields = range(len(task.serving_inputs))
        self._runner = inference.Runner(
            task.settings, lambda x: task.serve(model, *x), Layout(), fields
        )

    def answers(self, records: Records) -> Iterator[tuple[Record, Results]]:
        """Checks every record at once, and returns an iterator over each with its answer."""
        task, vocabulary = self._task, self._vocabulary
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
            level = logging.WARNING if truncated else logging.INFO
            message = "%s: %d documents, %d cut to %d tokens."
            _log.log(level, message, records, len(counts), truncated, length)

        def answered() -> Iterator[tuple[Record, Results]]:
            rows = self._runner.rows(store, "Predicting")
            for record, count in zip(records, counts, strict=True):
                own = list(itertools.islice(rows, count))
                for row in own:
                    inference.check_finite(row, record.place)
                yield record, task.answer(record, own, vocabulary)
            next(rows, None)  # which ends the progress bar

        return answered()
