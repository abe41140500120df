"""Telling a model's blocks from the layers that only hold blocks."""

import collections
from typing import Any

import keras
from keras import Layer

from bigbird_ckpt.recompute.runtime import internals

_MOST_IN_A_BLOCK = 48  # layers; a decoder's block has about 25


def plain_class(layer_class: type) -> Any:
    """Returns the class of which this is a recomputing variant, or else the class itself."""
    return vars(layer_class).get("_plain_class", layer_class)


def is_graph(layer: Layer) -> bool:
    """Tells whether a layer is a functional or sequential model."""
    return isinstance(layer, internals.Functional | keras.Sequential)


def children_of(layer: Layer) -> list[Layer]:
    """Lists the layers directly inside a layer."""
    inside = layer.layers if is_graph(layer) else internals.sublayers(layer, recursive=False)
    return [child for child in inside if not isinstance(child, keras.layers.InputLayer)]


def has_no_call(layer: Layer) -> bool:
    """Tells whether a model only has steps that call its layers, as a VAE or a GAN often does."""
    return plain_class(type(layer)).call in (keras.Model.call, Layer.call)


def holds_stack(layer: Layer) -> bool:
    """Tells whether a layer holds, at any depth, several blocks of one class, or very many layers.

    Blocks count if they are in a list, or if they hold blocks themselves, which the two attentions
    of a decoder's block do not.
    """
    attributes = (held for name, held in vars(layer).items() if name not in internals.LAYER_LISTS)
    lists = (
        [layer.layers]
        if is_graph(layer)
        else [x for x in attributes if isinstance(x, list | tuple)]
    )
    lists.append(
        [child for child in children_of(layer) if any(map(children_of, children_of(child)))]
    )
    counts = (
        collections.Counter(
            plain_class(type(x)) for x in held if isinstance(x, Layer) and children_of(x)
        )
        for held in lists
    )
    return (
        any(n > 1 for by_class in counts for n in by_class.values())
        or len(internals.sublayers(layer)) > _MOST_IN_A_BLOCK
        or any(map(holds_stack, children_of(layer)))
    )
