"""Looking into a tiled block that makes a wide tensor, so that its ops can join a loss's tiles.

A look-up is never copied out of such a block. If the original is used after all, the table's sparse
gradient would get two rows in place of their sum.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.graphs.computation import Computation, Value
from bigbird_ckpt.recompute.graphs.lookups import LOOKUPS
from bigbird_ckpt.recompute.graphs.stages import Stages, divide
from bigbird_ckpt.recompute.graphs.tracing import Trace
from bigbird_ckpt.recompute.replay.logits import logits_of
from bigbird_ckpt.recompute.runtime.internals import tensor_id
from bigbird_ckpt.recompute.runtime.structures import tensors_in

_ORIGIN = "_bigbird_ckpt_origin"


@dataclasses.dataclass
class Origin:
    """The trace of the block that gave a tensor, that tensor inside it, and whether it is wide.

    Attributes:
        looked_up: The results of the block's look-ups, by the ids that they have in the trace.
    """

    traced: Trace
    inner: tf.Tensor
    widens: bool
    looked_up: dict[int, tf.Tensor]


def origin_of(x: tf.Tensor) -> Origin | None:
    """Returns what `note_origins` has noted about a tensor, if anything."""
    return getattr(x, _ORIGIN, None)


def _lookups(computation: Computation) -> list[Value]:
    nodes = (node for node in computation.nodes if node.keeps_sparse)
    return [node.outputs[0] for node in nodes if node.type.startswith(LOOKUPS)]


def divide_block(computation: Computation) -> Stages:
    """Like `divide`, but a block that may be part of a head also returns what it looks up."""
    if computation.wide_outputs:
        computation.outputs += _lookups(computation)
    return divide(computation)


def note_origins(
    traced: Trace, computation: Computation, result: Any, looked_up: Sequence[tf.Tensor]
) -> None:
    """Marks the results of a block that widens its input, or that passes a wide one on."""
    if len(lookups := _lookups(computation)) != len(looked_up):
        return
    if lookups and any(node.outputs[0].is_wide for node in computation.nodes):
        return  # Its ops were rewritten, and have other places in the trace.
    ops = traced.graph.get_operations() if lookups else []
    keys = [tensor_id(ops[int(x.node.index)].outputs[0]) for x in lookups]
    given = dict(zip(keys, looked_up, strict=True))
    values = dict(zip(map(tensor_id, traced.outputs), computation.outputs, strict=False))
    is_after_head = any(hasattr(x, _ORIGIN) for x in traced.values)
    for inner, y in zip(tensors_in(traced.result), tensors_in(result), strict=True):
        for inner_tensor, tensor in ((inner, y), (logits_of(inner), logits_of(y))):
            if tf.is_symbolic_tensor(tensor) and inner_tensor is not None:
                value = values.get(tensor_id(inner_tensor))
                widens = value in computation.wide_outputs
                if value is not None and (
                    widens or (is_after_head and not _multiplies(computation))
                ):
                    setattr(tensor, _ORIGIN, Origin(traced, inner_tensor, widens, given))


def _multiplies(computation: Computation) -> bool:
    return any(node.type == "Contraction" for node in computation.nodes)
