"""The options among which the planner chooses."""

from collections.abc import Iterator, Sequence

from bigbird_ckpt.recompute.policies.policy_options import Options


def mixes(counts: Sequence[int], lean: str, tile: int | None) -> Iterator[Options]:
    """The leanest layers come first: what the later ones keep is gone when their turn comes."""
    total, everywhere = sum(counts), {"granularity": lean, "tile_size": tile}
    yield everywhere
    for first in range(total):
        for second in range(total - first + 1):
            if first and not second and len(counts) == 1:
                yield everywhere | {"method": "block", "num_layers": first}
            elif second == total:
                yield {"granularity": "selective"}
            elif first or second:
                each = [lean] * first + ["selective"] * second + [None] * (total - first - second)
                yield {"granularity": each, "tile_size": tile if first else None}


def groupings(most: int, lean: str, tile: int | None) -> Iterator[Options]:
    """Lists groups up to three levels deep, for a stack of `most` layers."""
    everywhere: Options = {"granularity": lean, "tile_size": tile}
    for size in range(2, most):
        yield everywhere | {"method": "uniform", "num_layers": size}
        if lean == "full":
            yield everywhere | {"nested_groups": [size]}
        for inner in range(2, size // 2 + 1):
            if size % inner == 0:
                yield everywhere | {"nested_groups": [size, inner]}
                if inner >= 4:
                    yield everywhere | {"nested_groups": [size, inner, 2]}
