"""Documents and their summaries as ids, and ids as summaries again."""

import logging
import re
from collections.abc import Iterable, Iterator

from bigbird_ckpt.data.input_fn import InputFn, build_input_fn
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.data.splits import Split
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)
_COLUMNS = {"document": ["document"], "summary": ["summary"]}
_SPECIAL = re.compile(r"[<\[]\S+[>\]]")
_SPACE_BEFORE_SPECIAL = re.compile(rf" ({_SPECIAL.pattern})")


def prepare(text: str, substitute_newline: str | None) -> str:
    """Replaces newlines, and removes one space before whatever looks like `<n>` or `[SEP]`."""
    if substitute_newline:
        text = text.replace("\n", substitute_newline)
    return _SPACE_BEFORE_SPECIAL.sub(r"\1", text)


def decode(ids: Iterable[int], vocabulary: Vocabulary, substitute_newline: str | None) -> str:
    """Returns the text before the end id. A substitute such as `<n>` becomes a newline again."""
    kept = [*map(int, ids), vocabulary.special("end")]
    text = vocabulary.decode(kept[: kept.index(kept[-1])])
    if substitute_newline and _SPECIAL.fullmatch(mark := substitute_newline.strip()):
        text = re.sub(rf" ?{re.escape(mark)} ?", "\n", text)
    return text


def pairs(split: Iterable[Record], substitute_newline: str | None) -> Iterator[tuple[str, str]]:
    """Yields the checked and prepared `document` and `summary` of each record."""
    for record in split:
        document, summary = record.text("document"), record.text("summary")
        yield prepare(document, substitute_newline), prepare(summary, substitute_newline)


def tokenize(
    split: Iterable[Record],
    vocabulary: Vocabulary,
    lengths: tuple[int, int],
    substitute_newline: str | None,
    tmp_dir: PathLike | None = None,
) -> TokenStore:
    """Encodes a split, cutting documents and summaries to `lengths`, and logs how many were cut."""
    if min(lengths) < 1:
        raise ValueError(f"max_encoder_length and max_decoder_length are {lengths}; use 1 or more.")
    cut_documents = cut_summaries = 0

    def examples() -> Iterator[tuple[list[int], list[int]]]:
        nonlocal cut_documents, cut_summaries
        for document, summary in pairs(split, substitute_newline):
            source, cut = vocabulary.encode_start(document, lengths[0])
            target = [*vocabulary.encode_start(summary, lengths[1])[0], vocabulary.special("end")]
            cut_documents += cut
            cut_summaries += len(target) > lengths[1]
            yield source, target[: lengths[1]]

    store = TokenStore(
        examples(), [(lengths[0],), (lengths[1],)], tmp_dir, [vocabulary.special("pad")] * 2
    )
    _log.info(
        "%s: %d documents, %d cut to %d tokens; %d summaries cut to %d.",
        *(split, len(store), cut_documents, lengths[0], cut_summaries, lengths[1]),
    )
    return store


def input_fn_builder(
    data_dir: PathLike,
    vocab_model_file: PathLike,
    max_encoder_length: int,
    max_decoder_length: int,
    substitute_newline: str | None,
    is_training: bool,
    tmp_dir: PathLike | None = None,
) -> InputFn:
    """Reads `train.*` or `validation.*` at once, and returns a function that batches it.

    The function takes `{"batch_size": B}`, and optionally a `seed`. Its dataset holds int32
    `(document_ids, summary_ids)`, shaped `(B, max_encoder_length)` and `(B, max_decoder_length)`.
    A summary that is cut loses its end id. Training data is shuffled and endless. Validation data
    comes once, in order, and its last batch may be smaller.

    The ids are kept in a temporary file, in `tmp_dir` if one is given.
    """
    split = Split(data_dir, "train" if is_training else "validation", _COLUMNS)
    lengths = max_encoder_length, max_decoder_length
    return build_input_fn(
        lambda vocabulary, folder: tokenize(split, vocabulary, lengths, substitute_newline, folder),
        vocab_model_file,
        is_training,
        tmp_dir,
    )
