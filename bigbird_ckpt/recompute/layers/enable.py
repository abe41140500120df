"""Turning recomputation on and off in a model that already exists."""

import collections
import re
from collections.abc import Callable
from typing import Any

import keras
from keras import Layer

from bigbird_ckpt.recompute.layers.layer_classes import plain_class, recomputed_class, set_class
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.tiling.blocks import Tiling, block_reports

Selector = type | tuple[type, ...] | str | re.Pattern[str] | Callable[[Layer], bool] | None


def _predicate(select: Any) -> Callable[[Layer], bool]:
    if select is None:
        return lambda layer: not _is_graph(layer)
    if isinstance(select, str | re.Pattern):
        try:
            pattern = re.compile(select)
        except re.error as error:
            raise ValueError(f"select={select!r} is not a regular expression: {error}.") from error
        return lambda layer: pattern.search(layer.name) is not None
    if isinstance(select, type | tuple):
        return lambda layer: isinstance(layer, select)
    if isinstance(select, list):
        tests = [_predicate(item) for item in select]
        return lambda layer: any(test(layer) for test in tests)
    if isinstance(select, Layer):
        return lambda layer: layer is select
    if callable(select):
        return select
    raise TypeError(f"select must be a layer class, a name pattern or a predicate, not {select!r}.")


def _is_graph(layer: Layer) -> bool:
    return isinstance(layer, internals.Functional | keras.Sequential)


def _children(layer: Layer) -> list[Layer]:
    found = layer.layers if _is_graph(layer) else internals.sublayers(layer, recursive=False)
    return [child for child in found if not isinstance(child, keras.layers.InputLayer)]


def _holds_stack(layer: Layer) -> bool:
    """Tells whether a layer holds, at any depth, a list of blocks that are of one class."""
    own = (held for name, held in vars(layer).items() if name not in internals.LAYER_LISTS)
    lists = [layer.layers] if _is_graph(layer) else [x for x in own if isinstance(x, list | tuple)]
    blocks = (
        collections.Counter(
            plain_class(type(x)) for x in held if isinstance(x, Layer) and _children(x)
        )
        for held in lists
    )
    return any(n > 1 for kinds in blocks for n in kinds.values()) or any(
        map(_holds_stack, _children(layer))
    )


def enable_recomputation(
    model: Layer, select: Selector = None, granularity: str = "full", tile_size: int | None = None
) -> list[Layer]:
    """Turns recomputation on in place, and returns the layers that it chose.

    A chosen layer that holds other layers becomes one region. In a functional or sequential
    model, runs of chosen simple layers are grouped into the regions that need the least memory.
    Weights, names and a compiled model's optimizer stay as they are.

    Args:
        model: Any Keras model or layer.
        select: A class or a tuple of them, a regular expression to search for in layer names, a
            predicate, or a list of these. Layers inside a chosen one are not looked at. By
            default every layer is chosen, and inner functional models are looked into. For tiles,
            the default is the blocks of each stack, or the model itself if it is one block.
        granularity: "full" recomputes each region whole. "tiled" also runs its attention and its
            position-wise layers a few positions at a time, so that memory grows linearly with
            length. A region that cannot be tiled warns, and `recomputation_report` says why.
        tile_size: The queries or tokens in a tile. The default suits the device, and results do not
            depend on it.

    Example:
        >>> model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4, name="hidden")])
        >>> [layer.name for layer in enable_recomputation(model, keras.layers.Dense)]
        ['hidden']
    """
    if not isinstance(model, Layer):
        raise TypeError(f"enable_recomputation needs a Keras model or layer, not {model!r}.")
    tiling = Tiling.from_arguments(granularity, tile_size)
    finds_blocks = tiling is not None and select is None
    wanted = (lambda layer: not _holds_stack(layer)) if finds_blocks else _predicate(select)
    chosen: dict[int, Layer] = {}
    changes: list[tuple[Layer, tuple[str, ...] | None]] = []

    def visit(parent: Layer) -> None:
        simple = []
        for child in _children(parent):
            if not wanted(child):
                visit(child)
                continue
            if finds_blocks and not (_is_graph(parent) or _children(child)):
                continue  # such as an embedding beside a stack
            chosen[id(child)] = child
            if _is_graph(parent) and (tiling or not _children(child)):
                simple.append(child.name)
            else:
                changes.append((child, None))
        if simple:
            changes.append((parent, tuple(simple)))

    if finds_blocks and not (_is_graph(model) or _holds_stack(model)):
        chosen[id(model)] = model
        changes.append((model, None))
    else:
        visit(model)
    if not chosen:
        inside = {f"{x.name} ({type(x).__name__})": None for x in internals.sublayers(model)}
        raise ValueError(
            f"select={select!r} matches no layer inside {model.name!r}, which holds: "
            f"{', '.join(list(inside)[:12]) or 'nothing'}{', ...' if len(inside) > 12 else ''}."
        )
    for layer, names in changes:
        set_class(layer, recomputed_class(type(layer), names, tiling))
        _forget_reports(layer)
    reset_train_function(model)
    return list(chosen.values())


def disable_recomputation(model: Layer) -> None:
    """Undoes `enable_recomputation` and `add_gradient_recomputation` throughout a model."""
    for layer in [model, *internals.sublayers(model)]:
        set_class(layer, plain_class(type(layer)))
    _forget_reports(model)
    reset_train_function(model)


def _forget_reports(model: Layer) -> None:
    for owner in owners(model):
        block_reports(owner).clear()


def reset_train_function(model: Layer) -> None:
    """Makes `fit`, `evaluate` and `predict` trace the model again."""
    for layer in [model, *internals.sublayers(model)]:
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None


def owners(model: Layer) -> list[Layer]:
    """Lists the layers under which the reports on a model's blocks are filed."""
    layers = [model, *internals.sublayers(model)]
    graphs = [internals.graph_of(x) for x in layers if isinstance(x, keras.Sequential)]
    return list({id(x): x for x in layers + graphs if x is not None}.values())
