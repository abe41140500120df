"""Measures one case in this process and prints the results as JSON. `benchmark.py` starts it."""

import gc
import json
import pathlib
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

Case = dict[str, Any]
# Runs one forward and backward pass. Returns the gradients and their size in bytes.
Step = Callable[[], tuple[Any, int]]
LAYERS, BLOCK, RANDOM_BLOCKS, VOCABULARY = 12, 64, 3, 1000
MIB = 2**20


def forward_flops(case: Case) -> int:
    """Counts the operations in the matrix products of one forward pass."""
    width, length, layers = case["width"], case["length"], case.get("layers", LAYERS)
    keys = BLOCK * (5 + RANDOM_BLOCKS + 2)  # the 2 stands for the global rows
    total = layers * length * (24 * width + 4 * keys) * width
    if target := case.get("target"):
        total += (
            layers * (target * (28 * width + 4 * (target + length)) + length * 4 * width) * width
        )
        total += 2 * target * width * case["vocabulary"]
    return total


def token_ids(case: Case) -> np.ndarray:
    ids = np.random.default_rng(0).integers(3, VOCABULARY, (1, case["length"]))
    ids[:, case.get("tokens", case["length"]) :] = 0
    return ids


def our_params(case: Case) -> dict[str, Any]:
    width = case["width"]
    params = {
        "vocab_size": case.get("vocabulary", VOCABULARY),
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": width // 64,
        "num_hidden_layers": case.get("layers", LAYERS),
        "block_size": BLOCK,
        "num_rand_blocks": RANDOM_BLOCKS,
        "max_encoder_length": case["length"],
        "max_position_embeddings": case["length"],
        "attention_probs_dropout_prob": 0.0,
        "skip_padding": "tokens" in case or "quick_warm_up" in case,
    }
    if "target" in case:
        params |= {"norm_type": "prenorm", "hidden_act": "relu", "use_bias": False}
        params |= {"rescale_embedding": True, "max_decoder_length": case["target"]}
        params |= {"beam_size": case.get("beams", 1)}
    return params | case["options"]


def tensorflow_step(case: Case) -> Step:
    import tensorflow as tf

    from bigbird_ckpt.core.modeling import BertModel, TransformerModel
    from bigbird_ckpt.recompute.runtime.memory import tensor_bytes

    model_class = TransformerModel if "target" in case else BertModel
    model = model_class(our_params(case), dtype=case.get("precision"))
    ids = tf.constant(token_ids(case), tf.int32)
    if "beams" in case:
        generate = tf.function(model.generate)
        return lambda: (whole_length(generate(ids).numpy(), case["target"]), 0)
    if (
        case["kind"] == "tf.recompute_grad"
    ):  # it takes no keywords, and its dropout gradients are wrong
        for layer in model.encoder.encoder_layers:
            layer.call = lambda x, call=layer.call, **kwargs: tf.recompute_grad(
                lambda x: call(x, **kwargs)
            )(x)
    probe = tf.cos(tf.range(case["width"], dtype=tf.float32))

    def loss(ids: tf.Tensor) -> tf.Tensor:
        if "target" in case:
            return tf.reduce_mean(model.token_losses(ids, ids[:, : case["target"]], training=True))
        sequence, pooled = (tf.cast(x, tf.float32) for x in model(ids, training=True))
        return tf.reduce_mean(tf.linalg.matvec(sequence, probe)) + tf.reduce_mean(pooled)

    def gradients(ids: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            value = loss(ids)
        return [tf.convert_to_tensor(g) for g in tape.gradient(value, model.trainable_weights)]

    if case["mode"] != "eager":
        gradients = tf.function(gradients, jit_compile=case["mode"] == "jit_compile")
    # The same program, but for the first step it skips nearly every tile.
    first = [tf.constant(token_ids(case | {"tokens": BLOCK}), tf.int32)] * ("quick_warm_up" in case)
    return lambda: (grads := gradients(first.pop() if first else ids), tensor_bytes(grads))


def whole_length(ids: np.ndarray, length: int) -> None:
    """Times compare only if no search ends early."""
    if np.count_nonzero(ids) < length:
        raise RuntimeError(f"The search gave {np.count_nonzero(ids)} of {length} tokens.")


def torch_model(case: Case) -> Any:
    import transformers

    width, layers = case["width"], case.get("layers", LAYERS)
    common = {
        "vocab_size": case.get("vocabulary", VOCABULARY),
        "block_size": BLOCK,
        "num_random_blocks": RANDOM_BLOCKS,
        "max_position_embeddings": case["length"],
        "use_cache": "beams" in case,
    }
    if "target" in case:
        sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
        stacks = {f"{s}_{name}": n for s in ("encoder", "decoder") for name, n in sizes.items()}
        config = transformers.BigBirdPegasusConfig(
            d_model=width, activation_function="relu", **stacks, **common
        )
        return transformers.BigBirdPegasusForConditionalGeneration(config)
    config = transformers.BigBirdConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 64,
        num_hidden_layers=layers,
        attention_probs_dropout_prob=0.0,
        **common,
    )
    return transformers.BigBirdModel(config)


def torch_step(case: Case) -> Step:
    import torch

    model = torch_model(case).train("beams" not in case)
    ids, probe = torch.tensor(token_ids(case)), torch.arange(case["width"]).cos()
    if "beams" in case:
        options = {"num_beams": case["beams"], "max_new_tokens": case["target"], "do_sample": False}
        return lambda: (whole_length(model.generate(ids, **options).numpy(), case["target"]), 0)
    if case["kind"] == "hf-on":
        model.gradient_checkpointing_enable()

    def step() -> tuple[Any, int]:
        if "target" in case:
            model(ids, labels=ids[:, : case["target"]].clone()).loss.backward()
        else:
            outputs = model(ids)
            ((outputs.last_hidden_state @ probe).mean() + outputs.pooler_output.mean()).backward()
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        model.zero_grad()
        return grads, sum(g.nbytes for g in grads)

    return step


def resident(field: str) -> float:
    """Reads VmRSS or VmHWM, in MiB."""
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def peak_mib() -> float:
    """Returns the most memory that this process has held, as Linux counts it."""
    return resident("VmHWM")


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def one_steps_memory(step: Step) -> float:
    gc.collect()
    time.sleep(1)  # other threads may still be freeing the last step's tensors
    before = resident("VmRSS")
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    _, size = step()
    return peak_mib() - before - size / MIB


def measure_memory(step: Step) -> dict[str, float]:
    step()
    return {"step_mib": one_steps_memory(step)}


def measure_times(step: Step) -> Iterator[dict[str, float]]:
    """Takes a step for each line of input."""
    for _ in sys.stdin:
        yield {"seconds": seconds(step), "peak_mib": peak_mib()}


def matrix_product_rate() -> dict[str, float]:
    import tensorflow as tf

    a = tf.random.normal([3072, 3072])
    return {"gflops": 2 * 3072**3 / min(seconds(lambda: a @ a) for _ in range(8)) / 1e9}


def main(what: str, case: Case) -> Iterable[dict[str, float]]:
    if what == "rate":
        return [matrix_product_rate()]
    is_long = case["workload"] != "small" or case["length"] > 8192
    if what == "memory" and is_long and case["kind"].startswith("tiled"):
        case |= {"quick_warm_up": True}
    step = torch_step(case) if case["kind"].startswith("hf") else tensorflow_step(case)
    return [measure_memory(step)] if what == "memory" else measure_times(step)


if __name__ == "__main__":
    for answer in main(sys.argv[1], json.loads(sys.argv[2])):
        print(json.dumps(answer), flush=True)
