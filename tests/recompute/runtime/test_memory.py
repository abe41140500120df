import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import capacity, heap, memory

pytestmark = pytest.mark.xdist_group("memory")
MIB = 2**20


def test_counts_intermediates_but_not_results():
    x = tf.ones([64 * MIB // 4])
    assert memory.step_memory(lambda: tf.negative(x + 1)) == pytest.approx(64 * MIB, rel=0.001)


def test_a_free_block_that_is_handed_out_whole_counts_as_what_was_asked_for():
    blocks = [tf.zeros([size * MIB // 4]) for size in (1, 30, 1)]
    del blocks[1]
    assert memory.step_memory(lambda: tf.zeros([16 * MIB // 4]).shape) == pytest.approx(
        16 * MIB, abs=4096
    )


@pytest.mark.parametrize("onednn", "01")
def test_tensors_outside_a_pool_are_measured_too(onednn):
    program = """
import tensorflow as tf
from bigbird_ckpt.recompute.runtime.memory import step_memory
print(step_memory(lambda: tf.reduce_sum(tf.ones([2**24]))))
"""
    env = os.environ | {"TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1", "TF_ENABLE_ONEDNN_OPTS": onednn}
    del env["TF_CPU_ALLOCATOR_USE_BFC"]
    printed = subprocess.check_output([sys.executable, "-c", program], env=env)
    assert int(printed) == pytest.approx(64 * MIB, rel=0.1)


def test_the_users_own_profile_goes_on(tmp_path):
    with tf.profiler.experimental.Profile(str(tmp_path)):
        found = memory.step_memory(lambda: tf.reduce_sum(tf.ones([16 * MIB // 4])))
    assert 15 * MIB < found < 33 * MIB and list(tmp_path.rglob("*.xplane.pb"))


@pytest.mark.parametrize("has_glibc", [True, False])
def test_other_counts_stand_in_for_an_allocator_that_has_none(monkeypatch, has_glibc):
    monkeypatch.setattr(memory, "_is_counted", lambda device: False)
    if not has_glibc:
        monkeypatch.setattr(heap, "_glibc", lambda: None)
    size = memory.step_memory(lambda: np.ones(128 * MIB // 8).std(), most_runs=3)
    assert size == pytest.approx(256 * MIB, rel=0.1)  # the array and one copy


@pytest.mark.parametrize(
    ("line", "root", "limit_file", "field"),
    [
        ("0::/slurm/job_7/step_0", "", "memory.max", "anon"),
        ("4:cpu,memory:/slurm/job_7/step_0", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_limit_of_the_processs_own_cgroup(monkeypatch, tmp_path, line, root, limit_file, field):
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    for group, limit in {
        "": 900 * MIB,
        "slurm/job_7": 50 * MIB,
        "slurm/job_7/step_0": "max",
    }.items():
        (folder := tmp_path / root / group).mkdir(parents=True, exist_ok=True)
        (folder / limit_file).write_text(f"{limit}\n")
        (folder / "memory.stat").write_text(f"file 5\n{field} {20 * MIB}\n")
    monkeypatch.setattr(capacity, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(capacity, "_CGROUP_ROOT", tmp_path)
    assert capacity.free_memory() == 30 * MIB
