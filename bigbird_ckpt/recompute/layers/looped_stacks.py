"""A policy on blocks that a layer's own `call` runs one after the other.

A group must run as one region, but the layer calls its blocks one by one. So each block before a
group's last is only noted and returns a placeholder, and the last call runs them all.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.interception import intercepting
from bigbird_ckpt.recompute.blocks.running import run_block
from bigbird_ckpt.recompute.blocks.schedule import Step, indices
from bigbird_ckpt.recompute.blocks.stacks import run_stack
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.replay.watching import expects_gradient
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.gradients import RecomputeError

_Call = tuple[Sequence[Any], dict[str, Any]]
_NOT_IN_A_ROW = (
    "Cannot recompute these layers in groups: each must be called on the result of the one before, "
    "and nothing else may use that result. Use a policy without groups, or a functional model."
)


class _DeferredResult:
    """Stands for the result of a block that has not run yet."""


def _deferred_in(structure: Any) -> list[_DeferredResult]:
    return [x for x in tf.nest.flatten(structure) if isinstance(x, _DeferredResult)]


def _call_on(
    call: Callable[..., Any], number: int, x: Any, calls: list[_Call], **options: Any
) -> Any:
    """Makes a noted call, with `x` where the placeholder was."""
    args, kwargs = tf.nest.map_structure(
        lambda a: x if isinstance(a, _DeferredResult) else a, calls[number]
    )
    return call(*args, **kwargs | options)


@internals.unconverted
def run_looped_stack(
    whole_call: Callable[[], Any],
    layers: Sequence[keras.layers.Layer],
    policy: RecomputePolicy,
    training: bool,
) -> Any:
    """Returns `whole_call()`, in which the calls of `layers` are recomputed as one stack."""
    needs_gradient = expects_gradient(training)
    if internals.in_symbolic_call() or not (needs_gradient or policy.is_tiled):
        return whole_call()
    places = {id(layer): place for place, layer in enumerate(layers)}
    nodes = {place: node for node in policy.schedule(len(layers)) for place in indices(node)}
    blocks: dict[int, Block] = {}
    noted: list[_Call] = []
    deferred: list[_DeferredResult] = []  # the result of the last noted call

    def run(layer: keras.layers.Layer, call: Any, args: Sequence[Any], kwargs: Any) -> Any:
        place = places[id(layer)]
        node = nodes[place]
        if isinstance(node, Step):
            return run_block(Block.of(layer, call), node.plan, args, kwargs, training)
        if not needs_gradient:
            return call(*args, **kwargs)
        members = indices(node)
        if place != members[len(noted)] or set(_deferred_in([args, kwargs])) != set(deferred):
            raise RecomputeError(_NOT_IN_A_ROW)
        blocks[place] = Block.of(layer, functools.partial(_call_on, call, len(noted)))
        noted.append((args, kwargs))
        deferred[:] = [_DeferredResult()]
        if place != members[-1]:
            return deferred[0]
        (args, kwargs), *later = noted
        x, calls = args[:1], [((*deferred[: len(args)], *args[1:]), kwargs), *later]
        noted.clear()
        deferred.clear()
        group = {at: blocks.pop(at) for at in members}
        return run_stack([node], group, x[0] if x else None, [calls], {}, training)

    def check_no_call_waits() -> None:
        if deferred:  # Another layer would run, and draw its seeds, out of turn.
            raise RecomputeError(_NOT_IN_A_ROW)

    try:
        with intercepting(lambda layer: id(layer) in places, run, check_no_call_waits):
            result = whole_call()
    except (TypeError, ValueError, AttributeError) as error:
        if _DeferredResult.__name__ in str(error):
            raise RecomputeError(_NOT_IN_A_ROW) from error
        raise
    if noted or _deferred_in(result):
        raise RecomputeError(_NOT_IN_A_ROW)
    return result
