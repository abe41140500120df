"""The signatures of a SavedModel: on one window, on whole documents, and on their text."""

import contextlib
import functools
import importlib
import importlib.util
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import tensorflow as tf

from bigbird_ckpt.data.windows import a_few_at_a_time
from bigbird_ckpt.recompute.replay.context import recomputation_switch
from bigbird_ckpt.text.vocabulary import SENTENCEPIECE_FILE, Vocabulary
from bigbird_ckpt.training.stepping.passes import cuts_padding
from bigbird_ckpt.training.task import DocumentReader, Task

Outputs = dict[str, tf.Tensor]
TEXT_FOLDER = "with_tokenizer"
_WEIGHTS = ("variables/variables.index", "variables/variables.data-00000-of-00001")
# What only some exports have. An earlier export's must not stay beside the new weights.
OPTIONAL_FILES = [f"{TEXT_FOLDER}/{x}" for x in ("saved_model.pb", "fingerprint.pb", *_WEIGHTS)]
_log = logging.getLogger(__name__)
_TOKENS_AT_A_TIME = 2048  # so that memory does not grow with a document's length
# By the number of texts in a document, the name of a signature and of its inputs.
_ON_IDS = {1: ("documents", ["input_ids"]), 2: ("document_pairs", ["input_ids", "pair_ids"])}
_ON_TEXT = {1: ("texts", ["input_text"]), 2: ("text_pairs", ["input_text", "pair_text"])}


def save(task: Task, model: keras.layers.Layer, vocabulary: Vocabulary, folder: Path) -> None:
    """Saves a model that takes ids, for any batch size, and if it can one that takes text.

    The second is a SavedModel of its own, because it loads only beside `tensorflow_text`.
    """
    root, readers = tf.Module(), task.document_readers(vocabulary)
    root.weights = [variable.value for variable in model.variables]
    with recomputation_switch(False):  # serving has no backward pass
        root.serve = _window_function(task, model)
        signatures, answers = {"serving_default": root.serve}, {}
        for reader in readers:
            is_own = reader.task.serving_inputs == task.serving_inputs
            serve = root.serve if is_own else _window_function(reader.task, model)
            answers[reader.texts] = answer = functools.partial(_answer, reader, serve)
            name, inputs = _ON_IDS[reader.texts]
            encode = functools.partial(_text_ids, vocabulary)
            signatures[name] = _signature(answer, encode, inputs, (None, None), tf.int32)
        _write(root, signatures, folder)
        if not readers or vocabulary.file_name != SENTENCEPIECE_FILE:
            return
        if importlib.util.find_spec("tensorflow_text") is None:
            _log.info("For an export that takes text too, install the extra 'text'.")
            return
        tokenizers = importlib.import_module("tensorflow_text")
        root.tokenizer, signatures = tokenizers.SentencepieceTokenizer(vocabulary.for_export()), {}
        for reader in readers:
            name, inputs = _ON_TEXT[reader.texts]
            encode = functools.partial(_tokenized, reader, root.tokenizer.tokenize)
            signatures[name] = _signature(answers[reader.texts], encode, inputs, (None,), tf.string)
        default = next(iter(signatures.values()))
        _write(root, {"serving_default": default, **signatures}, folder / TEXT_FOLDER)
    _share_weights(folder, folder / TEXT_FOLDER)


def _write(root: tf.Module, signatures: dict[str, Callable[..., Outputs]], folder: Path) -> None:
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(folder), signatures, options)


def _share_weights(source: Path, target: Path) -> None:
    """Keeps the weights on the disk once, where the file system has hard links."""
    with contextlib.suppress(OSError):
        for name in _WEIGHTS:
            os.link(source / name, target / f"{name}.link")
        for name in _WEIGHTS:
            (target / f"{name}.link").replace(target / name)


def _window_function(
    task: Task, model: keras.layers.Layer
) -> tf.types.experimental.PolymorphicFunction:
    """Returns `task.serve` for inputs of any length up to the model's."""
    length = task.settings.data.max_encoder_length
    pads = {"input_ids": task.settings.model.pad_id}
    pads |= dict.fromkeys(("segment_ids", "context_mask", "pooled_mask"), 0)

    def serve(*inputs: tf.Tensor) -> Outputs:
        if cuts_padding(task.settings):  # such a model takes any length as it is
            return task.serve(model, *inputs)
        named = zip(task.serving_inputs, inputs, strict=True)
        return task.serve(
            model, *(_pad(x, n, length, pads[n]) if n in pads else x for n, x in named)
        )

    specs = [tf.TensorSpec((None, None), tf.int32, name) for name in task.serving_inputs]
    return tf.function(serve, input_signature=specs)


def _pad(ids: tf.Tensor, name: str, length: int, pad: int) -> tf.Tensor:
    given = tf.shape(ids)[1]
    message = [f"{name} has", given, f"tokens, but this model takes at most {length}."]
    with tf.control_dependencies([tf.debugging.Assert(given <= length, message)]):
        return tf.ensure_shape(
            tf.pad(ids, [[0, 0], [0, length - given]], constant_values=pad), (None, length)
        )


def _signature(
    answer: Callable[..., Outputs],
    encode: Callable[[tf.Tensor], tf.RaggedTensor],
    names: Sequence[str],
    shape: tuple[None, ...],
    dtype: tf.DType,
) -> Callable[..., Outputs]:
    specs = [tf.TensorSpec(shape, dtype, name) for name in names]
    return tf.function(lambda *x: answer(*map(encode, x)), input_signature=specs, autograph=False)


def _text_ids(vocabulary: Vocabulary, ids: tf.Tensor) -> tf.RaggedTensor:
    """Drops the padding, and any tokens that a tokenizer has put around the text."""
    special = [vocabulary.special(role) for role in ("pad", "cls", "sep")]
    return tf.ragged.boolean_mask(ids, tf.reduce_all(ids[..., None] != special, -1))


def _tokenized(
    reader: DocumentReader, tokenize: Callable[[tf.Tensor], tf.RaggedTensor], texts: tf.Tensor
) -> tf.RaggedTensor:
    return tokenize(reader.prepare(texts)).with_row_splits_dtype(tf.int64)


def _answer(
    reader: DocumentReader,
    serve: tf.types.experimental.PolymorphicFunction,
    *texts: tf.RaggedTensor,
) -> Outputs:
    """Divides the documents, answers a few windows at a time, and joins each document's."""
    settings, count = reader.task.settings, tf.cast(texts[0].nrows(), tf.int32)
    problem = "There must be at least one document, and both texts of each pair."
    tf.debugging.Assert((count > 0) & (texts[0].nrows() == texts[-1].nrows()), [problem])
    fields, owners = reader.divide(*texts)
    pads = [settings.model.pad_id, *[0] * (len(fields) - 1)]
    results = serve.get_concrete_function().structured_outputs

    def served(windows: Sequence[tf.Tensor]) -> Outputs:
        longest = tf.reduce_max(tf.math.count_nonzero(windows[0] != pads[0], 1, dtype=tf.int32))
        return serve(*(field[:, :longest] for field in windows))

    rows = a_few_at_a_time(
        served,
        [field.to_tensor(pad) for field, pad in zip(fields, pads, strict=True)],
        _TOKENS_AT_A_TIME // settings.data.max_encoder_length,
        {name: result.dtype for name, result in results.items()},
    )
    return reader.join(rows, owners, count)
