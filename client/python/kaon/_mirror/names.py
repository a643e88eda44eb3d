"""What another process can find by its name."""

import importlib
import sys
from itertools import repeat
from types import BuiltinMethodType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from kaon._mirror import sources, usage

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
# A module may hold the script's objects under these, for a while.
_TRANSIENT = frozenset({"_", "last_value", "last_exc", "last_traceback", "__main__", "__mp_main__"})

# A module's name, and a dotted path in it.
Name = tuple[str, str]


def main() -> ModuleType:
    return sys.modules["__main__"]


def module_dict(module: ModuleType) -> dict[str, Any]:
    """Unlike `vars`, this doesn't load a lazy module."""
    return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def is_importable(name: object) -> bool:
    module = sys.modules.get(name) if isinstance(name, str) else None
    if not isinstance(module, ModuleType) or module is main():
        return module is not None and module is not main()
    attributes = module_dict(module)
    if (spec := attributes.get("__spec__")) is not None:
        # To import a module that makes calls as it is imported would make them again.
        is_whole = not getattr(spec, "_initializing", False)
        return is_whole and sources.content(str(name), attributes) is not None
    return "__file__" in attributes or "__path__" in attributes or "." in str(name)


def is_native(kind: type) -> bool:
    """Whether a class is written in C."""
    if kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE:
        return True
    constructor = kind.__dict__.get("__new__")
    return isinstance(constructor, BuiltinMethodType) and constructor.__self__ is kind


def follow(value: object, path: str) -> Any:
    for name in filter(None, path.split(".")):
        value = getattr(value, name)
    return value


def find(module: str, path: str = "") -> Any:
    return follow(sys.modules.get(module) or importlib.import_module(module), path)


def declared(value: Any) -> Name | None:
    """The name that a function or a class gives for itself, if that leads to it."""
    try:
        module, path = value.__module__, getattr(value, "__qualname__", None) or value.__name__
        # An executor's `__main__` would ask the caller for a name that it lacks.
        if module == "__main__" and path.partition(".")[0] not in vars(main()):
            return None
        return (module, path) if follow(sys.modules[module], path) is value else None
    except Exception:
        return None


def has_importable_name(value: object) -> bool:
    name = declared(value)
    return name is not None and is_importable(name[0])


def of_method(method: MethodType | BuiltinMethodType) -> Name | None:
    """The name of a method that a module offers as a function, as `random` does."""
    owner = method.__self__
    if owner is None or isinstance(owner, ModuleType | type):
        return None
    module, name = type(owner).__module__, getattr(method, "__name__", "")
    is_offered = is_importable(module) and getattr(sys.modules[module], "__dict__", {}).get(name) is method
    return (module, name) if is_offered else None


class ModuleIndex:
    """Finds the objects that imported modules hold in their globals."""

    def __init__(self) -> None:
        self._indexed: dict[str, object] = {}
        self._modules: dict[int, str] = {}
        self._last: tuple[object, int] = (None, 0)

    def update(self) -> None:
        # A module that is imported or reloaded becomes the last.
        last = next(reversed(list(sys.modules.values())))
        version = module_dict(last).get("__spec__") if isinstance(last, ModuleType) else last
        if version is self._last[0] and len(sys.modules) == self._last[1]:
            return
        self._last = (version, len(sys.modules))
        # A module moves to the end as its import ends, so the one that made an object comes before those that
        # import it.
        found: dict[int, str] = {}
        for name, module in reversed(list(sys.modules.items())):
            attributes = module_dict(module) if isinstance(module, ModuleType) else {}
            version = attributes.get("__spec__")
            if self._indexed.get(name, self) is not version and is_importable(name):
                self._indexed[name] = version
                found.update(zip(map(id, list(attributes.values())), repeat(name)))
        if len(found) > len(self._modules):
            found, self._modules = self._modules, found
            self._modules.update(found)
        else:
            self._modules.update((key, found[key]) for key in found.keys() - self._modules.keys())

    def among(self, values: dict[int, Any]) -> set[int]:
        """The ids of those that it may find."""
        return values.keys() & self._modules.keys()

    def name_of(self, value: object) -> Name | None:
        name = self._modules.get(id(value))
        if name is None or not isinstance(module := sys.modules.get(name), ModuleType):
            return None
        for attribute, held in list(module_dict(module).items()):
            if held is value and attribute not in _TRANSIENT and not _is_set_later(module, attribute):
                return name, attribute
        return None


def _is_set_later(module: ModuleType, name: str) -> bool:
    """Whether the module's functions or the script assign a global, so that an import alone would not."""
    functions = (it for it in list(module_dict(module).values()) if type(it) is FunctionType)
    if any(name in it.__code__.co_names and name in usage.of_code(it.__code__).stores for it in functions):
        return True
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is vars(main()) and name in usage.of_code(frame.f_code).attribute_stores:
            return True
        frame = frame.f_back
    return False
