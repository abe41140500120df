"""Drawing, from a seed, all that describes a model and its training."""

import dataclasses
import random

from . import attention, models, modes, parts, training
from .attention import Attention

# These are the orders in which blocks are called, with their weights. Each new block costs time.
ORDERS = {(0,): 8, (0, 0): 3, (0, 1): 7, (0, 1, 0): 1, (0, 1, 2): 1}


@dataclasses.dataclass(frozen=True)
class Block:
    attention: Attention | None
    parts: tuple[str, ...]

    @property
    def reads_ids(self):
        choice = self.attention
        is_stock = choice and choice.kind in attention.STOCK_KINDS
        if choice and not (is_stock and choice.mask in ("none", "causal")):
            return True
        return bool({"look-up", "frozen look-up", "float size"} & set(self.parts))


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Names entries of the tables. Its `repr` makes it again, even after the tables have grown.

    Attributes:
        seed: Decides the weights, the dropout masks and the data.
        is_fixed: Whether all batches have the one length, which the model then knows.
        order: The numbers of the blocks as they are called. One that repeats is shared.
        steps_per_execution: With one, Keras traces the first batch's shape and then a looser one.
            With more it traces only the looser one, which takes half the time.
        compiles_tiles: Whether XLA compiles the tiles, as it does for users.
    """

    seed: int
    form: str
    length: int
    is_fixed: bool
    words: str
    stem: str
    blocks: tuple[Block, ...]
    order: tuple[int, ...]
    head: str
    activation: str | None
    loss: str
    reduction: str
    sample_weights: str
    metrics: tuple[str, ...]
    optimizer: str
    clipping: str
    step: str
    execution: str
    steps_per_execution: int
    tile_size: int
    compiles_tiles: bool

    @property
    def known_length(self):
        return self.length if self.is_fixed else None

    @property
    def parts(self):
        return {name for block in self.blocks for name in block.parts}


def picker(*key):
    """Gives each choice a stream of its own, so that a new table leaves the other choices alone."""

    def pick(name, table, favoured=None):
        """Draws an entry. Each has a weight of one, unless `favoured` gives it another."""
        weights = [(favoured or {}).get(entry, 1) for entry in table]
        return random.Random(repr((*key, name))).choices(list(table), weights)[0]

    return pick


def draw_attention(pick):
    kind = pick("kind", attention.KINDS, {"multi-head": 2, "einsum": 2, "matmul": 2})
    has_scores = kind in attention.KINDS_WITH_SCORES
    masks = [*attention.MASKS, *(attention.SCORE_MASKS if has_scores else ())]
    mask = pick("mask", masks, {"causal": 2, "prefix": 2, "window or high": 2})
    hidings = attention.HIDINGS_OF_WHOLE_ROWS if mask == "padded rows" else attention.HIDINGS
    biases = ["none"] if kind in attention.STOCK_KINDS else attention.BIASES
    return Attention(
        kind=kind,
        mask=mask,
        hiding=pick("hiding", hidings if has_scores else ["where"]),
        bias=pick("bias", biases, {"none": 3}),
        dropout=pick("dropout", [0.0, 0.2]),
    )


def draw_block(pick):
    favoured = {"feed-forward": 2, "layer norm": 2, "look-up": 2}
    count = pick("parts", [1, 2])
    return Block(
        draw_attention(pick) if pick("attends", [True, False], {True: 6}) else None,
        tuple(pick(f"part {number}", parts.PARTS, favoured) for number in range(count)),
    )


def draw(seed):
    pick = picker(seed)
    form = pick("form", models.FORMS, {"flat": 2})
    order = pick("order", ORDERS, ORDERS)
    heads = [
        name for name, head in parts.HEADS.items() if form != "sequential" or len(head.outputs) == 1
    ]
    return Recipe(
        seed=seed,
        form=form,
        length=pick("length", [10, 11, 13, 19]),
        is_fixed=pick("is_fixed", [True, False], {True: 2}),
        words=pick("words", parts.WORD_TABLES, {"plain": 3, "mask_zero": 2}),
        stem=pick("stem", parts.STEMS, {"words": 2}),
        blocks=tuple(draw_block(picker(seed, number)) for number in sorted(set(order))),
        order=order,
        head=pick("head", heads, {"wide": 2}),
        activation=pick("activation", [None, "softmax"], {None: 2}),
        loss=pick("loss", training.LOSSES, {"sparse": 3}),
        reduction=pick("reduction", training.REDUCTIONS, {"sum_over_batch_size": 2}),
        sample_weights=pick("sample_weights", training.SAMPLE_WEIGHTS),
        metrics=pick("metrics", training.METRIC_ARGUMENTS),
        optimizer=pick("optimizer", training.OPTIMIZERS, {"sgd": 2}),
        clipping=pick("clipping", training.CLIPPINGS, {"none": 3}),
        step=pick("step", training.STEPS, {"stock": 4}),
        execution=pick("execution", training.EXECUTIONS, {"function": 5}),
        steps_per_execution=pick("steps_per_execution", [1, 2]),
        tile_size=pick("tile_size", [4, 8], {4: 3}),
        compiles_tiles=pick("compiles_tiles", [False, True], {False: 7}),
    )


def draw_modes(recipe):
    """Every recipe is tiled, and runs in one other mode that suits it."""
    others = [name for name, mode in modes.MODES.items() if name != "tiled" and mode.suits(recipe)]
    return "tiled", picker(recipe.seed)("mode", others, {"budget": 0.4})
