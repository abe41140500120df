"""Labelled documents as `[CLS] text [SEP]` ids."""

import logging
from collections.abc import Iterable, Iterator

import tensorflow as tf

from bigbird_ckpt.classifier.labels import Labels, class_number, find_labels
from bigbird_ckpt.classifier.problems import Problem, SingleLabel
from bigbird_ckpt.config.settings import DataSettings
from bigbird_ckpt.data.examples import Ids, Shape
from bigbird_ckpt.data.input_fn import InputFn, build_input_fn
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.data.splits import Split
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)
_COLUMNS = {"text": ["text"], "label": ["label"]}


def prepare(text: str, substitute_newline: str | None) -> str:
    return text.replace("\n", substitute_newline) if substitute_newline else text


def encode(record: Record, vocabulary: Vocabulary, data: DataSettings) -> tuple[list[Ids], bool]:
    """Returns a document's ids, followed by its token types if it is a pair, and if it was cut."""
    length, text = data.max_encoder_length, prepare(record.text("text"), data.substitute_newline)
    if length < 3:
        raise ValueError(f"max_encoder_length is {length}; [CLS], text and [SEP] need at least 3.")
    if "text_pair" in record.columns:
        second = prepare(record.text("text_pair"), data.substitute_newline)
        ids, types, cut = vocabulary.encode_pair(text, second, length)
        return [ids, types], cut
    ids, cut = vocabulary.encode_start(text, length - 2)
    return [[vocabulary.special("cls"), *ids, vocabulary.special("sep")]], cut


def tokenize(
    records: Iterable[Record],
    vocabulary: Vocabulary,
    data: DataSettings,
    problem: Problem,
    is_pair: bool = False,
    tmp_dir: PathLike | None = None,
) -> TokenStore:
    """Encodes each record as ids, target and, for a pair, token types. Logs how many were cut."""
    length, truncated = data.max_encoder_length, 0

    def examples() -> Iterator[list[Ids]]:
        nonlocal truncated
        for record in records:
            (ids, *types), cut = encode(record, vocabulary, data)
            truncated += cut
            yield [ids, problem.target(record), *types]

    shapes: list[Shape] = [(length,), problem.shape, *[(length,)] * is_pair]
    store = TokenStore(examples(), shapes, tmp_dir, [vocabulary.special("pad")])
    _log.info("%s: %d documents, %d cut to %d tokens.", records, len(store), truncated, length)
    return store


def input_fn_builder(
    data_dir: PathLike,
    vocab_model_file: PathLike,
    max_encoder_length: int,
    substitute_newline: str | None,
    is_training: bool,
    tmp_dir: PathLike | None = None,
) -> InputFn:
    """Reads `train.*` or `test.*` at once, and returns a function that batches it.

    The function takes `{"batch_size": B}`, and optionally a `seed`. Its dataset holds int32
    `(ids, labels)`, shaped `(B, max_encoder_length)` and `(B,)`. Training data is shuffled and
    endless. Test data comes once, in order, and its last batch may be smaller.

    Labels that are names are numbered in the sorted order of the training set's.

    The ids are kept in a temporary file, in `tmp_dir` if one is given.
    """
    split = Split(data_dir, "train" if is_training else "test", _COLUMNS)
    labels = Labels(tf.int32.max)
    if any(class_number(record.value("label")) is None for record in split):
        labels = find_labels(Split(data_dir, "train", _COLUMNS), labels)[0]
    settings = DataSettings(max_encoder_length, substitute_newline), SingleLabel(labels)
    return build_input_fn(
        lambda vocabulary, folder: tokenize(split, vocabulary, *settings, tmp_dir=folder),
        vocab_model_file,
        is_training,
        tmp_dir,
    )
