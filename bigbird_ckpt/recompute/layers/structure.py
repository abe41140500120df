"""The layers that a model holds, for the options that name layers or count them."""

import collections
from collections.abc import Iterator, Sequence

import keras
from keras import Layer

from bigbird_ckpt.recompute.blocks.block import plain_class
from bigbird_ckpt.recompute.runtime import internals


def is_graph(layer: Layer) -> bool:
    """Tells whether a layer is a functional or sequential model."""
    return isinstance(layer, internals.Functional | keras.Sequential)


def children_of(layer: Layer) -> list[Layer]:
    """Lists the layers directly inside a layer."""
    inside = layer.layers if is_graph(layer) else internals.sublayers(layer, recursive=False)
    return [child for child in inside if not isinstance(child, keras.layers.InputLayer)]


def has_no_call(layer_class: type) -> bool:
    """Tells whether a model only has steps that call its layers, as a VAE or a GAN often does."""
    return plain_class(layer_class).call in (keras.Model.call, Layer.call)


def repeated_blocks(layers: Sequence[Layer]) -> list[Layer]:
    """Lists the layers that hold other layers, and whose class occurs more than once."""
    blocks = [layer for layer in layers if children_of(layer)]
    counts = collections.Counter(plain_class(type(layer)) for layer in blocks)
    return [layer for layer in blocks if counts[plain_class(type(layer))] > 1]


def stack_among(layers: Sequence[Layer]) -> list[Layer]:
    """Lists those of some layers that a policy counts: the repeated blocks, if there are any."""
    return repeated_blocks(layers) or [x for x in layers if children_of(x)] or list(layers)


def stacks_in(parent: Layer) -> Iterator[tuple[Layer, list[Layer]]]:
    """Yields each outermost layer that holds repeated blocks, with those blocks.

    Blocks that each hold a deep stack, such as the stages of a vision transformer, are looked into.
    """
    children = children_of(parent)
    blocks = [x for x in repeated_blocks(children) if not _holds_deep_stack(x)]
    if blocks:
        yield parent, blocks
    for child in children:
        if _holds_deep_stack(child) or not blocks:
            yield from stacks_in(child) if child not in blocks else ()


def _holds_deep_stack(layer: Layer) -> bool:
    """The two attentions of a decoder's block are repeated too, but hold only simple layers."""
    children = children_of(layer)
    inner = (x for block in repeated_blocks(children) for x in children_of(block))
    return any(map(children_of, inner)) or any(map(_holds_deep_stack, children))
