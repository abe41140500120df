"""What code inside a recomputed region can learn about it."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from bigbird_ckpt.recompute.runtime import hooks, internals
from bigbird_ckpt.recompute.runtime.tensor_types import Index


@dataclasses.dataclass
class Switch:
    """Whether regions recompute, and how many have asked since it was set."""

    on: bool
    asked: int = 0


class _Stack(threading.local):
    def __init__(self) -> None:
        self.contexts: list[RecomputeContext] = []
        self.switch = Switch(on=True)


_STACK = _Stack()


class _Seed:
    """A seed that is drawn when first asked for, so that an unused one moves no random stream."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    def get(self) -> Any:
        if self.value is None:
            scope = tf.init_scope() if self.graph is None else self.graph.as_default()
            with hooks.suspended(), internals.stop_recording(), scope:
                self.value = tf.random.uniform([], 0, tf.int32.max, tf.int32)
        return self.value


class RecomputeContext:
    """One pass through a region. Entering it with `with` makes it this thread's current one.

    A region is a call that runs once in the forward pass and again in the backward pass. Each run
    has a context, which code inside the region gets from `get_recompute_context`. You need to make
    one yourself only to test such code.

    Args:
        is_recomputing: False in the forward pass, True when the backward pass runs it again.
        seed: What the property `seed` gives. By default it is drawn when it is first read.
        children: The contexts of the regions entered directly inside this pass, in order.

    Example:
        >>> with RecomputeContext(is_recomputing=True, seed=7):
        ...     context = get_recompute_context()
        >>> context.is_recomputing, context.seed
        (True, 7)
    """

    def __init__(
        self,
        is_recomputing: bool = False,
        seed: Index | None = None,
        children: Iterable["RecomputeContext"] = (),
    ) -> None:
        self.is_recomputing = is_recomputing
        self.children = collections.deque(children)
        self._seed = _Seed(seed)
        self._original: RecomputeContext | None = None

    @property
    def seed(self) -> Any:
        """The seed given to `recompute_grad`, or a random int32 scalar; one for both passes."""
        return self._seed.get()

    def child(self, seed: Index | None = None) -> "RecomputeContext":
        """Adds the context of a nested region. In a replay it gets its first pass's seed."""
        child = RecomputeContext(self.is_recomputing, seed)
        index = len(self.children)
        if self._original is not None and index < len(self._original.children):
            child = self._original.children[index].replay()
        self.children.append(child)
        return child

    def replay(self) -> "RecomputeContext":
        """Returns the context for running this pass again."""
        again = RecomputeContext(is_recomputing=True)
        again._seed, again._original = self._seed, self
        return again

    def drawn_seeds(self) -> list[Any]:
        """Lists the seeds of this pass and those inside it that exist so far."""
        of_this_pass = [] if self._seed.value is None else [self._seed.value]
        return of_this_pass + [seed for child in self.children for seed in child.drawn_seeds()]

    def __enter__(self) -> "RecomputeContext":
        _STACK.contexts.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _STACK.contexts.pop()


def get_recompute_context() -> RecomputeContext | None:
    """Returns the context of the innermost region that this thread is in, or None outside all.

    A recomputed function runs twice. Use the context to do a Python side effect in only one of the
    runs, or to get a seed that is the same in both.

    Example:
        >>> from bigbird_ckpt import recompute_grad
        >>> x, runs = tf.Variable(3.0), []
        >>> def square():
        ...     runs.append(get_recompute_context().is_recomputing)
        ...     return x * x
        >>> with tf.GradientTape() as tape:
        ...     y = recompute_grad(square)()
        >>> float(tape.gradient(y, x)), runs
        (6.0, [False, True])
    """
    return _STACK.contexts[-1] if _STACK.contexts else None


def new_context(seed: Index | None = None) -> RecomputeContext:
    """Returns the context for a region that starts here."""
    parent = get_recompute_context()
    return RecomputeContext(seed=seed) if parent is None else parent.child(seed)


@contextlib.contextmanager
def recomputation_switch(on: bool) -> Iterator[Switch]:
    """Lets this thread's regions and tiled layers recompute during the block, or run plainly."""
    before, _STACK.switch = _STACK.switch, Switch(on)
    try:
        yield _STACK.switch
    finally:
        _STACK.switch = before


def may_recompute() -> bool:
    """False if recomputation is switched off, and in forward mode, which keeps no activations."""
    _STACK.switch.asked += 1
    return _STACK.switch.on and not internals.in_forward_mode()


def is_training(kwargs: dict[str, Any]) -> bool:
    """Tells whether a layer called with these keywords trains, by its own word or its caller's."""
    training = kwargs.get("training")
    if training is None:
        training = getattr(internals.copy_keras_scopes()[1], "training", None)
    return training is not None and training is not False
