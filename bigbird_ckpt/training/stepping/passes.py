"""Dividing a batch into the forward and backward passes of one step."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from bigbird_ckpt.config.settings import TOKENS_IN_A_PASS, Settings
from bigbird_ckpt.models.architecture import backbone_class
from bigbird_ckpt.recompute.runtime.internals import unconverted
from bigbird_ckpt.training.batch_lengths import padded_length
from bigbird_ckpt.training.task import Batch, Task

# Each length of a pass costs a compilation. That outweighs the padding that a second length between
# two powers of two would save, unless it saves `_LEAST_STEP` tokens.
_SHORTEST, _LEAST_STEP, _PER_DOUBLING = 64, 256, 2
_LIMITED_SHARES = (16, 4, 1)  # by which the whole length is divided under a memory limit


@dataclasses.dataclass(frozen=True)
class Pass:
    """Each device's rows for one pass, which start at row `first` of that device's batch.

    Documents that have an axis of windows stand for as many passes as those need.
    """

    parts: list[Batch]
    first: int

    @property
    def has_windows(self) -> bool:
        """Whether the token fields are (documents, windows, length)."""
        return self.parts[0][0].shape.rank == 3


@unconverted
def cuts_padding(settings: Settings) -> bool:
    """Tells whether a pass is only as long as its documents need."""
    return not backbone_class(settings.params, settings.model.has_decoder).skips_padding


def may_take_single_rows(settings: Settings) -> bool:
    """Tells whether each document of a batch may get a pass of its own length.

    A CPU computes tiles one by one, so it loses nothing by that. Several passes hold all the
    gradients at once, so under a memory limit only the planner divides a batch.
    """
    is_free = settings.optimizer.replicas == 1 and not settings.memory.memory_limit
    return cuts_padding(settings) and settings.is_tiled_on_cpu and is_free


def passes_of(task: Task, parts: Sequence[Batch]) -> list[Pass]:
    """Divides each device's batch by `micro_batch_size`, and cuts off padding that costs time.

    The result depends only on the batch and the settings, so a resumed run takes the same passes.
    """
    settings, rows = task.settings, len(parts[0][0])
    size, whole = settings.memory.micro_batch_size or rows, parts[0][0].shape[-1]
    size = settings.micro_batch_size if settings.data.has_long_documents else size
    lengths = [whole] * rows
    if cuts_padding(settings):  # which alone needs the ids on the host
        lengths = [needed_length(settings, row) for row in np.stack([x[0] for x in parts], 1)]
    is_uneven = min(lengths) < whole and size * max(lengths) > TOKENS_IN_A_PASS
    if is_uneven and may_take_single_rows(settings):
        size = 1

    def rows_from(part: Batch, first: int) -> Batch:
        length = max(lengths[first : first + size])
        fields = (x[first : first + size] for x in part)
        return tuple(x[..., :length] if i in task.token_fields else x for i, x in enumerate(fields))

    return [Pass([rows_from(x, first) for x in parts], first) for first in range(0, rows, size)]


def needed_length(settings: Settings, ids: np.ndarray) -> int:
    """Returns the length to which ids of any shape are cut along their last axis, as a pass is."""
    whole = ids.shape[-1]
    if not cuts_padding(settings):
        return whole
    tokens = int(((ids != settings.model.pad_id) * np.arange(1, whole + 1)).max())
    if settings.memory.memory_limit:
        return min([whole, *(n for n in lengths_under_limit(settings) if n >= tokens)])
    return _pass_length(tokens, whole)


def lengths_under_limit(settings: Settings) -> list[int]:
    """Picks a few of the usual lengths for a memory limit, which must foresee their programs."""
    whole = settings.data.max_encoder_length
    shares = (whole // share for share in _LIMITED_SHARES if cuts_padding(settings))
    return [_pass_length(tokens, whole) for tokens in shares if tokens >= _SHORTEST] or [whole]


def _pass_length(tokens: int, whole: int) -> int:
    return padded_length(tokens, whole, _SHORTEST, _LEAST_STEP, _PER_DOUBLING)
