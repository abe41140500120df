"""A run under `memory_limit` goes by what it measures."""

import logging
import sys

import psutil
import pytest
import tensorflow as tf

from bigbird_ckpt.recompute.runtime import capacity
from bigbird_ckpt.training.stepping import guard
from bigbird_ckpt.training.stepping.guard import Guard, Setting

MIB = 2**20
SETTINGS = [Setting({"level": n}, size * MIB) for n, size in enumerate((400, 350, 100, 50))]


@pytest.mark.parametrize(("held", "level"), [(500, None), (600, 1), (700, 2), (990, 3)])
def test_a_first_step_that_would_not_fit_is_not_taken(monkeypatch, held, level):
    monkeypatch.setattr(capacity, "held_memory", lambda: held * MIB)
    assert Guard(1000 * MIB, SETTINGS).leaner_flags() == (level and {"level": level})


def test_a_step_that_came_too_close_is_followed_by_a_leaner_one(monkeypatch):
    watcher = Guard(1000 * MIB, SETTINGS)
    for held, flags in ((500, None), (900, None), (980, {"level": 1}), (900, None)):
        monkeypatch.setattr(capacity, "held_memory", lambda held=held: held * MIB)
        watcher._look()
        assert watcher.leaner_flags() == flags


def test_a_limit_that_was_passed_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(guard, "peak_memory", iter([900 * MIB, 1100 * MIB]).__next__)
    with caplog.at_level(logging.WARNING), Guard(1000 * MIB, SETTINGS).watching():
        assert guard.current_guard()
    assert "1,100 MiB at its peak" in caplog.text and guard.current_guard() is None


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux is asked for the pages.")
def test_close_to_the_limit_the_libraries_pages_are_let_go(monkeypatch):
    released, release = [], guard.library_pages.release
    monkeypatch.setattr(guard.library_pages, "release", lambda: released.append(release()))
    for held, count in ((850, 0), (950, 1)):
        monkeypatch.setattr(capacity, "held_memory", lambda held=held: held * MIB)
        Guard(1000 * MIB, SETTINGS)._look()
        assert len(released) == count
    maps = psutil.Process().memory_maps()
    assert sum(x.rss - x.anonymous for x in maps if "libtensorflow" in x.path) < 50 * MIB
    assert tf.function(lambda x: x @ x, jit_compile=True)(tf.ones([3, 3]))[0, 0] == 3
