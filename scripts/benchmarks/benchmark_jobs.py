"""What `enable_recomputation` does to the training jobs of `job_models.py`.

    python scripts/benchmarks/benchmark_jobs.py [JOB ...] [--without-onednn] [--measure memory time]

Memory is the most that the process holds during a warm step, beyond what it held before. It is
measured from outside, with oneDNN's kernels but not its pool. The times are taken in turns in
another process, under the default allocator. `--plot` draws the memory of the plain step and of the
one line.
"""

import argparse
import ctypes
import json
import statistics
import sys
import time
import warnings
from typing import Any

import numpy as np
from benchmark_case import MIB, one_steps_memory, seconds
from benchmark_processes import answer

SCRIPT, ROUNDS = "benchmark_jobs.py", 5
WAYS: dict[str, dict[str, str] | None] = {
    "plain": None,
    "one line": {},
    "full": {"granularity": "full"},
    "tiled": {"granularity": "tiled"},
}
ONEDNN = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1"}
COLUMNS = {
    **dict.fromkeys([*WAYS, "reported"], ".0f"),
    "gap": ".0e",
    "time": ".2f",
    "first step, more s": ".0f",
}


def started(name: str, way: str) -> tuple[Any, np.ndarray, float]:
    """Returns a job that has taken one step, that step's update, and its time."""
    import keras
    from job_models import JOBS, flat_weights

    import bigbird_ckpt

    keras.utils.set_random_seed(0)
    job = JOBS[name]()
    if (options := WAYS[way]) is not None:
        bigbird_ckpt.enable_recomputation(job.model, **options)
    before, start = flat_weights(job.model), time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        job.step()
    return job, flat_weights(job.model) - before, time.perf_counter() - start


def memory(name: str, **_: Any) -> dict[str, float]:
    """Also gives the largest distance of a first update from the plain one, over its length."""
    import bigbird_ckpt

    jobs, updates, _seconds = zip(*(started(name, way) for way in WAYS), strict=True)

    def reading(job: Any) -> float:
        ctypes.CDLL(None).malloc_trim(0)
        return one_steps_memory(lambda: (job.step(), 0))

    row = {
        way: statistics.median(reading(job) for _ in range(3))
        for way, job in zip(WAYS, jobs, strict=True)
    }
    gap = max(np.linalg.norm(x - updates[0]) for x in updates) / np.linalg.norm(updates[0])
    report: Any = bigbird_ckpt.recomputation_report(jobs[1].model).step
    return row | {"gap": float(gap), "reported": report.memory / MIB}


def times(name: str, **_: Any) -> dict[str, float]:
    (plain, _, first), (ours, _, our_first) = (started(name, way) for way in list(WAYS)[:2])
    rounds = [
        [seconds(lambda j=job: (j.step(), 0)) for job in (plain, ours)] for _ in range(ROUNDS)
    ]
    ratio = statistics.median(b / a for a, b in rounds)
    return {"time": ratio, "first step, more s": our_first - first}


def plot(rows: dict[str, dict[str, float]], path: str) -> None:
    from matplotlib.figure import Figure

    names = sorted(rows, key=lambda name: rows[name]["one line"] / rows[name]["plain"])
    axes = Figure(figsize=(7, 1 + 0.25 * len(names)), layout="constrained").subplots()
    labels = [name.replace("_", " ").capitalize() for name in names]
    for way, label, colour in (("plain", "Plain Keras", "0.8"), ("one line", "The one line", "C0")):
        axes.barh(labels, [rows[name][way] for name in names], label=label, color=colour)
    axes.set(xlabel="Memory of a training step, MiB", ylim=(len(names) - 0.4, -0.6))
    axes.legend(loc="lower right")
    axes.figure.savefig(path, dpi=90)


def main() -> None:
    from job_models import JOBS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument(
        "--measure", nargs="+", choices=["memory", "time"], default=["memory", "time"]
    )
    parser.add_argument("--without-onednn", action="store_true", help="for the memory, as on Arm")
    parser.add_argument("--plot", help="a PNG file")
    options, rows = parser.parse_args(), []
    print(f"| Job | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    for name in options.jobs:
        row = {}
        if "memory" in options.measure:
            row |= answer(SCRIPT, "memory", name=name, env={} if options.without_onednn else ONEDNN)
        if "time" in options.measure:
            row |= answer(SCRIPT, "times", name=name)
        cells = [format(row[key], style) if key in row else "" for key, style in COLUMNS.items()]
        print(f"| {' | '.join([name, *cells])} |", flush=True)
        rows.append(row)
    if "memory" in options.measure:
        share = statistics.median(row["one line"] / row["plain"] for row in rows)
        print(f"The one line takes a median of {share:.2f} of the plain step's memory.")
        if options.plot:
            plot(dict(zip(options.jobs, rows, strict=True)), options.plot)
    if "time" in options.measure:
        print(f"It takes a median of {statistics.median(x['time'] for x in rows):.2f} of its time.")


if __name__ == "__main__":
    if measure := {"memory": memory, "times": times}.get("".join(sys.argv[1:2])):
        print(json.dumps(measure(**json.loads(sys.argv[2]))))
    else:
        main()
