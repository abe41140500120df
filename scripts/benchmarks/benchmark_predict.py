"""Documents per second of `predict` and `embed` beside `transformers`, and their start-up time.

The documents are the `text` or `document` fields of a file in JSON Lines. Each is shortened to the
model's length, so that both libraries read the same tokens. They take their passes in turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmark_case import seconds

BATCH = 8  # of `transformers`, whose documents are sorted by length


class Workload(NamedTuple):
    command: str
    model: str
    length: int
    our_class: str
    their_class: str


WORKLOADS = {
    "embed": Workload(
        "embed", "sentence-transformers/all-MiniLM-L6-v2", 256, "TextEmbedder", "AutoModel"
    ),
    "classify": Workload(
        "predict",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        512,
        "TextClassifier",
        "AutoModelForSequenceClassification",
    ),
    "tag": Workload(
        "predict", "dslim/bert-base-NER", 512, "TextTagger", "AutoModelForTokenClassification"
    ),
}


def shortened(text: str, tokenizer: Any, length: int) -> str:
    options = {"truncation": True, "max_length": length, "return_offsets_mapping": True}
    return text[: max(end for _, end in tokenizer(text, **options)["offset_mapping"])]


def our_pass(workload: Workload, texts: list[str]) -> Callable[[], Any]:
    import bigbird_ckpt

    model = getattr(bigbird_ckpt, workload.our_class).from_pretrained(workload.model)
    return lambda: model.predict(texts, verbose=0)


def their_pass(workload: Workload, texts: list[str], tokenizer: Any) -> Callable[[], Any]:
    import torch
    import transformers

    model = getattr(transformers, workload.their_class).from_pretrained(workload.model).eval()

    @torch.inference_mode()
    def run() -> None:
        encoded = sorted(tokenizer(texts).input_ids, key=len)
        for start in range(0, len(encoded), BATCH):
            batch = {"input_ids": encoded[start : start + BATCH]}
            model(**tokenizer.pad(batch, return_tensors="pt"))

    return run


def start_up(workload: Workload, text: str) -> list[float]:
    """Times the whole command on one document: with an empty cache of compilations, then again."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "one.jsonl")).write_text(json.dumps({"text": text}))
        command = [sys.executable, "-m", "bigbird_ckpt", workload.command, f"--input_file={file}"]
        command += [f"--init_checkpoint={workload.model}"]
        env, times = os.environ | {"BIGBIRD_CKPT_CACHE": folder}, []
        for _ in range(2):
            start = time.perf_counter()
            subprocess.run(command, env=env, check=True, capture_output=True)
            times.append(time.perf_counter() - start)
    return times


def measure(workload: Workload, texts: list[str], passes: int) -> list[float]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    texts = [shortened(text, tokenizer, workload.length) for text in texts]
    both = our_pass(workload, texts), their_pass(workload, texts, tokenizer)
    _, *warm = [[seconds(run) for run in both] for _ in range(1 + passes)]
    rates = [len(texts) / statistics.median(times) for times in zip(*warm, strict=True)]
    return [*rates, *start_up(workload, texts[0])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--documents", type=int, default=128)
    parser.add_argument("--passes", type=int, default=3, help="warm passes to time")
    options = parser.parse_args()
    rows = map(json.loads, options.file.read_text("utf-8").splitlines()[: options.documents])
    texts = [row.get("text") or row["document"] for row in rows]
    print("| Workload | Ours, documents/s | transformers | Start-up, s | Again, s |")
    print("|---|--:|--:|--:|--:|")
    for name in options.only:
        cells = [f"{x:.1f}" for x in measure(WORKLOADS[name], texts, options.passes)]
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
