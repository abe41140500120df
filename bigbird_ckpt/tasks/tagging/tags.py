"""Tags in any of the usual schemes, and the entities that they mark."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

OUTSIDE = "O"
UNNAMED = (OUTSIDE, "B-ENTITY", "I-ENTITY")  # for a model that has seen no data

# For each tag as a data set or a model spells it, the same in IOBES, such as `B-PER`.
Scheme = Mapping[str, str]

_PREFIXED = re.compile(r"(?P<place>[BIESLUMW])[-_](?P<type>.+)")
_SPELLINGS = (  # each counts only if all of a data set's tags follow it
    re.compile(_PREFIXED.pattern, re.IGNORECASE),
    re.compile(r"(?P<type>.+)[-_](?P<place>[BIES])"),
    re.compile(r"(?P<place>[BIESLUMW])(?P<type>)", re.IGNORECASE),
)
_PLACES = str.maketrans("LUMW", "ESIS")  # last, unit, middle and whole
# For each place of a word in its entity, the prefixes that can stand for it, the best first.
_PREFIXES = {"alone": "SBI", "first": "BIS", "inside": "IBS", "last": "EIBS"}


class Entity(NamedTuple):
    """A run of words or of characters, `start:end`, and its type."""

    start: int
    end: int
    label: str


def scheme_of(tags: Iterable[str]) -> Scheme:
    """Works out what the tags of a data set or of a model mean, from all of them together.

    A tag that gives only a place, such as `B`, has the type ENTITY. Tags that give only a type
    run on from word to word if there is an `O`. Without one they are like parts of speech, and
    each marks one word.
    """
    spelled = set(tags)
    marks = spelled - {OUTSIDE, "o", "_", "-"}

    def standard(match: re.Match[str]) -> str:
        return f"{match['place'].upper().translate(_PLACES)}-{match['type'] or 'ENTITY'}"

    for spelling in _SPELLINGS:
        matches = [match for tag in marks if (match := spelling.fullmatch(tag))]
        if len(matches) == len(marks):
            return dict.fromkeys(spelled, OUTSIDE) | {x.string: standard(x) for x in matches}
    place = "I" if OUTSIDE in spelled else "S"
    scheme = {tag: tag if tag == OUTSIDE else f"{place}-{tag}" for tag in spelled}
    return scheme | {x.string: standard(x) for x in map(_PREFIXED.fullmatch, marks) if x}


def entities_of(tags: Iterable[str], scheme: Scheme | None = None) -> list[Entity]:
    """Returns the runs of words that tags mark. With no `scheme`, it is that of these tags."""
    tags = list(tags)
    scheme = scheme or scheme_of(tags)
    entities: list[Entity] = []
    open_label = None  # of the entity that the next word may continue
    for word, tag in enumerate(tags):
        place, _, label = (tag if tag == OUTSIDE else scheme[tag]).partition("-")
        if place in ("I", "E") and label == open_label:
            entities[-1] = entities[-1]._replace(end=word + 1)
        elif place != OUTSIDE:
            entities.append(Entity(word, word + 1, label))
        open_label = label if place in ("B", "I") else None
    return entities


def tags_of(entities: Iterable[Entity], count: int) -> list[str]:
    """Returns the IOB2 tags of `count` words."""
    tags = [OUTSIDE] * count
    for start, end, label in entities:
        tags[start:end] = [f"B-{label}", *[f"I-{label}"] * (end - start - 1)]
    return tags


class TagSet:
    """A model's tags, in the order of its logits.

    Attributes:
        scheme: What each of them means.
        labels: The types of entity that they can mark.
    """

    def __init__(self, names: Sequence[str] | str | None) -> None:
        self.names = names.split(",") if isinstance(names, str) else list(names or UNNAMED)
        self.scheme = scheme_of(self.names)
        self._numbers = {self.scheme[name]: number for number, name in enumerate(self.names)}
        if len(self._numbers) < len(self.names):
            raise ValueError(f"tag_names has a tag twice: {', '.join(self.names)}.")
        self.labels = {tag[2:] for tag in self._numbers if tag != OUTSIDE}

    @classmethod
    def for_labels(cls, labels: Iterable[str]) -> "TagSet":
        """Returns IOB2 tags for these types."""
        return cls([OUTSIDE, *(f"{prefix}-{x}" for x in sorted(labels) for prefix in "BI")])

    def order_in(self, other: "TagSet") -> list[int] | None:
        """Returns the number that `other` has for each tag, or None if its tags differ."""
        is_same = self._numbers.keys() == other._numbers.keys()
        return [other._numbers[tag] for tag in self._numbers] if is_same else None

    def numbers(self, entities: Iterable[Entity], count: int) -> list[int]:
        """Returns the number of each word's tag, or -1 outside entities if there is no `O`."""
        numbers = [self._numbers.get(OUTSIDE, -1)] * count
        for start, end, label in entities:
            places = ["first", *["inside"] * (end - start - 2), "last"]
            for word, place in enumerate(places if end - start > 1 else ["alone"], start):
                fitting = (f"{prefix}-{label}" for prefix in _PREFIXES[place] + "E")
                numbers[word] = next(self._numbers[x] for x in fitting if x in self._numbers)
        return numbers
