"""Watching a process that has a `memory_limit`, and acting before it gets there."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bigbird_ckpt.recompute.runtime import capacity, heap, library_pages
from bigbird_ckpt.recompute.runtime.capacity import MIB
from bigbird_ckpt.recompute.runtime.context_variables import holding
from bigbird_ckpt.recompute.runtime.memory import peak_memory, polling
from bigbird_ckpt.training import allocator

_log = logging.getLogger(__name__)
_INTERVAL = 0.005  # seconds
TIGHT, _TIGHTER, _TOO_CLOSE = 0.8, 0.9, 0.97  # shares of the limit
_UNPOOLED_FROM = 2**18  # bytes
_GROWTH = 16 * MIB  # since the last trimming, from which another is worth its time
_CURRENT: contextvars.ContextVar["Guard | None"] = contextvars.ContextVar("guard", default=None)


class Setting(NamedTuple):
    """Flags under which training is the same, and the bytes that a step should take."""

    flags: Mapping[str, Any]
    step_bytes: int


class Guard:
    """Keeps a run within its limit by what it measures.

    Once the process is near the limit, freed memory goes back to the system at once, and then the
    libraries' pages do. If a step would still come too close, or has, the run moves to the next of
    its settings.

    Args:
        limit: In bytes.
        settings: The one in use, and then ever leaner ones.
    """

    def __init__(self, limit: int, settings: Sequence[Setting]) -> None:
        self.limit, self._settings = limit, list(settings)
        self._allocation = contextlib.ExitStack()
        self._is_tight = self._has_stepped = False
        self._step_peak = self._trimmed_at = 0

    def _look(self) -> None:
        held = capacity.held_memory()
        self._step_peak = max(self._step_peak, held)
        self._trimmed_at = min(self._trimmed_at, held)
        if held > TIGHT * self.limit and held > self._trimmed_at + _GROWTH:
            if not self._is_tight:
                self._is_tight = True
                self._allocation.enter_context(allocator.unpooled(_UNPOOLED_FROM))
            heap.trim()
            if capacity.held_memory() > _TIGHTER * self.limit:
                library_pages.release()
            self._trimmed_at = capacity.held_memory()

    def leaner_flags(self) -> Mapping[str, Any] | None:
        """Call it before each step. Returns the flags to go on with, if they have to change."""
        current, most = self._settings[0], _TOO_CLOSE * self.limit
        if self._has_stepped:
            expected = self._step_peak
        else:
            heap.release()
            expected = capacity.held_memory() + current.step_bytes
        self._has_stepped, self._step_peak = True, 0
        if expected <= most or len(self._settings) == 1:
            return None
        del self._settings[0]
        while self._settings[1:] and expected - current.step_bytes + self._settings[0][1] > most:
            del self._settings[0]
        return self._settings[0].flags

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watches the process during the block, and warns if it passed the limit after all."""
        before = peak_memory()
        with holding(_CURRENT, self), self._allocation, polling(self._look, _INTERVAL):
            yield
        if (peak := peak_memory()) > max(self.limit, before):
            _log.warning(
                "The process took %s MiB at its peak, which is over --memory_limit. Give a lower "
                "limit, so that the run starts with leaner settings.",
                f"{peak / MIB:,.0f}",
            )


def current_guard() -> Guard | None:
    """Returns the guard that watches this run, if there is one."""
    return _CURRENT.get()
