"""The planner's answer, as a table and as a plot."""

import dataclasses
import importlib.util
from pathlib import Path

from bigbird_ckpt.files.paths import PathLike, local_path
from bigbird_ckpt.files.writing import write_atomically
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime.capacity import MIB
from bigbird_ckpt.training.progress import aligned
from bigbird_ckpt.training.sizing.peak import Peak, caveat


@dataclasses.dataclass(frozen=True)
class PlanRow:
    """One policy's prediction.

    Attributes:
        activations: Step memory, in bytes.
        seconds: A forward and backward pass.
        longest: The most tokens that fit at this batch size; 0 if none do.
        largest_batch: The most examples that fit at this length.
        parts: What `peak` is made of.
    """

    name: str
    policy: RecomputePolicy
    activations: int
    seconds: float
    fits: bool
    longest: int
    largest_batch: int
    parts: Peak

    @property
    def peak(self) -> int:
        """The most bytes that the whole process holds, from its start to its exit."""
        return self.parts.total


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    """What training would take, in bytes. Printing it gives the table.

    `plan_memory` returns it. All sizes are predictions for one device.

    Attributes:
        weights: The size of the model's weights.
        gradients: The size of the gradients that a step without recomputation holds.
        optimizer: The size of the optimizer's state.
        rows: A prediction for each policy, with its `name`, `policy`, `activations` (the step
            memory), `peak`, `seconds` and whether it `fits`. `longest` and `largest_batch` are the
            most tokens and the most examples that would fit.
        budget: The step memory on offer: as given, or what the peak's other parts leave.
        chosen: The fastest policy that fits, or None if none does.
        refusal: If nothing fits, a message that names the smallest budget or limit that would.
        limit: What the peak must stay within: `memory_limit`, or else the free memory.
        advice: The flags that fit, if only smaller micro-batches do.

    Example:
        >>> from bigbird_ckpt import plan_memory
        >>> plan = plan_memory({"max_encoder_length": 4096})  # doctest: +SKIP
        >>> [row.name for row in plan.rows if row.fits]  # doctest: +SKIP
    """

    weights: int
    gradients: int
    optimizer: int
    budget: int
    rows: tuple[PlanRow, ...]
    chosen: RecomputePolicy | None
    refusal: str | None = None
    limit: int = 0
    advice: str | None = None

    def __str__(self) -> str:
        table = [
            ["Policy", "Runtime", "Weights", "Gradients", "Optimizer", "Activations", "Peak"]
            + ["Seconds", "Fits", "Longest", "Batch"]
        ]
        for row in self.rows:
            sizes = (*dataclasses.astuple(row.parts), row.peak)
            table.append(
                [row.name, *(f"{size / MIB:,.0f}" for size in sizes), f"{row.seconds:.2f}"]
                + ["yes" if row.fits else "no", f"{row.longest:,}", f"{row.largest_batch:,}"]
            )
        width = max(len(row.name) for row in self.rows)
        lines = [
            aligned(table),
            "",
            f"Predictions, in MiB, against {self.limit / MIB:,.0f} MiB for the peak and "
            f"{self.budget / MIB:,.0f} MiB for activations.",
            "Longest and Batch are the most tokens and examples that fit.",
            *filter(None, [caveat()]),
            "",
            *(f"{row.name.ljust(width)}  {_flags(row.policy)}" for row in self.rows),
            *(["", self.advice] if self.advice else []),
        ]
        return "\n".join(lines)

    def plot(self, path: PathLike) -> None:
        """Draws each policy's activations and time in a PNG file. Needs matplotlib.

        Args:
            path: The file to write. One that exists is replaced.
        """
        file = check_plot(path)
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 0.4 * len(self.rows) + 1), layout="constrained")
        memory, time = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
        names = [row.name for row in self.rows]
        colours = ["#009E73" if row.fits else "#D55E00" for row in self.rows]
        sizes = [row.activations / MIB for row in self.rows]
        memory.bar_label(memory.barh(names, sizes, color=colours), fmt="{:,.0f}", padding=2)
        if 0 < self.budget / MIB < 2 * max(sizes):
            memory.axvline(self.budget / MIB, color="black", linestyle="--", label="budget")
            memory.legend(loc="lower right")
        memory.set(xlabel="Predicted activations, MiB", xmargin=0.15)
        memory.invert_yaxis()
        time.barh(names, [row.seconds for row in self.rows], color=colours)
        time.set(xlabel="Predicted step, s")
        with write_atomically(file) as stream:
            figure.savefig(stream, format="png", dpi=110)


def _flags(policy: RecomputePolicy) -> str:
    """The predictions are for a step that XLA does not compile whole."""
    words = [str(policy)] * policy.is_on + ["--nojit_compile"] * (not policy.is_tiled)
    return " ".join(words)


def check_plot(path: PathLike) -> Path:
    """Refuses a plot that cannot be drawn, before any measuring."""
    file = local_path(path, "plot")
    if file.suffix.lower() != ".png":
        raise ValueError(f"plot is {str(path)!r}; give a file name that ends in .png.")
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("A plot needs matplotlib; install this package with its plot extra.")
    return file
