"""Runs a model over examples, without training it."""

import collections
import functools
import logging
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf
from tqdm import tqdm

from bigbird_ckpt.data.batches import filled_batches
from bigbird_ckpt.data.examples import Examples
from bigbird_ckpt.training.layout import Layout
from bigbird_ckpt.training.steps import compiles_whole_step
from bigbird_ckpt.training.task import Batch, Params, Rows, Task

_log = logging.getLogger(__name__)


def each_row(
    function: Callable[[Batch], dict[str, tf.Tensor]],
    examples: Examples,
    params: Params,
    title: str,
    layout: Layout,
    limit: int | None = None,
) -> Iterator[Rows]:
    """Yields a row of `function`'s results for each example in order, up to `limit`."""
    total = min(len(examples), limit or len(examples))
    size = min(params["eval_batch_size"], -(-total // layout.copies))
    stride, own = size * layout.copies, layout.own_copies
    run = layout.on_devices(function, compiles_whole_step(params))
    # Filling the last batch with repeats saves a compilation, and gives every device some rows.
    batches = filled_batches(examples, total, stride, range(own.start * size, own.stop * size))
    with tqdm(total=total, desc=title, unit="doc", disable=None) as bar:
        for first, batch in zip(range(0, total, stride), batches, strict=True):
            parts, count = run(layout.split(batch)), min(stride, total - first)
            results = {name: layout.gathered([part[name] for part in parts]) for name in parts[0]}
            for row in range(count):
                yield {name: values[row] for name, values in results.items()}
            bar.update(count)


def score(
    task: Task, model: keras.layers.Layer, examples: Examples, params: Params, layout: Layout
) -> Rows:
    """Returns the task's scores for the examples in the first `max_eval_steps` batches."""
    limit = (params["max_eval_steps"] or 0) * params["eval_batch_size"]
    if 0 < limit < len(examples):
        _log.warning(
            "Scoring the first %d of %d examples; give --max_eval_steps=0 for all.",
            limit,
            len(examples),
        )
    columns = collections.defaultdict(list)
    scores = functools.partial(task.score, model)
    for row in each_row(scores, examples, params, "Evaluating", layout, limit):
        for name, value in row.items():
            columns[name].append(value)
    return {name: np.stack(values) for name, values in columns.items()}
