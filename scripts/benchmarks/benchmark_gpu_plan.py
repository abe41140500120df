"""What XLA plans for a training step on an H100, and what the step then takes on a real one.

Planning needs no GPU. JAX compiles, from a folder of its own, and needs `ptxas` on the PATH:

    pip install --no-deps --target jax-site jax==0.10.2 jaxlib==0.10.2 \\
        jax-cuda13-pjrt==0.10.2 jax-cuda13-plugin==0.10.2

With `--keep FOLDER` the steps stay there as StableHLO. On a machine that has a GPU and JAX, and
needs no TensorFlow, `benchmark_gpu_plan.py run FILE` runs one of them on random weights.
"""

import argparse
import json
import os
import pathlib
import statistics
import sys
import tempfile
import time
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
# Gemma 2 2B in KerasHub's terms. It trains LoRA of rank 8 on one sequence, in bfloat16.
GEMMA = {
    "vocabulary_size": 256_000,
    "num_layers": 26,
    "num_query_heads": 8,
    "num_key_value_heads": 4,
    "hidden_dim": 2304,
    "intermediate_dim": 18_432,
    "head_dim": 256,
    "use_post_ffw_norm": True,
    "use_post_attention_norm": True,
    "attention_logit_soft_cap": 50.0,
    "final_logit_soft_cap": 30.0,
    "use_sliding_window_attention": True,
    "sliding_window_size": 4096,
}
GEMMA_LENGTH = 8192
STEPS = [*POLICIES, "gemma-off", "gemma-full", "gemma-tiled"]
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


def bigbird_step(policy: str) -> tuple[Any, Any]:
    import keras
    import tensorflow as tf

    from bigbird_ckpt import BertModel

    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    model = BertModel(benchmark_case.our_params(SIZES | {"options": POLICIES[policy]}))

    def step(ids: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            outputs = model(ids, training=True)
            loss = sum(tf.reduce_mean(tf.square(tf.cast(y, tf.float32))) for y in outputs)
        return list(map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights)))

    return step, tf.ones([BATCH, SIZES["length"]], tf.int32)


def gemma_step(policy: str) -> tuple[Any, Any]:
    import keras
    import keras_hub
    import tensorflow as tf

    import bigbird_ckpt

    def zeros(_: Any, shape: Any, dtype: Any = None) -> tf.Tensor:
        return tf.zeros(shape, dtype)

    with mock.patch.object(keras.initializers.VarianceScaling, "__call__", zeros):  # saves a minute
        backbone = keras_hub.models.GemmaBackbone(**GEMMA, dtype="bfloat16")
    backbone.enable_lora(8)
    model = keras_hub.models.GemmaCausalLM(backbone, preprocessor=None)
    model.compile(keras.optimizers.AdamW(1e-4))
    model.optimizer.build(model.trainable_weights)
    if policy != "off":
        bigbird_ckpt.enable_recomputation(model, granularity=policy)
    ids = tf.ones([1, GEMMA_LENGTH], tf.int32)
    return model.train_step, ({"token_ids": ids, "padding_mask": ids}, ids)


def export(path: str, name: str) -> dict[str, Any]:
    """Writes the StableHLO of the step that the layers trace when they see a GPU."""
    import tensorflow as tf

    step, batch = (bigbird_step if name in POLICIES else gemma_step)(name.removeprefix("gemma-"))
    compiled = tf.function(step, jit_compile=True, autograph=False)
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    with mock.patch.object(tf.config, "get_visible_devices", return_value=[gpu]):
        text = compiled.experimental_get_compiler_ir(batch)("stablehlo")
    pathlib.Path(path).write_text(text.replace("mhlo.copy", "stablehlo.convert"))  # JAX has no MHLO
    return {}


def compile_for(
    device: Any, path: str, loads: bool = True
) -> tuple[Any, list[tuple[list[int], str]]]:
    """Returns the program, and the shape and MLIR's element type of each of its arguments."""
    from jax._src import compiler
    from jax._src.interpreters.mlir import ir, make_ir_context
    from jax._src.lib import xla_client

    with make_ir_context():
        module = ir.Module.parse(pathlib.Path(path).read_text())
        inputs = map(ir.RankedTensorType, ir.SymbolTable(module.operation)["main"].type.inputs)
        arguments = [(x.shape, str(x.element_type)) for x in inputs]
        options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
        make = device.client.compile_and_load if loads else device.client.compile
        return make(module, xla_client.DeviceList((device,)), options), arguments


def run(path: str) -> dict[str, Any]:
    """Times a step on the first GPU. The peak counts the weights, and all else that it holds."""
    import jax

    (device, *_), start = jax.devices("gpu"), time.perf_counter()
    jax.config.update("jax_enable_x64", True)
    program, arguments = compile_for(device, path)
    compile_s, floats = time.perf_counter() - start, {"f32": "float32", "bf16": "bfloat16"}

    def filled(shape: list[int], element: str) -> Any:
        if element not in floats:
            return jax.numpy.ones(shape, element.replace("i", "int"))
        return jax.numpy.abs(0.01 * jax.random.normal(jax.random.key(0), shape, floats[element]))

    values, times = [filled(*argument) for argument in arguments], []
    for _ in range(6):
        given = [x if x.nbytes > benchmark_case.MIB else x.copy() for x in values]
        start = time.perf_counter()
        jax.block_until_ready(program.execute(given))
        times.append(time.perf_counter() - start)
    return {
        "device": device.device_kind,
        "peak_mib": round(device.memory_stats()["peak_bytes_in_use"] / benchmark_case.MIB),
        "step_s": round(statistics.median(times[1:]), 4),
        "compile_s": round(compile_s),
    }


def plan(path: str, **_: object) -> dict[str, Any]:
    from jax.experimental.topologies import get_topology_desc

    fields = " ".join(f"{name}: {value}" for name, value in H100_SXM.items())
    target = (
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ major: 9 }} }} "
        'platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } '
        'device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    (device,) = get_topology_desc("H100", "cuda", target_config=target, topology="1x1x1").devices
    program, _ = compile_for(device, path, loads=False)
    lines = program.hlo_modules()[0].to_string().splitlines()
    are_known = ["known_trip_count" in line for line in lines if " while(" in line]
    memory = program.get_compiled_memory_stats()
    return {
        "arguments": round(memory.argument_size_in_bytes / benchmark_case.MIB),
        "temporaries": round(memory.temp_size_in_bytes / benchmark_case.MIB),
        "loops": len(are_known),
        "unknown": are_known.count(False),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jax_site", help="the folder that JAX was installed into")
    parser.add_argument("--only", nargs="*", choices=STEPS, default=STEPS)
    parser.add_argument("--keep", help="a folder in which to leave the StableHLO of each step")
    options = parser.parse_args()
    env = {"PYTHONPATH": os.path.abspath(options.jax_site), "JAX_PLATFORMS": "cpu"}
    print("| Step | Weights and inputs, MiB | Temporaries, MiB | Loops | Of unknown length |")
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(options.keep or folder, f"{name}.mlir")
            answer(SCRIPT, "export", path=path, name=name)
            found = answer(SCRIPT, "plan", path=path, env=env)
        print(f"| {' | '.join([name, *map(str, found.values())])} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] in (["export"], ["plan"]):
        print(json.dumps((export if sys.argv[1] == "export" else plan)(**json.loads(sys.argv[2]))))
    elif sys.argv[1:2] == ["run"]:
        print(sys.argv[2], json.dumps(run(sys.argv[2])))
    else:
        main()
