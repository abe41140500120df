"""Attaching a backward function to finished results, and making it wait its turn."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.tensor_types import Gradient
from bigbird_ckpt.recompute.runtime.xla_tuning import has_accelerator

Backward = Callable[[list[Gradient]], Sequence[Gradient]]


class RecomputeError(RuntimeError):
    """A region cannot be replayed exactly. The message gives the cause and the remedy.

    A region is a call that is run again in the backward pass, and that second run is its replay.
    The error is raised when the gradient is taken, in place of a gradient that would be wrong. A
    layer that cannot run in micro-batches raises it when it is called.

    Example:
        >>> from bigbird_ckpt import recompute_grad
        >>> x, factors = tf.Variable(1.0), iter([2.0, 3.0])
        >>> with tf.GradientTape() as tape:
        ...     y = recompute_grad(lambda: x * next(factors))()
        >>> try:
        ...     tape.gradient(y, x)
        ... except RecomputeError as error:
        ...     print("its second run computed something else" in str(error))
        True
    """

    ag_pass_through = True  # or AutoGraph would change its type


INNER_SOURCE = (
    "a gradient is taken by a tensor that it both makes and goes on to use, so a part of that "
    "gradient would be missing. Choose regions that end where this tensor is made."
)


def is_differentiable(tensor: tf.Tensor) -> bool:
    """Tells whether a tensor's dtype can carry a gradient."""
    dtype = tensor.dtype
    if dtype == tf.resource:
        dtype = internals.variable_dtype(tensor) or dtype
    return bool(dtype.is_floating or dtype.is_complex or dtype == tf.variant)


def attach_gradient(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    backward: Backward,
    track_unused: bool = True,
) -> list[tf.Tensor]:
    """Returns `outputs`, now differentiable with respect to `inputs` through `backward`.

    `backward` gets one gradient per output and returns one per input. An output that was not
    used gets None, or zeros without `track_unused`.
    """
    tracked = track_unused and len(outputs) > 1
    reached: set[int] = set()

    def gradient(*grads: Gradient) -> list[Gradient]:
        # TensorFlow sends zeros for an unused output, and zero times infinity is not zero.
        used = [g if not tracked or i in reached else None for i, g in enumerate(grads)]
        reached.clear()
        return list(backward(used))

    results = _with_gradient(outputs, inputs, gradient)
    if not tracked:
        return results
    return [_with_gradient([y], [y], _noting(reached, i))[0] for i, y in enumerate(results)]


def _noting(reached: set[int], index: int) -> Callable[[Gradient], Gradient]:
    def gradient(grad: Gradient) -> Gradient:
        reached.add(index)
        return grad

    return gradient


def _with_gradient(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], gradient: Callable[..., Any]
) -> list[tf.Tensor]:
    # The decorator makes a reference cycle, which must hold no tensor until it is collected.
    pending = [([tf.convert_to_tensor(y) for y in outputs], gradient)]
    results = tf.custom_gradient(lambda *_: pending.pop())(*inputs)
    if not tf.executing_eagerly():
        internals.hand_gradient_to_graph(results[0].op)
    return list(results)


def let_go_of(graph: tf.Graph) -> None:
    """Lets a graph that is traced only for trial be freed, which its custom gradients prevent."""
    for op in graph.get_operations():
        name = op.node_def.attr["_gradient_op_type"].s if op.type == "IdentityN" else b""
        if name.startswith(b"CustomGradient"):
            internals.hand_gradient_to_graph(op)


def delayed_until(grads: Sequence[Gradient], tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns `tensors` unchanged, but computable only once `grads` exist.

    XLA drops control dependencies. It would then merge the recomputation with the forward pass
    and keep everything after all. So each tensor goes through a selection whose condition is
    always true, NaN and infinity included, but only known by looking at the gradients.
    """
    ready = tf.constant(True)
    for grad in grads:
        values = grad.values if isinstance(grad, tf.IndexedSlices) else grad
        if values is None or values.dtype == tf.variant:
            continue
        first = tf.cast(tf.math.real(tf.reshape(tf.stop_gradient(values), [-1])[:1]), tf.float32)
        ready &= ~tf.reduce_any((first > 1.0) & (first < 0.0))
    return [_select(ready, tensor) for tensor in tensors]


def in_turn(
    earlier: Sequence[tf.Tensor], later: Sequence[tf.Tensor]
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Returns both lists' values, with the gradients of `earlier` waiting for those of `later`.

    A graph runs the backward passes of parallel branches at once, and so holds the working memory
    of them all. Give this the results of one branch and the inputs of the next.
    """
    with internals.stop_recording():
        waiting, leading = [tf.identity(x) for x in earlier], [tf.identity(x) for x in later]
    arrived: dict[int, tf.Tensor] = {}

    def note(index: int, grad: Gradient) -> list[Gradient]:
        arrived[index] = grad.values if isinstance(grad, tf.IndexedSlices) else grad
        return [grad, *(None for _ in waiting)]

    def wait(grad: Gradient) -> list[Gradient]:
        graph = tf.compat.v1.get_default_graph()
        first = [x for x in arrived.values() if tf.is_symbolic_tensor(x) and x.graph is graph]
        with tf.control_dependencies(first):
            return [tf.identity(grad)]

    for x, alias in zip(earlier, waiting, strict=True):
        internals.record_operation("Wait", [alias], [x], wait)
    for index, (x, alias) in enumerate(zip(later, leading, strict=True)):
        # With `waiting` among its inputs, a tape comes to this before it comes to them.
        internals.record_operation("Lead", [alias], [x, *waiting], functools.partial(note, index))
    return waiting, leading


def _turn() -> list[tf.Tensor]:
    """Returns the gradients that ended the last turn in this graph.

    Each replica has a thread, and takes turns alone. It may need the others to finish a replay.
    """
    graph = tf.compat.v1.get_default_graph()
    graph._bigbird_ckpt_turns = getattr(graph, "_bigbird_ckpt_turns", {})
    return graph._bigbird_ckpt_turns.setdefault(threading.get_ident(), [])


def awaiting_turn(grads: Sequence[Gradient]) -> list[Gradient]:
    """Returns a block's incoming gradients, once the block before it has called `end_turn`.

    A graph would otherwise start a replay while the previous one still holds its tensors, and would
    run the backward passes of several calls of a model at once.
    """
    if tf.executing_eagerly() or not (previous := _turn()):
        return list(grads)
    with tf.control_dependencies(previous):
        return [tf.identity(g) if isinstance(g, tf.Tensor) else g for g in grads]


def end_turn(grads: Sequence[Gradient]) -> None:
    """Notes the gradients with which a block's backward pass ends. They will always be computed."""
    graph = tf.compat.v1.get_default_graph()
    values: list[Any] = [g.values if isinstance(g, tf.IndexedSlices) else g for g in grads]
    if ends := [x for x in values if tf.is_symbolic_tensor(x) and x.graph is graph]:
        _turn()[:] = ends


@contextlib.contextmanager
def volume_gradients_in_turn() -> Iterator[None]:
    """Has each gradient of a 3D convolution that the block traces wait for the one before.

    On a CPU, such an op's scratch memory can be 27 times its input, and a graph would run several.
    """
    graph = tf.compat.v1.get_default_graph()
    previous: list[tf.Operation] = []

    def create(proceed: hooks.Hook, op_type: str, *args: Any, **kwargs: Any) -> tf.Operation:
        if not op_type.startswith("Conv3DBackprop"):
            return proceed(op_type, *args, **kwargs)
        with tf.control_dependencies(previous):
            previous[:] = [proceed(op_type, *args, **kwargs)]
        return previous[0]

    with (
        contextlib.nullcontext()
        if has_accelerator()
        else hooks.hooked(graph, internals.CREATE_OP, create)
    ):
        yield


def _select(ready: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    dtype = tensor.dtype
    if dtype.is_floating or dtype.is_complex or dtype.is_integer or dtype.is_bool:
        return tf.where(ready, tensor, tf.zeros([], dtype))
    with tf.control_dependencies([ready]):  # XLA holds no strings, lists or resources
        return tf.identity(tensor)
