"""Pools an encoder's output over all the windows of a document."""

import bisect
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.architecture_table import model_config
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.config.tasks import CuttingSettings
from bigbird_ckpt.data import graph_windows
from bigbird_ckpt.data.examples import Ids
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.data.windows import Window, windows_over
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.models.architecture import make_backbone
from bigbird_ckpt.models.backbone import Backbone
from bigbird_ckpt.pretrained.huggingface.sentence_modules import (
    SentenceModules,
    read_sentence_modules,
)
from bigbird_ckpt.pretrained.loading import LoadReport
from bigbird_ckpt.pretrained.sources import hub_files, open_source
from bigbird_ckpt.pretrained.weight_source import WeightSource
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import DocumentReader, Results, Rows, Task

_log = logging.getLogger(__name__)


class EmbeddingTask(Task):
    """Answers each document with a `vector`. It has no loss of its own, so no command trains it.

    Each token counts once, in the window where it is furthest from an edge. So do the special
    tokens at the document's two ends. `cls` is the mean over the windows, by their tokens.
    Each window starts with the prompt, whose tokens count only in the first. With `cut_documents`,
    a document has only one window.
    """

    options: CuttingSettings
    name, reads_pooler = "embedding", False
    serving_inputs = ("input_ids", "pooled_mask")

    def __init__(self, settings: Settings | Params, modules: SentenceModules | None = None) -> None:
        """`modules` has the prompt and the pooling. By default a vector is the tokens' mean."""
        super().__init__(settings)
        self.modules = modules or SentenceModules()

    def with_settings(self, settings: Settings) -> Self:
        return type(self)(settings, self.modules)

    @property
    def width(self) -> int:
        """The number of entries in a vector."""
        whole = len(self.modules.modes) * self.settings.model.hidden_size
        return min(whole, self.modules.truncate_dim or whole)

    def make_model(self) -> Backbone:
        model = make_backbone({**self.settings.params, "skip_padding": True})
        for weight in model.pooler_weights():
            weight.trainable = False
        return model

    def load(self, model: keras.layers.Layer, source: WeightSource) -> LoadReport:
        """The source must have every weight but the pooler's."""
        report = super().load(model, source)
        if report.new:
            raise ValueError(f"{source.path} has no {report.new[0]}; use another model.")
        return report

    def _cased(self, text: str) -> str:
        # Like `tokenizers`, and unlike `str.lower`, this takes each letter on its own.
        return "".join(map(str.lower, text)) if self.modules.lower_case else text

    def _room(self, lead: int) -> int:
        """Returns the tokens of text that a window holds after `lead` tokens of the prompt."""
        if (room := self.settings.data.max_encoder_length - 2 - lead) < 1:
            raise ValueError("The prompt leaves no room for text; raise max_encoder_length.")
        return room

    def _windows(
        self, record: Record, prompt: list[int], ids: list[int], keeps_end: bool
    ) -> tuple[list[int], list[Window]]:
        """`ids` are those of prompt and text. Returns the prompt's part, and the text's windows."""
        lead = list(os.path.commonprefix([prompt, ids]))  # its last space may join the next word
        count, room = len(ids) - len(lead), self._room(len(lead))
        if self.options.cut_documents:
            kept = range(max(count - room, 0), count) if keeps_end else range(count)[:room]
            return lead, [Window(kept, kept)]
        try:
            return lead, windows_over(count, room, self.options.window_overlap)
        except ValueError as error:
            raise record.error(str(error)) from error

    def _masks(self, start: int, windows: list[Window]) -> list[list[bool]]:
        """Marks the tokens that are pooled in each window, whose text follows `start` other ids."""
        return [
            [*[x is windows[0]] * start, *(i in x.central for i in x.tokens), x is windows[-1]]
            for x in windows
        ]

    def encode(self, record: Record, vocabulary: Vocabulary) -> tuple[list[Sequence[Ids]], bool]:
        prompt = vocabulary.encode(self._cased(self.modules.prompt))
        ids = vocabulary.encode(self._cased(self.modules.prompt + record.text("text")))
        lead, windows = self._windows(record, prompt, ids, vocabulary.keeps_end)
        ids = ids[len(lead) :]
        start, end = [vocabulary.special("cls"), *lead], vocabulary.special("sep")
        masks = self._masks(len(start), windows)
        for mask in masks if self.modules.prompt and not self.modules.pools_prompt else ():
            left_out = min(1 + len(prompt), len(mask) - 1) * mask[0]
            mask[:left_out] = [False] * left_out
        return [
            ([*start, *ids[x.tokens.start : x.tokens.stop], end], mask)
            for x, mask in zip(windows, masks, strict=True)
        ], len(windows) == 1 and len(windows[0].tokens) < len(ids)

    def document_readers(self, vocabulary: Vocabulary) -> list[DocumentReader]:
        def join(parts: dict[str, tf.Tensor], *owners_and_count: tf.Tensor) -> dict[str, tf.Tensor]:
            return {"vector": self.vectors(parts, *owners_and_count)}

        divide = functools.partial(self._windows_in_graph, vocabulary)
        return [DocumentReader(self, 1, self._prepared_in_graph, divide, join)]

    def export_notes(self) -> dict[str, Any]:
        notes = {"prompt": self.modules.prompt, "lower_case": self.modules.lower_case}
        return super().export_notes() | notes

    def _prepared_in_graph(self, texts: tf.Tensor) -> tf.Tensor:
        texts = tf.strings.join([self.modules.prompt, texts])
        if not self.modules.lower_case:
            return texts
        letters = tf.strings.lower(tf.strings.unicode_split(texts, "UTF-8"), "utf-8")
        return tf.strings.reduce_join(letters, 1)

    def _windows_in_graph(
        self, vocabulary: Vocabulary, ids: tf.RaggedTensor
    ) -> tuple[list[tf.RaggedTensor], tf.Tensor]:
        """Does what `encode` does to the ids of a batch, for an export to run."""
        prompt = vocabulary.encode(self._cased(self.modules.prompt))
        is_same = ids.to_tensor(-1, shape=[None, len(prompt)]) == tf.constant(prompt, tf.int32)
        lead = tf.reduce_sum(tf.math.cumprod(tf.cast(is_same, tf.int32), 1), 1)
        text = graph_windows.runs(ids, None, lead, graph_windows.lengths(ids))
        room = self._room(0) - lead
        if self.options.cut_documents:
            text = graph_windows.cut(text, room, vocabulary.keeps_end)
        windows = graph_windows.Windows(text, room, self.options.window_overlap)
        owners, places = graph_windows.numbered(windows.counts)
        lead = tf.gather(lead, owners)
        start = graph_windows.runs(ids, owners, tf.zeros_like(lead), lead)
        framed, _ = graph_windows.framed(
            vocabulary.text_frame, [tf.concat([start, windows.ids(owners, places)], 1)]
        )
        sizes, left_out = graph_windows.lengths(framed), 0
        if self.modules.prompt and not self.modules.pools_prompt:
            left_out = tf.minimum(1 + len(prompt), sizes - 1)
        first, stop = (1 + lead + x for x in windows.central(owners))
        first = tf.where(places == 0, left_out, first)
        stop = tf.where(places == tf.gather(windows.counts, owners) - 1, sizes, stop)
        positions = tf.ragged.range(sizes)
        is_pooled = (positions >= first[:, None]) & (positions < stop[:, None])
        return [framed, tf.cast(is_pooled, tf.int32)], owners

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
        joined = tf.math.l2_normalize(joined, 1) if self.modules.normalizes else joined
        return joined[:, : self.width]

    def answer(self, record: Record, rows: Sequence[Rows], vocabulary: Vocabulary) -> Results:
        if len(rows) == 1:
            return {"vector": rows[0]["vector"]}
        parts = {name: tf.constant(np.stack([row[name] for row in rows])) for name in rows[0]}
        return {"vector": self.vectors(parts, tf.zeros([len(rows)], tf.int32), 1).numpy()[0]}


class PassageTask(EmbeddingTask):
    """Answers each document with its `passages`, which are its windows, each embedded on its own.

    A passage has its `vector`, and the `start` and `end` of its characters in the document.
    """

    counts_characters = True

    def _masks(self, start: int, windows: list[Window]) -> list[list[bool]]:
        return [[True] * (start + len(window.tokens) + 1) for window in windows]

    def answer(self, record: Record, rows: Sequence[Rows], vocabulary: Vocabulary) -> Results:
        prompt, text = self._cased(self.modules.prompt), record.text("text")
        ids, spans = vocabulary.encode_with_offsets(prompt + self._cased(text))
        lead, windows = self._windows(record, vocabulary.encode(prompt), ids, vocabulary.keeps_end)
        # Where each character starts in what was encoded. A letter's lower case can be longer.
        sizes = (len(self._cased(character)) for character in text)
        starts = list(itertools.accumulate(sizes, initial=len(prompt)))
        spans, passages = spans[len(lead) :], []
        for window, row in zip(windows, rows, strict=True):
            covered = [(a, b) for a, b in spans[window.tokens.start : window.tokens.stop] if a < b]
            first, last = (covered[0][0], covered[-1][1]) if covered else (0, 0)
            start = max(bisect.bisect_right(starts, first) - 1, 0)
            end = bisect.bisect_left(starts, last)
            passages.append({"start": start, "end": end, "vector": row["vector"]})
        return {"passages": passages}


def open_embedder(
    name_or_folder: PathLike, prompt: str | None, prompt_name: str | None
) -> tuple[WeightSource, SentenceModules]:
    """Returns a model, with the length that it embeds at, and its prompt and pooling.

    One that is no sentence-transformers folder gives plain means.
    """
    source, files = open_source(name_or_folder), hub_files(name_or_folder)
    if source.has_decoder:
        raise ValueError(f"{source.path} is an encoder and a decoder; embed with an encoder alone.")
    if source.vocabulary is None:
        raise ValueError(f"{source.path} holds no vocabulary; copy its tokenizer's files too.")
    if source.sentence_modules is not None:
        modules = SentenceModules(**source.sentence_modules)
    elif files and (stored := read_sentence_modules(files)):
        modules = stored
    else:
        _log.info("%s names no pooling, so a vector is the mean over the tokens.", source.path)
        modules = SentenceModules()
    modules = modules.with_prompt(prompt, prompt_name)
    if modules.length and source.sentence_modules is None:
        length = min(modules.length, model_config(source.params).max_position_embeddings)
        source = dataclasses.replace(source, length=length)
    return source, modules
