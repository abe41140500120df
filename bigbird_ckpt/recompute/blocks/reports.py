"""Saying what was done with each block that was to be tiled."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator

from bigbird_ckpt.recompute.graphs.stages import Stages


@dataclasses.dataclass(frozen=True)
class BlockReport:
    """What was done with one block when it last ran in training.

    Attributes:
        name: The block's layer, or its first and last.
        granularity: "tiled", or "full" if the block was recomputed whole. It is None for a head and
            a loss that ran as they do without recomputation, and "parts" for a block that cannot
            be replayed, so that only the blocks inside it are recomputed.
        attentions: How many attention computations ran in tiles.
        reason: Why it was not tiled, or what it holds whole although it was. Empty if neither.
        stages: The loops of a block that was traced and tiled.
    """

    name: str
    granularity: str | None
    attentions: int = 0
    reason: str = ""
    stages: Stages | None = dataclasses.field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        if self.granularity is None:
            return f"{self.name}: not tiled, because {self.reason}."
        if self.granularity == "parts":
            return f"{self.name}: only the blocks inside it are recomputed, because {self.reason}."
        if self.granularity == "full":
            return f"{self.name}: recomputed whole, because {self.reason}."
        count = f"{self.attentions or 'no'} attention{'s' * (self.attentions > 1)}"
        return f"{self.name}: tiled, with {count}. {self.reason}".strip()


_REPORTS: weakref.WeakKeyDictionary[object, dict[str, BlockReport]] = weakref.WeakKeyDictionary()


def block_reports(owner: object) -> dict[str, BlockReport]:
    """Returns, by name, the reports on the blocks that this layer or function has run."""
    return _REPORTS.setdefault(owner, {})


@contextlib.contextmanager
def reports_kept() -> Iterator[None]:
    """Puts all reports back as they were, after a block in which layers run only for trial."""
    before = {owner: dict(reports) for owner, reports in _REPORTS.items()}
    try:
        yield
    finally:
        _REPORTS.clear()
        _REPORTS.update(before)
