"""Runs the steps that `benchmark_gpu_steps.py` wrote through JAX, beside PyTorch's.

It needs JAX, PyTorch, `transformers` and PEFT, but neither TensorFlow nor a network. It prints each
step's memory and time, and fails if recomputation changes the gradients by more than rounding.
All steps compile at once, each in a process of its own, and then run one after another.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import pathlib
import sys
import tempfile
import time
from typing import Any

import numpy as np
from gpu_models import FORMAT_VERSION, INDEX, MIB, Sizes

Figures = dict[str, Any]
# The largest distance between two steps' gradients, as a share of their length.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05, "mixed_bfloat16": 0.02}
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95",
    # Matrix products go to cuBLAS, as in PyTorch. Tuning XLA's own would take most of the time.
    "XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false",
}
_compiled: Any = None  # the step of a child process


def compile_step(path: pathlib.Path) -> Figures:
    global _compiled
    import gpu_steps_jax

    start, _compiled = time.perf_counter(), gpu_steps_jax.Step(path)
    return _compiled.facts | {"compiling": time.perf_counter() - start}


def run_step(repeats: int, path: pathlib.Path) -> Figures:
    figures, gradients = _compiled.measured(repeats)
    if figures:
        np.save(path, gradients)
    return figures


def run_pytorch(models: dict[str, Sizes], repeats: int) -> dict[str, Figures]:
    import gpu_models_torch

    return {name: gpu_models_torch.measured(name, sizes, repeats) for name, sizes in models.items()}


def child() -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def our_figures(steps: dict[Any, pathlib.Path], repeats: int) -> dict[Any, Figures]:
    """Takes files by model and way. Each way is compared with its model's first one that runs."""
    children = {key: child() for key in steps}
    pending = {children[key].submit(compile_step, path): key for key, path in steps.items()}
    found = {}
    for done in concurrent.futures.as_completed(pending):
        found[pending[done]] = figures = done.result()
        print(*pending[done], f"compiled in {figures['compiling']:.0f} s.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        files = {key: pathlib.Path(folder, f"{number}.npy") for number, key in enumerate(steps)}
        # The largest runs last, when no other process holds any of the device.
        for key in sorted(steps, key=lambda key: found[key]["planned"]):
            with children[key]:
                found[key] |= children[key].submit(run_step, repeats, files[key]).result()
            print(*key, "ran:", *cells(found[key])[:2], file=sys.stderr)
        first: dict[str, np.ndarray] = {}
        for key in (key for key in steps if files[key].exists()):
            gradients = np.load(files[key])
            if (plain := first.setdefault(key[0], gradients)) is not gradients:
                found[key]["distance"] = np.linalg.norm(gradients - plain) / np.linalg.norm(plain)
    return {key: found[key] for key in steps}


def cells(figures: Figures) -> list[str]:
    if "seconds" not in figures:
        return ["Does not fit", "", "", ""]
    return [
        "Not measured" if figures["bytes"] is None else f"{figures['bytes'] / MIB:.0f}",
        f"{1000 * figures['seconds']:.0f}",
        f"{figures['distance']:.1e}" if "distance" in figures else "",
        str(figures.get("open", "")),
    ]


def read_index(folder: pathlib.Path) -> dict[str, Any]:
    """Returns each model's `sizes` and the files of its `steps`."""
    if not (folder / INDEX).is_file():
        sys.exit(f"{folder} has no {INDEX}. Write it with benchmark_gpu_steps.py.")
    index = json.loads((folder / INDEX).read_text())
    if index["version"] != FORMAT_VERSION:
        sys.exit(f"{folder} is of another version. Write it again with this one.")
    return index["models"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--repeats", type=int, default=5, help="warm steps to time")
    options = parser.parse_args()
    models = read_index(options.folder)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1.")
    os.environ.update(ENVIRONMENT | os.environ.copy())
    sizes = {name: model["sizes"] for name, model in models.items()}
    with child() as process:
        peers = process.submit(run_pytorch, sizes, options.repeats).result()
    for name, figures in peers.items():
        print(name, "ran in PyTorch:", *cells(figures)[:2], file=sys.stderr)
    steps = {
        (name, way): options.folder / file
        for name, model in models.items()
        for way, file in model["steps"].items()
    }
    ours = our_figures(steps, options.repeats)
    print(f"On {next(iter(ours.values()))['device']}:\n")
    print("| Model | Way | Step memory, MiB | Step, ms | Gradients differ by | Loops that wait |")
    print("|---|---|--:|--:|--:|--:|")
    for name, model in models.items():
        rows = {way: ours[name, way] for way in model["steps"]} | {"PyTorch": peers[name]}
        for way, figures in rows.items():
            print(f"| {' | '.join([name, way, *cells(figures)])} |")
    if wrong := [
        " ".join(key)
        for key, figures in ours.items()
        if not figures.get("distance", 0) <= TOLERANCES[sizes[key[0]]["precision"]]
    ]:
        sys.exit(f"These steps' gradients differ by more than rounding: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
