"""A document's words, and the windows of ids in which each word's first token is tagged."""

import bisect
import dataclasses
import logging
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.config.tasks import TaggingSettings
from bigbird_ckpt.data.examples import Ids
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.data.windows import Window, windows_over
from bigbird_ckpt.tasks.tagging import annotations
from bigbird_ckpt.tasks.tagging.tags import Entity, TagSet
from bigbird_ckpt.text.tokenization import Span
from bigbird_ckpt.text.vocabulary import Vocabulary

Value = TypeVar("Value")

_log = logging.getLogger(__name__)


def _is_mark(character: str) -> bool:
    """Accents, variation selectors and joiners belong to what stands before them."""
    return unicodedata.category(character) in ("Mn", "Mc", "Me") or character == "\u200d"


def _is_letter(character: str) -> bool:
    """Chinese and Japanese have no spaces, so there each token is a word."""
    is_wide = unicodedata.east_asian_width(character) == "W"
    return _is_mark(character) or (character.isalnum() and not is_wide)


def _words(text: str, spans: Iterable[Span]) -> list[Span]:
    """Joins the tokens that share a character, or that meet between two letters."""
    words: list[Span] = []
    for start, end in spans:
        if start == end:
            continue
        while end < len(text) and _is_mark(text[end]):
            end += 1
        last = words[-1][1] if words else -1
        if start < last or (
            start == last and _is_letter(text[start - 1]) and _is_letter(text[start])
        ):
            words[-1] = words[-1][0], max(end, last)
        else:
            words.append((start, end))
    return words


@dataclasses.dataclass(frozen=True)
class Document:
    """A text in windows.

    Attributes:
        firsts: For each word its first token, or None if the tokenizer drops all of it.
        framed: The ids of each window.
    """

    text: annotations.Text
    words: list[Span]
    firsts: list[int | None]
    windows: list[Window]
    framed: list[list[int]]

    @classmethod
    def of(
        cls, record: Record, vocabulary: Vocabulary, settings: Settings, options: TaggingSettings
    ) -> "Document":
        text = annotations.text_of(record)
        ids, spans = vocabulary.encode_with_offsets(text.characters)
        words = text.words or _words(text.characters, spans)
        visible = [index for index, (start, end) in enumerate(spans) if start < end]

        def first_token(word: Span) -> int | None:
            place = bisect.bisect_right(visible, word[0], key=lambda index: spans[index][1])
            is_inside = place < len(visible) and spans[visible[place]][0] < word[1]
            return visible[place] if is_inside else None

        try:
            room = settings.data.max_encoder_length - 2
            windows = windows_over(len(ids), room, options.window_overlap)
        except ValueError as error:
            raise record.error(str(error)) from error
        first, last = vocabulary.special("cls"), vocabulary.special("sep")
        framed = [[first, *ids[x.tokens.start : x.tokens.stop], last] for x in windows]
        return cls(text, words, [*map(first_token, words)], windows, framed)

    def in_words(self, entities: Iterable[Entity]) -> list[Entity]:
        """Turns characters into the words that they touch. A word goes to its first entity."""
        in_words: list[Entity] = []
        for start, end, label in entities:
            first = bisect.bisect_right(self.words, start, key=lambda word: word[1])
            first = max(first, in_words[-1].end if in_words else 0)
            if first < (last := bisect.bisect_left(self.words, end, key=lambda word: word[0])):
                in_words.append(Entity(first, last, label))
        return in_words

    def in_characters(self, entity: Entity) -> Entity:
        """Undoes `in_words`."""
        return Entity(self.words[entity.start][0], self.words[entity.end - 1][1], entity.label)

    def by_word(self, rows: Sequence[Sequence[Value]]) -> list[Value | None]:
        """Picks each word's value out of a row for each window."""
        values = [
            row[1 + token - window.tokens.start]
            for window, row in zip(self.windows, rows, strict=True)
            for token in window.central
        ]
        return [None if first is None else values[first] for first in self.firsts]

    def by_window(self, numbers: Sequence[int]) -> Iterator[list[int]]:
        """Yields each window's targets: 1 more than a word's number, or 0 for no target."""
        tagged = dict(zip(self.firsts, numbers, strict=True))
        for window in self.windows:
            yield [0, *((tagged.get(t, -1) + 1) * (t in window.central) for t in window.tokens)]


def given_tag_names(settings: Settings, options: TaggingSettings) -> list[str] | None:
    """Returns `tag_names` if the user gave them. A model's own order says nothing of the data's."""
    is_given = options.tag_names and "tag_names" in settings.given
    return TagSet(options.tag_names).names if is_given else None


def tokenize(
    records: Iterable[Record],
    vocabulary: Vocabulary,
    settings: Settings,
    options: TaggingSettings,
    tags: TagSet,
) -> TokenStore:
    """Encodes each window as ids and targets. Reports the spans that end inside a word."""
    documents, names = 0, given_tag_names(settings, options)
    scheme = annotations.scheme_in(records, names)
    inexact: list[str] = []

    def examples() -> Iterator[tuple[Ids, Ids]]:
        nonlocal documents
        for record in records:
            document, documents = Document.of(record, vocabulary, settings, options), documents + 1
            given = annotations.entities_in(record, document.text, names, scheme)
            if unknown := {entity.label for entity in given} - tags.labels:
                raise record.error(
                    f"the type {min(unknown)!r} is not among the tags {', '.join(tags.names)}; "
                    "add examples of it to the training data, or correct it here."
                )
            entities, text = document.in_words(given), document.text.characters
            kept = [text[a:b] for a, b, _ in map(document.in_characters, entities)]
            if not inexact and kept != [text[a:b].strip() for a, b, _ in given]:
                inexact.append(record.place)
            targets = document.by_window(tags.numbers(entities, len(document.words)))
            yield from zip(document.framed, targets, strict=True)

    shapes = [(settings.data.max_encoder_length,)] * 2
    store = TokenStore(examples(), shapes, pads=[vocabulary.special("pad")])
    _log.info("%s: %d documents, in %d windows.", records, documents, len(store))
    for place in inexact:
        _log.warning("Spans that split a word now cover all of it. The first is in %s.", place)
    return store
