"""Describing a block's loops in plain words, for reports and for debugging."""

import collections
import itertools
from collections.abc import Iterable, Sequence

from bigbird_ckpt.recompute.graphs.computation import Size, Value
from bigbird_ckpt.recompute.graphs.cuts import Dimension, Loop, Piece
from bigbird_ckpt.recompute.graphs.margins import margins_of
from bigbird_ckpt.recompute.graphs.neighbourhoods import PRODUCTS
from bigbird_ckpt.recompute.graphs.stages import Stages


def describe_loops(stages: Stages) -> list[str]:
    """Returns lines that say what each loop runs over, reads, makes, keeps and repeats.

    The loops are numbered from 1, and the ops that run whole between two of them share one line.
    A size that is unknown while tracing is written as "?".
    """
    lines, numbers = [], itertools.count(1)
    for is_tiled, loops in itertools.groupby(stages.loops, lambda loop: bool(loop.dimensions)):
        if is_tiled:
            lines += [line for loop in loops for line in _loop_lines(stages, loop, next(numbers))]
        else:
            lines.append(_whole_ops(list(loops)))
    return lines


def _loop_lines(stages: Stages, loop: Loop, number: int) -> list[str]:
    results = [piece.value for piece in loop.results]
    is_attention = any(y in stages.attended for y in results)
    over = _extent(loop.dimensions, is_attention)
    kept = [y for y in results if y in stages.kept]
    details = [
        *(f"It reads {_read(stages, piece)}." for piece in loop.reads),
        *(f"It makes {_tensor(stages, y)}." for y in results),
        f"Between the passes it keeps {_listed([_name(stages, y) for y in kept]) or 'no result'}.",
        _repeated(loop),
    ]
    by_keys = stages.key_tiles.get(results[0])
    if by_keys:
        keys = _size(by_keys.keys.size)
        details.insert(0, f"It may divide its {keys} keys into tiles too, and skip masked tiles.")
    margins = [x.of_results for x in margins_of(loop).values()]
    if any(map(any, margins)):
        widths = ", and of ".join(f"{before} and {after}" for before, after in margins)
        details.insert(0, f"Each tile has margins of {widths} positions.")
    if any(step.node.type == "Recurrence" for step in loop.steps):
        details.insert(0, "Its tiles run in order, and it keeps the states between them.")
    needed = {x for other in stages.loops for x in stages.needs(other)}
    if any((by_keys or y in needed) and y not in kept for y in results):
        details.append(
            "Before that it runs once more, because the backward pass reads its results."
        )
    title = f"Loop {number} {'computes attention' if is_attention else 'runs'} over {over}."
    return [title, *(f"  {line}" for line in details)]


def _repeated(loop: Loop) -> str:
    """TensorFlow drops the ops whose results no gradient reads, so the count is an upper limit."""
    nodes = dict.fromkeys(step.node for step in loop.steps if not step.node.is_constant)
    products = [repr(node.name) for node in nodes if node.type in PRODUCTS]
    named = f"the matrix product{'s' if len(products) > 1 else ''} {_listed(products)}"
    return (
        f"The backward pass repeats up to {_ops(len(nodes))} for each tile, "
        f"with {named if products else 'no matrix product'}."
    )


def _whole_ops(loops: Sequence[Loop]) -> str:
    counts = collections.Counter(loop.results[0].value.node.type for loop in loops)
    kinds = [kind if count == 1 else f"{kind} ({count})" for kind, count in counts.items()]
    return f"{_ops(len(loops))} {'runs' if len(loops) == 1 else 'run'} whole: {_listed(kinds)}."


def _extent(dimensions: Sequence[Dimension], is_attention: bool) -> str:
    units = ("examples and heads", "queries") if is_attention else ("examples", "positions")
    groups = ([d for d in dimensions if d.is_position == kind] for kind in (False, True))
    return " by ".join(
        f"{' x '.join(_size(d.size) for d in group)} {unit}"
        for group, unit in zip(groups, units, strict=True)
        if group
    )


def _read(stages: Stages, piece: Piece) -> str:
    return f"{'a tile' if piece.cuts else 'all'} of {_tensor(stages, piece.value)}"


def _tensor(stages: Stages, x: Value) -> str:
    return f"{_name(stages, x)}, {x.dtype.name} [{', '.join(map(_size, x.shape))}]"


def _name(stages: Stages, x: Value) -> str:
    inputs = stages.computation.inputs
    if x in inputs:
        kind = "an argument" if x.is_activation else "a weight or other state"
        return f"input {inputs.index(x)} ({kind})"
    if x.node.type == "Transpose":  # One that tiling has added has no name of its own.
        return f"{_name(stages, x.node.inputs[0])} transposed"
    if len(x.node.outputs) > 1:
        return f"result {x.node.outputs.index(x)} of {x.node.name!r}"
    return repr(x.node.name)


def _size(size: Size) -> str:
    return "?" if size.known is None else str(size.known)


def _ops(count: int) -> str:
    return "1 op" if count == 1 else f"{count} ops"


def _listed(items: Iterable[str]) -> str:
    words = list(items)
    return " and ".join([", ".join(words[:-1]), words[-1]] if len(words) > 1 else words)
