import os
import subprocess
import sys

import pytest

from bigbird_ckpt.recompute.runtime import onednn_pool
from bigbird_ckpt.tasks.classification.task import ClassifierTask
from bigbird_ckpt.training.sizing import footprint

# Runs a command, and prints the bytes that the pool has held at most.
COMMAND = """
import sys
import bigbird_ckpt_launcher
from bigbird_ckpt import cli
assert cli.main(sys.argv[1:]) == 0
import tensorflow as tf
print(tf.config.experimental.get_memory_info("CPU:0")["peak"])
"""


@pytest.mark.parametrize(
    ("is_command", "granularity", "given", "expected"),
    [
        (True, "tiled", None, "1"),
        (True, "tiled", "0", "0"),
        (True, "full", None, None),
        (False, "tiled", None, None),
    ],
)
def test_only_a_tiled_command_bypasses_it(monkeypatch, is_command, granularity, given, expected):
    settings = ClassifierTask({"recompute_granularity": granularity}).settings
    environment = {onednn_pool.SETTING: given} if given else {}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(onednn_pool, "_may_bypass", is_command)
    footprint.choose_allocator(settings)
    assert environment.get(onednn_pool.SETTING) == expected


@pytest.mark.slow
def test_a_tiled_command_pools_nothing_and_trains_the_same(
    tmp_path, small_flags, state_of, assert_same
):
    (tmp_path / "train.csv").write_text("text,label\na cat,0\na dog,1\n")
    flags = f"{small_flags} --use_gradient_checkpointing --num_train_steps=2 --num_warmup_steps=0"
    flags += " --intermediate_size=8192"  # small tensors never come from the pool

    def pooled_bytes(name, **settings):
        line = [sys.executable, "-c", COMMAND, "classify", *flags.split()]
        line += [f"--data_dir={tmp_path}", f"--output_dir={tmp_path / name}"]
        env = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"} | settings
        del env["TF_CPU_ALLOCATOR_USE_BFC"]
        return int(subprocess.check_output(line, env=env).split()[-1])

    assert pooled_bytes("bypassed") == 0 < pooled_bytes("pooled", **{onednn_pool.SETTING: "0"})
    assert_same(state_of(tmp_path / "bypassed"), state_of(tmp_path / "pooled"), 0)
