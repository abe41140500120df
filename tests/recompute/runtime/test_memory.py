import contextlib
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import internals, memory

pytestmark = pytest.mark.xdist_group("memory")
MIB = 2**20


def test_counts_intermediates_but_not_results():
    x = tf.ones([64 * MIB // 4])
    assert memory.step_memory(lambda: tf.negative(x + 1)) == pytest.approx(64 * MIB, rel=0.001)


def test_a_free_block_that_is_handed_out_whole_counts_as_what_was_asked_for():
    blocks = [tf.zeros([size * MIB // 4]) for size in (1, 30, 1)]
    del blocks[1]
    meter = memory.Meter()

    def step():
        held = tf.zeros([16 * MIB // 4])
        meter.mark()
        del held
        meter.mark()

    usage = meter.measure(step)
    assert [usage.peak, *usage.marks] == pytest.approx([16 * MIB, 16 * MIB, 0], abs=4096)


def test_an_allocator_without_a_pool_reports_its_tensors():
    program = """
import tensorflow as tf
from bigbird_ckpt.recompute.runtime.memory import Meter
meter = Meter()
print(meter.is_counted, meter.measure(lambda: tf.reduce_sum(tf.ones([2**22]))).peak // 4096)
"""
    env = os.environ | {"TF_CPU_ALLOCATOR_USE_BFC": "false", "TF_ENABLE_ONEDNN_OPTS": "0"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["False", str(16 * MIB // 4096)], done.stderr


def test_tensors_that_bypass_onednns_pool_are_measured_too():
    program = """
import tensorflow as tf
from bigbird_ckpt.recompute.runtime.memory import step_memory
print(step_memory(lambda: tf.reduce_sum(tf.ones([2**24]))))
"""
    env = os.environ | {"TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1", "TF_ENABLE_ONEDNN_OPTS": "1"}
    del env["TF_CPU_ALLOCATOR_USE_BFC"]
    printed = subprocess.check_output([sys.executable, "-c", program], env=env)
    assert int(printed) == pytest.approx(64 * MIB, rel=0.1)


def test_the_users_own_profile_goes_on(tmp_path):
    with tf.profiler.experimental.Profile(str(tmp_path)):
        found = memory.step_memory(lambda: tf.reduce_sum(tf.ones([16 * MIB // 4])))
    assert 15 * MIB < found < 33 * MIB and list(tmp_path.rglob("*.xplane.pb"))


@pytest.mark.parametrize("kernel_keeps_the_peak", [True, False])
def test_resident_memory_stands_in_for_an_allocator_that_does_not_count(
    monkeypatch, tmp_path, kernel_keeps_the_peak
):
    monkeypatch.setattr(memory, "_reset_count", lambda device: False)
    monkeypatch.setattr(internals, "cpu_allocations_reported", contextlib.nullcontext)
    if not kernel_keeps_the_peak:
        monkeypatch.setattr(memory, "_CLEAR_REFS", tmp_path / "missing" / "clear_refs")
    found = memory.step_memory(lambda: np.ones(128 * MIB // 8).std())  # the array and one copy
    assert found == pytest.approx(256 * MIB, rel=0.1)
