"""Recomputing runs of small layers in a functional model.

A convolution or an activation has no intermediates, so recomputing it alone saves nothing. Runs
of them are cut into segments instead, where that keeps the least memory at the worst moment.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from bigbird_ckpt.recompute.replay.context import is_training
from bigbird_ckpt.recompute.replay.region import run_region
from bigbird_ckpt.recompute.runtime import internals

_UNKNOWN_SIZE = 128
_COPIES = 3  # of its output that a recomputed layer holds, with intermediates and gradients


def best_cuts(made: Sequence[float], crossing: Sequence[float]) -> list[int]:
    """Returns where segments start, then the number of steps.

    Step i makes `made[i]` bytes, and a cut in front of it keeps `crossing[i]`. While a segment is
    recomputed, it and all earlier cuts are held. The result has the lowest such peak.
    """
    ends = np.concatenate([[0.0], np.cumsum(made)])

    def cuts_within(limit: float) -> list[int] | None:
        kept, previous = np.zeros(len(ends)), np.zeros(len(ends), int)
        for end in range(1, len(ends)):
            held = kept[:end] + crossing[:end]
            options = np.where(held + ends[end] - ends[:end] <= limit, held, np.inf)
            previous[end] = options.argmin()
            kept[end] = options[previous[end]]
        cuts = [len(made)]
        while cuts[0]:
            cuts.insert(0, int(previous[cuts[0]]))
        return cuts if np.isfinite(kept[-1]) else None

    low, high, best = 0.0, float(ends[-1] + crossing[0]), [0, len(made)]
    while high - low > 0.01 * high:
        middle = (low + high) / 2
        cuts = cuts_within(middle)
        low, high, best = (middle, high, best) if cuts is None else (low, middle, cuts)
    return best


def _size(tensor: keras.KerasTensor) -> int:
    return math.prod(size or _UNKNOWN_SIZE for size in (tensor.shape or ())[1:])


def _plan(model: Any, names: Sequence[str]) -> list[tuple[list[Any], bool, set[int]]]:
    """Lists (nodes, whether they are recomputed, ids of the tensors still needed afterwards)."""
    nodes = internals.graph_steps(model)
    needed = [{id(x): x for x in model.outputs}]
    for node in reversed(nodes):
        alive = {key: x for key, x in needed[0].items() if key not in map(id, node.outputs)}
        needed.insert(0, alive | {id(x): x for x in node.input_tensors})

    def chosen(index: int) -> bool:
        operation = nodes[index].operation
        return operation.name in names or not isinstance(operation, keras.layers.Layer)

    plan = []
    for recomputed, group in itertools.groupby(range(len(nodes)), chosen):
        run = list(group)
        recomputed = recomputed and any(nodes[i].operation.name in names for i in run)
        cuts = [0, len(run)]
        if recomputed:
            made = [_COPIES * sum(map(_size, nodes[i].outputs)) for i in run]
            cuts = best_cuts(made, [sum(map(_size, needed[i].values())) for i in run])
        for start, end in itertools.pairwise(run[0] + cut for cut in cuts):
            plan.append((nodes[start:end], recomputed, set(needed[end])))
    return plan


def _run_nodes(nodes: list[Any], keep: set[int], prepare: Any, values: dict[int, Any]) -> Any:
    values = dict(values)
    for node in nodes:
        args, kwargs = node.arguments.fill_in(values)
        results = prepare(node.operation)(*args, **kwargs)
        values.update(zip(map(id, node.outputs), keras.tree.flatten(results), strict=False))
    return {key: values[key] for key in keep}


def graph_runner(plain: Any, names: Sequence[str]) -> Callable[..., Any]:
    """Returns the method that runs a functional model's graph with the named layers recomputed."""
    plans: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @internals.unconverted
    def run_graph(self: Any, inputs: Any, operation_fn: Any = lambda op: op, **options: Any) -> Any:
        flat, training = keras.tree.flatten(inputs), is_training({})
        symbolic = any(isinstance(x, keras.KerasTensor) for x in flat)
        if options or symbolic or not (training or internals.is_recording()):
            return getattr(plain, internals.RUN_GRAPH)(self, inputs, operation_fn, **options)
        values = dict(zip(map(id, self.inputs), flat, strict=False))
        if self not in plans:
            plans[self] = _plan(self, names)
        for nodes, recomputed, keep in plans[self]:
            run = functools.partial(_run_nodes, nodes, keep, operation_fn)
            title = f"layers {nodes[0].operation.name!r} to {nodes[-1].operation.name!r}"
            values = run_region(run, (values,), {}, title) if recomputed else run(values)
        return internals.pack_outputs(self, [values[id(y)] for y in self.outputs])

    return run_graph
