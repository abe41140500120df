"""A record's text and entities, whether it gives tokens with tags or a text with spans."""

import dataclasses
import itertools
import reprlib
from collections.abc import Sequence
from typing import Any

from bigbird_ckpt.data.records import Record
from bigbird_ckpt.tagging.tags import Entity, entities_of
from bigbird_ckpt.text.tokenization import Span

_LABEL_KEYS = ("label", "type", "entity", "entity_group")


@dataclasses.dataclass(frozen=True)
class Text:
    """A document's characters, and those of each word if the file gave tokens."""

    characters: str
    words: list[Span] | None = None


def _listed(record: Record, name: str) -> list[Any]:
    """A table's cell may also have its items between spaces."""
    value = record.nested(name)
    value = value.split() if isinstance(value, str) else [] if value is None else value
    if not isinstance(value, list):
        raise record.error(f"{record.column(name)!r} is {record.shown(name)}; it must be a list.")
    return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in value]


def _has_tags(record: Record) -> bool:
    """Tells whether the record is marked with tags, and not with spans or not at all."""
    marks = _listed(record, "tags") if "tags" in record.columns else []
    return bool(marks) and not isinstance(marks[0], dict | list | tuple)


def text_of(record: Record) -> Text:
    """Tokens are joined with spaces. A record that has a text too uses that, unless it has tags."""
    has_tags = _has_tags(record)
    name = "tokens" if has_tags and record.has("tokens") else "text"
    value = record.value(name)
    is_tokens = record.has("tokens") and value == record.value("tokens")
    if not (has_tags or is_tokens or isinstance(value, list)):
        return Text(record.text(name))
    tokens = _listed(record, name)
    if not (tokens and all(isinstance(token, str) for token in tokens)):
        raise record.error(f"the tokens are {record.shown(name)}; give one string or more.")
    joined = Record([(name, " ".join(tokens))], record.place).text(name)
    ends = itertools.accumulate(len(token) + 1 for token in tokens)
    return Text(joined, [(end - 1 - len(x), end - 1) for x, end in zip(tokens, ends, strict=True)])


def entities_in(record: Record, text: Text, tag_names: Sequence[str] | None) -> list[Entity]:
    """Returns the characters of each entity, in order. `tag_names` explain numbered tags."""
    marks = _listed(record, "tags")
    if not _has_tags(record):
        entities = sorted(_span(record, mark, text.characters) for mark in marks)
        for first, second in itertools.pairwise(entities):
            if second.start < first.end:
                raise record.error(f"the spans {[*first]} and {[*second]} overlap; keep one.")
        return entities
    assert text.words is not None
    if len(marks) != len(text.words):
        raise record.error(f"it has {len(text.words)} tokens but {len(marks)} tags; give each one.")
    found = entities_of(_tag(record, mark, tag_names) for mark in marks)
    return [Entity(text.words[a][0], text.words[b - 1][1], label) for a, b, label in found]


def _tag(record: Record, mark: Any, names: Sequence[str] | None) -> str:
    if isinstance(mark, str) and mark.strip() and not mark.strip().isdecimal():
        return mark.strip()
    if str(mark).strip().isdecimal() and int(mark) < len(names or ()):
        return (names or ())[int(mark)]
    raise record.error(
        f"the tag {reprlib.repr(mark)} has no name; write tags such as O and B-PER, or list the "
        "names of numbered ones in --tag_names."
    )


def _span(record: Record, mark: Any, text: str) -> Entity:
    parts = mark
    if isinstance(mark, dict):
        label = next((mark[key] for key in _LABEL_KEYS if mark.get(key)), None)
        parts = [mark.get("start"), mark.get("end"), label]
    types = [type(x) for x in parts] if isinstance(parts, list | tuple) else []
    if types != [int, int, str] or not (0 <= parts[0] < parts[1] <= len(text) and parts[2].strip()):
        raise record.error(
            f"the span {reprlib.repr(mark)} needs a start and an end within the {len(text)} "
            "characters of the text, and a label."
        )
    entity = Entity(parts[0], parts[1], parts[2].strip())
    found = text[entity.start : entity.end]
    if isinstance(mark, dict) and str(mark.get("text") or found).strip() != found.strip():
        raise record.error(
            f"the span of {mark['text']!r} covers {found!r}; count characters from 0, with each "
            "emoji as one and each CRLF as two."
        )
    return entity
