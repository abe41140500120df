"""Temporary hooks on library functions that act for one thread only.

An attribute is replaced while at least one thread has a hook on it, and put back afterwards.
Other threads pass straight through.
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from bigbird_ckpt.recompute.runtime.internals import unconverted

# A hook is called as hook(proceed, *args, **kwargs). `proceed` runs the hooks that were set
# before it, and last the real function.
Hook = Callable[..., Any]
BODY = "__wrapped__"  # the attribute to hook on a `hookable` function
_Key = tuple[int, str]
_F = TypeVar("_F", bound=Callable[..., Any])


class _Local(threading.local):
    def __init__(self) -> None:
        self.chains: dict[_Key, Callable[..., Any]] = {}
        self.lasting: list[_Key] = []


@dataclasses.dataclass
class _Patch:
    original: Callable[..., Any]
    inherited: bool
    users: int = 0


_LOCAL = _Local()
_LOCK = threading.Lock()
_PATCHES: dict[_Key, _Patch] = {}
_DISPATCHERS: set[types.CodeType] = set()


@contextlib.contextmanager
def hooked(owner: Any, name: str, hook: Hook) -> Iterator[None]:
    """Sends this thread's calls of `owner.name` through `hook` during the block."""
    key = (id(owner), name)
    patch = _acquire(owner, name, key)
    chains = _LOCAL.chains
    outer = chains.get(key)
    proceed = outer or patch.original
    chains[key] = lambda *args, **kwargs: hook(proceed, *args, **kwargs)
    try:
        yield
    finally:
        if outer is None:
            del chains[key]
        else:
            chains[key] = outer
        _release(owner, name, key)


@contextlib.contextmanager
def lasting(owner: Any, name: str, hook: Hook) -> Iterator[None]:
    """Like `hooked`, but `suspended` leaves the hook on."""
    _LOCAL.lasting.append((id(owner), name))
    try:
        with hooked(owner, name, hook):
            yield
    finally:
        _LOCAL.lasting.pop()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Turns off this thread's hooks during the block."""
    chains = _LOCAL.chains
    _LOCAL.chains = {key: chains[key] for key in _LOCAL.lasting}
    try:
        yield
    finally:
        _LOCAL.chains = chains


def hookable(function: _F) -> _F:
    """Lets `hooked(function, BODY, hook)` see each call of one of our own functions.

    That holds wherever the function lives and however its callers import it.
    """

    @functools.wraps(function)
    def through_hooks(*args: Any, **kwargs: Any) -> Any:
        return getattr(through_hooks, BODY)(*args, **kwargs)

    return cast(_F, through_hooks)


def calling_frame() -> types.FrameType:
    """Inside a hook, returns the frame that called the hooked function."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code not in _DISPATCHERS:
        frame = frame.f_back
    return frame.f_back or frame


def is_hooked(owner: Any, name: str) -> bool:
    """Tells whether this thread has a hook on `owner.name`."""
    return (id(owner), name) in _LOCAL.chains


def _acquire(owner: Any, name: str, key: _Key) -> _Patch:
    with _LOCK:
        if key not in _PATCHES:
            original = getattr(owner, name)
            _PATCHES[key] = _Patch(
                original, inspect.ismethod(original) and not inspect.ismodule(owner)
            )

            def dispatch(*args: Any, **kwargs: Any) -> Any:
                return _LOCAL.chains.get(key, original)(*args, **kwargs)

            # AutoGraph decides by the module of `__call__` whether to rewrite an object's call.
            dispatch.__module__ = getattr(original, "__module__", None) or __name__
            _DISPATCHERS.add(dispatch.__code__)
            setattr(owner, name, unconverted(dispatch))
        _PATCHES[key].users += 1
        return _PATCHES[key]


def _release(owner: Any, name: str, key: _Key) -> None:
    with _LOCK:
        patch = _PATCHES[key]
        patch.users -= 1
        if patch.users == 0:
            del _PATCHES[key]
            if patch.inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, patch.original)
