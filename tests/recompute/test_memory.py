import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt.recompute import memory

pytestmark = pytest.mark.xdist_group("memory")
MIB = 2**20


def test_counts_intermediates_but_not_results():
    x = tf.ones(
        [512 * MIB // 4]
    )  # more than any free block that the allocator would hand out whole
    assert memory.step_memory(lambda: tf.negative(x + 1)) == pytest.approx(512 * MIB, rel=0.05)


@pytest.mark.parametrize("kernel_keeps_the_peak", [True, False])
def test_resident_memory_stands_in_for_an_allocator_that_does_not_count(
    monkeypatch, tmp_path, kernel_keeps_the_peak
):
    monkeypatch.setattr(memory, "_reset_count", lambda device: False)
    if not kernel_keeps_the_peak:
        monkeypatch.setattr(memory, "_CLEAR_REFS", tmp_path / "missing" / "clear_refs")
    found = memory.step_memory(lambda: np.ones(128 * MIB // 8).std())  # the array and one copy
    assert found == pytest.approx(256 * MIB, rel=0.1)
