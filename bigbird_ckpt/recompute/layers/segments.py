"""Recomputing runs of small layers in a functional model.

A convolution or an activation has no intermediates, so recomputing it alone saves nothing. Runs
of them are cut into segments instead, where that keeps the least memory at the worst moment.
Under any other policy than plain `full`, a segment is one attention with the layers around it.
"""

import collections
import dataclasses
import functools
import itertools
import math
import re
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.running import Block
from bigbird_ckpt.recompute.blocks.schedule import spread
from bigbird_ckpt.recompute.blocks.stacks import run_stack
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.replay.context import is_training
from bigbird_ckpt.recompute.replay.watching import expects_gradient
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.gradients import in_turn

_UNKNOWN_SIZE = 128
_NORM_GRADIENTS = 3  # tensors of its input's size that a norm's backward pass makes
_INNER_COPIES = 3  # of its output, that a layer of several ops is taken to keep
_NEEDS_NO_INPUT = re.compile("Add|Concatenate|Dropout|Padding|Reshape|Flatten|ReLU|Relu|Rescaling")


def best_cuts(
    saved: Sequence[float], working: Sequence[float], crossing: Sequence[float]
) -> list[int]:
    """Returns where segments start, then the number of steps, for the lowest peak of memory.

    Args:
        saved: What each step leaves in memory until its backward pass.
        working: What the backward pass of each step holds besides.
        crossing: What a cut in front of each step keeps. While a segment is recomputed, its own cut
            and all earlier ones are held.
    """
    ends = np.concatenate([[0.0], np.cumsum(saved)])
    peaks = ends[1:] + working

    def cuts_within(limit: float) -> list[int] | None:
        kept, previous = np.zeros(len(ends)), np.zeros(len(ends), int)
        for end in range(1, len(ends)):
            held = kept[:end] + crossing[:end]
            highest = np.maximum.accumulate(peaks[end - 1 :: -1])[::-1]
            options = np.where(held + highest - ends[:end] <= limit, held, np.inf)
            previous[end] = options.argmin()
            kept[end] = options[previous[end]]
        cuts = [len(saved)]
        while cuts[0]:
            cuts.insert(0, int(previous[cuts[0]]))
        return cuts if np.isfinite(kept[-1]) else None

    low, high, best = 0.0, float(peaks.max() + crossing[0]), [0, len(saved)]
    while high - low > 0.01 * high:
        middle = (low + high) / 2
        cuts = cuts_within(middle)
        low, high, best = (middle, high, best) if cuts is None else (low, middle, cuts)
    return best


def _size(tensor: keras.KerasTensor) -> int:
    return math.prod(size or _UNKNOWN_SIZE for size in (tensor.shape or ())[1:])


def _activation_of(operation: keras.Operation) -> str:
    return getattr(getattr(operation, "activation", None), "__name__", "linear")


def _needs_input(operation: keras.Operation) -> bool:
    """Tells whether a layer's gradient reads its input."""
    if isinstance(operation, keras.layers.Activation):
        return _activation_of(operation) not in ("relu", "sigmoid", "tanh", "softmax", "linear")
    return not _NEEDS_NO_INPUT.search(type(operation).__name__)


def _leanest_cuts(nodes: Sequence[Any], needed: Sequence[dict[int, Any]]) -> list[int]:
    """Cuts a run of nodes. `needed` has the tensors that cross before each and after the last."""
    read = {id(x) for node in nodes if _needs_input(node.operation) for x in node.input_tensors}
    crossing = [sum(map(_size, tensors.values())) for tensors in needed]
    saved, working = [], []
    for node, gradients in zip(nodes, crossing[1:], strict=True):
        operation, size = node.operation, sum(map(_size, node.outputs))
        is_norm = "Norm" in type(operation).__name__
        is_smooth = _activation_of(operation) in ("gelu", "mish")
        inner = _INNER_COPIES * size * (is_smooth or _may_attend(operation))
        saved.append(inner + sum(_size(y) for y in node.outputs if id(y) in read))
        largest = max([size, *map(_size, node.input_tensors)])
        working.append(gradients + largest * (_NORM_GRADIENTS if is_norm else 2))
    return best_cuts(saved, working, crossing[:-1])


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
    """Cuts once before each attention, at the last place where least has to be kept.

    Blocks of one class in a row each stand alone, so that they can share a compilation.
    """
    marks = [place for place, node in enumerate(nodes) if _may_attend(node.operation)]
    cuts: set[int] = set()
    classes = {mark: type(nodes[mark].operation) for mark in marks}
    for previous, mark in itertools.pairwise([-1, *marks]):
        if classes[mark] in (classes.get(mark - 1), classes.get(mark + 1)):
            cuts |= {mark, mark + 1}
        else:
            earlier = range(mark, previous, -1)
            cuts.add(min(earlier, key=lambda at: sum(map(_size, crossing[at].values()))))

    def is_allowed(cut: int) -> bool:
        made = (x for key, x in crossing[cut].items() if key not in crossing[0])
        return not any(map(_is_pairwise, made))

    return [0, *sorted(filter(is_allowed, cuts - {0, len(nodes)})), len(nodes)]


class _Segment(NamedTuple):
    """Consecutive nodes of a graph, with the ids of the tensors that are needed after them.

    Attributes:
        previous: The node before them, or None.
    """

    nodes: list[Any]
    is_chosen: bool
    keep: set[int]
    previous: Any


def _steps_and_crossings(model: keras.Model) -> tuple[list[Any], list[dict[int, Any]]]:
    """Lists a graph's nodes, and the tensors that cross before each and after the last."""
    nodes = internals.graph_steps(model)
    needed = [{id(x): x for x in model.outputs}]
    for node in reversed(nodes):
        alive = {key: x for key, x in needed[0].items() if key not in map(id, node.outputs)}
        needed.insert(0, alive | {id(x): x for x in node.input_tensors})
    return nodes, needed


def _is_costly(operation: keras.Operation) -> bool:
    return any(len(weight.shape) > 1 for weight in getattr(operation, "weights", ()))


def _narrow_places(
    nodes: Sequence[Any], needed: Sequence[dict[int, Any]], cuts: Collection[int]
) -> Iterator[int]:
    """Yields the last place between two cuts where least crosses, if that is less than at both."""
    crossing = [sum(map(_size, tensors.values())) for tensors in needed]
    for start, end in itertools.pairwise(sorted(cuts)):
        place = min(range(end, start - 1, -1), key=crossing.__getitem__)
        has_layers = any(isinstance(node.operation, keras.Layer) for node in nodes[start:place])
        if has_layers and crossing[place] < min(crossing[start], crossing[end]):
            yield place


def fine_segments(model: keras.Model, outside: Collection[int]) -> list[_Segment]:
    """Cuts a graph after each norm and each layer with a kernel, and around the `outside` ids.

    A gradient needs no kernel's result, so a replay that ends in one repeats only cheap layers.
    It also cuts where the graph narrows, as after a pooling or a sum, since little is kept there.
    """
    nodes, needed = _steps_and_crossings(model)
    cuts = {0, len(nodes)}
    for place, node in enumerate(nodes):
        if id(node.operation) in outside:
            cuts |= {place, place + 1}
        elif _is_costly(node.operation) or "Norm" in type(node.operation).__name__:
            cuts.add(place + 1)
    cuts |= set(_narrow_places(nodes, needed, cuts))

    def is_block(start: int, end: int) -> bool:
        operations = [node.operation for node in nodes[start:end]]
        has_layers = any(isinstance(operation, keras.Layer) for operation in operations)
        follows_head = end == len(nodes) and not _is_costly(operations[-1])
        follows_head &= start > 0 and id(nodes[start - 1].operation) in outside
        return has_layers and id(operations[0]) not in outside and not follows_head

    return [
        _Segment(nodes[start:end], is_block(start, end), set(needed[end]), [None, *nodes][start])
        for start, end in itertools.pairwise(sorted(cuts))
    ]


def _segments(model: keras.Model, names: Sequence[str], policy: RecomputePolicy) -> list[_Segment]:
    by_attention = policy.layer_plan is None or policy.granularity != "full"
    nodes, needed = _steps_and_crossings(model)

    def chosen(index: int) -> bool:
        operation = nodes[index].operation
        return operation.name in names or not isinstance(operation, keras.layers.Layer)

    plan = []
    for recomputed, group in itertools.groupby(range(len(nodes)), chosen):
        run = list(group)
        recomputed = recomputed and any(nodes[i].operation.name in names for i in run)
        cuts = [0, len(run)]
        if recomputed and by_attention and any(_may_attend(nodes[i].operation) for i in run):
            cuts = _cuts_between_attentions([nodes[i] for i in run], [needed[i] for i in run])
        elif recomputed:
            cuts = _leanest_cuts([nodes[i] for i in run], needed[run[0] : run[-1] + 2])
        for start, end in itertools.pairwise(run[0] + cut for cut in cuts):
            previous = nodes[start - 1] if start else None
            plan.append(_Segment(nodes[start:end], recomputed, set(needed[end]), previous))
    return plan


def _stack_places(segments: Sequence[_Segment], policy: RecomputePolicy) -> list[int]:
    """Numbers the segments that the policy counts as layers: of a transformer, its blocks."""
    chosen = {at: [n.operation for n in s.nodes] for at, s in enumerate(segments) if s.is_chosen}
    if policy.layer_plan and policy.granularity != "selective":
        return list(chosen)
    attending = {at: [type(x) for x in ops if _may_attend(x)] for at, ops in chosen.items()}
    counts = collections.Counter(x for classes in attending.values() for x in classes)
    repeated = [at for at, classes in attending.items() if any(counts[x] > 1 for x in classes)]
    return repeated or [at for at, classes in attending.items() if classes] or list(chosen)


def stack_size(model: keras.Model, names: Sequence[str], policy: RecomputePolicy) -> int:
    """Returns how many layers a policy finds among the named ones of a functional model."""
    return len(_stack_places(_segments(model, names, policy), policy))


def _after(final: set[int], previous: Any, node: Any, values: dict[int, Any]) -> dict[int, Any]:
    """Where a node starts another branch, has the previous node's backward pass wait for its.

    The tensors whose ids are in `final` stay as they are: a user may take a gradient by them.
    """
    inputs = dict.fromkeys(map(id, node.input_tensors))
    if previous is None or tf.executing_eagerly() or inputs.keys() & set(map(id, previous.outputs)):
        return values

    def is_bare(key: int) -> bool:
        x: Any = None if key in final else values.get(key)
        if not (tf.is_symbolic_tensor(x) and x.dtype.is_floating and internals.is_watched([x])):
            return False
        return internals.get_keras_mask(x) is None and internals.get_keras_logits(x) is None

    earlier, later = list(filter(is_bare, map(id, previous.outputs))), list(filter(is_bare, inputs))
    if not (earlier and later):
        return values
    waiting, leading = in_turn([values[key] for key in earlier], [values[key] for key in later])
    return values | dict(zip(earlier + later, waiting + leading, strict=True))


def _run_nodes(segment: _Segment, final: set[int], prepare: Any, values: dict[int, Any]) -> Any:
    values = dict(values)
    for previous, node in zip([None, *segment.nodes], segment.nodes, strict=False):
        values = _after(final, previous, node, values)
        args, kwargs = node.arguments.fill_in(values)
        results = prepare(node.operation)(*args, **kwargs)
        values.update(zip(map(id, node.outputs), keras.tree.flatten(results), strict=False))
    return {key: values[key] for key in segment.keep}


def block_of(model: keras.Model, segment: _Segment, prepare: Any = lambda op: op) -> Block:
    """Returns the block that maps the tensors before a segment to those needed after it."""
    operations = [node.operation for node in segment.nodes]
    final = set(map(id, model.outputs))
    handover = functools.partial(_after, final, segment.previous, segment.nodes[0])
    if len(operations) == 1 and isinstance(layer := operations[0], keras.layers.Layer):

        def adapter(call: Callable[..., Any], values: dict[int, Any]) -> Any:
            return _run_nodes(segment, final, lambda _: call, values)

        return dataclasses.replace(
            Block.of(layer, prepare(layer)), adapter=adapter, handover=handover
        )
    first, last = operations[0].name, operations[-1].name
    return Block(
        f"layer {first!r}" if first == last else f"layers {first!r} to {last!r}",
        functools.partial(_run_nodes, segment, final, prepare),
        model,
        [x for x in operations if isinstance(x, keras.layers.Layer)],
        handover=handover,
    )


def graph_runner(plain: type, names: Sequence[str], policy: RecomputePolicy) -> Callable[..., Any]:
    """Returns the method that runs a functional model's graph with the named layers recomputed."""
    planned: weakref.WeakKeyDictionary[Any, list[_Segment]] = weakref.WeakKeyDictionary()

    @internals.unconverted
    def run_graph(self: Any, inputs: Any, operation_fn: Any = lambda op: op, **options: Any) -> Any:
        flat, training = keras.tree.flatten(inputs), is_training({})
        symbolic = any(isinstance(x, keras.KerasTensor) for x in flat)
        if options or symbolic or not (policy.is_tiled or expects_gradient(training)):
            return getattr(plain, internals.RUN_GRAPH)(self, inputs, operation_fn, **options)
        if self not in planned:
            planned[self] = _segments(self, names, policy)
        segments = planned[self]
        places = _stack_places(segments, policy)
        schedule = policy.schedules([len(places)], False)[0] if places else ()
        values = run_stack(
            spread(schedule, places, range(len(segments))),
            [block_of(self, segment, operation_fn) for segment in segments],
            dict(zip(map(id, self.inputs), flat, strict=False)),
            (),
            {},
            training,
        )
        return internals.pack_outputs(self, [values[id(y)] for y in self.outputs])

    return run_graph
