"""Running measurements in processes of their own, without running the machine out of memory."""

import contextlib
import json
import os
import pathlib
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import psutil

Case = dict[str, Any]
# Freed tensors must leave the process at once: no heap for large blocks, and no oneDNN pool. Huge
# pages only make that less slow.
MEMORY_ENV = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
AUTO_CLUSTER_ENV = {"TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"}
RESERVE = 400 * 2**20
# Free memory at which no further case is started beside those that wait for their turn.
CROWDED = 3 * 2**30


class Child:
    """A script that answers with lines of JSON. It is ended just before memory would run out."""

    def __init__(self, what: str, case: Case, script: str = "benchmark_case.py") -> None:
        env = {k: v for k, v in os.environ.items() if k not in (*MEMORY_ENV, *AUTO_CLUSTER_ENV)}
        env |= MEMORY_ENV if what == "memory" else {}
        env |= AUTO_CLUSTER_ENV if case.get("mode") == "auto_cluster" else {}
        env |= case.get("env", {})
        command = [sys.executable, pathlib.Path(__file__).with_name(script), what, json.dumps(case)]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._process: Any = subprocess.Popen(
            command,
            bufsize=0,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
        )

    def ask(self) -> dict[str, Any]:
        """Lets it go on, and returns its next answer, or why it `failed`."""
        start = time.monotonic()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        while psutil.virtual_memory().available >= RESERVE:
            if select.select([self._process.stdout], [], [], 0.05)[0]:
                line = self._process.stdout.readline()
                if line.startswith(b"{"):
                    return dict(json.loads(line))
                if not line:
                    self._errors.seek(0)
                    text = self._errors.read().decode(errors="replace").strip()
                    last = text.rpartition("\n")[2][:200]
                    return {"failed": f"status {self._process.wait()}: {last}"}
        self.close()
        return {"failed": f"out of memory after {time.monotonic() - start:.0f} s"}

    def close(self) -> None:
        with self._process:
            self._process.kill()
        self._errors.close()


def run(what: str, case: Case, script: str = "benchmark_case.py") -> dict[str, Any]:
    """Runs a measurement that has one answer."""
    with contextlib.closing(Child(what, case, script)) as child:
        return child.ask()


def answer(script: str, what: str, **case: Any) -> dict[str, Any]:
    """Like `run`, but a failure ends the program."""
    found = run(what, case, script)
    return sys.exit(f"{case} failed: {found['failed']}") if "failed" in found else found


def in_turns(
    cases: dict[str, Case], script: str = "benchmark_case.py"
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Times the cases' steps in turn, so that a slow minute of the machine hits them all.

    As many wait at once as memory holds. The first case takes part in every such company, and
    `relative` is the median over the rounds of a case's time over the first one's.
    """
    (first, _), *waiting = cases.items()
    children: dict[str, Child] = {}
    results: dict[str, dict[str, Any]] = {}
    times: dict[str, list[float]] = {}

    def step(name: str) -> float | None:
        answer = children[name].ask()
        seconds = answer.pop("seconds", None)
        results[name] |= answer
        if seconds is None:
            children.pop(name).close()
        return seconds

    def start(name: str) -> bool:
        children[name], results[name] = Child("time", cases[name], script), {}
        if (seconds := step(name)) is not None:
            results[name]["first_s"] = seconds
        return seconds is not None

    def was_crowded_out(name: str) -> bool:
        """Forgets a failure that the others caused. The case gets a try in the next company."""
        is_excused = bool(children.keys() - {first}) and "out of memory" in results[name]["failed"]
        if is_excused:
            del results[name]
        return is_excused

    try:
        start(first)
        while True:
            while waiting:
                name, crowd = waiting[0][0], children.keys() - {first}
                if crowd and psutil.virtual_memory().available < CROWDED:
                    break
                if not start(name) and was_crowded_out(name):
                    break
                del waiting[0]
            for _ in range(cases[first]["steps"]):
                for name in list(children):
                    if (seconds := step(name)) is not None:
                        times.setdefault(name, []).append(seconds)
                    elif name != first and was_crowded_out(name):
                        times.pop(name, None)
                        waiting.insert(0, (name, cases[name]))
            for name in [name for name in children if name in times]:
                own = times[name]
                results[name]["step_s"] = statistics.median(own)
                if first in children:
                    beside = zip(own, times[first][-len(own) :], strict=True)
                    results[name]["relative"] = statistics.median(a / b for a, b in beside)
            for name in children.keys() - {first}:
                children.pop(name).close()
            for name in list(results):
                yield name, results[name] if name == first else results.pop(name)
            if not waiting:
                return
    finally:
        for child in children.values():
            child.close()
