"""The tables of random key blocks. They equal Google's, on which its checkpoints depend."""

import contextlib
import functools

import numpy as np
import tensorflow as tf

PAPER_LENGTHS = (1024, 2048, 3072, 4096)
HUGGINGFACE_PAPER_LENGTHS = (1024, 3072, 4096)
NO_BLOCK = -1
FIXED_SLOTS = 5  # of a query block: the two global blocks, and its window of three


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
    rng: np.random.RandomState,
    blocks: int,
    block_size: int,
    heads: int,
    count: int,
    positions: int = 4096,
) -> np.ndarray:
    """Draws blocks for `positions` tokens, mostly from the first 1024. Keeps the first rows."""
    drawn = positions // block_size
    highest = min(1024 // block_size - 1, drawn - 2) if block_size < 512 else drawn - 2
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


def most_full_blocks(count: int) -> int:
    """Returns the most blocks on which `transformers` attends fully, with `count` random ones."""
    return FIXED_SLOTS + 2 * count


@functools.lru_cache(maxsize=256)
def huggingface_plans(
    length: int, block_size: int, heads: int, count: int, seed: int, positions: int
) -> np.ndarray:
    """Returns the general and the paper's plan as `transformers` draws them in training.

    The result is int32 (2, blocks, heads, count), for the blocks of `length` tokens. A shorter
    document has the first rows of the same plans. `positions` is `max_position_embeddings`.
    """
    blocks = length // block_size
    general = paper = _general_plan(np.random.RandomState(seed), blocks, block_size, heads, count)
    if length >= min(HUGGINGFACE_PAPER_LENGTHS):
        with contextlib.suppress(_Shortfall):
            rng = np.random.RandomState(seed)
            paper = _paper_plan(rng, blocks, block_size, heads, count, max(positions, length))
    return np.pad([general, paper], [(0, 0), (0, 0), (1, 1), (0, 0)]).transpose(0, 2, 1, 3)


def document_tables(
    plans: np.ndarray, block_size: int, is_real: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each document's own table, as `key_blocks` has it, and its last block.

    A document ends at its last real token. One that is short enough for full attention lists its
    first blocks in order; `attention_math.sparse_attention` adds those that find no slot.

    Args:
        plans: What `huggingface_plans` returns, or zeros of that shape at inference.
        block_size: The tokens in a block.
        is_real: Booleans (batch, length) that are False at padding.
    """
    _, blocks, heads, count = plans.shape
    places = tf.range(tf.shape(is_real)[1])
    last_block = tf.reduce_max(tf.where(is_real, places // block_size, 0), 1)
    last, query = last_block[:, None, None, None], tf.range(blocks)[:, None, None]
    window = query + [-1, 0, 1]
    window = tf.where((window == 0) | (window == last), NO_BLOCK, window)
    ends = tf.zeros([blocks, 1, 1], tf.int32) + last * [0, 1]
    fixed = tf.tile(tf.concat([ends, window], 3), [1, 1, heads, 1])
    is_paper = tf.reduce_any((last + 1) * block_size == HUGGINGFACE_PAPER_LENGTHS, 3, keepdims=True)
    table = tf.concat([fixed, tf.where(is_paper, plans[1], plans[0])], 3)
    return tf.where(
        last < most_full_blocks(count), tf.range(FIXED_SLOTS + count), table
    ), last_block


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
