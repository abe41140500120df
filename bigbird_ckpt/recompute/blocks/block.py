"""A block: a call of one or more layers that is recomputed as a unit."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras

from bigbird_ckpt.recompute.runtime import internals


@dataclasses.dataclass(frozen=True)
class Block:
    """A function with the layers and weights that it uses.

    Attributes:
        name: How errors and reports refer to it, such as "layer 'encoder_0'".
        function: Makes the call.
        owner: The layer that it calls, or else the model or function of which it is a part. Its
            report is filed there.
        layers: The outermost layers that it calls.
        variables: The weights that it reads besides those of its layers.
        falls_back: Whether the blocks inside it are recomputed if it cannot be replayed itself.
        may_tile: False if it is known that tiles would gain nothing.
        is_spatial: Whether its tiles would be those of a convolutional or recurrent network.
        adapter: For a block whose stack hands on something else than its arguments and result,
            `adapter(call, x)` takes the former from `x`, calls, and returns what to hand on.
        handover: If another block of its stack comes before it, `handover(x)` is what it gets. This
            runs outside any region that starts with the block.
    """

    name: str
    function: Callable[..., Any]
    owner: Any
    layers: Sequence[keras.Layer] = ()
    variables: Sequence[keras.Variable] = ()
    falls_back: bool = False
    may_tile: bool = True
    is_spatial: bool = False
    adapter: Callable[[Callable[..., Any], Any], Any] | None = None
    handover: Callable[[Any], Any] = lambda x: x

    @classmethod
    def of(cls, layer: keras.Layer, function: Callable[..., Any] | None = None) -> "Block":
        """Returns the block that calls one layer, by default in the usual way."""
        return cls(f"layer {layer.name!r}", function or layer, layer, [layer])

    @property
    def is_layer(self) -> bool:
        """Whether it is just one call of its owner."""
        return any(layer is self.owner for layer in self.layers)

    @property
    def all_layers(self) -> list[keras.Layer]:
        """Its layers, and those inside them."""
        return [x for layer in self.layers for x in (layer, *internals.sublayers(layer))]

    @property
    def weights(self) -> list[keras.Variable]:
        """All the weights that it is known to use."""
        weights = (*self.variables, *(weight for layer in self.layers for weight in layer.weights))
        return list({id(weight): weight for weight in weights}.values())

    @property
    def takes_plan(self) -> bool:
        """Whether the layer carries out a tiled or selective plan itself, given as `recompute`."""
        return self.is_layer and takes_plan(self.owner)

    @property
    def code(self) -> tuple[tuple[object, ...], ...]:
        """Describes what settles the Python code that it runs: its layers' classes and options.

        Of a number, such as a width or a rate of dropout, it only tells whether that is 0.
        """
        return tuple(
            (_name_of(type(layer)), *map(_option, internals.layer_attributes(layer).values()))
            for layer in self.all_layers
        )


def plain_class(layer_class: type) -> Any:
    """Returns the class of which this is a recomputing variant, or else the class itself."""
    return vars(layer_class).get("_plain_class", layer_class)


def takes_plan(layer: object) -> bool:
    """Tells whether a layer has tiles of its own, as BigBird's have."""
    return getattr(type(layer), "takes_layer_plan", False)


def _name_of(layer_class: type) -> str:
    return f"{layer_class.__module__}.{layer_class.__qualname__}"


def _option(value: Any) -> object:
    if isinstance(value, str | int | float):
        return value if isinstance(value, str) else bool(value)
    code = getattr(value, "__code__", None)
    return code and (code.co_filename, code.co_firstlineno, code.co_code)
