"""The planner's choices on made-up costs, its tracing of a step, and its store of measurements."""

import contextlib
import dataclasses

import keras
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt import BudgetError, RecomputePolicy
from bigbird_ckpt.recompute.blocks.schedule import Group, LayerPlan, Step, indices
from bigbird_ckpt.recompute.planning import calibration, planner
from bigbird_ckpt.recompute.planning.calibration import Cost
from bigbird_ckpt.recompute.planning.cost_model import (
    BlockCosts,
    HeldTensor,
    Prediction,
    SavedInput,
    Workload,
    held_at_peak,
    predict,
    total_size,
)
from bigbird_ckpt.recompute.planning.schedules import fastest_schedule
from bigbird_ckpt.recompute.policies.budgets import PolicySearch, PolicyStep

MIB = 2**20


def cost(plan):
    tile_size = plan.tile_size or 256
    kept, peak, seconds = {
        None: (390, 440, 3.0),
        calibration.IN_GROUP.granularity: (390, 440, 3.0),
        "selective": (140, 190, 3.2),
        "full": (0, 440, 3.9),
        "tiled": (0, 40 + tile_size / 8, 4.0 + 16 / tile_size),
    }[plan.granularity]
    return Cost(kept * MIB, peak * MIB, seconds)


def search(*counts):
    places = [(stack, index) for stack, count in enumerate(counts) for index in range(count)]
    saved = HeldTensor("layer", "its input", 10 * MIB)
    blocks = [
        BlockCosts(f"layer {index}", cost, [SavedInput(saved, n - 1, n)], stack, joins=index > 0)
        for n, (stack, index) in enumerate(places)
    ]
    return PolicySearch(Workload(blocks), RecomputePolicy)


@pytest.mark.parametrize(
    ("policy", "mib", "seconds"),
    [
        (RecomputePolicy(), 6 * 400 + 50, 18),
        (RecomputePolicy("full"), 5 * 10 + 440, 6 * 3.9),
        (RecomputePolicy("full", method="block", num_layers=4), 4 * 10 + 2 * 400 + 50, 4 * 3.9 + 6),
        (RecomputePolicy("full", method="uniform", num_layers=3), 10 + 3 * 400 + 50, 18 + 2 * 2.9),
    ],
)
def test_predictions_add_up(policy, mib, seconds):
    prediction = search(6).predict(policy)
    assert (prediction.memory, prediction.seconds) == (mib * MIB, pytest.approx(seconds))


def test_the_head_counts_and_the_gradients_do_not():
    head = [HeldTensor("head", "logits", 300 * MIB)]
    workload = dataclasses.replace(search(2).workload, head=head, gradients=40)
    plain = PolicySearch(workload, RecomputePolicy).predict(RecomputePolicy())
    assert plain.memory == 1100 * MIB - 40


@settings(max_examples=15)
@given(counts=st.lists(st.integers(1, 9), min_size=1, max_size=2), mib=st.integers(1, 4000))
def test_the_choice_fits_and_more_memory_is_never_slower(counts, mib):
    policies = search(*counts)
    try:
        chosen = planner.choose(policies, mib * MIB)
    except BudgetError as error:
        assert f"would is {error.smallest // MIB}MiB" in str(error)
        with pytest.raises(BudgetError):
            planner.choose(policies, error.smallest - 1)
        mib = error.smallest // MIB
        chosen = planner.choose(policies, error.smallest)
    assert chosen.memory <= mib * MIB
    assert planner.choose(policies, 2 * mib * MIB).seconds <= chosen.seconds


def test_every_kind_of_plan_gets_its_turn():
    policies, deep = [], search(32)
    for mib in (160, 200, 450, 3000, 30000):
        with contextlib.suppress(BudgetError):
            policies.append(planner.choose(deep, mib * MIB).choice)
    assert len(policies[0].nested_groups) > 1 and policies[0].tile_size == 64
    assert policies[1].method == "uniform" or policies[1].nested_groups
    assert policies[2].granularity == "tiled" and not policies[2].nested_groups
    assert "selective" in policies[3].granularities and len(policies[3].granularities) > 1
    assert not policies[4].is_on


@pytest.fixture
def long_trials(monkeypatch):
    """The made-up steps take longer than any that the planner would run for trial."""
    monkeypatch.setattr(planner, "_LONGEST_TRIAL", 30)


def test_a_choice_that_measures_too_much_is_passed_over(long_trials):
    policies = search(6)

    def trial(policy):
        return int(1.4 * policies.predict(policy).memory)

    trusted, tried = (planner.choose(policies, 1000 * MIB, way) for way in (None, trial))
    assert trial(tried.choice) <= 1000 * MIB < trial(trusted.choice)


def test_a_trial_that_runs_out_of_memory_is_passed_over_and_other_errors_are_raised(long_trials):
    policies = search(6)
    first = planner.choose(policies, 1000 * MIB, lambda policy: MIB).choice

    def choice_after(kind, message):
        def trial(policy):
            if policy == first:
                raise kind(None, None, message)
            return MIB

        return planner.choose(policies, 1000 * MIB, trial).choice

    leaner = choice_after(tf.errors.ResourceExhaustedError, "OOM")
    assert (
        choice_after(tf.errors.InternalError, "Dst tensor is not initialized.") == leaner != first
    )
    with pytest.raises(tf.errors.InternalError, match="Launch failed"):
        choice_after(tf.errors.InternalError, "Launch failed.")


def test_the_named_budget_is_accepted_after_a_trial_that_missed_the_peak(long_trials):
    policies = search(2)
    with pytest.raises(BudgetError) as refusal:
        planner.choose(policies, MIB, lambda policy: policies.predict(policy).memory // 2)
    chosen = planner.choose(policies, refusal.value.smallest, lambda p: policies.predict(p).memory)
    assert chosen.measured <= refusal.value.smallest


def test_unlike_layers_get_their_own_costs_and_equal_ones_share_them():
    widths = (64, 8, 64)
    layers = [
        keras.Sequential([keras.layers.Dense(n, "tanh"), keras.layers.Dense(4)]) for n in widths
    ]
    for layer in layers:
        layer.build([None, 4])

    def forward(policy, x):
        return policy.apply(layers, tf.sin(x), training=True)

    weights = [weight for layer in layers for weight in layer.weights]
    step = PolicyStep(forward, weights, tf.TensorSpec([1000, 4]), RecomputePolicy)
    workload = step.search(may_run=False).workload
    plain = RecomputePolicy().layer_plan
    assert [block.under(plain).kept for block in workload.blocks] == [4000 * n for n in widths]
    assert workload.blocks[0].under is workload.blocks[2].under
    assert [block.bytes_of("inputs") for block in workload.blocks] == [16000] * 3
    assert workload.gradients == 4 * sum(layer.count_params() for layer in layers)


def test_a_cost_that_was_measured_without_tf32_is_not_used_with_it(tmp_path, monkeypatch):
    monkeypatch.setenv("BIGBIRD_CKPT_CACHE", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(tf.config.experimental, "tensor_float_32_execution_enabled", lambda: False)
        calibration.store_cost("key", Cost(1, 2, 3))
        assert calibration.stored_cost("key") == Cost(1, 2, 3)
    assert calibration.stored_cost("key") is None


WRONG_TYPE = b'{"version": %d, "kept": "x"}' % calibration.FORMAT_VERSION


@pytest.mark.parametrize("damage", [b"", b"[1]", WRONG_TYPE, b'{"version": 1}', b"\xff\xfe{"])
def test_calibrations_are_stored_and_damage_is_measured_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("BIGBIRD_CKPT_CACHE", str(tmp_path))
    calibration.store_cost("key", Cost(1, 2, 3))
    assert calibration.stored_cost("key") == Cost(1, 2, 3)
    (stored,) = tmp_path.iterdir()
    stored.write_bytes(damage)
    assert calibration.stored_cost("key") is None


@pytest.mark.parametrize(("predicted", "budget"), [(4, 6), (20, 29), (1000, 1150)])
def test_small_steps_get_a_wider_margin(predicted, budget):
    assert planner.needed(Prediction(RecomputePolicy(), predicted * MIB, 1.0)) == budget * MIB


@settings(max_examples=10)
@given(count=st.integers(1, 9), mib=st.integers(400, 3000))
def test_a_free_schedule_fits_and_is_no_slower_than_any_policy_of_its_plans(count, mib):
    policies = search(count)
    free = fastest_schedule(policies.workload, mib * MIB)
    assert [index for node in free.choice for index in indices(node)] == list(range(count))
    for prediction in policies.candidates("full"):
        if (
            prediction.memory < 0.99 * mib * MIB
            and "selective" not in prediction.choice.granularities
        ):
            assert free.memory <= mib * MIB and free.seconds <= prediction.seconds + 1e-6


def residual(sizes):
    """Blocks whose first input is read by the last one too. A size is that of a block's input."""
    last = len(sizes) - 1
    return Workload(
        [
            BlockCosts(
                f"layer {n}",
                lambda _, size=size: Cost(0, 3 * size * MIB, 1.0),
                [SavedInput(HeldTensor("layer", "its input", size * MIB), n - 1, n or last)],
                joins=n > 0,
                incoming=[*sizes, sizes[0]][n + 1] * MIB,
            )
            for n, size in enumerate(sizes)
        ]
    )


@pytest.mark.parametrize(
    ("grouped", "mib"),
    [
        ((), 8 + 20 + 3 * 20),
        ((1, 2), 8 + 20 + 3 * 20 + (8 - 1)),  # The group's gradient is larger than block 1's.
        ((1, 2, 3), 8 + 20 + 3 * 20 + (8 - 1) + 8),  # It copies the input that block 0 holds.
    ],
)
def test_a_replay_holds_the_waiting_gradients_and_copies_of_shared_inputs(grouped, mib):
    workload, steps = residual([8, 20, 1, 8]), [Step(n, LayerPlan()) for n in range(4)]
    if grouped:
        steps[1 : grouped[-1] + 1] = [Group(tuple(steps[n] for n in grouped))]
    assert predict(workload, steps, None).memory == mib * MIB
    assert total_size(held_at_peak(workload, steps)) == mib * MIB


@settings(max_examples=15)
@given(sizes=st.lists(st.integers(1, 20), min_size=2, max_size=7))
def test_a_schedule_is_found_for_the_size_that_the_leanest_takes(sizes):
    workload = residual(sizes)
    leanest = fastest_schedule(workload, 0)
    assert fastest_schedule(workload, 1.02 * leanest.memory).memory <= 1.02 * leanest.memory
    recomputed = [Step(n, LayerPlan("full")) for n in range(len(sizes))]
    assert leanest.memory <= 1.02 * predict(workload, recomputed, None).memory
