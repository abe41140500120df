"""Runs the steps that `benchmark_gpu_steps.py` wrote through JAX, beside PyTorch's.

It needs JAX, PyTorch, `transformers` and PEFT, but neither TensorFlow nor a network. It prints each
step's memory and time, and fails if recomputation changes the gradients by more than rounding.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import lzma
import os
import pathlib
import statistics
import sys
import time
from typing import Any

import jax
import jax.extend
import numpy as np
from gpu_models import FORMAT_VERSION, INDEX

MIB = 2**20
# The largest difference between two steps' gradients, as a share of their length.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05, "mixed_bfloat16": 0.05}


@dataclasses.dataclass
class Step:
    """A compiled step. `figures` gets its `bytes` and `seconds` once it has run."""

    program: Any
    arguments: list[dict[str, Any]]
    gradient_count: int
    figures: dict[str, Any]

    @property
    def planned_bytes(self) -> int:
        return int(self.program.get_compiled_memory_stats().temp_size_in_bytes)


def compiled(path: pathlib.Path) -> Step:
    content, device = json.loads(lzma.decompress(path.read_bytes())), jax.devices()[0]
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    program = device.client.compile_and_load(content["program"], [device], options)
    lines = program.hlo_modules()[0].to_string().splitlines()
    waiting = sum(" while(" in line and "known_trip_count" not in line for line in lines)
    return Step(program, content["arguments"], content["gradients"], {"waiting": waiting})


@functools.cache
def drawn(seed: int, shape: tuple[int, ...], dtype: str, mean: float, spread: float) -> np.ndarray:
    normal = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return (mean + spread * normal).astype(dtype)


def on_device(argument: dict[str, Any]) -> jax.Array:
    if "entries" in argument:
        return jax.device_put(np.array(argument["entries"], argument["dtype"]))
    return jax.device_put(drawn(**argument | {"shape": tuple(argument["shape"])}))


def run(step: Step, repeats: int) -> list[np.ndarray]:
    """Fills in the step's figures, and returns its gradients."""
    device, times = jax.devices()[0], []
    weights = [on_device(x) if "seed" in x else None for x in step.arguments]

    def once() -> list[jax.Array]:
        # A step uses up the arguments that it changes, such as its seeds.
        pairs = zip(step.arguments, weights, strict=True)
        given = jax.block_until_ready([on_device(x) if w is None else w for x, w in pairs])
        start = time.perf_counter()
        results = jax.block_until_ready(step.program.execute(given))
        times.append(time.perf_counter() - start)
        return list(results[: step.gradient_count])

    gradients = jax.device_get(once())
    for _ in range(repeats):
        once()
    step.figures |= {"seconds": statistics.median(times[1:]), "bytes": None}
    if stats := device.memory_stats():
        # JAX cannot reset its peak, so the memory in use is filled up to it first.
        gap = stats["peak_bytes_in_use"] - stats["bytes_in_use"] - step.planned_bytes
        filler = [jax.numpy.zeros(64 * MIB, np.uint8) for _ in range(gap // (64 * MIB) + 1)]
        jax.block_until_ready(filler)
        before = device.memory_stats()["bytes_in_use"]
        once()
        peak = device.memory_stats()["peak_bytes_in_use"]
        step.figures["bytes"] = peak - before - sum(g.nbytes for g in gradients)
    return gradients


def difference(gradients: list[np.ndarray], reference: list[np.ndarray]) -> float:
    """Returns the distance between two steps' gradients, over the length of the second's."""
    squares = np.zeros(2)
    for a, b in zip(gradients, reference, strict=True):
        a, b = a.astype(np.float32), b.astype(np.float32)
        squares += np.square(a - b).sum(), np.square(b).sum()
    return float(np.sqrt(squares[0] / squares[1]))


def our_figures(folder: pathlib.Path, models: dict[str, Any], repeats: int) -> dict[Any, Any]:
    """Returns the figures by model and way. Each way is compared with the plainest one that ran."""
    files = {(name, way): file for name in models for way, file in models[name]["steps"].items()}
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        steps = dict(zip(files, pool.map(compiled, map(folder.joinpath, files.values()))))  # noqa: B905
    gradients = {}
    for key, step in sorted(steps.items(), key=lambda item: item[1].planned_bytes):
        try:
            gradients[key] = run(step, repeats)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
    for name in models:
        ran = [key for key in steps if key[0] == name and key in gradients]
        for key in ran[1:]:
            steps[key].figures["difference"] = difference(gradients[key], gradients[ran[0]])
    return {key: step.figures for key, step in steps.items()}


def row(name: str, way: str, figures: dict[str, Any]) -> str:
    if "seconds" not in figures:
        return f"| {name} | {way} | Does not fit | | | |"
    cells = [
        "Not measured" if figures["bytes"] is None else f"{figures['bytes'] / MIB:.0f}",
        f"{1000 * figures['seconds']:.1f}",
        f"{figures['difference']:.1e}" if "difference" in figures else "",
        str(figures.get("waiting", "")),
    ]
    return f"| {' | '.join([name, way, *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--repeats", type=int, default=10, help="warm steps to time")
    options = parser.parse_args()
    if not (options.folder / INDEX).is_file():
        parser.error(f"{options.folder} has no {INDEX}. Write it with benchmark_gpu_steps.py.")
    index = json.loads((options.folder / INDEX).read_text())
    if index["version"] != FORMAT_VERSION:
        parser.error(f"{options.folder} is of another version. Write it again with this one.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    jax.config.update("jax_enable_x64", True)
    import gpu_models_torch

    models = index["models"]
    peers = {n: gpu_models_torch.measured(n, models[n]["sizes"], options.repeats) for n in models}
    ours = our_figures(options.folder, models, options.repeats)
    print(f"On {jax.devices()[0].device_kind}, with JAX {jax.__version__}:\n")
    print("| Model | Way | Step memory, MiB | Step, ms | Gradients differ by | Loops that wait |")
    print("|---|---|--:|--:|--:|--:|")
    for name, model in models.items():
        print("\n".join(row(name, way, ours[name, way]) for way in model["steps"]))
        print(row(name, "PyTorch", peers[name]))
    if wrong := [
        f"{name} {way}"
        for (name, way), figures in ours.items()
        if not figures.get("difference", 0) <= TOLERANCES[models[name]["sizes"]["precision"]]
    ]:
        sys.exit(f"These steps' gradients differ by more than rounding: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
