"""A 3D U-Net on a whole scan and two LSTMs on a long series, beside PyTorch's checkpoints.

    python scripts/benchmarks/benchmark_long_inputs.py unet 128 plain one-line 430MiB PyTorch
    python scripts/benchmarks/benchmark_long_inputs.py lstm 4000 plain one-line 30MiB PyTorch

The number is the volume's side or the series' length, and a way with a unit is a `memory_budget`.
Each way has two processes. One measures a warm step's memory with oneDNN's kernels and without its
pool. The other takes its steps in turns with the other ways, under the default allocator.
"""

import argparse
import ctypes
import json
import sys
from typing import Any

from benchmark_case import Case, Step, measure_times, one_steps_memory
from benchmark_jobs import ONEDNN
from benchmark_processes import in_turns, run
from gpu_models import FEATURES, input_shape

SCRIPT, BATCHES = "benchmark_long_inputs.py", {"unet": 1, "lstm": 32}


def keras_step(case: Case, shape: list[int]) -> Step:
    import long_models
    from job_models import floats, under_fit

    import bigbird_ckpt

    model = getattr(long_models, case["model"])(shape)
    job = under_fit(model, floats(*shape), floats(shape[0], *model.output_shape[1:]), "mse")
    if case["way"] != "plain":
        budget = None if case["way"] == "one-line" else case["way"]
        bigbird_ckpt.enable_recomputation(model, memory_budget=budget)
    return lambda: (job.step(), 0)


def torch_step(case: Case, shape: list[int]) -> Step:
    import torch
    from long_models_torch import LSTMs, UNet

    model, x = UNet() if case["model"] == "unet" else LSTMs(FEATURES), torch.randn(shape)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step() -> tuple[Any, int]:
        model(x).square().mean().backward()
        optimizer.step()
        return optimizer.zero_grad(), 0

    return step


def serve(what: str, case: Case) -> None:
    shape = input_shape(case["model"], {"batch": BATCHES[case["model"]], "length": case["size"]})
    step = (torch_step if case["way"] == "PyTorch" else keras_step)(case, shape)
    if what == "memory":
        step()
        ctypes.CDLL(None).malloc_trim(0)
    for figures in measure_times(step) if what == "time" else [{"mib": one_steps_memory(step)}]:
        print(json.dumps(figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(BATCHES))
    parser.add_argument("size", type=int)
    parser.add_argument("ways", nargs="+")
    parser.add_argument("--steps", type=int, default=3, help="warm steps to time, or 0")
    parser.add_argument("--without-onednn", action="store_true", help="for the memory, as on Arm")
    options = parser.parse_args()
    cases = {way: vars(options) | {"way": way} for way in options.ways}
    times = dict(in_turns(cases, SCRIPT)) if options.steps else {}
    for way, case in cases.items():
        memory = run("memory", case | {"env": {} if options.without_onednn else ONEDNN}, SCRIPT)
        print(way, json.dumps(memory | times.get(way, {})), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] in (["memory"], ["time"]):
        serve(sys.argv[1], json.loads(sys.argv[2]))
    else:
        main()
