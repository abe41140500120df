"""Dividing a computation into loops over a few examples at a time."""

import contextlib
from collections.abc import Iterable

from bigbird_ckpt.recompute.graphs.computation import ONE, Computation, Node, NotTileable, Value
from bigbird_ckpt.recompute.graphs.cuts import (
    Blocked,
    Dimension,
    Loop,
    Piece,
    cut_along,
    follow,
    inputs_of,
)
from bigbird_ckpt.recompute.graphs.stages import Stages, around_loops


def mixes(node: Node) -> NotTileable:
    """Returns the refusal of an op that cannot run on a few examples."""
    return NotTileable(f"its {node} mixes the examples of a batch, or is not known not to")


def _floats_from(computation: Computation, sources: Iterable[Value]) -> set[Value]:
    """Returns the floats that are computed from these tensors, by ops that tiles may run."""
    made = computation.descendants(sources).difference(computation.inputs)
    return {x for x in made if x.dtype.is_floating and not x.node.runs_whole}


def _by_example(piece: Piece, _: Node | None) -> list[Piece] | None:
    if piece.cuts and piece.value.node.type != "Input" and not piece.value.node.runs_whole:
        with contextlib.suppress(Blocked):
            return inputs_of(piece)
    return None


def divide_examples(computation: Computation) -> Stages:
    """Cuts every tensor along the batch, which is the first axis of the arguments and the results.

    What does not depend on the examples' floats, such as a seed or a table, is made once and whole.
    So is a look-up in a trained table, whose gradient has a row for each index.

    Raises:
        NotTileable: An example's result depends on other examples.
    """
    arguments = [x for x in computation.inputs if x.is_activation and x.shape]
    sizes = [x.shape[0] for x in arguments]
    leading = [y.shape[0] for y in computation.outputs if y.is_activation and y.shape]
    candidates = sorted(sizes, key=lambda size: size not in leading)
    batch = next((size for size in candidates if size != ONE), None)
    if batch is None or (sizes[0] == ONE and batch not in leading):
        return around_loops(computation, [])
    examples = Dimension(batch, is_position=False)
    batched = [x for x in arguments if x.shape[0] == batch]

    def loop_for(results: Iterable[Value]) -> Loop:
        pieces = [cut_along(y, {examples: 0}) for y in results if y.shape[:1] == (batch,)]
        return follow([examples], pieces, _by_example)

    lookups = [node for node in computation.nodes if node.keeps_sparse and node.runs_whole]
    indices = [x for node in lookups for x in node.inputs[1:2] if x.is_activation]
    derived = _floats_from(computation, batched)
    loops = [loop_for([x]) for x in indices if x.dtype.is_integer]
    loops.append(loop_for(y for y in computation.outputs if y in derived))
    reads = [piece for loop in loops for piece in loop.reads]
    # An argument that is as long as the batch by chance, such as a table, is only ever read whole.
    cut = computation.ancestors(piece.value for piece in reads if piece.cuts)
    must_be_cut = _floats_from(computation, [x for x in batched if x in cut] or batched)
    whole = [y for y in computation.outputs if y.shape[:1] != (batch,)]
    for x in (*whole, *(piece.value for piece in reads)):
        if x in must_be_cut:
            raise mixes(x.node)
    return around_loops(computation, loops)
