"""Tags in any of the usual schemes, and the entities that they mark. seqeval is imported late."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
UNNAMED = (OUTSIDE, "B-ENTITY", "I-ENTITY")  # for a model that has seen no data

_PREFIXED = re.compile(r"([BIESLU])[-_](.+)")
# For each place of a word in its entity, the prefixes that can stand for it, the best first.
_PREFIXES = {"alone": "SBI", "first": "BIS", "inside": "IBS", "last": "EIBS"}


class Entity(NamedTuple):
    """A run of words or of characters, `start:end`, and its type."""

    start: int
    end: int
    label: str


def _standard(tag: str) -> str:
    """Turns BILOU into IOBES. A tag with no prefix, such as a part of speech, is a whole entity."""
    if match := _PREFIXED.fullmatch(tag):
        return f"{match[1].translate(str.maketrans('LU', 'ES'))}-{match[2]}"
    return tag if tag == OUTSIDE else f"S-{tag}"


def entities_of(tags: Iterable[str]) -> list[Entity]:
    """Returns the runs of words that tags in IOB1, IOB2, IOBES or BILOU mark."""
    from seqeval.metrics.sequence_labeling import get_entities

    found = get_entities([_standard(tag) for tag in tags])
    return [Entity(first, last + 1, label) for label, first, last in found]


def tags_of(entities: Iterable[Entity], count: int) -> list[str]:
    """Returns the IOB2 tags of `count` words."""
    tags = [OUTSIDE] * count
    for start, end, label in entities:
        tags[start:end] = [f"B-{label}", *[f"I-{label}"] * (end - start - 1)]
    return tags


class TagSet:
    """A model's tags, in the order of its logits.

    Attributes:
        labels: The types of entity that they can mark.
    """

    def __init__(self, names: Sequence[str] | str | None) -> None:
        self.names = names.split(",") if isinstance(names, str) else list(names or UNNAMED)
        self._numbers = {_standard(name): number for number, name in enumerate(self.names)}
        if len(self._numbers) < len(self.names):
            raise ValueError(f"tag_names has a tag twice: {', '.join(self.names)}.")
        self.labels = {tag[2:] for tag in self._numbers if tag != OUTSIDE}

    @classmethod
    def for_labels(cls, labels: Iterable[str]) -> "TagSet":
        """Returns IOB2 tags for these types."""
        return cls([OUTSIDE, *(f"{prefix}-{x}" for x in sorted(labels) for prefix in "BI")])

    def numbers(self, entities: Iterable[Entity], count: int) -> list[int]:
        """Returns the number of each word's tag, or -1 outside entities if there is no `O`."""
        numbers = [self._numbers.get(OUTSIDE, -1)] * count
        for start, end, label in entities:
            places = ["first", *["inside"] * (end - start - 2), "last"]
            for word, place in enumerate(places if end - start > 1 else ["alone"], start):
                fitting = (f"{prefix}-{label}" for prefix in _PREFIXES[place] + "E")
                numbers[word] = next(self._numbers[x] for x in fitting if x in self._numbers)
        return numbers
