"""What the trainer needs to know about a task."""

import abc
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.architecture_table import model_config
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.config.task_table import task_entry
from bigbird_ckpt.config.tasks import WindowSettings
from bigbird_ckpt.data.examples import Examples, Ids, Shape
from bigbird_ckpt.data.records import Columns, Record
from bigbird_ckpt.files.writing import json_line, write_atomically
from bigbird_ckpt.models.backbone import Backbone, backbone_of
from bigbird_ckpt.pretrained.loading import LoadReport, load_source
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.recompute.runtime.internals import sublayers
from bigbird_ckpt.recompute.runtime.shards import assign_whole, read_whole
from bigbird_ckpt.text.vocabulary import Vocabulary

LINES_VERSION = 1  # of the files in which an evaluation lists its answers

Batch = tuple[tf.Tensor, ...]
Rows = Mapping[str, np.ndarray]
Results = dict[str, Any]  # numbers, and dictionaries of them by label
Records = Iterable[Record]  # can be read many times; as a string, it names its files


class Pooled(NamedTuple):
    """Stands in a batch for all its token fields, once the documents' windows have been read."""

    outputs: tf.Tensor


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


@dataclasses.dataclass(frozen=True)
class DocumentReader:
    """How an export answers whole documents inside its graph.

    Attributes:
        task: The task whose `serve` answers a window.
        texts: The number of texts in a document: 1, or 2 for a pair.
        prepare: Turns a vector of strings into what the vocabulary is to encode.
        divide: Takes each text's ids, with a ragged row for each document. It returns the
            `serving_inputs` with a ragged row for each window, and each window's document.
        join: Takes the results of `serve`, each window's document and the number of documents.
            It returns the outputs.
    """

    task: "Task"
    texts: int
    prepare: Callable[[tf.Tensor], tf.Tensor]
    divide: Callable[..., tuple[list[tf.RaggedTensor], tf.Tensor]]
    join: Callable[[dict[str, tf.Tensor], tf.Tensor, tf.Tensor], dict[str, tf.Tensor]]


class Task(abc.ABC):
    """A data format, a model, and what it learns and answers.

    The first field of a batch holds the encoder's ids. A task that is trained has `texts`,
    `tokenize`, `loss` and `score`. One that `answers_documents` has `encode` and `answer`.

    One that `pools_windows` has `window_outputs`, `pooled` and `document_score`. Its `loss` also
    takes a batch whose first field is `Pooled`.

    Args:
        settings: The settings, or `params` over the task's defaults.

    Attributes:
        settings: The settings that all tasks have.
        options: Those that only this task has.
        name: The task's key in `config.task_table.TASKS`.
        config_file: The name under which a run saves its flags.
        answers_file: The name of the file in which an evaluation lists its answers, if any.
        answers_documents: Whether its model gives an answer for a document with no target.
        usual_columns: Where `predict` looks for a document that no flag names the column of.
        example_unit: What its examples are, for messages.
        eval_split: The stem of the files that `do_eval` scores.
        plain_text: Whether `.txt` files hold enough to train on.
        counts_characters: Whether its targets and answers are offsets into the text.
        reads_pooler: Whether its head does. If not, a source need have none.
        table_columns: The columns of `table_rows`, if an answer may have no row at all.
        table_version: The `format_version` of those rows.
        pools_windows: Whether all the windows of a long document are one example, with one loss.
        serving_inputs: The names of the arguments of `serve`, each int32 `(batch, length)`.
        token_fields: The places of a batch's fields that have an entry for each encoder token.
    """

    name: ClassVar[str]
    config_file: ClassVar[str]
    answers_file: ClassVar[str] = ""
    answers_documents: ClassVar[bool] = True
    usual_columns: ClassVar[tuple[str, ...]] = ("text", "document")
    example_unit: ClassVar[str] = "examples"
    eval_split: ClassVar[str] = "test"
    plain_text: ClassVar[bool] = False
    counts_characters: ClassVar[bool] = False
    reads_pooler: bool = True
    table_columns: ClassVar[tuple[str, ...]] = ()
    table_version: ClassVar[int] = 1
    pools_windows: bool = False
    serving_inputs: tuple[str, ...] = ("input_ids",)
    token_fields: tuple[int, ...] = (0,)

    def __init__(self, settings: Settings | Params) -> None:
        if not isinstance(settings, Settings):
            settings = Settings.from_params(settings, self.name)
        _ = settings.model, settings.policy  # which refuse what cannot be built
        self.settings = settings
        self.options: Any = task_entry(self.name).settings.from_params(settings.params)

    def with_settings(self, settings: Settings) -> Self:
        """Returns the same task with other settings."""
        return type(self)(settings)

    def updated(self, **changes: Any) -> Self:
        """Returns the task with other values for some settings."""
        return self.with_settings(self.settings.replace(**changes))

    # Settings

    @classmethod
    def adapt(cls, source: WeightSource, settings: Settings) -> dict[str, Any]:
        """Refuses starting weights that cannot serve, and returns further settings for others."""
        if source.has_decoder and model_config(source.params).family:
            raise ValueError(f"{source.path} is an encoder and a decoder; give it to summarize.")
        return {}

    @classmethod
    def has_head(cls, source: WeightSource) -> bool:
        """Tells whether a published model was trained for this task."""
        return False

    def check(self) -> None:  # noqa: B027
        """Refuses settings that make no sense together. Needs no data."""

    def settings_from_data(self, train: Records, others: Sequence[Records]) -> dict[str, Any]:
        """Returns the settings that the training data decides, and checks the `others` by them."""
        return {}

    # Records

    def columns(self) -> Columns:
        """Returns the name in the files of each field that training reads."""
        return {"text": [self.settings.data.text_column or "text"]}

    def input_columns(self) -> Columns:
        """Returns the name in the files of each field that `encode` reads."""
        return {"text": [*filter(None, [self.settings.data.text_column]), *self.usual_columns]}

    def document(self, record: Record) -> str:
        """Returns the text that identifies a record. Those that share it are held out together."""
        return record.text("text")

    def stratum(self, record: Record) -> Hashable:
        """Returns the group of a record. Validation gets the same share of each group."""
        return None

    def stratified_classes(self, examples: Examples) -> np.ndarray | None:
        """Returns each example's class, if every batch is to have its share of each class."""
        return None

    def settings_for_epochs(self, examples: Examples, epochs: float) -> dict[str, Any]:
        """Returns the defaults for fine-tuning that depend on how long the run is."""
        return {}

    def texts(self, records: Records) -> Iterator[str]:
        """Yields the text from which to learn a vocabulary."""
        raise NotImplementedError

    def field_shapes(self) -> Sequence[Shape]:
        """Returns the shape of each field in a row of a batch, for planning without any data."""
        return [(self.settings.data.max_encoder_length,), ()]

    def tokenize(self, records: Records, vocabulary: Vocabulary) -> Examples:
        """Checks and encodes every record."""
        raise NotImplementedError

    # The model

    def layer_counts(self) -> list[int]:
        """Returns the number of blocks in each of the model's stacks."""
        return self.settings.model.layer_counts

    @abc.abstractmethod
    def make_model(self) -> keras.layers.Layer:
        """Returns a model whose weights exist and have distinct paths."""

    def build_model(self, seeds: bool = True) -> keras.layers.Layer:
        """Makes the model at the chosen precision. First it `seeds` Python, NumPy and Keras."""
        if seeds:
            keras.utils.set_random_seed(self.settings.run.seed)
        with global_precision(self.settings.memory.precision):
            return self.make_model()

    def weights_to_renew(
        self, model: keras.layers.Layer, source: WeightSource
    ) -> list[keras.Variable]:
        """Returns the weights that must start new, although the source has them."""
        return []

    def load(self, model: keras.layers.Layer, source: WeightSource) -> LoadReport:
        """Gives a new model its starting weights."""
        skipped = [weight.path for weight in self.weights_to_renew(model, source)]
        report = load_source(model, source, skipped, is_new=True)
        return report if self.reads_pooler else report.without(backbone_of(model).pooler_weights())

    def trained_weights(self, model: keras.layers.Layer) -> list[keras.Variable]:
        """Returns the weights to update."""
        count = self.settings.optimizer.num_frozen_layers
        backbones = (x for x in (model, *sublayers(model)) if isinstance(x, Backbone))
        frozen = {id(weight) for x in backbones for weight in x.frozen_weights(count)}
        return [weight for weight in model.trainable_weights if id(weight) not in frozen]

    # Training and evaluation

    def loss(self, model: keras.layers.Layer, batch: Batch, training: bool = True) -> tf.Tensor:
        """Returns a batch's mean loss in float32, or a vector of means to be added up."""
        raise NotImplementedError

    def counts(self, batch: Batch) -> int | Sequence[int]:
        """Returns how many terms each mean of `loss` has, so that batches can be averaged."""
        return len(batch[0])

    def score(self, model: keras.layers.Layer, batch: Batch) -> dict[str, tf.Tensor]:
        """Returns evaluation results with one row for each example."""
        raise NotImplementedError

    def window_outputs(
        self, model: keras.layers.Layer, windows: Sequence[tf.Tensor], training: bool
    ) -> tf.Tensor:
        """Returns a float32 row for each window, given the token fields as (windows, length)."""
        raise NotImplementedError

    def pooled(self, outputs: tf.Tensor, owners: tf.Tensor, count: int | tf.Tensor) -> tf.Tensor:
        """Joins those rows for each of `count` documents. `owners` has each window's document."""
        raise NotImplementedError

    def document_score(self, rows: Sequence[Rows]) -> Rows:
        """Turns the rows of `score` for a document's windows into the document's row."""
        raise NotImplementedError

    def results(self, evaluation: Evaluation) -> Results:
        """Returns the figures, by default the rows' means, and writes the task's own files."""
        scores = evaluation.scores
        return {name: float(rows.mean(dtype=np.float64)) for name, rows in scores.items()}

    def rows_by_record(self, evaluation: Evaluation) -> Iterator[tuple[Record, list[Rows]]]:
        """Yields each record of which all windows were scored, with the rows of those."""
        scores = evaluation.scores
        rows = (dict(zip(scores, row, strict=True)) for row in zip(*scores.values(), strict=True))
        for number, record in enumerate(evaluation.records):
            count = len(self.encode(record, evaluation.vocabulary)[0])
            if len(windows := list(itertools.islice(rows, count))) < count:
                if not number:
                    raise record.error("--max_eval_steps ends within this document; raise it.")
                return
            yield record, [*windows]

    def quality(self, results: Results) -> list[float]:
        """Returns what ranks the epochs: the greatest wins, and later entries break ties."""
        return [-results["loss"]]

    def review(self, results: Results) -> None:  # noqa: B027
        """Warns if the results at the end of a run show that it has learned nothing."""

    # Answers

    @abc.abstractmethod
    def serve(self, model: keras.layers.Layer, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns what an exported model does, with one row for each example."""

    def export_notes(self) -> dict[str, Any]:
        """Returns what those who serve an export must know, for its manifest."""
        if not isinstance(self.options, WindowSettings):
            return {}
        return {"windows": self.options.window_rules(self.settings.data.max_encoder_length)}

    def document_readers(self, vocabulary: Vocabulary) -> list[DocumentReader]:
        """Returns the ways in which an export answers documents of any length, if it can."""
        return []

    def encode(self, record: Record, vocabulary: Vocabulary) -> tuple[list[Sequence[Ids]], bool]:
        """Returns the `serving_inputs` of each window of a document, and whether it was cut."""
        raise NotImplementedError

    def answer(self, record: Record, rows: Sequence[Rows], vocabulary: Vocabulary) -> Results:
        """Turns the rows of `serve` for a document's windows into its answer."""
        raise NotImplementedError

    def table_rows(self, answer: Results) -> list[Results]:
        """Returns an answer as rows of a table, with one plain value for each column."""
        return [answer]


@contextlib.contextmanager
def global_precision(precision: str | None) -> Iterator[None]:
    """Within the block, new layers get this dtype policy. None leaves Keras' own as it is."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision or before)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def reorder_classes(head: keras.layers.Layer, order: Sequence[int]) -> None:
    """Makes output `i` of a model's last dense layer what output `order[i]` was."""
    for weight in (head.kernel, head.bias):
        assign_whole(weight, np.take(read_whole(weight), order, axis=-1))


def task_class(name: str) -> type[Task]:
    """Imports the class of a registered task."""
    entry = task_entry(name)
    return entry.imported("task", entry.task_class)
