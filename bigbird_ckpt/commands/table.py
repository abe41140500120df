"""The commands of `bigbird-ckpt` and the flags that each takes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from bigbird_ckpt.config import flag_parsing, flag_table
from bigbird_ckpt.config.commands import DemoSettings, DocumentSettings, EmbedSettings, PlanSettings
from bigbird_ckpt.config.fields import Setting
from bigbird_ckpt.config.flag_table import GROUPS
from bigbird_ckpt.config.task_table import TRAINED_TASKS
from bigbird_ckpt.config.tasks import AnswerSearchSettings, PoolingSettings, SearchSettings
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
        # `as_dictionary` would take a task's own defaults for a script's choices.
        given = {flag_table.GIVEN: sorted(name for name in values if values[name].present)}
        if self.task:
            return flags.as_dictionary(self.task, values) | given | {"task": self.task}
        params = values.flag_values_dict()
        if "task" in params:
            for name, default in TRAINED_TASKS[params["task"]].defaults.items():
                if name in params and not values[name].present:
                    params[name] = default
            params |= given
        return params


# The flags of a model that `embed`, and `predict`, may set otherwise.
EMBEDDING_OVERRIDES = (
    *("text_column", "encoding", "max_encoder_length", "window_overlap", "eval_batch_size"),
    *("precision", "cut_documents"),
)
PREDICTION_OVERRIDES = (
    *(*EMBEDDING_OVERRIDES, "text_pair_column", "max_decoder_length"),
    *PoolingSettings.declared(),
    *SearchSettings.declared(),
    *AnswerSearchSettings.declared(),
)


def _unset(names: Sequence[str]) -> list[Setting]:
    chosen = {flag.name: flag for flag in flag_table.flags_of(None) if flag.name in names}
    return [dataclasses.replace(x, default=None) for x in chosen.values()]


_PLAN = {"Plan": (*PlanSettings.declared().values(),), **GROUPS}
_PREDICT = (*DocumentSettings.declared().values(), *_unset(PREDICTION_OVERRIDES))
_EMBED = (*EmbedSettings.declared().values(), *_unset(EMBEDDING_OVERRIDES))
_DEMO = (*DemoSettings.declared().values(),)

COMMANDS = {
    **{
        str(task.command): Command("bigbird_ckpt.commands.train", task.summary, name)
        for name, task in TRAINED_TASKS.items()
    },
    "predict": Command(
        "bigbird_ckpt.commands.predict",
        "Label, summarize, answer or tag new documents with a trained model.",
        options={"Flags (unset, as in the run)": _PREDICT},
    ),
    "embed": Command(
        "bigbird_ckpt.commands.embed",
        "Write one vector for each document.",
        options={"Flags (unset, as the model has them)": _EMBED},
    ),
    "plan": Command(
        "bigbird_ckpt.plan",
        "Estimate a run's peak memory and a step's time under each recompute policy.",
        options=_PLAN,
    ),
    "demo": Command(
        "bigbird_ckpt.commands.demo",
        "Train a small classifier at 4096 tokens and measure what checkpointing saves.",
        options={"Flags": _DEMO},
    ),
}
