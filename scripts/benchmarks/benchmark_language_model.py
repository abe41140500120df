"""Fine-tuning a language model with LoRA in KerasHub, beside transformers with PEFT.

Both sides load the same published weights in float32, train LoRA of rank 8 on the query and value
projections with AdamW, and take one sequence of random tokens in each step. Neither holds all the
logits: PEFT's side uses PyTorch's chunked loss. The peak is the whole process's, from its start to
its last step, under the default allocator. The ways take their steps in turns, and a time is the
median of the steps after the first.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from benchmark_case import peak_mib
from benchmark_processes import in_turns

SCRIPT = "benchmark_language_model.py"
RANK, RATE = 8, 1e-4
LOSS_CHUNK = 256  # positions
WAYS = ("PEFT", "one-line", "tiled", "budget", "plain")
Step = Callable[[], float]


def keras_step(case: dict[str, Any], ids: np.ndarray) -> Step:
    import keras
    import keras_hub

    import bigbird_ckpt

    preset = f"hf://{case['model']}"
    backbone = keras_hub.models.Llama3Backbone.from_preset(preset, dtype="float32")
    if case["quantize"]:
        backbone.quantize(case["quantize"])
    backbone.enable_lora(RANK)
    model = keras_hub.models.Llama3CausalLM(backbone, preprocessor=None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(RATE), loss, jit_compile=False)
    options = {"tiled": {"granularity": "tiled"}, "budget": {"memory_budget": case["budget"]}}
    if case["way"] != "plain":
        bigbird_ckpt.enable_recomputation(model, **options.get(case["way"], {}))
    x = {"token_ids": ids[:, :-1], "padding_mask": np.ones_like(ids[:, 1:])}
    return lambda: model.fit(x, ids[:, 1:], batch_size=1, verbose=0).history["loss"][0]


def peft_step(case: dict[str, Any], ids: np.ndarray) -> Step:
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        case["model"], dtype=torch.float32, attn_implementation="sdpa"
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(model, lora).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, tokens = torch.optim.AdamW(trained, RATE, fused=True), torch.from_numpy(ids).long()
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    chunked = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=LOSS_CHUNK)

    def step() -> float:
        hidden = decoder(tokens[:, :-1], use_cache=False).last_hidden_state
        loss = torch.nn.functional.linear_cross_entropy(
            hidden[0], head.weight, tokens[0, 1:], options=chunked
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def serve(case: dict[str, Any]) -> None:
    """Takes a step for each line of input, and answers with its figures."""
    ids = np.random.default_rng(0).integers(1, 40_000, (1, case["length"] + 1), np.int32)
    step = (peft_step if case["way"] == "PEFT" else keras_step)(case, ids)
    figures: dict[str, Any] = {"peak_after_loading_mib": peak_mib()}
    for _ in sys.stdin:
        start = time.perf_counter()
        figures.setdefault("first_loss", step())
        figures |= {"seconds": time.perf_counter() - start, "peak_mib": peak_mib()}
        print(json.dumps(figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--lengths", nargs="*", type=int, default=[2048, 8192])
    parser.add_argument("--ways", nargs="*", choices=WAYS, default=WAYS[:2])
    parser.add_argument("--budget", default="500MiB", help="for the way of that name")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="for the Keras ways")
    parser.add_argument("--steps", type=int, default=3, help="warm steps to time")
    options = parser.parse_args()
    for length in options.lengths:
        cases = {way: vars(options) | {"way": way, "length": length} for way in options.ways}
        for way, figures in in_turns(cases, SCRIPT):
            print(length, way, json.dumps(figures), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["time"]:
        serve(json.loads(sys.argv[2]))
    else:
        main()
