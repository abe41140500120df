"""Labelled documents as windows of `[CLS] text [SEP]` ids."""

import logging
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from bigbird_ckpt.config.run import DataSettings
from bigbird_ckpt.config.tasks import ClassificationSettings, PoolingSettings
from bigbird_ckpt.data import graph_windows
from bigbird_ckpt.data.examples import Ids, Shape
from bigbird_ckpt.data.input_fn import InputFn, build_input_fn
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.data.splits import Split
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.data.windows import in_one_example, windows_over
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.tasks.classification.labels import Labels, class_number, find_labels
from bigbird_ckpt.tasks.classification.problems import Problem, SingleLabel
from bigbird_ckpt.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)
_COLUMNS = {"text": ["text"], "label": ["label"]}
_MOST_REPEATED = 0.75  # of a window


def prepare(text: str, substitute_newline: str | None) -> str:
    return text.replace("\n", substitute_newline) if substitute_newline else text


def encode(
    record: Record, vocabulary: Vocabulary, data: DataSettings, options: PoolingSettings
) -> tuple[list[Sequence[Ids]], bool]:
    """Returns each window's ids, with its token types if it is a pair, and whether any were cut."""
    length = data.max_encoder_length
    if length < 3:
        raise ValueError(f"max_encoder_length is {length}; [CLS], text and [SEP] need at least 3.")
    text = prepare(record.text("text"), data.substitute_newline)
    if "text_pair" in record.columns:
        second = prepare(record.text("text_pair"), data.substitute_newline)
        ids, types, is_long = vocabulary.encode_pair(text, second, length)
        if options.cut_documents or not is_long:
            return [[ids, types]], is_long
        frame, texts = vocabulary.pair_frame, (vocabulary.encode(text), vocabulary.encode(second))
        pairs = _pair_parts(record, *texts, length - frame.size, options.window_overlap)
        return [frame.around(*pair) for pair in pairs], False
    if options.cut_documents:
        start, is_cut = vocabulary.encode_start(text, length - 2)
        parts = [start]
    else:
        parts = _parts(record, vocabulary.encode(text), length - 2, options.window_overlap)
        is_cut = False
    return [[[vocabulary.special("cls"), *x, vocabulary.special("sep")]] for x in parts], is_cut


def _parts(record: Record, ids: list[int], room: int, overlap: int | None) -> list[list[int]]:
    """Returns a text's ids in each of its windows."""
    if len(ids) <= room:
        return [ids]
    try:
        return [ids[x.tokens.start : x.tokens.stop] for x in windows_over(len(ids), room, overlap)]
    except ValueError as error:
        raise record.error(str(error)) from error


def _pair_parts(
    record: Record, first: list[int], second: list[int], room: int, overlap: int | None
) -> list[tuple[list[int], list[int]]]:
    """Repeats the shorter text, such as a query, beside each part of the longer.

    If that would leave too little room, each text gets half of it, and both advance together.
    """
    shorter = min(len(first), len(second))
    kept = shorter if shorter <= _MOST_REPEATED * room else room // 2
    rooms = (kept, room - kept) if len(first) == shorter else (room - kept, kept)
    firsts = _parts(record, first, rooms[0], overlap)
    seconds = _parts(record, second, rooms[1], overlap)
    count = max(len(firsts), len(seconds))
    return [
        (firsts[index * len(firsts) // count], seconds[index * len(seconds) // count])
        for index in range(count)
    ]


def prepare_in_graph(substitute_newline: str | None, texts: tf.Tensor) -> tf.Tensor:
    """Does what `prepare` does to a vector of strings."""
    if not substitute_newline:
        return texts
    return tf.strings.reduce_join(tf.strings.split(texts, "\n"), 1, separator=substitute_newline)


def windows_in_graph(
    vocabulary: Vocabulary, length: int, options: PoolingSettings, *texts: tf.RaggedTensor
) -> tuple[list[tf.RaggedTensor], tf.Tensor]:
    """Does what `encode` does to the ids of a batch, for an export to run.

    Returns:
        The fields with a row for each window, and the number of each window's document.
    """
    sizes = [graph_windows.lengths(ids) for ids in texts]
    frame = vocabulary.text_frame
    rooms = [tf.fill(tf.shape(sizes[0]), length - frame.size)]
    if len(texts) == 2:
        frame = vocabulary.pair_frame
        room, shorter = length - frame.size, tf.minimum(*sizes)
        most = room // 2 if options.cut_documents else int(_MOST_REPEATED * room)
        kept = tf.where(shorter <= most, shorter, room // 2)
        first = tf.where(sizes[0] <= sizes[1], kept, room - kept)
        rooms = [first, room - first]
    if options.cut_documents:
        texts = tuple(map(graph_windows.cut, texts, rooms, [vocabulary.keeps_end] * len(texts)))
    each = [
        graph_windows.Windows(*x, options.window_overlap) for x in zip(texts, rooms, strict=True)
    ]
    counts = tf.reduce_max([windows.counts for windows in each], 0)
    owners, places = graph_windows.numbered(counts)
    parts = [
        x.ids(owners, places * tf.gather(x.counts, owners) // tf.gather(counts, owners))
        for x in each
    ]
    return graph_windows.framed(frame, parts)[: len(texts)], owners


def tokenize(
    records: Iterable[Record],
    vocabulary: Vocabulary,
    data: DataSettings,
    options: ClassificationSettings,
    problem: Problem,
    tmp_dir: PathLike | None = None,
) -> TokenStore:
    """Makes one example of each record: its windows' ids, its target, and a pair's token types."""
    length, pad_id = data.max_encoder_length, vocabulary.special("pad")
    is_pair, cut_count, window_count = bool(options.text_pair_column), 0, 0

    def examples() -> Iterator[list[Ids]]:
        nonlocal cut_count, window_count
        for record in records:
            windows, is_cut = encode(record, vocabulary, data, options)
            cut_count, window_count = cut_count + is_cut, window_count + len(windows)
            ids, *types = in_one_example(windows, length, pad_id)
            yield [ids, problem.target(record), *types]

    shapes: list[Shape] = [(length,), problem.shape, *[(length,)] * is_pair]
    store = TokenStore(examples(), shapes, tmp_dir, [pad_id])
    if window_count > len(store):
        store.windowed_fields = (0, 2) if is_pair else (0,)
        _log.info("%s: %d documents, in %d windows.", records, len(store), window_count)
    else:
        _log.info("%s: %d documents, %d cut to %d tokens.", records, len(store), cut_count, length)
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

    A longer document is cut, as in Google's BigBird. Labels that are names are numbered in the
    sorted order of the training set's.

    The ids are kept in a temporary file, in `tmp_dir` if one is given.
    """
    split = Split(data_dir, "train" if is_training else "test", _COLUMNS)
    labels = Labels(tf.int32.max)
    if any(class_number(record.value("label")) is None for record in split):
        labels = find_labels(Split(data_dir, "train", _COLUMNS), labels)[0]
    settings = DataSettings(
        max_encoder_length=max_encoder_length, substitute_newline=substitute_newline
    )
    options = ClassificationSettings(cut_documents=True)
    return build_input_fn(
        lambda vocabulary, folder: tokenize(
            split, vocabulary, settings, options, SingleLabel(labels), folder
        ),
        vocab_model_file,
        is_training,
        tmp_dir,
    )
