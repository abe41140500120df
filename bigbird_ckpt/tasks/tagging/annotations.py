"""A record's text and entities, whether it gives tokens with tags or a text with spans."""

import dataclasses
import itertools
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

from bigbird_ckpt.data.records import Record
from bigbird_ckpt.tasks.tagging.tags import Entity, Scheme, entities_of, scheme_of
from bigbird_ckpt.text.tokenization import Span

# For a span's start, end and type, the keys that annotation tools give them.
_SPAN_KEYS = (
    ("start", "start_offset"),
    ("end", "end_offset"),
    ("label", "labels", "type", "entity", "entity_group"),
)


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


def scheme_in(records: Iterable[Record], tag_names: Sequence[str] | None) -> Scheme:
    """Returns what the tags of a data set mean, which one record alone may not show."""
    return scheme_of(tag for record in records for tag in _tags(record, tag_names))


def entities_in(
    record: Record, text: Text, tag_names: Sequence[str] | None, scheme: Scheme | None = None
) -> list[Entity]:
    """Returns the characters of each entity, in order.

    Args:
        record: A record with tags or spans.
        text: What `text_of` gives for it.
        tag_names: The user's names for numbered tags. They must never be a model's.
        scheme: What `scheme_in` gives for its data set. Unset, the record's own tags decide.
    """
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
    runs = entities_of(_tags(record, tag_names), scheme)
    return [Entity(text.words[a][0], text.words[b - 1][1], label) for a, b, label in runs]


def _tags(record: Record, tag_names: Sequence[str] | None) -> list[str]:
    """The file's own names explain numbers, unless the user has renamed them one for one."""
    names = record.names_of_numbers("tags")
    if tag_names and (not names or (len(names) == len(tag_names) and {*names} != {*tag_names})):
        names = tag_names
    return [_tag(record, x, names) for x in _listed(record, "tags")] if _has_tags(record) else []


def _tag(record: Record, mark: Any, names: Sequence[str] | None) -> str:
    if isinstance(mark, str) and mark.strip() and not mark.strip().isdecimal():
        return mark.strip()
    if str(mark).strip().isdecimal() and int(mark) < len(names or ()):
        return (names or ())[int(mark)]
    raise record.error(
        f"the tag {reprlib.repr(mark)} has no name; write tags such as O and B-PER, or list the "
        "names of numbered ones, in the data's own order, in --tag_names."
    )


def _span(record: Record, mark: Any, text: str) -> Entity:
    parts = mark
    if isinstance(mark, dict):
        parts = [
            next((mark[x] for x in keys if mark.get(x) not in (None, "")), None)
            for keys in _SPAN_KEYS
        ]
        if isinstance(parts[2], list) and parts[2]:
            if len(parts[2]) > 1:
                raise record.error(f"a span has the labels {parts[2]}; keep one.")
            parts[2] = parts[2][0]
    if isinstance(parts, list | tuple):  # a data frame with gaps turns whole numbers into floats
        parts = [int(x) if isinstance(x, float) and x.is_integer() else x for x in parts]
    types = [type(x) for x in parts] if isinstance(parts, list | tuple) else []
    if types != [int, int, str] or not (0 <= parts[0] < parts[1] <= len(text) and parts[2].strip()):
        raise record.error(
            f"the span {reprlib.repr(mark)} needs a start and an end within the {len(text)} "
            "characters of the text, and a label."
        )
    entity = Entity(parts[0], parts[1], parts[2].strip())
    covered = text[entity.start : entity.end]
    if isinstance(mark, dict) and str(mark.get("text") or covered).strip() != covered.strip():
        raise record.error(
            f"the span of {mark['text']!r} covers {covered!r}; count characters from 0, with each "
            "emoji as one and each CRLF as two."
        )
    return entity
