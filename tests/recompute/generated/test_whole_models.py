"""A generated model trains with recomputation exactly as it does without.

`GENERATED_SEEDS=100:400`, or a list such as `7,12,20:30`, runs those seeds in place of the samples.
To narrow a failure down, give `check` the recipe that it printed, and take parts out of that.
"""

import dataclasses
import functools
import os

import numpy as np
import pytest
import tensorflow as tf

import bigbird_ckpt as bb
from bigbird_ckpt.recompute.runtime.memory import step_memory
from bigbird_ckpt.recompute.tiling import programs

from .models import build
from .modes import MODES, Mode
from .recipes import draw, draw_modes
from .training import batches, compile_model, train

# These seeds are cheap, and differ in their forms, modes and executions.
QUICK_SEEDS, SLOW_SEEDS = "6,20", "2,3,10,23,29,35,41,48,54"
MEMORY_SEEDS = "2,6"

pytestmark = pytest.mark.filterwarnings(
    "ignore:Tiled recomputation of",
    "ignore:Recomputation saves next to nothing",
    "ignore:.*was passed an input with a mask",
    "ignore:.*does not have a `build..` method",
)


def seeds_in(text):
    for span in text.split(","):
        start, _, stop = span.partition(":")
        yield from range(int(start), int(stop or int(start) + 1))


def cases():
    asked = os.environ.get("GENERATED_SEEDS")
    samples = {asked: []} if asked else {QUICK_SEEDS: [], SLOW_SEEDS: [pytest.mark.slow]}
    for text, marks in samples.items():
        for seed in seeds_in(text):
            recipe = draw(seed)
            together = pytest.mark.xdist_group(f"seed{seed}")  # They share one plain run.
            for name in draw_modes(recipe):
                adapted = MODES[name].adapt(recipe)
                yield pytest.param(adapted, name, marks=[*marks, together], id=f"{seed}-{name}")


def prepared(recipe, mode):
    model = build(recipe, functools.partial(mode.wrap, recipe))
    compile_model(model, recipe)
    mode.enable(model, recipe)
    return model


@functools.lru_cache(maxsize=1)
def plain_results(recipe):
    results = train(prepared(recipe, Mode()), recipe)
    assert all(np.isfinite(x).all() for x in tf.nest.flatten(results)), "The plain model diverged."
    return results


@pytest.fixture
def repeats(note_backward_passes, recomputations):
    """Like `recomputations`, with "program" for each backward pass by tiles or by examples."""
    note_backward_passes(programs, "program")
    return recomputations


@pytest.fixture
def check(request, assert_same, repeats):
    """Compares the training of a recipe in a mode with its plain training."""

    def compare(recipe, mode):
        if pattern := mode.refusal(recipe):
            with pytest.raises(bb.RecomputeError, match=pattern):
                train(prepared(recipe, mode), recipe)
            return
        plain, model = plain_results(recipe), prepared(recipe, mode)
        ours = train(model, recipe)
        tf.nest.assert_same_structure(ours, plain)
        for name in plain:
            try:
                assert_same(ours[name], plain[name])
            except AssertionError as error:
                error.add_note(f"The difference is in {name}.")
                raise
        if mode in (MODES["budget"], MODES["default"]) and not repeats:
            pytest.skip("The planner found the plain step to be the smallest.")
        assert repeats, "Nothing was recomputed."

    def run(recipe, name):
        if not recipe.compiles_tiles:
            request.getfixturevalue("uncompiled")
        try:
            compare(recipe, MODES[name])
        except (Exception, pytest.fail.Exception) as error:
            error.add_note(f"To see this again, call check({recipe!r}, {name!r}).")
            raise

    return run


@pytest.mark.parametrize("recipe, name", list(cases()))
def test_recomputation_does_not_change_training(check, recipe, name):
    check(recipe, name)


@pytest.mark.slow
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("seed", list(seeds_in(os.environ.get("GENERATED_SEEDS", MEMORY_SEEDS))))
def test_no_granularity_takes_more_memory_than_the_plain_step(seed):
    """Which ops happen to run together moves a reading by a few percent."""
    recipe = dataclasses.replace(draw(seed), length=640, execution="function")

    def memory(enable):
        model, batch = prepared(recipe, Mode()), batches(recipe)[0]
        enable(model)
        step, batch = tf.function(model.train_step), tf.nest.map_structure(tf.constant, batch)
        return step_memory(lambda: step(batch))

    plain, one_line = memory(lambda model: None), memory(bb.enable_recomputation)
    given = [
        memory(functools.partial(bb.enable_recomputation, granularity=x)) for x in ("full", "tiled")
    ]
    assert max(one_line, *given) <= 1.05 * plain
    assert one_line <= 1.25 * min(given) + 2**21  # Smaller tensors are not worth tiles.
