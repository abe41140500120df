"""Turns whole documents into masked examples, differently in each epoch."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from bigbird_ckpt.data.examples import Draw, Examples
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.tasks.pretraining.features import Features, feature_shapes
from bigbird_ckpt.text.vocabulary import Vocabulary

# A longer run of pieces, as in a script without spaces, is no word: each piece stands alone.
MAX_WORD_PIECES = 32


@dataclasses.dataclass(frozen=True)
class Masking:
    """The flags that shape an example."""

    max_encoder_length: int
    masked_lm_prob: float
    max_predictions_per_seq: int
    use_nsp: bool = False

    def __post_init__(self) -> None:
        least = 5 if self.use_nsp else 3
        if self.max_encoder_length < least:
            raise ValueError(
                f"max_encoder_length is {self.max_encoder_length}; use {least} or more."
            )
        if not 0 < self.masked_lm_prob <= 1 or self.max_predictions_per_seq < 1:
            raise ValueError(
                f"masked_lm_prob is {self.masked_lm_prob} and max_predictions_per_seq "
                f"{self.max_predictions_per_seq}; the first must be above 0 and at most 1, and the "
                "second at least 1."
            )


class MaskedDocuments(Examples):
    """One example for each document: a random span of whole words, some of them masked.

    Args:
        documents: One field, with all of a document's ids, of which there is at least one.
    """

    def __init__(self, documents: TokenStore, vocabulary: Vocabulary, masking: Masking) -> None:
        self.shapes = feature_shapes(masking.max_encoder_length, masking.max_predictions_per_seq)
        self.pads = (vocabulary.special("pad"), *[0] * (len(self.shapes) - 1))
        self._cls, self._sep, self._mask = map(vocabulary.special, ("cls", "sep", "mask"))
        self.fingerprint = documents.fingerprint
        self._documents = documents
        self._masking = masking
        self._starts_word = np.array(vocabulary.word_starts())
        self._ordinary = np.array(vocabulary.ordinary_ids())
        if not len(self._ordinary):
            raise ValueError(
                f"The vocabulary has only {len(vocabulary)} pieces, all of them special; "
                "use a larger one."
            )
        if self._mask == vocabulary.special("pad"):
            raise ValueError(
                "The tokenizer has no token of its own for padding, so its mask token stands for "
                "that and cannot hide words; add a pad_token to the tokenizer and the model."
            )
        if masking.use_nsp and len(documents) < 2:
            raise ValueError("use_nsp needs at least two documents in each split; add some.")

    def __len__(self) -> int:
        return len(self._documents)

    def example(self, index: int, draw: Draw = ()) -> Features:
        # NumPy promises that RandomState, unlike Generator, draws the same in every version.
        rng = np.random.RandomState([len(draw), index, *draw])
        length = self._masking.max_encoder_length
        if self._masking.use_nsp:
            segments, label = self._pair(index, length - 3, rng)
        else:
            segments, label = [self._span(index, length - 2, rng)], 0
        ids, types, words = [self._cls], [0], list[range]()
        for number, segment in enumerate(segments):
            bounds = (self._bounds(segment, len(segment)) + len(ids)).tolist()
            words += map(range, bounds, bounds[1:])
            ids += [*segment.tolist(), self._sep]
            types += [number] * (len(segment) + 1)
        positions, shown = self._choose(words, rng), np.array(ids)
        hidden, fate = shown[positions], rng.random_sample(len(positions))
        random_ids = rng.choice(self._ordinary, len(positions))
        shown[positions] = np.select([fate < 0.8, fate < 0.9], [self._mask, random_ids], hidden)
        return Features(shown, types, positions, hidden, [1] * len(positions), [label])

    def _bounds(self, ids: np.ndarray, room: int) -> np.ndarray:
        """Returns where each word starts, and then the end. No word is longer than `room`."""
        starts = self._starts_word[ids]
        starts[0] = True
        sizes = np.diff(np.flatnonzero(starts), append=len(ids))
        longest = min(MAX_WORD_PIECES, self._masking.max_predictions_per_seq, room)
        return np.append(np.flatnonzero(starts | np.repeat(sizes > longest, sizes)), len(ids))

    def _span(self, index: int, room: int, rng: np.random.RandomState) -> np.ndarray:
        """Returns as many whole words as fit, from a random start. Any word can be among them."""
        [ids] = self._documents.example(index)
        bounds = self._bounds(ids, room)
        start = bounds[rng.randint(np.searchsorted(bounds, len(ids) - room) + 1)]
        return ids[start : bounds[np.searchsorted(bounds, start + room, "right") - 1]]

    def _pair(
        self, index: int, room: int, rng: np.random.RandomState
    ) -> tuple[list[np.ndarray], int]:
        """Cuts a span in two, and half of the time takes the second part from another document."""
        span = self._span(index, room, rng)
        cuts = self._bounds(span, len(span))[1:-1]
        if len(cuts):
            first, second = np.split(span, [rng.choice(cuts)])
            if rng.randint(2):
                return [first, second], 0
            size = len(second)
        else:
            first = span[: room - 1]
            size = room - len(first)
        other = (index + rng.randint(1, len(self))) % len(self)
        return [first, self._span(other, size, rng)], 1

    def _choose(self, words: Sequence[range], rng: np.random.RandomState) -> list[int]:
        """Returns the positions of random words that fit the budget, or of one if none does."""
        wanted = round(sum(map(len, words)) * self._masking.masked_lm_prob)
        budget = min(wanted, self._masking.max_predictions_per_seq)
        order, chosen = rng.permutation(len(words)), list[int]()
        for number in order:
            if len(chosen) + len(words[number]) <= budget:
                chosen += words[number]
        return sorted(chosen or words[order[0]])
