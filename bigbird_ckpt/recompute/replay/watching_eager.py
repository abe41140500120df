"""Following a pass that runs eagerly."""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.replay.effects import Effect, Op, effect_of
from bigbird_ckpt.recompute.replay.journal import Handler, Result
from bigbird_ckpt.recompute.replay.watching import Watcher
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.internals import EagerTensor, tensor_id

_SAMPLE = 1024


@dataclasses.dataclass
class _Constant:
    """A copy of a constant's entries, and its id if it was a tensor."""

    values: np.ndarray
    tensor_id: int = -1

    @classmethod
    def of(cls, x: Any) -> "_Constant":
        if isinstance(x, EagerTensor):
            return cls(np.array(x.numpy(), np.float64), tensor_id(x))
        return cls(np.array(x, np.float64))

    def is_close_to(self, other: "_Constant") -> bool:
        a, b = self.values, other.values
        return a.shape == b.shape and bool(np.allclose(a, b, 1e-6, 0, equal_nan=True))


@dataclasses.dataclass
class _Samples:
    """Some entries and the norm of each output. A replay may differ by rounding.

    Attributes:
        constants: The small constants that the outputs were computed from. One can change the
            gradient and not the outputs, as the factor on a branch that still gives zeros does.
        made: The range of ids of the tensors that were made in the pass.
    """

    values: list[tf.Tensor]
    constants: list[_Constant]
    made: range

    def is_repeated_by(self, replay: "_Samples") -> bool:
        theirs = replay.values
        if len(theirs) != len(self.values) or not all(map(_close, self.values, theirs)):
            return False
        known = {x.values.tobytes() for x in self.constants}
        return all(
            x.values.tobytes() in known
            or x.tensor_id in self.made  # something that the first pass cached
            or any(x.is_close_to(mine) for mine in self.constants)
            for x in replay.constants
        )


def _constant_key(x: Any) -> int | bytes:
    return tensor_id(x) if isinstance(x, EagerTensor) else np.asarray(x).tobytes()


def _is_small_float(x: Any) -> bool:
    if isinstance(x, EagerTensor):
        return bool(x.dtype.is_floating and x.shape.num_elements() <= _SAMPLE)
    is_array = isinstance(x, np.ndarray | np.generic) and x.dtype.kind == "f" and x.size <= _SAMPLE
    return is_array or isinstance(x, float)


def _close(first: tf.Tensor, second: tf.Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    a, b = np.asarray(first), np.asarray(second)
    if a.tobytes() == b.tobytes():
        return True
    a, b = a.astype(np.complex128), b.astype(np.complex128)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    share = 3e-2 if first.dtype.size < 4 else 1e-4
    return bool(np.allclose(a, b, rtol=0, atol=share * scale, equal_nan=True))


def _leaves(values: Iterable[Any]) -> list[Any]:
    return [x for v in values for x in (v if isinstance(v, list | tuple) else (v,))]


class EagerWatcher(Watcher):
    """Hooks the two functions that execute eager ops. Tensor ids tell old tensors from new."""

    def __init__(self, handler: Handler) -> None:
        super().__init__(handler)
        self._first_id = internals.next_tensor_id()
        self._made: list[weakref.ref[tf.Tensor]] = []
        self._constants: dict[int | bytes, tuple[int, Any]] = {}  # each with a bit
        self._constant_bits: dict[int, int] = {}  # id of an op's result -> those behind it

    def _op_hooks(self) -> list[tuple[Any, str, hooks.Hook]]:
        op_hooks: list[tuple[Any, str, hooks.Hook]] = [
            (*internals.EAGER_FAST_PATH, self._fast_path),
            (*internals.EAGER_EXECUTE, self._execute),
            (*internals.RECORD_OPERATION, self._record),
        ]
        if not self.is_forward:  # the op will not run, so it must not use up a seed
            op_hooks.append((*internals.EAGER_OP_SEED, lambda _: 0))
        return op_hooks

    def use(self, tensor: tf.Tensor) -> None:
        if tensor_id(tensor) < self._first_id or tensor.dtype == tf.resource:
            self._add_external(tensor)

    def _derived(self) -> Iterable[tf.Tensor]:
        return [y for reference in self._made if (y := reference()) is not None]

    def _bits(self, values: Iterable[Any]) -> int:
        bits = 0
        for x in values:
            if isinstance(x, EagerTensor) and tensor_id(x) in self._constant_bits:
                bits |= self._constant_bits[tensor_id(x)]
            elif _is_small_float(x):
                bits |= self._constants.setdefault(
                    _constant_key(x), (1 << len(self._constants), x)
                )[0]
        return bits

    def _note_gradient(self, held: list[Any], outputs: list[tf.Tensor]) -> None:
        bits = self._bits(float(x) if isinstance(x, int) else x for x in held)
        self._constant_bits.update({tensor_id(y): bits | self._bits([y]) for y in outputs})

    def _note_op(self, op_type: str, inputs: Sequence[Any], outputs: Iterable[Any]) -> None:
        tensors = [x for x in inputs if isinstance(x, EagerTensor)]
        results, bits = [y for y in outputs if isinstance(y, EagerTensor)], self._bits(inputs)
        for y in results:
            self._constant_bits[tensor_id(y)] = self._constant_bits.get(tensor_id(y), 0) | bits
        for x in tensors:
            self.use(x)
        if self.is_forward:
            self._made += map(weakref.ref, self._propagate(op_type, tensors, results))

    def _fast_path(self, proceed: Any, context: Any, op_type: str, *args: Any) -> Any:
        if self._busy:
            return proceed(context, op_type, *args)
        inputs = _leaves(args)
        # The fast path would read a variable by itself, unseen.
        if effect_of(op_type) is not Effect.PURE or any(isinstance(x, tf.Variable) for x in inputs):
            raise internals.TakeSlowPath
        result = proceed(context, op_type, *args)
        self._note_op(op_type, inputs, _leaves(_leaves([result])))
        return result

    def _execute(
        self, proceed: Any, context: Any, device: Any, name: Any, inputs: Any, *rest: Any
    ) -> Any:
        def run() -> Result:
            return Result(proceed(context, device, name, inputs, *rest) or [])

        if self._busy:
            return proceed(context, device, name, inputs, *rest)
        op_type = name.decode() if isinstance(name, bytes) else name
        if effect_of(op_type) is Effect.PURE:
            result = run()
        else:
            is_function = internals.op_definition(op_type) is None
            functions = (
                [op_type] if is_function else [f.name for f in rest[0] or () if hasattr(f, "graph")]
            )
            handles = [x for x in inputs if x.dtype == tf.resource]
            result = self._handle(
                Op(op_type, handles, [tf.compat.as_str(f) for f in functions]), run
            )
        outputs = list(result.outputs)
        if result.replayed:  # new tensors on the same memory, which the tape records afresh
            with hooks.suspended(), internals.stop_recording():
                outputs = [
                    y if y.dtype == tf.resource else tf.raw_ops.Identity(input=y) for y in outputs
                ]
        self._note_op(op_type, inputs, outputs)
        return outputs or None

    def _record(self, proceed: Any, op_type: str, outputs: Any, inputs: Any, *rest: Any) -> Any:
        """Sees what passes a gradient on without being an op, such as a custom gradient."""
        if not self._busy and tf.executing_eagerly():
            self._note_op(op_type, inputs, outputs)
        return proceed(op_type, outputs, inputs, *rest)

    def fingerprint(self, outputs: Sequence[tf.Tensor]) -> _Samples:
        values = []
        with hooks.suspended(), internals.stop_recording():
            for y in outputs:
                if y.dtype != tf.variant:
                    size = y.shape.num_elements()
                    step = size // _SAMPLE | 1
                    values.append(tf.strided_slice(tf.reshape(y, [size]), [0], [size], [step]))
                    if step > 1 and y.dtype in (tf.float32, tf.float64):
                        values.append(tf.nn.l2_loss(y))
        bits = self._bits(outputs)
        constants = [_Constant.of(x) for bit, x in self._constants.values() if bit & bits]
        return _Samples(values, constants, range(self._first_id, internals.next_tensor_id()))
