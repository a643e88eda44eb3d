"""Functions as blobs. Each is pickled again only if it could have changed, and sent again only if it has."""

import functools
import sys
from collections.abc import Callable
from itertools import chain, repeat
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from kaon import _payload
from kaon._native import Blob

# Beyond either of these, all that is remembered is forgotten.
MOST_FUNCTIONS = 1024
MOST_BYTES = 256 << 20

_UNSET = object()
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...), CodeType})

# A function or a partial, the globals that it names, and the objects that it was made of.
_Look = tuple[Any, tuple[str, ...], list[object]]


class Functions:
    def __init__(self, share: Callable[[bytes], Blob]) -> None:
        self._share = share
        self._by_body: dict[bytes, Blob] = {}
        self._bytes = 0
        # By the id of a function, and of its code, which serves a lambda that is made anew for each call.
        # An id is only a hint: the snapshot decides.
        self._by_id: dict[int, tuple[_Snapshot, Blob]] = {}

    def blob_of(self, function: Callable[..., Any]) -> Blob:
        known = self._by_id.get(id(function))
        if known is not None and known[0].matches(function):
            return known[1]
        code = id(getattr(function, "__code__", function))
        known = self._by_id.get(code)
        if known is not None and known[0].matches(function):
            return known[1]

        snapshot = _Snapshot(function)
        body = _payload.dump(function, "the function")
        blob = self._by_body.get(body)
        if len(self._by_id) > 2 * MOST_FUNCTIONS:
            self._by_id.clear()
        if blob is None:
            if len(self._by_body) >= MOST_FUNCTIONS or self._bytes > MOST_BYTES:
                self._by_body, self._by_id, self._bytes = {}, {}, 0
            blob = self._by_body[body] = self._share(body)
            self._bytes += len(body)
        # Another thread may have changed it meanwhile.
        if snapshot.is_whole and snapshot.matches(function):
            self._by_id[id(function)] = self._by_id[code] = (snapshot, blob)
        return blob


class _Snapshot:
    """All that a function's pickle depends on. It is whole if that is only objects which can't change."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._looks: list[_Look] = []
        self._seen: set[int] = set()
        self._kind = type(function)
        self._named = function if _is_pickled_by_name(function) else None
        try:
            self.is_whole = self._named is not None or self._look_into(function)
        except RecursionError:
            self.is_whole = False

    def matches(self, function: Callable[..., Any]) -> bool:
        if self._named is not None:
            return function is self._named
        if type(function) is not self._kind:
            return False
        for inner, names, parts in self._looks:
            now = _parts(function if inner is None else inner, names)
            if len(now) != len(parts) or not all(map(is_, now, parts)):
                return False
        return True

    def _look_into(self, function: Any) -> bool:
        if type(function) not in (FunctionType, functools.partial):
            return False
        names = _global_names(function.__code__) if type(function) is FunctionType else ()
        parts = _parts(function, names)
        self._looks.append((function if self._looks else None, names, parts))
        return all(map(self._is_fixed, parts))

    def _is_fixed(self, value: Any) -> bool:
        if type(value) in _SCALARS or value is _UNSET or id(value) in self._seen:
            return True
        self._seen.add(id(value))
        if type(value) in (tuple, frozenset):
            return all(map(self._is_fixed, value))
        return _is_pickled_by_name(value) or self._look_into(value)


def _parts(function: Any, names: tuple[str, ...]) -> list[object]:
    if type(function) is functools.partial:
        keywords = function.keywords
        parts = [function.func, len(keywords), *function.args, *chain(*keywords.items())]
    else:
        parts = [function.__code__, function.__module__, function.__name__, *(function.__defaults__ or ())]
        if names:
            parts += map(function.__globals__.get, names, repeat(_UNSET))
        for cell in function.__closure__ or ():
            try:
                parts.append(cell.cell_contents)
            except ValueError:
                parts.append(_UNSET)
        if function.__kwdefaults__:
            parts += chain([_UNSET], *function.__kwdefaults__.items())
    if function.__dict__:
        parts += chain([_UNSET], *function.__dict__.items())
    return parts


@functools.lru_cache(MOST_FUNCTIONS)
def _global_names(code: CodeType) -> tuple[str, ...]:
    import dis

    named = (
        it.argval for it in dis.get_instructions(code) if "GLOBAL" in it.opname or it.opname == "LOAD_NAME"
    )
    inner = (_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return tuple(dict.fromkeys(chain(named, *inner)))


def _is_pickled_by_name(value: Any) -> bool:
    import cloudpickle

    if isinstance(value, ModuleType):
        module, path = value.__name__, []
    elif isinstance(value, FunctionType | BuiltinFunctionType | type):
        module, path = value.__module__, value.__qualname__.split(".")
    else:
        return False
    if not isinstance(module, str) or module == "__main__":
        return False
    by_value = cloudpickle.list_registry_pickle_by_value()
    if any(f"{module}.".startswith(f"{name}.") for name in by_value):
        return False
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), path, sys.modules.get(module))
    return found is value
