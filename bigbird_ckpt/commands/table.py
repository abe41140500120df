"""The commands of `bigbird-ckpt` and the flags that each takes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from bigbird_ckpt.config import flag_parsing, flag_table
from bigbird_ckpt.config.flag_table import GROUPS, TASKS, Flag
from bigbird_ckpt.core import flags


@dataclasses.dataclass(frozen=True)
class Command:
    """A module with a `run(params)`. Its flags are those of a `task`, or else its `options`."""

    module: str
    summary: str
    task: str | None = None
    options: flag_parsing.Groups = dataclasses.field(default_factory=dict)

    @property
    def groups(self) -> flag_parsing.Groups:
        return flag_table.groups_of(self.task) if self.task else self.options

    def params(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Parses a command line. Where there is a `--task`, flags left out have its defaults."""
        values = flag_parsing.parse(self.groups, arguments)
        if self.task:
            return flags.as_dictionary(self.task, values)
        params = values.flag_values_dict()
        if "task" in params:
            for name, default in TASKS[params["task"]].defaults.items():
                if name in params and not values[name].present:
                    params[name] = default
            params[flag_table.GIVEN] = [name for name in params if values[name].present]
        return params


# fmt: off
_PLAN = {
    "Plan": (
        Flag("task", "classifier", "The model to plan for. Flags left out have its defaults.",
             choices=tuple(TASKS)),
        Flag("plot", None, "PNG file to draw the plan in."),
    ),
    **GROUPS,
}
_PREDICT = (
    Flag("run_dir", None, "The output_dir of a classifier or summarizer, or a checkpoint in it."),
    Flag("input_file", None, "A JSON, CSV, TSV or TFRecord file, or .txt with a document a line."),
    Flag("text_column", None, "The column or field of the documents. Unset, as in the run."),
    Flag("output_file", None, "A .csv, or else JSON Lines, to write. Unset, standard output."),
    Flag("eval_batch_size", None, "Documents at a time. Unset, as in the run.", int, low=1),
    Flag("beam_size", None, "Sequences that the search keeps. Unset, as in the run.", int, low=1),
    Flag("alpha", None, "Length penalty of beam search. Unset, as in the run.", float, low=0),
)
_DEMO = (Flag("output_dir", None, "Folder to keep the run in. Unset, none is kept."),)
# fmt: on

COMMANDS = {
    "classify": Command(
        "bigbird_ckpt.classifier.run_classifier",
        "Train, evaluate and export a document classifier.",
        task="classifier",
    ),
    "summarize": Command(
        "bigbird_ckpt.summarization.run_summarization",
        "Train, evaluate and export a summarizer.",
        task="summarization",
    ),
    "pretrain": Command(
        "bigbird_ckpt.pretrain.run_pretraining",
        "Pre-train an encoder by masked language modelling.",
        task="pretraining",
    ),
    "predict": Command(
        "bigbird_ckpt.commands.predict",
        "Label or summarize new documents with a trained model.",
        options={"Flags": _PREDICT},
    ),
    "plan": Command(
        "bigbird_ckpt.plan",
        "Estimate the memory and time of a training step under each recompute policy.",
        options=_PLAN,
    ),
    "demo": Command(
        "bigbird_ckpt.commands.demo",
        "Train a small classifier at 4096 tokens and measure what checkpointing saves.",
        options={"Flags": _DEMO},
    ),
}
