"""Chooses the lengths that batches are padded to. Each costs a compilation."""

import functools
from collections.abc import Sequence

import numpy as np

from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.recompute.tiling.buckets import bucket_length

_SHORTEST, _LEAST_STEP, _PER_DOUBLING = 32, 16, 8
# Tokens times the squared width that take about as long as a compilation. Both grow with depth.
_WORTH_COMPILING = 2**31


@functools.lru_cache(maxsize=2**14)
def padded_length(tokens: int, longest: int, shortest: int, least_step: int, steps: int) -> int:
    """Rounds `tokens` up to a bucket from `shortest` on, or to `longest` if that is less.

    From one power of two to the next there are up to `steps` buckets, at least `least_step` apart.
    """
    power_below = 2 ** (tokens - 1).bit_length() // 2
    per_doubling = max(min(steps, power_below // least_step), 1)
    return min(bucket_length(tokens, shortest, per_doubling), longest)


class BatchLengths:
    """The lengths of inference, which take another only if that saves more time than it costs."""

    def __init__(self, settings: Settings) -> None:
        self._per_doubling = 1 if settings.policy.is_tiled else _PER_DOUBLING
        self._least_saving = _WORTH_COMPILING / settings.model.hidden_size**2
        self._lengths: set[int] = set()

    def holding(self, tokens: int) -> int:
        """Returns the least length for an example that `extend` has seen."""
        return min(length for length in self._lengths if length >= tokens)

    def extend(self, tokens: Sequence[int], longest: int, total: int) -> None:
        """Adds lengths up to `longest` for `total` examples, of which `tokens` are a sample."""
        bounds = longest, _SHORTEST, _LEAST_STEP
        self._lengths.add(padded_length(max(tokens), *bounds, 1))
        options = np.unique([padded_length(count, *bounds, self._per_doubling) for count in tokens])
        fits = np.array(tokens) <= options[:, None]
        while True:
            padded = np.array([self.holding(count) for count in tokens])
            savings = (fits * np.maximum(padded - options[:, None], 0)).mean(1) * total
            if savings.max() < self._least_saving:
                return
            self._lengths.add(int(options[savings.argmax()]))
