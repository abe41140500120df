"""Overlapping windows over a document that is longer than a model reads."""

import dataclasses
import itertools

_USUAL_OVERLAP = 128  # tokens


@dataclasses.dataclass(frozen=True)
class Window:
    """A run of a document's tokens.

    Attributes:
        tokens: Those that the model reads.
        own: Those that lie further from an edge here than in any other window. Each token is the
            own one of exactly one window.
    """

    tokens: range
    own: range


def windows_over(count: int, size: int, overlap: int | None) -> list[Window]:
    """Covers `count` tokens. Unset, `overlap` is 128 tokens, or a quarter of a smaller window."""
    overlap = min(_USUAL_OVERLAP, size // 4) if overlap is None else overlap
    if overlap >= size:
        raise ValueError(
            f"a window has room for {max(size, 0)} tokens of the document, of which {overlap} "
            "would overlap; raise --max_encoder_length, or lower --window_overlap."
        )
    starts = range(0, max(count - overlap, 1), size - overlap)
    borders = [0, *(start + overlap // 2 for start in starts[1:]), count]
    return [
        Window(range(start, min(start + size, count)), range(*own))
        for start, own in zip(starts, itertools.pairwise(borders), strict=True)
    ]
