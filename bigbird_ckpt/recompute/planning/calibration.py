"""Measuring what one layer costs under a plan, and remembering it between runs."""

import concurrent.futures
import contextlib
import dataclasses
import hashlib
import json
import math
import os
import pathlib
import platform
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.policies.schedule import LayerPlan, Step
from bigbird_ckpt.recompute.policies.stacks import run_stack
from bigbird_ckpt.recompute.runtime import onednn_pool
from bigbird_ckpt.recompute.runtime.cache_folder import cache_folder
from bigbird_ckpt.recompute.runtime.memory import Meter, tensor_bytes

FORMAT_VERSION = 2  # raise it whenever a layer's program changes what it costs
_SETTLE, _ENOUGH, _MOST_RUNS = 0.02, 0.5, 5  # seconds, seconds, runs
_PEAK_RUNS = 3
_ALLOCATOR = ("TF_ENABLE_ONEDNN_OPTS", "TF_CPU_ALLOCATOR_USE_BFC", onednn_pool.SETTING)
_SETTINGS = ("TF_XLA_FLAGS", "XLA_FLAGS", *_ALLOCATOR)
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Cost:
    """What a part of a model takes in a step. Sizes are in bytes.

    Attributes:
        kept: Held from its forward to its backward pass, its input included.
        peak: The most it holds at once: that, its working memory and its gradients.
        gradients: Of its weights; they stay until the step ends.
        seconds: Both passes together.
    """

    kept: float = 0
    peak: float = 0
    gradients: float = 0
    seconds: float = 0


def run_isolated(function: Callable[[], _T]) -> _T:
    """Runs a function clear of the caller's trace, tapes and scopes, and of its random stream."""
    state = random.getstate()
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()
    finally:
        random.setstate(state)


def measure(
    call: Callable[[LayerPlan, Any, Any], Any],
    weights: Sequence[keras.Variable],
    plan: LayerPlan,
    x: tf.Tensor,
    context: Any,
    sources: Sequence[tf.Tensor] = (),
) -> Cost:
    """Runs `call(plan, x, context)` forward and backward in a `tf.function`. No state changes.

    `sources` are the tensors of `context` that get gradients.
    """
    meter = Meter()

    def read(_: Any = None) -> bool:
        time.sleep(_SETTLE)  # lets every op run that does not wait for the backward pass
        meter.mark()
        return True

    @tf.function(autograph=False)
    def step(x: tf.Tensor, sources: list[tf.Tensor]) -> Any:
        swap = {id(old): new for old, new in zip(given, sources, strict=True)}
        own = tf.nest.map_structure(lambda value: swap.get(id(value), value), context)
        x = x * 1.5 if x.dtype.is_floating else x  # as in a stack, the step makes the input
        inputs = [value for value in (x, *sources) if value.dtype.is_floating]
        with tf.GradientTape() as tape, keras.StatelessScope(initialize_variables=False):
            tape.watch(inputs)
            y = run_stack([Step(0, plan)], lambda _, *rest: call(*rest), x, own, training=True)
        sizes.append(tensor_bytes(y))
        went_on = tf.numpy_function(read, [tf.reshape(y, [-1])[:1] > 0], tf.bool)
        grad = tf.where(tf.reshape(went_on, []), y, tf.zeros([], y.dtype))
        return tape.gradient(y, [list(weights), inputs], grad)

    def run() -> None:
        gradients[:] = [tensor_bytes(traced(x, given)[0])]

    given = list(sources)
    sizes: list[int] = []
    gradients: list[int] = []
    traced = step.get_concrete_function(x, given)  # a call would warn of retracing
    # The order of ops, and with it the peak, differs between runs. A tiled pass is a single op.
    tries = range(1 if plan.granularity == "tiled" else _PEAK_RUNS)
    usage = max((meter.measure(run, warm_up=not i) for i in tries), key=lambda own: own.peak)
    times: list[float] = []  # apart, since the meter slows a run
    while sum(times) < _ENOUGH and len(times) < _MOST_RUNS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start - _SETTLE)
    kept = max(usage.marks[-1] - sizes[0], 0)
    return Cost(kept, usage.peak, gradients[0], max(statistics.median(times), 0))


def _cache_file(key: str) -> pathlib.Path:
    gpus = tf.config.get_visible_devices("GPU")
    machine = [
        platform.node(),
        os.cpu_count(),
        tf.config.threading.get_intra_op_parallelism_threads(),
        [tf.config.experimental.get_device_details(gpu).get("device_name") for gpu in gpus],
        tf.__version__,
        keras.__version__,
        [os.environ.get(name) for name in _SETTINGS],
    ]
    digest = hashlib.sha256(repr([FORMAT_VERSION, machine, key]).encode()).hexdigest()[:32]
    return cache_folder() / f"{digest}.json"


def cached_cost(key: str, compute: Callable[[], Cost]) -> Cost:
    """Returns this machine's stored cost for `key`. A missing or damaged one is computed anew."""
    path = _cache_file(key)
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        stored = json.loads(path.read_bytes())
        values = [float(stored[field.name]) for field in dataclasses.fields(Cost)]
        if stored["version"] == FORMAT_VERSION and all(0 <= x < math.inf for x in values):
            return Cost(*values)
    cost = compute()
    with contextlib.suppress(OSError):  # without a cache, planning only takes longer
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(cost)}))
    return cost
