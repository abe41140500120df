"""The table of the ways to turn recomputation on."""

import dataclasses
from collections.abc import Callable

import pytest

import bigbird_ckpt as bb

from .models import FORMS_WITHOUT_BLOCKS
from .training import batches


@dataclasses.dataclass(frozen=True)
class Mode:
    """Describes a way to recompute. With no argument, it is the plain model.

    Attributes:
        enable: Changes the compiled model, given the recipe too.
        wrap: Takes the recipe and a block, and returns what the model calls in the block's place.
        suits: Tells whether the mode is meant for a recipe.
        adapt: Changes a drawn recipe to one on which the mode has an effect.
        refusal: Gives a pattern for the `RecomputeError` that a recipe must raise, or None.
    """

    enable: Callable = lambda model, recipe: None
    wrap: Callable = lambda recipe, block: block
    suits: Callable = lambda recipe: True
    adapt: Callable = lambda recipe: recipe
    refusal: Callable = lambda recipe: None


def tiled(model, recipe):
    bb.enable_recomputation(model, granularity="tiled", tile_size=recipe.tile_size)


def grouped(granularity):
    def enable(model, recipe):
        size = recipe.tile_size if granularity == "tiled" else None
        policy = bb.RecomputePolicy(granularity, size, method="uniform", num_layers=2)
        bb.enable_recomputation(model, policy=policy)

    return Mode(enable, suits=lambda recipe: has_blocks(recipe) and len(recipe.blocks) > 1)


def selective(model, recipe):
    """Names the blocks, since by default a stem or a head may be chosen, and be refused."""
    bb.enable_recomputation(model, "^block" if has_blocks(recipe) else None, "selective")


def has_attention_in_each_region(recipe):
    """In a flat model, a layer that holds another one may become a region of its own."""
    has_other_regions = recipe.form == "flat" and ("tied" in recipe.head or "rnn" in recipe.parts)
    return always_attends(recipe) and not has_other_regions


def smallest_budget(model, recipe):
    with pytest.raises(bb.BudgetError) as refusal:
        bb.enable_recomputation(model, memory_budget=1, sample=batches(recipe)[0])
    bb.enable_recomputation(model, memory_budget=refusal.value.smallest)


def lengthened(recipe):
    """At the usual lengths, the plain step is the smallest that the planner finds.

    Keras weighs each output's logged loss by the batch size only if it traced that size. With
    several steps in an execution it traces none, while a budget looks at each batch.
    """
    return dataclasses.replace(recipe, length=recipe.length + 256, steps_per_execution=1)


def longer(recipe):
    """Some of these get tiles, and nearly all save enough to be recomputed."""
    return dataclasses.replace(recipe, length=recipe.length + 256)


def has_blocks(recipe):
    return recipe.form not in FORMS_WITHOUT_BLOCKS


def always_attends(recipe):
    return all(block.attention for block in recipe.blocks)


def mixing_of_examples(recipe):
    """A recurrent layer's loop is not followed along the batch."""
    return "a few examples at a time" if "rnn" in recipe.parts else None


MODES = {
    "tiled": Mode(tiled),
    "default": Mode(lambda model, recipe: bb.enable_recomputation(model), adapt=longer),
    "selective": Mode(selective, suits=has_attention_in_each_region),
    "groups": grouped("full"),
    "tiled groups": grouped("tiled"),
    "budget": Mode(smallest_budget, suits=always_attends, adapt=lengthened),
    "wrappers": Mode(wrap=lambda recipe, block: bb.Recompute(block), suits=has_blocks),
    "tiled wrappers": Mode(
        wrap=lambda recipe, block: bb.Tiled(block, recipe.tile_size), suits=has_blocks
    ),
    "micro-batches": Mode(
        wrap=lambda recipe, block: bb.Recompute(block, micro_batch_size=2),
        suits=has_blocks,
        refusal=mixing_of_examples,
    ),
}
