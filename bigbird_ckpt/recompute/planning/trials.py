"""Tracing and running a part of a training step for trial, so that nothing of the model changes."""

import concurrent.futures
import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.reports import reports_kept
from bigbird_ckpt.recompute.replay import effects
from bigbird_ckpt.recompute.replay.python_state import private_streams, private_traces
from bigbird_ckpt.recompute.replay.undo import Irreversible, Undo
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.gradients import let_go_of
from bigbird_ckpt.recompute.runtime.ranks import current_ranks, simulated_rank

_T = TypeVar("_T")
THREAD = "bigbird_ckpt trial"  # the start of the name of each thread that runs one


def isolated(function: Callable[[], _T]) -> _T:
    """Runs a function clear of the caller's trace, tapes and scopes, and of its random streams.

    Its warnings and its reports on blocks are dropped. One tensor-parallel rank stands for all.
    """
    ranks = current_ranks()

    def run() -> _T:
        with private_streams(), private_traces(), simulated_rank(ranks.size), reports_kept():
            keras.random.normal([])  # Keras makes this thread's seed generator, outside any trace
            with warnings.catch_warnings(action="ignore"):
                return function()

    with concurrent.futures.ThreadPoolExecutor(1, THREAD) as pool:
        return pool.submit(contextvars.copy_context().run, run).result()


def sample_like(spec: Any) -> tf.Tensor:
    """Returns a tensor of this shape and dtype: random if it holds floats, and otherwise ones."""
    if spec.dtype.is_floating:
        return tf.cast(tf.random.stateless_uniform(spec.shape, [0, 0]), spec.dtype)
    return tf.ones(spec.shape, spec.dtype)


def stand_in_loss(outputs: Any) -> tf.Tensor:
    """Returns a loss that depends on every output, for a step whose own loss is not known."""
    floats = [y for y in tf.nest.flatten(outputs) if tf.is_tensor(y) and y.dtype.is_floating]
    return tf.add_n([tf.reduce_mean(tf.square(tf.cast(y, tf.float32))) for y in floats])


def traced(function: Callable[..., Any], *arguments: Any, compiled: bool = False) -> Any:
    """Returns the concrete function of a call in which Keras' variables keep their values."""

    def stateless(*arguments: Any) -> Any:
        scope = internals.VariablesUnchanged(collect_losses=True, initialize_variables=False)
        with scope:
            result = function(*arguments)
        graph = tf.compat.v1.get_default_graph()  # It still computes what it would have assigned.
        values = filter(tf.is_symbolic_tensor, scope.state_mapping.values())
        graph.control_outputs += [tf.identity(x).op for x in values if x.graph is graph]
        let_go_of(graph)
        return result

    trial = tf.function(stateless, autograph=False, jit_compile=compiled)
    try:
        return trial.get_concrete_function(*arguments)
    finally:
        with keras.StatelessScope():  # Its end gives values to any new variables, as of metrics.
            pass


@contextlib.contextmanager
def variables_kept(function: Any) -> Iterator[None]:
    """Puts back the values of a concrete function's variables, since not all belong to Keras.

    Reading a variable copies nothing until it is written to.

    Raises:
        Irreversible: The function must not run for trial. The block has not begun.
    """
    graph = function.graph
    for op_type in effects.impure_ops(tf.compat.as_str(function.name)):
        if not effects.leaves_no_trace(op_type):
            raise Irreversible(op_type)
    written = {
        x.name
        for op in graph.get_operations()
        if op.type not in ("ReadVariableOp", "ResourceGather", "VariableShape", "IdentityN")
        for x in op.inputs
    }
    with Undo() as undo:
        undo.note(
            x for x, inner in graph.captures if x.dtype == tf.resource and inner.name in written
        )
        yield
