"""Small containers in the caller's own modules, to which the script or a later import has added.

An import alone would lose a class that `__init_subclass__` put in one, or a function that a decorator did.
"""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

from kaon._mirror import classes, names

MOST_ITEMS = 1000

# What each held when it was imported here or last updated, by its id.
_baselines: dict[int, tuple[object, Any]] = {}


def is_small_container(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, dict | list | set) and names.is_native(kind) and len(value) <= MOST_ITEMS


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
    for _, container in in_module(module):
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
        getattr(names.find(module, path.rpartition(".")[0]), "_clear_cache", int)()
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
    return itertools.islice(entries, 2 * MOST_ITEMS)


def _unwrap(value: object) -> Any:
    return gc.get_referents(value)[0] if type(value) is MappingProxyType else value
