"""The planner's predictions beside measured step memory, for varied models and budgets.

Each shape of layer has a process and a calibration of its own. Depths and budgets are seeded.
"""

import json
import os
import random
import sys
import tempfile
from typing import Any

import benchmark

SHAPES: list[dict[str, Any]] = [
    {"hidden_size": 128, "max_encoder_length": 4096, "batch": 1},
    {
        "hidden_size": 64,
        "max_encoder_length": 2048,
        "batch": 3,
        "block_size": 32,
        "norm_type": "prenorm",
    },
    {"hidden_size": 256, "max_encoder_length": 512, "batch": 4, "attention_type": "original_full"},
    {
        "hidden_size": 64,
        "max_encoder_length": 16384,
        "batch": 1,
        "block_size": 16,
        "hidden_act": "relu",
    },
    {"hidden_size": 128, "max_encoder_length": 2048, "batch": 2, "max_decoder_length": 256},
]
MIB = 2**20


def measure(index: int) -> dict[str, Any]:
    import tensorflow as tf

    from bigbird_ckpt import BertModel, BudgetError, RecomputePolicy, TransformerModel
    from bigbird_ckpt.core import planning
    from bigbird_ckpt.recompute import cost_model, planner
    from bigbird_ckpt.recompute.memory import step_memory

    shape, rng, rows = SHAPES[index], random.Random(index), []
    width, length, target = (
        shape.get(name, 0) for name in ("hidden_size", "max_encoder_length", "max_decoder_length")
    )
    params = {"vocab_size": 1000, "block_size": 64, "max_position_embeddings": length} | shape
    params |= {"intermediate_size": 4 * width, "num_attention_heads": width // 64}
    ids = tf.random.uniform([shape["batch"], length], 3, 1000, tf.int32)
    for share in (0.0, 0.3, 0.6, 0.9):
        layers = rng.randint(2, 5) if target else rng.randint(4, 10)
        model = (TransformerModel if target else BertModel)(params | {"num_hidden_layers": layers})
        workload = model.workload(planning.Size(shape["batch"], length, target))
        try:
            planner.choose(workload, 0)
        except BudgetError as error:
            least = error.smallest
        most = cost_model.predict(workload, RecomputePolicy()).memory
        budget = round(least * (most / least) ** share / MIB) * MIB
        chosen = planner.choose(workload, budget)
        model.policy = RecomputePolicy(memory_budget=budget)

        @tf.function
        def step(ids: tf.Tensor, model: Any = model) -> Any:
            with tf.GradientTape() as tape:
                if target:
                    loss = tf.reduce_mean(model.token_losses(ids, ids[:, :target], training=True))
                else:
                    loss = tf.reduce_mean(tf.square(model(ids, training=True)[0]))
            grads = tape.gradient(loss, model.trainable_weights)
            return [tf.convert_to_tensor(g) for g in grads if g is not None]

        measured = step_memory(lambda step=step: step(ids))
        rows.append([layers, str(chosen.policy), budget / MIB, chosen.memory / MIB, measured / MIB])
    return {"rows": rows}


def main(chosen: list[int]) -> None:
    print(
        "| Model | Policy | Budget, MiB | Predicted | Measured | Error |\n|---|---|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("BIGBIRD_CKPT_CACHE", folder)
        for index in chosen or range(len(SHAPES)):
            shape = SHAPES[index]
            found = benchmark.run("memory", {"index": index}, "benchmark_planner.py")
            for layers, policy, budget, predicted, measured in found.get("rows") or sys.exit(
                found["failed"]
            ):
                name = "{batch} x {max_encoder_length} x {hidden_size}".format(**shape)
                name += f", {layers}{f' + {layers}' * ('max_decoder_length' in shape)} layers"
                error = predicted / measured - 1
                figures = f"{budget:.0f} | {predicted:.0f} | {measured:.0f} | {error:+.0%}"
                print(
                    f"| {name} | `{policy.replace('--recompute_', '')}` | {figures} |", flush=True
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["memory"]:
        print(json.dumps(measure(**json.loads(sys.argv[2]))))
    else:
        main([int(word) for word in sys.argv[1:]])
