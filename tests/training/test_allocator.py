import os
import subprocess
import sys
from unittest import mock

import pytest

from bigbird_ckpt.recompute.runtime import heap
from bigbird_ckpt.tasks.classification.task import ClassifierTask
from bigbird_ckpt.training import allocator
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
def test_only_a_tiled_command_bypasses_onednns_pool(
    monkeypatch, is_command, granularity, given, expected
):
    settings = ClassifierTask({"recompute_granularity": granularity}).settings
    environment = {allocator.ONEDNN_SETTING: given} if given else {}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(allocator, "_is_command", is_command)
    footprint.choose_allocator(settings)
    assert environment.get(allocator.ONEDNN_SETTING) == expected


@pytest.mark.parametrize("is_command", [True, False])
def test_only_a_command_changes_glibcs_thresholds(monkeypatch, is_command):
    libc = mock.Mock()
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_", raising=False)
    monkeypatch.setattr(allocator, "_is_command", is_command)
    monkeypatch.setattr(heap, "_glibc", lambda: libc)
    with mock.patch("ctypes.CDLL", return_value=libc), allocator.unpooled(2**16):
        assert libc.mallopt.called == is_command
    thresholds = [(-3, 2**16), (-1, 2**17), (-3, 2**25), (-1, 2**26)]
    assert [call.args for call in libc.mallopt.call_args_list] == (thresholds if is_command else [])
    assert libc.malloc_trim.called != is_command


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

    assert pooled_bytes("bypassed") == 0 < pooled_bytes("pooled", **{allocator.ONEDNN_SETTING: "0"})
    assert_same(state_of(tmp_path / "bypassed"), state_of(tmp_path / "pooled"), 0)
