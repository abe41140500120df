"""Tiled recomputation of stock and hand-written Keras transformers, beside the alternatives.

Each model has four post-norm blocks of width 256 with 4 heads, and takes one example. Times are
measured with oneDNN's memory pool off and on.
"""

import argparse
import json
import re
import sys
from typing import Any

import benchmark_case
import numpy as np
from benchmark_processes import in_turns, run

SCRIPT = "benchmark_attention.py"
BLOCKS, WIDTH, HEADS, LENGTH = 4, 256, 4, 4096
Case = dict[str, Any]
# The first way of each workload is the one that the others' times are divided by.
WORKLOADS: dict[str, tuple[Case, tuple[str, ...]]] = {
    "stock, dropout": ({"rate": 0.1}, ("tiled", "plain", "full", "keras.remat", "PyTorch")),
    "stock, no dropout": ({"rate": 0.0}, ("tiled", "plain", "full", "keras.remat", "PyTorch")),
    "stock, dropout, unknown length": ({"rate": 0.1, "unknown": True}, ("tiled",)),
    "by hand, dropout": ({"rate": 0.1, "by_hand": True}, ("tiled", "plain", "full")),
    **{
        f"window of 256, {length} tokens": (
            {"rate": 0.0, "by_hand": True, "blocks": 1, "window": 256, "length": length},
            ("tiled",),
        )
        for length in (LENGTH, 4 * LENGTH, 16 * LENGTH)
    },
    "one block, 4096 tokens": ({"rate": 0.0, "blocks": 1}, ("tiled",)),
    "one block, 40,960 tokens": ({"rate": 0.0, "blocks": 1, "length": 10 * LENGTH}, ("tiled",)),
}


def keras_model(case: Case) -> Any:
    import keras
    from keras import layers, ops

    rate, size = case["rate"], WIDTH // HEADS

    class ByHand(layers.Layer):
        """Causal attention with capped scores, in which all heads share one of keys and values."""

        def __init__(self) -> None:
            super().__init__()
            self.query = layers.EinsumDense("btw,whd->bthd", (None, HEADS, size))
            self.key, self.value, self.out = (layers.Dense(n) for n in (size, size, WIDTH))
            self.dropout = layers.Dropout(rate)

        def call(self, x: Any, memory: Any) -> Any:
            scores = ops.einsum("bthd,bsd->bhts", self.query(x), self.key(memory)) * size**-0.5
            places = ops.arange(ops.shape(x)[1])
            back = places[:, None] - places
            is_seen = (back >= 0) & (back < case["window"]) if "window" in case else back >= 0
            scores = ops.where(is_seen, 30 * ops.tanh(scores / 30), -1e9)
            mixed = ops.einsum(
                "bhts,bsd->bthd", self.dropout(ops.softmax(scores)), self.value(memory)
            )
            return self.out(ops.reshape(mixed, ops.shape(x)))

    class Block(layers.Layer):
        def __init__(self) -> None:
            super().__init__()
            stock = not case.get("by_hand")
            self.attend = (
                layers.MultiHeadAttention(HEADS, size, dropout=rate) if stock else ByHand()
            )
            self.expand, self.project = layers.Dense(4 * WIDTH, "gelu"), layers.Dense(WIDTH)
            self.norms = [layers.LayerNormalization() for _ in range(2)]
            self.dropouts = [layers.Dropout(rate) for _ in range(2)]

        def call(self, x: Any) -> Any:
            x = self.norms[0](x + self.dropouts[0](self.attend(x, x)))
            return self.norms[1](x + self.dropouts[1](self.project(self.expand(x))))

    class Remat(Block):
        def call(self, x: Any) -> Any:
            return keras.remat(super().call)(x) if self.built else super().call(x)

    kind = Remat if case["way"] == "keras.remat" else Block
    blocks = [kind() for _ in range(case.get("blocks", BLOCKS))]
    return keras.Sequential([keras.Input([None, WIDTH]), *blocks])


def make_step(case: Case) -> benchmark_case.Step:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1, case.get("length", LENGTH), WIDTH)).astype("float32")
    probe = rng.normal(size=WIDTH).astype("float32")
    return (torch_step if case["way"] == "PyTorch" else keras_step)(case, x, probe)


def keras_step(case: Case, x: np.ndarray, probe: np.ndarray) -> benchmark_case.Step:
    import tensorflow as tf

    import bigbird_ckpt
    from bigbird_ckpt.recompute.runtime.memory import tensor_bytes

    model, batch = keras_model(case), tf.constant(x)
    if case["way"] in ("tiled", "full"):
        bigbird_ckpt.enable_recomputation(model, granularity=case["way"])
    shape = [None, None, WIDTH] if case.get("unknown") else x.shape

    @tf.function(input_signature=[tf.TensorSpec(shape)], jit_compile=case.get("jit_compile", False))
    def gradients(x: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.linalg.matvec(model(x, training=True), probe))
        return tape.gradient(loss, model.trainable_weights)

    return lambda: (grads := gradients(batch), tensor_bytes(grads))


def torch_step(case: Case, x: np.ndarray, probe: np.ndarray) -> benchmark_case.Step:
    import torch
    from torch.utils.checkpoint import checkpoint

    options = (WIDTH, HEADS, 4 * WIDTH, case["rate"], "gelu")
    blocks = [torch.nn.TransformerEncoderLayer(*options, batch_first=True) for _ in range(BLOCKS)]
    weights = [weight for block in blocks for weight in block.parameters()]

    def step() -> tuple[Any, int]:
        y = torch.from_numpy(x)
        for block in blocks:
            y = checkpoint(block, y, use_reentrant=False)
        grads = torch.autograd.grad((y @ torch.from_numpy(probe)).mean(), weights)
        return grads, sum(grad.nbytes for grad in grads)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for `workload/way`")
    kinds = ["memory", "time", "pooled"]
    parser.add_argument("--measure", nargs="*", choices=kinds, default=kinds)
    parser.add_argument("--steps", type=int, default=3, help="warm steps to time")
    options = parser.parse_args()
    for title, (sizes, ways) in WORKLOADS.items():
        cases = {f"{title}/{way}": sizes | {"way": way, "steps": options.steps} for way in ways}
        cases = {name: case for name, case in cases.items() if re.search(options.only, name)}
        for what in options.measure if cases else ():
            if what == "memory":
                results = ((name, run(what, case, SCRIPT)) for name, case in cases.items())
            else:
                pool = {"env": {"TF_ENABLE_ONEDNN_OPTS": str(int(what == "pooled"))}}
                results = in_turns({name: case | pool for name, case in cases.items()}, SCRIPT)
            for name, found in results:
                print(name, what, json.dumps(found), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["memory"]:
        print(json.dumps(benchmark_case.measure_memory(make_step(json.loads(sys.argv[2])))))
    elif sys.argv[1:2] == ["time"]:
        for answer in benchmark_case.measure_times(make_step(json.loads(sys.argv[2]))):
            print(json.dumps(answer), flush=True)
    else:
        main()
