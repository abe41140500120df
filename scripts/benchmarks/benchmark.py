"""Measures memory and time of a BigBird training step, ours beside its peers. Needs Linux.

Each measurement has a process of its own. Results go to results.json in the output folder as they
come, and replace earlier ones of the same case. Then the table and the plots are made from it.
"""

import argparse
import importlib.util
import itertools
import json
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import benchmark_report
from benchmark_processes import in_turns, run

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
MODES = ("function", "jit_compile", "eager", "auto_cluster")
VARIANTS: dict[str, dict[str, Any]] = {
    "/pool": {"env": {"TF_ENABLE_ONEDNN_OPTS": "1"}},
    "/no-pool": {"env": {"TF_ENABLE_ONEDNN_OPTS": "0"}},
    "/bfloat16": {"precision": "mixed_bfloat16"},
}


def cases(steps: int, longest: list[int]) -> dict[str, dict[str, Any]]:
    """Returns every case by its name, workload/length/kind/mode."""
    found = {}

    def add(workload: str, kind: str, mode: str = "", suffix: str = "", **more: Any) -> None:
        mode = mode or ("eager" if kind.startswith("hf") else "function")
        case = {"workload": workload, "kind": kind, "mode": mode, "options": KINDS.get(kind, {})}
        case |= {"steps": steps} | WORKLOADS[workload] | more
        found[f"{workload}/{case['length']}/{kind}/{mode}{suffix}"] = case

    for workload in ("small", "base"):
        for kind in ("hf-off", "hf-on", "tf.recompute_grad"):
            add(workload, kind)
        for mode, kind in itertools.product(MODES, ("plain", "selective", "full", "tiled")):
            add(workload, kind, mode)
        for suffix, kind in itertools.product(VARIANTS, ("plain", "tiled")):
            add(workload, kind, suffix=suffix, **VARIANTS[suffix])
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


def measurements(
    what: str, chosen: dict[str, dict[str, Any]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each case's result. Cases that do the same work are timed in turns, the flag first."""
    if what == "memory":
        measurable = {n: c for n, c in chosen.items() if c["steps"] and "env" not in c}
        yield from ((name, run(what, case)) for name, case in measurable.items())
        return
    alike: dict[Any, dict[str, Any]] = {}
    for name, case in sorted(chosen.items(), key=lambda c: not c[0].endswith("/tiled/function")):
        key = (case["workload"], case["length"], case.get("beams")) if case["steps"] else name
        alike.setdefault(key, {})[name] = case
    for group in alike.values():
        has_flag = "/tiled/function" in next(iter(group))
        for name, found in in_turns(group):
            yield name, {k: v for k, v in found.items() if k != "relative" or has_flag}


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
        for name, found in measurements(what, chosen):
            print(name, found, flush=True)
            earlier = results["cases"].get(name, {}).items()
            stale = ("failed", *(["relative"] if what == "time" else []))
            kept = {key: value for key, value in earlier if key not in stale}
            results["cases"][name] = kept | chosen[name] | found
            path.write_text(json.dumps(results, indent=1))
    print(benchmark_report.write(results, options.output))


if __name__ == "__main__":
    main()
