"""Policies as values: what they accept, what they refuse, and the regions they stand for."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt import RecomputePolicy
from bigbird_ckpt.config import flag_parsing, flag_table
from bigbird_ckpt.recompute.blocks.schedule import Step

FLAGS = {"": flag_table.GROUPS["Memory and speed"]}


def parse(command, layers=12):
    values = flag_parsing.parse(FLAGS, shlex.split(command))
    return RecomputePolicy.from_params(values.flag_values_dict(), [layers])


def sketch(nodes):
    """Writes a group in brackets, and a layer as its granularity's first letter."""
    return "".join(
        (n.plan.granularity or "-")[0] if isinstance(n, Step) else f"[{sketch(n.nodes)}]"
        for n in nodes
    )


@pytest.mark.parametrize(
    ("command", "regions"),
    [
        ("", "-------"),
        ("--use_gradient_checkpointing", "ttttttt"),
        ("--offload-saved-activations", "ttttttt"),
        ("--recompute-activations", "sssssss"),
        ("--recompute-modules mlp layernorm", "sssssss"),
        (
            "--recompute-granularity full --recompute-method block --recompute-num-layers 2",
            "ff-----",
        ),
        (
            "--recompute-granularity full --recompute-method uniform --recompute-num-layers 3",
            "[---][---][-]",
        ),
        ("--recompute-method uniform --recompute-num-layers 3", "[ttt][ttt]t"),
        ("--recompute_granularity 'Selective * 2, full*4, none'", "ssffff-"),
        ("--recompute_nested_groups 4,2", "[[tt]tt][tt]t"),
    ],
)
def test_commands_mean_what_they_do_in_megatron(command, regions):
    assert sketch(parse(command, 7).schedule(7)) == regions


@pytest.mark.parametrize(
    ("command", "cause", "nearest"),
    [
        (
            "--recompute-activations --recompute-method uniform --recompute-num-layers 2",
            "takes no recompute_method",
            "--recompute_granularity=selective",
        ),
        ("--recompute-granularity ful", "not 'ful'", "--recompute_granularity=full"),
        ("--recompute-activations --recompute-granularity full", "differs", "granularity=full"),
        ("--recompute-method block", "needs recompute_num_layers", "--recompute_num_layers=1"),
        ("--recompute-num-layers 2", "needs recompute_method", "uniform --recompute_num_layers=2"),
        ("--recompute-num-layers 0 --recompute-method block", "from 1", "num_layers=1"),
        ("--recompute-num-layers 13 --recompute-method block", "12 layers", "num_layers=12"),
        ("--recompute-granularity full --recompute-modules mlp", "no effect", "granularity=full"),
        ("--recompute-modules core-attn", "not 'core-attn'", "--recompute_modules=core_attn"),
        ("--recompute-granularity full,tiled", "names 2 layers", "='full,tiled*11'"),
        ("--recompute-memory-budget 700", "with a unit", "--recompute_memory_budget=700MiB"),
        ("--recompute-memory-budget 6G", "with a unit", "--recompute_memory_budget=6GB"),
        ("--recompute-memory-budget auto --recompute-activations", "chooses", "budget=auto"),
        ("--recompute-nested-groups 2,4", "falling", "--recompute_nested_groups=4,2"),
    ],
)
def test_refusals_name_the_cause_and_the_nearest_command(command, cause, nearest):
    with pytest.raises(ValueError, match=cause) as refusal:
        parse(command)
    assert str(refusal.value).endswith(nearest)


@settings(max_examples=300)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "recompute_granularity": st.sampled_from(
                ["full", "selective", "tiled", "none", "full*12", "tiled,none", "x*0", "*2", "*", 3]
            ),
            "recompute-activations": st.booleans(),
            "recompute_modules": st.sampled_from(["mlp", ["core_attn", "moe"], "", 1]),
            "recompute_method": st.sampled_from(["uniform", "block", "all"]),
            "recompute_num_layers": st.sampled_from([-1, 0, 2, 40, "3", 1.5, True]),
            "recompute_tile_size": st.sampled_from([0, 64, "big"]),
            "recompute_nested_groups": st.sampled_from(["4", [6, 2], "1", "99,3", "a"]),
            "offload_saved_activations": st.sampled_from([True, False, "no"]),
            "recompute_memory_budget": st.sampled_from(["auto", "1.5 GiB", 0, -1, 1e9, "lots"]),
        },
    )
)
def test_options_give_a_policy_or_a_command_that_does(params):
    try:
        policy = RecomputePolicy.from_params(params, [12])
    except ValueError as error:
        policy = parse(str(error).partition("Nearest valid: ")[2])
        assert "Nearest valid: --" in str(error)
    assert RecomputePolicy.from_params(policy.to_params()) == policy
    assert hash(policy) == hash(RecomputePolicy(**vars(policy)))


def test_sizes():
    sizes = [
        RecomputePolicy(memory_budget=s).memory_budget for s in ("700MiB", "6GB", "0.5 gib", 9)
    ]
    assert sizes == [700 * 2**20, 6 * 10**9, 2**29, 9]
