"""The benchmark goes on when a case runs out of memory."""

import importlib
import pathlib

import pytest


@pytest.fixture
def processes(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1] / "scripts/benchmarks")
    return importlib.import_module("benchmark_processes")


def test_a_case_is_ended_before_memory_runs_out(processes, monkeypatch):
    monkeypatch.setattr(processes, "RESERVE", 2**60)
    assert "out of memory" in processes.run("rate", {})["failed"]


@pytest.mark.parametrize("grows_at", [1, 3])
def test_a_case_that_others_crowd_out_is_timed_without_them(processes, monkeypatch, grows_at):
    alive = set()

    class Child:
        def __init__(self, what, case, script):
            self.case, self.steps = case, 0
            alive.add(self)

        def ask(self):
            self.steps += 1
            if self.steps >= grows_at and len(alive) > self.case["room"]:
                return {"failed": "out of memory after 1 s"}
            return {"seconds": self.case["seconds"]}

        def close(self):
            alive.discard(self)

    monkeypatch.setattr(processes, "Child", Child)
    monkeypatch.setattr(processes, "CROWDED", 0)
    sizes = {"flag": (1, 9), "small": (2, 9), "large": (3, 2), "huge": (4, 0)}
    cases = {name: {"steps": 3, "seconds": s, "room": room} for name, (s, room) in sizes.items()}
    found = dict(processes.in_turns(cases))
    assert "out of memory" in found.pop("huge")["failed"] and not alive
    assert {name: own["relative"] for name, own in found.items()} == {
        name: sizes[name][0] for name in ("flag", "small", "large")
    }
