"""Checking a user's model with recomputation against the same model without."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.reports import BlockReport, block_reports
from bigbird_ckpt.recompute.graphs import liveness
from bigbird_ckpt.recompute.layers import steps
from bigbird_ckpt.recompute.layers.enable import (
    Selector,
    enable_recomputation,
    forget_plans,
    given_policy,
    owners,
)
from bigbird_ckpt.recompute.layers.layer_classes import classes_restored
from bigbird_ckpt.recompute.layers.report import recomputation_report
from bigbird_ckpt.recompute.layers.structure import has_no_call, plain_class
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.replay.context import recomputation_switch
from bigbird_ckpt.recompute.replay.journal import read_variable
from bigbird_ckpt.recompute.replay.undo import Irreversible, Undo, python_randomness_kept
from bigbird_ckpt.recompute.replay.watching_eager import EagerWatcher
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.backends import require_tensorflow
from bigbird_ckpt.recompute.runtime.frozen import handle_ids
from bigbird_ckpt.recompute.runtime.memory import can_measure, step_memory
from bigbird_ckpt.recompute.runtime.precision import without_tf32

MODES = ("eager", "function", "jit_compile")
_NOISE_TRIALS, _NOISE_FACTOR, _MOST_TOLERATED = 3, 4, 0.1


@dataclasses.dataclass(frozen=True)
class RecomputeReport:
    """What `check_recomputation` found. Printing it gives a summary.

    Attributes:
        gradient_difference: The largest difference of any gradient entry, divided by the largest
            entry of all plain gradients. Infinite if only one side has a gradient, a sparse one,
            or a NaN. In 16-bit precision, a gradient may also agree with that of a plain step which
            sums the gradients of biases in float32, as tiles do.
        worst_weight: The path of the weight where that is.
        state_differences: By path, the largest difference of each variable that ended differently.
        plain_bytes: The step memory without recomputation. Where no allocator counts its bytes, as
            on macOS, it is estimated from the step's graph.
        recomputed_bytes: The step memory with recomputation.
        tolerance: What `ok` allows for rounding: a fixed share, or a multiple of `noise`.
        blocks: What was done with each block that was to be tiled.
        noise: How far the plain gradients move, on the same scale, when the weights change in their
            last bit. It is measured only if the difference exceeds the fixed share.

    Example:
        >>> model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4, "tanh")])
        >>> report = check_recomputation(model, tf.ones([2, 4]), select=keras.layers.Dense)
        >>> report.ok, report.state_differences
        (True, {})
    """

    gradient_difference: float
    worst_weight: str
    state_differences: dict[str, float]
    plain_bytes: int
    recomputed_bytes: int
    tolerance: float
    blocks: tuple[BlockReport, ...] = ()
    noise: float | None = None

    @property
    def ok(self) -> bool:
        """Whether gradients and state agree."""
        return self.gradient_difference <= self.tolerance and not self.state_differences

    def __str__(self) -> str:
        state = ", ".join(f"{path} ({by:.1e})" for path, by in self.state_differences.items())
        noise = "" if self.noise is None else f"; rounding noise: {self.noise:.1e}"
        return (
            f"{'Same' if self.ok else 'DIFFERENT'} with and without recomputation.\n"
            f"Largest gradient difference: {self.gradient_difference:.1e} "
            f"({self.worst_weight}){noise}\n"
            f"State that differs: {state or 'none'}\n"
            f"Step memory: {self.plain_bytes / 2**20:.1f} MiB without, "
            f"{self.recomputed_bytes / 2**20:.1f} MiB with"
        ) + "".join(f"\n{block}" for block in self.blocks)


def check_recomputation(
    model: keras.layers.Layer,
    x: Any,
    y: Any = None,
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    select: Selector = None,
    mode: str = "function",
    granularity: str | None = None,
    tile_size: int | None = None,
    policy: RecomputePolicy | None = None,
) -> RecomputeReport:
    """Runs a training step's two passes with and without recomputation, and compares them.

    The model's weights and state are left as they were. The batch must fit without recomputation.
    A GPU's rounding of float32 products to TF32 would look like a difference, so it is off in the
    whole process while the two are compared.

    Args:
        model: A model that recomputes already, or a plain one together with `select`.
        x: One batch of inputs.
        y: The batch's targets, if the loss needs them.
        loss: `loss(y, outputs)`. By default the compiled loss if `y` is given, or else a fixed
            function of all outputs. Losses from `add_loss` and regularizers are included. A
            compiled model runs its `train_step`, if `y` is given or if that step is its own.
        select: Layers to recompute for this check only, as in `enable_recomputation`.
        mode: "eager", "function" or "jit_compile".
        granularity: As in `enable_recomputation`, for this check only. With anything but "full",
            `select` may be left out.
        tile_size: The queries or tokens in a tile, with `granularity="tiled"`.
        policy: A `RecomputePolicy` in place of those two, for this check only.

    Returns:
        A `RecomputeReport`, whose `ok` tells whether the gradients and the state agree.

    Raises:
        ValueError: Nothing in the model is recomputed, it has no trainable weights, `y` is given
            without a loss, `mode` is unknown, or the step has an effect that cannot be undone, such
            as taking an item from an iterator.
        RecomputeError: A region cannot be replayed.

    Example:
        >>> model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4, "tanh")])
        >>> check_recomputation(model, np.ones([2, 4], "float32"), select=keras.layers.Dense).ok
        True
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
    require_tensorflow("check_recomputation", model)
    is_given = select is not None or policy is not None or granularity not in (None, "full")
    policy = given_policy(granularity, tile_size, policy)
    batch = tf.nest.map_structure(
        lambda a: tf.constant(a) if isinstance(a, np.ndarray) else a, (x, y)
    )
    overrides_step = (
        plain_class(type(model)).train_step is not keras.Model.train_step
        if isinstance(model, keras.Model)
        else False
    )
    is_stepped = (
        loss is None
        and getattr(model, "compiled", False)
        and (overrides_step or (y is not None and model.optimizer is not None))
    )
    if has_no_call(type(model)) and not is_stepped:
        raise ValueError(f"{model.name!r} has no call. Compile it, to check its train_step.")
    weights: list[keras.Variable] = []

    def gradients(x: Any, y: Any) -> list[Any]:
        if is_stepped:
            pairs = steps.gradients_of_step(model.train_step, x if y is None else (x, y))
        else:
            with tf.GradientTape() as tape:
                total = _loss(model, loss, x, y)
            pairs = list(
                zip(
                    model.trainable_weights,
                    tape.gradient(total, model.trainable_weights),
                    strict=True,
                )
            )
        weights[:] = [weight for weight, _ in pairs]
        return [gradient for _, gradient in pairs]

    if not has_no_call(type(model)):
        internals.build(model, batch[0])
    # This builds what waits for its first call.
    with _state_kept(model), recomputation_switch(False):
        if is_stepped:
            steps.make_variables(lambda both: gradients(*both), batch)
        else:
            _variables_used_by(lambda: model(batch[0]))
    if not model.trainable_weights:
        raise ValueError(
            f"{model.name!r} has no trainable weights, so it has no gradients to check."
        )

    def new_step() -> Callable[[], list[Any]]:
        step = gradients
        if mode != "eager":  # a new function, so that it is traced again
            step = tf.function(lambda *a: gradients(*a), jit_compile=mode == "jit_compile")
        return lambda: step(*batch)

    def memory(step: Callable[[], Any], recomputes: bool) -> int:
        with recomputation_switch(recomputes), _state_kept(model, foreign):
            if can_measure():
                return step_memory(step, warm_up=False)
            traced = tf.function(lambda *a: gradients(*a)).get_concrete_function(*batch)
            return liveness.peak_bytes(traced.graph)

    layers = [model, *internals.sublayers(model)]
    is_half = any("16" in (layer.compute_dtype or "") for layer in layers)
    tolerance, noise, plain_step = 2e-2 if is_half else 1e-4, None, new_step()
    with (
        without_tf32(),
        _selected(model, select, policy) if is_given else contextlib.nullcontext(),
        internals.fixed_randomness(),
    ):
        with recomputation_switch(False), _state_kept(model):
            foreign = _not_owned(model, _variables_used_by(plain_step))
        outcome = functools.partial(_outcome, model, foreign)
        plain = outcome(plain_step, False)
        ours = outcome(our_step := new_step(), True)
        sizes = memory(plain_step, False), memory(our_step, True)
        blocks = tuple(recomputation_report(model))
        differences = _gradient_differences(plain, ours)
        if is_half and tolerance < max(differences) < np.inf:
            with hooks.hooked(tf.nn, "bias_add", _widened):
                precise = outcome(new_step(), False)
            differences = list(map(min, differences, _gradient_differences(precise, ours)))
        if tolerance < max(differences) < np.inf:
            nudged = (outcome(plain_step, False, n) for n in range(_NOISE_TRIALS))
            noise = max(max(_gradient_differences(plain, other)) for other in nudged)
            tolerance = max(tolerance, min(_NOISE_FACTOR * noise, _MOST_TOLERATED))
    worst = int(np.argmax(differences))
    names = [getattr(variable, "path", variable.name) for variable in _variables(model)]
    names += [f"variable {number + 1} outside the model" for number in range(len(foreign))]
    changed = {
        name: by
        for name, a, b in zip(names, plain.state, ours.state, strict=True)
        if (by := _difference(a, b)) > tolerance * _largest(a) * (a.dtype.kind not in "iub")
    }
    path = getattr(weights[worst], "path", weights[worst].name)
    return RecomputeReport(differences[worst], path, changed, *sizes, tolerance, blocks, noise)


class _Outcome(NamedTuple):
    """What a step computed, and the values that it left in the variables."""

    gradients: list[np.ndarray | None]
    state: list[np.ndarray]


def _outcome(
    model: keras.layers.Layer,
    foreign: Sequence[tf.Tensor],
    step: Callable[[], Any],
    recomputes: bool,
    nudge: int | None = None,
) -> _Outcome:
    """With `nudge` as a seed, each weight first moves up or down by one unit of rounding."""
    tf.random.set_seed(0)
    with (
        recomputation_switch(recomputes) as switch,
        _state_kept(model, foreign),
    ):
        for weight in model.trainable_weights if nudge is not None else ():
            signs = np.random.default_rng([nudge or 0, *weight.shape]).choice([-1, 1], weight.shape)
            value = weight.numpy()
            weight.assign(np.nextafter(value, (signs * np.inf).astype(value.dtype)))
        gradients = [g if g is None else _as_optimizers_see(g) for g in step()]
        if recomputes and not switch.asked:
            raise ValueError(
                f"Nothing in {model.name!r} is recomputed. Name layers with select=..., or "
                "call enable_recomputation(model) first."
            )
        return _Outcome(
            gradients, [_array(v) for v in (*_variables(model), *map(read_variable, foreign))]
        )


def _as_optimizers_see(gradient: tf.Tensor | tf.IndexedSlices) -> np.ndarray:
    """Optimizers square a sparse gradient's rows before they add them, so that sum counts too."""
    if not isinstance(gradient, tf.IndexedSlices):
        return _array(gradient)
    rows = tf.cast(gradient.values, tf.float64)
    sums, squares = (
        _array(tf.IndexedSlices(x, gradient.indices, gradient.dense_shape)) for x in (rows, rows**2)
    )
    return np.stack([sums, np.sqrt(squares)])


def _widened(proceed: hooks.Hook, *args: Any, **kwargs: Any) -> Any:
    """Runs a 16-bit op in float32, which changes no result but has its gradient summed in float32.

    A CPU otherwise sums in 16 bits, and such a sum stops growing after a few hundred terms.
    """
    dtype = getattr(args[0], "dtype", None) if args else None
    if not isinstance(dtype, tf.DType) or dtype not in (tf.float16, tf.bfloat16):
        return proceed(*args, **kwargs)
    wide = (tf.cast(x, tf.float32) if tf.is_tensor(x) and x.dtype == dtype else x for x in args)
    return tf.cast(proceed(*wide, **kwargs), dtype)


def _gradient_differences(plain: _Outcome, other: _Outcome) -> list[float]:
    """Returns each weight's largest difference, over the largest entry of all plain gradients."""
    scale = max((_largest(g) for g in plain.gradients if g is not None), default=0) or 1
    pairs = zip(plain.gradients, other.gradients, strict=True)
    return [_difference(a, b) / scale for a, b in pairs]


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
    if a.shape != b.shape or (finite != np.isfinite(b)).any():
        return np.inf
    return _largest(a[finite].astype(np.float64) - b[finite].astype(np.float64))


def _variables(model: keras.layers.Layer) -> list[keras.Variable | tf.Variable]:
    """Lists all state: Keras' variables, and TensorFlow's own, which Keras does not list."""
    tracked = tf.train.TrackableView(model).descendants()
    variables = [*model.variables, *model.metrics_variables]
    variables += [v for v in tracked if isinstance(v, keras.Variable | tf.Variable)]
    return list({id(variable): variable for variable in variables}.values())


def _variables_used_by(run: Callable[[], Any]) -> list[tf.Tensor]:
    """Makes a call and undoes it. Returns the handles of the variables that it read or wrote."""
    try:
        with Undo() as undo, EagerWatcher(undo).watching():
            run()
    except Irreversible:
        raise ValueError(
            "check_recomputation must run the step several times, but cannot undo its op "
            f"{undo.obstacle}. Run that op outside the step, and put its result in the batch."
        ) from None
    return undo.handles


def _not_owned(model: keras.layers.Layer, handles: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    owned = handle_ids(_variables(model))
    return [handle for handle in handles if internals.tensor_id(handle) not in owned]


@contextlib.contextmanager
def _state_kept(model: keras.layers.Layer, foreign: Sequence[tf.Tensor] = ()) -> Iterator[None]:
    """Puts back the model's variables, and those of the `foreign` handles."""
    values = [(v, v.numpy()) for v in _variables(model)]
    try:
        with python_randomness_kept(model), Undo() as undo:
            undo.note(foreign)
            yield
    finally:
        for variable, value in values:
            variable.assign(value)


@contextlib.contextmanager
def _selected(
    model: keras.layers.Layer, select: Selector, policy: RecomputePolicy
) -> Iterator[None]:
    reports = [(x, dict(block_reports(x))) for x in owners(model)]
    try:
        with classes_restored(model):
            enable_recomputation(model, select, policy=policy)
            yield
    finally:
        forget_plans(model)
        for owner, before in reports:
            block_reports(owner).clear()
            block_reports(owner).update(before)
