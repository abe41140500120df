"""Pools an encoder's output over all the windows of a document."""

import logging
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.settings import Params, Settings
from bigbird_ckpt.core.modeling import BertModel
from bigbird_ckpt.data.examples import Ids
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.data.windows import windows_over
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.pretrained.huggingface.sentence_modules import (
    SentenceModules,
    read_sentence_modules,
)
from bigbird_ckpt.pretrained.loading import load_source
from bigbird_ckpt.pretrained.sources import hub_files, open_source
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.tasks import for_inference, pretrained_params
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import Results, Rows

_log = logging.getLogger(__name__)


class Embedder:
    """A `training.prediction.Inference` whose answer is a `vector`.

    Each token counts once, in the window where it is furthest from an edge. So do the special
    tokens at the document's two ends. `cls` is the mean over the windows, by their tokens.
    """

    serving_inputs: tuple[str, ...] = ("input_ids", "pooled_mask")

    def __init__(self, params: Params, modules: SentenceModules) -> None:
        self.settings, self.modules = Settings.from_params(params), modules

    @property
    def width(self) -> int:
        """The number of entries in a vector."""
        return len(self.modules.modes) * self.settings.model.hidden_size

    def make_model(self) -> BertModel:
        """Returns the encoder, with random weights."""
        params = {**self.settings.params, "skip_padding": True}
        return BertModel(params, dtype=self.settings.memory.precision)

    def encode(self, record: Record, vocabulary: Vocabulary) -> tuple[list[Sequence[Ids]], bool]:
        text = (self.modules.prompt + record.text("text")).strip()
        ids = vocabulary.encode(text.lower() if self.modules.lower_case else text)
        room, overlap = (
            self.settings.data.max_encoder_length - 2,
            self.settings.params["window_overlap"],
        )
        try:
            windows = windows_over(len(ids), room, overlap)
        except ValueError as error:
            raise record.error(str(error)) from error
        first, last = vocabulary.special("cls"), vocabulary.special("sep")
        return [
            (
                [first, *ids[x.tokens.start : x.tokens.stop], last],
                [x is windows[0], *(token in x.own for token in x.tokens), x is windows[-1]],
            )
            for x in windows
        ], False

    def serve(self, model: keras.layers.Layer, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        parts = self.window_parts(model, inputs[0], inputs[1], training=False)
        count = keras.ops.shape(inputs[0])[0]
        return parts | {"vector": self.vectors(parts, tf.range(count), count)}

    def window_parts(
        self, model: keras.layers.Layer, ids: tf.Tensor, mask: tf.Tensor, training: bool | None
    ) -> dict[str, tf.Tensor]:
        """Returns each window's share of the poolings."""
        x = model(ids, training=training)[0][:, : keras.ops.shape(ids)[1]]
        x, weights = tf.cast(x, tf.float32), tf.cast(mask, tf.float32)
        count = tf.reduce_sum(weights, 1, keepdims=True)
        parts = {
            "count": count,
            "cls": count * x[:, 0],
            "sum": tf.matmul(weights[:, None], x)[:, 0],
        }
        if "max" in self.modules.modes:
            parts["max"] = tf.reduce_max(tf.where(mask[..., None] > 0, x, -1e9), 1)
        return parts

    def vectors(
        self, parts: dict[str, tf.Tensor], owners: tf.Tensor, count: int | tf.Tensor
    ) -> tf.Tensor:
        """Joins the shares of `count` documents. `owners` has each window's document."""

        def total(name: str) -> tf.Tensor:
            return tf.math.unsorted_segment_sum(parts[name], owners, count)

        poolings = {
            "cls": lambda: total("cls") / total("count"),
            "max": lambda: tf.math.unsorted_segment_max(parts["max"], owners, count),
            "mean": lambda: total("sum") / total("count"),
            "mean_sqrt_len_tokens": lambda: total("sum") / tf.sqrt(total("count")),
        }
        joined = tf.concat([poolings[mode]() for mode in self.modules.modes], 1)
        return tf.math.l2_normalize(joined, 1) if self.modules.normalizes else joined

    def answer(self, record: Record, rows: Sequence[Rows], vocabulary: Vocabulary) -> Results:
        if len(rows) == 1:
            return {"vector": rows[0]["vector"]}
        parts = {name: tf.constant(np.stack([row[name] for row in rows])) for name in rows[0]}
        return {"vector": self.vectors(parts, tf.zeros([len(rows)], tf.int32), 1).numpy()[0]}


def open_embedder(name_or_folder: PathLike, given: Params) -> tuple[Embedder, WeightSource]:
    """Reads a model's settings. One that is no sentence-transformers folder gives plain means."""
    source, files = open_source(name_or_folder), hub_files(name_or_folder)
    if "num_decoder_layers" in source.params:
        raise ValueError(f"{source.path} is an encoder and a decoder; embed with an encoder alone.")
    if source.vocabulary is None:
        raise ValueError(f"{source.path} holds no vocabulary; copy its tokenizer's files too.")
    if (modules := read_sentence_modules(files) if files else None) is None:
        _log.info("%s names no pooling, so a vector is the mean over the tokens.", source.path)
        modules = SentenceModules()
    if modules.length:
        length = min(modules.length, source.params["max_position_embeddings"])
        given = {"max_encoder_length": length, **given}
    return Embedder(for_inference(pretrained_params(source, None, given)), modules), source


def load_encoder(model: BertModel, source: WeightSource) -> None:
    """Gives a new encoder its weights, of which the source must have all but the pooler's."""
    if new := load_source(model, source, is_new=True).without_pooler().new:
        raise ValueError(f"{source.path} has no {new[0]}; use another model.")
