"""A question with each window of its context, as ids."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator

from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.config.tasks import AnsweringSettings
from bigbird_ckpt.data.examples import Ids
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.data.windows import Window, windows_over
from bigbird_ckpt.tasks.answering.answers import answers_of, is_in_context, locate
from bigbird_ckpt.text.tokenization import Span
from bigbird_ckpt.text.vocabulary import Vocabulary

NO_ANSWER, UNKNOWN = (0, 0), (-1, -1)  # as targets: the first token, and one with no loss

_log = logging.getLogger(__name__)
# The questions on one context usually follow each other.
_encoded = functools.lru_cache(maxsize=1)(Vocabulary.encode_with_offsets)


@dataclasses.dataclass(frozen=True)
class Question:
    """A question, and its context in windows.

    Attributes:
        fields: For each window its ids, its token types, and ones where an answer may start or end.
        spans: The characters of each token of the context.
        opening: The position of a window's first token of the context.
    """

    fields: list[tuple[list[int], list[int], list[int]]]
    windows: list[Window]
    spans: list[Span]
    opening: int

    @classmethod
    def of(
        cls, record: Record, vocabulary: Vocabulary, settings: Settings, options: AnsweringSettings
    ) -> "Question":
        """Neither text is ever cut, so a question that leaves the context no room is refused."""
        question, frame = vocabulary.encode(record.text("question").strip()), vocabulary.pair_frame
        ids, spans = _encoded(vocabulary, record.text("context"))
        room = settings.data.max_encoder_length - frame.size - len(question)
        try:
            windows = windows_over(len(ids), room, options.window_overlap)
        except ValueError as error:
            raise record.error(f"beside a question of {len(question)} tokens, {error}") from error
        opening, fields = frame.second_start(len(question)), []
        for window in windows:
            inside = slice(window.tokens.start, window.tokens.stop)
            framed, types = frame.around(question, ids[inside])
            mask = [0] * opening + [int(start < end) for start, end in spans[inside]]
            fields.append((framed, types, mask))
        return cls(fields, windows, spans, opening)

    def tokens_in(self, span: Span) -> list[int]:
        """Returns the context's tokens that have any of these characters."""
        return [i for i, (a, b) in enumerate(self.spans) if a < b and a < span[1] and span[0] < b]

    def characters(self, window: int, first: int, last: int) -> Span:
        """Returns the characters from one position of a window to another."""
        shift = self.windows[window].tokens.start - self.opening
        return self.spans[first + shift][0], self.spans[last + shift][1]

    def targets(self, tokens: list[int]) -> list[tuple[int, int]]:
        """Returns the first and last position of these tokens in each window that has them all."""
        positions = []
        for window in self.windows:
            is_inside = tokens and tokens[0] in window.tokens and tokens[-1] in window.tokens
            shift = self.opening - window.tokens.start
            positions.append((tokens[0] + shift, tokens[-1] + shift) if is_inside else NO_ANSWER)
        return positions


_NOTES = {
    "repaired": "%d answer(s) were not at their answer_start, and were found nearby or only once",
    "unclear": "%d answer(s) are not at their answer_start and are ambiguous, so have no loss",
    "split": "%d answer(s) lie in no single window, so have no loss; raise --window_overlap",
    "long": "%d answer(s) are longer than --max_answer_length, so cannot be given whole",
    "none": "%d question(s) have no answer, which only --allow_no_answer lets the model say",
}


def tokenize(
    records: Iterable[Record],
    vocabulary: Vocabulary,
    settings: Settings,
    options: AnsweringSettings,
) -> TokenStore:
    """Encodes each window, with the first answer in it as its target. Reports what was untidy.

    A window with none learns that it has none, unless some answer could not be placed. Answers
    after the first may be other wordings, which are not in the context.
    """
    length = settings.data.max_encoder_length
    counts: collections.Counter[str] = collections.Counter()
    places: dict[str, str] = {}

    def examples() -> Iterator[list[Ids]]:
        for record in records:
            question, answers = (
                Question.of(record, vocabulary, settings, options),
                answers_of(record),
            )
            further = [] if options.first_answer_only else answers[1:]
            marked = answers[:1] + [x for x in further if is_in_context(record, x)]
            located = [locate(record, answer) for answer in marked]
            tokens = [question.tokens_in(span) if span else [] for span, _ in located]
            each = [question.targets(run) for run in tokens]
            lost = [x for (x, _), row in zip(located, each, strict=True) if {*row} == {NO_ANSWER}]
            notes = {
                "questions": True,
                "repaired": any(was_wrong and span for span, was_wrong in located),
                "unclear": None in lost,
                "split": any(lost),
                "long": any(len(run) > options.max_answer_length for run in tokens),
                "none": not (answers or options.allow_no_answer),
            }
            for name in filter(notes.get, notes):
                counts[name] += 1
                places.setdefault(name, record.place)
            for window, fields in enumerate(question.fields):
                inside = (targets[window] for targets in each if targets[window] != NO_ANSWER)
                yield [*fields, next(inside, UNKNOWN if lost else NO_ANSWER)]

    store = TokenStore(examples(), [*[(length,)] * 3, (2,)], pads=[vocabulary.special("pad")])
    _log.info("%s: %d questions, in %d windows.", records, counts["questions"], len(store))
    for name, note in _NOTES.items():
        if counts[name]:
            _log.warning(f"{note}. The first is in %s.", counts[name], places[name])
    return store
