"""Small containers in the caller's own modules, to which the script or a later import has added.

An import alone would lose a class that `__init_subclass__` put in one, or a function that a decorator did.
The attributes of an object that the script imported by name, such as `settings`, count as such a container.
"""

import contextlib
import enum
import gc
import itertools
from collections.abc import Callable, Iterator
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

from kaon._mirror import classes, names

MAX_ITEMS = 1000

# What each held when it was imported here or last updated, by its id.
_baselines: dict[int, tuple[object, Any]] = {}


def is_small_container(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, dict | list | set) and names.is_native(kind) and len(value) <= MAX_ITEMS


def attributes_of(value: object) -> dict[str, Any] | None:
    """The `__dict__` of an instance of a class that is written in Python."""
    kind = type(value)
    return (
        None if names.is_native(kind) or issubclass(kind, type | ModuleType) else classes.instance_dict(value)
    )


def is_plain(value: Any, depth: int = 4) -> bool:
    """Whether it is such as settings are made of: numbers, strings, paths, and small containers of them."""
    kind = type(value)
    if kind in (dict, list, set, tuple, frozenset):
        return (
            depth > 0 and len(value) <= MAX_ITEMS and all(is_plain(it, depth - 1) for it in _entries(value))
        )
    is_scalar = value is None or issubclass(kind, int | float | str | enum.Enum)
    return is_scalar or str(kind.__module__).partition(".")[0] in ("pathlib", "datetime", "decimal")


def in_module(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Its globals, and the attributes of its classes and of their instances, with their paths."""
    attributes = names.module_dict(module)
    for name, value in list(attributes.items()):
        if name.startswith("__"):
            continue
        if is_small_container(value):
            yield name, value
        elif _module_of(value) == attributes.get("__name__"):
            own = classes.real_dict(value) if issubclass(type(value), type) else classes.instance_dict(value)
            inner = (
                (key, _unwrap(it)) for key, it in list((own or {}).items()) if not str(key).endswith("_")
            )
            yield from ((f"{name}.{key}", it) for key, it in inner if is_small_container(it))


def has_entry_from(container: Any, is_later: Callable[[object], bool]) -> bool:
    """Whether it holds a function, a class or an instance whose module is one of those."""
    entries = list(_entries(container))
    entries += (
        inner for it in entries[:] if isinstance(it, dict | list | set | tuple) for inner in _entries(it)
    )
    return any(is_later(_module_of(it)) for it in entries)


def remember(module: ModuleType) -> None:
    instances = map(attributes_of, list(names.module_dict(module).values()))
    containers = [it for _, it in in_module(module)] + [it for it in instances if it is not None]
    for container in containers:
        _baselines.setdefault(id(container), (container, contents(container)))


def contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def update(name: str, new: Any) -> None:
    """Makes the changes that the caller has made, and leaves those of calls."""
    module, _, path = name.partition(":")
    container = _unwrap(names.find(module, path))
    if not isinstance(container, dict | list | set) or isinstance(container, dict) != isinstance(new, dict):
        return
    old = _baselines.get(id(container), (None, type(new)()))[1]
    _baselines[id(container)] = (container, contents(new))
    if isinstance(container, dict):
        for key in old.keys() - new.keys():
            container.pop(key, None)
        container.update({key: it for key, it in new.items() if key not in old or not _is_same(old[key], it)})
        # A function of `singledispatch` remembers what it has found in its registry.
        if type(owner := names.find(module, path.rpartition(".")[0])) is FunctionType:
            getattr(owner, "_clear_cache", int)()
    elif not _is_same(old, new):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(new)


def _module_of(value: object) -> object:
    return (value if issubclass(type(value), type | FunctionType) else type(value)).__module__


def _is_same(old: object, new: object) -> bool:
    with contextlib.suppress(Exception):
        return old is new or (type(old) is type(new) and bool(old == new))
    return False


def _entries(container: Any) -> Iterator[object]:
    entries = itertools.chain(container, container.values()) if isinstance(container, dict) else container
    return itertools.islice(entries, 2 * MAX_ITEMS)


def _unwrap(value: object) -> Any:
    return gc.get_referents(value)[0] if type(value) is MappingProxyType else value
