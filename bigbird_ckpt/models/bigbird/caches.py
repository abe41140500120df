"""Google's decoding cache: dictionaries of tensors that a call changes in place."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from bigbird_ckpt.functional.arguments import Index
from bigbird_ckpt.layers.base import named_from
from bigbird_ckpt.recompute.runtime.internals import unconverted

Cache = TypeVar("Cache")


@dataclasses.dataclass(frozen=True)
class _Held(Generic[Cache]):
    """Hides a dictionary from Keras, which copies those that it sees."""

    cache: Cache


class TakesCache:
    """For layers with a `cache` argument. Keras would give `call` a copy, and lose the changes."""

    call: Callable[..., object]

    @unconverted
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        place = list(inspect.signature(self.call).parameters).index("cache")
        args, kwargs = named_from(place, self.call, args, kwargs)
        if kwargs.get("cache") is not None:
            kwargs["cache"] = _Held(kwargs["cache"])
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


def callers_cache(cache: Cache | _Held[Cache] | None, decode_i: Index | None) -> Cache | None:
    """Returns the caller's own dictionary, or None."""
    if (cache is None) != (decode_i is None):
        raise ValueError("Cached decoding needs both cache and decode_i; give both or neither.")
    return cache.cache if isinstance(cache, _Held) else cache
