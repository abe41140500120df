"""Keeping a model's plans, so that each is made only once. A plan also serves smaller inputs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from bigbird_ckpt.recompute.runtime.layer_cache import kept_on

Shapes = tuple[tuple[Any, ...], ...]
Plan = TypeVar("Plan")

_USUAL_BATCH = 32
_LARGE = {1: 2048, 2: 512, 3: 96}  # for each unknown axis after the batch, by their number


def _covers(planned: Shapes, shapes: Shapes) -> bool:
    """Tells whether no known size in `shapes` exceeds the one that was planned for."""
    if list(map(len, planned)) != list(map(len, shapes)):
        return False
    pairs = (pair for both in zip(planned, shapes, strict=True) for pair in zip(*both, strict=True))
    return all(size is None or size <= most for most, size in pairs)


def guessed(shapes: Shapes, seen: Shapes | None, length: int | None = None) -> Shapes:
    """Fills in the unknown sizes: a batch as it was `seen`, and others as long ones or `length`."""
    filled = []
    for shape, before in zip(shapes, seen or [(0,) * len(shape) for shape in shapes], strict=True):
        long = _LARGE.get(shape[1:].count(None), 32) if length is None else length
        guesses = [max(n, long) if axis else n or _USUAL_BATCH for axis, n in enumerate(before)]
        filled.append(tuple(b if a is None else a for a, b in zip(shape, guesses, strict=True)))
    return tuple(filled)


class PlanStore(Generic[Plan]):
    """The plans for one way to call a model.

    Attributes:
        latest: The plan that was last asked for, or None.
        is_pinned: Whether the caller has chosen `latest` for the step that is now being traced.
        held: The bytes that earlier calls in the same step kept while `latest` ran.
    """

    def __init__(self) -> None:
        self._plans: list[tuple[Hashable, Shapes, Plan]] = []
        self._seen: list[Shapes] = []
        self._switches: dict[Hashable, Hashable] = {}
        self._changed: set[Hashable] = set()
        self._counters: set[Hashable] = set()
        self.latest: Plan | None = None
        self.is_pinned, self.held = False, 0

    @classmethod
    def of(cls, owner: object, key: Hashable) -> "PlanStore[Any]":
        """Returns the store that a layer has under this key."""
        return kept_on(owner, (cls, key), cls)

    def clear(self) -> None:
        """Forgets all plans and shapes."""
        self.__init__()  # type: ignore[misc]

    def steady(self, switches: Mapping[Any, Any]) -> Hashable:
        """Leaves out the values that have ever changed in two calls in a row, as a counter does."""
        changed = {key for key, x in switches.items() if self._switches.get(key, x) != x}
        self._counters |= changed & self._changed
        self._switches, self._changed = dict(switches), changed
        return frozenset(item for item in switches.items() if item[0] not in self._counters)

    def largest_seen(self, shapes: Shapes) -> Shapes | None:
        """Returns the largest known shapes so far that agree with these, if there are any."""
        return max((seen for seen in self._seen if _covers(seen, shapes)), default=None)

    def get(
        self,
        state: Hashable,
        tensors: Sequence[Any],
        make: Callable[[Shapes], Plan],
        remedy: str | None = None,
    ) -> Plan:
        """Returns a plan that covers these tensors, which `make` gives if there is none.

        Args:
            state: All else that a plan depends on, such as which weights are trained.
            remedy: If sizes must not be guessed, what the error then says.

        Raises:
            ValueError: With `remedy`, if sizes are unknown and no earlier call had them.
        """
        shapes = tuple(tuple(x.shape) for x in tensors)
        if not any(None in shape for shape in shapes):
            self._seen = list({*self._seen, shapes})
        elif remedy is None:
            shapes = guessed(shapes, self.largest_seen(shapes))
        elif seen := self.largest_seen(shapes):
            shapes = seen
        else:
            raise ValueError(
                f"This step leaves the sizes of a batch open, {list(shapes)}, and {remedy}"
            )
        covering = [x for x in self._plans if x[0] == state and _covers(x[1], shapes)]
        if not covering:
            covering.append((state, shapes, make(shapes)))
            self._plans += covering
        self.latest = plan = min(covering, key=lambda x: x[1])[2]
        return plan
