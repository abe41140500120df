"""Upstream's decoding cache: dictionaries of tensors that a call changes in place."""

import dataclasses
import inspect
from typing import Any

from bigbird_ckpt.recompute.runtime.internals import unconverted


@dataclasses.dataclass(frozen=True)
class _Held:
    cache: Any


class TakesCache:
    """For layers with a `cache` argument. Keras would give `call` a copy, and lose the changes."""

    call: Any

    @unconverted
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(self.call).parameters)
        place = names.index("cache")
        kwargs = dict(**dict(zip(names[place:], args[place:], strict=False)), **kwargs)
        if kwargs.get("cache") is not None:
            kwargs["cache"] = _Held(kwargs["cache"])
        return super().__call__(*args[:place], **kwargs)  # type: ignore[misc]


def opened(cache: Any, decode_i: Any) -> Any:
    """Returns the caller's own dictionary, or None."""
    if (cache is None) != (decode_i is None):
        raise ValueError("Cached decoding needs both cache and decode_i; give both or neither.")
    return cache.cache if isinstance(cache, _Held) else cache
