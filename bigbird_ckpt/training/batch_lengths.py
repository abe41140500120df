"""Chooses the lengths that batches are padded to in inference. Each costs a compilation."""

from collections.abc import Sequence

import numpy as np

from bigbird_ckpt.config.settings import Settings

_SHORTEST, _MULTIPLE, _PER_DOUBLING = 32, 16, 8
# Tokens times the squared width that take about as long as a compilation. Both grow with depth.
_WORTH_COMPILING = 2**31


class BatchLengths:
    """A set of lengths, which takes another only if that saves more time than it costs."""

    def __init__(self, settings: Settings) -> None:
        self._per_doubling = 1 if settings.policy.is_tiled else _PER_DOUBLING
        self._least_saving = _WORTH_COMPILING / settings.model.hidden_size**2
        self._lengths: set[int] = set()

    def holding(self, tokens: int) -> int:
        """Returns the least length for an example that `extend` has seen."""
        return min(length for length in self._lengths if length >= tokens)

    def extend(self, tokens: Sequence[int], longest: int, total: int) -> None:
        """Adds lengths up to `longest` for `total` examples, of which `tokens` are a sample."""
        self._lengths.add(_rounded_up(max(tokens), 1, longest))
        options = np.unique([_rounded_up(count, self._per_doubling, longest) for count in tokens])
        fits = np.array(tokens) <= options[:, None]
        while True:
            padded = np.array([self.holding(count) for count in tokens])
            savings = (fits * np.maximum(padded - options[:, None], 0)).mean(1) * total
            if savings.max() < self._least_saving:
                return
            self._lengths.add(int(options[savings.argmax()]))


def _rounded_up(tokens: int, per_doubling: int, longest: int) -> int:
    """Rounds to one of `per_doubling` even steps from one power of two to the next."""
    tokens = max(tokens, _SHORTEST)
    step = max(2 ** (tokens - 1).bit_length() // (2 * per_doubling), _MULTIPLE)
    return min(-(-tokens // step) * step, longest)
