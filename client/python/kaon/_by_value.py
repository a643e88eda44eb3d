"""Pickling by value, beyond what cloudpickle does.

A process has one class for all copies of a by-value class, and cloudpickle overwrites it at every load.
Pickles name the helpers that are intercepted here, so cloudpickle can't rename them.
"""

import functools
import io
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

# Any pickle that holds a class by value has these bytes.
CLASS_MARK = b"_class_setstate"


@functools.cache
def pickler() -> Any:
    # Importing it takes as long as starting an executor does, and plain values never need it.
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            is_cached = type(value) is type(pickler)
            if is_cached and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
                return _cache, (value.__wrapped__, value.cache_parameters())
            return super().reducer_override(value)

    return Pickler


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        hook = getattr(self, f"_on{name}", None) if module.startswith("cloudpickle") else None
        return found if hook is None else functools.partial(hook, found)


class ForCaller(_Unpickler):
    """Leaves alone the classes that this process has already."""

    def __init__(self, data: memoryview, buffers: list[memoryview]) -> None:
        from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID

        super().__init__(io.BytesIO(data), buffers=buffers)
        self._own = list(_DYNAMIC_CLASS_TRACKER_BY_ID.values())

    def _on_class_setstate(self, set_state: Callable[..., object], kind: type, state: object) -> None:
        if not any(kind is own for own in self._own):
            set_state(kind, state)


class ForExecutor(_Unpickler):
    """Notes the globals of the functions that it loads, and how to set its classes again."""

    def __init__(self, data: memoryview, buffers: list[memoryview]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self.namespaces: dict[int, dict[str, Any]] = {}
        self.class_setters: list[Callable[[], object]] = []

    def _on_function_setstate(
        self, set_state: Callable[..., object], function: FunctionType, state: object
    ) -> None:
        set_state(function, state)
        self.namespaces[id(function.__globals__)] = function.__globals__

    def _on_class_setstate(self, set_state: Callable[..., object], kind: type, state: object) -> None:
        set_state(kind, state)
        self.class_setters.append(functools.partial(set_state, kind, state))
