"""Recomputing runs of small layers in a functional model.

A convolution or an activation has no intermediates, so recomputing it alone saves nothing. Runs
of them are cut into segments instead, where that keeps the least memory at the worst moment.
For tiles, a segment is one attention with the layers around it.
"""

import functools
import itertools
import math
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from bigbird_ckpt.recompute.replay.context import is_training
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.tiling.blocks import Tiling, run_block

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


def _may_attend(operation: keras.Operation) -> bool:
    is_composite = isinstance(operation, keras.layers.Layer) and internals.sublayers(operation)
    return bool(is_composite or re.search("Softmax|Attention", type(operation).__name__))


def _is_pairwise(tensor: keras.KerasTensor) -> bool:
    """Tells whether a tensor looks like a bias for the scores, which T5's blocks hand on."""
    shape = list(tensor.shape or ())
    return len(shape) > 3 and shape[-1] == shape[-2] and "float" in tensor.dtype


def _cuts_between_attentions(
    nodes: Sequence[Any], crossing: Sequence[dict[int, keras.KerasTensor]]
) -> list[int]:
    """Cuts once before each attention, at the last place where least has to be kept."""
    marks = [place for place, node in enumerate(nodes) if _may_attend(node.operation)]
    cuts = {0, len(nodes)}
    for previous, mark in itertools.pairwise([-1, *marks]):
        cut = min(range(mark, previous, -1), key=lambda at: sum(map(_size, crossing[at].values())))
        if not any(_is_pairwise(x) for key, x in crossing[cut].items() if key not in crossing[0]):
            cuts.add(cut)
    return sorted(cuts)


def _plan(
    model: keras.Model, names: Sequence[str], is_tiled: bool
) -> list[tuple[list[Any], bool, set[int]]]:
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
        if recomputed and is_tiled and any(_may_attend(nodes[i].operation) for i in run):
            cuts = _cuts_between_attentions([nodes[i] for i in run], [needed[i] for i in run])
        elif recomputed:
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


def graph_runner(plain: type, names: Sequence[str], tiling: Tiling | None) -> Callable[..., Any]:
    """Returns the method that runs a functional model's graph with the named layers recomputed."""
    plans: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @internals.unconverted
    def run_graph(self: Any, inputs: Any, operation_fn: Any = lambda op: op, **options: Any) -> Any:
        flat, training = keras.tree.flatten(inputs), is_training({})
        symbolic = any(isinstance(x, keras.KerasTensor) for x in flat)
        if options or symbolic or not (tiling or training or internals.is_recording()):
            return getattr(plain, internals.RUN_GRAPH)(self, inputs, operation_fn, **options)
        values = dict(zip(map(id, self.inputs), flat, strict=False))
        if self not in plans:
            plans[self] = _plan(self, names, tiling is not None)
        for nodes, recomputed, keep in plans[self]:
            run = functools.partial(_run_nodes, nodes, keep, operation_fn)
            if not recomputed:
                values = run(values)
                continue
            layers = [n.operation for n in nodes if isinstance(n.operation, keras.layers.Layer)]
            first, last = nodes[0].operation.name, nodes[-1].operation.name
            values = run_block(
                run,
                (values,),
                {},
                name=f"layer {first!r}" if first == last else f"layers {first!r} to {last!r}",
                training=training,
                tiling=tiling,
                owner=self,
                layers=layers,
            )
        return internals.pack_outputs(self, [values[id(y)] for y in self.outputs])

    return run_graph
