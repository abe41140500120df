"""Compiles the steps that `benchmark_gpu_steps.py` wrote for an H100, on a machine without one.

It prints the temporary memory that XLA plans, and runs nothing. It needs `ptxas` on the PATH, and:

    pip install numpy scipy ml_dtypes opt_einsum
    pip install --no-deps {jax,jaxlib,jax-cuda13-pjrt,jax-cuda13-plugin}==0.10.2
"""

import argparse
import os
import pathlib

import gpu_steps_jax
from benchmark_gpu import ENVIRONMENT, child, read_index
from gpu_models import MIB
from jax._src.interpreters.mlir import ir, make_ir_context
from jax._src.lib import xla_client
from jax.experimental.topologies import get_topology_desc

H100_SXM = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84978434048,
    "memory_bandwidth": 3352320000000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


def planned(path: pathlib.Path) -> tuple[int, int]:
    """Returns a step's temporary MiB, and the number of its loops that wait for the host."""
    fields = " ".join(f"{name}: {value}" for name, value in H100_SXM.items())
    target = (
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ major: 9 }} }} "
        'platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } '
        'device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    (device,) = get_topology_desc("H100", "cuda", target_config=target, topology="1x1x1").devices
    with make_ir_context():
        module = ir.Module.parse(gpu_steps_jax.read(path)["program"])
        devices = xla_client.DeviceList((device,))
        program = device.client.compile(module, devices, gpu_steps_jax.compile_options())
    plan = gpu_steps_jax.plan_of(program)
    return round(plan["planned"] / MIB), plan["open"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=pathlib.Path)
    folder = parser.parse_args().folder
    models = read_index(folder)
    os.environ.update(ENVIRONMENT | {"JAX_PLATFORMS": "cpu"} | os.environ.copy())
    print("| Model | Way | Planned MiB, not run | Loops that wait |\n|---|---|--:|--:|")
    for name, model in models.items():
        for way, file in model["steps"].items():
            with child() as process:
                mib, waiting = process.submit(planned, folder / file).result()
            print(f"| {name} | {way} | {mib} | {waiting} |", flush=True)


if __name__ == "__main__":
    main()
