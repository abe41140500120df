"""What the trainer needs to know about a task."""

import abc
import contextlib
import dataclasses
import importlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config import flag_table
from bigbird_ckpt.config.settings import Params, Settings
from bigbird_ckpt.data.examples import Examples, Ids
from bigbird_ckpt.data.records import Columns, Record
from bigbird_ckpt.files.writing import json_line, write_atomically
from bigbird_ckpt.pretrained.loading import LoadReport, load_source
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary

LINES_VERSION = 1  # of the files in which an evaluation lists its answers

Batch = tuple[tf.Tensor, ...]
Rows = Mapping[str, np.ndarray]
Results = dict[str, Any]  # numbers, and dictionaries of them by label
Records = Iterable[Record]  # can be read many times; as a string, it names its files


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The `Task.score` rows of the first examples of `records`.

    Attributes:
        folder: Where the task may write files of its own, or None if it is not to.
    """

    scores: Rows
    records: Records
    vocabulary: Vocabulary
    folder: Path | None = None

    @contextlib.contextmanager
    def json_lines(self, name: str) -> Iterator[Callable[[Results], object]]:
        """Gives a function that adds a line to a file in `folder`, or that does nothing."""
        if self.folder is None:
            yield lambda _: None
            return
        with write_atomically(self.folder / name) as file:
            yield lambda line: file.write(json_line({**line, "format_version": LINES_VERSION}))


class Task(abc.ABC):
    """A data format, a model and a loss. The first field of a batch holds the encoder's ids.

    The class methods help to resolve the flags. An instance has the settings that came of that.

    Attributes:
        name: The task's key in `config.task_table.TASKS`.
        config_file: The name under which a run saves its flags.
        eval_split: The stem of the files that `do_eval` scores.
        plain_text: Whether `.txt` files hold enough to train on.
        counts_characters: Whether its targets and answers are offsets into the text.
        reads_pooler: Whether its head does. If not, a source need have none.
        serving_inputs: The names of the arguments of `serve`, each int32 `(batch, length)`.
        token_fields: The places of a batch's fields that have an entry for each encoder token.
        word_gradient: What `BigBirdModel.word_gradient` is in this task's training step.
    """

    name: ClassVar[str]
    config_file: ClassVar[str]
    eval_split: ClassVar[str] = "test"
    plain_text: ClassVar[bool] = False
    counts_characters: ClassVar[bool] = False
    reads_pooler: ClassVar[bool] = True
    serving_inputs: tuple[str, ...] = ("input_ids",)
    token_fields: tuple[int, ...] = (0,)
    word_gradient = "rows"

    def __init__(self, params: Params) -> None:
        """Flags that `params` lacks get the task's defaults."""
        self.settings = Settings.from_params(params, self.name)

    def updated(self, **changes: Any) -> Self:
        """Returns the task with other values for some flags."""
        return type(self)({**self.settings.params, **changes})

    @classmethod  # noqa: B027
    def check(cls, params: Params) -> None:
        """Refuses flags that make no sense together. Needs no data."""

    @classmethod
    def adapt(cls, source: WeightSource, params: Params) -> dict[str, Any]:
        """Refuses starting weights that cannot serve, and returns further flags for others."""
        if source.params.get("separate_decoder_positions"):
            raise ValueError(f"{source.path} is an encoder and a decoder; give it to summarize.")
        return {}

    @classmethod
    def has_head(cls, source: WeightSource) -> bool:
        """Tells whether a published model was trained for this task."""
        return False

    @classmethod
    def columns(cls, params: Params) -> Columns:
        """Returns the name in the files of each field that the task reads."""
        return {"text": [params["text_column"] or "text"]}

    @classmethod
    def stratum(cls, record: Record, params: Params) -> Hashable:
        """Returns the kind of a record. Validation gets the same share of each kind."""
        return None

    @classmethod
    def survey(cls, train: Records, others: Sequence[Records], params: Params) -> dict[str, Any]:
        """Returns the flags that the training data decides, and checks the `others` by them."""
        return {}

    @classmethod
    @abc.abstractmethod
    def texts(cls, records: Records, params: Params) -> Iterator[str]:
        """Yields the text from which to learn a vocabulary."""

    def layer_counts(self) -> list[int]:
        """Returns the number of layers in each of the model's stacks."""
        return [self.settings.model.num_hidden_layers]

    @abc.abstractmethod
    def tokenize(self, records: Records, vocabulary: Vocabulary) -> Examples:
        """Checks and encodes every record."""

    @abc.abstractmethod
    def make_model(self) -> keras.layers.Layer:
        """Returns a model whose weights exist and have distinct paths."""

    def build_model(self, seeds: bool = True) -> keras.layers.Layer:
        """Makes the model at the chosen precision. First it `seeds` Python, NumPy and Keras."""
        if seeds:
            keras.utils.set_random_seed(self.settings.run.seed)
        before = keras.config.dtype_policy()
        keras.config.set_dtype_policy(self.settings.memory.precision)
        try:
            return self.make_model()
        finally:
            keras.config.set_dtype_policy(before)

    def unfit(self, source: WeightSource) -> list[str]:
        """Returns the paths of the weights that must start new, though the source has them."""
        return []

    def load(self, model: keras.layers.Layer, source: WeightSource) -> LoadReport:
        """Gives a new model its starting weights."""
        report = load_source(model, source, self.unfit(source), is_new=True)
        return report if self.reads_pooler else report.without_pooler()

    def is_frozen(self, path: str) -> bool:
        """Tells whether the settings leave the weight with this path untrained."""
        count, model = self.settings.optimizer.num_frozen_layers, self.settings.model
        if count is None:
            return False
        parts = ["embeddings", *(f"encoder/layer_{index}" for index in range(count))]
        parts += ["encoder/LayerNorm"] * (model.norm_type == "postnorm")  # the embeddings'
        return path.startswith(tuple(f"{model.scope}/{part}/" for part in parts))

    def trained_weights(self, model: keras.layers.Layer) -> list[keras.Variable]:
        """Returns the weights to update."""
        return [weight for weight in model.trainable_weights if not self.is_frozen(weight.path)]

    @abc.abstractmethod
    def loss(self, model: keras.layers.Layer, batch: Batch, training: bool = True) -> tf.Tensor:
        """Returns a batch's mean loss in float32, or a vector of means to be added up."""

    def counts(self, batch: Batch) -> int | Sequence[int]:
        """Returns how many terms each mean of `loss` has, so that batches can be averaged."""
        return len(batch[0])

    @abc.abstractmethod
    def score(self, model: keras.layers.Layer, batch: Batch) -> dict[str, tf.Tensor]:
        """Returns evaluation results with one row for each example."""

    def results(self, evaluation: Evaluation) -> Results:
        """Returns the figures, by default the rows' means, and writes the task's own files."""
        scores = evaluation.scores
        return {name: float(rows.mean(dtype=np.float64)) for name, rows in scores.items()}

    def quality(self, results: Results) -> list[float]:
        """Returns what ranks the epochs: the greatest wins, and later entries break ties."""
        return [-results["loss"]]

    def review(self, results: Results) -> None:  # noqa: B027
        """Warns if the results at the end of a run show that it has learned nothing."""

    @abc.abstractmethod
    def serve(self, model: keras.layers.Layer, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns what an exported model does, with one row for each example."""


class PredictingTask(Task):
    """A task whose model answers a document, as `bigbird-ckpt predict` needs.

    Attributes:
        usual_columns: Where `predict` looks for a document that no flag names the column of.
    """

    usual_columns: ClassVar[tuple[str, ...]] = ("text", "document")

    def input_columns(self) -> Columns:
        """Returns the name in the files of each field that `encode` reads."""
        own = self.settings.params["text_column"]
        return {"text": [*filter(None, [own]), *self.usual_columns]}

    @abc.abstractmethod
    def encode(self, record: Record, vocabulary: Vocabulary) -> tuple[list[Sequence[Ids]], bool]:
        """Returns the `serving_inputs` of each window of a document, and whether it was cut."""

    @abc.abstractmethod
    def answer(self, record: Record, rows: Sequence[Rows], vocabulary: Vocabulary) -> Results:
        """Turns the rows of `serve` for a document's windows into values for JSON."""

    def rows_by_record(self, evaluation: Evaluation) -> Iterator[tuple[Record, list[Rows]]]:
        """Yields each record of which all windows were scored, with the rows of those."""
        scores = evaluation.scores
        rows = (dict(zip(scores, row, strict=True)) for row in zip(*scores.values(), strict=True))
        for number, record in enumerate(evaluation.records):
            count = len(self.encode(record, evaluation.vocabulary)[0])
            if len(own := list(itertools.islice(rows, count))) < count:
                if not number:
                    raise record.error("--max_eval_steps ends within this document; raise it.")
                return
            yield record, [*own]

    def table_row(self, answer: Results) -> Results:
        """Returns an answer with one plain value for each column of a table."""
        return answer


def task_class(name: str) -> type[Task]:
    """Imports the class of a registered task."""
    flag_table.groups_of(name)  # which refuses an unknown name
    module, _, attribute = flag_table.TASKS[name].location.partition(":")
    return getattr(importlib.import_module(module), attribute)
