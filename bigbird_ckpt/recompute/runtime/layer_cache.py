"""Keeping values on a layer, out of sight of Keras' attribute tracking."""

from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")


class _Values:
    """Keras would look into a bare dictionary when it saves the layer."""

    def __init__(self) -> None:
        self.by_key: dict[object, Any] = {}


def kept_on(layer: object, key: object, make: Callable[[], _T]) -> _T:
    """Returns the layer's value for this key, which `make` gives the first time."""
    values = vars(layer).setdefault("_bigbird_ckpt_values", _Values()).by_key
    if key not in values:
        values[key] = make()
    return values[key]
