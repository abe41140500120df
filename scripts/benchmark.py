"""Measures memory and time of a BigBird training step, ours beside its peers. Needs Linux.

Each measurement has a process of its own. Results go to results.json in the output folder as they
come, and replace earlier ones of the same case. Then the table and the plots are made from it.
"""

import argparse
import importlib.util
import itertools
import json
import os
import pathlib
import re
import subprocess
import sys
import time
from typing import Any

import benchmark_report
import psutil

WORKLOADS: dict[str, dict[str, int]] = {
    "small": {"width": 256, "length": 4096},
    "base": {"width": 768, "length": 4096},
    "deep": {"width": 256, "length": 16384, "layers": 48},
    "pegasus": {"width": 1024, "length": 3072, "layers": 16, "target": 256, "vocabulary": 96103},
}
FULL = {"recompute_granularity": "full"}
KINDS: dict[str, dict[str, Any]] = {
    "tiled": {"use_gradient_checkpointing": True},
    "full": FULL,
    "selective": {"recompute_activations": True},
    "selective-all": {"recompute_modules": "core_attn,mlp,layernorm"},
    "full-uniform-3": FULL | {"recompute_method": "uniform", "recompute_num_layers": 3},
    "full-block-6": FULL | {"recompute_method": "block", "recompute_num_layers": 6},
    "mix": {"recompute_granularity": "selective*6,full*6"},
    "tiled-uniform-4": {"recompute_method": "uniform", "recompute_num_layers": 4},
    "tiled-uniform-7": {"recompute_method": "uniform", "recompute_num_layers": 7},
}
MODES = ("eager", "function", "jit_compile", "auto_cluster")
# Freed tensors must leave the process at once: no heap for large blocks, and no oneDNN pool. Huge
# pages only make that less slow.
MEMORY_ENV = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
AUTO_CLUSTER_ENV = {"TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"}
RESERVE = 400 * 2**20


def cases(steps: int, longest: list[int]) -> dict[str, dict[str, Any]]:
    """Returns every case by its name, workload/length/kind/mode."""
    found = {}

    def add(workload: str, kind: str, mode: str = "", suffix: str = "", **more: int) -> None:
        mode = mode or ("eager" if kind.startswith("hf") else "function")
        case = {"workload": workload, "kind": kind, "mode": mode, "options": KINDS.get(kind, {})}
        case |= {"steps": steps} | WORKLOADS[workload] | more
        found[f"{workload}/{case['length']}/{kind}/{mode}{suffix}"] = case

    for workload in ("small", "base"):
        for kind, mode in itertools.product(("plain", "selective", "full", "tiled"), MODES):
            add(workload, kind, mode)
        for kind in ("tf.recompute_grad", "hf-off", "hf-on"):
            add(workload, kind)
    for kind in ("selective-all", "full-uniform-3", "full-block-6", "mix", "tiled-uniform-4"):
        add("small", kind)
    add("small", "tiled", suffix="/512-real", tokens=512)
    for kind, length in itertools.product(("plain", "hf-on", "tiled"), (1024, 8192)):
        add("small", kind, length=length)
    add("small", "tiled", length=40960)
    for kind in ("tiled", "tiled-uniform-7"):
        add("deep", kind)
    for kind in ("tiled", "hf-on"):
        add("pegasus", kind)
        add("pegasus", kind, suffix="/greedy-256", beams=1)
        add("pegasus", kind, suffix="/5-beams-64", beams=5, target=64)
    for kind, length in itertools.product(("tiled", "tiled-uniform-4"), longest):
        add("small", kind, length=length, steps=0)
        add("small", kind, suffix="/512-real", length=length, steps=0, tokens=512)
    return found


def run(what: str, case: dict[str, Any], script: str = "benchmark_case.py") -> dict[str, Any]:
    """Runs one measurement, and ends it just before the machine would run out of memory."""
    env = {k: v for k, v in os.environ.items() if k not in (*MEMORY_ENV, *AUTO_CLUSTER_ENV)}
    env |= MEMORY_ENV if what == "memory" else {}
    env |= AUTO_CLUSTER_ENV if case.get("mode") == "auto_cluster" else {}
    command = [
        sys.executable,
        str(pathlib.Path(__file__).with_name(script)),
        what,
        json.dumps(case),
    ]
    start = time.monotonic()
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        while True:
            try:
                output, errors = child.communicate(timeout=0.05)
                break
            except subprocess.TimeoutExpired:
                if psutil.virtual_memory().available < RESERVE:
                    child.kill()
                    return {"failed": f"out of memory after {time.monotonic() - start:.0f} s"}
    if child.returncode:
        return {"failed": errors.decode(errors="replace").strip().rpartition("\n")[2][:200]}
    return dict(json.loads(output.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("benchmark"))
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument(
        "--measure", nargs="*", choices=["time", "memory"], default=["time", "memory"]
    )
    parser.add_argument("--steps", type=int, default=3, help="warm steps to time")
    parser.add_argument(
        "--longest", type=int, nargs="+", default=[], help="lengths to try one step at"
    )
    options = parser.parse_args()
    chosen = {
        n: c for n, c in cases(options.steps, options.longest).items() if re.search(options.only, n)
    }
    if not chosen:
        parser.error(f"no case's name matches {options.only!r}")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        print("Hugging Face's cases are left out; they need: pip install '.[benchmark]'")
        chosen = {name: case for name, case in chosen.items() if not case["kind"].startswith("hf")}
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {"version": 1, "cases": {}}
    if "time" in options.measure and "gflops" not in results:
        results |= run("rate", {})
    for what in options.measure:
        for name, case in chosen.items():
            if what == "time" or case["steps"]:
                found = run(what, case)
                print(name, found, flush=True)
                earlier = {k: v for k, v in results["cases"].get(name, {}).items() if k != "failed"}
                results["cases"][name] = earlier | case | found
                path.write_text(json.dumps(results, indent=1))
    print(benchmark_report.write(results, options.output))


if __name__ == "__main__":
    main()
