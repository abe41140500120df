"""Finding the fastest schedule of a step's blocks within a size, by dynamic programming.

Each block gets a plan of its own, and groups may lie anywhere and inside each other. The recurrence
is that of Rotor (Beaumont et al., 2019), with a choice of plans for each block.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from bigbird_ckpt.recompute.blocks.schedule import Group, LayerPlan, Node, Step
from bigbird_ckpt.recompute.blocks.selective import POINTWISE
from bigbird_ckpt.recompute.planning.cost_model import (
    IMPOSSIBLE,
    BlockCosts,
    Prediction,
    Workload,
    predict,
    total_size,
)
from bigbird_ckpt.recompute.tiling.tile_sizes import device

Schedule = tuple[Node, ...]
_Option = tuple[LayerPlan | None, np.ndarray, float, int]

_LEVELS = 1200  # into which memory is divided
_LARGEST_GROUP = 32
_HEAVY = 3  # a block is worth compiling in tiles if it alone takes this fraction of the memory
_PLAIN, _FULL = LayerPlan(), LayerPlan("full")


def _plans(block: BlockCosts, size: float) -> list[LayerPlan]:
    """Lists the plans that are worth measuring for a block, in a step of `size` bytes."""
    plans = [_PLAIN, _FULL]
    if block.has_sublayers:
        plans.append(LayerPlan("selective", modules=(POINTWISE,)))
        plans += [LayerPlan("selective", modules=("core_attn",))] * block.attends

    def is_heavy() -> bool:
        return _HEAVY * min(block.under(plan).peak for plan in plans) > size

    smaller = [LayerPlan("full", micro_batch_size=block.batch // n) for n in (4, 16)]
    for plan in (
        *[LayerPlan("tiled")] * block.has_products,
        *(plan for plan in smaller if plan.micro_batch_size),
        *[LayerPlan("full", micro_batch_size=1)] * (block.batch > 1),
        *[LayerPlan("tiled", device().rows // 4)] * block.has_products,
    ):
        plans += [plan] * is_heavy()
    return [plan for plan in plans if block.under(plan) is not IMPOSSIBLE]


class _Table:
    """The least time of each run of blocks, for each amount of memory up to `most` bytes."""

    def __init__(self, workload: Workload, plans: list[list[LayerPlan]], most: float) -> None:
        self._workload, self._plans, self._unit = workload, plans, max(most, 1) / _LEVELS
        self._count = len(workload.blocks)
        self._options = functools.lru_cache(256)(self._first_nodes)
        self._group_costs = functools.cache(self._costs_of_group)
        self._times: dict[tuple[int, int | None], np.ndarray] = {}
        for first in reversed(range(self._count)):
            for last in (*self._group_ends(first, self._count), None):
                times = [self._time(option, last) for option in self._options(first, last)]
                self._times[first, last] = np.minimum.reduce(times)

    def _from(self, size: float, seconds: float = 0) -> np.ndarray:
        return np.where(np.arange(_LEVELS + 1) >= size / self._unit, seconds, np.inf)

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
        for plan in self._plans[first]:
            cost, inputs = block.under(plan), block.bytes_of("inputs")
            running = inputs + self._workload.working_bytes(first, plan)
            running += self._workload.waiting_bytes(first, last)
            size = max(block.bytes_of("before"), block.bytes_of("around") + running)
            # Whatever the clock says, recomputing is never taken for a gain.
            seconds = max(cost.seconds, block.under(_PLAIN).seconds * (1 + 0.01 * (plan != _PLAIN)))
            options.append((plan, self._from(size, seconds), inputs + cost.kept, first))
        for end in self._group_ends(first, self._count if last is None else last)[1:]:
            again, kept, _ = self._group_costs(first, end)
            times = self._beside(self._replay_bytes(first, end, last), self._times[first, end])
            options.append((None, times + again, kept, end))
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


def fastest_schedule(workload: Workload, size: float) -> Prediction[Schedule]:
    """Returns the fastest schedule predicted to stay within `size` bytes, or else the leanest."""

    def predicted(nodes: Schedule) -> Prediction[Schedule]:
        return predict(workload, nodes, nodes)

    best = predicted(tuple(Step(index, _PLAIN) for index in range(len(workload.blocks))))
    if best.memory <= size:
        return best
    room = size + workload.gradients
    plans = [_plans(block, room) for block in workload.blocks]
    table = _Table(workload, plans, room)
    if (lowest := table.lowest_level()) is not None:
        for level in range(_LEVELS, lowest - 1, -3):  # Sizes were rounded to levels.
            if (within := predicted(table.schedule(level))).memory <= size:
                return within
    for _ in range(2):  # The second table has finer levels.
        table = _Table(workload, plans, 1.05 * (best.memory + workload.gradients))
        if (lowest := table.lowest_level()) is not None:
            leanest = predicted(table.schedule(lowest))
            best = min(best, leanest, key=lambda prediction: prediction.memory)
    return best


def with_possible_groups(workload: Workload, trace: Callable[[Schedule], object]) -> Workload:
    """Returns the workload, without groups of looped blocks if the step cannot be traced with them.

    Within such a group a block returns only a placeholder, and no graph shows whether the calling
    code looks at it, as it would to read a shape.
    """
    runs: list[list[Step]] = []
    for index, block in enumerate(workload.blocks):
        pair = workload.blocks[index - 1 : index + 1] if block.is_looped and block.joins else ()
        if not pair or any(member.under(_FULL) is IMPOSSIBLE for member in pair):
            runs.append([])
        runs[-1].append(Step(index, _PLAIN))
    try:
        if len(runs) < len(workload.blocks):
            trace(tuple(Group(tuple(run)) if run[1:] else run[0] for run in runs))
    except Exception:  # The step is the user's code, and it was traced without groups.
        apart = [dataclasses.replace(b, joins=b.joins and not b.is_looped) for b in workload.blocks]
        return dataclasses.replace(workload, blocks=apart)
    return workload
