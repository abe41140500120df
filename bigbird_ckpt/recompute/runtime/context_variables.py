"""Setting a context variable for the length of a `with` block."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TypeVar

_Value = TypeVar("_Value")


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[_Value], value: _Value) -> Iterator[None]:
    """Gives the variable this value during the block, and its earlier one afterwards."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
