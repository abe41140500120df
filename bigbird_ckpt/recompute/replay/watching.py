"""Following one pass through a region: what it takes from outside, and what it derives."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.replay.bindings import closure_values
from bigbird_ckpt.recompute.replay.effects import WITHOUT_GRADIENT, Op
from bigbird_ckpt.recompute.replay.journal import Handler, Journal, NoWrites, Result
from bigbird_ckpt.recompute.runtime import hooks, internals, ranks
from bigbird_ckpt.recompute.runtime.gradients import attach_gradient, is_differentiable
from bigbird_ckpt.recompute.runtime.internals import tensor_id
from bigbird_ckpt.recompute.runtime.structures import tensors_in


class Watcher(abc.ABC):
    """Sees each op of a pass, and hands those with state to a `Handler`.

    Attributes:
        external: By id, the tensors and variable handles that the pass used but did not make.
        losses: What the pass gave to `add_loss`.
        masks: By tensor id, the Keras mask that the forward pass first found there, or None.
    """

    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self.is_forward = isinstance(handler, Journal)
        self.external: dict[int, tf.Tensor] = {}
        self.losses: list[tf.Tensor] = []
        self.masks: dict[int, Any] = {}
        self._origins: dict[int, int] = {}  # tensor id -> one bit per external that reaches it
        self._busy = False

    @abc.abstractmethod
    def _op_hooks(self) -> list[tuple[Any, str, hooks.Hook]]: ...

    @abc.abstractmethod
    def _derived(self) -> Iterable[tf.Tensor]:
        """Lists the tensors that the pass made and that still exist."""

    @abc.abstractmethod
    def use(self, tensor: tf.Tensor) -> None:
        """Notes that the pass reads a tensor."""

    @abc.abstractmethod
    def fingerprint(self, outputs: Sequence[tf.Tensor]) -> Any:
        """Returns a small summary of the outputs, whose `is_repeated_by` takes the replay's."""

    @abc.abstractmethod
    def _note_gradient(self, held: list[Any], outputs: list[tf.Tensor]) -> None:
        """Notes that these outputs have a custom gradient, whose function holds these values."""

    def _merged(self, inputs: list[tf.Tensor], outputs: list[tf.Tensor]) -> None:  # noqa: B027
        """Notes the results of a `merge_call` or an exchange, which involve other replicas."""

    def _add_external(self, tensor: tf.Tensor) -> None:
        key = tensor_id(tensor)
        if key not in self.external:
            if is_differentiable(tensor):
                self._origins[key] = 1 << len(self.external)
            self.external[key] = tensor

    def _propagate(self, op_type: str, inputs: Iterable[Any], outputs: Iterable[Any]) -> list[Any]:
        """Passes origins on, and returns the outputs through which a gradient could flow."""
        origins = 0
        for x in inputs:
            origins |= self._origins.get(tensor_id(x), 0)
        if not origins or op_type in WITHOUT_GRADIENT:
            return []
        carriers = [y for y in outputs if is_differentiable(y)]
        self._origins.update((tensor_id(y), origins) for y in carriers)
        return carriers

    def dependents(self, sources: Iterable[tf.Tensor]) -> list[tf.Tensor]:
        """Lists the living floats and tensor lists that the pass derived from these externals."""
        wanted = 0
        for source in sources:
            wanted |= self._origins.get(tensor_id(source), 0)
        dependent = (y for y in self._derived() if self._origins[tensor_id(y)] & wanted)
        return [y for y in dependent if y.dtype != tf.resource]

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        """Hides ops from this watcher, but not from those of enclosing regions."""
        before, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = before

    def _handle(self, op: Op, run: Callable[[], Result]) -> Result:
        with self._unwatched():
            return self.handler.handle(op, run)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watches this thread during the block. A replay leaves Keras' lists of losses as found."""
        with contextlib.ExitStack() as stack:

            def touch_losses(proceed: Any, layer: keras.layers.Layer, *args: Any) -> None:
                if not self.is_forward:
                    stack.callback(internals.save_losses(layer))
                proceed(layer, *args)

            def add_loss(proceed: Any, layer: keras.layers.Layer, loss: Any) -> None:
                touch_losses(proceed, layer, loss)
                self.losses += tf.nest.flatten(loss)

            wanted = self._op_hooks() + [(keras.layers.Layer, "add_loss", add_loss)]
            for place in (internals.EAGER_CUSTOM_GRADIENT, internals.GRAPH_CUSTOM_GRADIENT):
                wanted += [(*place, self._custom_gradient)]
            if self.is_forward:
                wanted += [(*internals.NEW_TAPE, _resume), (*internals.NEW_ACCUMULATOR, _resume)]
                wanted += [(*internals.CALL_FUNCTION, _announce_variables)]
                wanted += [(*internals.READ_MASK, self._read_mask)]
            else:
                wanted += [(*internals.CLEAR_LOSSES, touch_losses)]
            if tf.distribute.has_strategy() and (replica := tf.distribute.get_replica_context()):
                wanted += [(replica, internals.MERGE_CALL, self._merge_call)]
            if ranks.current_ranks().size > 1:
                wanted += [(ranks.exchange, hooks.BODY, self._exchange)]
            for owner, name, hook in wanted:
                stack.enter_context(hooks.hooked(owner, name, hook))
            yield

    def _custom_gradient(self, proceed: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """No result shows what only a gradient function uses, such as a reversal's factor."""
        if self._busy or getattr(function, "__module__", None) == attach_gradient.__module__:
            return proceed(function, args, kwargs)
        held: list[Any] = []

        @internals.unconverted
        def noting(*args: Any, **kwargs: Any) -> Any:
            result, gradient = function(*args, **kwargs)
            held.extend(closure_values(gradient))
            return result, gradient

        result = proceed(noting, args, kwargs)
        self._note_gradient(held, tensors_in(result))
        return result

    def _read_mask(self, proceed: Any, x: Any, attribute: str) -> Any:
        mask = proceed(x, attribute)
        if isinstance(x, tf.Tensor):
            self.masks.setdefault(tensor_id(x), mask)
        return mask

    def _exchange(self, proceed: Any, x: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
        with self._unwatched():
            result = proceed(x, *args, **kwargs)
        self._merged([x], [result])
        return result

    def _merge_call(self, proceed: Any, function: Any, args: Any, kwargs: Any) -> Any:
        def without_writes(*args: Any, **kwargs: Any) -> Any:
            with type(self)(NoWrites()).watching():
                return function(*args, **kwargs)

        with self._unwatched():
            result = proceed(function if self.is_forward else without_writes, args, kwargs)
        inputs, outputs = (
            [x for x in tf.nest.flatten(part) if isinstance(x, tf.Tensor)]
            for part in ([args, kwargs], result)
        )
        self._merged(inputs, outputs)
        return result


def is_watching() -> bool:
    """Tells whether this thread is inside a pass through a region."""
    return hooks.is_hooked(*internals.EAGER_CUSTOM_GRADIENT)


def expects_gradient(training: bool) -> bool:
    """Tells whether a backward pass may follow a call. Both passes through a region agree on it."""
    return training or internals.is_recording() or is_watching()


def _resume(proceed: Any, *args: Any) -> Any:
    """A tape that the region itself opens must record, though the outer ones then do too."""
    internals.resume_recording()
    return proceed(*args)


def _announce_variables(proceed: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """A traced function tells tapes about its variables, but not while they are paused."""
    for variable in function.trainable_variables:
        internals.watch_variable(variable)
    return proceed(function, *args, **kwargs)
