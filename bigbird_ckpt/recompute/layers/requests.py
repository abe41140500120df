"""What the user asked of a model, and what follows from that for each stage of planning."""

import dataclasses

import keras

from bigbird_ckpt.recompute.blocks.finding import Rules
from bigbird_ckpt.recompute.layers.tiled_loss import LossTiling
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.tiling.tile_sizes import device

_HEAVY_OUTPUTS = 12  # Under a budget, outputs are worth tiling from this fraction of it.


def _paying_bytes() -> int:
    """Tiles pay for a tensor that is at least twice as large as a tile."""
    return 2 * device().filling_bytes


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user asked of a model.

    Attributes:
        policy: It treats all layers alike, or has a budget. If it is off, the planner is free.
        members: The names of the only layers to recompute, or None for all.
    """

    policy: RecomputePolicy
    members: tuple[str, ...] | None = None

    @property
    def least_tiled(self) -> int | None:
        """The bytes of a tensor from which tiles pay, or None if there are to be none."""
        return {"full": None, "tiled": 0}.get(self.policy.granularity, _paying_bytes())

    def rules(self, model: keras.Layer, is_eager: bool) -> Rules:
        """An eager step would have to record the user's code anew each time, which is slow."""
        inside = internals.sublayers(model)
        members = frozenset(id(x) for x in inside if x.name in (self.members or ()))
        return Rules(
            0 if self.policy.is_tiled else _paying_bytes(),  # These blocks suit "full" too.
            bool(self.policy.memory_budget) or not is_eager,
            None if self.members is None else members,
            is_eager=is_eager,
        )

    def loss_tiling(self, budget: int | None = None) -> LossTiling | None:
        """Says from which size the head and the loss run in tiles."""
        if self.least_tiled is None:
            return None
        least = 2 * self.least_tiled if budget is None else budget // _HEAVY_OUTPUTS
        return LossTiling(self.policy.tile_size, least)
