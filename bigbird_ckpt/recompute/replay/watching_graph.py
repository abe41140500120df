"""Following a pass that is being traced into a graph."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.replay import effects
from bigbird_ckpt.recompute.replay.batch_norms import is_batch_statistic
from bigbird_ckpt.recompute.replay.bodies import TRANSPARENT, attribute_hash, body_of
from bigbird_ckpt.recompute.replay.effects import Effect, Op
from bigbird_ckpt.recompute.replay.journal import Handler, Result
from bigbird_ckpt.recompute.replay.watching import Watcher
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.internals import tensor_id
from bigbird_ckpt.recompute.runtime.sizes import size_setters


@dataclasses.dataclass
class _Recipes:
    """A hash of how each output was computed, and the steps inside the functions on the way."""

    hashes: list[int]
    steps: frozenset[int]

    def is_repeated_by(self, replay: "_Recipes") -> bool:
        return self.hashes == replay.hashes and self.steps <= replay.steps


class _StandIn:
    """Takes the place of a kept op in a replay: its attributes, but new inputs and outputs."""

    def __init__(self, op: tf.Operation, inputs: list[tf.Tensor], outputs: list[tf.Tensor]) -> None:
        self._op, self.inputs, self.outputs = op, inputs, outputs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)


class GraphWatcher(Watcher):
    """Hooks op creation in the current graph, and hashes how each tensor was computed."""

    def __init__(self, handler: Handler) -> None:
        super().__init__(handler)
        self._graph = tf.compat.v1.get_default_graph()
        self._hashes: dict[int, int] = {}
        self._captured: dict[int, tf.Tensor] = {}  # placeholder id -> the tensor it stands for
        self._delayed: Mapping[int, tf.Tensor] = {}
        self._local: Mapping[int, tf.Tensor] = {}
        self._made: list[tf.Tensor] = []
        self._ops: list[tf.Operation] = []
        self._called: dict[int, frozenset[str]] = {}  # tensor id -> the functions behind it

    def substitute(self, copies: Mapping[int, tf.Tensor], local: Mapping[int, tf.Tensor]) -> None:
        """Makes ops read `copies`, and the graph capture `local`, for the tensors of those ids."""
        self._delayed, self._local = copies, local
        self._hashes.update((tensor_id(copy), key) for key, copy in copies.items())

    def size_setters(self) -> set[int]:
        """Returns the ids of the tensors from whose values the pass may have computed a size."""
        return {tensor_id(self._original(x)) for x in size_setters(self._ops).values()}

    def _op_hooks(self) -> list[tuple[Any, str, hooks.Hook]]:
        op_hooks: list[tuple[Any, str, hooks.Hook]] = [
            (self._graph, internals.CREATE_OP, self._create)
        ]
        if self._graph.building_function:
            op_hooks.append((self._graph, "capture", self._capture))
        return op_hooks

    def _original(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._captured.get(tensor_id(tensor), tensor)

    def _hash(self, tensor: tf.Tensor) -> int:
        key = tensor_id(self._original(tensor))
        return self._hashes.get(key, key)

    def use(self, tensor: tf.Tensor) -> None:
        tensor = self._original(tensor)
        if tensor_id(tensor) not in self._hashes:
            self._add_external(tensor)

    def _derived(self) -> Iterable[tf.Tensor]:
        return self._made

    def _capture(self, proceed: Any, tensor: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
        with self._unwatched():
            inner = proceed(self._local.get(tensor_id(tensor), tensor), *args, **kwargs)
        if inner is not tensor:
            if self._local:  # a loop's gradient captures without telling the tape
                internals.record_operation("Captured", [inner], [tensor], lambda grad: [grad])
            self._captured[tensor_id(inner)] = tensor
        return inner

    def _functions_behind(self, tensors: Iterable[tf.Tensor]) -> frozenset[str]:
        return frozenset().union(*(self._called.get(tensor_id(x), ()) for x in tensors))

    def _note_op(
        self,
        name: str,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        recipe: Any,
        functions: Sequence[str] = (),
    ) -> None:
        for x in inputs:
            self.use(x)
        if called := self._functions_behind(inputs).union(functions):
            self._called.update((tensor_id(y), called) for y in outputs)
        for index, y in enumerate(outputs):
            same = name in TRANSPARENT
            self._hashes[tensor_id(y)] = (
                self._hash(inputs[index]) if same else hash((recipe, index))
            )
        if self.is_forward:
            self._made += self._propagate(name, map(self._original, inputs), outputs)

    def _note_gradient(self, held: list[Any], outputs: list[tf.Tensor]) -> None:
        values = tuple(
            self._hash(x) if tf.is_symbolic_tensor(x) else np.asarray(x).tobytes()
            for x in held
            if not (isinstance(x, tf.Tensor) and x.dtype in (tf.resource, tf.variant, tf.string))
        )
        self._hashes.update((tensor_id(y), hash((self._hash(y), values))) for y in outputs)

    def _merged(self, inputs: list[tf.Tensor], outputs: list[tf.Tensor]) -> None:
        self._note_op("merge_call", inputs, outputs, tuple(map(self._hash, inputs)))

    def _create(
        self,
        proceed: Any,
        op_type: str,
        inputs: Sequence[tf.Tensor],
        dtypes: Any = None,
        input_types: Any = None,
        name: str | None = None,
        attrs: Mapping[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def run() -> Result:
            with self._unwatched():
                op = proceed(op_type, inputs, dtypes, input_types, name, attrs, *args, **kwargs)
            return Result(op.outputs, op)

        if self._busy:
            return run().op
        inputs = [self._delayed.get(tensor_id(self._original(x)), x) for x in inputs]
        functions = effects.called_functions(op_type, attrs or {})
        if is_batch_statistic(op_type, inputs):
            key = (op_type, attribute_hash(attrs or {}), *map(self._hash, inputs))
            result = self.handler.reuse(key, run)
        elif effects.effect_of(op_type) is Effect.PURE:
            result = run()
        else:
            handles = [self._original(x) for x in inputs if x.dtype == tf.resource]
            result = self._handle(Op(op_type, handles, functions), run)
        op: Any = self._stand_in(result, inputs) if result.replayed else result.op
        self._ops.append(op)
        hashes = tuple(map(self._hash, inputs))
        if functions:  # a tape changes a call's name and signature
            recipe: Any = (body_of(functions).floats, frozenset(hashes))
        else:
            recipe = (op_type, hashes, result.entry or attribute_hash(attrs or {}))
        self._note_op(op_type, inputs, op.outputs, recipe, functions)
        return op

    def _stand_in(self, result: Result, inputs: list[tf.Tensor]) -> Any:
        with self._unwatched(), internals.stop_recording():
            if not result.outputs:
                return tf.no_op()
            kept = [tf.identity(self._delayed.get(tensor_id(y), y)) for y in result.outputs]
        return _StandIn(result.op, inputs, kept)

    def fingerprint(self, outputs: Sequence[tf.Tensor]) -> _Recipes:
        steps = body_of(self._functions_behind(outputs)).steps
        return _Recipes([self._hash(y) for y in outputs], steps)
