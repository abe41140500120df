"""Exact match and F1 as SQuAD defines them (Rajpurkar et al., 2016)."""

import collections
import re
import string
from collections.abc import Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _words(text: str) -> list[str]:
    return re.sub(r"\b(an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _overlap(ours: list[str], theirs: list[str]) -> float:
    shared = (collections.Counter(ours) & collections.Counter(theirs)).total()
    return 2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1.0


def exact_match_and_f1(answer: str, references: Sequence[str]) -> tuple[float, float]:
    """Returns both from 0 to 100, against the best reference. With none, only "" is right."""
    ours, wanted = _words(answer), [x for x in map(_words, references) if x] or [[]]
    return 100.0 * (ours in wanted), 100 * max(_overlap(ours, theirs) for theirs in wanted)
