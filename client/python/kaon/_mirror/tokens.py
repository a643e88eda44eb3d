"""The numbers by which all processes know a definition."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

_lock = threading.RLock()
_by_token: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
# The few kinds that take no weak reference are kept for good.
_kept: dict[int, Any] = {}
_by_id: dict[int, int] = {}
# In an executor: has the caller send a definition. A value that another call made may hold any.
ask_caller: Callable[[int], None] | None = None


def new() -> int:
    return int.from_bytes(os.urandom(8), "little")


def of(value: object) -> int:
    """Its token, which it gets now if it has none."""
    with _lock:
        token = _by_id.get(id(value))
        if token is None:
            adopt(token := new(), value)
        return token


def adopt(token: int, value: object) -> None:
    _by_id[id(value)] = token
    try:
        _by_token[token] = value
    except TypeError:
        _kept[token] = value
    else:
        weakref.finalize(value, _by_id.pop, id(value), None).atexit = False


def find(token: int) -> Any:
    found = _by_token.get(token)
    return _kept.get(token) if found is None else found


def get(token: int) -> Any:
    """Pickles call this."""
    found = _by_token.get(token)
    if found is None and (found := _kept.get(token)) is None:
        if ask_caller is not None:
            ask_caller(token)
        if (found := find(token)) is None:
            raise LookupError("it holds a function or a class that this process no longer has")
    return found


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
