"""A recorded call as a flat list of instructions, which can run a span at a time.

A layer in which no cut lies is one instruction, and is simply called. Any other layer is replaced
by its own ops and by the calls that it made. The list keeps no reference to the recorded graph.
"""

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.finding import Partition, Role
from bigbird_ckpt.recompute.blocks.recording import Call, Recording, Slot, keys_in, runs_only_keras
from bigbird_ckpt.recompute.replay.logits import logits_of
from bigbird_ckpt.recompute.runtime import internals
from bigbird_ckpt.recompute.runtime.gradients import RecomputeError, in_turn
from bigbird_ckpt.recompute.runtime.internals import tensor_id
from bigbird_ckpt.recompute.runtime.structures import tensors_in

Values = dict[int, Any]  # the real tensors, by the keys of the recorded ones
Scope = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclasses.dataclass(eq=False)
class _Instruction:
    """An op, or a call of a layer.

    Attributes:
        run: For an op, it takes the tensors of `reads`. For a call, it is the layer.
        call: The recorded call, if it is one.
        variable: The weight that it reads, if it is such an op.
        seeds: If it is a random op, the number of seeds that were made up until then.
    """

    run: Any
    reads: list[int]
    makes: list[int]
    call: Call | None = None
    variable: keras.Variable | None = None
    seeds: int | None = None


def _filled(slots: Any, value_of: Callable[[int], Any]) -> Any:
    """Puts the real tensors into a structure, each with the mask and logits that were recorded."""

    def fill(slot: Any) -> Any:
        if not isinstance(slot, Slot):
            return slot
        parts = list(map(value_of, slot.keys))
        x = tf.nest.pack_sequence_as(slot.spec, parts, True) if slot.spec else parts[0]
        internals.set_keras_mask(x, _filled(slot.mask, value_of))
        if slot.logits and logits_of(x) is None and (logits := value_of(slot.logits)) is not None:
            internals.set_keras_logits(x, logits)
        return x

    return tf.nest.map_structure(fill, slots)


def _bound(slots: Any, structure: Any) -> Values:
    """Pairs the keys in a structure of slots with the real tensors in the same places."""
    values: Values = dict.fromkeys(keys_in(slots))
    for slot, x in zip(tf.nest.flatten(slots), tf.nest.flatten(structure), strict=False):
        if isinstance(slot, Slot) and x is not None:
            values |= zip(slot.keys, tensors_in(x), strict=True)
            values |= _bound(slot.mask, internals.get_keras_mask(x))
            values |= {slot.logits: logits_of(x)} if slot.logits else {}
    return values


class Instructions:
    """Runs a recorded call on real tensors, as one block for each span of a partition.

    Args:
        around_calls: Gives the context in which each layer is called.

    Attributes:
        copies_code: Whether recorded ops take the place of any code of the user's.
        obstacle: Why they must not, or "" if they may.
        fingerprints: For each layer that is called whole, a digest of the ops that it made.
    """

    def __init__(self, recording: Recording, partition: Partition, around_calls: Scope) -> None:
        self._owner, self._around_calls = recording.block.owner, around_calls
        self._cuts = [span.start for span in partition.spans]
        self._spans: list[list[_Instruction]] = [[] for _ in self._cuts]
        self._roles = [span.role for span in partition.spans]
        # An op that no float or weight leads to is made again in each block that needs it. So a
        # mask can be made a tile at a time, and an axis is known to be a constant.
        self._repeated: dict[int, _Instruction] = {}
        self._shapes: dict[int, _Instruction] = {}  # by the key of the shape that each reads
        self._constants = dict(recording.outside)
        self._arguments, self._result = recording.root.arguments, recording.root.result
        self.copies_code, self.obstacle = False, ""
        self.fingerprints: list[str] = []
        self._add(recording, recording.root)

    def _add(self, recording: Recording, call: Call) -> None:
        self.copies_code |= not runs_only_keras(call.layer) or bool(call.layer.activity_regularizer)
        self.obstacle, event = self.obstacle or call.obstacle, call.events.start
        for part in call.parts():
            if isinstance(part, int):
                self._add_op(recording, part, event)
                continue
            if any(part.events.start < cut < part.events.stop for cut in self._cuts):
                self._add(recording, part)
            else:
                self._add_call(recording, part)
            event = part.events.stop

    def _span_at(self, event: int) -> list[_Instruction]:
        return self._spans[bisect.bisect_right(self._cuts, event) - 1]

    def _add_call(self, recording: Recording, call: Call) -> None:
        used = set(recording.reads(call))
        arguments = tf.nest.map_structure(  # or wide logits would be kept for no reader
            lambda x: (
                dataclasses.replace(x, logits=None)
                if isinstance(x, Slot) and x.logits not in used
                else x
            ),
            call.arguments,
        )
        reads, given = keys_in(arguments), set(keys_in(call.arguments))
        makes = [key for key in keys_in(call.result) if key not in given]
        call = dataclasses.replace(call, arguments=arguments, children=[])
        instruction = _Instruction(call.layer, reads, makes, call)
        self._span_at(call.events.start).append(instruction)
        self.fingerprints.append(recording.fingerprint(call))

    def _add_op(self, recording: Recording, place: int, event: int) -> None:
        op, reads = recording.ops[place], recording.reads(place)
        makes = list(map(tensor_id, op.outputs))
        if not makes or makes[0] in self._constants:
            return
        if action := recording.actions.get(op.name):
            instruction = _Instruction(action, reads, makes, None, recording.variables.get(op.name))
        elif op.type == "Const":
            value = tf.make_ndarray(op.get_attr("value"))
            constant = functools.partial(tf.constant, value, op.outputs[0].dtype)
            instruction = _Instruction(constant, [], makes)
        else:
            make, seeds = internals.op_maker(op), recording.seeds.get(place)
            instruction = _Instruction(lambda *inputs: make(inputs), reads, makes, seeds=seeds)
        self._shapes |= {makes[0]: instruction} if op.type == "Shape" else {}
        floats = (tensor_id(x) for x in op.inputs if x.dtype.is_floating)
        if action or instruction.seeds is not None or not self._repeated.keys() >= set(floats):
            self._span_at(event).append(instruction)
        else:
            self._repeated |= dict.fromkeys(makes, instruction)

    def _sources(self, keys: Iterable[int]) -> set[int]:
        """Returns the keys of the tensors that must be at hand to have these."""
        pending, seen = list(keys), set()
        for key in pending:
            if key not in seen and key in self._repeated:
                pending += self._repeated[key].reads
            seen.add(key)
        return seen - self._repeated.keys() - self._constants.keys()

    def _value(self, values: Values, key: int) -> Any:
        if key not in values and key in self._repeated:
            self._execute(self._repeated[key], values)
        return values[key] if key in values else self._constants[key]

    def _execute(
        self, instruction: _Instruction, values: Values, call: Callable[..., Any] | None = None
    ) -> None:
        """Adds an instruction's results to `values`. `call` takes the place of its layer."""
        value_of = functools.partial(self._value, values)
        if instruction.seeds is not None:  # Later random ops then get their usual seeds.
            internals.op_seed_counts()[tf.compat.v1.get_default_graph()] = instruction.seeds
        if (recorded := instruction.call) is None:
            results = instruction.run(*map(value_of, instruction.reads))
            values |= zip(instruction.makes, tf.nest.flatten(results), strict=False)
            return
        args, kwargs = _filled(recorded.arguments, value_of)
        with internals.inheriting(recorded.inherited):
            result = (call or self._called(instruction.run))(*args, **kwargs)
        for key, y in _bound(recorded.result, result).items():
            if key in instruction.makes:
                values[key] = y
            elif key in values and y is not None and y.dtype.is_floating and y is not values[key]:
                raise RecomputeError(
                    f"Cannot recompute layer {instruction.run.name!r}: it returned its input in "
                    "one run and not in the next. Draw random numbers with keras.random, and hold "
                    "what changes in variables."
                )

    def _called(self, layer: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._around_calls():
                return layer(*args, **kwargs)

        return call

    def start(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Values:
        """Returns the values that the first block takes."""
        return _bound(self._arguments, (args, kwargs))

    def result(self, values: Values) -> Any:
        """Returns the call's result, given what the last block has handed on."""
        return _filled(self._result, functools.partial(self._value, dict(values)))

    def blocks(self) -> list[Block]:
        """Returns the blocks. Each takes and hands on the values that later ones need."""
        needed, blocks = self._sources(keys_in(self._result)), []
        final = frozenset(needed)
        for number, span in reversed(list(enumerate(self._spans))):
            span = [*self._shapes_for(span), *span]
            made, reads = (
                {key for instruction in span for key in instruction.makes},
                self._reads(span),
            )
            earlier = [x for before in self._spans[:number] for x in before if x.call][-1:]
            block = dataclasses.replace(
                self._block(span, sorted(reads), sorted(needed), final),
                may_tile=self._roles[number].may_tile,
                is_spatial=self._roles[number] is Role.SPATIAL,
                handover=functools.partial(_in_turn, final, [*earlier, *_calls(span)[:1]]),
            )
            blocks.append(block)
            needed = needed - made | reads
        return blocks[::-1]

    def _reads(self, span: list[_Instruction]) -> set[int]:
        made = (key for instruction in span for key in instruction.makes)
        return self._sources(key for x in span for key in x.reads).difference(made)

    def _shapes_for(self, span: list[_Instruction]) -> list[_Instruction]:
        """Has a block read the shapes of its tensors again, so that tiles know their sizes."""
        at_hand = self._reads(span) | set(keys_in(self._arguments))
        shapes = (self._shapes[key] for key in sorted(self._reads(span) & self._shapes.keys()))
        return [shape for shape in shapes if at_hand.issuperset(shape.reads)]

    def _block(
        self, span: list[_Instruction], reads: list[int], needed: list[int], final: frozenset[int]
    ) -> Block:
        layers = [x.run for x in span if isinstance(x.run, keras.Layer)]
        if layers and len(span) == 1 and not self._repeated.keys() & span[0].reads:

            def call_layer(call: Callable[..., Any], values: Values) -> Values:
                self._execute(span[0], values := dict(values), call)
                return {key: values[key] for key in needed}

            block = Block.of(layers[0], self._called(layers[0]))
            return dataclasses.replace(block, adapter=call_layer)

        def run(values: Values) -> Values:
            values = dict(values)
            calls: list[_Instruction] = []
            for instruction in span:
                if instruction.call:
                    calls = [*calls[-1:], instruction]
                    values = _in_turn(final, calls, values)
                self._execute(instruction, values)
            return {key: values[key] for x in span for key in x.makes if key in needed}

        def adapter(call: Callable[..., Any], values: Values) -> Values:
            values = values | call({key: values[key] for key in reads})
            return {key: values[key] for key in needed}

        variables = [x.variable for x in span if x.variable is not None]
        return Block(self._name(layers), run, self._owner, layers, variables, adapter=adapter)

    def _name(self, layers: Sequence[keras.Layer]) -> str:
        if not layers:
            return f"ops of {getattr(self._owner, 'name', 'the function')!r}"
        first, last = layers[0].name, layers[-1].name
        return f"layer {first!r}" if first == last else f"layers {first!r} to {last!r}"


def _calls(span: Sequence[_Instruction]) -> list[_Instruction]:
    return [instruction for instruction in span if instruction.call]


def _in_turn(final: frozenset[int], calls: Sequence[_Instruction], values: Values) -> Values:
    """Where the second call starts another branch, has the first one's backward pass wait for its.

    The tensors whose keys are in `final` stay as they are: a user may take a gradient by them.
    """
    if len(calls) < 2 or tf.executing_eagerly() or set(calls[0].makes) & set(calls[1].reads):
        return values

    def is_bare(key: int) -> bool:
        x: Any = None if key in final else values.get(key)
        is_watched = tf.is_symbolic_tensor(x) and x.dtype.is_floating and internals.is_watched([x])
        return is_watched and logits_of(x) is None

    earlier = list(filter(is_bare, dict.fromkeys(calls[0].makes)))
    later = list(filter(is_bare, dict.fromkeys(calls[1].reads)))
    if not (earlier and later):
        return values
    waiting, leading = in_turn([values[key] for key in earlier], [values[key] for key in later])
    return values | dict(zip(earlier + later, waiting + leading, strict=True))
