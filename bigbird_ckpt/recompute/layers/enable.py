"""Turning recomputation on and off in a model that already exists."""

import itertools
import re
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import Layer

from bigbird_ckpt.recompute.blocks.reports import block_reports
from bigbird_ckpt.recompute.layers import planned_methods
from bigbird_ckpt.recompute.layers.layer_classes import (
    PLANNED,
    Members,
    is_planned,
    recomputed_class,
    set_class,
    treats_layers_alike,
)
from bigbird_ckpt.recompute.layers.requests import Request
from bigbird_ckpt.recompute.layers.structure import (
    children_of,
    has_no_call,
    is_graph,
    plain_class,
    stack_among,
    stacks_in,
)
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.backends import ANY_FUNCTION, require_tensorflow

Selector = type | tuple[type, ...] | str | re.Pattern[str] | Callable[[Layer], bool] | None
_Chosen = list[tuple[Layer, list[Layer]]]  # each parent, with its chosen layers
_Change = tuple[Layer, Members, RecomputePolicy]  # a layer, and the arguments of its new class


def _predicate(select: Any) -> Callable[[Layer], bool]:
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


def given_policy(
    granularity: str | None,
    tile_size: int | None,
    policy: RecomputePolicy | None,
    memory_budget: int | str | None = None,
) -> RecomputePolicy:
    """Returns the one policy that the arguments of `enable_recomputation` describe."""
    if memory_budget is not None:
        if (granularity, tile_size, policy) != (None, None, None):
            raise ValueError(
                "memory_budget chooses the plan, so give no granularity, tile_size or policy."
            )
        try:
            return RecomputePolicy(memory_budget=memory_budget or "0")
        except ValueError:
            raise ValueError(
                f"memory_budget must be 'auto', a number of bytes, or a size with a unit such as "
                f"'500MiB', not {memory_budget!r}."
            ) from None
    if policy is None:
        return RecomputePolicy.for_each_layer(granularity or "full", tile_size)
    if not isinstance(policy, RecomputePolicy):
        raise TypeError(f"policy must be a RecomputePolicy, not {policy!r}.")
    if granularity is not None or tile_size is not None:
        raise ValueError("Give granularity and tile_size inside the policy, not beside it.")
    return policy


def enable_recomputation(
    model: Layer,
    select: Selector = None,
    granularity: str | None = None,
    tile_size: int | None = None,
    *,
    policy: RecomputePolicy | None = None,
    memory_budget: int | str | None = None,
    sample: Any = None,
) -> list[Layer]:
    """Turns recomputation on in place, and returns the layers that it chose.

    With no other argument, the model plans for itself when it first trains. From the sizes of its
    tensors it takes the leanest plan that costs about one more forward pass, with tiles where they
    pay. The result is then just the model, and `recomputation_report` shows the plan. Weights,
    names and a compiled model's optimizer stay as they are.

    Args:
        model: Any Keras model or layer.
        select: The only layers to recompute: a class or a tuple of them, a regular expression to
            search for in layer names, a predicate, or a list of these. Layers inside a chosen one
            are not looked at. One that holds other layers becomes one region. In a functional or
            sequential model, chosen simple layers are grouped into the leanest regions.
        granularity: "full" recomputes each region whole, and is the default beside `select`.
            "tiled" runs attention and position-wise layers a few positions at a time however small
            they are. "selective" recomputes only the attention in each repeated block.
        tile_size: The queries or tokens in a tile. The default suits the device, and results do not
            depend on it.
        policy: In place of those two, any `RecomputePolicy`. Its stack is the chosen layers, or
            else the model's repeated blocks.
        memory_budget: In place of all those, the most memory that a training step may take besides
            the weights, their gradients and the optimizer's state: bytes, a size such as "500MiB",
            or "auto" for what is free. The planner measures the model when it first trains on a
            batch of a new largest size, and takes the fastest plan that fits.
        sample: The largest batch, for which the budget is then planned at once. A tuple `(x, y)`
            stands for `fit` and `train_step`, and anything else for a call in your own loop.

    Raises:
        TypeError: `model` is not a Keras 3 layer.
        ValueError: `select` matches no layer, the policy does not suit the number of layers, or
            Keras does not run on TensorFlow.
        BudgetError: Nothing fits `memory_budget`. Without `sample`, the first step raises it.

    Example:
        >>> model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4, name="hidden")])
        >>> [layer.name for layer in enable_recomputation(model, keras.layers.Dense)]
        ['hidden']
    """
    require_tensorflow("enable_recomputation", model)
    if not isinstance(model, Layer):
        raise TypeError(
            f"enable_recomputation needs a Keras model or layer, not {model!r}. {ANY_FUNCTION}"
        )
    is_free = (select, granularity, policy, memory_budget) == (None, None, None, None)
    policy = given_policy(granularity, tile_size, policy, memory_budget)
    if policy.memory_budget and (select is not None or policy.offload):
        raise ValueError(
            "memory_budget plans the whole model, and takes neither select nor offload."
        )
    if sample is not None and not policy.memory_budget:
        raise ValueError("sample has no effect without memory_budget.")
    if not policy.is_on:
        disable_recomputation(model)
        return []
    if select is None and (policy.memory_budget or treats_layers_alike(policy)):
        _enable_planning(model, RecomputePolicy() if is_free else policy, sample)
        return [model]
    chosen = _stacks(model, policy) if select is None else _selected(model, select)
    changes = _changes(model, chosen, policy)
    if is_planned(model):
        disable_recomputation(model)
    has_steps = isinstance(model, keras.Model) and (
        policy.is_tiled or hasattr(model, "save_to_preset")
    )
    if has_steps and all(layer is not model for layer, _, _ in changes):
        changes.append((model, (), policy))  # for its loss and its presets
    for layer, members, layer_policy in changes:
        set_class(layer, recomputed_class(type(layer), members, layer_policy))
        forget_plans(layer)
    _reset_train_function(model)
    return list({id(x): x for _, children in chosen for x in children}.values()) or [model]


def _enable_planning(model: Layer, policy: RecomputePolicy, sample: Any) -> None:
    for layer in [model, *internals.sublayers(model)]:  # Classes that the user made stay.
        if getattr(layer, "_recomputation", [None])[0] is not None or layer is model:
            set_class(layer, plain_class(type(layer)))
    forget_plans(model)
    for layer in [model] if policy.memory_budget else _networks(model):
        if type(layer) is plain_class(type(layer)):
            set_class(layer, recomputed_class(type(layer), PLANNED, policy))
    if sample is None:
        return
    data = keras.tree.map_structure(lambda x: x if x is None else tf.convert_to_tensor(x), sample)
    if not (isinstance(sample, tuple) or has_no_call(type(model))):
        planned_methods.plan_call(model, Request(policy), (data,), {"training": True}, False)
    elif getattr(model, "optimizer", None) is None and not has_no_call(type(model)):
        raise ValueError("A sample (x, y) needs a compiled model. Compile it, or give only x.")
    else:
        planned_methods.plan_train_step(model, Request(policy), data)


def _networks(model: Layer) -> list[Layer]:
    """Lists a model and those of its parts that the user's own loop may call in its place."""
    parts = [x for x in children_of(model) if children_of(x)]
    if has_no_call(type(model)):
        return [model, *parts]
    return [model, *(x for x in parts if isinstance(x, keras.Model) or any(stacks_in(x)))]


def _selected(model: Layer, select: Selector) -> _Chosen:
    wanted, chosen = _predicate(select), []

    def visit(parent: Layer) -> None:
        children = children_of(parent)
        picked = [bool(wanted(child)) for child in children]
        if any(picked):
            chosen.append((parent, list(itertools.compress(children, picked))))
        for child, is_picked in zip(children, picked, strict=True):
            if not is_picked:
                visit(child)

    visit(model)
    if not chosen:
        inside = {f"{x.name} ({type(x).__name__})": None for x in internals.sublayers(model)}
        raise ValueError(
            f"select={select!r} matches no layer inside {model.name!r}, which holds: "
            f"{', '.join(list(inside)[:12]) or 'nothing'}{', ...' if len(inside) > 12 else ''}."
        )
    return chosen


def _stacks(model: Layer, policy: RecomputePolicy) -> _Chosen:
    """Finds the stacks for a policy. The list is empty if the model is one block."""
    stacks = list(stacks_in(model))
    if not stacks and (is_graph(model) or has_no_call(type(model)) or not policy.layer_plan):
        stacks = [(model, stack_among(children_of(model)))]
    return [(x, children_of(x) if is_graph(x) else blocks) for x, blocks in stacks if blocks]


def _changes(model: Layer, chosen: _Chosen, policy: RecomputePolicy) -> list[_Change]:
    """Lists the layers that get a variant of their class."""
    if not chosen:
        return [(model, None, policy)]
    if policy.layer_plan is None:
        return _stack_changes(chosen, policy)
    changes: list[_Change] = []
    for parent, children in chosen:
        names = []
        for child in children:
            if is_graph(parent) and not (treats_layers_alike(policy) and children_of(child)):
                names.append(child.name)
            else:
                changes.append((child, None, policy))
        if names:
            changes.append((parent, tuple(names), policy))
    return changes


def _stack_changes(chosen: _Chosen, policy: RecomputePolicy) -> list[_Change]:
    """The parents carry out a policy that depends on each layer's place."""
    members: list[Members] = []
    counts = []
    for parent, children in chosen:
        if is_graph(parent):
            members.append(tuple(child.name for child in children))
            graph = internals.graph_of(parent) if isinstance(parent, keras.Sequential) else parent
            called = children if graph is None else internals.graph_operations(graph)
            counts.append(sum(map(called.count, stack_among(children))))
        else:
            inside = internals.sublayers(parent, recursive=False)
            members.append(tuple(map(inside.index, children)))
            counts.append(len(children))
    parents = [parent for parent, _ in chosen]
    return list(zip(parents, members, policy.for_stacks(counts), strict=True))


def disable_recomputation(model: Layer) -> None:
    """Undoes `enable_recomputation` and `add_gradient_recomputation` throughout a model.

    Args:
        model: Any Keras model or layer. One that recomputes nothing is left as it is.

    Example:
        >>> model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4)])
        >>> _ = enable_recomputation(model)
        >>> disable_recomputation(model)
        >>> type(model) is keras.Sequential
        True
    """
    for layer in [model, *internals.sublayers(model)]:
        set_class(layer, plain_class(type(layer)))
    forget_plans(model)


def forget_plans(model: Layer) -> None:
    """Drops a model's plans, the reports on its blocks, and the steps that Keras has traced."""
    for owner in owners(model):
        block_reports(owner).clear()
    for layer, method in itertools.product(_networks(model), planned_methods.METHODS):
        planned_methods.plans_of(layer, method).clear()
    _reset_train_function(model)


def _reset_train_function(model: Layer) -> None:
    """Makes `fit`, `evaluate` and `predict` trace the model again."""
    for layer in [model, *internals.sublayers(model)]:
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None


def owners(model: Layer) -> list[Layer]:
    """Lists the layers under which the reports on a model's blocks are filed."""
    layers = [*(x for child in children_of(model) for x in owners(child)), model]
    return list({id(x): x for x in layers}.values())
