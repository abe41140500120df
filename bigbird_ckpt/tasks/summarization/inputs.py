"""Documents and their summaries as ids, and ids as summaries again."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Iterator

from bigbird_ckpt.config.tasks import SummarizationSettings
from bigbird_ckpt.data.input_fn import InputFn, build_input_fn
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.data.splits import Split
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.text.tokenization import SPACE_BEFORE_MARKUP, Frame
from bigbird_ckpt.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)
_COLUMNS = {"document": ["document"], "summary": ["summary"]}
_MARKUP = re.compile(r"[<\[]\S+[>\]]")


@dataclasses.dataclass(frozen=True)
class TextRules:
    """How documents and summaries become ids. The fields are flags.

    Google's BigBird removes one space before whatever looks like `<n>` or `[SEP]`, and adds only
    the end id of a summary. Under `transformers`' rules, both texts get the tokenizer's own special
    ids.
    """

    substitute_newline: str | None = None
    text_rules: str = SummarizationSettings.text_rules

    def prepare(self, text: str) -> str:
        """Returns the text that the vocabulary sees."""
        if self.substitute_newline:
            text = text.replace("\n", self.substitute_newline)
        return re.sub(SPACE_BEFORE_MARKUP, "", text) if self.text_rules == "upstream" else text

    def document_ids(
        self, text: str, vocabulary: Vocabulary, length: int
    ) -> tuple[list[int], bool]:
        """Returns at most `length` ids from the start of a document, and whether it was cut."""
        frame = Frame.of_text() if self.text_rules == "upstream" else vocabulary.summary_frame
        return self._framed(text, vocabulary, length, frame)

    def summary_ids(self, text: str, vocabulary: Vocabulary, length: int) -> tuple[list[int], bool]:
        """Returns the same for a summary. Under Google's rules, a cut one has no end id."""
        ending = Frame.of_text(after=[vocabulary.special("end")])
        if self.text_rules == "upstream":
            ids, _ = self._framed(text, vocabulary, length + 1, ending)
            return ids[:length], len(ids) > length
        frame = vocabulary.summary_frame
        return self._framed(text, vocabulary, length, frame if frame.ids[1] else ending)

    def _framed(
        self, text: str, vocabulary: Vocabulary, length: int, frame: Frame
    ) -> tuple[list[int], bool]:
        if length <= frame.size:
            raise ValueError(
                f"max_encoder_length and max_decoder_length must be at least {frame.size + 1}, to "
                f"leave room for text beside the special ids, not {length}."
            )
        ids, is_cut = vocabulary.encode_start(self.prepare(text), length - frame.size)
        return frame.around(ids)[0], is_cut


def decode(ids: Iterable[int], vocabulary: Vocabulary, substitute_newline: str | None) -> str:
    """Returns the text before the end id. A substitute such as `<n>` becomes a newline again."""
    kept = [*map(int, ids), vocabulary.special("end")]
    text = vocabulary.decode(kept[: kept.index(kept[-1])])
    if substitute_newline and _MARKUP.fullmatch(mark := substitute_newline.strip()):
        text = re.sub(rf" ?{re.escape(mark)} ?", "\n", text)
    return text


def tokenize(
    split: Iterable[Record],
    vocabulary: Vocabulary,
    lengths: tuple[int, int],
    rules: TextRules,
    tmp_dir: PathLike | None = None,
) -> TokenStore:
    """Encodes a split, cutting documents and summaries to `lengths`, and logs how many were cut."""
    if min(lengths) < 1:
        raise ValueError(f"max_encoder_length and max_decoder_length are {lengths}; use 1 or more.")
    cut_documents = cut_summaries = 0

    def examples() -> Iterator[tuple[list[int], list[int]]]:
        nonlocal cut_documents, cut_summaries
        for record in split:
            source, is_cut = rules.document_ids(record.text("document"), vocabulary, lengths[0])
            cut_documents += is_cut
            target, is_cut = rules.summary_ids(record.text("summary"), vocabulary, lengths[1])
            cut_summaries += is_cut
            yield source, target

    store = TokenStore(
        examples(), [(lengths[0],), (lengths[1],)], tmp_dir, [vocabulary.special("pad")] * 2
    )
    _log.log(
        logging.WARNING if cut_documents or cut_summaries else logging.INFO,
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
    lengths, rules = (max_encoder_length, max_decoder_length), TextRules(substitute_newline)
    return build_input_fn(
        lambda vocabulary, folder: tokenize(split, vocabulary, lengths, rules, folder),
        vocab_model_file,
        is_training,
        tmp_dir,
    )
