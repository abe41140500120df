"""The planner's choices, on made-up costs, and its store of calibrations."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt import BudgetError, RecomputePolicy
from bigbird_ckpt.recompute.planning import calibration, planner
from bigbird_ckpt.recompute.planning.calibration import Cost
from bigbird_ckpt.recompute.planning.cost_model import LayerCosts, Prediction, Workload, predict

MIB = 2**20


def cost(plan):
    kept, working, seconds = {
        None: (400, 50, 3.0),
        "selective": (150, 50, 3.2),
        "full": (10, 440, 3.9),
        "tiled": (10, 40 + (plan.tile_size or 0) / 8, 4.0 + 16 / (plan.tile_size or 1)),
    }[plan.granularity]
    return Cost(kept * MIB, (kept + working) * MIB, 0, seconds)


def workload(*counts):
    return Workload([[LayerCosts(10 * MIB, cost)] * count for count in counts])


@pytest.mark.parametrize(
    ("policy", "mib", "seconds"),
    [
        (RecomputePolicy(), 6 * 400 + 50, 18),
        (RecomputePolicy("full"), 5 * 10 + 450, 6 * 3.9),
        (RecomputePolicy("full", method="block", num_layers=4), 4 * 10 + 2 * 400 + 50, 4 * 3.9 + 6),
        (RecomputePolicy("full", method="uniform", num_layers=3), 10 + 3 * 400 + 50, 24),
    ],
)
def test_predictions_add_up(policy, mib, seconds):
    found = predict(workload(6), policy)
    assert (found.memory, found.seconds) == (mib * MIB, pytest.approx(seconds))


def test_gradients_that_come_later_leave_room():
    parts = [Cost(0, 30, 30), Cost(50, 100, 10)]
    assert (
        predict(Workload([*parts, workload(1).parts[0]]), RecomputePolicy()).memory
        == 450 * MIB + 50 - 40
    )


@settings(max_examples=15)
@given(counts=st.lists(st.integers(1, 9), min_size=1, max_size=2), mib=st.integers(1, 4000))
def test_the_choice_fits_and_more_memory_is_never_slower(counts, mib):
    try:
        chosen = planner.choose(workload(*counts), mib * MIB)
    except BudgetError as error:
        assert f"would is {error.smallest // MIB}MiB" in str(error)
        with pytest.raises(BudgetError):
            planner.choose(workload(*counts), error.smallest - 1)
        mib = error.smallest // MIB
        chosen = planner.choose(workload(*counts), error.smallest)
    assert chosen.memory <= mib * MIB
    assert planner.choose(workload(*counts), 2 * mib * MIB).seconds <= chosen.seconds


def test_every_kind_of_plan_gets_its_turn():
    policies = []
    for mib in (160, 200, 450, 3000, 30000):
        with contextlib.suppress(BudgetError):
            policies.append(planner.choose(workload(32), mib * MIB).policy)
    assert len(policies[0].nested_groups) > 1 and policies[0].tile_size == 64
    assert policies[1].method == "uniform" or policies[1].nested_groups
    assert policies[2].granularity == "tiled" and not policies[2].nested_groups
    assert "selective" in policies[3].kinds and len(policies[3].kinds) > 1
    assert not policies[4].is_on


def test_scratch_is_added_but_stays_in_proportion():
    def memory(scratch):
        return predict(Workload(workload(6).parts, scratch=scratch), RecomputePolicy()).memory

    assert memory(MIB) == memory(0) + MIB
    assert memory(2**40) == pytest.approx(1.2 * memory(0))


WRONG_TYPE = b'{"version": %d, "kept": "x"}' % calibration.FORMAT_VERSION


@pytest.mark.parametrize("damage", [b"", b"[1]", WRONG_TYPE, b'{"version": 1}', b"\xff\xfe{"])
def test_calibrations_are_stored_and_damage_is_measured_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("BIGBIRD_CKPT_CACHE", str(tmp_path))
    first, second = Cost(1, 2, 3, 4), Cost(5, 6, 7, 8)
    assert calibration.cached_cost("key", lambda: first) == first
    assert calibration.cached_cost("key", lambda: second) == first
    (stored,) = tmp_path.iterdir()
    stored.write_bytes(damage)
    assert calibration.cached_cost("key", lambda: second) == second


@pytest.mark.parametrize(("predicted", "budget"), [(4, 6), (20, 29), (1000, 1150)])
def test_small_steps_get_a_wider_margin(predicted, budget):
    found = Prediction(RecomputePolicy(), predicted * MIB, 1.0)
    assert planner.needed(found) == budget * MIB
