"""Whether budgets hold on varied models, and what they cost in time beside the alternatives.

    python scripts/benchmarks/benchmark_budgets.py hold [MODEL ...]
    python scripts/benchmarks/benchmark_budgets.py curves [MODEL ...]
    python scripts/benchmarks/benchmark_budgets.py gradcache

Memory is measured from outside, as the process's resident memory. `curves` adds its results to
`benchmark/budgets.json`, and draws all that are there in `benchmark/budgets.png`.
"""

import ctypes
import itertools
import json
import pathlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmark_case import one_steps_memory
from benchmark_processes import MEMORY_ENV, answer

SCRIPT, MIB = "benchmark_budgets.py", 2**20
RESULTS = pathlib.Path("benchmark/budgets.json")
BUDGET_READINGS = 3  # steps, of which the largest counts
# The thresholds for mapping and for trimming at which glibc ends up when none is set.
GLIBC_DEFAULTS = {-3: 32 * MIB, -1: 64 * MIB}
# A number is a budget in MiB.
CURVES: dict[str, list[Any]] = {
    "ResNet50": ["plain", "plain call", 930, 160, "keras.remat", "PyTorch", "PyTorch, checkpoints"],
    "U-Net": ["plain", "plain call", 260, 130, "keras.remat", "PyTorch", "PyTorch, checkpoints"],
    "transformer": [
        "plain",
        "plain call",
        176,
        88,
        "keras.remat",
        "PyTorch",
        "PyTorch, checkpoints",
    ],
}
Step = Callable[[], tuple[Any, int]]  # gives the gradients and their bytes


def step_of(name: str, way: Any) -> Step:
    """Returns a forward and backward pass of a new model that has taken one such step."""
    if str(way).startswith("PyTorch"):
        from budget_models_torch import torch_step

        step = torch_step(name, way != "PyTorch")
    else:
        step = keras_step(name, way)
    step()
    return step


def keras_step(name: str, way: Any) -> Step:
    import keras
    import tensorflow as tf
    from budget_models import MODELS, regions_made_by

    import bigbird_ckpt
    from bigbird_ckpt.recompute.layers.steps import gradients_of_step
    from bigbird_ckpt.recompute.runtime.memory import tensor_bytes

    model, x = MODELS[name]()
    if way == "keras.remat":
        bigbird_ckpt.enable_recomputation(model, granularity="full")
    elif way != "plain":
        budget = None if way == "plain call" else int(way * MIB)
        bigbird_ckpt.enable_recomputation(model, memory_budget=budget, sample=budget and x)

    @tf.function
    def gradients(x: Any) -> list[Any]:
        if name == "VAE":
            return [gradient for _, gradient in gradients_of_step(model.train_step, x)]
        with tf.GradientTape() as tape:
            outputs = tf.nest.flatten(model(x, training=True))
            loss = tf.add_n([tf.reduce_mean(tf.square(y)) for y in outputs])
        return tape.gradient(loss, model.trainable_weights)

    if way == "keras.remat":
        with regions_made_by(keras.remat):
            gradients.get_concrete_function(x)
    return lambda: (results := gradients(x), tensor_bytes(results))


def resident_memory(step: Step, readings: int = 1) -> float:
    ctypes.CDLL(None).malloc_trim(0)  # or the gaps that tracing left would hide tensors
    return max(one_steps_memory(step) for _ in range(readings))


def measured(name: str, way: Any) -> tuple[Step, dict[str, Any]]:
    """Returns a step and its memory. A refused budget gives way to the one that is named."""
    from bigbird_ckpt import BudgetError

    row, start = {"way": way}, time.perf_counter()
    try:
        step = step_of(name, way)
    except BudgetError as error:
        row["smallest"] = error.smallest // MIB
        step = step_of(name, row["smallest"])
    row["first"] = time.perf_counter() - start
    readings = 1 if isinstance(way, str) else BUDGET_READINGS
    return step, row | {"mib": resident_memory(step, readings)}


def memory(name: str, shares: list[float]) -> dict[str, Any]:
    """Measures the plain step, and then budgets of these shares of it."""
    _, plain = measured(name, "plain")
    return {"rows": [plain, *(measured(name, round(share * plain["mib"]))[1] for share in shares)]}


def curve(name: str, rounds: int = 3, **_: Any) -> dict[str, Any]:
    """Measures each way's memory, and then times the same steps in turns.

    A ratio is to the plain step of the same framework.
    """
    steps, rows = zip(*(measured(name, way) for way in CURVES[name]), strict=True)
    for option, size in GLIBC_DEFAULTS.items():
        ctypes.CDLL(None).mallopt(option, size)
    times: dict[Any, list[float]] = {way: [] for way in CURVES[name]}
    for _round in range(rounds):
        for step, seconds in zip(steps, times.values(), strict=True):
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
    for row, (way, seconds) in zip(rows, times.items(), strict=True):
        base = times["PyTorch" if "PyTorch" in str(way) else "plain"]
        ratios = [a / b for a, b in zip(seconds, base, strict=True)]
        row |= {"seconds": statistics.median(seconds), "ratio": statistics.median(ratios)}
    return {"rows": rows}


def contrastive(batch: int, micro_batch_size: int | None, **_: Any) -> dict[str, float]:
    """Measures a loss over all pairs of `batch` questions and answers of 32 tokens."""
    import tensorflow as tf

    import bigbird_ckpt as bb
    from bigbird_ckpt.recompute.runtime.memory import tensor_bytes

    name = "sentence-transformers/all-MiniLM-L6-v2"
    embedder = bb.TextEmbedder.from_pretrained(name, max_encoder_length=32)
    embed = (
        bb.Recompute(embedder, micro_batch_size=micro_batch_size) if micro_batch_size else embedder
    )

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)] * 2)
    def gradients(*texts: Any) -> list[Any]:
        with tf.GradientTape() as tape:
            scores = 20 * tf.matmul(*(embed(x, training=True) for x in texts), transpose_b=True)
            loss = tf.reduce_mean(tf.reduce_logsumexp(scores, 1) - tf.linalg.diag_part(scores))
        return list(map(tf.convert_to_tensor, tape.gradient(loss, embedder.trainable_weights)))

    texts = tf.constant([f"document number {n}" for n in range(batch)])
    gradients(texts[:8], texts[:8])
    return {"mib": resident_memory(lambda: (g := gradients(texts, texts), tensor_bytes(g)))}


def gradcache(_: list[str]) -> None:
    for size, batch in itertools.product((4, None), (16, 256)):
        case = {"batch": batch, "micro_batch_size": size}
        print(case, answer(SCRIPT, "contrastive", **case, env=MEMORY_ENV), flush=True)


def hold(names: list[str]) -> None:
    from budget_models import MODELS

    print(
        "| Model | Plain step | Half: budget, taken | A quarter: budget, taken |\n|---|--:|--:|--:|"
    )
    for name in names or MODELS:
        plain, *rows = answer(SCRIPT, "memory", name=name, shares=[0.5, 0.25])["rows"]
        cells = [
            f"{row['way']} refused; {row['smallest']}, {row['mib']:.0f}"
            if "smallest" in row
            else f"{row['way']}, {row['mib']:.0f}"
            for row in rows
        ]
        print(f"| {name} | {plain['mib']:.0f} | {' | '.join(cells)} |", flush=True)


def curves(names: list[str]) -> None:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in names or CURVES:
        results[name] = answer(SCRIPT, "curve", name=name, env=MEMORY_ENV)["rows"]
        print(name, *results[name], sep="\n", flush=True)
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=1))
    plot(results, RESULTS.with_suffix(".png"))


def plot(results: dict[str, list[dict[str, Any]]], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    styles = {
        "Plain Keras, and memory_budget": (
            "o-",
            lambda way: way == "plain" or not isinstance(way, str),
        ),
        "The plain call": ("s", lambda way: way == "plain call"),
        "keras.remat": ("^", lambda way: way == "keras.remat"),
        "PyTorch, plain and with checkpoints": ("d--", lambda way: "PyTorch" in str(way)),
    }
    figure = Figure(figsize=(3.6 * len(results), 3.6), layout="constrained")
    for axes, (name, rows) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        for label, (style, belongs) in styles.items():
            points = sorted((row["ratio"], row["mib"]) for row in rows if belongs(row["way"]))
            axes.plot(
                *zip(*sorted(points, key=lambda point: point[1]), strict=True), style, label=label
            )
        axes.set(title=name, xlabel="Time over the framework's plain step", ylim=0)
    figure.axes[0].set(ylabel="Step memory, MiB")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    command, *rest = sys.argv[1:] or ["hold"]
    measurements: dict[str, Any] = {"memory": memory, "curve": curve, "contrastive": contrastive}
    if command in measurements:
        print(json.dumps(measurements[command](**json.loads(rest[0]))))
    else:
        {"hold": hold, "curves": curves, "gradcache": gradcache}[command](rest)
