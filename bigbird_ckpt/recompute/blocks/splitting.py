"""Taking over calls of layers, to run each as the blocks that are found in its recording."""

import contextlib
import dataclasses
import functools
import logging
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bigbird_ckpt.recompute.blocks.block import Block
from bigbird_ckpt.recompute.blocks.finding import (
    Partition,
    Role,
    Rules,
    Span,
    called_layers,
    find_blocks,
)
from bigbird_ckpt.recompute.blocks.instructions import Instructions
from bigbird_ckpt.recompute.blocks.recording import (
    NotTraceable,
    Recording,
    Unbuilt,
    runs_only_keras,
)
from bigbird_ckpt.recompute.replay.context import get_recompute_context, is_training
from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.layer_cache import kept_on

_log = logging.getLogger(__name__)
_KEPT_DIVISIONS = 16  # for each layer
PLAIN, ENTERED = Partition((Span(0, Role.PLAIN),)), Partition((Span(0, Role.ENTERED),))
_Division = tuple[Partition, Instructions | None]


class _Local(threading.local):
    graph: tf.Graph | None = None


_TAKEN_OVER = _Local()


@contextlib.contextmanager
def taken_over() -> Iterator[None]:
    """Keeps the models that the block calls in this graph from planning for themselves."""
    before, _TAKEN_OVER.graph = _TAKEN_OVER.graph, tf.compat.v1.get_default_graph()
    try:
        yield
    finally:
        _TAKEN_OVER.graph = before


def is_taken_over() -> bool:
    """Tells whether the caller is inside `taken_over`."""
    return _TAKEN_OVER.graph is tf.compat.v1.get_default_graph()


def with_tensors(root: Block, args: Sequence[Any]) -> Sequence[Any]:
    """Converts the arrays and variables that a functional model is given, as its call would."""
    if not (root.is_layer and runs_only_keras(root.owner)):
        return args
    kinds = np.ndarray | tf.Variable | keras.Variable
    return tf.nest.map_structure(
        lambda x: tf.convert_to_tensor(x) if isinstance(x, kinds) else x, args
    )


def _description(x: Any, numbers: dict[int, int]) -> object:
    """`numbers` tells the tensors apart, since one may be given twice. No two objects are equal."""
    if not tf.is_tensor(x):
        return repr(x) if isinstance(x, bool | int | float | str | None) else object()
    notes = tf.nest.flatten([internals.get_keras_mask(x), internals.get_keras_logits(x)])
    number = numbers.setdefault(id(x), len(numbers))
    return type(x), number, x.dtype, repr(x.shape), *(_description(y, numbers) for y in notes)


def _divided(
    root: Block, args: Sequence[Any], kwargs: dict[str, Any], how: Rules | Partition
) -> _Division:
    """Like `_divide`, but a division of Keras' own code is made once for equal arguments."""
    if isinstance(how, Partition) and len(how.spans) == 1:
        return how, None
    arguments = args, kwargs, internals.inherited_arguments()
    numbers: dict[int, int] = {}
    described = [_description(x, numbers) for x in tf.nest.flatten(arguments)]
    call = (*described, *kwargs, *map(id, root.all_layers), root.code)
    known: dict[object, _Division] = kept_on(root.owner, Instructions, dict)
    if division := known.get((how, call)):
        return division
    partition, instructions = division = _divide(root, args, kwargs, how)
    if instructions is not None and not instructions.copies_code:
        known[how, call] = known[partition, call] = division
        for key in list(known)[:-_KEPT_DIVISIONS]:
            del known[key]
    return division


def _divide(
    root: Block, args: Sequence[Any], kwargs: dict[str, Any], how: Rules | Partition
) -> _Division:
    if (recording := Recording(root, args, kwargs)).made_variables:
        recording = Recording(root, args, kwargs)
    partition = how if isinstance(how, Partition) else find_blocks(recording, how)
    for call in (recording.root, *recording.root.descendants()):
        if call.obstacle and call.children:
            _log.debug("No block ends inside %s, because %s.", call.layer, call.obstacle)
    if len(partition.spans) == 1:
        return partition, None
    if partition.layers != called_layers(recording):
        raise NotTraceable("it calls other layers than it did when it was planned")
    instructions = Instructions(recording, partition, taken_over)
    if instructions.obstacle:
        raise NotTraceable(instructions.obstacle)
    if isinstance(how, Partition) or not (instructions.copies_code and how.may_copy_code):
        return partition, instructions
    if _repeats(root, instructions, args, kwargs):
        return partition, instructions
    uncut, others = _divide(root, args, kwargs, dataclasses.replace(how, may_copy_code=False))
    obstacle = "its layers depend on something that it sets for them" if uncut.obstacle else ""
    return dataclasses.replace(uncut, obstacle=obstacle), others


def _repeats(
    root: Block, instructions: Instructions, args: Sequence[Any], kwargs: dict[str, Any]
) -> bool:
    """Tells whether the layers compute the same without the code that called them.

    That code may have set something for them, such as an attribute or a global mode.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        values = instructions.start(args, kwargs)
        for block in instructions.blocks():
            values = run_plainly(block, values)
        return instructions.result(values)

    try:
        again = Recording(dataclasses.replace(root, function=run), args, kwargs)
    except NotTraceable:
        return False
    return list(map(again.fingerprint, again.root.children)) == instructions.fingerprints


def run_plainly(block: Block, x: Any) -> Any:
    """Runs a block of a divided call without recomputing it."""
    assert block.adapter is not None
    return block.adapter(block.function, x)


class Splitter:
    """Divides calls into blocks. A subclass says how these run."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._is_inside = rules, False

    def run_blocks(self, blocks: Sequence[Block], x: Any, training: bool) -> Any:
        """Runs blocks that one region could hold. Each takes what the one before returns."""
        raise NotImplementedError

    def run_head(self, block: Block, x: Any, training: bool) -> Any:
        """Runs the block of `Role.HEAD`."""
        return self.run_blocks([dataclasses.replace(block, may_tile=True)], x, training)

    def division_of(self, root: Block, rules: Rules) -> Rules | Partition:
        """Returns the partition of the next call, or the rules by which to find it."""
        return rules

    def accepted(self, root: Block, partition: Partition) -> Partition:
        """Returns the partition by which a call then runs."""
        return partition

    def not_traceable(self, root: Block, error: BaseException) -> Partition:
        """Returns what to do with a call that cannot be divided."""
        return PLAIN

    @contextlib.contextmanager
    def dividing_calls(self, is_whole: bool = False, but: object = None) -> Iterator[None]:
        """Divides each outermost call of a layer, `but` one, that the block makes in this graph."""
        graph, context = tf.compat.v1.get_default_graph(), get_recompute_context()

        def divide(proceed: hooks.Hook, layer: Any, *args: Any, **kwargs: Any) -> Any:
            is_here = tf.compat.v1.get_default_graph() is graph and not self._is_inside
            is_here &= get_recompute_context() is context and not internals.in_symbolic_call()
            has_values = not any(
                isinstance(x, keras.KerasTensor) for x in tf.nest.flatten([args, kwargs])
            )
            if not (is_here and has_values and isinstance(layer, keras.Layer)) or layer is but:
                return proceed(layer, *args, **kwargs)
            root = Block.of(layer, taking_over(functools.partial(proceed, layer)))
            return self.run(root, args, kwargs, is_whole)

        with self._inside(False), taken_over(), hooks.hooked(keras.Operation, "__call__", divide):
            yield

    @contextlib.contextmanager
    def _inside(self, is_inside: bool) -> Iterator[None]:
        before, self._is_inside = self._is_inside, is_inside
        try:
            yield
        finally:
            self._is_inside = before

    def run(
        self, root: Block, args: Sequence[Any], kwargs: dict[str, Any], is_whole: bool = True
    ) -> Any:
        """Returns `root.function(*args, **kwargs)`, computed block by block."""
        args = with_tensors(root, args)
        how = self.division_of(root, dataclasses.replace(self._rules, is_whole=is_whole))
        try:
            partition, instructions = _divided(root, args, kwargs, how)
        except (NotTraceable, Unbuilt) as error:
            _log.debug("Cannot divide %s.", root.name, exc_info=True)
            partition, instructions = self.not_traceable(root, error), None
        partition = self.accepted(root, partition)
        if instructions is None or len(partition.spans) == 1:
            whole = dataclasses.replace(
                root,
                may_tile=partition.spans[0].role.may_tile,
                is_spatial=partition.spans[0].role is Role.SPATIAL,
                adapter=lambda call, given: call(*given[0], **given[1]),
            )
            return self._run_spans(partition, [whole], (args, kwargs), is_training(kwargs), False)
        x = instructions.start(args, kwargs)
        x = self._run_spans(partition, instructions.blocks(), x, is_training(kwargs), True)
        return instructions.result(x)

    def _run_spans(
        self, partition: Partition, blocks: list[Block], x: Any, training: bool, is_cut: bool
    ) -> Any:
        stacks: list[list[Block]] = []
        roles: list[Role] = []
        for span, block in zip(partition.spans, blocks, strict=True):
            role: Role = Role.BLOCK if span.role.may_tile else span.role
            if not (span.joins and [role] == roles[-1:] == [Role.BLOCK]):
                stacks.append([])
                roles.append(role)
            stacks[-1].append(block)
        with self._inside(True):
            for role, stack in zip(roles, stacks, strict=True):
                if role is Role.BLOCK:
                    x = self.run_blocks(stack, x, training)
                    continue
                if role is Role.HEAD:
                    x = self.run_head(stack[0], x, training)
                    continue
                entered = self.dividing_calls(is_cut, None if is_cut else stack[0].owner)
                with entered if role is Role.ENTERED else taken_over():
                    x = run_plainly(stack[0], x)
        return x


def taking_over(function: Any) -> Any:
    """Returns a function that calls this one inside `taken_over`, as a replay must too."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with taken_over():
            return function(*args, **kwargs)

    return call


def warn_once(owner: object, message: str) -> None:
    """Warns, unless this layer has been the subject of the same warning before."""
    given: set[str] = kept_on(owner, warn_once, set)
    if message not in given:
        given.add(message)
        warnings.warn(message, stacklevel=2)
