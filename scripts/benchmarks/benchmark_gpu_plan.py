"""What XLA plans for a training step on an H100. The step is compiled, and not run.

It needs no GPU. JAX does the compiling, from a folder of its own, and needs `ptxas` on the PATH:

    pip install --no-deps --target jax-site jax==0.10.2 jaxlib==0.10.2 \\
        jax-cuda13-pjrt==0.10.2 jax-cuda13-plugin==0.10.2
"""

import argparse
import json
import os
import pathlib
import sys
import tempfile
from typing import Any
from unittest import mock

import benchmark_case
from benchmark_processes import answer

SCRIPT = "benchmark_gpu_plan.py"
SIZES, BATCH = {"width": 768, "length": 4096, "layers": 6}, 4
POLICIES: dict[str, dict[str, Any]] = {
    "off": {},
    "full": {"recompute_granularity": "full"},
    "tiled": {"use_gradient_checkpointing": True},
}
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


def export(path: str, options: dict[str, Any]) -> dict[str, Any]:
    """Writes the StableHLO of the step that the layers trace when they see a GPU."""
    import keras
    import tensorflow as tf

    from bigbird_ckpt import BertModel

    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    model = BertModel(benchmark_case.our_params(SIZES | {"options": options}))

    @tf.function(jit_compile=True)
    def step(ids: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            outputs = model(ids, training=True)
            loss = sum(tf.reduce_mean(tf.square(tf.cast(y, tf.float32))) for y in outputs)
        return list(map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights)))

    ids = tf.ones([BATCH, SIZES["length"]], tf.int32)
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    with mock.patch.object(tf.config, "get_visible_devices", return_value=[gpu]):
        text = step.experimental_get_compiler_ir(ids)("stablehlo")
    pathlib.Path(path).write_text(text.replace("mhlo.copy", "stablehlo.convert"))  # JAX has no MHLO
    return {}


def plan(path: str, **_: object) -> dict[str, Any]:
    from jax._src import compiler
    from jax._src.interpreters.mlir import ir, make_ir_context
    from jax._src.lib import xla_client
    from jax.experimental.topologies import get_topology_desc

    fields = " ".join(f"{name}: {value}" for name, value in H100_SXM.items())
    target = (
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ major: 9 }} }} "
        'platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } '
        'device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    (device,) = get_topology_desc("H100", "cuda", target_config=target, topology="1x1x1").devices
    with make_ir_context():
        module = ir.Module.parse(pathlib.Path(path).read_text())
        options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
        program = device.client.compile(module, xla_client.DeviceList((device,)), options)
    lines = program.hlo_modules()[0].to_string().splitlines()
    are_known = ["known_trip_count" in line for line in lines if " while(" in line]
    size = program.get_compiled_memory_stats().temp_size_in_bytes / benchmark_case.MIB
    return {"mib": round(size), "loops": len(are_known), "unknown": are_known.count(False)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jax_site", help="the folder that JAX was installed into")
    parser.add_argument("--only", nargs="*", choices=list(POLICIES), default=list(POLICIES))
    options = parser.parse_args()
    env = {"PYTHONPATH": os.path.abspath(options.jax_site), "JAX_PLATFORMS": "cpu"}
    print("| Policy | Temporaries, MiB | Loops | Of unknown length |\n|---|--:|--:|--:|")
    for name in options.only:
        with tempfile.NamedTemporaryFile(suffix=".mlir") as file:
            answer(SCRIPT, "export", path=file.name, options=POLICIES[name])
            found = answer(SCRIPT, "plan", path=file.name, env=env)
        print(f"| {' | '.join([name, *map(str, found.values())])} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] in (["export"], ["plan"]):
        print(json.dumps((export if sys.argv[1] == "export" else plan)(**json.loads(sys.argv[2]))))
    else:
        main()
