"""The planner's predictions beside measured step memory, for varied models and budgets.

Each shape of layer is calibrated and planned in a process with default settings, as a user's is.
Another process measures resident memory under those plans, the most of three steps. Depths and
budgets are seeded.
"""

import ctypes
import json
import os
import random
import sys
import tempfile
from typing import Any

from benchmark_case import one_steps_memory
from benchmark_processes import answer

SCRIPT = "benchmark_planner.py"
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
    {"hidden_size": 768, "max_encoder_length": 4096, "batch": 1},
]
MIB = 2**20


def build(shape: dict[str, Any], layers: int, **options: Any) -> Any:
    from bigbird_ckpt import BertModel, TransformerModel

    width, length = shape["hidden_size"], shape["max_encoder_length"]
    params = {"vocab_size": 1000, "block_size": 64, "max_position_embeddings": length} | shape
    params |= {"intermediate_size": 4 * width, "num_attention_heads": width // 64}
    model = TransformerModel if "max_decoder_length" in shape else BertModel
    return model(params | {"num_hidden_layers": layers} | options)


def plan(index: int) -> dict[str, Any]:
    """Plans four depths, for budgets from the least that fits to nearly what a plain step takes."""
    from bigbird_ckpt import BudgetError, RecomputePolicy
    from bigbird_ckpt.layers import costs
    from bigbird_ckpt.recompute.planning import cost_model, planner

    shape, rng, plans = SHAPES[index], random.Random(index), []
    target = shape.get("max_decoder_length", 0)
    for share in (0.0, 0.3, 0.6, 0.9):
        layers = rng.randint(2, 5) if target else rng.randint(4, 10)
        size = costs.Size(shape["batch"], shape["max_encoder_length"], target)
        workload = build(shape, layers).workload(size)
        try:
            planner.choose(workload, 0)
        except BudgetError as error:
            least = error.smallest
        most = cost_model.predict(workload, RecomputePolicy()).memory
        budget = round(least * (most / least) ** share / MIB)
        chosen = planner.choose(workload, budget * MIB)
        found = {"layers": layers, "budget": budget, "predicted": chosen.memory / MIB}
        plans.append(found | {"policy": str(chosen.policy), "options": chosen.policy.to_params()})
    return {"plans": plans}


def measure(index: int, plans: list[dict[str, Any]]) -> dict[str, Any]:
    import tensorflow as tf

    from bigbird_ckpt.recompute.runtime.memory import tensor_bytes

    shape, measured = SHAPES[index], []
    target = shape.get("max_decoder_length", 0)
    ids = tf.random.uniform([shape["batch"], shape["max_encoder_length"]], 3, 1000, tf.int32)

    def resident_memory(step: Any) -> float:
        ctypes.CDLL(None).malloc_trim(0)  # or the gaps that compiling left would hide tensors
        return one_steps_memory(lambda: (grads := step(ids), tensor_bytes(grads)))

    for own in plans:
        model = build(shape, own["layers"], **own["options"])

        @tf.function
        def step(ids: tf.Tensor, model: Any = model) -> Any:
            with tf.GradientTape() as tape:
                if target:
                    loss = tf.reduce_mean(model.token_losses(ids, ids[:, :target], training=True))
                else:
                    loss = tf.reduce_mean(tf.square(model(ids, training=True)[0]))
            grads = tape.gradient(loss, model.trainable_weights)
            return [tf.convert_to_tensor(g) for g in grads if g is not None]

        step(ids)
        measured.append(max(resident_memory(step) for _ in range(3)))
    return {"measured": measured}


def main(chosen: list[int]) -> None:
    print("| Model | Policy | Budget, MiB | Predicted | Measured | Error |")
    print("|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("BIGBIRD_CKPT_CACHE", folder)
        for index in chosen or range(len(SHAPES)):
            shape, plans = SHAPES[index], answer(SCRIPT, "plan", index=index)["plans"]
            sizes = answer(SCRIPT, "memory", index=index, plans=plans)["measured"]
            for own, measured in zip(plans, sizes, strict=True):
                layers, predicted = own["layers"], own["predicted"]
                name = "{batch} x {max_encoder_length} x {hidden_size}".format(**shape)
                name += f", {layers}{f' + {layers}' * ('max_decoder_length' in shape)} layers"
                cells = [name, f"`{own['policy'].replace('--recompute_', '')}`", str(own["budget"])]
                cells += [f"{predicted:.1f}", f"{measured:.1f}", f"{predicted / measured - 1:+.0%}"]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] in (["plan"], ["memory"]):
        print(json.dumps((plan if sys.argv[1] == "plan" else measure)(**json.loads(sys.argv[2]))))
    else:
        main([int(word) for word in sys.argv[1:]])
