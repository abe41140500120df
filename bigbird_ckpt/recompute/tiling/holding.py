"""Choosing the tensors that a convolutional or recurrent network holds whole.

The search starts from holding all that may be worth it, and lets go of one after another, in the
order of what they save for their work. A second search starts from holding nothing, because a
tensor may save little until others have gone too. Under a budget, simulated annealing then tries to
improve on both.
"""

import heapq
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from bigbird_ckpt.recompute.graphs.computation import Value
from bigbird_ckpt.recompute.graphs.stages import Footprint
from bigbird_ckpt.recompute.tiling.footprints import Estimator, Part

_SLACK = 1.15  # of the work, for margins
_GRAIN = 1000  # A change counts as at least this fraction of the work or of the memory.
_MOST_TO_ADD = 64  # tensors; with more, the search from nothing would take too long
_TURNS, _HEAT = 5000, 0.04  # of annealing, and the share by which its first turns may lose
_WORK_WEIGHT, _EXCESS_WEIGHT = 0.1, 3  # of the allowed work, beside the logarithm of the peak


class _Saving(NamedTuple):
    """The choice to forget a part's results, or else not to hold them at all."""

    part: Part
    only_forgets: bool


class _Choice(NamedTuple):
    """Some savings, with what `Estimator.estimate` gives for them."""

    savings: frozenset[_Saving]
    step: Footprint
    norm: float


class Holding(NamedTuple):
    """The tensors that exist whole, those of them that are forgotten, and the step's peak."""

    held: set[Value]
    forgotten: set[Value]
    peak: float


class Search:
    """Finds the leanest choice that costs `repeats` more forward passes."""

    def __init__(self, estimator: Estimator, repeats: int) -> None:
        self._estimator, self._anneals = estimator, repeats > 1
        self._start = self._choice(())
        allowed = _SLACK * estimator.plain_work * (3 + repeats) / 3
        self._most_work = max(allowed, self._start.step.work, 1)

    def leanest(
        self, candidates: Collection[Value], forgettable: Callable[[Value], bool]
    ) -> Holding:
        """Chooses among the `candidates` for holding, and the tensors that may be forgotten."""
        estimator, start, made = self._estimator, self._start, self._estimator.makers.items()
        free = [_Saving(y, False) for x, y in made if x in candidates and estimator.may_go(x)]
        more = [_Saving(y, True) for x, y in made if estimator.may_forget(x) and forgettable(x)]
        paths = [self._path(start, free, self._saved), iter([nothing := self._choice(free)])]
        if len(free) <= _MOST_TO_ADD and math.isfinite(nothing.norm):
            paths.append(self._path(nothing, free, self._spared))
        best = self._best_of(*paths)
        if more:
            best = self._best_of(*(self._path(x, free + more, self._saved) for x in (best, start)))
            best = self._best_of(self._annealing(best, free + more)) if self._anneals else best
            best = self._best_of(self._path(best, free + more, self._improved))
        held = {x for x in candidates if (estimator.makers.get(x), False) not in best.savings}
        return Holding(held, {x for x, y in made if (y, True) in best.savings}, best.step.peak)

    def _choice(self, savings: Collection[_Saving]) -> _Choice:
        gone = {x.part for x in savings if not x.only_forgets}
        forgotten = {x.part for x in savings} - gone
        return _Choice(frozenset(savings), *self._estimator.estimate(gone, forgotten))

    def _saved(self, before: _Choice, after: _Choice) -> float:
        """Returns the memory that a change saves for its work."""
        more = max(after.step.work - before.step.work, 0) + self._estimator.plain_work / _GRAIN
        return (before.norm - after.norm) / more if after.step.work <= self._most_work else 0

    def _spared(self, before: _Choice, after: _Choice) -> float:
        """Returns the work that a change spares for its memory."""
        more = max(after.norm - before.norm, 0) + self._start.norm / _GRAIN
        return (before.step.work - after.step.work) / more

    def _badness(self, choice: _Choice) -> float:
        work = choice.step.work / self._most_work
        memory = math.log1p(4 * choice.step.peak + choice.norm)
        return memory + _WORK_WEIGHT * work + _EXCESS_WEIGHT * max(work - 1, 0)

    def _improved(self, before: _Choice, after: _Choice) -> float:
        return self._badness(before) - self._badness(after)

    def _best_of(self, *paths: Iterable[_Choice]) -> _Choice:
        allowed = (x for path in paths for x in path if x.step.work <= self._most_work)
        return min(allowed, key=self._badness)

    def _annealing(self, now: _Choice, free: list[_Saving]) -> Iterator[_Choice]:
        """Changes its mind on a few savings at a time, and at first even if that is a loss."""
        yield now
        chance = random.Random(0)
        for left in range(turns := min(_TURNS, len(free) ** 3), 0, -1):
            changed = set(chance.choices(free, k=chance.randint(1, 3)))
            loss = self._badness(after := self._choice(now.savings ^ changed)) - self._badness(now)
            if loss < _HEAT * left / turns * chance.expovariate(1):
                yield (now := after)

    def _path(
        self, now: _Choice, free: list[_Saving], gain: Callable[[_Choice, _Choice], float]
    ) -> Iterator[_Choice]:
        """Changes its mind on the saving with the most gain, again and again, while one gains.

        A gain seldom grows as others change, so each is worked out again only when it leads.
        """
        yield now
        left, has_changed = list(free), True
        while has_changed:
            pending = [
                (-gain(now, self._choice(now.savings ^ {x})), n, x) for n, x in enumerate(left)
            ]
            heapq.heapify(pending)
            has_changed = False
            while pending and pending[0][0] < 0:
                _, number, saving = heapq.heappop(pending)
                ratio = gain(now, after := self._choice(now.savings ^ {saving}))
                if ratio > 0 and (not pending or ratio >= -pending[0][0]):
                    left.remove(saving)
                    yield (now := after)
                    has_changed = True
                else:
                    heapq.heappush(pending, (-ratio, number, saving))
