"""Dividing a computation into one loop over a few examples at a time."""

from bigbird_ckpt.recompute.graphs.computation import ONE, Computation, Node, NotTileable, Value
from bigbird_ckpt.recompute.graphs.cuts import (
    Blocked,
    Dimension,
    Piece,
    cut_along,
    follow,
    inputs_of,
)
from bigbird_ckpt.recompute.graphs.stages import Stages, around_loop


def _mixes(node: Node) -> NotTileable:
    return NotTileable(f"its {node} mixes the examples of a batch, or is not known not to")


def divide_examples(computation: Computation) -> Stages:
    """Cuts every tensor along the batch, which is the first axis of the first argument.

    What does not depend on the examples' floats, such as a seed or a table, is made once and whole.

    Raises:
        NotTileable: An example's result depends on other examples.
    """
    batched = [x for x in computation.inputs if x.is_activation and x.shape]
    if not batched or batched[0].shape[0] == ONE:
        return around_loop(computation, None)
    examples = Dimension(batched[0].shape[0], is_position=False)
    derived = {x for x in batched if x.shape[0] == examples.size}
    for node in computation.nodes:
        derived.update(node.outputs if derived.intersection(node.inputs) else ())
    derived -= set(computation.inputs)

    def must_be_cut(x: Value) -> bool:
        return x in derived and x.dtype.is_floating

    def expand(piece: Piece, _: Node | None) -> list[Piece] | None:
        try:
            if piece.cuts and piece.value.node.type != "Input":
                return inputs_of(piece)
        except Blocked:
            pass
        if must_be_cut(piece.value):
            raise _mixes(piece.value.node)
        return None

    results = list(filter(must_be_cut, computation.outputs))
    for y in results:
        if y.shape[:1] != (examples.size,):
            raise _mixes(y.node)
    pieces = [cut_along(y, {examples: 0}) for y in results]
    return around_loop(computation, follow([examples], pieces, expand))
