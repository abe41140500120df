"""The peak memory of whole fine-tuning runs, from start to exit, beside `plan` and the peers.

Each run loads a model, takes a few updates on documents that fill its length, and saves. It has a
process of its own, the default allocator, and no setting in the environment. Needs Linux.
"""

import argparse
import json
import os
import pathlib
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

Flags = dict[str, Any]
MIB = 2**20
TILED = {"use_gradient_checkpointing": True}
LONG = {"max_encoder_length": 4096, "train_batch_size": 1}
ROBERTA = {"init_checkpoint": "FacebookAI/roberta-base", **LONG, **TILED, "optimizer": "AdamW"}
BART = ROBERTA | {"init_checkpoint": "facebook/bart-large-cnn", "task": "summarization"}
MINILM = {"init_checkpoint": "sentence-transformers/all-MiniLM-L6-v2", "optimizer": "AdamW"}
MINILM |= {"max_encoder_length": 1024, "train_batch_size": 2, "jit_compile": False}
SMALL = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2, "block_size": 64}
SMALL |= {"num_hidden_layers": 4, "vocab_size": 512, "jit_compile": False, **LONG}
MODERNBERT = ROBERTA | {"init_checkpoint": "answerdotai/ModernBERT-base"}
# With epochs a run gets the defaults for fine-tuning. Like Hugging Face's, they clip gradients.
TUNED = {"num_train_epochs": 1, "validation_share": 0}
OURS: dict[str, Flags] = {
    "roberta-defaults": ROBERTA | TUNED,
    "modernbert": MODERNBERT,
    "modernbert-8192": MODERNBERT | {"max_encoder_length": 8192},
    "modernbert-passes": MODERNBERT | {"gradient_accumulation_steps": 2, "max_grad_norm": 1.0},
    "roberta": ROBERTA,
    "roberta-8bit": ROBERTA | {"optimizer": "AdamW8bit"},
    "roberta-lora": ROBERTA | {"lora_rank": 8},
    "bart-large-lora": BART | {"lora_rank": 8},
    "minilm-off": MINILM,
    "minilm-selective": MINILM | {"recompute_granularity": "selective"},
    "minilm-full": MINILM | {"recompute_granularity": "full", "num_frozen_layers": 2},
    "minilm-tiled": MINILM | TILED | {"gradient_accumulation_steps": 2},
    "small-off": SMALL | {"num_hidden_layers": 8},
    "small-full": SMALL | {"recompute_granularity": "full", "optimizer": "Adafactor"},
    "small-tiled": SMALL | TILED | {"num_hidden_layers": 12},
    "small-pretraining": SMALL | TILED | {"task": "pretraining"},
}
PEERS: dict[str, Flags] = {
    "hf-roberta-defaults": {"clips": True},
    "hf-modernbert": {"name": MODERNBERT["init_checkpoint"]},
    "hf-modernbert-8192": {"name": MODERNBERT["init_checkpoint"], "length": 8192},
    "hf-roberta": {},
    "hf-roberta-8bit": {"in_8_bits": True},
    "hf-roberta-lora": {"lora_rank": 8},
}
COMMANDS = {"classifier": "classify", "summarization": "summarize", "pretraining": "pretrain"}


def write_data(path: pathlib.Path) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshr", k=rng.randint(2, 7))) for _ in range(2000)]
    texts = (" ".join(rng.choices(words, k=5000)) for _ in range(8))
    rows = (
        {"text": text, "label": i % 2, "document": text, "summary": text[:900]}
        for i, text in enumerate(texts)
    )
    path.write_text("\n".join(map(json.dumps, rows)))


def measured(*arguments: str) -> tuple[Flags, str]:
    """Runs Python, and returns its peak and its time with what it printed."""
    start = time.perf_counter()
    command, pipe = [sys.executable, *arguments], subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as cache,  # so that it is a first run, which compiles
        subprocess.Popen(
            command,
            env=os.environ | {"BIGBIRD_CKPT_CACHE": cache},
            stdout=pipe,
            stderr=subprocess.STDOUT,
            text=True,
        ) as child,
    ):
        printed = child.stdout.read() if child.stdout else ""
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(printed)
    return {"peak_mib": usage.ru_maxrss / 1024, "run_s": time.perf_counter() - start}, printed


def words_of(flags: Flags) -> list[str]:
    return [f"--{name}={value}" for name, value in flags.items()]


def our_run(flags: Flags, folder: pathlib.Path, steps: int) -> Flags:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    own = flags | {"data_dir": folder / "data.jsonl", "output_dir": folder / "run"}
    own |= {"num_train_steps": steps, "num_warmup_steps": 0, "learning_rate": 1e-5}
    command = COMMANDS[own.pop("task", "classifier")]
    if command == "classify":
        own["cut_documents"] = True
    found, _ = measured("-m", "bigbird_ckpt", command, *words_of(own))
    events = EventAccumulator(str(folder / "run/logs")).Reload().Tensors("loss")
    return found | {"step_s": (events[-1].wall_time - events[0].wall_time) / (steps - 1)}


def planned(flags: Flags) -> float:
    """Returns the peak in the row of `bigbird-ckpt plan` that stands for these flags."""
    command = [sys.executable, "-m", "bigbird_ckpt", "plan", *words_of(flags)]
    printed = subprocess.check_output(command, text=True)
    row = re.findall(r"^(?:off|as given) +(\d.*)", printed, re.MULTILINE)[-1]
    return float(row.split()[5].replace(",", ""))


def peer_run(
    folder: pathlib.Path,
    steps: int,
    name: str = ROBERTA["init_checkpoint"],
    length: int = LONG["max_encoder_length"],
    lora_rank: int | None = None,
    in_8_bits: bool = False,
    clips: bool = False,
) -> None:
    """Trains with checkpointing, fused attention and fused AdamW. RoBERTa's positions are repeated.

    Fused attention on a CPU has no dropout, and neither has our sparse attention or ModernBERT.
    """
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    config.attention_probs_dropout_prob = 0.0
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, config=config, attn_implementation="sdpa"
    )
    if is_stretched := config.model_type == "roberta":
        embeddings = model.roberta.embeddings
        table = embeddings.position_embeddings.weight.data
        table = torch.cat([table[:2], table[2:].repeat(length // 512, 1)])
        embeddings.position_embeddings = torch.nn.Embedding.from_pretrained(table, False, 1)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora_rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=lora_rank))
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    if in_8_bits:
        import bitsandbytes

        optimizer = bitsandbytes.optim.AdamW8bit(trained, 1e-5)
    else:
        optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
    tokenizer, times = transformers.AutoTokenizer.from_pretrained(name), []
    for row in map(json.loads, (folder / "data.jsonl").read_text().splitlines()[:steps]):
        start = time.perf_counter()
        ids = tokenizer(row["text"], truncation=True, max_length=length, return_tensors="pt")
        types = {"token_type_ids": torch.zeros_like(ids.input_ids)} if is_stretched else {}
        model(ids.input_ids, **types, labels=torch.tensor([row["label"]])).loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    model.save_pretrained(folder / "run")
    torch.save(optimizer.state_dict(), folder / "run/optimizer.pt")
    print("Step:", statistics.mean(times[1:]))


def measure(name: str, what: list[str], steps: int) -> Flags:
    found: Flags = {}
    with tempfile.TemporaryDirectory() as folder:
        write_data(pathlib.Path(folder, "data.jsonl"))
        if "run" in what and name in PEERS:
            found, printed = measured(
                __file__, f"--peer={name}", f"--output={folder}", f"--steps={steps}"
            )
            found["step_s"] = float(re.findall(r"Step: (.*)", printed)[-1])
        elif "run" in what:
            found = our_run(OURS[name], pathlib.Path(folder), steps)
    return found | ({"planned_mib": planned(OURS[name])} if "plan" in what and name in OURS else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("benchmark"))
    parser.add_argument("--only", default="", help="a regular expression for the runs' names")
    parser.add_argument("--measure", nargs="*", choices=["run", "plan"], default=["run", "plan"])
    parser.add_argument("--steps", type=int, default=3, help="updates; the first is not timed")
    parser.add_argument("--peer", choices=list(PEERS), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        peer_run(options.output, options.steps, **PEERS[options.peer])
        return
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "runs.json"
    results = json.loads(path.read_text()) if path.exists() else {"version": 1, "runs": {}}
    print("| Run | Peak, MiB | Planned, MiB | Step, s | Run, s |\n|---|--:|--:|--:|--:|")
    for name in (name for name in (*OURS, *PEERS) if re.search(options.only, name)):
        own = results["runs"][name] = results["runs"].get(name, {}) | measure(
            name, options.measure, options.steps
        )
        path.write_text(json.dumps(results, indent=1))
        styles = {"peak_mib": ".0f", "planned_mib": ".0f", "step_s": ".1f", "run_s": ".0f"}
        cells = [format(own[key], style) if key in own else "" for key, style in styles.items()]
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
