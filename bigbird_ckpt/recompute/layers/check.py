"""Checking a user's model with recomputation against the same model without."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.layers.enable import (
    Selector,
    enable_recomputation,
    owners,
    reset_train_function,
)
from bigbird_ckpt.recompute.layers.layer_classes import set_class
from bigbird_ckpt.recompute.replay.context import recomputation_switch
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.memory import step_memory
from bigbird_ckpt.recompute.tiling.blocks import BlockReport, Tiling, block_reports

MODES = ("eager", "function", "jit_compile")


@dataclasses.dataclass(frozen=True)
class RecomputeReport:
    """What `check_recomputation` found. Printing it gives a summary.

    Attributes:
        gradient_difference: The largest difference of any gradient entry, divided by the largest
            entry of all plain gradients. Infinite if only one side has a gradient, or a NaN.
        worst_weight: The path of the weight where that is.
        state_differences: By path, the largest difference of each variable that ended differently.
        plain_bytes, recomputed_bytes: The step memory without and with recomputation.
        tolerance: What `ok` allows for rounding.
        blocks: What was done with each block that was to be tiled.
    """

    gradient_difference: float
    worst_weight: str
    state_differences: dict[str, float]
    plain_bytes: int
    recomputed_bytes: int
    tolerance: float
    blocks: tuple[BlockReport, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether gradients and state agree."""
        return self.gradient_difference <= self.tolerance and not self.state_differences

    def __str__(self) -> str:
        state = ", ".join(f"{path} ({by:.1e})" for path, by in self.state_differences.items())
        return (
            f"{'Same' if self.ok else 'DIFFERENT'} with and without recomputation.\n"
            f"Largest gradient difference: {self.gradient_difference:.1e} ({self.worst_weight})\n"
            f"State that differs: {state or 'none'}\n"
            f"Step memory: {self.plain_bytes / 2**20:.1f} MiB without, "
            f"{self.recomputed_bytes / 2**20:.1f} MiB with"
        ) + "".join(f"\n{block}" for block in self.blocks)


class BlockReports(list[BlockReport]):
    """The reports on a model's blocks. Printing them gives a line for each."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "No block with granularity='tiled' has trained yet."


def recomputation_report(model: keras.layers.Layer, x: Any = None) -> BlockReports:
    """Says for each block with `granularity="tiled"` what was done with it, and why.

    Args:
        model: The model. Its blocks are known once it has been called in training.
        x: A batch of inputs on which to trace such a call first. Nothing is computed or changed.
    """
    if x is not None:
        x = tf.nest.map_structure(tf.convert_to_tensor, x)
        internals.build(model, x)
        tf.function(lambda x: model(x, training=True)).get_concrete_function(x)
    return BlockReports(
        report for owner in owners(model) for report in block_reports(owner).values()
    )


def check_recomputation(
    model: keras.layers.Layer,
    x: Any,
    y: Any = None,
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    select: Selector = None,
    mode: str = "function",
    granularity: str = "full",
    tile_size: int | None = None,
) -> RecomputeReport:
    """Runs a training step's two passes with and without recomputation, and compares them.

    The model's weights and state are left as they were. The batch must fit without recomputation.

    Args:
        model: A model that recomputes already, or a plain one together with `select`.
        x, y: One batch of inputs and, if the loss needs them, targets.
        loss: `loss(y, outputs)`. By default the compiled loss if `y` is given, or else a fixed
            function of all outputs. Losses from `add_loss` and regularizers are included.
        select: Layers to recompute for this check only, as in `enable_recomputation`.
        mode: "eager", "function" or "jit_compile".
        granularity, tile_size: As in `enable_recomputation`, for this check only. With "tiled",
            `select` may be left out.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
    tiling = Tiling.from_arguments(granularity, tile_size)
    batch = tf.nest.map_structure(
        lambda a: tf.constant(a) if isinstance(a, np.ndarray) else a, (x, y)
    )
    internals.build(model, batch[0])
    with _state_kept(model):
        model(batch[0])  # builds the layers that wait for their first call
    if not model.trainable_weights:
        raise ValueError(
            f"{model.name!r} has no trainable weights, so it has no gradients to check."
        )

    variables = _variables(model)

    def gradients(x: Any, y: Any) -> list[Any]:
        with tf.GradientTape() as tape:
            total = _loss(model, loss, x, y)
        return tape.gradient(total, model.trainable_weights)

    def run(on: bool) -> tuple[list[Any], list[np.ndarray], int]:
        step = gradients
        if mode != "eager":  # a new function, so that it is traced again
            step = tf.function(lambda *a: gradients(*a), jit_compile=mode == "jit_compile")
        with recomputation_switch(on) as switch, internals.fixed_randomness(), _state_kept(model):
            grads = [g if g is None else _array(g) for g in step(*batch)]
            if not switch.asked:
                raise ValueError(
                    f"Nothing in {model.name!r} is recomputed. Name layers with select=..., or "
                    "call enable_recomputation(model) first."
                )
            state = [_array(v) for v in variables]
            return grads, state, step_memory(lambda: step(*batch), warm_up=False)

    with _selected(model, select, tiling):
        (plain, plain_state, plain_bytes), (ours, our_state, our_bytes) = run(False), run(True)
        blocks = tuple(recomputation_report(model))
    layers = [model, *internals.sublayers(model)]
    tolerance = 2e-2 if any("16" in (layer.compute_dtype or "") for layer in layers) else 1e-4
    scale = (
        max(_largest(g) for g in plain if g is not None) if any(g is not None for g in plain) else 0
    )
    differences = [_difference(a, b) / (scale or 1) for a, b in zip(plain, ours, strict=True)]
    worst = int(np.argmax(differences))
    changed = {
        getattr(variable, "path", variable.name): by
        for variable, a, b in zip(variables, plain_state, our_state, strict=True)
        if (by := _difference(a, b)) > tolerance * _largest(a) * (a.dtype.kind not in "iub")
    }
    path = model.trainable_weights[worst].path
    return RecomputeReport(
        differences[worst], path, changed, plain_bytes, our_bytes, tolerance, blocks
    )


def _loss(model: keras.layers.Layer, loss: Any, x: Any, y: Any) -> tf.Tensor:
    outputs = model(x, training=True)
    if loss is None and y is not None:
        if not getattr(model, "compiled", False):
            raise ValueError("Targets were given, but no loss. Compile the model or give loss=...")
        return model.compute_loss(x, y, outputs)
    if loss is None:
        flat = tf.nest.flatten(outputs, expand_composites=True)
        terms = [
            tf.sin(tf.cast(a, tf.float32)) for a in flat if a is not None and a.dtype.is_floating
        ]
    else:
        terms = [loss(y, outputs)]
    return tf.add_n([tf.reduce_mean(tf.cast(term, tf.float32)) for term in terms + model.losses])


def _array(value: Any) -> np.ndarray:
    return np.array(tf.convert_to_tensor(value))


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _difference(a: np.ndarray | None, b: np.ndarray | None) -> float:
    if a is None or b is None:
        return 0.0 if a is b else np.inf
    finite = np.isfinite(a)
    if (finite != np.isfinite(b)).any():
        return np.inf
    return _largest(a[finite].astype(np.float64) - b[finite].astype(np.float64))


def _variables(model: keras.layers.Layer) -> list[keras.Variable | tf.Variable]:
    """Lists all state: Keras' variables, and TensorFlow's own, which Keras does not list."""
    tracked = tf.train.TrackableView(model).descendants()
    found = [*model.variables, *model.metrics_variables]
    found += [v for v in tracked if isinstance(v, keras.Variable | tf.Variable)]
    return list({id(variable): variable for variable in found}.values())


@contextlib.contextmanager
def _state_kept(model: keras.layers.Layer) -> Iterator[None]:
    values = [(v, v.numpy()) for v in _variables(model)]
    try:
        yield
    finally:
        for variable, value in values:
            variable.assign(value)


@contextlib.contextmanager
def _selected(model: keras.layers.Layer, select: Selector, tiling: Tiling | None) -> Iterator[None]:
    classes = [(layer, type(layer)) for layer in [model, *internals.sublayers(model)]]
    reports = [(x, dict(block_reports(x))) for x in owners(model) if select is not None or tiling]
    try:
        if select is not None or tiling:
            enable_recomputation(model, select, **(tiling.to_arguments() if tiling else {}))
        yield
    finally:
        for layer, layer_class in classes:
            set_class(layer, layer_class)
        reset_train_function(model)
        for owner, before in reports:
            block_reports(owner).clear()
            block_reports(owner).update(before)
