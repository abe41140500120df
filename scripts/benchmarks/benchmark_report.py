"""The table and plots of `benchmark.py`."""

import importlib.util
import pathlib
from typing import Any

from benchmark_case import LAYERS, forward_flops

LABELS = {
    "plain": "ours, off",
    "selective": "ours, selective",
    "full": "ours, full",
    "tiled": "ours, tiled (the flag)",
    "tf.recompute_grad": "tf.recompute_grad",
    "hf-off": "Hugging Face, off",
    "hf-on": "Hugging Face, on",
}
COLOURS = dict(
    zip(
        LABELS,
        ("#56B4E9", "#CC79A7", "#0072B2", "#009E73", "#999999", "#E69F00", "#D55E00"),
        strict=True,
    )
)
COLUMNS = {
    "step_mib": ".0f",
    "peak_mib": ".0f",
    "step_s": ".2f",
    "relative": ".2f",
    "first_s": ".1f",
    "share": ".0%",
}
# A step's matrix products, in forward passes.
PASSES = {"plain": 3, "hf-off": 3} | dict.fromkeys(
    ["full", "tiled", "tf.recompute_grad", "hf-on"], 4
)


def _step_flops(case: dict[str, Any]) -> int:
    flops = PASSES[case["kind"]] * forward_flops(case)
    if case["kind"] == "tiled":  # no gradient needs a layer's last product again
        tokens = case["length"] + case.get("target", 0)
        flops -= case.get("layers", LAYERS) * tokens * 8 * case["width"] ** 2
    return flops


def _is_special(case: dict[str, Any]) -> bool:
    return not case.keys().isdisjoint(["tokens", "beams", "env", "precision"])


def table(results: dict[str, Any]) -> str:
    lines = [
        "| Case | Step memory, MiB | Peak, MiB | Step, s | Over the flag's | First, s | Share |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for name, case in sorted(
        results["cases"].items(),
        key=lambda row: (row[1]["width"], row[1]["workload"], row[1]["length"]),
    ):
        if (
            "step_s" in case
            and "gflops" in results
            and case["kind"] in PASSES
            and not _is_special(case)
        ):
            case = case | {"share": _step_flops(case) / case["step_s"] / results["gflops"] / 1e9}
        cells = [format(case[key], style) if key in case else "" for key, style in COLUMNS.items()]
        title = f"{name} ({case['failed']})" if "failed" in case else name
        lines.append(f"| {' | '.join([title, *cells])} |")
    return "\n".join(lines) + "\n"


def plot(cases: list[dict[str, Any]], x: str, x_label: str, title: str, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    axes = Figure(figsize=(7, 3.8), layout="constrained").subplots()
    for kind, label in LABELS.items():
        mode = "eager" if kind.startswith("hf") else "function"
        own = [
            c
            for c in cases
            if (c["kind"], c["mode"]) == (kind, mode) and x in c and "step_mib" in c
        ]
        if own:
            points = sorted((case[x], case["step_mib"]) for case in own)
            axes.plot(*zip(*points, strict=True), "o-", color=COLOURS[kind], label=label)
    if not axes.lines:
        return
    axes.set(xlabel=x_label, ylabel="Step memory, MiB", yscale="log", title=title)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    if x == "length":
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
    axes.grid(alpha=0.3, which="both")
    axes.figure.legend(loc="outside right center", frameon=False)
    axes.figure.savefig(path, dpi=110)


def write(results: dict[str, Any], folder: pathlib.Path) -> str:
    """Writes results.md and, with matplotlib, two plots. Returns the table."""
    text = table(results)
    (folder / "results.md").write_text(text)
    if not importlib.util.find_spec("matplotlib"):
        return text + "The plots need: pip install '.[plot]'\n"
    small = [
        c for c in results["cases"].values() if c["workload"] == "small" and not _is_special(c)
    ]
    plot(small, "length", "Tokens", "Small model", folder / "memory_length.png")
    standard = [case for case in small if case["length"] == 4096]
    plot(standard, "step_s", "Step time, s", "Small model, 4096 tokens", folder / "memory_time.png")
    return text
