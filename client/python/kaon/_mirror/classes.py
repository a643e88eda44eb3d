"""Makes a class as it stands, without running any of the code that made it."""

import _abc
import abc
import contextlib
import copyreg
import gc
import sys
from collections.abc import Iterator
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from kaon._mirror import names

# Python makes these for itself.
_DERIVED = frozenset({"_abc_impl", "__slotnames__", "__annotations_cache__"})
# No attribute can have these names, which stand for what `ABC.register` did.
_VIRTUAL_SUBCLASS, _VIRTUAL_BASE = "virtual subclass ", "virtual base "
_LAYOUT_OF_CTYPES = ("_type_", "_length_", "_flags_", "_argtypes_", "_restype_")
_ABC_MODULES = ("collections.abc", "numbers", "io", "os", "contextlib")


def real_dict(kind: type) -> dict[str, Any]:
    return gc.get_referents(type.__dict__["__dict__"].__get__(kind))[0]  # type: ignore[no-any-return]


def native_base(kind: type) -> Any:
    """The class, written in C, that gives its instances their layout."""
    while not names.is_native(kind):
        kind = kind.__base__ or object
    return kind


def skeleton(kind: type) -> tuple[Any, ...]:
    """The arguments of `make`."""
    own, metaclass = real_dict(kind), type(kind)
    namespace: dict[str, Any] = {"__qualname__": kind.__qualname__, "__module__": "__main__"}
    if "__slots__" in own:
        namespace["__slots__"] = [name for name, value in own.items() if _is_slot(kind, value)]
    if names.is_native(metaclass) and metaclass is not type:
        namespace |= {name: own[name] for name in _LAYOUT_OF_CTYPES if name in own}
    # Such a metaclass may have no name to be found by.
    is_inherited = any(type(base) is metaclass for base in kind.__bases__) and names.is_native(metaclass)
    return None if is_inherited else metaclass, kind.__name__, kind.__bases__, namespace


def make(metaclass: type | None, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
    metaclass = metaclass or max(map(type, bases), key=lambda it: len(it.__mro__))
    native = native_base(metaclass)
    with _without_subclass_hooks(bases):
        kind = native.__new__(metaclass, name, bases, namespace)
    native.__init__(kind, name, bases, namespace)
    if isinstance(kind, abc.ABCMeta):
        _abc._abc_init(kind)
    # Those that the class should have are assigned like any other attribute.
    for attribute in ("__slots__", "__abstractmethods__"):
        real_dict(kind).pop(attribute, None)
    return kind


def attributes(kind: type) -> dict[str, Any]:
    found = {
        name: value
        for name, value in list(real_dict(kind).items())
        if name not in _DERIVED and not _is_slot(kind, value) and type(value).__name__ != "CField"
    }
    if "__annotate_func__" not in found or found["__annotate_func__"] is None:
        # Without a function that makes annotations, these are no cache.
        found.update(
            {name: it for name, it in real_dict(kind).items() if name == "__annotations_cache__" and it}
        )
    if isinstance(kind, abc.ABCMeta):
        found.update({f"{_VIRTUAL_SUBCLASS}{id(it)}": it for it in _registered(kind)})
    found.update({f"{_VIRTUAL_BASE}{id(it)}": it for it in _virtual_bases().get(id(kind), ())})
    return found


def assign(kind: type, name: str, value: Any) -> None:
    if name.startswith(_VIRTUAL_SUBCLASS):
        _abc._abc_register(kind, value)
    elif name.startswith(_VIRTUAL_BASE):
        _abc._abc_register(value, kind)
    elif name != "__abstractmethods__" and _is_intercepted(type(kind), name):
        real_dict(kind)[name] = value
        # Any assignment has Python forget the lookups that it has cached.
        type.__dict__["__doc__"].__set__(kind, real_dict(kind).get("__doc__"))
    else:
        native_base(type(kind)).__setattr__(kind, name, value)


def remove(kind: type, name: str) -> None:
    with contextlib.suppress(AttributeError, TypeError):
        native_base(type(kind)).__delattr__(kind, name)


def make_instance(kind: type, content: tuple[Any, ...]) -> Any:
    return native_base(kind).__new__(kind, *content)


def make_inherited(kind: type, content: tuple[Any, ...]) -> object:
    value = make_instance(kind, content)
    if isinstance(getattr(kind, "__del__", None), FunctionType):
        import ctypes

        # A forked worker never finalizes what it inherited. That could remove the caller's files, for one.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def instance_state(value: object) -> dict[str, Any]:
    """All of its attributes, whatever its class does to intercept them."""
    state = {}
    for name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            state[name] = object.__getattribute__(value, name)
    state.update(instance_dict(value) or {})
    return state


def instance_dict(value: object) -> dict[str, Any] | None:
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return None


def set_instance_state(value: object, state: dict[str, Any]) -> None:
    own = instance_dict(value)
    for name, item in state.items():
        slot = _lookup(type(value), name)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(value, item)
        elif own is not None:
            own[name] = item


def _lookup(kind: type, name: str) -> object:
    return next((base.__dict__[name] for base in kind.__mro__ if name in base.__dict__), None)


def _is_intercepted(metaclass: type, name: str) -> bool:
    return hasattr(type(_lookup(metaclass, name)), "__set__")


def _is_slot(kind: type, value: object) -> bool:
    return type(value) in (MemberDescriptorType, GetSetDescriptorType) and value.__objclass__ is kind  # type: ignore[attr-defined]


@contextlib.contextmanager
def _without_subclass_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    """Python has no other way to derive a class without calling `__init_subclass__`."""
    hook = "__init_subclass__"
    owners = {id(it): it for base in bases for it in base.__mro__ if hook in it.__dict__ and it is not object}
    with contextlib.ExitStack() as stack:
        for owner in owners.values():
            with contextlib.suppress(TypeError):
                original = owner.__dict__[hook]
                type.__setattr__(owner, hook, classmethod(lambda _: None))
                stack.callback(type.__setattr__, owner, hook, original)
        yield


def _registered(kind: type) -> list[type]:
    found = (reference() for reference in _abc._get_dump(kind)[0])
    return sorted((it for it in found if it is not None), key=id)


_known_virtual_bases: tuple[object, dict[int, list[type]]] = (None, {})


def _virtual_bases() -> dict[int, list[type]]:
    """The importable ABCs that each class is registered with, by the id of the class."""
    global _known_virtual_bases
    if _known_virtual_bases[0] != (version := abc.get_cache_token()):
        modules = (getattr(sys.modules.get(name), "__dict__", {}) for name in _ABC_MODULES)
        candidates = [*abc.ABC.__subclasses__(), *(it for module in modules for it in list(module.values()))]
        found: dict[int, list[type]] = {}
        for base in {id(it): it for it in candidates if isinstance(it, abc.ABCMeta)}.values():
            for kind in _registered(base) if names.has_importable_name(base) else ():
                found.setdefault(id(kind), []).append(base)
        _known_virtual_bases = (version, found)
    return _known_virtual_bases[1]
