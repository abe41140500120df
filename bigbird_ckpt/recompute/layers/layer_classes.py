"""Subclasses that change only how a layer runs, and how they are saved.

Such a variant has the plain class's name, which Keras uses in layer names and weight files. All
variants are saved under one registered name, with the plain class noted in the config.
"""

import contextlib
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import keras

from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.finding import Rules
from bigbird_ckpt.recompute.blocks.running import run_block
from bigbird_ckpt.recompute.blocks.schedule import LayerPlan
from bigbird_ckpt.recompute.blocks.splitting import taking_over
from bigbird_ckpt.recompute.layers.following import PolicyFollower
from bigbird_ckpt.recompute.layers.looped_stacks import run_looped_stack
from bigbird_ckpt.recompute.layers.planned_methods import planned_methods
from bigbird_ckpt.recompute.layers.requests import Request
from bigbird_ckpt.recompute.layers.structure import children_of, plain_class, stack_among
from bigbird_ckpt.recompute.layers.tiled_loss import LossTiling, TiledStep
from bigbird_ckpt.recompute.policies.formats import FORMAT_VERSION, check_version
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.replay.context import is_training, may_recompute
from bigbird_ckpt.recompute.replay.watching import expects_gradient
from bigbird_ckpt.recompute.runtime import heap, internals
from bigbird_ckpt.recompute.runtime.backends import require_tensorflow

CONFIG_KEY = "bigbird_ckpt_recompute"
_L = TypeVar("_L", bound=type)
_LOCK = threading.RLock()
# The layers that a variant recomputes. None stands for its whole call, and `PLANNED` for those that
# the planner finds. A functional or sequential model lists their names, and any other layer their
# places among its direct sublayers.
Members = tuple[Any, ...] | str | None
PLANNED = "planned"
_VARIANTS: dict[tuple[type, Members, RecomputePolicy], type] = {}
_register = keras.saving.register_keras_serializable("bigbird_ckpt", "Recomputed")


def is_planned(layer: keras.layers.Layer) -> bool:
    """Tells whether a layer leaves it to the planner to find its blocks."""
    return getattr(layer, "_recomputation", [None])[0] == PLANNED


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
        members = (
            tuple(note["layers"]) if isinstance(note["layers"], list | tuple) else note["layers"]
        )
        if "policy" in note:
            policy = RecomputePolicy.from_params(note["policy"])
        else:
            policy = RecomputePolicy(note.get("granularity", "full"), note.get("tile_size"))
        members = PLANNED if policy.memory_budget else members
        set_class(layer, recomputed_class(type(layer), members, policy))
        return layer


def _whole_call(plain: Any, policy: RecomputePolicy) -> dict[str, Callable[..., Any]]:
    plan = policy.layer_plan or LayerPlan("full")

    @internals.unconverted
    @functools.wraps(plain.call)  # Keras reads `training` and `mask` off the signature
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        block = Block.of(self, types.MethodType(plain.call, self))
        block = dataclasses.replace(block, falls_back=True)
        return run_block(block, plan, args, kwargs, is_training(kwargs))

    return {"call": call}


def _looped_stack(
    plain: Any, places: tuple[int, ...], policy: RecomputePolicy
) -> dict[str, Callable[..., Any]]:
    @internals.unconverted
    @functools.wraps(plain.call)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        inside = internals.sublayers(self, recursive=False)
        layers = [inside[place] for place in places]
        whole_call = functools.partial(plain.call, self, *args, **kwargs)
        return run_looped_stack(whole_call, layers, policy, is_training(kwargs))

    return {"call": call}


def _graph_stack(
    plain: Any, names: tuple[str, ...], policy: RecomputePolicy
) -> dict[str, Callable[..., Any]]:
    @internals.unconverted
    @functools.wraps(plain.call)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        root = Block.of(self, taking_over(functools.partial(plain.call, self)))
        is_wanted = policy.is_tiled or expects_gradient(is_training(kwargs))
        if internals.in_symbolic_call() or not (is_wanted and may_recompute()):
            return root.function(*args, **kwargs)
        named = [layer for layer in children_of(self) if layer.name in names]
        rules = Rules(0, True, frozenset(map(id, named)), frozenset(map(id, stack_among(named))))
        return PolicyFollower(rules, policy).run(root, args, kwargs)

    return {"call": call}


def _inside(
    manager: Callable[[Any], contextlib.AbstractContextManager[Any]], method: Callable[..., Any]
) -> Callable[..., Any]:
    """Returns a method that runs in the context which `manager` makes for its model."""

    @functools.wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        with manager(self):
            return method(self, *args, **kwargs)

    return wrapped


def _with_tiled_loss(step: Callable[..., Any], tiling: LossTiling) -> Callable[..., Any]:
    @internals.unconverted
    @functools.wraps(step)
    def tiled(self: Any, data: Any) -> Any:
        return TiledStep(self, tiling).run(internals.autograph_like_caller()(step), self, data)

    return tiled


@contextlib.contextmanager
def classes_restored(model: keras.layers.Layer) -> Iterator[list[keras.layers.Layer]]:
    """Gives a model and all its layers, each of which gets its class back after the block."""
    layers = [model, *internals.sublayers(model)]
    classes = list(map(type, layers))
    try:
        yield layers
    finally:
        for layer, layer_class in zip(layers, classes, strict=True):
            set_class(layer, layer_class)


@contextlib.contextmanager
def _plain_classes(model: keras.layers.Layer) -> Iterator[None]:
    with classes_restored(model) as layers:
        for layer in layers:
            set_class(layer, plain_class(type(layer)))
        yield


def treats_layers_alike(policy: RecomputePolicy) -> bool:
    """Tells whether a policy needs no stack, since it neither counts layers nor names modules."""
    return policy.layer_plan is not None and policy.granularity != "selective"


def _methods(plain: Any, members: Members, policy: RecomputePolicy) -> dict[str, Any]:
    methods: dict[str, Any] = {}
    is_graph = issubclass(plain, internals.Functional | keras.Sequential)
    if members == PLANNED:
        methods = planned_methods(plain, Request(policy))
    elif members is None:
        methods = _whole_call(plain, policy)
    elif members and is_graph and treats_layers_alike(policy):
        methods = planned_methods(plain, Request(policy, tuple(members)))
    elif members and isinstance(members, tuple):
        methods = (_graph_stack if is_graph else _looped_stack)(plain, members, policy)
    if members != PLANNED and policy.is_tiled and issubclass(plain, keras.Model):
        for name in ("train_step", "test_step"):
            methods[name] = _with_tiled_loss(getattr(plain, name), LossTiling(policy.tile_size))
    if (policy.is_tiled or members == PLANNED) and issubclass(plain, keras.Model):
        for name in ("fit", "evaluate"):
            methods[name] = _inside(lambda _: heap.trimmed_as_it_grows(), getattr(plain, name))
    if hasattr(plain, "save_to_preset"):  # KerasHub loads only its own classes from a preset
        methods["save_to_preset"] = _inside(_plain_classes, plain.save_to_preset)
    return methods


@functools.cache
def _follow_cloning() -> None:
    """Makes the clones of recomputed models recompute too. Other models are left alone."""

    def finish(model: keras.Model, clone: keras.Model, new_names: dict[str, str]) -> None:
        if plain_class(type(model)) is not type(model):
            names, policy = model._recomputation
            if isinstance(names, tuple):
                names = tuple(new_names.get(name, name) for name in names)
            set_class(clone, recomputed_class(type(clone), names, policy))

    internals.after_cloning(finish)


@internals.unconverted
def recomputed_class(layer_class: type, members: Members, policy: RecomputePolicy) -> type:
    """Returns the subclass that recomputes these members under a policy; always the same one."""
    plain = plain_class(layer_class)

    @functools.wraps(plain.get_config)  # keeps Keras' mark on a config that it writes by itself
    def get_config(self: Any) -> dict[str, Any]:
        config = plain.get_config(self)
        if type(self) is not made:  # a user's subclass, which is saved as itself
            return config
        note = {"version": FORMAT_VERSION, "class": internals.class_config(plain)}
        note |= {
            "policy": policy.to_params(),
            "layers": list(members) if isinstance(members, tuple) else members,
        }
        return config | {CONFIG_KEY: note}

    def from_config(cls: type, config: dict[str, Any]) -> Any:
        if cls is not made:
            return super(made, cls).from_config(config)  # type: ignore[arg-type, misc]
        return _Loader.from_config(config, plain)

    with _LOCK:
        if (plain, members, policy) not in _VARIANTS:
            body = {
                **_methods(plain, members, policy),
                **internals.stand_in_methods(plain),
                "get_config": get_config,
                "from_config": classmethod(from_config),
                "_plain_class": plain,
                "_recomputation": (members, policy),
                "__module__": __name__,
                "__doc__": plain.__doc__,
            }
            made: Any = types.new_class(plain.__name__, (plain,), None, lambda ns: ns.update(body))
            _VARIANTS[plain, members, policy] = _register(made)
            _register(_Loader)
            if issubclass(plain, internals.Functional | keras.Sequential):
                _follow_cloning()
        return _VARIANTS[plain, members, policy]


def add_gradient_recomputation(
    layer_class: _L, granularity: str = "full", tile_size: int | None = None
) -> _L:
    """Returns a subclass of any Keras layer class whose `call` is recomputed.

    Its layers have the same names, weights and weight files as the plain class's. It also works
    as a class decorator.

    Args:
        layer_class: A subclass of `keras.Layer`, or `keras.Model` for functional models.
        granularity: "full" recomputes the call whole. "tiled" also runs it a few positions at a
            time, and "selective" recomputes only the attention inside it.
        tile_size: The queries or tokens in a tile. The default suits the device, and results do not
            depend on it.

    Raises:
        TypeError: `layer_class` is not a class of Keras 3 layers.
        ValueError: `granularity` is unknown, `tile_size` does not go with it, or Keras does not run
            on TensorFlow.

    Example:
        >>> layer = add_gradient_recomputation(keras.layers.Dense)(4, name="dense")
        >>> isinstance(layer, keras.layers.Dense)
        True
    """
    require_tensorflow("add_gradient_recomputation", layer_class)
    if not (isinstance(layer_class, type) and issubclass(layer_class, keras.layers.Layer)):
        raise TypeError(
            f"add_gradient_recomputation needs a Keras layer class, not {layer_class!r}. "
            "For a layer that exists use Recompute(layer), and for a function recompute_grad."
        )
    policy = RecomputePolicy.for_each_layer(granularity, tile_size)
    # keras.Model has no call of its own: it stands for the functional model that it makes.
    plain = internals.Functional if layer_class is keras.Model else layer_class
    return cast(_L, recomputed_class(plain, None, policy))
