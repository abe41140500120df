"""The peak memory of whole fine-tuning runs, from start to exit, beside `plan` and the peers.

Each run loads a model, takes a few updates on documents that fill its length, and saves. It has a
process of its own, the default allocator, and no setting in the environment. Needs Linux.
"""

import argparse
import contextlib
import json
import pathlib
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmark_case import peak_mib
from benchmark_processes import answer

Flags = dict[str, Any]
SCRIPT = "benchmark_run.py"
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
    "modernbert-defaults": MODERNBERT | TUNED,
    "modernbert-8192-defaults": MODERNBERT | TUNED | {"max_encoder_length": 8192},
    "minilm-defaults": {"init_checkpoint": MINILM["init_checkpoint"], "train_batch_size": 8}
    | TILED
    | TUNED,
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
    "hf-modernbert-defaults": {"name": MODERNBERT["init_checkpoint"], "clips": True},
    "hf-modernbert-8192-defaults": {
        "name": MODERNBERT["init_checkpoint"],
        "length": 8192,
        "clips": True,
    },
    "hf-minilm-defaults": {
        "name": MINILM["init_checkpoint"],
        "length": 512,
        "batch_size": 8,
        "clips": True,
    },
    "hf-roberta": {},
    "hf-roberta-8bit": {"in_8_bits": True},
    "hf-roberta-lora": {"lora_rank": 8},
}
COMMANDS = {"classifier": "classify", "summarization": "summarize", "pretraining": "pretrain"}


def write_data(path: pathlib.Path, steps: int) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshr", k=rng.randint(2, 7))) for _ in range(2000)]
    texts = (" ".join(rng.choices(words, k=5000)) for _ in range(8 * steps))
    rows = (
        {"text": text, "label": i % 2, "document": text, "summary": text[:900]}
        for i, text in enumerate(texts)
    )
    path.write_text("\n".join(map(json.dumps, rows)))


def words_of(flags: Flags) -> list[str]:
    return [f"--{name}={value}" for name, value in flags.items()]


def our_run(folder: pathlib.Path, steps: int, flags: Flags) -> None:
    from bigbird_ckpt_launcher import main as command_line

    own = flags | {"data_dir": folder / "data.jsonl", "output_dir": folder / "run"}
    own |= {"num_train_steps": steps, "num_warmup_steps": 0, "learning_rate": 1e-5}
    command = COMMANDS[own.pop("task", "classifier")]
    if command == "classify":
        own["cut_documents"] = True
    if status := command_line([command, *words_of(own)]):
        sys.exit(status)


def logged_step_seconds(folder: pathlib.Path, steps: int) -> float:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "run/logs")).Reload().Tensors("loss")
    return (events[-1].wall_time - events[0].wall_time) / (steps - 1)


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
    batch_size: int = 1,
    lora_rank: int | None = None,
    in_8_bits: bool = False,
    clips: bool = False,
) -> float:
    """Trains with checkpointing, fused attention and fused AdamW. RoBERTa's positions are repeated.

    Fused attention on a CPU has no dropout, and neither has our sparse attention or ModernBERT.
    Returns the mean time of a step after the first.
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
    rows = list(map(json.loads, (folder / "data.jsonl").read_text().splitlines()))
    for step in range(steps):
        start, batch = time.perf_counter(), rows[step * batch_size :][:batch_size]
        texts, labels = ([row[key] for row in batch] for key in ("text", "label"))
        ids = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt")
        types = {"token_type_ids": torch.zeros_like(ids.input_ids)} if is_stretched else {}
        model(ids.input_ids, **types, labels=torch.tensor(labels)).loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    model.save_pretrained(folder / "run")
    torch.save(optimizer.state_dict(), folder / "run/optimizer.pt")
    return statistics.mean(times[1:])


def whole_run(name: str, folder: str, steps: int, **_: Any) -> Flags:
    """Makes the run in this process."""
    found = {}
    with contextlib.redirect_stdout(sys.stderr):
        if name in PEERS:
            found["step_s"] = peer_run(pathlib.Path(folder), steps, **PEERS[name])
        else:
            our_run(pathlib.Path(folder), steps, OURS[name])
    return found | {"peak_mib": peak_mib()}


def measure(name: str, what: list[str], steps: int) -> Flags:
    found: Flags = {}
    with tempfile.TemporaryDirectory() as folder:
        write_data(pathlib.Path(folder, "data.jsonl"), steps)
        if "run" in what:
            start = time.perf_counter()
            env = {"BIGBIRD_CKPT_CACHE": f"{folder}/cache"}  # so that the run has to compile
            found = answer(SCRIPT, "run", name=name, folder=folder, steps=steps, env=env)
            found["run_s"] = time.perf_counter() - start
            if name in OURS:
                found["step_s"] = logged_step_seconds(pathlib.Path(folder), steps)
    return found | ({"planned_mib": planned(OURS[name])} if "plan" in what and name in OURS else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("benchmark"))
    parser.add_argument("--only", default="", help="a regular expression for the runs' names")
    parser.add_argument("--measure", nargs="*", choices=["run", "plan"], default=["run", "plan"])
    parser.add_argument("--steps", type=int, default=3, help="updates; the first is not timed")
    options = parser.parse_args()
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
    if sys.argv[1:2] == ["run"]:
        print(json.dumps(whole_run(**json.loads(sys.argv[2]))), flush=True)
    else:
        main()
