"""Turning recomputation on and off in a model that already exists."""

import collections
import re
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import Layer

from bigbird_ckpt.recompute.blocks.reports import block_reports
from bigbird_ckpt.recompute.layers import budget, segments
from bigbird_ckpt.recompute.layers.layer_classes import (
    Members,
    recomputed_class,
    set_class,
)
from bigbird_ckpt.recompute.layers.structure import (
    children_of,
    has_no_call,
    holds_stack,
    is_graph,
    plain_class,
)
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.backends import require_tensorflow

_WIDE_OUTPUT = 1024
Selector = type | tuple[type, ...] | str | re.Pattern[str] | Callable[[Layer], bool] | None


def _predicate(select: Any) -> Callable[[Layer], bool]:
    if select is None:
        return lambda layer: not (is_graph(layer) or holds_stack(layer))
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

    A chosen layer that holds other layers becomes one region. In a functional or sequential
    model, runs of chosen simple layers are grouped into the regions that need the least memory.
    Weights, names and a compiled model's optimizer stay as they are.

    Args:
        model: Any Keras model or layer.
        select: A class or a tuple of them, a regular expression to search for in layer names, a
            predicate, or a list of these. Layers inside a chosen one are not looked at. For
            "full", every layer is chosen by default, but inner models and stacks are looked into.
            Otherwise the default is the blocks of each stack, or the model if it is one block.
        granularity: "full", the default, recomputes each region whole. "tiled" also runs its
            attention and its position-wise layers a few positions at a time, so that memory grows
            linearly with length. A region that cannot be tiled warns, and `recomputation_report`
            says why. "selective" recomputes only the attention in each block.
        tile_size: The queries or tokens in a tile. The default suits the device, and results do not
            depend on it.
        policy: In place of those two, any `RecomputePolicy`. The chosen layers are its stack.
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
        raise TypeError(f"enable_recomputation needs a Keras model or layer, not {model!r}.")
    policy = given_policy(granularity, tile_size, policy, memory_budget)
    if policy.memory_budget:
        return _enable_budget(model, select, policy, sample)
    if sample is not None:
        raise ValueError("sample has no effect without memory_budget.")
    if getattr(model, "_recomputation", (None, policy))[1].memory_budget:
        disable_recomputation(model)
    if not policy.is_on:
        disable_recomputation(model)
        return []
    chosen = _choose(model, select, policy)
    changes = _changes(model, chosen, policy)
    has_steps = isinstance(model, keras.Model) and (
        policy.is_tiled or hasattr(model, "save_to_preset")
    )
    if has_steps and all(layer is not model for layer, _, _ in changes):
        changes.append((model, (), policy))  # for its loss and its presets
    for layer, members, layer_policy in changes:
        set_class(layer, recomputed_class(type(layer), members, layer_policy))
        _forget_reports(layer)
    reset_train_function(model)
    if select is None and (cause := _why_little_is_saved(model, chosen, policy)):
        warnings.warn(
            f"Recomputation will save next to nothing in {model.name!r}: {cause}", stacklevel=2
        )
    return list({id(x): x for _, children in chosen for x in children}.values()) or [model]


def _enable_budget(model: Layer, select: Selector, policy: Any, sample: Any) -> list[Layer]:
    if select is not None or policy.offload:
        raise ValueError(
            "memory_budget plans the whole model, and takes neither select nor offload."
        )
    disable_recomputation(model)
    set_class(model, recomputed_class(type(model), None, policy))
    if sample is not None:
        data = keras.tree.map_structure(
            lambda x: x if x is None else tf.convert_to_tensor(x), sample
        )
        if isinstance(sample, tuple) or has_no_call(model):
            if getattr(model, "optimizer", None) is None and not has_no_call(model):
                raise ValueError(
                    "A sample (x, y) needs a compiled model. Compile it, or give only x."
                )
            budget.plan_train_step(model, policy.memory_budget, data)
        else:
            budget.plan_call(model, policy.memory_budget, (data,), {})
    return [model]


def _why_little_is_saved(
    model: Layer, chosen: list[tuple[Layer, list[Layer]]], policy: RecomputePolicy
) -> str | None:
    """Reads the usual causes off the model's structure."""
    layers = [layer for _, children in chosen for layer in children]
    if policy.is_tiled or not layers:
        return None
    *others, widest = [0, *sorted(w.shape[-1] for w in model.weights if len(w.shape) > 1)]
    shape: Any = getattr(tf.nest.flatten(getattr(model, "outputs", None) or [None])[0], "shape", ())
    if len(shape) > 2 and (shape[-1] or 0) >= max(
        _WIDE_OUTPUT, sum(others) + widest * (widest != shape[-1])
    ):
        return (
            f"its {shape[-1]:,} outputs at each position take more than all its layers. "
            "granularity='tiled' or a memory_budget also runs the head and the loss in tiles."
        )
    if any(is_graph(parent) for parent, _ in chosen):
        return None
    blocks = [layer for layer in layers if children_of(layer)]
    if not blocks:
        return (
            "each of its layers is a region that keeps its input. A memory_budget can group them."
        )
    if len(layers) == 1:
        return (
            f"layer {layers[0].name!r} is the only region, and its replay holds all that the plain "
            "step does. Try granularity='tiled' or a memory_budget."
        )
    return None


def _is_plain_full(policy: RecomputePolicy) -> bool:
    return policy.layer_plan is not None and policy.granularity == "full"


def _choose(
    model: Layer, select: Selector, policy: RecomputePolicy
) -> list[tuple[Layer, list[Layer]]]:
    """Lists each parent with its chosen layers. The list is empty if the model is one block."""
    finds_blocks = select is None and not _is_plain_full(policy)
    if (
        finds_blocks
        and policy.layer_plan
        and not (is_graph(model) or holds_stack(model) or has_no_call(model))
    ):
        return []
    wanted = (lambda layer: not holds_stack(layer)) if finds_blocks else _predicate(select)
    chosen: list[tuple[Layer, list[Layer]]] = []

    def visit(parent: Layer) -> None:
        children: list[Layer] = []
        chosen.append((parent, children))
        is_stack = is_graph(parent) or not holds_stack(parent)
        for child in children_of(parent):
            if not wanted(child) or (select is None and is_graph(child) and has_no_call(parent)):
                visit(child)
            elif not finds_blocks or is_stack or children_of(child):  # not an embedding beside one
                children.append(child)

    visit(model)
    if not any(children for _, children in chosen):
        inside = {f"{x.name} ({type(x).__name__})": None for x in internals.sublayers(model)}
        raise ValueError(
            f"select={select!r} matches no layer inside {model.name!r}, which holds: "
            f"{', '.join(list(inside)[:12]) or 'nothing'}{', ...' if len(inside) > 12 else ''}."
        )
    if finds_blocks and not (policy.layer_plan and policy.is_tiled):
        return _stacks_among(chosen)
    return [(parent, children) for parent, children in chosen if children]


def _stacks_among(chosen: list[tuple[Layer, list[Layer]]]) -> list[tuple[Layer, list[Layer]]]:
    """Keeps the blocks whose class repeats, so that heads and embeddings count as no layers."""
    stacks = []
    for parent, children in chosen:
        counts = collections.Counter(plain_class(type(x)) for x in children if children_of(x))
        if blocks := [x for x in children if counts[plain_class(type(x))] > 1]:
            stacks.append((parent, children if is_graph(parent) else blocks))
    return stacks or [(parent, children) for parent, children in chosen if children]


def _changes(
    model: Layer, chosen: list[tuple[Layer, list[Layer]]], policy: RecomputePolicy
) -> list[tuple[Layer, Members, RecomputePolicy]]:
    """Lists the layers that get a variant of their class, with that variant's arguments."""
    if not chosen:
        return [(model, None, policy)]
    if policy.layer_plan is None:
        return _stack_changes(chosen, policy)
    changes: list[tuple[Layer, Members, RecomputePolicy]] = []
    for parent, children in chosen:
        names = []
        for child in children:
            if is_graph(parent) and not (_is_plain_full(policy) and children_of(child)):
                names.append(child.name)
            else:
                changes.append((child, None, policy))
        if names:
            changes.append((parent, tuple(names), policy))
    return changes


def _stack_changes(
    chosen: list[tuple[Layer, list[Layer]]], policy: RecomputePolicy
) -> list[tuple[Layer, Members, RecomputePolicy]]:
    """The parents carry out a policy that depends on each layer's place."""
    members: list[Members] = []
    counts = []
    for parent, children in chosen:
        count = len(children)
        if is_graph(parent):
            members.append(names := tuple(child.name for child in children))
            graph = internals.graph_of(parent) if isinstance(parent, keras.Sequential) else parent
            count = count if graph is None else segments.stack_size(graph, names, policy)
        else:
            inside = internals.sublayers(parent, recursive=False)
            members.append(tuple(map(inside.index, children)))
        counts.append(count)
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
    _forget_reports(model)
    for plans in budget.plans_of(model).values():
        plans.clear()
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
    layers = [*(x for child in children_of(model) for x in owners(child)), model]
    if isinstance(model, keras.Sequential) and (graph := internals.graph_of(model)) is not None:
        layers.append(graph)
    return list({id(x): x for x in layers}.values())
