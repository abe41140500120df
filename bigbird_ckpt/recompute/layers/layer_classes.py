"""Subclasses that change only how a layer runs, and how they are saved.

Such a variant has the plain class's name, which Keras uses in layer names and weight files. All
variants are saved under one registered name, with the plain class noted in the config.
"""

import functools
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import keras

from bigbird_ckpt.recompute.layers import segments
from bigbird_ckpt.recompute.replay.context import is_training
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.tiling.blocks import Tiling, run_block

FORMAT_VERSION = 1
CONFIG_KEY = "bigbird_ckpt_recompute"
_L = TypeVar("_L", bound=type)
_LOCK = threading.RLock()
_VARIANTS: dict[tuple[type, tuple[str, ...] | None, Tiling | None], type] = {}
_register = keras.saving.register_keras_serializable("bigbird_ckpt", "Recomputed")


def check_version(version: Any) -> None:
    """Refuses a saved config that a later release wrote."""
    if version != FORMAT_VERSION:
        raise ValueError(
            f"This layer was saved in format {version!r}, but this release of bigbird_ckpt reads "
            f"format {FORMAT_VERSION}. Upgrade bigbird_ckpt."
        )


def plain_class(layer_class: type) -> Any:
    """Returns the class of which this is a variant, or else the class itself."""
    return vars(layer_class).get("_plain_class", layer_class)


def set_class(layer: keras.layers.Layer, layer_class: type) -> None:
    """Changes a layer's class in place, between a plain class and its variants."""
    object.__setattr__(layer, "__class__", layer_class)


@_register
class _Loader(keras.layers.Layer):
    """What Keras finds under the registered name. It makes the plain layer, then the variant."""

    @staticmethod
    def from_config(config: dict[str, Any], plain: Any = None) -> keras.layers.Layer:
        config = dict(config)
        note = config.pop(CONFIG_KEY, {"version": FORMAT_VERSION, "layers": None})
        check_version(note.get("version"))
        if plain is None:
            layer = keras.saving.deserialize_keras_object({**note["class"], "config": config})
        else:
            layer = plain.from_config(config)
        names = note["layers"]
        tiling = Tiling.from_arguments(note.get("granularity", "full"), note.get("tile_size"))
        set_class(layer, recomputed_class(type(layer), names and tuple(names), tiling))
        return layer


def _whole_call(plain: Any, tiling: Tiling | None) -> dict[str, Callable[..., Any]]:
    @internals.unconverted
    @functools.wraps(plain.call)  # Keras reads `training` and `mask` off the signature
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        method, name = types.MethodType(plain.call, self), f"layer {self.name!r}"
        return run_block(
            method, args, kwargs, name=name, training=is_training(kwargs), tiling=tiling, owner=self
        )

    return {"call": call}


def _segments(
    plain: Any, names: tuple[str, ...], tiling: Tiling | None
) -> dict[str, Callable[..., Any]]:
    if not issubclass(plain, keras.Sequential):
        return {internals.RUN_GRAPH: segments.graph_runner(plain, names, tiling)}

    @internals.unconverted
    @functools.wraps(plain.call)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        graph = internals.graph_of(self)  # made anew whenever the model changes
        if graph is None:
            return _whole_call(plain, tiling)["call"](self, *args, **kwargs)
        set_class(graph, recomputed_class(type(graph), names, tiling))
        try:
            return plain.call(self, *args, **kwargs)
        finally:
            set_class(graph, plain_class(type(graph)))

    return {"call": call}


@functools.cache
def _follow_cloning() -> None:
    """Makes the clones of recomputed models recompute too. Other models are left alone."""

    def finish(model: keras.Model, clone: keras.Model, new_names: dict[str, str]) -> None:
        if plain_class(type(model)) is not type(model):
            names, tiling = model._recomputation
            names = names and tuple(new_names.get(name, name) for name in names)
            set_class(clone, recomputed_class(type(clone), names, tiling))

    internals.after_cloning(finish)


@internals.unconverted
def recomputed_class(
    layer_class: type, names: tuple[str, ...] | None = None, tiling: Tiling | None = None
) -> type:
    """Returns the subclass that recomputes a layer's whole call; always the same one.

    With `names`, it recomputes runs of those layers inside a functional or sequential model.
    """
    plain = plain_class(layer_class)

    @functools.wraps(plain.get_config)  # keeps Keras' mark on a config that it writes by itself
    def get_config(self: Any) -> dict[str, Any]:
        config = plain.get_config(self)
        if type(self) is not made:  # a user's subclass, which is saved as itself
            return config
        note = {"version": FORMAT_VERSION, "class": internals.class_config(plain)}
        note |= tiling.to_arguments() if tiling else {}
        return config | {CONFIG_KEY: note | {"layers": names and list(names)}}

    def from_config(cls: type, config: dict[str, Any]) -> Any:
        if cls is not made:
            return super(made, cls).from_config(config)  # type: ignore[arg-type, misc]
        return _Loader.from_config(config, plain)

    with _LOCK:
        if (plain, names, tiling) not in _VARIANTS:
            body = {
                **(
                    _whole_call(plain, tiling) if names is None else _segments(plain, names, tiling)
                ),
                **internals.stand_in_methods(plain),
                "get_config": get_config,
                "from_config": classmethod(from_config),
                "_plain_class": plain,
                "_recomputation": (names, tiling),
                "__module__": __name__,
                "__doc__": plain.__doc__,
            }
            made: Any = types.new_class(plain.__name__, (plain,), None, lambda ns: ns.update(body))
            _VARIANTS[plain, names, tiling] = _register(made)
            _register(_Loader)
            if issubclass(plain, internals.Functional | keras.Sequential):
                _follow_cloning()
        return _VARIANTS[plain, names, tiling]


def add_gradient_recomputation(
    layer_class: _L, granularity: str = "full", tile_size: int | None = None
) -> _L:
    """Returns a subclass of any Keras layer class whose `call` is recomputed.

    Its layers have the same names, weights and weight files as the plain class's. It also works
    as a class decorator. `granularity` and `tile_size` are as in `enable_recomputation`.

    Example:
        >>> layer = add_gradient_recomputation(keras.layers.Dense)(4, name="dense")
        >>> isinstance(layer, keras.layers.Dense)
        True
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, keras.layers.Layer)):
        raise TypeError(
            f"add_gradient_recomputation needs a Keras layer class, not {layer_class!r}. "
            "For a layer that exists use Recompute(layer), and for a function recompute_grad."
        )
    # keras.Model has no call of its own: it stands for the functional model that it makes.
    plain = internals.Functional if layer_class is keras.Model else layer_class
    return cast(_L, recomputed_class(plain, None, Tiling.from_arguments(granularity, tile_size)))
