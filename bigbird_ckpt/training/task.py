"""What the trainer needs to know about a task."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.core import optimization
from bigbird_ckpt.data.examples import Examples
from bigbird_ckpt.data.records import Columns
from bigbird_ckpt.data.splits import Split
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary

Params = Mapping[str, Any]
Batch = tuple[tf.Tensor, ...]
Rows = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The `Task.score` rows of the first examples of `split`, and the run that they belong to."""

    scores: Rows
    split: Split
    vocabulary: Vocabulary
    params: Params
    folder: Path


class Task(abc.ABC):
    """A data format, a model and a loss. The first field of a batch holds the encoder's ids.

    Attributes:
        name: The task's key in `flag_table.TASKS`.
        config_file: The name under which a run saves its flags.
        eval_split: The stem of the evaluation files.
        plain_text: Whether `.txt` files hold enough to train on.
        serving_inputs: The names of the arguments of `serve`, each int32 `(batch, length)`.
        word_gradient: What `BigBirdModel.word_gradient` is in this task's training step.
    """

    name: str
    config_file: str
    eval_split: str
    plain_text: bool = False
    serving_inputs: tuple[str, ...] = ("input_ids",)
    word_gradient: str = "dense"

    def check(self, params: Params) -> None:  # noqa: B027
        """Refuses flags that make no sense together. Needs no data."""

    def adapt(self, source: WeightSource, params: Params) -> dict[str, Any]:
        """Refuses starting weights that cannot serve, and returns further settings for others."""
        if source.params.get("separate_decoder_positions"):
            raise ValueError(f"{source.path} is an encoder and a decoder; give it to summarize.")
        return {}

    def unfit(self, source: WeightSource, params: Params) -> list[str]:
        """Returns the paths of the weights that must start new, though the source has them."""
        return []

    def columns(self, params: Params) -> Columns:
        """Returns the name in the files of each field that the task reads."""
        return {"text": [params["text_column"] or "text"]}

    def survey(self, train: Split, evaluation: Split | None, params: Params) -> dict[str, Any]:
        """Returns the settings that the data decides."""
        return {}

    def layer_counts(self, params: Params) -> list[int]:
        """Returns the number of layers in each of the model's stacks."""
        return [params["num_hidden_layers"]]

    @abc.abstractmethod
    def texts(self, split: Split, params: Params) -> Iterator[str]:
        """Yields the text from which to learn a vocabulary."""

    @abc.abstractmethod
    def tokenize(self, split: Split, vocabulary: Vocabulary, params: Params) -> Examples:
        """Checks and encodes every record."""

    @abc.abstractmethod
    def build_model(self, params: Params) -> keras.layers.Layer:
        """Returns a model whose weights exist and have distinct paths."""

    def trained_weights(self, model: keras.layers.Layer, params: Params) -> list[keras.Variable]:
        """Returns the weights to update."""
        count = params["num_frozen_layers"]
        if count is None:
            return model.trainable_weights
        parts = ["embeddings", *(f"encoder/layer_{index}" for index in range(count))]
        parts += ["encoder/LayerNorm"] * (params["norm_type"] == "postnorm")  # the embeddings'
        frozen = tuple(f"{params['scope']}/{part}/" for part in parts)
        return [weight for weight in model.trainable_weights if not weight.path.startswith(frozen)]

    def schedule(self, params: Params) -> keras.optimizers.schedules.LearningRateSchedule:
        """Returns the learning rate by step."""
        return optimization.LinearWarmupLinearDecay(
            params["learning_rate"], params["num_train_steps"], params["num_warmup_steps"]
        )

    @abc.abstractmethod
    def loss(self, model: keras.layers.Layer, batch: Batch) -> tf.Tensor:
        """Returns a batch's mean training loss in float32, or a vector of means to be added up."""

    def counts(self, batch: Batch, params: Params) -> Any:
        """Returns how many terms each mean of `loss` has, so that batches can be averaged."""
        return len(batch[0])

    @abc.abstractmethod
    def score(self, model: keras.layers.Layer, batch: Batch) -> dict[str, tf.Tensor]:
        """Returns evaluation results with one row for each example."""

    def results(self, evaluation: Evaluation) -> dict[str, float]:
        """Returns the figures, by default the rows' means, and writes the task's own files."""
        scores = evaluation.scores
        return {name: float(rows.mean(dtype=np.float64)) for name, rows in scores.items()}

    @abc.abstractmethod
    def serve(self, model: keras.layers.Layer, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns what an exported model does, with one row for each example."""


class PredictingTask(Task):
    """A task whose model answers a document, as `bigbird-ckpt predict` needs."""

    @abc.abstractmethod
    def encode(
        self, texts: Iterable[str], vocabulary: Vocabulary, params: Params
    ) -> Iterator[tuple[list[int], bool]]:
        """Yields each document's `input_ids`, and whether it was cut."""

    @abc.abstractmethod
    def answer(self, row: Rows, vocabulary: Vocabulary, params: Params) -> dict[str, Any]:
        """Turns one row of `serve` into values for JSON."""
