"""The command of each task, such as `bigbird-ckpt classify`."""

from collections.abc import Mapping

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.training import trainer
from bigbird_ckpt.training.progress import aligned
from bigbird_ckpt.training.task import task_class


def run(params: Params) -> None:
    """Runs the task that `params["task"]` names, and prints its results."""
    flags = dict(params)
    results = trainer.run(task_class(flags.pop("task")), flags, is_command=True) or {}
    for name, value in results.items():
        if name != "format_version" and not isinstance(value, Mapping):
            print(f"{name}: {_shown(value)}")
    for name, value in results.items():
        if isinstance(value, Mapping):
            print(table(_TITLES.get(name, name), value))


_TITLES = {"classes": "class", "confusion_matrix": "true \\ predicted"}
_MOST_ROWS = 30


def _shown(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def table(title: str, rows: Mapping[str, Mapping[str, object]]) -> str:
    """Returns figures by label as text, after an empty line."""
    if not 0 < len(rows) <= _MOST_ROWS:
        return f"({len(rows)} rows by {title} are in the results' file)"
    cells = [[title, *next(iter(rows.values()))]]
    cells += [[name, *map(_shown, row.values())] for name, row in rows.items()]
    return "\n" + aligned(cells)
