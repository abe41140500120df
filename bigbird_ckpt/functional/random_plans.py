"""The tables of random key blocks. They equal upstream's, on which its checkpoints depend."""

import functools

import numpy as np

PAPER_LENGTHS = (1024, 2048, 3072, 4096)
NO_BLOCK = -1


class _Shortfall(Exception):
    """A query block has too few blocks to choose from."""


@functools.lru_cache(maxsize=256)
def random_blocks(
    length: int, block_size: int, heads: int, count: int, seed: int
) -> np.ndarray | None:
    """Returns int32 (heads, blocks - 2, count), or None if there are too few blocks for one.

    Row j lists the random key blocks of query block j + 1. Where the paper's plan cannot be
    drawn at one of its lengths, the general plan stands in.
    """
    blocks = length // block_size
    plans = [_paper_plan] if length in PAPER_LENGTHS else []
    for plan in [*plans, _general_plan] if blocks >= 4 else []:
        try:
            table = plan(np.random.RandomState(seed), blocks, block_size, heads, count)
        except _Shortfall:
            continue
        if (table < blocks).all():
            table.flags.writeable = False
            return table
    return None


def _first(candidates: list[int], count: int) -> list[int]:
    if len(candidates) == 1:
        return candidates * count
    if len(candidates) < count:
        raise _Shortfall
    return candidates[:count]


def _paper_plan(
    rng: np.random.RandomState, blocks: int, block_size: int, heads: int, count: int
) -> np.ndarray:
    drawn = 4096 // block_size
    highest = 1024 // block_size - 1 if block_size < 512 else drawn - 2
    table = np.zeros((heads, drawn - 2, count), np.int32)
    pool = np.arange(1, highest + 1)
    for head in range(heads):
        for query in range(1, drawn - 1):
            allowed = pool if query >= drawn - 3 else pool[abs(pool - query) > 1]
            table[head, query - 1] = _first(rng.permutation(allowed).tolist(), count)
    return table[:, : blocks - 2]


def _general_plan(
    rng: np.random.RandomState, blocks: int, block_size: int, heads: int, count: int
) -> np.ndarray:
    table = np.zeros((heads, blocks, count), np.int32)

    def draw(queries: range, columns: range, low: int, high: int) -> None:
        for query in queries if columns else ():
            banned = {0, high - 1, query - 1, query, query + 1}
            if query in (1, high - 2):
                banned |= {1, high - 2}
            for head in range(heads):
                order = rng.permutation(np.arange(low, high)).tolist()
                allowed = [block for block in order if block not in banned]
                table[head, query, columns.start : columns.stop] = _first(allowed, len(columns))

    if blocks > 2 * count + 5 or blocks <= count + 5:
        draw(range(1, blocks), range(count), 0, min(2 * count + 5, blocks))
    else:
        middle = count + 5
        for queries in (range(1, middle), range(middle, blocks)):
            draw(queries, range(count // 2), 0, middle)
            draw(queries, range(count // 2, count), middle, blocks)
    return table[:, 1:-1]


def huggingface_blocks(
    length: int, block_size: int, heads: int, count: int, seed: int, training: bool
) -> np.ndarray | None:
    """Returns the table that `transformers` has for an input; None where it attends fully.

    It draws blocks only in training. At inference every one of them is block 0.
    """
    blocks = -(-length // block_size)
    if blocks <= 5 + 2 * count:
        return None
    drawn = random_blocks(blocks * block_size, block_size, heads, count, seed) if training else None
    return np.zeros((heads, blocks - 2, count), np.int32) if drawn is None else drawn


def key_blocks(random: np.ndarray) -> np.ndarray:
    """Returns int32 (blocks, heads, 5 + count): all the key blocks of each query block.

    Spare slots hold `NO_BLOCK`, as do the rows of the two global blocks, which see every key.
    """
    heads, inner, count = random.shape
    last = inner + 1
    table = np.full((last + 1, heads, 5 + count), NO_BLOCK, np.int32)
    window = np.arange(1, last)[:, None] + [-1, 0, 1]
    table[1:-1, :, 0], table[1:-1, :, 1] = 0, last
    table[1:-1, :, 2:5] = np.where((window == 0) | (window == last), NO_BLOCK, window)[:, None]
    table[1:-1, :, 5:] = random.transpose(1, 0, 2)
    return table
