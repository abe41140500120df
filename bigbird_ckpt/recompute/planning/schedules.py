"""The third stage, scheduling: the fastest way to run a step's blocks within a size.

Each block gets a plan of its own, and groups may lie anywhere and inside each other. The recurrence
is that of Rotor (Beaumont et al., 2019), with a choice of plans for each block.
"""

import dataclasses
import functools

import numpy as np

from bigbird_ckpt.recompute.blocks.schedule import Group, LayerPlan, Node, Step
from bigbird_ckpt.recompute.planning.cost_model import (
    BlockCosts,
    Prediction,
    Workload,
    as_run,
    predict,
    total_size,
)
from bigbird_ckpt.recompute.tiling.spatial_stages import Kept, SpatialTiling
from bigbird_ckpt.recompute.tiling.tile_sizes import device

Schedule = tuple[Node, ...]
_Option = tuple[LayerPlan | None, np.ndarray, float, int]

_LEVELS = 1200  # into which memory is divided
_TICKS = 10**9  # into which the time of the plain blocks is divided
_LARGEST_GROUP = 32
_HEAVY = 3  # a block is worth compiling in tiles if it alone takes this fraction of the memory
_NEARLY, NEGLIGIBLE = 1.02, 2**20  # a ratio of memory, and bytes
_REPEATS = 1, 2, 4, 8, 16, 32  # the further forward passes that tiles of space may cost
_PLAIN, _FULL = LayerPlan(), LayerPlan("full")


@dataclasses.dataclass(frozen=True)
class Constraints:
    """What the search may choose.

    Attributes:
        granularity: "full" allows no tiles, "tiled" takes them wherever they do no harm, and None
            leaves that to the search.
        repeats_once: Whether no block may run more than twice, nor on parts of its batch.
        plain_share: A block may stay plain outside a group only if it takes no more than this share
            of the plain step's memory. None allows that to all.
    """

    granularity: str | None = None
    tile_size: int | None = None
    repeats_once: bool = False
    plain_share: float | None = None

    def plans(self, block: BlockCosts, size: float, enough: float) -> list[LayerPlan]:
        """Lists the plans that are worth a look for a block, in a step of `size` bytes.

        Tiles of space are slow to search for, so none are listed beyond a peak of `enough`.
        """
        plans, tiled = [_PLAIN, _FULL], LayerPlan("tiled", self.tile_size)
        may_tile = block.may_tile and self.granularity != "full"
        if may_tile and (shapes := block.spatial_shapes) is not None:
            for repeats in _REPEATS[:1] if self.repeats_once else _REPEATS:
                if min(block.under(plan).peak for plan in plans) > enough:
                    space = SpatialTiling(repeats, Kept.CHOSEN, shapes)
                    plans.append(dataclasses.replace(tiled, space=space))
            return [plan for plan in plans if block.under(plan).follows_plan]
        is_asked_for = may_tile and self.granularity == "tiled"
        if is_asked_for and block.under(tiled).peak <= block.under(_PLAIN).peak + NEGLIGIBLE:
            return [tiled]
        leaner = [tiled] if may_tile else []
        if not self.repeats_once:
            sizes = dict.fromkeys(max(block.batch // n, 1) for n in (4, 16, block.batch))
            leaner += [
                LayerPlan("full", micro_batch_size=n)
                for n in sizes
                if n < block.batch and not block.normalizes
            ]
            leaner += [LayerPlan("tiled", device().rows // 4)] if may_tile else []
        for plan in leaner:
            if _HEAVY * min(block.under(other).peak for other in plans) > size:
                plans.append(plan)
        return [plan for plan in plans if block.under(plan).follows_plan]


class _Table:
    """The least time of each run of blocks, for each amount of memory up to `most` bytes."""

    def __init__(
        self,
        workload: Workload,
        constraints: Constraints,
        plans: list[list[LayerPlan]],
        most: float,
    ) -> None:
        self._workload, self._constraints, self._plans = workload, constraints, plans
        self._unit, share = max(most, 1) / _LEVELS, constraints.plain_share
        self._most_plain = np.inf if share is None else share * plain_schedule(workload).memory
        self._count = len(workload.blocks)
        self._tick = (sum(block.under(_PLAIN).seconds for block in workload.blocks) or 1) / _TICKS
        self._options = functools.lru_cache(256)(self._first_nodes)
        self._group_costs = functools.cache(self._costs_of_group)
        self._times: dict[tuple[int, int | None], np.ndarray] = {}
        for first in reversed(range(self._count)):
            for last in (*self._group_ends(first, self._count), None):
                times = [self._time(option, last) for option in self._options(first, last)]
                self._times[first, last] = np.minimum.reduce([self._from(np.inf), *times])

    def _ticks(self, seconds: float) -> float:
        """Whole numbers add up exactly, so equal times tie however fast the machine is."""
        return np.rint(seconds / self._tick)

    def _from(self, size: float, seconds: float = 0) -> np.ndarray:
        return np.where(np.arange(_LEVELS + 1) >= size / self._unit, self._ticks(seconds), np.inf)

    def _group_ends(self, first: int, stop: int) -> list[int]:
        """Lists the blocks up to which a group from `first` can reach, itself included."""
        ends = [first]
        for last in range(first + 1, min(first + _LARGEST_GROUP, stop)):
            is_replayable = _FULL in self._plans[last] and _FULL in self._plans[last - 1]
            if not (self._workload.blocks[last].joins and is_replayable):
                break
            ends.append(last)
        return ends

    def _costs_of_group(self, first: int, last: int) -> tuple[float, int, int]:
        """Returns the time of a group's replay, and the bytes that it keeps and copies."""
        workload = self._workload
        kept, copied = workload.kept_by_group(first, last), workload.copied_by_group(first, last)
        return workload.replay_seconds(first, last), total_size(kept), total_size(copied)

    def _replay_bytes(self, first: int, end: int, last: int | None) -> int:
        """Returns what is held beside a group's blocks, inside a group that ends at `last`."""
        _, _, copied = self._group_costs(first, end)
        return copied + self._workload.waiting_bytes(end, last)

    def _first_nodes(self, first: int, last: int | None) -> list[_Option]:
        """Lists the ways to begin: a plan or None for a group, its times, what it keeps, its end.

        `last` ends the group that the blocks are in, or is None outside all groups.
        """
        block = self._workload.blocks[first]
        options: list[_Option] = []
        is_innermost = self._constraints.repeats_once and last is not None
        plans = [plan for plan in self._plans[first] if plan == _PLAIN or not is_innermost]
        if block.incoming and block.under(_PLAIN).peak > self._most_plain and last is None:
            plans = [plan for plan in plans if plan != _PLAIN] or plans
        for plan in plans:
            run = as_run(plan, last is not None)
            running = block.bytes_of("inputs") + self._workload.working_bytes(first, run)
            running += self._workload.waiting_bytes(first, last)
            size = max(block.bytes_of("before"), block.bytes_of("around") + running)
            # Whatever the clock says, recomputing is never taken for a gain.
            seconds = max(
                block.under(plan).seconds,
                block.under(_PLAIN).seconds * (1 + 0.01 * (plan != _PLAIN)),
            )
            kept = self._workload.kept_by_block(first, run)
            options.append((plan, self._from(size, seconds), kept, first))
        stop = first if is_innermost else self._count if last is None else last
        for end in self._group_ends(first, stop)[1:]:
            again, kept, _ = self._group_costs(first, end)
            times = self._beside(self._replay_bytes(first, end, last), self._times[first, end])
            options.append((None, times + self._ticks(again), kept, end))
        return options

    def _rest(self, first: int, last: int | None) -> np.ndarray:
        if last is not None and first > last:
            return self._from(0)
        if first == self._count:
            return self._from(total_size(self._workload.head))
        return self._times[first, last]

    def _time(self, option: _Option, last: int | None) -> np.ndarray:
        _, times, kept, end = option
        return times + self._beside(kept, self._rest(end + 1, last))

    def _beside(self, size: float, times: np.ndarray) -> np.ndarray:
        """Returns the times for each amount of memory if `size` bytes of it are taken."""
        shift = min(round(size / self._unit), _LEVELS + 1)
        return np.concatenate([np.full(shift, np.inf), times])[: _LEVELS + 1]

    def lowest_level(self) -> int | None:
        """Returns the least memory, in levels, in which all blocks can run."""
        levels = np.flatnonzero(np.isfinite(self._rest(0, None)))
        return int(levels[0]) if len(levels) else None

    def schedule(self, level: int, first: int = 0, last: int | None = None) -> Schedule:
        """Returns the fastest nodes for a run of blocks that has this much memory."""
        nodes: list[Node] = []
        while first <= (self._count - 1 if last is None else last):
            options = self._options(first, last)
            plan, _, kept, end = min(options, key=lambda x: self._time(x, last)[level])
            inner = level - round(self._replay_bytes(first, end, last) / self._unit)
            nodes.append(Step(first, plan) if plan else Group(self.schedule(inner, first, end)))
            first, level = end + 1, level - round(kept / self._unit)
        return tuple(nodes)


def plain_schedule(workload: Workload) -> Prediction[Schedule]:
    """Predicts the step in which nothing is recomputed."""
    nodes = tuple(Step(index, _PLAIN) for index in range(len(workload.blocks)))
    return predict(workload, nodes, nodes)


def fastest_schedule(
    workload: Workload, size: float, constraints: Constraints | None = None
) -> Prediction[Schedule]:
    """Returns the fastest schedule predicted to stay within `size` bytes, or else the leanest."""

    def predicted(nodes: Schedule) -> Prediction[Schedule]:
        return predict(workload, nodes, nodes)

    constraints, plain = constraints or Constraints(), plain_schedule(workload)
    is_forced = constraints.plain_share is not None or constraints.granularity == "tiled"
    if not workload.blocks or (plain.memory <= size and not is_forced):
        return plain
    room = size + workload.gradients
    first, *others = workload.blocks
    enough = size / 2 if others else room - first.bytes_of("around") - first.bytes_of("inputs")
    plans = [constraints.plans(block, size, enough) for block in workload.blocks]
    table = _Table(workload, constraints, plans, room)
    if (lowest := table.lowest_level()) is not None:
        for level in range(_LEVELS, lowest - 1, -3):  # Sizes were rounded to levels.
            if (within := predicted(table.schedule(level))).memory <= size:
                return within
    found = [] if is_forced else [plain]
    most: float = 2 * (plain.memory + workload.gradients) + NEGLIGIBLE * len(plans) * is_forced
    for _ in range(3):  # Each table has finer levels than the one before.
        table = _Table(workload, constraints, plans, most)
        if (lowest := table.lowest_level()) is not None:
            found.append(predicted(table.schedule(lowest)))
            most = 1.05 * (found[-1].memory + workload.gradients)
    return min(found or [plain], key=lambda prediction: prediction.memory)


def leanest_schedule(workload: Workload, constraints: Constraints) -> Prediction[Schedule]:
    """Returns the fastest of the schedules that take nearly as little memory as any."""
    leanest = fastest_schedule(workload, 0, constraints)
    near = fastest_schedule(workload, _NEARLY * leanest.memory, constraints)
    return near if near.memory <= _NEARLY * leanest.memory else leanest
