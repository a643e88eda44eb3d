"""What a function of `functools.lru_cache` remembers. A fork would inherit it, and no interface gives it."""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

# A call's arguments, its keywords and its result.
Entry = tuple[tuple[Any, ...], dict[str, Any], object]


class _Seen(NamedTuple):
    """A cache, when it was last looked at."""

    clears: int
    misses: int
    # The ids of each key and its value.
    items: set[tuple[int, int]]


_seen: weakref.WeakKeyDictionary[Any, _Seen] = weakref.WeakKeyDictionary()
_CLEARED_SIZE = dict[Any, Any]().__sizeof__()


def make(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    # A partial adds no frame, and its function can be exchanged.
    cached = functools.lru_cache(**parameters)(functools.partial(function))
    vars(cached).clear()
    return cached


def table(cached: Any) -> dict[Any, Any] | None:
    """The dict that changes with its entries."""
    size = cached.cache_info().currsize
    tables = (it for it in _fields(cached) if type(it) is dict and it is not vars(cached))
    return next((it for it in tables if len(it) == size), None)


def count_clears(cached: Any) -> int:
    """A number that grows if `cache_clear` was called since the last time, even on an empty cache."""
    results, information = table(cached), cached.cache_info()
    if results is None:
        return 0
    items = {(id(key), id(value)) for key, value in results.copy().items()}
    before, clears = _seen.get(cached), 0
    if before is not None:
        has_lost_items = not before.items <= items and len(items) != information.maxsize
        was_cleared = has_lost_items or information.misses < before.misses or _has_no_storage(results)
        clears = before.clears + was_cleared
    if _has_no_storage(results):
        # An empty dict keeps its storage until it is cleared, which is the only trace that clearing leaves.
        results[_Seen] = None
        results.pop(_Seen, None)
    _seen[cached] = _Seen(clears, information.misses, items)
    return clears


def _has_no_storage(results: dict[Any, Any]) -> bool:
    return not results and results.__sizeof__() == _CLEARED_SIZE


def entries(cached: Any) -> list[Entry]:
    """From the least recently used on."""
    results, parameters = table(cached) or {}, cached.cache_parameters()
    pairs = list(results.items())
    if parameters["maxsize"] is not None:
        links = gc.get_referents(cached)[1 : 1 + 3 * len(results)]
        pairs = list(zip(links[::3], links[1::3], strict=False))
        if {id(key) for key, _ in pairs} != set(map(id, results)):
            return []
    mark = next((it for it in _fields(cached) if type(it) is object), None)
    return [(*_arguments(key, mark, parameters["typed"]), result) for key, result in pairs]


def fill(cached: Any, entries: list[Entry]) -> None:
    partial: Any = next(it for it in _fields(cached) if type(it) is functools.partial)
    function = partial.func
    try:
        for args, kwargs, result in entries:
            partial.__setstate__((functools.partial(_give, result), (), None, None))
            cached(*args, **kwargs)
    finally:
        partial.__setstate__((function, (), None, None))


def _give(result: object, /, *_args: object, **_kwargs: object) -> object:
    return result


def _fields(cached: Any) -> list[object]:
    """The collector sees its type, then the key, result and type of each link of a bounded one, then
    these."""
    information = cached.cache_info()
    return gc.get_referents(cached)[1 + (0 if information.maxsize is None else 3 * information.currsize) :]


def _arguments(key: Any, mark: object, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key is the arguments, then a mark and the keywords with their values, and then perhaps all types."""
    if type(key) is not tuple:
        return (key,), {}
    count = next((at for at, it in enumerate(key) if it is mark), None)
    if count is None:
        return key[: len(key) // 2] if is_typed else key, {}
    rest = key[count + 1 :]
    keywords = rest[: (len(rest) - count) // 3 * 2] if is_typed else rest
    return key[:count], dict(zip(keywords[::2], keywords[1::2], strict=True))
